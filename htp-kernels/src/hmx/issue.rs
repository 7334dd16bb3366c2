//! HMX's instructions. The assembler knows none of them, so they are raw words on fixed registers.
//!
//! The thread waits at each instruction until HMX takes it. So it has the time of a multiply to work out addresses, but only
//! that of a store to issue the next multiply. Each store is therefore held back until that multiply is ready to follow it.
//!
//! Every function here demands the same:
//! 1. The thread has HMX's lock.
//! 2. The accumulators of the kind that it uses have been cleared since.
//! 3. The operands, the bias sets and the results are in VTCM.

use super::{BIAS_BYTES, MAX_TILES, PAGE_BYTES, TILE_BYTES};
use crate::pool::Duties;
use core::arch::asm;

/// A multiply of so many tiles lasts long enough for the thread to look after the feed. Where runs are shorter, HMX is slower too.
const LONG_RUN: usize = if MAX_TILES < 16 { MAX_TILES } else { 16 };

/// Clears the fp16 accumulator, with `mxclracc.hf`.
pub unsafe fn clear_floats() {
    // SAFETY: the caller has locked HMX.
    unsafe { asm!(".word 0xa6e0c013", options(nostack)) }
}

/// Clears the integer accumulators, with `mxclracc`.
pub unsafe fn clear_integers() {
    // SAFETY: the caller has locked HMX.
    unsafe { asm!(".word 0xa6e0c011", options(nostack)) }
}

/// A product by addresses. Its worker has worked out all that it can, as HMX idles while its own thread does.
#[derive(Clone, Copy)]
pub struct Product {
    /// The start of the first row and the first stripe.
    pub first: Run,
    /// Bytes from one row to the next, and from one stripe to the next.
    pub pitches: [usize; 2],
    /// In integers, the number of its first row among those that are packed together.
    pub first_row: usize,
    pub rows: usize,
    pub stripes: usize,
    pub depth: usize,
    /// Whether one instruction can take the whole depth of each row and stripe.
    pub is_one_run: bool,
    pub bias: usize,
    /// In fp16 the first is that of all tiles. In integers each stripe has one.
    pub results: [usize; 2],
}

impl Product {
    /// Takes the first row of activation tiles off a product in integers, which must have more rows, and gives it as a
    /// product of its own. With 8-bit activations, which `takes_bytes` tells of, such a row makes two tiles of results for
    /// each stripe, and otherwise one.
    #[inline(always)]
    pub fn split_off_row(&mut self, takes_bytes: bool) -> Self {
        let row = Self { rows: 1, ..*self };
        self.first = Run::longest(row.first.activations + row.pitches[0], row.first.weights, row.depth);
        self.first_row += 1;
        self.rows -= 1;
        self.results = row.results.map(|result| result + (TILE_BYTES << u32::from(takes_bytes)));
        row
    }

    /// Multiplies each row of tiles by each stripe in fp16, and stores the tiles of results one after another, row by row.
    /// A run is the tiles that one instruction takes. If the first is long, the thread carries the feed during it.
    #[inline(always)]
    pub unsafe fn in_floats(&self, duties: &mut Duties) {
        // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM.
        unsafe {
            // `bias = mxmem2(r0)`.
            asm!(".word 0x9200c3fe", in("r0") self.bias, options(nostack));
            self.first.multiply::<false>();
            let Self { first, pitches, rows, stripes, depth, is_one_run, results: [mut result, _], .. } = *self;
            if first.tiles >= LONG_RUN {
                duties.attend();
            }
            first.multiply_rest::<false>(depth);
            // The first row has met the first stripe above. Each further tile begins by storing the one before.
            for row in 0..rows {
                let activations = first.activations + row * pitches[0];
                let all_weights = (usize::from(row == 0)..stripes).map(|stripe| first.weights + stripe * pitches[1]);
                // Attention's tiles are so short that the general loop would take longer than they do.
                if is_one_run {
                    for weights in all_weights {
                        Run { activations, weights, tiles: depth }.multiply_after_storing(result);
                        result += TILE_BYTES;
                    }
                    continue;
                }
                for weights in all_weights {
                    let run = Run::longest(activations, weights, depth);
                    run.multiply_after_storing(result);
                    run.multiply_rest::<false>(depth);
                    result += TILE_BYTES;
                }
            }
            // `mxmem(r0,r1):after.hf = acc`, which also clears the accumulator.
            asm!(".word 0xa6e0e104", in("r0") result, in("r1") 0, options(nostack));
        }
    }

