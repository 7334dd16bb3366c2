//! The ggml backend `RKNPU`: a model's layers on the NPU of an RK3588 or an RK3576.
//!
//! It is an accelerator beside the CPU. Its buffers are host memory, so the CPU runs every other op, and any product that is
//! quicker there, on the same tensors. A weight has a second copy for the NPU.

mod attention;
mod buffer;
mod chain;
mod compute;
mod experts;
mod grid;
mod load;
mod pages;
mod placement;
mod product;
mod ranges;
mod settings;
mod stamp;

pub use settings::{PRECISIONS, Placement, Settings, precision_name};

use ggml_backend::{Backend, DeviceInfo, Family, Kind, Refusal, Registry, Tensor};
use rknpu_host::{Device, Precision};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, Once, PoisonError};

/// The backend's name in ggml, which is also its device's.
pub const REGISTRY_NAME: &str = "RKNPU";

/// What its log lines start with.
pub const LOG_PREFIX: &str = "ggml-rknpu";

/// The backend, for its plug-in and its static library.
pub static FAMILY: Family = Family::new(REGISTRY_NAME, LOG_PREFIX);

/// Opens the machine's own NPU as the environment says.
pub fn open_system() -> ggml_backend::Result<Registry> {
    let settings = Settings::from_env()?;
    let device = Device::open(&settings.options)?;
    settings.check(device.info().chip)?;
    Ok(Rknpu::new(device, &settings).registry())
}

/// ggml's RPC server passes over accelerators, and would serve the bare CPU. As a GPU the device gets whole graphs, and gives
/// the CPU its part of them.
fn is_rpc_server() -> bool {
    let program = std::env::current_exe().unwrap_or_default();
    program.file_stem().is_some_and(|name| name.as_encoded_bytes().ends_with(b"rpc-server"))
}

/// No lock here guards anything that a panic could leave half done.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The backend on one device. ggml never lets go of a device, so the NPU stays open until the process ends.
pub struct Rknpu {
    npu: Arc<Npu>,
    registry: Registry,
}

/// What the device, its buffers and its streams share.
struct Npu {
    device: Device,
    /// Their precision is one that the chip has.
    settings: Settings,
    /// That of the model that was loaded last.
    precision: Mutex<Precision>,
    announcements: Mutex<load::Announcements>,
    /// Each loaded model has a clone, so the count of references tells whether there is one.
    models: Arc<()>,
    answers: placement::Answers,
    attention_probe: placement::AttentionProbe,
    uploaded_bytes: AtomicU64,
    shortage_warning: Once,
}

impl Rknpu {
    /// Builds ggml's registry with one device. If the chip lacks the precision that the settings ask for, its most precise
    /// one is taken instead. [`Settings::check`] tells beforehand whether the user has ruled that out.
    pub fn new(device: Device, settings: &Settings) -> Self {
        let mut settings = settings.clone();
        let chip = device.info().chip;
        if chip.require(settings.precision).is_err() {
            settings.precision = chip.precisions()[0];
        }
        let npu = Arc::new(Npu {
            device,
            precision: settings.precision.into(),
            settings,
            announcements: Mutex::default(),
            models: Arc::default(),
            answers: placement::Answers::default(),
            attention_probe: placement::AttentionProbe::default(),
            uploaded_bytes: AtomicU64::new(0),
            shortage_warning: Once::new(),
        });
        log::info!("{}", npu.description());
        if npu.settings.precision == Precision::Int4 {
            log::warn!("w4a8 has one scale for each row of weights, and loses more quality than a Q4_0 file does");
        }
        Self { registry: Registry::new(REGISTRY_NAME, vec![Box::new(Accelerator(npu.clone()))]), npu }
    }

    /// Its ggml device.
    pub fn registry(&self) -> Registry {
        self.registry
    }

    /// The chip, driver and precision, for people.
    pub fn description(&self) -> String {
        self.npu.description()
    }

    /// The precision of the model that was loaded last, or else that of the settings.
    pub fn precision(&self) -> Precision {
        *lock(&self.npu.precision)
    }

    /// The bytes of all the resident copies that have been made.
    pub fn uploaded_bytes(&self) -> u64 {
        self.npu.uploaded_bytes.load(Relaxed)
    }
}

impl Npu {
    /// One line for people, with the chip, its cores in use, their clock, the driver and the weights' precision.
    fn description(&self) -> String {
        let info = self.device.info();
        let chip = info.chip;
        let cores = info.core_mask.count_ones();
        let megahertz = info.clock_hz / 1_000_000;
        let precision = precision_name(*lock(&self.precision));
        format!("{chip}, {cores} of {} cores at {megahertz} MHz, under {}, in {precision}", chip.cores(), info.driver)
    }

    /// Passes a failure on, unless it is a shortage of memory, which the CPU makes up for.
    fn tolerate_shortage(&self, failure: ggml_backend::Error) -> ggml_backend::Result<()> {
        if !failure.downcast_ref().is_some_and(rknpu_host::Error::is_out_of_memory) {
            return Err(failure);
        }
        self.shortage_warning
            .call_once(|| log::warn!("the CPU takes the products that the NPU has no memory for: {failure}"));
        Ok(())
    }
}

/// The device as ggml sees it.
struct Accelerator(Arc<Npu>);

impl ggml_backend::Device for Accelerator {
    /// The device is an accelerator, except in ggml's RPC server, which passes over accelerators and so is told that it is
    /// a GPU.
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            name: REGISTRY_NAME.into(),
            description: self.0.description(),
            kind: if is_rpc_server() { Kind::Gpu } else { Kind::Accelerator },
            buffer_type: Some(Box::new(buffer::HostType(self.0.clone()))),
            host_buffer_type: None,
        }
    }

    fn supports_op(&self, node: Tensor) -> Result<(), Refusal> {
        self.0.place(node)
    }

    fn copies_repacked_weights(&self) -> bool {
        true
    }

    /// It does while llama.cpp has a model loaded, as each holds a clone of `models`. Other programs put their weights in a
    /// stream's buffers, which must then be ours.
    fn computes_in_cpu_buffers(&self) -> bool {
        Arc::strong_count(&self.0.models) > 1
    }

    fn open(&self) -> ggml_backend::Result<Box<dyn Backend>> {
        self.0.attention_probe.await_next();
        Ok(Box::new(compute::Stream::new(self.0.clone())))
    }
}
