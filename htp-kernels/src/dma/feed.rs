//! The feed: one stream of weights that runs ahead of the ops, so that DMA works on through whatever lies between products.
//!
//! The dispatcher places [`Order`]s. The *courier*, which is the HMX thread, cuts them into pieces and fetches those into a
//! circular part of VTCM as fast as the workers give earlier ones back. Pieces are numbered on through all orders.

use super::ring::{Ring, Side};
use crate::failure::catch;
use crate::hvx::Vector;
use crate::monitor::{Monitor, Probe};
use crate::os;
use crate::pool::HMX_SEAT;
use bytemuck::Zeroable;
use core::cell::UnsafeCell;
use core::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::*};
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::batch::FEED_PIECES;
use fastrpc_idl::trace::Phase;

/// Orders that may wait, and pieces that may be in VTCM.
const ORDERS: usize = 16;
const PIECES: usize = 256;
/// Pieces on their way at once. More would only make a cancellation slower.
const IN_FLIGHT: u32 = 4;

/// Bytes to fetch from one place, or as many from each of two.
#[derive(Clone, Copy)]
pub struct Order {
    /// The second is 0 if there is none.
    pub addresses: [usize; 2],
    pub bytes: usize,
    /// A piece has so many of each place's, one after the other. The last may not be full.
    pub step: usize,
    pub pieces: usize,
}

impl Order {
    fn piece_bytes(&self) -> usize {
        self.step << u32::from(self.addresses[1] != 0)
    }
}

struct Piece {
    address: AtomicUsize,
    bytes: AtomicUsize,
    /// One more than its number, once its worker has finished with it.
    returned: AtomicU32,
}

/// What only the courier touches.
struct Courier {
    ring: Ring,
    /// What is left of the order in hand.
    order: Order,
    /// Counts of pieces.
    issued: u32,
    freed: u32,
    marks: [usize; IN_FLIGHT as usize],
    /// The address after the newest piece.
    head: usize,
    /// Two words and what they held. Until one changes, there is nothing to do.
    watched: [(*const u32, u32); 2],
}

pub struct Feed {
    orders: [UnsafeCell<Order>; ORDERS],
    /// Counts of orders. An entry is the dispatcher's until it is placed, and again once it is taken.
    placed: AtomicU32,
    taken: AtomicU32,
    /// The start and the end of the room.
    room: [AtomicUsize; 2],
    pieces: [Piece; PIECES],
    arrived: AtomicU32,
    /// Set by the dispatcher, and cleared by the courier when it has dropped everything.
    cancelled: AtomicBool,
    broken: AtomicBool,
    courier: UnsafeCell<Courier>,
}

// SAFETY: the cells are shared by the rules on their fields.
unsafe impl Sync for Feed {}

// SAFETY: it has only numbers, and with zeros it is empty, as its ring is.
unsafe impl Zeroable for Feed {}

impl Feed {
    /// Sets the room, and gives the number that the next piece will have.
    ///
    /// # Safety
    /// Only the dispatcher may call this and the next three. Every piece so far must have been used or cancelled, and the
    /// room is the feed's whenever that is not so.
    pub unsafe fn open(&self, room: *mut [Vector]) -> u32 {
        self.room[0].store(room.addr(), Relaxed);
        self.room[1].store(room.addr() + room.len() * VECTOR_BYTES, Relaxed);
        self.arrived.load(Acquire)
    }

    pub fn has_room_for(&self, orders: usize) -> bool {
        self.placed.load(Relaxed).wrapping_sub(self.taken.load(Acquire)) as usize + orders <= ORDERS
    }

