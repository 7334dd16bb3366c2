//! The strict first-in, first-out queue. Pushing takes a VTCM buffer, and only popping gives it back.

use super::ring::{Direction, Ring, Side};
use crate::hvx::{self, Vector};
use crate::tensor::Tensor;
use core::marker::PhantomData;
use core::ops::Range;
use fastrpc_idl::VECTOR_BYTES;

/// Rows of a tensor, and their place in a VTCM buffer.
#[derive(Clone, Copy)]
pub struct Rows {
    /// Of the first row in the tensor, in bytes. The others follow at the tensor's row stride.
    pub offset: usize,
    pub bytes: usize,
    pub count: usize,
    /// Of the first row in the buffer, in vectors.
    pub at: usize,
    /// Vectors from one row to the next in the buffer.
    pub pitch: usize,
}

/// Lines of a tensor and their place in a VTCM buffer, all in bytes.
#[derive(Clone, Copy)]
pub struct Lines {
    pub offset: usize,
    pub stride: usize,
    pub bytes: usize,
    pub count: usize,
    pub at: usize,
    pub pitch: usize,
}

impl Rows {
    #[inline(always)]
    fn of(self, tensor: &Tensor) -> Lines {
        let Self { offset, bytes, count, at, pitch } = self;
        Lines { offset, stride: tensor.strides[0], bytes, count, at: at * VECTOR_BYTES, pitch: pitch * VECTOR_BYTES }
    }
}

/// A buffer that DMA is working on.
#[must_use = "every push needs its pop"]
pub(super) struct InFlight<'v> {
    buffer: *mut [Vector],
    turn: usize,
    mark: Option<usize>,
    borrowed: PhantomData<&'v mut [Vector]>,
}

pub struct Queue<'a> {
    pub(super) ring: &'a mut Ring,
    pushed: usize,
    popped: usize,
}

impl<'a> Queue<'a> {
    pub fn new(ring: &'a mut Ring) -> Self {
        Self { ring, pushed: 0, popped: 0 }
    }

    /// Starts the transfers that `describe` asks for, to and from `buffer`. They run in any order among themselves.
    ///
    /// # Safety
    /// 1. The result must be popped, or the queue drained, before the buffer is used in any other way. Dropping or forgetting
    ///    it would end the borrow, but not the transfers.
    pub(super) unsafe fn push<'v>(
        &mut self,
        buffer: &'v mut [Vector],
        describe: impl FnOnce(&mut Transfers),
    ) -> InFlight<'v> {
        let buffer: *mut [Vector] = buffer;
        let before = self.ring.mark();
        describe(&mut Transfers { ring: self.ring, buffer });
        self.pushed = self.pushed.wrapping_add(1);
        // A mark is the count of descriptors so far. A push with none of its own gets no mark, or it would wait for a move
        // of a resident tensor that runs beside the op.
        let mark = Some(self.ring.mark()).filter(|&mark| mark != before);
        InFlight { buffer, turn: self.pushed, mark, borrowed: PhantomData }
    }

    /// Waits for the transfers of the oldest push, which `flight` must be, and gives its buffer back. A push with no
    /// transfers has no mark to wait for.
    #[inline(always)]
    pub(super) fn pop<'v>(&mut self, flight: InFlight<'v>) -> &'v mut [Vector] {
        self.popped = self.popped.wrapping_add(1);
        assert!(flight.turn == self.popped, "transfers must be popped in the order of their pushes");
        if let Some(mark) = flight.mark {
            self.ring.wait(mark);
        }
        // SAFETY: this is the borrow that `push` took, and the engine is done with it.
        unsafe { &mut *flight.buffer }
    }

    /// Starts to copy the rows of one tensor to another of its shape. One is resident. Their shape is the bytes in a row,
    /// and then the rows.
    ///
    /// # Safety
    /// 1. Both must stay mapped until the queue is drained.
    pub unsafe fn start_move(&mut self, from: &Tensor, to: &Tensor) {
        let [bytes, rows, ..] = from.shape;
        let side = |tensor: &Tensor| {
            let span = rows.saturating_sub(1) as u64 * tensor.strides[0] as u64 + bytes as u64;
            Side { address: tensor.address(0, span), stride: tensor.strides[0] }
        };
        assert!(from.is_resident() != to.is_resident(), "a move is between VTCM and memory");
        let direction = if to.is_resident() { Direction::Fetch } else { Direction::Store };
        // SAFETY: both sides are checked, and are plain bytes. An op that did not await the move would only get wrong values.
        unsafe { self.ring.copy(direction, side(from), side(to), bytes, rows) }
    }

    /// Whether some transfer has not been seen to end.
    #[inline(always)]
    pub fn is_busy(&self) -> bool {
        self.ring.is_busy()
    }

    /// Lets an engine that a TLB miss has stalled go on with a move.
    #[inline(always)]
    pub fn poll(&mut self) {
        if self.ring.is_busy() {
            self.ring.progress(self.ring.mark());
        }
    }

    /// Waits for moves, and for whatever a failed op has left under way.
    pub fn drain(&mut self) {
        self.popped = self.pushed;
        self.ring.wait(self.ring.mark());
    }
}

