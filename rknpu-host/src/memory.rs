//! Device memory: address spaces, and the arenas in them that hold weights.

use crate::driver::{Buffer, Found, PAGE_BYTES, Space};
use crate::error::Shortage;
use crate::kernel::errno;
use crate::plan::{Load, Plan, Slots};
use crate::scratch::Scratch;
use crate::{CORES, Driver, Error, Result};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

const MAX_SPACES: usize = 16;
/// The weights that go in one 4 GiB window. The rest is left for scratch buffers at their largest.
const WINDOW_BUDGET: usize = 3328 << 20;
/// Arenas grow with what is already resident. Fragmented windows have been seen to refuse much larger ones.
const ARENA_BYTES: Range<usize> = 4 << 20..64 << 20;

/// One part in so many of the machine's RAM is never taken for weights. Both drivers get their pages in a way that makes
/// the kernel kill a process sooner than refuse.
const SPARE_RAM_SHARE: u64 = 32;

/// Where memory may be looked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Spaces {
    /// In the address spaces that are in use.
    Open,
    Any,
}

/// A large buffer that is shared out among panels of weights.
struct Arena {
    buffer: Arc<Buffer>,
    /// The end of each run of unused bytes, by its start. Neighbours are merged.
    free: BTreeMap<usize, usize>,
}

impl Arena {
    /// The first run that is long enough.
    fn take(&mut self, len: usize) -> Option<Extent> {
        let (&start, &end) = self.free.iter().find(|&(start, end)| end - start >= len)?;
        self.free.remove(&start);
        if start + len < end {
            self.free.insert(start + len, end);
        }
        Some(Extent { buffer: self.buffer.clone(), bytes: start..start + len })
    }

    fn give_back(&mut self, bytes: Range<usize>) {
        let before = self.free.range(..bytes.start).next_back().filter(|&(_, &end)| end == bytes.start);
        let start = before.map_or(bytes.start, |(&start, _)| start);
        let end = self.free.remove(&bytes.end).unwrap_or(bytes.end);
        self.free.insert(start, end);
    }
}

/// Part of an arena.
pub struct Extent {
    pub buffer: Arc<Buffer>,
    pub bytes: Range<usize>,
}

/// One address space. A job's programs, operands and weights must all be in the same one.
pub struct OpenSpace {
    pub scratch: [Scratch; CORES],
    arenas: [Vec<Arena>; CORES],
    pub space: Box<dyn Space>,
}

impl OpenSpace {
    fn alloc_weights(&self, found: &Found, core: usize, len: usize) -> Result<Buffer> {
        check_ram(found, len, SPARE_RAM_SHARE)?;
        self.space.alloc(core, len)
    }
}

/// Refuses a buffer that would leave less than one part in `share` of the RAM.
fn check_ram(found: &Found, len: usize, share: u64) -> Result<()> {
    let is_short = found.ram().is_some_and(|ram| ram.available < len as u64 + ram.total / share);
    if is_short { Err(refusal(errno::ENOMEM)) } else { Ok(()) }
}

/// Our own refusal of memory, in the form of a driver's.
fn refusal(errno: i32) -> Error {
    Error::System { call: "placing weights", cause: std::io::Error::from_raw_os_error(errno) }
}

fn bytes_of(arenas: &[Vec<Arena>]) -> usize {
    arenas.iter().flatten().map(|arena| arena.buffer.len()).sum()
}

/// All of a device's memory.
pub struct Memory {
    /// By the index of the space. The first that opens stays open, and serves products without resident weights.
    open_spaces: Vec<Option<OpenSpace>>,
    /// The index of that first one.
    pub home: usize,
    /// Where the last weights went. Earlier spaces are full.
    cursor: usize,
    pub cores: Vec<usize>,
    timeout: Duration,
    pub found: Found,
}

impl Memory {
    pub fn new(found: Found, cores: Vec<usize>, timeout: Duration) -> Result<Self> {
        let open_spaces = (0..MAX_SPACES).map(|_| None).collect();
        let mut memory = Self { open_spaces, home: 0, cursor: 0, cores, timeout, found };
        memory.home = memory.first_space_with(crate::scratch::FLOOR_BYTES, Spaces::Any, |_, _| Ok(()))?.0;
        Ok(memory)
    }

    pub fn open_space(&self, index: usize) -> &OpenSpace {
        self.open_spaces[index].as_ref().expect("a space stays open while it holds weights")
    }

    fn open(&self, index: usize) -> Result<OpenSpace> {
        let space = self.found.space(index, self.timeout)?;
        let mut scratch: [Scratch; CORES] = Default::default();
        for &core in &self.cores {
            scratch[core] = Scratch::new(&*space, core, &self.found)?;
        }
        Ok(OpenSpace { scratch, arenas: Default::default(), space })
    }