    /// # Safety
    /// See [`open`](Self::open). The bytes must stay mapped and unchanged until their pieces are used or cancelled.
    pub unsafe fn place(&self, order: Order) {
        let (placed, room) = (self.placed.load(Relaxed), self.room[1].load(Relaxed) - self.room[0].load(Relaxed));
        let fits = order.step.is_multiple_of(VECTOR_BYTES) && (1..=room / FEED_PIECES).contains(&order.step);
        let span = |pieces: usize| pieces as u64 * order.step as u64;
        assert!((span(order.pieces - 1) + 1..=span(order.pieces)).contains(&(order.bytes as u64)));
        assert!(fits && self.has_room_for(1), "the feed cannot take pieces of {} bytes", order.step);
        // SAFETY: the entry has been taken.
        unsafe { *self.orders[placed as usize % ORDERS].get() = order };
        self.placed.store(placed.wrapping_add(1), Release);
    }

    /// Drops all orders and pieces. The courier must be awake, and no worker may be using a piece.
    pub fn cancel(&self) {
        self.cancelled.store(true, Release);
        os::spin_until("the feed", || !self.cancelled.load(Acquire));
    }

    /// Moves the feed on. It waits for the pieces that are on their way unless its thread has a job `pending`.
    ///
    /// # Safety
    /// Only one thread may ever call this.
    #[inline(always)]
    pub unsafe fn carry(&self, monitor: &Monitor, pending: &AtomicU32) {
        // SAFETY: the caller's contract.
        let courier = unsafe { &mut *self.courier.get() };
        let [(first, was), (second, also_was)] = courier.watched;
        if first.is_null()
            // SAFETY: after its first turn, they are words of the feed's own.
            || unsafe { (first.read_volatile() ^ was) | (second.read_volatile() ^ also_was) } != 0
            || self.cancelled.load(Relaxed)
        {
            self.advance(courier, monitor, pending);
        }
    }

    #[inline(always)]
    fn is_returned(&self, number: u32) -> bool {
        self.pieces[number as usize % PIECES].returned.load(Acquire) == number.wrapping_add(1)
    }

    #[inline(never)]
    fn advance(&self, courier: &mut Courier, monitor: &Monitor, pending: &AtomicU32) {
        let (probe, is_idle) = (Probe::new(monitor, HMX_SEAT), || pending.load(Relaxed) & 1 << HMX_SEAT == 0);
        let stream = || {
            loop {
                let (arrived, cancelled) = (self.arrived.load(Relaxed), self.cancelled.load(Acquire));
                while !cancelled && courier.issued.wrapping_sub(arrived) < IN_FLIGHT && self.issue(courier) {}
                let mark = courier.marks[(arrived % IN_FLIGHT) as usize];
                if courier.issued == arrived || !(cancelled || is_idle() || courier.ring.has_passed(mark)) {
                    break cancelled;
                }
                probe.span(Phase::Feed, arrived as usize, || courier.ring.wait(mark));
                self.arrived.store(arrived.wrapping_add(1), Release);
            }
        };
        let outcome = catch(stream).inspect_err(|failure| os::log(failure.message()));
        self.broken.fetch_or(outcome.is_err(), Relaxed);
        if outcome.unwrap_or(true) {
            (courier.order.bytes, courier.freed) = (0, courier.issued);
            self.arrived.store(courier.issued, Relaxed);
            self.taken.store(self.placed.load(Relaxed), Relaxed);
            self.cancelled.store(false, Release);
        }
        // Each value is from before the awaited change, so that none is missed.
        let (arrived, freed) = (self.arrived.load(Relaxed), courier.freed);
        let supply = match courier.order.bytes {
            0 => (self.placed.as_ptr().cast_const(), self.taken.load(Relaxed)),
            _ => {
                let returned = &self.pieces[freed as usize % PIECES].returned;
                let seen = returned.load(Relaxed);
                (returned.as_ptr().cast_const(), seen ^ u32::from(seen == freed.wrapping_add(1)))
            }
        };
        let arrival = courier.ring.watch(courier.marks[(arrived % IN_FLIGHT) as usize]);
        courier.watched = match courier.issued.wrapping_sub(arrived) {
            0 => [supply; 2],
            IN_FLIGHT => [arrival; 2],
            _ => [arrival, supply],
        };
    }

