//! The whole chip's state. Other modules add the behaviour, each in its own `impl Machine`.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::sync::Arc;

use hexagon_socs::Timing;
use slab::Slab;

use crate::dma::SharedPath;
use crate::hmx::Hmx;
use crate::host::{Handle, Mishap, Session};
use crate::imports::Resource;
use crate::memory::{Block, Vtcm};
use crate::process::Process;
use crate::profile::Profile;
use crate::queue::Queue;
use crate::report::Journal;
use crate::thread::Thread;
use crate::{Config, Error, Stats};

/// Ids start above this, so that a count or a zeroed word does not pass for one.
const IDS_FROM: u32 = 1000;

/// What the sessions of one NPU share.
pub(crate) struct Npu {
    pub vtcm: Vtcm,
    pub hmx: Hmx,
    pub dma: SharedPath,
    /// When the prefetcher will have brought all that it was asked for.
    pub prefetch_free: u64,
    /// When the path between L2 and DDR will have served all misses so far.
    pub miss_path_free: f64,
}

/// What a remote call has returned.
#[derive(Clone, Copy)]
pub(crate) struct CallResult {
    pub status: i32,
    /// When the host may have it.
    pub ready_at: u64,
}

/// A simulated chip, with all its sessions.
pub(crate) struct Machine {
    pub config: Config,
    pub timing: Timing,
    pub stats: Stats,
    pub profile: Profile,
    pub journal: Journal,
    pub npus: Vec<Npu>,
    pub processes: Slab<Process>,
    pub threads: Slab<Thread>,
    pub resources: Slab<Resource>,

    /// The sessions, by effective domain.
    pub sessions: BTreeMap<i32, Session>,
    pub handles: BTreeMap<u32, Handle>,
    /// `rpcmem` buffers, by descriptor.
    pub buffers: BTreeMap<i32, Arc<Block>>,
    pub queues: BTreeMap<u32, Queue>,
    /// Results that the host has not taken, by the id of their call.
    pub results: BTreeMap<u32, CallResult>,
    last_id: u32,
    pub host_calls: u64,
    /// The mishaps that are to happen, by the number of the host's call.
    pub mishaps: BTreeMap<u64, Mishap>,

    /// The machine's clock, in cycles. No thread's clock and no event is earlier.
    pub now: u64,
    /// The latest clock that a thread has reached.
    pub busy_until: u64,
    /// Until then a request is on its way to an idle DSP, and cycles do not count as work.
    pub quiet_until: u64,
    /// Times at which something passes between the host and the DSP.
    pub alarms: BinaryHeap<Reverse<u64>>,
    /// Whether hardware threads must be assigned again.
    pub reschedule: bool,
    /// Goes up whenever anything happens that could end a wait loop.
    pub activity: u64,
    /// Whether the DSP ran out of things to do before the host last got control.
    pub starved: bool,
    /// The state of [`Machine::random`].
    random: u64,
}

impl Machine {
    /// A chip at cycle 0, with idle NPUs and no session. It fails if there is no memory for their VTCM.
    pub fn new(config: Config) -> Result<Machine, Error> {
        let npu = |_| {
            let vtcm = Vtcm::new(config.vtcm_bytes)?;
            Some(Npu {
                vtcm,
                hmx: Hmx::new(config.chip),
                dma: SharedPath::new(config.limit_dma_engine),
                prefetch_free: 0,
                miss_path_free: 0.0,
            })
        };
        Ok(Machine {
            npus: (0..config.npus).map(npu).collect::<Option<_>>().ok_or(Error::OutOfMemory)?,
            timing: config.chip.soc().timing,
            random: config.seed,
            config,
            stats: Stats::default(),
            profile: Profile::default(),
            journal: Journal::default(),
            processes: Slab::new(),
            threads: Slab::new(),
            resources: Slab::new(),
            sessions: BTreeMap::new(),
            handles: BTreeMap::new(),
            buffers: BTreeMap::new(),
            queues: BTreeMap::new(),
            results: BTreeMap::new(),
            last_id: IDS_FROM,
            host_calls: 0,
            mishaps: BTreeMap::new(),
            now: 0,
            busy_until: 0,
            quiet_until: 0,
            alarms: BinaryHeap::new(),
            reschedule: false,
            activity: 0,
            starved: false,
        })
    }

    /// A number for a handle, reservation, queue, thread or call. None is given twice, so a stale one is noticed.
    pub fn new_id(&mut self) -> u32 {
        self.last_id += 1;
        self.last_id
    }

    /// The next number below `bound` in the seed's SplitMix64 sequence.
    pub fn random(&mut self, bound: u64) -> u64 {
        self.random = self.random.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let z = (self.random ^ (self.random >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        (z ^ (z >> 31)) % bound
    }

    /// Notes that something has happened which could end a wait loop.
    pub fn note_activity(&mut self) {
        self.activity += 1;
    }

    /// Whether a queue of that process has a request without a response.
    pub fn owes_answer(&self, process: usize) -> bool {
        self.queues.values().any(|queue| queue.process == Some(process) && queue.unanswered > 0)
    }

    /// Counts a request from the host, and gives the time at which it reaches the DSP. If the DSP has no other work
    /// meanwhile, the journey counts as the cost of calls, and not as working cycles.
    pub fn send(&mut self) -> u64 {
        let arrival = self.now + self.timing.cycles(self.timing.call_us);
        let working = self.processes.iter().any(|(process, _)| self.owes_answer(process))
            || self.threads.iter().any(|(_, thread)| thread.call.is_some());
        if !working {
            self.stats.call_cycles += arrival - self.now;
            self.quiet_until = arrival;
        }
        self.stats.calls += 1;
        arrival
    }
}
