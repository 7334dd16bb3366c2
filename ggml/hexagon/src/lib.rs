//! The ggml backend `HTP`, for Qualcomm's Hexagon NPUs.
//!
//! It is a thin translation: `supports_op` is `htp-host`'s planner, a buffer is shared memory, and a graph is one run
//! of planned tasks, some of which stand for several nodes.

mod buffer;
mod compiled;
mod device;
mod devices;
mod in_place;
mod matrices;
mod node;
mod pipeline;
mod privacy;
mod reduce;
mod schedule;
mod settings;
mod storage;
mod stream;
mod verbose;

pub use devices::Devices;
pub use verbose::Profile;

use device::{HtpDevice, Npu};
use ggml_backend::{Device, Family, Registry};
use htp_host::{Driver, Error, Options};
use settings::Settings;
use std::path::PathBuf;
use std::sync::Arc;

/// The backend's name in ggml.
pub const REGISTRY_NAME: &str = "HTP";

/// What its log lines start with. Scripts that read llama.cpp's logs look for it.
pub const LOG_PREFIX: &str = "ggml-hex";

/// The backend, for its plug-in and its static library.
pub static FAMILY: Family = Family::new(REGISTRY_NAME, LOG_PREFIX);

/// The directories around the plug-in, library or program that has this crate, where DSP libraries are installed.
pub fn installed_library_dirs() -> Vec<PathBuf> {
    let around = |dir: PathBuf| [dir.clone(), dir.join("lib"), dir.with_file_name("lib")];
    ggml_backend::own_directory().into_iter().flat_map(around).filter(|dir| dir.is_dir()).collect()
}

/// Opens the machine's own NPUs as the environment says, until the process ends. The DSP library is looked for in
/// `GGML_HEXAGON_LIBHTP_DIR`, and then in the directories that `library_dirs` gives. That is called only if there is a driver.
pub fn open_system(
    library_dirs: impl FnOnce() -> ggml_backend::Result<Vec<PathBuf>>,
) -> ggml_backend::Result<Registry> {
    let mut options = Options::from_env()?;
    let driver = Driver::load()?;
    options.library_dirs.extend(library_dirs()?);
    Ok(Box::leak(Box::new(Htp::open(driver, options, &Devices::from_env()?)?)).registry())
}

/// Fails if one of the variables that [`Htp::open`] reads is malformed. It needs no driver.
pub fn check_settings() -> Result<(), Error> {
    Settings::from_env().map(drop)
}

/// Open NPUs. Once this is dropped, its ggml devices decline all new work.
pub struct Htp {
    npus: Vec<Arc<Npu>>,
    registry: Registry,
}

/// Sums over all the graphs that have been computed.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// Packets of ops that went to the DSP.
    pub batches: u64,
    /// Ops that HMX computed.
    pub hmx_ops: u64,
    /// Bytes of quantised weights that were tiled as they were used, since they did not lie in a weights buffer.
    pub repacked_bytes: u64,
    /// Nodes that were computed as part of another.
    pub fused_nodes: u64,
    /// Graphs that were planned, and not found unchanged from an earlier time.
    pub planned_graphs: u64,
    /// All-reduces that the NPUs did.
    pub all_reduces: u64,
    /// Tensors that the NPUs copied from one device to another, while the host went on.
    pub device_copies: u64,
}

impl Htp {
    /// Starts the DSP library for each device, and builds their registry. It fails if any of them does.
    ///
    /// Each device gets `options` with its own NPUs and process. The backend's other settings come from the environment.
    pub fn open(driver: Driver, options: Options, devices: &Devices) -> Result<Self, Error> {
        devices.warnings().iter().for_each(|warning| log::warn!("{warning}"));
        let settings = Arc::new(Settings::from_env()?);
        let totals = Arc::default();
        let entries = &devices.entries;
        let open = |entry: &devices::Entry| {
            let mut options = options.clone();
            options.npus = entry.npus.clone();
            // Process 0 is the one that every NPU has without asking.
            options.own_process = entry.process > 0;
            let takes_turns = entries.iter().any(|other| other != entry && other.shares_an_npu(entry));
            let npu = Npu::open(&entry.name, driver.clone(), &options, &settings, &totals, takes_turns);
            // Among several devices, the error says which one has failed.
            npu.map(Arc::new).map_err(|error| match entries.len() {
                1 => error,
                _ => Error::Invalid(format!("{} of GGML_HEXAGON_DEVICES: {error}", entry.name)),
            })
        };
        let npus = entries.iter().map(open).collect::<Result<Vec<_>, _>>()?;

        // ggml gets a device for each, and under node-llama-cpp, which by default gives those no layers, a second one for the
        // first NPU that takes only products.
        let handle = |npu| HtpDevice::new(npu, npus.len());
        let mut handles = Vec::from_iter(npus.iter().map(|npu| Box::new(handle(npu)) as Box<dyn Device>));
        if matrices::is_needed() {
            handles.extend(npus.first().map(|npu| Box::new(matrices::Matrices(handle(npu))) as _));
        }
        let registry = Registry::new(REGISTRY_NAME, handles);
        Ok(Self { npus, registry })
    }

    /// Its ggml devices.
    pub fn registry(&self) -> Registry {
        self.registry
    }

    /// The name of each, and the units that it has to work with.
    pub fn devices(&self) -> Vec<(&str, htp_host::Device)> {
        self.npus.iter().map(|npu| (npu.name.as_str(), *npu.session.device())).collect()
    }

    /// From now on, keeps what [`Options::trace`] records, in place of logging it.
    pub fn keep_profiles(&self) {
        self.npus.iter().for_each(|npu| *npu.profiles() = Some(Vec::new()));
    }

    /// What has been kept since the last call, device by device.
    pub fn take_profiles(&self) -> Vec<Profile> {
        self.npus.iter().flat_map(|npu| npu.profiles().as_mut().map(std::mem::take)).flatten().collect()
    }

    /// From now on, graphs are compiled but not run, so their results mean nothing. Their programs are kept in print.
    pub fn only_compile(&self) {
        self.npus.iter().for_each(|npu| *npu.programs() = Some(Vec::new()));
    }

    /// Those that have been kept since the last call, device by device.
    pub fn take_programs(&self) -> Vec<String> {
        self.npus.iter().flat_map(|npu| npu.programs().as_mut().map(std::mem::take)).flatten().collect()
    }

    /// What it has done so far.
    pub fn totals(&self) -> Totals {
        self.npus[0].count(|totals| *totals)
    }
}
