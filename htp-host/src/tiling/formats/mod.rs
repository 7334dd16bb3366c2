//! Where GGUF keeps each bit of a block, and where its tiles do. `docs/tiles.md` has the same in words.
//!
//! Each quantised type has one arm of a `match`, in the module of its family of tiles.

mod coded;
mod compact;
mod derivations;
mod simple;

use super::recipe::Recipe;
use crate::DataType;
use std::sync::OnceLock;

/// The recipe of a quantised type.
pub(super) fn recipe(data_type: DataType) -> &'static Recipe {
    static RECIPES: [OnceLock<Recipe>; DataType::ALL.len()] = [const { OnceLock::new() }; _];
    let index = DataType::ALL.iter().position(|&known| known == data_type).expect("every type is listed");
    RECIPES[index].get_or_init(|| {
        let families = [simple::recipe, compact::recipe, coded::recipe];
        let found = families.into_iter().find_map(|family| family(data_type));
        found.unwrap_or_else(|| panic!("{data_type} has no recipe in htp-host/src/tiling/formats"))
    })
}

/// An array of numbers in a GGUF block.
///
/// The first `run` of them are in the lowest bits of consecutive bytes, the next `run` in the bits above, and so on until those
/// bytes are full. Then the next `run` bytes start. So with a `run` of 1 the numbers are simply packed end to end.
#[derive(Clone, Copy)]
struct Array {
    /// Its first byte.
    at: usize,
    /// Bits in each number: 1, 2, 4 or 8.
    width: usize,
    run: usize,
}

impl Array {
    /// The block's bit at which a number starts.
    fn start(self, index: usize) -> usize {
        let layer = index / self.run;
        let layers_in_byte = 8 / self.width;
        let byte = self.at + layer / layers_in_byte * self.run + index % self.run;
        8 * byte + self.width * (layer % layers_in_byte)
    }

    /// The block's bits that make up a number, lowest first.
    fn bits(self, index: usize) -> impl Iterator<Item = usize> {
        self.start(index)..self.start(index) + self.width
    }
}
