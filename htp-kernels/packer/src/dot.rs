//! One iteration of the loops that multiply stripes by prepared rows of activations on HVX.
//!
//! `vrmpy` multiplies four columns of all 32 weight rows by four activations from a scalar register, which leaves the one
//! vector load of each packet to the weights. Codes stay unsigned: the sum starts at `−ZERO` times that of the activations.
//!
//! For each pair of blocks, a prepared row has a vector for each byte of its activations, the highest first. The first vector
//! also has the pair's scales and sums, at the words that [`prepared`] names.

use crate::graph::Value;
use crate::hvx::{Q, V, Vector, word};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::prepared;
use htp_formats::{ColumnOrder, FIELDS, Format};

/// One stripe's tiles for an iteration, and the row that they are multiplied by. Each such product has an accumulator.
#[derive(Clone, Copy)]
struct Product<'a> {
    tiles: &'a [Vector],
    row: usize,
}

/// Records one iteration of the loop that multiplies stripes by so many `rows` of activations on HVX. `stripes` has each stripe's
/// vectors of weights for this iteration. Each pairing of a stripe and a row has an accumulator, and this gives their
/// count.
///
/// The arithmetic for a pairing does not depend on how many others the loop has, so neither do its result's bits.
pub fn trace<F: Format>(stripes: &[Vec<Vector>], rows: usize) -> usize {
    let products = Vec::from_iter(stripes.iter().flat_map(|tiles| (0..rows).map(move |row| Product { tiles, row })));
    let mut accumulators = Vec::from_iter((0..products.len()).map(|index| Q::from(Value::Accumulator(index))));
    // A block is 32 columns, and a *group* is the 16 or 32 of them that share a scale. Where a block's two groups are unpacked
    // together, finishing it first frees their registers.
    let is_by_blocks = F::GROUPS == 2 && matches!(F::ORDER, ColumnOrder::Transposed);

    // Two terms are added together before they join an accumulator, which halves that chain of additions. A round has both
    // groups of a block, or else one group of both blocks in a pair.
    for (pair, round) in (0..F::PAIRS).flat_map(|pair| (0..F::GROUPS).map(move |round| (pair, round))) {
        let [first, second] = [0, 1].map(|half| {
            let (block, group) = if is_by_blocks { (2 * pair + round, half) } else { (2 * pair + half, round) };
            // With the next block's look-ups recorded first, this one's arithmetic fills their packets. They are not done twice,
            // as an instruction that is recorded again gives the earlier one's result. With more rows, each look-up has more
            // arithmetic beside it already. No format that goes by blocks has a loop for two stripes.
            if is_by_blocks && rows == 1 && block + 1 < 2 * F::PAIRS {
                _ = [block, block + 1].map(|block| F::fields(&stripes[0], block, 0));
            }
            terms::<F>(&products, block, group)
        });
        // Only the iteration's last sum goes into the register that the next iteration reads.
        let is_last = (pair + 1, round + 1) == (F::PAIRS, F::GROUPS);
        for (index, accumulator) in accumulators.iter_mut().enumerate() {
            let sum = first[index] + second[index];
            *accumulator = if is_last { sum.add_into_accumulator(*accumulator, index) } else { sum + *accumulator };
        }
    }
    products.len()
}

