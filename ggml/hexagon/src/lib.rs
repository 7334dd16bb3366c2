//! The ggml backend `HTP`, for Qualcomm's Hexagon NPUs.
//!
//! It is a thin translation: `supports_op` is `htp-host`'s planner, a buffer is shared memory, and a graph is one run
//! of planned tasks, some of which stand for several nodes.

mod buffer;
mod device;
mod fusion;
mod node;
mod settings;
mod stream;
mod verbose;

use device::{HtpDevice, Npu};
use ggml_backend::Registry;
use htp_host::{Driver, Error, Options};
use std::sync::Arc;

/// The backend's name in ggml.
pub const REGISTRY_NAME: &str = "HTP";

/// What its log lines start with. Scripts that read llama.cpp's logs look for it.
pub const LOG_PREFIX: &str = "ggml-hex";

/// An open NPU. Once this is dropped, its ggml device declines all new work.
pub struct Htp {
    npu: Arc<Npu>,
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
}

impl Htp {
    /// Starts the DSP library, and builds a registry with the one device `HTP0`.
    pub fn open(driver: Driver, options: Options) -> Result<Self, Error> {
        let npu = Arc::new(Npu::open(driver, options)?);
        let registry = Registry::new(REGISTRY_NAME, vec![Box::new(HtpDevice::new(&npu))]);
        Ok(Self { npu, registry })
    }

    /// Its ggml devices.
    pub fn registry(&self) -> Registry {
        self.registry
    }

    /// The units that it has to work with.
    pub fn device(&self) -> htp_host::Device {
        self.npu.device()
    }

    /// What it has done so far.
    pub fn totals(&self) -> Totals {
        self.npu.totals()
    }
}