/// The transfers of one push. Those of resident tensors are vector copies, and are made at once.
pub struct Transfers<'a> {
    ring: &'a mut Ring,
    buffer: *mut [Vector],
}

impl Transfers<'_> {
    /// Copies rows of a tensor into the buffer.
    #[inline(always)]
    pub fn fetch(&mut self, tensor: &Tensor, rows: Rows) {
        self.copy(Direction::Fetch, tensor, rows.of(tensor))
    }

    /// Copies rows of the buffer into a tensor.
    #[inline(always)]
    pub fn store(&mut self, tensor: &Tensor, rows: Rows) {
        self.copy(Direction::Store, tensor, rows.of(tensor))
    }

    /// Copies these `bytes` of each of some `rows` between a `resident` tensor and its `home` in memory. The buffer of this
    /// push has no part in it, but its pop waits for the copy.
    #[inline(never)]
    pub fn mirror(
        &mut self,
        direction: Direction,
        resident: &Tensor,
        home: &Tensor,
        rows: Range<usize>,
        bytes: Range<usize>,
    ) {
        assert!(resident.is_resident() && !home.is_resident(), "a move is between VTCM and memory");
        let side = |tensor: &Tensor| {
            let stride = tensor.strides[0];
            let span = rows.len().saturating_sub(1) as u64 * stride as u64 + bytes.len() as u64;
            Side { address: tensor.address(rows.start * stride + bytes.start, span), stride }
        };
        let (from, to) = if direction == Direction::Fetch { (home, resident) } else { (resident, home) };
        // SAFETY: both sides are checked, and are plain bytes. An op that used them before the pop would only get wrong values.
        unsafe { self.ring.copy(direction, side(from), side(to), bytes.len(), rows.len()) }
    }

    /// Copies lines with any stride. It is one function for all callers, to keep them small.
    #[inline(never)]
    pub fn lines(&mut self, direction: Direction, tensor: &Tensor, lines: Lines) {
        self.copy(direction, tensor, lines)
    }

    /// Checks `lines` against the tensor and the buffer, and copies them: at once if the tensor is resident, and otherwise
    /// by DMA.
    #[inline(always)]
    fn copy(&mut self, direction: Direction, tensor: &Tensor, lines: Lines) {
        let Lines { offset, stride, bytes, count, at, pitch } = lines;
        let span = |stride: usize| count.saturating_sub(1) as u64 * stride as u64 + bytes as u64;
        assert!(at as u64 + span(pitch) <= (self.buffer.len() * VECTOR_BYTES) as u64, "a transfer overruns its buffer");
        let outside = Side { address: tensor.address(offset, span(stride)), stride };
        let inside = Side { address: self.buffer.cast::<Vector>() as usize + at, stride: pitch };
        let (from, to) = if direction == Direction::Fetch { (outside, inside) } else { (inside, outside) };
        if tensor.is_resident() {
            // SAFETY: both sides are checked, and a resident tensor is apart from the op's area, which the buffer is in.
            return unsafe { hvx::copy_lines((from.address, from.stride), (to.address, to.stride), bytes, count) };
        }
        // SAFETY: both sides are checked, and the buffer is out of reach until its pop.
        unsafe { self.ring.copy(direction, from, to, bytes, count) }
    }
}