    /// Tries `attempt` in each space from the cursor on, until one has addresses left.
    fn first_space_with<T>(
        &mut self,
        needed: usize,
        spaces: Spaces,
        attempt: impl Fn(&mut OpenSpace, &Found) -> Result<T>,
    ) -> Result<(usize, T)> {
        for index in (self.cursor..MAX_SPACES).chain(0..self.cursor) {
            let was_open = self.open_spaces[index].is_some();
            if !was_open && spaces == Spaces::Open {
                continue;
            }

            // A space that was opened for this attempt is closed again if it fails.
            let outcome =
                self.open_spaces[index].take().map_or_else(|| self.open(index), Ok).and_then(|mut open_space| {
                    let outcome = attempt(&mut open_space, &self.found);
                    self.open_spaces[index] = (was_open || outcome.is_ok()).then_some(open_space);
                    outcome
                });
            match outcome {
                Ok(value) => {
                    self.cursor = index;
                    return Ok((index, value));
                }
                Err(error) if error.shortage() == Some(Shortage::Addresses) => {}
                Err(error) => return Err(self.explain(error, needed)),
            }
        }
        Err(Error::OutOfAddresses { needed, resident: self.arena_bytes() })
    }

    /// Turns a driver's refusal of `needed` bytes into the error that says what is short. Others stay as they are.
    pub fn explain(&self, error: Error, needed: usize) -> Error {
        match error.shortage() {
            Some(Shortage::Ram) => {
                Error::OutOfRam { needed, available: self.found.ram().map_or(0, |ram| ram.available) }
            }
            Some(Shortage::Addresses) => Error::OutOfAddresses { needed, resident: self.arena_bytes() },
            None => error,
        }
    }

    /// Waits for any job that an earlier call gave up on.
    pub fn settle(&self) -> Result<()> {
        self.open_spaces.iter().flatten().try_for_each(|open_space| open_space.space.settle())
    }

    /// Finds `len` bytes that `core` can read, and gives their space too.
    pub fn place(&mut self, core: usize, len: usize, spaces: Spaces) -> Result<(usize, Extent)> {
        self.first_space_with(len, spaces, |open_space, found| {
            let full = || refusal(errno::ENOSPC);
            if let Some(extent) = open_space.arenas[core].iter_mut().find_map(|arena| arena.take(len)) {
                return Ok(extent);
            }

            // A new arena is needed. Under `rocket` each core has a window of its own.
            let own = bytes_of(&open_space.arenas[core..=core]);
            let room = WINDOW_BUDGET.saturating_sub(if found.driver == Driver::Rocket {
                own
            } else {
                bytes_of(&open_space.arenas)
            });
            let least = len.next_multiple_of(PAGE_BYTES);
            if least > room {
                return Err(full());
            }

            // It doubles what the core has, or is as much of that as the driver serves.
            let mut size = own.clamp(ARENA_BYTES.start, ARENA_BYTES.end).clamp(least, room);
            let buffer = loop {
                match open_space.alloc_weights(found, core, size) {
                    Err(error) if error.is_no_room() && size > least => {
                        size = (size / 2).next_multiple_of(PAGE_BYTES).max(least)
                    }
                    outcome => break Arc::new(outcome?),
                }
            };
            let mut arena = Arena { free: BTreeMap::from([(0, size)]), buffer };
            let extent = arena.take(len).ok_or_else(full);
            open_space.arenas[core].push(arena);
            extent
        })
    }

    /// Takes an extent back, and frees its arena and its space if they are left empty.
    pub fn release(&mut self, space: usize, core: usize, extent: Extent) {
        let Some(open_space) = &mut self.open_spaces[space] else { return };
        open_space.arenas[core].retain_mut(|arena| {
            if Arc::ptr_eq(&arena.buffer, &extent.buffer) {
                arena.give_back(extent.bytes.clone());
            }

            // Only an empty arena has one free run of its whole length.
            arena.free.get(&0) != Some(&arena.buffer.len())
        });
        if space != self.home && bytes_of(&open_space.arenas) == 0 {
            self.open_spaces[space] = None;
        }
        self.cursor = self.cursor.min(space);
    }

    /// Makes sure of every scratch buffer that a plan needs.
    pub fn reserve_for(&mut self, plan: &Plan) -> Result<()> {
        for (index, step) in plan.steps.iter().enumerate() {
            step.usage.iter().try_for_each(|usage| self.reserve(usage.space, plan.slots(index), usage.loads))?;
        }
        Ok(())
    }

    /// The same for one step's loads in one space.
    pub fn reserve(&mut self, space: usize, slots: Slots, loads: [Load; CORES]) -> Result<()> {
        let open_space = self.open_spaces[space].as_mut().expect("a space stays open while it holds weights");
        self.cores.iter().try_for_each(|&core| {
            let alloc = |len| {
                // Weights leave the spare RAM alone, so that scratch can have half of it.
                check_ram(&self.found, len, 2 * SPARE_RAM_SHARE)?;
                open_space.space.alloc(core, len)
            };
            open_space.scratch[core].reserve(alloc, &self.found, slots, loads[core])
        })
    }

    /// Memory in the first space that no arena holds.
    pub fn alloc(&self, core: usize, len: usize) -> Result<Buffer> {
        self.open_space(self.home).alloc_weights(&self.found, core, len).map_err(|error| self.explain(error, len))
    }

    pub fn arena_bytes(&self) -> usize {
        self.open_spaces.iter().flatten().map(|open_space| bytes_of(&open_space.arenas)).sum()
    }

    pub fn scratch_bytes(&self) -> usize {
        self.open_spaces.iter().flatten().flat_map(|open_space| &open_space.scratch).map(Scratch::bytes).sum()
    }
}
