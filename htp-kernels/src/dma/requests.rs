//! The dispatcher's account of what it has requested from the feed.
//!
//! An op requests its own weights, unless the host has had that done early. It does so only for tiles, which are never results,
//! and so may be fetched at any time.

use super::{Feed, FeedRequest, Pieces};
use crate::hvx::Vector;
use crate::pool::{Pool, Worker};
use crate::tensor::Tensor;
use core::ops::Range;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::matmul::MAX_TARGETS;
use heapless::Deque;

/// The most ops whose weights can have been requested and not yet used.
const AHEAD: usize = 32;

/// Requests the weights of later ops.
pub type LookAhead<'a> = dyn FnMut(&mut FeedRequests) + 'a;

/// What one op has requested.
#[derive(Clone, Copy)]
struct Account {
    op: usize,
    pieces: u32,
    /// The vectors of all those pieces.
    vectors: usize,
}

/// What the dispatcher has requested and no op has yet used, and so which part of VTCM the feed may be writing.
pub struct FeedRequests<'a> {
    pool: &'a Pool,
    vtcm: *mut [Vector],
    /// The number of vectors at the end of VTCM that the pieces arrive in.
    ring: usize,
    /// The index of the op whose requests are being placed, and the ring that it wants.
    requester: (usize, usize),
    /// The ops that have pieces pending.
    waiting: Deque<Account, AHEAD>,
    /// The number of the first of all those pieces.
    first: u32,
}

impl<'a> FeedRequests<'a> {
    /// Starts with nothing pending.
    ///
    /// # Safety
    /// 1. Only the dispatcher may have one, within `Workers::with_awake`.
    /// 2. It must [`cancel`](Self::cancel) before any mapping is dropped, and before it lets go of VTCM.
    /// 3. It must reach VTCM only through [`area`](Self::area), and through resident tensors that lie below that.
    pub unsafe fn new(pool: &'a Pool, vtcm: *mut [Vector]) -> Self {
        Self { pool, vtcm, ring: 0, requester: (0, 0), waiting: Deque::new(), first: 0 }
    }

