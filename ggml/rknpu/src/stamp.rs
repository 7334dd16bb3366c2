//! Tells whether a weight has changed since its copy was made.
//!
//! Nothing announces a write by an op on the CPU, or through a tensor's pointer. So a copy keeps a hash of the weight's
//! bytes, and is checked before each use. Pages that are still [sealed](crate::pages) need not be read for that.

use crate::pages::{PageMap, Pages, page_bytes};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, Weak};
use twox_hash::XxHash3_64;

/// Fewer bytes are hashed about as quickly as the kernel is asked, and each seal takes one of the process's mappings.
const LEAST_SEALED_BYTES: usize = 64 << 10;

/// Sealed addresses, by their start. They never overlap.
type Seals = BTreeMap<usize, Arc<Range<usize>>>;

/// What some bytes held.
pub struct Stamp {
    addresses: Range<usize>,
    hash: u64,
    /// Their whole pages. It lapses when any of those is sealed anew, which would hide earlier writes.
    seal: Weak<Range<usize>>,
    /// The hashes of the bytes before and after those pages.
    ends: [u64; 2],
}

/// Memory whose parts can be stamped.
pub struct Stamped {
    pub pages: Pages,
    seals: Mutex<Seals>,
}

impl Stamped {
    pub fn new(pages: Pages) -> Self {
        Self { pages, seals: Mutex::default() }
    }

    fn seals(&self) -> MutexGuard<'_, Seals> {
        crate::lock(&self.seals)
    }

    /// Records a hash of some bytes, by which `matches` can tell later whether they have changed. Where it can, it also
    /// seals the whole pages among them, so that the kernel shows any write there, and only the bytes at the two ends need
    /// hashing again.
    ///
    /// # Safety
    /// 1. Nothing may write at `addresses` during the call.
    pub unsafe fn stamp(&self, addresses: Range<usize>) -> Stamp {
        // SAFETY: obligation 1.
        unsafe {
            let pages = addresses.start.next_multiple_of(page_bytes())..addresses.end / page_bytes() * page_bytes();
            let seal = self.seal(pages.clone());
            Stamp {
                hash: self.hash(addresses.clone()),
                // Without a seal, only the hash of the whole is ever compared, so the ends need none.
                ends: seal.as_ref().map_or([0; 2], |_| self.hash_ends(&addresses, &pages)),
                seal: seal.unwrap_or_default(),
                addresses,
            }
        }
    }

    /// Whether some bytes are as they were when `stamp` recorded their hash. Sealed pages are mapped privately from a file in
    /// RAM, so a write makes a copy, which the kernel's page map shows. If the whole pages among the bytes are still sealed,
    /// only the bytes before and after those are hashed. Otherwise all are.
    ///
    /// # Safety
    /// 1. Nothing may write those bytes during the call.
    pub unsafe fn matches(&self, stamp: &Stamp) -> bool {
        let seals = self.seals();
        let sealed = stamp.seal.upgrade().filter(|pages| PageMap::get().is_some_and(|map| map.is_sealed(pages)));
        let sealed = sealed.map(|pages| Range::clone(&pages));
        drop(seals);
        // SAFETY: obligation 1.
        unsafe {
            match sealed {
                Some(pages) => self.hash_ends(&stamp.addresses, &pages) == stamp.ends,
                None => self.hash(stamp.addresses.clone()) == stamp.hash,
            }
        }
    }

    /// Seals some pages, unless they still are, so that the kernel will show any write to them. The result is a handle that
    /// can be upgraded until any of those pages is sealed anew. That hides earlier writes, so the seals that overlap the
    /// new one are dropped.
    ///
    /// It gives `None` if there is no page map, the pages are too few to be worth it, or the system refuses.
    ///
    /// # Safety
    /// 1. Nothing may write the pages during the call.
    unsafe fn seal(&self, pages: Range<usize>) -> Option<Weak<Range<usize>>> {
        let map = PageMap::get().filter(|_| pages.len() >= LEAST_SEALED_BYTES)?;
        let mut seals = self.seals();
        if let Some(same) = seals.get(&pages.start).filter(|known| ***known == pages && map.is_sealed(known)) {
            return Some(Arc::downgrade(same));
        }
        while let Some((&start, _)) = seals.range(..pages.end).next_back().filter(|(_, known)| known.end > pages.start)
        {
            seals.remove(&start);
        }
        // SAFETY: obligation 1.
        let sealed = unsafe { self.pages.seal(pages.clone()) };
        sealed.inspect_err(|error| log::debug!("a weight will be hashed at each use: {error}")).ok()?;
        Some(Arc::downgrade(seals.entry(pages.start).or_insert(Arc::new(pages))))
    }

    /// # Safety
    /// 1. Nothing may write at `addresses` during the call.
    unsafe fn hash(&self, addresses: Range<usize>) -> u64 {
        // SAFETY: obligation 1.
        XxHash3_64::oneshot(unsafe { self.pages.bytes(addresses) })
    }

    /// Hashes the bytes of `addresses` that lie before `pages`, and those after.
    ///
    /// # Safety
    /// 1. Nothing may write at `addresses` during the call.
    unsafe fn hash_ends(&self, addresses: &Range<usize>, pages: &Range<usize>) -> [u64; 2] {
        // SAFETY: obligation 1.
        [addresses.start..pages.start, pages.end..addresses.end].map(|end| unsafe { self.hash(end) })
    }
}
