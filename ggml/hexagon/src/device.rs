//! The device `HTP0`, and its session.

use crate::buffer::SharedType;
use crate::settings::{Limits, Settings};
use crate::stream::Stream;
use crate::{Totals, node, verbose};
use ggml_backend::{Backend, Device, DeviceInfo, Kind, Refusal, Result, Tensor};
use htp_host::{Driver, Error, Options, Session, Trace};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// One NPU. Its session is replaced if the DSP process is lost.
pub struct Npu {
    pub settings: Settings,
    driver: Driver,
    options: Options,
    state: Mutex<State>,
}

struct State {
    session: Arc<Session>,
    totals: Totals,
}

impl Npu {
    pub fn open(driver: Driver, options: Options) -> Result<Self, Error> {
        let settings = Settings::from_env()?;
        let name = settings.name;
        let session = Session::open(driver.clone(), &options)?;
        let htp_host::Device { arch, threads, hvx_threads, hmx, vtcm_bytes, .. } = *session.device();
        log::info!("Hexagon Arch version v{arch}, DMA64 disabled");
        log::info!(
            "{name} hwinfo: threads {threads}, hvx {hvx_threads}, hmx {}, vtcm {} MB",
            u8::from(hmx),
            vtcm_bytes >> 20
        );
        let state = Mutex::new(State { session: Arc::new(session), totals: Totals::default() });
        Ok(Self { settings, driver, options, state })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn device(&self) -> htp_host::Device {
        *self.state().session.device()
    }

    pub fn is_profiled(&self) -> bool {
        self.options.trace != Trace::Off
    }

    pub fn totals(&self) -> Totals {
        self.state().totals
    }

    fn session(&self) -> Result<Arc<Session>, Error> {
        let mut state = self.state();
        if state.session.is_lost() {
            state.session = Arc::new(Session::open(self.driver.clone(), &self.options)?);
        }
        Ok(state.session.clone())
    }

    pub fn count(&self, add: impl FnOnce(&mut Totals)) {
        add(&mut self.state().totals);
    }
}

/// ggml's hold on an [`Npu`]. ggml keeps devices for ever, so it must not keep the session open.
#[derive(Clone)]
pub struct HtpDevice {
    pub name: &'static str,
    pub limits: Limits,
    npu: Weak<Npu>,
}

impl HtpDevice {
    pub fn new(npu: &Arc<Npu>) -> Self {
        Self { name: npu.settings.name, limits: npu.settings.limits, npu: Arc::downgrade(npu) }
    }

    fn npu(&self) -> Result<Arc<Npu>, &'static str> {
        self.npu.upgrade().ok_or("the device is closed")
    }

    /// The session for new buffers.
    pub fn session(&self) -> Result<Arc<Session>> {
        Ok(self.npu()?.session()?)
    }
}

impl Device for HtpDevice {
    fn info(&self) -> DeviceInfo {
        DeviceInfo {
            name: self.name.into(),
            description: "Hexagon".into(),
            kind: Kind::Gpu,
            memory: self.limits.reported,
            buffer_type: Some(Box::new(SharedType { device: self.clone(), is_host: false })),
            host_buffer_type: self
                .limits
                .host_buffers
                .then(|| Box::new(SharedType { device: self.clone(), is_host: true }) as _),
        }
    }

    fn supports_op(&self, node: Tensor) -> Result<(), Refusal> {
        let npu = self.npu()?;
        let verdict = npu.settings.admit(node).and_then(|()| node::plan(npu.device(), node)).map(drop);
        if npu.settings.verbose {
            verbose::op(self.name, "supports-op", node, if verdict.is_ok() { "yes" } else { "no" });
        }
        verdict
    }

    fn open(&self) -> Result<Box<dyn Backend>> {
        Ok(Box::new(Stream::new(self.npu()?)))
    }
}
