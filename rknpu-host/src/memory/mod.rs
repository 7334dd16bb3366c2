//! Device memory: address spaces, and which of them weights, caches and blocks go to.

mod arena;
mod forecast;

pub use arena::Extent;

use crate::driver::{Buffer, Found, PAGE_BYTES, Space};
use crate::error::Shortage;
use crate::kernel::errno;
use crate::plan::{Demand, Plan, Slots};
use crate::scratch::Scratch;
use crate::{CORES, Driver, Error, Options, Result};
use arena::Arena;
use forecast::Forecast;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Duration;

const MAX_SPACES: usize = 16;
/// Arenas grow with what is already resident. Fragmented windows have been seen to refuse much larger ones.
const ARENA_BYTES: Range<usize> = 4 << 20..64 << 20;

/// One part in so many of the machine's RAM is never taken for weights. Both drivers get their pages in a way that makes
/// the kernel kill a process sooner than refuse.
const SPARE_RAM_SHARE: u64 = 32;

/// Where memory may be looked for.
#[derive(Clone, Copy, PartialEq)]
pub enum Spaces {
    Only(usize),
    /// In each from the cursor's on, be it open or not.
    Any,
}

/// A buffer for each of some cores, which is freed when it is dropped. They are all in one space.
pub struct OwnBuffers {
    pub space: usize,
    pub by_core: [Option<Arc<Buffer>>; CORES],
}

/// One address space. A job's programs, operands and weights must all be in the same one.
pub struct OpenSpace {
    pub scratch: [Scratch; CORES],
    arenas: [Vec<Arena>; CORES],
    /// The [`OwnBuffers`] that it has given out, by core.
    lent: [Vec<Weak<Buffer>>; CORES],
    /// See [`Options::window_budget`].
    budget: usize,
    pub space: Box<dyn Space>,
}

impl OpenSpace {
    fn alloc_weights(&self, found: &Found, core: usize, len: usize) -> Result<Buffer> {
        check_ram(found, len, SPARE_RAM_SHARE)?;
        self.space.alloc(core, len)
    }

    /// The bytes that a core has here, scratch aside.
    fn held(&self, core: usize) -> usize {
        let lent = self.lent[core].iter().filter_map(Weak::upgrade).map(|buffer| buffer.len());
        bytes_of(&self.arenas[core..=core]) + lent.sum::<usize>()
    }

    /// What is left of the budget of a core's window.
    fn room(&self, found: &Found, core: usize) -> usize {
        self.budget.saturating_sub(cores_of_window(found, core).map(|core| self.held(core)).sum())
    }

    fn is_unused(&self) -> bool {
        self.arenas.iter().all(Vec::is_empty) && self.lent.iter().flatten().all(|buffer| buffer.strong_count() == 0)
    }

    /// Finds `len` bytes in a core's arenas, and allocates another arena if none has room. That has no more than `wanted`
    /// bytes, unless `len` is more. `wanted` is the core's part of the weights that this space still expects, or
    /// `usize::MAX` if that is not known. `found` is the NPU with its driver.
    fn place(&mut self, found: &Found, core: usize, len: usize, wanted: usize) -> Result<Extent> {
        if let Some(extent) = self.arenas[core].iter_mut().find_map(|arena| arena.take(len)) {
            return Ok(extent);
        }

        // A new arena is needed.
        let room = self.room(found, core);
        let least = len.next_multiple_of(PAGE_BYTES);
        if least > room {
            return Err(refusal(errno::ENOSPC));
        }

        // It doubles the bytes that the core has in arenas, within limits, and is halved for as long as the driver refuses
        // it. The last room of a window is shared among its cores, as one core's part is of no use once another has none.
        let doubling = bytes_of(&self.arenas[core..=core]).clamp(ARENA_BYTES.start, ARENA_BYTES.end);
        let own_room = room / cores_of_window(found, core).len();
        let mut size = doubling.min(wanted).min(own_room).max(least) / PAGE_BYTES * PAGE_BYTES;
        let mut arena = loop {
            match self.alloc_weights(found, core, size) {
                Err(error) if error.is_no_room() && size > least => {
                    size = (size / 2).next_multiple_of(PAGE_BYTES).max(least)
                }
                outcome => break Arena::new(outcome?),
            }
        };
        let extent = arena.take(len).expect("the arena is large enough");
        self.arenas[core].push(arena);
        Ok(extent)
    }

