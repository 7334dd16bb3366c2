//! The slow path to DDR: what an access costs, and whether the core, DMA, the host and other sessions agree on the data.

use super::line::*;
use super::{Area, LINE, RegionKind, lines_of};
use crate::Hazard;
use crate::machine::Machine;
use crate::report::{Fault, Who};
use crate::thread::State;

/// Sessions signal each other by racing on one line: one stores and cleans while the other invalidates and loads. A
/// scalar load within this many cycles of the store, or of its own fill, is taken for such a race.
const HANDSHAKE_CYCLES: i32 = 4096;
/// Misses queue for this long before they hold a thread up. It also covers the gap between threads' clocks.
const MISS_BUFFER_CYCLES: u64 = 320;

/// A load or store by the core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Access {
    pub write: bool,
    /// Whether it passes L1 by, as HVX and the C library's streaming routines do.
    pub wide: bool,
}

impl Access {
    pub const SCALAR_LOAD: Access = Access { write: false, wide: false };
    pub const SCALAR_STORE: Access = Access { write: true, wide: false };
    pub const WIDE_LOAD: Access = Access { write: false, wide: true };
    pub const WIDE_STORE: Access = Access { write: true, wide: true };

    pub fn verb(self) -> &'static str {
        if self.write { "store to" } else { "load from" }
    }
}

/// What a cache instruction or call does.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Maintenance {
    pub clean: bool,
    pub invalidate: bool,
}

/// Gives a bit for each byte of `line` that lies among `len` bytes at `address`.
fn byte_mask(line: usize, address: u32, len: u32) -> u128 {
    let start = line as u64 * u64::from(LINE);
    // The bits of the bytes before an address. For all 128 the shift overflows, and 0 − 1 is all ones.
    let below = |edge: u64| 1u128.checked_shl(edge.saturating_sub(start).min(128) as u32).unwrap_or(0).wrapping_sub(1);
    below(u64::from(address) + u64::from(len)) & !below(u64::from(address))
}

