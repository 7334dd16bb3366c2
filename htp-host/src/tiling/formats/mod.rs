//! Where GGUF keeps each bit of a block, and where its tiles do. `docs/tiles.md` has the same in words.
//!
//! Each quantised type has one arm of a `match`, in the module of its family of tiles. Where the DSP also writes a type, the
//! places of its codes and factors come from `fastrpc_idl::blocks`.

mod coded;
mod compact;
mod derivations;
mod simple;

use super::recipe::Recipe;
use crate::DataType;
use std::sync::OnceLock;

/// The recipe of a quantised type, which says where each bit of its GGUF block goes in its tiles. It is made on first use.
pub(super) fn recipe(data_type: DataType) -> &'static Recipe {
    static RECIPES: [OnceLock<Recipe>; DataType::ALL.len()] = [const { OnceLock::new() }; _];
    let index = DataType::ALL.iter().position(|&known| known == data_type).expect("every type is listed");
    RECIPES[index].get_or_init(|| {
        let families = [simple::recipe, compact::recipe, coded::recipe];
        let found = families.into_iter().find_map(|family| family(data_type));
        found.unwrap_or_else(|| panic!("{data_type} has no recipe in htp-host/src/tiling/formats"))
    })
}