    /// Gives each core whose length in bytes is not 0 a buffer of its own, which counts against the window's budget while
    /// it lives.
    fn lend(&mut self, found: &Found, lens: [usize; CORES]) -> Result<[Option<Arc<Buffer>>; CORES]> {
        let mut buffers: [Option<Arc<Buffer>>; CORES] = Default::default();
        for (core, len) in lens.into_iter().enumerate().filter(|&(_, len)| len > 0) {
            if len > self.room(found, core) {
                return Err(refusal(errno::ENOSPC));
            }
            let buffer = buffers[core].insert(Arc::new(self.alloc_weights(found, core, len)?));
            self.lent[core].retain(|earlier| earlier.strong_count() > 0);
            self.lent[core].push(Arc::downgrade(buffer));
        }
        Ok(buffers)
    }
}

/// The cores that share a window with this one. Under `rocket` each has its own.
fn cores_of_window(found: &Found, core: usize) -> Range<usize> {
    if found.driver == Driver::Rocket { core..core + 1 } else { 0..CORES }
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
    arenas.iter().flatten().map(Arena::len).sum()
}

/// All of a device's memory.
pub struct Memory {
    /// By the index of the space. The first that opens stays open.
    open_spaces: Vec<Option<OpenSpace>>,
    /// The index of that first one.
    pub home: usize,
    /// That of the space in which the last product ran. Work that could run in any stays there, which saves a switch.
    pub current: usize,
    /// Where the last weights went. Earlier spaces have had their share.
    cursor: usize,
    /// The bytes of all extents.
    placed: usize,
    forecast: Option<Forecast>,
    pub cores: Vec<usize>,
    timeout: Duration,
    window_budget: usize,
    pub found: Found,
}

impl Memory {
    /// Opens the first address space that has room for the scratch of `cores`. That becomes the home, which stays open. It
    /// is also the `current` space, for work that could run in any, and the `cursor`, where the search for room for weights
    /// starts. No bytes of weights are `placed` yet, and there is no `forecast` of how many will come.
    pub fn new(found: Found, cores: Vec<usize>, options: &Options) -> Result<Self> {
        let mut memory = Self {
            open_spaces: (0..MAX_SPACES).map(|_| None).collect(),
            home: 0,
            current: 0,
            cursor: 0,
            placed: 0,
            forecast: None,
            cores,
            timeout: options.timeout,
            window_budget: options.window_budget,
            found,
        };
        // Opening a space allocates several scratch buffers for each core. `FLOOR_BYTES` is only the size that an error reports.
        let (home, ()) = memory.first_space_with(0..MAX_SPACES, crate::scratch::FLOOR_BYTES, |_, _| Ok(()))?;
        Ok(Self { home, current: home, cursor: home, ..memory })
    }

    pub fn open_space(&self, index: usize) -> &OpenSpace {
        self.open_spaces[index].as_ref().expect("a space stays open while it holds anything")
    }

    /// Opens address space number `index`, with the first scratch buffers of each core in use. It has no arenas yet, and
    /// has `lent` no buffers to caches or blocks.
    fn open(&self, index: usize) -> Result<OpenSpace> {
        let space = self.found.space(index, self.timeout)?;
        let mut scratch: [Scratch; CORES] = Default::default();
        for &core in &self.cores {
            scratch[core] = Scratch::new(&*space, core, &self.found)?;
        }
        Ok(OpenSpace {
            scratch,
            arenas: Default::default(),
            lent: Default::default(),
            budget: self.window_budget,
            space,
        })
    }

