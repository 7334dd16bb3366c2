//! The host's side of a *board*: the shared page through which several DSP processes, its *members*, wait for each other.
//! [`fastrpc_idl::fence`] has the protocol.

use super::{Link, Memory};
use crate::Error;
use fastrpc_idl::VECTOR_BYTES;
use fastrpc_idl::batch::PAGE_BYTES;
use fastrpc_idl::fence::{HOST, Line, MAX_MEMBERS};
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Weak};

/// The number of a board's first barrier. The numbers wrap within the first graph, so that wrapping is no rare case.
const FIRST_BARRIER: u32 = u32::MAX - 6;

/// What the batches in flight know of their board.
pub(crate) struct Fences {
    pub memory: Memory,
    members: Vec<Weak<Link>>,
    /// The number of the next barrier.
    next: AtomicU32,
    /// Whether it has been cancelled, which is for good.
    broken: AtomicBool,
}

impl Fences {
    /// Takes the number for a new barrier.
    pub fn next_barrier(&self) -> u32 {
        self.next.fetch_add(1, SeqCst)
    }

    /// Releases whoever waits at a barrier, now or later.
    pub fn cancel(&self) {
        self.broken.store(true, SeqCst);
        self.write(HOST, Line { arrived: 0, failed: 1 });
    }

    fn write(&self, index: usize, line: Line) {
        // SAFETY: the line is within the page. DSPs read it at any time, hence the volatile write.
        unsafe { self.memory.ptr.add(index * VECTOR_BYTES).cast().write_volatile(line) };
    }

    pub(super) fn members(&self) -> impl Iterator<Item = Arc<Link>> {
        self.members.iter().filter_map(Weak::upgrade)
    }
}

/// Owns a board. Dropping it waits for its members, so that no link ever frees it while locked.
pub(crate) struct Board(Arc<Fences>);

impl Board {
    /// Gives a board for `links`. That is the one kept in `slot`, if no failure has cancelled it and its members are just
    /// these, in this order. Otherwise a new one replaces it there.
    pub fn of<'a>(slot: &'a mut Option<Self>, links: &[Arc<Link>]) -> Result<&'a Self, Error> {
        let has_members = |board: &Self| board.members.iter().map(Weak::as_ptr).eq(links.iter().map(Arc::as_ptr));
        let kept = slot.take().filter(|board| !board.broken.load(SeqCst) && has_members(board));
        let board = match kept {
            Some(board) => board,
            None => Self::new(links)?,
        };
        Ok(slot.insert(board))
    }

    /// Makes a board whose members are `links`, in that order. There must be at least one.
    fn new(links: &[Arc<Link>]) -> Result<Self, Error> {
        if links.len() > MAX_MEMBERS {
            return Err(Error::Invalid(format!(
                "{} DSP processes cannot work together; {MAX_MEMBERS} can",
                links.len()
            )));
        }
        let memory = Memory::new(&links[0].driver, PAGE_BYTES)?;
        let members = links.iter().map(Arc::downgrade).collect();
        let fences = Fences { memory, members, next: FIRST_BARRIER.into(), broken: false.into() };
        // Each member's line has the number of the last barrier that it has come to. The numbers start just below `u32::MAX`
        // and wrap, so the zeros of a new page would count as being past the first barrier.
        for member in 0..links.len() {
            fences.write(member, Line { arrived: FIRST_BARRIER - 1, failed: 0 });
        }
        Ok(Self(Arc::new(fences)))
    }

    pub fn downgrade(&self) -> Weak<Fences> {
        Arc::downgrade(&self.0)
    }
}

impl Deref for Board {
    type Target = Fences;

    fn deref(&self) -> &Fences {
        &self.0
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.members().for_each(|link| link.settle());
    }
}
