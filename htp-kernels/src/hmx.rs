//! The matrix unit. Ops use it in fp16.
//!
//! Only the thread that has locked HMX may use it. HVX workers therefore post their products to a [`Desk`], which the
//! HMX thread serves. The assembler knows no HMX instructions, so they are raw words on fixed registers.

use crate::failure::{Failure, failure};
use crate::hvx::{V, Vector};
use crate::monitor::Probe;
use crate::os::{self, vtcm::Vtcm};
use crate::pool::Duties;
use core::arch::asm;
use core::cell::UnsafeCell;
use core::marker::PhantomData;
use core::mem::MaybeUninit;
use core::sync::atomic::{AtomicBool, Ordering::*};
use fastrpc_idl::matmul::HMX_TILE_VECTORS;
use fastrpc_idl::trace::Phase;
use fastrpc_idl::{MAX_WORKERS, VECTOR_BYTES};
use half::f16;

const TILE_BYTES: usize = HMX_TILE_VECTORS * VECTOR_BYTES;
/// Tiles that one instruction can take.
const MAX_TILES: usize = 32;
/// The parameters of a conversion: a low word for each column, and then a high one.
const BIAS_BYTES: usize = 2 * VECTOR_BYTES;
/// No operand may straddle a multiple of this.
const PAGE_BYTES: usize = 4 << 20;

/// A session's claim on a powered HMX unit.
#[derive(Clone, Copy)]
pub struct Unit<'a>(&'a Vtcm);

impl<'a> Unit<'a> {
    pub fn of(vtcm: &'a Vtcm) -> Option<Self> {
        vtcm.hmx.then_some(Self(vtcm))
    }

    /// For an op that was planned on HMX.
    pub fn needed(unit: Option<Self>) -> Result<Self, Failure> {
        unit.ok_or_else(|| failure!(Invalid, "the op needs HMX, which this session lacks"))
    }
}

/// What the sums are multiplied by, before they are rounded to fp16.
#[derive(Clone, Copy)]
pub enum Scale {
    One,
    /// Two to the negative of [`SHRINKAGE_BITS`].
    Shrunk,
}

pub const SHRINKAGE_BITS: u32 = 10;

/// `rows` of activation tiles times `stripes` of weight tiles, all `depth` tiles long.
pub struct Operands<'a> {
    pub activations: &'a [Vector],
    pub weights: &'a [Vector],
    /// Vectors from one row to the next, and from one stripe to the next.
    pub pitches: [usize; 2],
    pub rows: usize,
    pub stripes: usize,
    pub depth: usize,
    pub scale: Scale,
}

/// The same by addresses, with pitches in bytes.
struct Product {
    activations: usize,
    weights: usize,
    pitches: [usize; 2],
    rows: usize,
    stripes: usize,
    depth: usize,
    bias: usize,
    results: usize,
}

enum Work {
    Float(Product),
    /// The address of four tiles: activations, weights, a bias set and room for the result.
    Integer(usize),
}

/// Where workers hand products to the HMX thread.
pub struct Desk<'a> {
    unit: Unit<'a>,
    bias: usize,
    /// For each worker, whether it has work waiting. The HMX thread clears that when the results are in place.
    posted: [AtomicBool; MAX_WORKERS],
    /// That work, which is the worker's to write while it is not posted. It is kept here and not on the worker's stack,
    /// which a timeout would unwind under the HMX thread.
    work: [UnsafeCell<MaybeUninit<Work>>; MAX_WORKERS],
    /// Set if HMX cannot be had, so that nobody waits for it.
    closed: AtomicBool,
    borrowed: PhantomData<&'a [Vector]>,
}

// SAFETY: the cells are shared by the rule on their field.
unsafe impl Sync for Desk<'_> {}

impl<'a> Desk<'a> {
    /// `bias` is a tile's room in VTCM, for the conversion's parameters.
    pub fn new(unit: Unit<'a>, bias: &'a mut [Vector]) -> Self {
        // A set for each `Scale`. For each column it has that factor in fp16, and adds nothing.
        let factor = |power: u32| V::<i32>::splat(i32::from(f16::ONE.to_bits()) - (power << 10) as i32).cast();
        bias[..4].copy_from_slice(&[factor(0), V::zero(), factor(SHRINKAGE_BITS), V::zero()]);
        os::sync();
        let (posted, closed, borrowed) = Default::default();
        let work = [const { UnsafeCell::new(MaybeUninit::uninit()) }; MAX_WORKERS];
        Self { unit, bias: address(bias), posted, work, closed, borrowed }
    }