    /// Multiplies 16-bit activations by two stripes of bytes, a row of tiles at a time. Each two rows of an activation tile
    /// are the low and the high bytes of one, which the store joins again. A run is the tiles that one instruction takes. If
    /// a row starts with a long one, the thread carries the feed during it. `pitches[0]` is the bytes between rows of tiles,
    /// and `::<true>` picks the integer instructions.
    ///
    /// If there are `earlier` sums of another product, it first stores those, and calls `release` once they are in place.
    /// It leaves its own last sums in the accumulators, and gives where they must go. HMX thus works on this product while
    /// the other is handed back.
    #[inline(always)]
    pub unsafe fn in_integers(&self, earlier: Option<Sums>, release: impl FnOnce(), duties: &mut Duties) -> Sums {
        let Self { first, pitches, rows, depth, bias, results, .. } = *self;
        // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM.
        unsafe {
            let mut done = first.tiles;
            match earlier {
                None => first.multiply::<true>(),
                Some(earlier) => {
                    let second = first.after(done, depth);
                    first.multiply_after_storing_integers(earlier);
                    // The wait for the stored sums lasts as long as the first multiply does, so the second must follow it
                    // at once.
                    if second.tiles > 0 {
                        second.multiply_integers_after_sync()
                    } else {
                        crate::os::sync()
                    }
                    done += second.tiles;
                    release();
                }
            }
            if done >= LONG_RUN {
                duties.attend();
            }
            first.multiply_from::<true>(done, depth);

            let mut sums = Sums { bias, results };
            for row in 1..rows {
                let run = Run::longest(first.activations + row * pitches[0], first.weights, depth);
                run.multiply_after_storing_integers(sums);
                if run.tiles >= LONG_RUN {
                    duties.attend();
                }
                run.multiply_rest::<true>(depth);
                sums.results = sums.results.map(|result| result + TILE_BYTES);
            }
            sums
        }
    }

    /// Multiplies 8-bit activations by two stripes of bytes, and stores all the sums. A tile of activations has 64 rows.
    /// Each stripe's sums for it are stored as a tile of high bytes and then one of low bytes, each with a bias set of its
    /// own.
    ///
    /// A run is the tiles that one instruction takes. If the first is long, the thread carries the feed during it.
    #[inline(always)]
    pub unsafe fn in_bytes(&self, duties: &mut Duties) {
        // The options of a convert. `WRAP` keeps a sum's byte without saturating, and `RETAIN` leaves the sums in the
        // accumulator. Kernels that run on devices set bit 15, to which Qualcomm's model gives no meaning.
        const WRAP: usize = 1 << 15 | 1 << 1;
        const RETAIN: usize = 1;
        /// The mask with which devices have been seen to store all 64 rows.
        const ALL_ROWS: usize = 0xf00;
        let Self { first, pitches, rows, depth, bias, mut results, .. } = *self;
        // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM.
        unsafe {
            first.multiply::<true>();
            if first.tiles >= LONG_RUN {
                duties.attend();
            }
            let mut run = first;
            // `::<true>` picks the integer instructions, which serve 8 and 16 bits alike. Each turn finishes and stores the
            // row before `row`. The next run is worked out before that store, to follow it at once.
            for row in 1..=rows {
                run.multiply_rest::<true>(depth);
                run = Run::longest(first.activations + row * pitches[0], first.weights, depth);
                // Four times `bias = mxmem2(r7 to r10)`, `cvt.ub = acc(r13 or r14)` and `mxmem(r4, r11, r5 or r12, r6) = cvt`. The
                // second convert clears the first accumulator and goes over to the other.
                asm!(
                    ".word 0x9207c3fe",
                    ".word 0xa6edd710",
                    ".word 0xa6e4c618",
                    ".word 0x9208c3fe",
                    ".word 0xa6eed710",
                    ".word 0xa6ebc618",
                    ".word 0x9209c3fe",
                    ".word 0xa6edd710",
                    ".word 0xa6e5c618",
                    ".word 0x920ac3fe",
                    ".word 0xa6eed710",
                    ".word 0xa6ecc618",
                    in("r4") results[0], in("r11") results[0] + TILE_BYTES,
                    in("r5") results[1], in("r12") results[1] + TILE_BYTES,
                    in("r7") bias, in("r8") bias + BIAS_BYTES, in("r9") bias + 2 * BIAS_BYTES, in("r10") bias + 3 * BIAS_BYTES,
                    in("r6") ALL_ROWS, in("r13") WRAP | RETAIN, in("r14") WRAP,
                    options(nostack),
                );
                if row < rows {
                    run.multiply::<true>();
                }
                results = results.map(|result| result + 2 * TILE_BYTES);
            }
        }
    }
}