    /// Tries `attempt` in each of some spaces, opened if need be, until one has addresses left. Gives that one's index with
    /// the result. Any other failure ends the search. `needed` is only the size in bytes that an error reports.
    fn first_space_with<T>(
        &mut self,
        candidates: impl IntoIterator<Item = usize>,
        needed: usize,
        attempt: impl Fn(&mut OpenSpace, &Found) -> Result<T>,
    ) -> Result<(usize, T)> {
        for index in candidates {
            let was_open = self.open_spaces[index].is_some();

            // A space that was opened for this attempt is closed again if it fails.
            let outcome =
                self.open_spaces[index].take().map_or_else(|| self.open(index), Ok).and_then(|mut open_space| {
                    let outcome = attempt(&mut open_space, &self.found);
                    self.open_spaces[index] = (was_open || outcome.is_ok()).then_some(open_space);
                    outcome
                });
            match outcome {
                Ok(value) => return Ok((index, value)),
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

    /// See [`Device::expect_weights`](crate::Device::expect_weights).
    pub fn expect_weights(&mut self, coming: usize) {
        let windows = if self.found.driver == Driver::Rocket { self.cores.len() } else { 1 };
        let held = self.open_spaces[self.cursor].as_ref().map_or(0, |open_space| bytes_of(&open_space.arenas));
        self.forecast = Some(Forecast::new(self.placed, coming, held, windows * self.window_budget));
    }

    /// Whether more weights are expected, and the cursor's space has had its share of them.
    pub fn has_had_its_share(&mut self) -> bool {
        self.forecast.take_if(|forecast| forecast.is_met(self.placed));
        self.forecast.as_ref().is_some_and(|forecast| forecast.due(self.placed) == 0)
    }

    /// Sends the next weights to a space that is not in use yet, if there is one.
    pub fn move_on(&mut self) {
        self.cursor = self.open_spaces.iter().position(Option::is_none).unwrap_or(self.cursor);
        self.forecast.iter_mut().for_each(|forecast| forecast.move_on(self.placed));
    }

    fn round_from_cursor(&self) -> impl Iterator<Item = usize> + use<> {
        (self.cursor..MAX_SPACES).chain(0..self.cursor)
    }

    /// The spaces that are open, in the order in which weights try them.
    pub fn spaces_in_use(&self) -> Vec<usize> {
        self.round_from_cursor().filter(|&index| self.open_spaces[index].is_some()).collect()
    }

    /// Finds `len` bytes for weights that `core` can read, in one of `spaces`, and gives the index of that space too. The
    /// search starts at the cursor, the space where the last weights went, and goes round.
    pub fn place(&mut self, core: usize, len: usize, spaces: Spaces) -> Result<(usize, Extent)> {
        // The pages of an arena are taken from the RAM whether they are used or not.
        // So a new one keeps to a core's part of the weights that this space still expects.
        let wanted = self.forecast.as_ref().map_or(usize::MAX, |forecast| forecast.due(self.placed) / self.cores.len());
        let candidates = self.round_from_cursor().filter(|&index| [Spaces::Any, Spaces::Only(index)].contains(&spaces));
        let (space, extent) =
            self.first_space_with(candidates, len, |open_space, found| open_space.place(found, core, len, wanted))?;
        self.cursor = space;
        self.placed += len;
        Ok((space, extent))
    }

    /// Gives each core whose length is not 0 a buffer: in the current space, or else in one that is open, or else in a new one.
    pub fn own_buffers(&mut self, lens: [usize; CORES]) -> Result<OwnBuffers> {
        let mut candidates = Vec::from_iter(0..MAX_SPACES);
        candidates.sort_by_key(|&index| (index != self.current, self.open_spaces[index].is_none()));
        let (space, by_core) =
            self.first_space_with(candidates, lens.iter().sum(), |open_space, found| open_space.lend(found, lens))?;
        Ok(OwnBuffers { space, by_core })
    }

    /// Takes an extent back, and frees its arena and its space if they are left empty.
    pub fn release(&mut self, space: usize, core: usize, extent: Extent) {
        let Some(open_space) = &mut self.open_spaces[space] else { return };
        open_space.arenas[core].retain_mut(|arena| {
            arena.give_back(&extent);
            !arena.is_unused()
        });
        self.placed -= extent.bytes.len();
        // That space has room again. The search for the next weights' space starts at the cursor, which goes back to this one
        // if it has passed it, and otherwise stays.
        self.cursor = self.cursor.min(space);
        self.close_unused_spaces();
    }

    /// Closes the spaces that hold nothing but scratch, which is freed with them. The home space stays open. Dropping
    /// [`OwnBuffers`] does not tell the memory, so each call that runs jobs or uploads `Weights` starts with this.
    pub fn close_unused_spaces(&mut self) {
        for (index, open_space) in self.open_spaces.iter_mut().enumerate() {
            open_space.take_if(|open_space| index != self.home && open_space.is_unused());
        }
        if self.open_spaces[self.current].is_none() {
            self.current = self.home;
        }
    }

    /// Makes sure of every scratch buffer that a plan needs.
    pub fn reserve_for(&mut self, plan: &Plan) -> Result<()> {
        for (index, round) in plan.rounds.iter().enumerate() {
            round.usage.iter().try_for_each(|usage| self.reserve(usage.space, plan.slots(index), usage.demands))?;
        }
        Ok(())
    }

    /// Sees that each core has scratch buffers in `space` that are large enough for its demand in one round. `slots` says
    /// which of its buffers that round uses.
    pub fn reserve(&mut self, space: usize, slots: Slots, demands: [Demand; CORES]) -> Result<()> {
        let open_space = self.open_spaces[space].as_mut().expect("a space stays open while it holds anything");
        self.cores.iter().try_for_each(|&core| {
            let alloc = |len| {
                // Weights must leave one part in `SPARE_RAM_SHARE` of the RAM free. Scratch may take half of that.
                check_ram(&self.found, len, 2 * SPARE_RAM_SHARE)?;
                open_space.space.alloc(core, len)
            };
            open_space.scratch[core].reserve(alloc, &self.found, slots, demands[core])
        })
    }

    /// A small buffer in the first space, for the length of a call.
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
