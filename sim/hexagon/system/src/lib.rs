//! A simulated Snapdragon DSP behind the `libcdsprpc` C API.
//!
//! A [`Simulator`] loads Hexagon shared objects as a device does and runs their machine code, with QuRT, HAP, user DMA
//! and HMX around it. It stops on what would go wrong on silicon, and models the time taken. `docs/simulator.md` says what
//! is modelled and how that was checked.
//!
//! A call from the host enters at `host`, which locks the `Machine` and runs its `scheduler` until there is an answer.
//! The scheduler gives each `thread` short *quanta* on `hexagon_core`. From there a thread reaches `memory`, `dma` and `hmx`
//! through the `bus`, and the DSP's operating system through `imports`. Each of those calls `report` on a hazard.
//!
//! ```
//! use hexagon_sim::{Chip, Config, Simulator};
//!
//! let simulator = Simulator::new(Config::new(Chip::V79))?;
//! let address = simulator.symbol("remote_handle_control").expect("it is part of the API");
//! // SAFETY: this is the function's C signature.
//! let control: unsafe extern "C" fn(u32, *mut [u32; 3], u32) -> i32 = unsafe { std::mem::transmute(address) };
//! let mut query = [3, 6, 0]; // the architecture of domain 3
//! // SAFETY: request 2 takes these 12 bytes.
//! assert_eq!(unsafe { control(2, &mut query, 12) }, 0);
//! assert_eq!(query[2] & 0xFF, 0x79);
//! # Ok::<(), hexagon_sim::Error>(())
//! ```

mod bus;
mod code;
mod config;
mod dma;
mod hazard;
mod hmx;
mod host;
mod imports;
mod loader;
mod machine;
mod memory;
mod process;
mod profile;
mod queue;
mod report;
mod scheduler;
mod stats;
mod thread;

use std::ffi::c_void;
use std::ptr::NonNull;
use std::sync::Arc;

pub use config::Config;
pub use hazard::{Hazard, Warning};
pub use hexagon_socs::{BadSetting, Chip, Platform, Queues};
pub use host::{Holdings, Mishap};
pub use profile::Hotspot;
pub use stats::{Rates, Stats};

/// Why a simulator could not be made.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A setting is unknown or out of range.
    #[error("{0}")]
    Config(String),
    /// Every set of entry points is taken.
    #[error("a process can hold {0} simulators at once; drop one first")]
    TooMany(usize),
    /// The host could not give it memory.
    #[error("there is no memory for the simulator")]
    OutOfMemory,
}

/// One simulated chip, with its own set of `libcdsprpc` entry points.
///
/// Dropping it frees its `rpcmem` buffers, so close what was opened on it first.
pub struct Simulator {
    config: Config,
    device: Arc<host::Device>,
    slot: host::entry::Slot,
}

impl Simulator {
    /// Powers up a chip.
    pub fn new(config: Config) -> Result<Self, Error> {
        config.validate()?;
        let device = host::Device::new(machine::Machine::new(config.clone())?);
        Ok(Simulator { config, slot: host::entry::Slot::take(device.clone())?, device })
    }

    /// The address of a `libcdsprpc` function, as `dlsym` would give it. It serves until `self` is dropped.
    pub fn symbol(&self, name: &str) -> Option<NonNull<c_void>> {
        self.slot.symbol(name).and_then(NonNull::new)
    }

    /// The settings it was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The counters so far.
    pub fn stats(&self) -> Stats {
        self.device.lock().stats
    }

    /// The addresses of the packets that the DSP processes have executed, for fuzzers. A process that is in the middle of a
    /// quantum is left out, as its translated code is lent to the running thread.
    pub fn packets_reached(&self) -> Vec<u32> {
        let machine = self.device.lock();
        machine
            .processes
            .iter()
            .filter_map(|(_, process)| process.code.as_ref())
            .flat_map(|code| code.addresses())
            .collect()
    }

    /// How many calls of `libcdsprpc` functions there have been.
    pub fn host_calls(&self) -> u64 {
        self.device.lock().host_calls
    }

    /// Arranges for something to go wrong at the start of a call: the next one if `after` is 0, and so on.
    pub fn inject(&self, after: u64, mishap: Mishap) {
        let mut machine = self.device.lock();
        let call = machine.host_calls.saturating_add(after);
        machine.mishaps.insert(call, mishap);
    }

    /// Lets a mishap of the DSP's, such as a crash, happen now. Those of a call do nothing here.
    pub fn strike(&self, mishap: Mishap) {
        self.device.lock().strike(mishap);
    }

    /// What the host program holds now. It is the default once everything is closed.
    pub fn holdings(&self) -> Holdings {
        self.device.lock().holdings()
    }

    /// With [`Config::profile`], what each function has cost so far, the busiest first.
    pub fn profile(&self) -> Vec<Hotspot> {
        self.device.lock().profile.hotspots()
    }

    /// The chip's clock and peak rates.
    pub fn rates(&self) -> Rates {
        Rates::of(&self.config.chip.soc().timing)
    }

    /// Why a DSP process last stopped, or why the loader last refused a library.
    pub fn last_fault(&self) -> Option<String> {
        self.device.lock().journal.last_fault.clone()
    }

    /// The hazards of [`Config::warn_only`] that were met.
    pub fn warnings(&self) -> Vec<Warning> {
        self.device.lock().journal.warnings.values().cloned().collect()
    }

    /// The latest lines from the DSP's `HAP_debug` calls, the loader and the driver.
    pub fn log(&self) -> Vec<String> {
        self.device.lock().journal.log.iter().cloned().collect()
    }
}