    fn feed(&self) -> &'a Feed {
        &self.pool.feed
    }

    /// Gives the part of VTCM that an op may work in, which is these `vectors`. It panics if that overlaps the feed's ring:
    /// either the `ring` that the op wants, or the one that pieces are already on their way to. A ring is so many vectors
    /// at the end of VTCM.
    pub fn area(&self, vectors: Range<usize>, ring: usize) -> *mut [Vector] {
        let taken = if self.waiting.is_empty() { ring } else { ring.max(self.ring) };
        assert!(
            vectors.start <= vectors.end && vectors.end.saturating_add(taken) <= self.vtcm.len(),
            "VTCM is overrun"
        );
        core::ptr::slice_from_raw_parts_mut(self.vtcm.cast::<Vector>().wrapping_add(vectors.start), vectors.len())
    }

    /// The addresses of VTCM's first so many vectors.
    pub fn below(&self, vectors: usize) -> Range<usize> {
        self.vtcm.addr()..self.vtcm.addr().wrapping_add(vectors.min(self.vtcm.len()) * VECTOR_BYTES)
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    /// Drops all the weights that have been requested from the feed, and waits until DMA no longer writes to the ring.
    pub fn cancel(&mut self, dispatcher: &mut Worker) {
        if !self.waiting.is_empty() {
            // SAFETY: 1. This is the dispatcher. 2. It is between jobs, so no piece is on loan. 3. The threads that carry
            // the feed are awake: `begin` has woken the HMX thread, and the time slice the others.
            unsafe { self.feed().cancel(dispatcher) };
            self.waiting.clear();
            // `ring` is the ring's size. With 0 there, `begin` opens the feed again, and so learns the next piece's number.
            self.ring = 0;
        }
    }

    /// Whether a later op's weights can be requested now.
    pub fn has_room(&self) -> bool {
        !self.waiting.is_full() && self.feed().has_room_for(MAX_TARGETS)
    }

    /// Whether the ring could be filled with the weights pending for the ops after `op`, leaving out so many of those ops.
    pub fn fills_ring_after(&self, op: usize, skipped: usize) -> bool {
        let mut total = 0;
        self.waiting.iter().filter(|account| account.op > op).skip(skipped).any(|account| {
            total += account.vectors;
            total >= self.ring
        })
    }

    /// Makes `op` the *requester*, which the methods below are for. Its pieces arrive in a `ring` of so many vectors.
    ///
    /// # Safety
    /// 1. The [area](Self::area) of the op that runs next must be checked, against that ring or after these requests.
    #[inline(always)]
    pub unsafe fn serve(&mut self, op: usize, ring: usize) {
        self.requester = (op, ring);
    }

    /// Whether the requester's pieces are the next in the feed.
    pub fn is_requested(&self) -> bool {
        self.waiting.front().is_some_and(|next| next.op == self.requester.0)
    }

    /// Opens an account for the requests of the `requester`, which is the op that `serve` has named. If that wants a ring of
    /// another size, at the end of VTCM, the feed is opened anew. Nothing may then be pending. `first` becomes the number
    /// that the feed's next piece will have.
    pub fn begin(&mut self) {
        let (op, ring) = self.requester;
        if ring != self.ring {
            assert!(self.waiting.is_empty() && ring <= self.vtcm.len(), "the ring cannot move");
            let start = self.vtcm.cast::<Vector>().wrapping_add(self.vtcm.len() - ring);
            // SAFETY: 1. This is the dispatcher. 2. Nothing is pending. 3. `area` keeps ops out of the ring while
            // something is.
            self.first = unsafe { self.feed().open(core::ptr::slice_from_raw_parts_mut(start, ring)) };
            self.ring = ring;
        }
        // That thread is one of the feed's carriers, whether or not the op uses HMX.
        self.pool.wake_hmx_thread();
        assert!(self.waiting.push_back(Account { op, pieces: 0, vectors: 0 }).is_ok());
    }

    /// Adds a request for so many `pieces`, for the op that has last begun. Each piece has `request.piece_lines`, but the last
    /// may have fewer. The request's addresses are still offsets, into `weights` and, if there is one, a `second` tensor.
    #[inline(always)]
    pub fn place(&mut self, weights: &Tensor, second: Option<&Tensor>, mut request: FeedRequest, pieces: usize) {
        // A wrong count would give all later pieces to the wrong jobs.
        let span = |pieces: usize| pieces as u64 * request.piece_lines as u64;
        assert!(pieces > 0 && (span(pieces - 1) + 1..=span(pieces)).contains(&(request.lines as u64)));

        // Turn the offsets into addresses, which checks that all the lines are within their tensors.
        let bytes = (request.lines as u64 - 1) * request.stride as u64 + request.line_bytes as u64;
        let address = |tensor: &Tensor, offset: usize| {
            assert!(!tensor.is_resident(), "weights cannot be resident");
            tensor.address(offset, bytes)
        };
        let [first_offset, second_offset] = request.addresses;
        request.addresses = [address(weights, first_offset), second.map_or(0, |second| address(second, second_offset))];
        let account = self.waiting.back_mut().expect("an op has begun");
        account.pieces += pieces as u32;
        // A second tensor has as many lines again.
        account.vectors += (request.lines * (request.pitch / VECTOR_BYTES)) << u32::from(second.is_some());
        // SAFETY: 1. This is the dispatcher, and `begin` has opened the feed. 2. The lines are within tensors of
        // weights, which stay mapped by the contract of `new`.
        unsafe { self.feed().place(request, self.ring * VECTOR_BYTES) };
    }

    /// Runs `work` on the pieces of the `requester`, the op that `serve` has named, and then closes its account. `work` must
    /// take all of them, unless it fails. It is also given a function that runs `ahead`, to request later ops' weights
    /// meanwhile.
    #[inline(always)]
    pub fn with_pieces<E>(
        &mut self,
        ahead: &mut LookAhead,
        work: impl FnOnce(Pieces, &mut dyn FnMut()) -> Result<(), E>,
    ) -> Result<(), E> {
        assert!(self.is_requested(), "the requested weights are another op's");
        let count = self.waiting.front().map_or(0, |next| next.pieces);
        // SAFETY: 1. They were requested. 2. This borrow keeps them from being cancelled, which `ahead` has no worker for.
        let pieces = unsafe { Pieces::new(self.feed(), self.first, count) };
        // Looking ahead makes later ops the requester.
        let requester = self.requester;
        work(pieces, &mut || ahead(self))?;
        self.requester = requester;
        self.first = self.first.wrapping_add(count);
        self.waiting.pop_front();
        Ok(())
    }
}