/// Where the integer sums of a row go, while they are still in the accumulators.
#[derive(Clone, Copy)]
#[must_use = "the sums have yet to be stored"]
pub struct Sums {
    bias: usize,
    results: [usize; 2],
}

impl Sums {
    /// Stores the two stripes' integer sums from HMX's two accumulators as halfwords, each with its own bias set. `2x1` is
    /// the store that joins each two rows of sums, those of an activation's low and high bytes, into one. It writes a whole
    /// tile, and its second register, r6, is left at 0.
    #[inline(always)]
    pub unsafe fn store(self) {
        let Self { bias, results } = self;
        // SAFETY: the caller has locked HMX, the accumulators have sums of its own, and all addresses are in VTCM. The words
        // are, for each accumulator, `bias = mxmem2(r7 or r8)` and `mxmem(r4 or r5,r6):after.uh = acc:2x1`. That store takes
        // the first bias set, which is v73's only one. It wraps, clears the accumulator, and goes over to the other.
        unsafe {
            asm!(
                ".word 0x9207c3fe",
                ".word 0xa6e4e60b",
                ".word 0x9208c3fe",
                ".word 0xa6e5e60b",
                in("r4") results[0], in("r5") results[1], in("r6") 0, in("r7") bias, in("r8") bias + BIAS_BYTES,
                options(nostack),
            );
        }
    }
}

/// The tiles that one instruction multiplies. A tile of weights is one in fp16, or two of bytes.
#[derive(Clone, Copy)]
pub struct Run {
    pub activations: usize,
    pub weights: usize,
    tiles: usize,
}

impl Run {
    /// Makes the run of as many of so many `tiles` as one instruction can take, from these addresses on. No operand may
    /// straddle a page.
    #[inline(always)]
    pub fn longest(activations: usize, weights: usize, tiles: usize) -> Self {
        let in_page = |address: usize| (PAGE_BYTES - address % PAGE_BYTES) / TILE_BYTES;
        Self { activations, weights, tiles: tiles.min(MAX_TILES).min(in_page(activations)).min(in_page(weights)) }
    }

    /// Multiplies the run's tiles with one instruction, and adds the products to the accumulators. They are bytes if they are
    /// `INTEGERS`, and otherwise fp16. HMX is given each operand as its address and the offset of its last byte. On
    /// activations, `:deep` takes consecutive tiles as more of the depth. On weights it takes a second stripe, for the other
    /// accumulator, and only integer products have one.
    #[inline(always)]
    unsafe fn multiply<const INTEGERS: bool>(self) {
        let last = self.tiles * TILE_BYTES - 1;
        // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM. The words are
        // `{ activation.ub = mxmem(r0,r1):deep; weight.b = mxmem(r2,r3):deep }`, or
        // `{ activation.hf = mxmem(r0,r1):deep; weight.hf = mxmem(r2,r3) }`.
        unsafe {
            asm!(
                ".word {activation}",
                ".word {weight}",
                activation = const if INTEGERS { 0x9200_41e0u32 } else { 0x9200_41e2 },
                weight = const if INTEGERS { 0x9202_e3e8u32 } else { 0x9202_e3ef },
                in("r0") self.activations, in("r1") last, in("r2") self.weights, in("r3") last,
                options(nostack),
            );
        }
    }