/// Gives a bit for each byte in which two lines differ.
fn differing_bytes(a: &[u8; LINE as usize], b: &[u8; LINE as usize]) -> u128 {
    let flags: [u8; LINE as usize] = std::array::from_fn(|n| u8::from(a[n] != b[n]));
    // The factor has a bit at each multiple of 7, from 7 to 56. So the flag of byte `n`, at bit 8n, reaches bit 56 + n,
    // and the top byte gathers all eight.
    let gather = |eight: [u8; 8]| (u64::from_le_bytes(eight).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u8;
    u128::from_le_bytes(bytemuck::cast::<_, [[u8; 8]; 16]>(flags).map(gather))
}

/// The cycles from a time that the cache has kept, of which it has only the low bits, to `now`. It may be negative.
fn age(since: u32, now: u64) -> i32 {
    (now as u32).wrapping_sub(since) as i32
}

fn address_of(line: usize) -> u32 {
    line as u32 * LINE
}

impl Machine {
    /// Checks the core's access to DDR for hazards, and brings its lines into the cache. Gives the simulator's pointer,
    /// valid for `len` bytes, and the cycles of stall. A line is stale if memory has changed behind it, and peers are other
    /// sessions.
    pub fn touch(&mut self, who: Who, address: u32, len: u32, access: Access) -> Result<(*mut u8, u64), Fault> {
        let Some(region) = self.processes[who.process].space.region_mut(address, len.into()) else {
            let text = format!("{len}-byte {} unmapped address {address:#010x}", access.verb());
            return Err(Fault::new(Hazard::Unmapped, text));
        };
        if access.write && !region.writable {
            return Err(Fault::new(Hazard::Unmapped, format!("store to read-only address {address:#010x}")));
        }
        region.cached = true;
        let shared = matches!(region.kind, RegionKind::Shared(_));
        if region.dma_may_race(access.write) {
            self.check_transfers(who, Area::flat(address, len), access.write, "the core")?;
        }
        let mut stall = 0;
        for line in lines_of(address, len) {
            let state = self.processes[who.process].cache.state[line];
            if state & DESCRIPTOR != 0 {
                self.touch_descriptor(who, address, len, access.write)?;
            }
            if state & STALE != 0 {
                self.check_stale(who, line, byte_mask(line, address, len), access)?;
            }
            if shared && self.processes.len() > 1 {
                self.check_peers(who, line, access)?;
            }
            stall += self.update_caches(Who { now: who.now + stall, ..who }, line, shared, access);
        }
        Ok((self.processes[who.process].space.host(address), stall))
    }

    /// Updates the caches for an access to one line, and gives the cycles of stall. A wide access is a vector's, which
    /// passes L1 by. `since` has the low bits of the cycle at which a line came, will come or became dirty. Misses queue on
    /// the path to DDR, and a thread feels only the part of that queue beyond `MISS_BUFFER_CYCLES`.
    fn update_caches(&mut self, who: Who, line: usize, shared: bool, access: Access) -> u64 {
        let path_free = &mut self.npus[self.processes[who.process].npu].miss_path_free;
        let cache = &mut self.processes[who.process].cache;
        let timing = &self.timing;
        let state = cache.state[line];
        let mut stall = 0;

        // A miss in L2 takes its turn on the path to DDR. A line that a prefetch is bringing costs only the rest of
        // that.
        if state & IN_L2 == 0 {
            cache.fill_l2(line, shared);
            if state & VALID == 0 {
                cache.since[line] = who.now as u32;
            }
            self.stats.cache_fills += u64::from(!access.write);
            let (latency, mb_per_s) = match access {
                Access::SCALAR_LOAD => (timing.scalar_miss, timing.load_mb_per_s),
                Access::WIDE_LOAD => (timing.vector_miss, timing.load_mb_per_s),
                _ => (0, timing.store_mb_per_s),
            };
            *path_free = path_free.max(who.now as f64) + timing.cycles_to_move(LINE.into(), mb_per_s);
            stall = latency.max((*path_free as u64).saturating_sub(who.now + MISS_BUFFER_CYCLES));
        } else if state & COMING != 0 {
            cache.state[line] &= !COMING;
            // A demand load overtakes a long queue of prefetches.
            let left = (cache.since[line].wrapping_sub(who.now as u32) as i32).max(0) as u64;
            stall = if access.write { 0 } else { left.min(timing.vector_miss) };
        }

        // Only scalar loads fill L1, and a wide store takes its line out of there.
        match access {
            Access::SCALAR_LOAD if state & IN_L1 == 0 => {
                cache.fill_l1(line);
                stall = stall.max(timing.l1_miss);
            }
            Access::WIDE_LOAD => stall = stall.max(timing.l2_vector),
            Access::WIDE_STORE => cache.state[line] &= !IN_L1,
            _ => {}
        }
        if access.write && state & DIRTY == 0 {
            cache.state[line] |= DIRTY;
            cache.writer[line] = who.pc;
            cache.since[line] = who.now as u32;
        }
        stall
    }

    /// Reports a missing invalidation if an access depends on a line that has changed in memory since it was cached.
    /// `bytes` has a bit for each byte that it touches. A handshake is let pass: a scalar load of a line that was cached
    /// only just now and that another session changed, since sessions signal each other by such races.
    fn check_stale(&mut self, who: Who, line: usize, bytes: u128, access: Access) -> Result<(), Fault> {
        let cache = &mut self.processes[who.process].cache;
        let (changed, by) = cache.changed[&line];
        let recent = age(cache.since[line], who.now) <= HANDSHAKE_CYCLES;
        let handshake = cache.state[line] & BY_PEER != 0 && access == Access::SCALAR_LOAD && recent;
        // A load is harmless if it misses the changed bytes.
        if !access.write && (changed & bytes == 0 || handshake) {
            return Ok(());
        }
        // A store is harmless if it covers them all. Any other would write old bytes back with its line.
        cache.clear_stale(line);
        if access.write && changed & !bytes == 0 {
            return Ok(());
        }
        self.hazard(who, Hazard::MissingInvalidate, |_| {
            let address = address_of(line) + bytes.trailing_zeros();
            format!("{} {address:#010x}, whose line was cached before {by} wrote to it", access.verb())
        })
    }

    /// Where other sessions may have cached the same line of a shared buffer: each one's process, and the line's number
    /// there.
    fn peer_lines(&self, process: usize, line: usize) -> Vec<(usize, usize)> {
        let address = address_of(line);
        let Some(region) = self.processes[process].space.region(address, 1) else { return Vec::new() };
        let RegionKind::Shared(fd) = region.kind else { return Vec::new() };
        let others = self.processes.iter().filter(|&(other, _)| other != process);
        let theirs = others.filter_map(|(other, peer)| Some((other, peer.space.shared(fd).filter(|r| r.cached)?.base)));
        theirs.map(|(other, base)| (other, ((base + (address - region.base)) / LINE) as usize)).collect()
    }

    /// Checks an access to a shared line against the other sessions' caches. A store makes their copies stale. A line that
    /// is dirty in one of them is a hazard, but for a handshake: a scalar load just after the other's store, since sessions
    /// signal each other by such races.
    fn check_peers(&mut self, who: Who, line: usize, access: Access) -> Result<(), Fault> {
        for (peer, theirs) in self.peer_lines(who.process, line) {
            let cache = &mut self.processes[peer].cache;
            let handshake = access == Access::SCALAR_LOAD && age(cache.since[theirs], who.now) <= HANDSHAKE_CYCLES;
            if cache.state[theirs] & DIRTY != 0 && !handshake {
                let hazard = if access.write { Hazard::SharedLine } else { Hazard::MissingFlush };
                self.hazard(who, hazard, |machine| {
                    let writer = machine.writer(peer, theirs);
                    format!("{} line {:#010x}, which another session {writer}", access.verb(), address_of(line))
                })?;
            } else if access.write {
                cache.mark_stale(theirs, u128::MAX, "another session", BY_PEER);
            }
        }
        Ok(())
    }

    /// Says who made a line dirty, as the end of a sentence.
    fn writer(&self, process: usize, line: usize) -> String {
        let process = &self.processes[process];
        format!("wrote in {} and has not flushed", process.locate(process.cache.writer[line]))
    }

    /// Starts bringing the lines of `area` into L2, up to the first that is not mapped and no more than L2 holds. The
    /// prefetcher takes them one after another, and `since` gets the cycle at which each will arrive.
    pub fn prefetch(&mut self, who: Who, area: Area) {
        if area.rows == 0 || u64::from(area.address) + area.extent() > u64::from(u32::MAX) {
            return;
        }
        let process = &mut self.processes[who.process];
        let timing = &self.timing;
        let free = &mut self.npus[process.npu].prefetch_free;
        // A new request replaces what is left of a long one: it waits behind an eighth of L2 at most.
        *free = (*free).clamp(who.now, who.now + timing.prefetch_line * timing.l2_lines as u64 / 8);
        for line in area.line_runs().flatten().take(timing.l2_lines) {
            let Some(region) = process.space.region_mut(address_of(line), 1) else { break };
            if process.cache.state[line] & IN_L2 == 0 {
                region.cached = true;
                process.cache.fill_l2(line, matches!(region.kind, RegionKind::Shared(_)));
                process.cache.state[line] |= COMING;
                *free += timing.prefetch_line;
                process.cache.since[line] = (*free + timing.scalar_miss) as u32;
                self.stats.cache_fills += 1;
            }
        }
    }

    /// `dcfetch`, which costs the thread nothing. A line that has arrived in L2 goes into L1, and one that is in neither is
    /// asked for in L2.
    pub fn prefetch_to_l1(&mut self, who: Who, address: u32) {
        let cache = &mut self.processes[who.process].cache;
        let line = (address / LINE) as usize;
        match cache.state[line] & (IN_L1 | IN_L2 | COMING) {
            IN_L2 => cache.fill_l1(line),
            0 => self.prefetch(who, Area::flat(address, 1)),
            _ => {}
        }
    }

    /// Writes a line back if it is dirty, and gives the cycles that takes. Other sessions' copies then become stale. A line
    /// that has left L2 costs nothing: it still counts as dirty only for finding hazards.
    fn clean(&mut self, process: usize, line: usize) -> u64 {
        let state = &mut self.processes[process].cache.state[line];
        let was = *state;
        *state &= !DIRTY;
        if was & (DIRTY | SHARED) == DIRTY | SHARED && self.processes.len() > 1 {
            for (peer, theirs) in self.peer_lines(process, line) {
                self.processes[peer].cache.mark_stale(theirs, u128::MAX, "another session", BY_PEER);
            }
        }
        if was & (DIRTY | IN_L2) == DIRTY | IN_L2 { self.timing.write_back } else { 0 }
    }

    /// Cleans or invalidates a range, and gives the cycles that its write-backs take.
    pub fn maintain(&mut self, process: usize, address: u32, len: u32, what: Maintenance) -> Result<u64, Fault> {
        if len == 0 || self.in_vtcm(address) {
            return Ok(0);
        }
        let Some(region) = self.processes[process].space.region(address, len.into()) else {
            let text = format!("cache maintenance of {len} bytes at unmapped address {address:#010x}");
            return Err(Fault::new(Hazard::Unmapped, text));
        };
        let mut cycles = 0;
        for line in lines_of(address, if region.cached { len } else { 0 }) {
            if self.processes[process].cache.state[line] & VALID != 0 {
                if what.clean {
                    cycles += self.clean(process, line);
                }
                if what.invalidate {
                    self.processes[process].cache.invalidate(line);
                }
            }
        }
        Ok(cycles)
    }

    /// As [`Machine::maintain`], by a kernel loop of a packet for each line or, if that is quicker, a walk of the cache.
    pub fn maintain_range(&mut self, process: usize, address: u32, len: u32, what: Maintenance) -> Result<u64, Fault> {
        let walk = (u64::from(len.div_ceil(LINE) * self.timing.issue.scalar_packet)).min(self.timing.flush_all);
        Ok(walk + self.maintain(process, address, len, what)?)
    }

    /// Cleans the whole cache, and gives the cycles taken.
    pub fn clean_all(&mut self, process: usize, invalidate: bool) -> u64 {
        let dirty: Vec<_> = self.processes[process].cache.lines_with(DIRTY).collect();
        let cycles: u64 = dirty.into_iter().map(|line| self.clean(process, line)).sum();
        if invalidate {
            let process = &mut self.processes[process];
            process.cache.invalidate_all();
            process.space.regions_mut().iter_mut().for_each(|region| region.cached = false);
        }
        cycles + self.timing.flush_all
    }

    /// The processes whose caches may hold part of `area`, which is at the addresses of `process`: itself, and any other
    /// that maps the same shared buffer. Each comes with the area at its own addresses.
    fn holders(&self, process: usize, area: Area) -> Vec<(usize, Area)> {
        let Some(region) = self.processes[process].space.region(area.address, 1) else { return Vec::new() };
        let same = self.processes.iter().filter_map(|(other, holder)| match region.kind {
            _ if other == process => Some((other, region)),
            RegionKind::Shared(fd) => Some((other, holder.space.shared(fd)?)),
            _ => None,
        });
        let moved = |base: u32| Area { address: base + (area.address - region.base), ..area };
        same.filter(|(_, theirs)| theirs.cached).map(|(other, theirs)| (other, moved(theirs.base))).collect()
    }

    /// Checks the destination (`write`) or source of a new DMA transfer in DDR against the caches, which it may `bypass`.
    /// Lines that the core could misuse meanwhile are taken out of L1 and L2, so that the next access to them gets all
    /// checks.
    pub fn before_transfer(&mut self, who: Who, area: Area, write: bool, bypass: bool) -> Result<(), Fault> {
        for (holder, theirs) in self.holders(who.process, area) {
            // Find a dirty line, and slow down every line that the core could now misuse.
            let mut dirty = None;
            let states = &mut self.processes[holder].cache.state;
            for line in theirs.line_runs().flatten() {
                let state = states[line];
                if state & DIRTY != 0 {
                    dirty = dirty.or(Some(line));
                }
                // No access to a line that is out of both caches takes the fast path.
                if state & DIRTY != 0 || (write && state & VALID != 0) {
                    states[line] &= !(IN_L1 | IN_L2);
                }
            }

            // Only a transfer that goes through the session's own cache sees what is dirty there.
            if let Some(line) = dirty.filter(|_| bypass || holder != who.process) {
                self.hazard(who, Hazard::MissingFlush, |machine| {
                    let verb = if write { "writes" } else { "reads" };
                    let owner = if holder == who.process { "the core" } else { "another session" };
                    format!(
                        "DMA {verb} line {:#010x}, which {owner} {}",
                        address_of(line),
                        machine.writer(holder, line)
                    )
                })?;
            }
        }
        Ok(())
    }

    /// Notes that DMA has written `area` in DDR. That makes cached copies of those bytes stale: other sessions' always, and
    /// the process's own if the transfer was set to `bypass` its cache.
    pub fn after_transfer(&mut self, process: usize, area: Area, bypass: bool) {
        for (holder, theirs) in self.holders(process, area) {
            if bypass || holder != process {
                let cache = &mut self.processes[holder].cache;
                for row in (0..theirs.rows).map(|n| theirs.row(n)) {
                    for line in lines_of(row, theirs.width) {
                        cache.mark_stale(line, byte_mask(line, row, theirs.width), "DMA", 0);
                    }
                }
            }
        }
    }

    /// Reports a missing flush if a line of a shared buffer is still dirty, when the host is about to be told that work is
    /// done.
    pub fn check_published(&mut self, who: Who) -> Result<(), Fault> {
        let Some(line) = self.processes[who.process].cache.lines_with(DIRTY | SHARED).next() else { return Ok(()) };
        // Once a remote call has returned, its PC is outside the library. The packet that wrote the line is blamed then.
        let process = &self.processes[who.process];
        let who = Who { pc: process.image_at(who.pc).map_or(process.cache.writer[line], |_| who.pc), ..who };
        self.hazard(who, Hazard::MissingFlush, |machine| {
            let writer = machine.writer(who.process, line);
            format!("the host gets an answer, but cannot see line {:#010x}, which the core {writer}", address_of(line))
        })
        .map_err(|fault| fault.or_by(who))
    }

    /// Remembers the cached shared lines, before the host gets control and may write to them.
    pub fn snapshot_for_host(&mut self) {
        for (_, process) in self.processes.iter_mut().filter(|_| self.config.checks) {
            let copy = |line| Some((line, process.space.peek(address_of(line))?));
            process.cache.seen = process.cache.resident_shared().into_iter().filter_map(copy).collect();
        }
    }

    /// Finds what the host has written to shared buffers since [`Machine::snapshot_for_host`] copied their cached lines,
    /// and marks those bytes stale. Raising `activity` lets wait loops look again. That is also done if the DSP had run out
    /// of work while a loop watches memory. A mere timeout of the host must disturb nothing, or counts would depend on wall
    /// time.
    pub fn find_host_writes(&mut self) {
        let watched = self.threads.iter().any(|(_, thread)| thread.state == State::Ready && thread.spin.watches_memory);
        self.activity += u64::from(std::mem::take(&mut self.starved) && watched);
        for (_, process) in &mut self.processes {
            for (line, was) in std::mem::take(&mut process.cache.seen) {
                if let Some(is) = process.space.peek(address_of(line)).filter(|is| *is != was) {
                    let changed = differing_bytes(&is, &was);
                    process.cache.mark_stale(line, changed, "the host", 0);
                    self.activity += 1;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_masks_agree_on_every_run_of_bytes() {
        for (start, end) in (0..LINE).flat_map(|start| (start..=LINE).map(move |end| (start, end))) {
            let changed = std::array::from_fn(|n| if (start..end).contains(&(n as u32)) { 0x80 } else { 0 });
            let expected = (start..end).map(|n| 1u128 << n).sum();
            assert_eq!(
                (differing_bytes(&changed, &[0; 128]), byte_mask(3, 3 * LINE + start, end - start)),
                (expected, expected)
            );
        }
    }
}