    /// Starts the next piece if there is one, and room for it.
    fn issue(&self, courier: &mut Courier) -> bool {
        let (taken, order) = (self.taken.load(Relaxed), &mut courier.order);
        if order.bytes == 0 {
            if self.placed.load(Acquire) == taken {
                return false;
            }
            // SAFETY: the entry has been placed.
            *order = unsafe { *self.orders[taken as usize % ORDERS].get() };
            self.taken.store(taken.wrapping_add(1), Release);
        }
        while self.is_returned(courier.freed) {
            courier.freed = courier.freed.wrapping_add(1);
        }
        let (held, bytes) = (courier.issued.wrapping_sub(courier.freed) as usize, order.piece_bytes());
        let address = if held == 0 || courier.head + bytes > self.room[1].load(Relaxed) {
            self.room[0].load(Relaxed)
        } else {
            courier.head
        };
        // Pieces lie in order, so the oldest is the first that this one could run into. If it lies beyond the newest,
        // this one must not go back to the start either.
        let oldest = self.pieces[courier.freed as usize % PIECES].address.load(Relaxed);
        let collides =
            (address..address + bytes).contains(&oldest) || (address < courier.head && oldest >= courier.head);
        if held == PIECES || (held > 0 && collides) {
            return false;
        }
        let len = order.bytes.min(order.step);
        for (from, to) in
            order.addresses.iter_mut().zip([address, address + order.step]).filter(|(from, _)| **from != 0)
        {
            // SAFETY: the source is as `place` demands, and no piece is in that part of the room.
            unsafe {
                courier.ring.copy(Side { address: *from, stride: len }, Side { address: to, stride: len }, len, 1)
            };
            *from += len;
        }
        let piece = &self.pieces[courier.issued as usize % PIECES];
        piece.address.store(address, Relaxed);
        piece.bytes.store(bytes, Relaxed);
        courier.marks[(courier.issued % IN_FLIGHT) as usize] = courier.ring.mark();
        (courier.issued, courier.head, order.bytes) =
            (courier.issued.wrapping_add(1), address + bytes, order.bytes - len);
        true
    }
}

/// The pieces of one op.
#[derive(Clone, Copy)]
pub struct Pieces<'a> {
    feed: &'a Feed,
    first: u32,
    count: u32,
}

impl<'a> Pieces<'a> {
    /// # Safety
    /// They must have been ordered, and not be cancelled during `'a`.
    pub unsafe fn new(feed: &'a Feed, first: u32, count: u32) -> Self {
        Self { feed, first, count }
    }

    /// Waits for one. Each must be taken once, and by each thread in order.
    #[inline(always)]
    pub fn take(self, index: usize, probe: Probe, failed: &AtomicBool) -> Loan<'a> {
        let (feed, number) = (self.feed, self.first.wrapping_add(index as u32));
        let piece = &feed.pieces[number as usize % PIECES];
        let is_due = || feed.arrived.load(Acquire).wrapping_sub(number) as i32 > 0;
        if !is_due() {
            // This wait ends with the courier's, which is bounded, or with another worker's failure.
            probe.span(Phase::Dma, index, || {
                while !is_due() && !failed.load(Relaxed) && !feed.broken.load(Relaxed) {
                    os::pause();
                }
            });
        }
        assert!(is_due() && !feed.broken.load(Relaxed), "DMA has failed to bring the weights");
        assert!(index < self.count as usize && !feed.is_returned(number));
        let (start, len) = (piece.address.load(Relaxed) as *const Vector, piece.bytes.load(Relaxed) / VECTOR_BYTES);
        // SAFETY: the piece has arrived, and stays until it is returned.
        Loan { vectors: unsafe { core::slice::from_raw_parts(start, len) }, piece, number }
    }
}

/// A piece in a worker's hands. Dropping it gives its room back.
pub struct Loan<'a> {
    vectors: &'a [Vector],
    piece: &'a Piece,
    number: u32,
}

impl Loan<'_> {
    #[inline(always)]
    pub fn vectors(&self) -> &[Vector] {
        self.vectors
    }
}

impl Drop for Loan<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.piece.returned.store(self.number.wrapping_add(1), Release);
    }
}