    /// Fills `results` with a tile for each row times each stripe. The tiles of one row are together. The worker
    /// does `meanwhile`, which must not use the desk, before it waits.
    #[inline(always)]
    pub fn multiply(&self, probe: Probe, operands: Operands, results: &mut [Vector], meanwhile: &mut dyn FnMut()) {
        let Operands { activations, weights, pitches, rows, stripes, depth, scale } = operands;
        let span = |count: usize, pitch: usize, last: usize| {
            assert!(count > 0 && pitch.is_multiple_of(HMX_TILE_VECTORS));
            (count - 1) as u64 * pitch as u64 + last as u64 * HMX_TILE_VECTORS as u64
        };
        assert!(depth > 0 && span(rows, pitches[0], depth) <= activations.len() as u64);
        assert!(span(stripes, pitches[1], depth) <= weights.len() as u64);
        assert!(rows as u64 * stripes as u64 <= (results.len() / HMX_TILE_VECTORS) as u64);
        let product = Product {
            activations: address(activations),
            weights: address(weights),
            pitches: pitches.map(|pitch| pitch * VECTOR_BYTES),
            rows,
            stripes,
            depth,
            bias: self.bias + scale as usize * BIAS_BYTES,
            results: address(results),
        };
        self.post(probe, Work::Float(product), meanwhile);
    }

    /// Multiplies the first of four tiles by the second, and converts by the third into the last. The desk is then of no
    /// use for fp16.
    pub fn multiply_integers(&self, probe: Probe, tiles: &mut [Vector]) {
        self.post(probe, Work::Integer(address(&tiles[..4 * HMX_TILE_VECTORS])), &mut || {});
    }

    fn post(&self, probe: Probe, work: Work, meanwhile: &mut dyn FnMut()) {
        let posted = &self.posted[probe.track];
        if self.closed.load(Relaxed) {
            return meanwhile();
        }
        assert!(!posted.load(Acquire), "a worker has one product at a time");
        // SAFETY: only this worker has this track, and its last work has been cleared.
        unsafe { (*self.work[probe.track].get()).write(work) };
        os::sync();
        posted.store(true, Release);
        meanwhile();
        probe.span(Phase::HmxCompute, 0, || {
            os::spin_until("HMX", || !posted.load(Acquire) || self.closed.load(Relaxed))
        });
        // The slices were written behind the compiler's back.
        os::sync();
    }

    /// Serves the workers in turn until they have finished. This is the HMX thread's part.
    pub fn serve(&self, probe: Probe, duties: &mut Duties) -> Result<(), Failure> {
        if let Err(code) = self.unit.0.lock_hmx(true) {
            self.closed.store(true, Relaxed);
            return Err(failure!(Resource, "cannot lock HMX ({code:#x}); GGML_HEXAGON_NHMX=0 does without it"));
        }
        // SAFETY: this thread has the lock. `mxclracc.hf`.
        unsafe { asm!(".word 0xa6e0c013", options(nostack)) };
        while duties.attend() {
            for (seat, posted) in self.posted.iter().enumerate() {
                if posted.load(Acquire) {
                    // SAFETY: posted work is written, and this thread has the lock. The slices that it names are in the op's
                    // VTCM, which nobody else gets before this thread has returned, even if their worker has timed out.
                    probe.span(Phase::HmxCompute, seat, || unsafe {
                        match (*self.work[seat].get()).assume_init_ref() {
                            Work::Float(product) => product.compute(),
                            Work::Integer(tiles) => compute_integers(*tiles),
                        }
                    });
                    posted.store(false, Release);
                }
            }
            os::pause();
        }
        os::sync();
        self.unit.0.lock_hmx(false).map_err(|code| failure!(Resource, "cannot unlock HMX ({code:#x})"))
    }
}