/// For each of the `products` of a stripe and a row, records what one `group` of a `block` adds to its dot product: a
/// qfloat for each of the stripe's 32 rows. A block is 32 columns, and a group is those of them that share a scale.
fn terms<F: Format>(products: &[Product], block: usize, group: usize) -> Vec<Q> {
    let bytes = F::TILES.activation_bytes();
    // With one row there are registers enough to load both blocks' words at once.
    let is_one_row = products.iter().all(|product| product.row == 0);
    // Splats a block's word from the prepared row. The words of a pair's two blocks lie side by side, from word `place` on.
    let of_block =
        |row, place: usize| V::<f32>::of_word(word(row, first_word::<F>(block, 0) + place + block % 2, is_one_row));

    // Each byte of the activations has a sum. Codes are `ZERO` too large, so the lowest byte's sum starts from −`ZERO` times
    // the sum of the activations, which the row has at `SUMS`. `claimed` lets that start be overwritten. Formats with minimums
    // have no `ZERO`. Their word at `SUMS` has the activations' plain sum in fp32, which the minimum multiplies below.
    let start = |row, byte| match F::MINS || byte + 1 < bytes {
        true => V::zero(),
        false => of_block(row, prepared::SUMS[group]).cast().claimed(),
    };
    let starts = |product: &Product| Vec::from_iter((0..bytes).map(|byte| start(product.row, byte)));
    let mut sums = Vec::from_iter(products.iter().map(starts));

    // All products take two vectors of codes before the next two are unpacked.
    let group_fields = FIELDS / F::GROUPS;
    for index in (group * group_fields..(group + 1) * group_fields).step_by(2) {
        for (&product, sums) in products.iter().zip(&mut sums) {
            accumulate::<F>(product, block, index, sums);
        }
    }

    // Join the bytes' sums, and scale the whole by the activations' scale and the weights'.
    let term = |(&Product { tiles, row }, sums): (&Product, Vec<V<i32>>)| {
        let scales = F::scales(tiles, block, group);
        // The high byte of an activation lies above its other bits, which are 4 or 8.
        let join = |high, low: V<i32>| low.add_shifted(high, F::TILES.activation_bits() as u32 - 8);
        let sum = sums.into_iter().reduce(join).expect("an activation has a byte");
        let term = sum.to_f32() * of_block(row, prepared::SCALES) * scales.scale;
        if F::MINS { term + scales.min.cast::<f32>() * of_block(row, prepared::SUMS[group]) } else { term }
    };
    products.iter().zip(sums).map(term).collect()
}

/// Records the dot products of a `block`'s vectors of codes `index` and `index + 1` with their activations, and adds them
/// to the `sums` of one stripe and one row. There is a sum for each byte of a quantised activation, the highest first.
/// `index` is even.
fn accumulate<F: Format>(Product { tiles, row }: Product, block: usize, index: usize, sums: &mut [V<i32>]) {
    let codes = [index, index + 1].map(|index| F::codes(tiles, block, index));
    // A vector of codes meets one word of four activations. The second block's words follow the first's, and are loaded in pairs.
    let place = block % 2 * FIELDS + index;
    let with_partner = true;
    let activations = |byte: usize, place: usize| word(row, first_word::<F>(block, byte) + place, with_partner);

    if F::TILES.activation_bits() == 12 {
        // Three multiplications do for four. For two codes `x` and `y`, `prepared` splits the activations so that
        // x (16a + c) + y (b + 16c) = 16 xa + yb + (x + 16y) c, and `x + 16y` is the byte that holds both.
        // The first vector of activations has `a` and `b`, and the second a word of `c` for each two vectors of codes.
        // Sum 0 takes `xa`, which counts 16 times, and sum 1 the rest.
        let pairs = F::pairs(tiles, block, index / 2);
        sums[1] = sums[1].add_dot(pairs, activations(1, place / 2));
        for nibble in 0..2 {
            sums[nibble] = sums[nibble].add_dot(codes[nibble], activations(0, place + nibble));
        }
        return;
    }
    for (byte, sum) in sums.iter_mut().enumerate() {
        for (next, codes) in codes.into_iter().enumerate() {
            *sum = sum.add_dot(codes, activations(byte, place + next));
        }
    }
}

/// Where the vector for one `byte` of a block's pair starts in a prepared row, in words from the iteration's first.
fn first_word<F: Format>(block: usize, byte: usize) -> usize {
    (block / 2 * F::TILES.activation_bytes() + byte) * VECTOR_BYTES / size_of::<u32>()
}