    /// Stores the fp16 sums so far at the address `result`, which clears them, and then multiplies the run's tiles. Both are
    /// in one `asm!`, so that HMX does not idle between them. The store writes a whole tile, and its second register, r5, is
    /// left at 0.
    #[inline(always)]
    unsafe fn multiply_after_storing(self, result: usize) {
        let last = self.tiles * TILE_BYTES - 1;
        // SAFETY: the caller has locked HMX, the accumulator has sums of its own, and all addresses are in VTCM. The words
        // are `mxmem(r4,r5):after.hf = acc`, and then those of `multiply` in fp16.
        unsafe {
            asm!(
                ".word 0xa6e4e504",
                ".word 0x920041e2",
                ".word 0x9202e3ef",
                in("r0") self.activations, in("r1") last, in("r2") self.weights, in("r3") last, in("r4") result, in("r5") 0,
                options(nostack),
            );
        }
    }

    /// Stores both stripes' integer sums so far at `results`, each with its bias set, which clears them. It then multiplies
    /// the run's tiles. All is in one `asm!`, so that HMX does not idle in between. The stores write whole tiles, and their
    /// second register, r6, is left at 0.
    #[inline(always)]
    unsafe fn multiply_after_storing_integers(self, Sums { bias, results }: Sums) {
        let last = self.tiles * TILE_BYTES - 1;
        // SAFETY: the caller has locked HMX, the accumulators have sums of its own, and all addresses are in VTCM. The words
        // are those of `Sums::store`, and then of `multiply` in integers.
        unsafe {
            asm!(
                ".word 0x9207c3fe",
                ".word 0xa6e4e60b",
                ".word 0x9208c3fe",
                ".word 0xa6e5e60b",
                ".word 0x920041e0",
                ".word 0x9202e3e8",
                in("r0") self.activations, in("r1") last, in("r2") self.weights, in("r3") last,
                in("r4") results[0], in("r5") results[1], in("r6") 0, in("r7") bias, in("r8") bias + BIAS_BYTES,
                options(nostack),
            );
        }
    }

    /// Waits until all earlier stores have taken effect, and then multiplies the run's tiles in integers. Both are in one
    /// `asm!`, so that HMX idles no longer than it must.
    #[inline(always)]
    unsafe fn multiply_integers_after_sync(self) {
        let last = self.tiles * TILE_BYTES - 1;
        // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM. After `syncht`,
        // the words are those of `multiply` in integers.
        unsafe {
            asm!(
                "syncht",
                ".word 0x920041e0",
                ".word 0x9202e3e8",
                in("r0") self.activations, in("r1") last, in("r2") self.weights, in("r3") last,
                options(nostack),
            );
        }
    }

    /// The run that starts so many tiles on, in a row of `depth`. At the row's end it has no tiles.
    #[inline(always)]
    fn after(self, done: usize, depth: usize) -> Self {
        Self::longest(self.activations + done * TILE_BYTES, self.weights + done * TILE_BYTES, depth - done)
    }

    /// Multiplies what follows it, up to `depth` tiles in all.
    #[inline(always)]
    unsafe fn multiply_rest<const INTEGERS: bool>(self, depth: usize) {
        // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM.
        unsafe { self.multiply_from::<INTEGERS>(self.tiles, depth) }
    }

    /// Multiplies the rest of a row of `depth` tiles that starts with this run, after so many that are `done`. It goes in
    /// runs, each as long as one instruction can take.
    #[inline(always)]
    unsafe fn multiply_from<const INTEGERS: bool>(self, mut done: usize, depth: usize) {
        while done < depth {
            let run = self.after(done, depth);
            // SAFETY: the caller has locked HMX and cleared its accumulators, and all addresses are in VTCM.
            unsafe { run.multiply::<INTEGERS>() };
            done += run.tiles;
        }
    }
}