impl Product {
    /// The thread waits at each instruction until HMX takes it. So it has the time of a multiply to work out addresses, but only
    /// that of a store to issue the next multiply. Each store is therefore held back until that multiply is ready to follow it.
    ///
    /// # Safety
    /// The thread must have the lock, with the accumulators clear; the operands and the bias must be in VTCM.
    #[inline(never)]
    unsafe fn compute(&self) {
        let Self { activations, weights, pitches, rows, stripes, depth, bias, results } = *self;
        let is_in_one_page = |start: usize, count: usize, pitch: usize| {
            start % PAGE_BYTES + (count - 1) * pitch + depth * TILE_BYTES <= PAGE_BYTES
        };
        let is_one_run = depth <= MAX_TILES
            && is_in_one_page(activations, rows, pitches[0])
            && is_in_one_page(weights, stripes, pitches[1]);

        // SAFETY: the caller's contract covers each instruction here.
        unsafe {
            // `bias = mxmem2(r0)`.
            asm!(".word 0x9200c3fe", in("r0") bias, options(nostack));
            let first = Run::longest(activations, weights, depth);
            first.multiply();
            first.multiply_rest(depth);
            let mut result = results;
            for row in 0..rows {
                let activations = activations + row * pitches[0];
                let all_weights = (usize::from(row == 0)..stripes).map(|stripe| weights + stripe * pitches[1]);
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
                    run.multiply_rest(depth);
                    result += TILE_BYTES;
                }
            }
            // `mxmem(r0,r1):after.hf = acc`, which also clears the accumulator.
            asm!(".word 0xa6e0e104", in("r0") result, in("r1") 0, options(nostack));
        }
        os::sync();
    }
}

/// The tiles that one instruction multiplies. Its methods have the contract of [`Product::compute`], with the bias loaded.
#[derive(Clone, Copy)]
struct Run {
    activations: usize,
    weights: usize,
    tiles: usize,
}

impl Run {
    /// As many of so many `tiles` as can go at once.
    #[inline(always)]
    fn longest(activations: usize, weights: usize, tiles: usize) -> Self {
        let in_page = |address: usize| (PAGE_BYTES - address % PAGE_BYTES) / TILE_BYTES;
        Self { activations, weights, tiles: tiles.min(MAX_TILES).min(in_page(activations)).min(in_page(weights)) }
    }

    #[inline(always)]
    unsafe fn multiply(self) {
        let last = self.tiles * TILE_BYTES - 1;
        // SAFETY: the caller's contract. `{ activation.hf = mxmem(r0,r1):deep; weight.hf = mxmem(r2,r3) }`.
        unsafe {
            asm!(
                ".word 0x920041e2",
                ".word 0x9202e3ef",
                in("r0") self.activations, in("r1") last, in("r2") self.weights, in("r3") last,
                options(nostack),
            );
        }
    }

    /// First stores the sums so far at `result`, and clears them.
    #[inline(always)]
    unsafe fn multiply_after_storing(self, result: usize) {
        let last = self.tiles * TILE_BYTES - 1;
        // SAFETY: the caller's contract. `mxmem(r4,r5):after.hf = acc`, and then as above.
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

    /// Multiplies what follows it, up to `depth` tiles in all.
    #[inline(always)]
    unsafe fn multiply_rest(self, depth: usize) {
        let mut done = self.tiles;
        while done < depth {
            let run =
                Self::longest(self.activations + done * TILE_BYTES, self.weights + done * TILE_BYTES, depth - done);
            // SAFETY: the caller's contract.
            unsafe { run.multiply() };
            done += run.tiles;
        }
    }
}

/// # Safety
/// The thread must have the lock, and the four tiles must be in VTCM.
#[cold]
unsafe fn compute_integers(tiles: usize) {
    let [activations, weights, bias, result] = [0, 1, 2, 3].map(|tile| tiles + tile * TILE_BYTES);
    // SAFETY: the caller's contract. These are the forms that are known to run on all four versions.
    unsafe {
        // `bias = mxmem2(r0)`, then `mxclracc`.
        asm!(".word 0x9200c3fe", ".word 0xa6e0c011", in("r0") bias, options(nostack));
        // `{ activation.ub = mxmem(r0,r1):deep:cm; weight.b = mxmem(r2,r3) }`.
        asm!(
            ".word 0x920041e1",
            ".word 0x9202e3e0",
            in("r0") activations, in("r1") TILE_BYTES - 1, in("r2") weights, in("r3") TILE_BYTES / 2 - 1,
            options(nostack),
        );
        // `cvt.ub = acc(r0)`, saturating, then `mxmem(r0,r1):cm = cvt` for all rows.
        asm!(".word 0xa6e0d710", in("r0") 0x8000, options(nostack));
        asm!(".word 0xa6e0c119", in("r0") result, in("r1") 0x7e0, options(nostack));
    }
    os::sync();
}

/// The address of some tiles. HMX would take its low bits for options.
fn address(tiles: &[Vector]) -> usize {
    let address = tiles.as_ptr() as usize;
    assert!(address.is_multiple_of(TILE_BYTES), "an HMX operand is not aligned");
    address
}
