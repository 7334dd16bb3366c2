//! The DSP processes of one session, one on each of its NPUs.

use crate::link::{Link, Memory};
use crate::{Device, Driver, Error, Options, Report, Transport, lock};
use std::sync::{Arc, Mutex};

/// The DSP processes of a session, which it shares with its buffers. They are replaced together when one is lost.
pub(crate) struct Team {
    driver: Driver,
    options: Options,
    /// A link for each NPU; or why there are none, after a reopening has failed.
    links: Mutex<Result<Vec<Arc<Link>>, Error>>,
    transport: Mutex<Transport>,
}

/// Processes that have just been started.
struct Started {
    links: Vec<Arc<Link>>,
    /// What each of them has at least.
    device: Device,
    transport: Transport,
}

impl Team {
    /// Starts a DSP process on each NPU of `options`. The `Device` describes the resources that every one of them has.
    ///
    /// If the domain that sessions share is still taken by a lost process, the session gets processes of its own.
    pub fn open(driver: Driver, options: &Options) -> Result<(Self, Device), Error> {
        let Started { links, device, transport } = match start(&driver, options) {
            Err(error @ Error::Call { .. }) => start_elsewhere(&driver, options, error),
            outcome => outcome,
        }?;
        let links = Mutex::new(Ok(links));
        let transport = Mutex::new(transport);
        Ok((Self { driver, options: options.clone(), links, transport }, device))
    }

    pub fn transport(&self) -> Transport {
        lock(&self.transport).clone()
    }

    pub fn links(&self) -> Result<Vec<Arc<Link>>, Error> {
        lock(&self.links).clone().map_err(|cause| Error::Lost(Box::new(cause)))
    }

    pub fn is_lost(&self) -> bool {
        self.links().map_or(true, |links| links.iter().any(|link| link.is_lost()))
    }

    /// Replaces the processes by new ones. Those must have at least the threads, VTCM and HMX of `device`, which existing plans
    /// count on.
    ///
    /// It fails with `Error::Stuck`, and keeps the old ones, while one of those may yet write. After any other failure there
    /// are none, until this is called again.
    pub fn reopen(&self, device: &Device) -> Result<(), Error> {
        let mut links = lock(&self.links);
        links.iter().flatten().for_each(|link| link.settle());
        // A new process would work on buffers that the old one may yet write, and could not get its VTCM.
        if links.iter().flatten().any(|link| link.is_stuck()) {
            return Err(Error::Stuck);
        }

        // A failure that the program has not heard of yet is passed on to the new processes, which report it.
        let unreported = links.as_ref().ok().and_then(|links| finish(links).err());
        // A process starts afresh only once its last handle is closed, so the old links are dropped first.
        *links = Ok(Vec::new());
        *links = self.restart().and_then(|Started { links, device: new, transport }| {
            // No known-answer test has run on `new`, so its `hmx` says that HMX has been granted, for integers as well as fp16.
            let lacks_hmx = (device.hmx || device.integer_hmx) && !new.hmx;
            if new.hvx_threads < device.hvx_threads || new.vtcm_bytes < device.vtcm_bytes || lacks_hmx {
                return Err(Error::Invalid(format!("the DSP came back with less than it had: {new:?}")));
            }
            if let Some(failure) = unreported {
                links[0].inherit(failure);
            }
            *lock(&self.transport) = transport;
            Ok(links)
        });
        links.as_ref().map(drop).map_err(Error::clone)
    }

    /// Starts the processes again. If the domain that sessions share is taken by a lost or hung one, the session gets processes
    /// of its own.
    fn restart(&self) -> Result<Started, Error> {
        match start(&self.driver, &self.options) {
            Err(error @ (Error::Call { .. } | Error::Stuck)) => start_elsewhere(&self.driver, &self.options, error),
            outcome => outcome,
        }
    }

    /// Allocates memory, and registers it with each process that has room. A process maps it when an op first needs it.
    pub fn alloc(&self, bytes: usize) -> Result<Memory, Error> {
        let links = self.links()?;
        let memory = Memory::new(&self.driver, bytes)?;
        for link in &links {
            link.share(&memory)?;
        }
        Ok(memory)
    }

    /// Waits until no batch is in flight.
    pub fn settle(&self) {
        self.links().iter().flatten().for_each(|link| link.settle());
    }

    /// Waits until no batch is in flight, and gives the outcome of all batches since the last call.
    pub fn finish(&self) -> Result<Report, Error> {
        finish(&self.links()?)
    }
}

/// Waits for all the links, and joins their reports. If any has failed, it gives the failure that the others follow from.
fn finish(links: &[Arc<Link>]) -> Result<Report, Error> {
    let outcomes: Vec<_> = links.iter().map(|link| link.finish()).collect();
    match Error::root(outcomes.iter().filter_map(|outcome| outcome.as_ref().err().cloned())) {
        Some(error) => Err(error),
        None => Ok(Report::side_by_side(outcomes.into_iter().flatten())),
    }
}

/// Tries again if `error` says that the domain that sessions share is taken by a lost process. One keeps its domain while any
/// handle to it is open: another session's, or one that the open-source FastRPC library has failed to close. A process of our
/// own does as well.
fn start_elsewhere(driver: &Driver, options: &Options, error: Error) -> Result<Started, Error> {
    if !error.is_fatal() || options.own_process {
        return Err(error);
    }
    start(driver, &Options { own_process: true, ..options.clone() })
}

/// Starts a process on each NPU of `options`. The transport that it gives is the queue only if all have one.
fn start(driver: &Driver, options: &Options) -> Result<Started, Error> {
    let npus = &options.npus;
    let mut links = Vec::new();
    let mut least: Option<Device> = None;
    let mut transport = Transport::Queue;
    for (index, &npu) in npus.iter().enumerate() {
        if npus[..index].contains(&npu) {
            return Err(Error::Invalid(format!("NPU {npu} is named twice for one session")));
        }
        let (link, started, own_transport) = Link::open(driver.clone(), options, npu)?;
        if own_transport != Transport::Queue {
            transport = own_transport;
        }
        // All processes run the same plans, so those may count only on what every one has been granted. `other` is the least of
        // those so far.
        let other = least.as_ref();
        least = Some(Device {
            arch: link.arch(),
            npus: npus.len() as u32,
            // The chip's hardware threads, as the last NPU reports them. Plans count on `hvx_threads` instead.
            threads: started.threads,
            feed: options.feed,
            hvx_threads: started.granted_workers.min(other.map_or(u32::MAX, |other| other.hvx_threads)),
            // HMX in fp16, and in integers. The session's known-answer tests may clear either.
            hmx: started.granted_hmx != 0 && other.is_none_or(|other| other.hmx),
            integer_hmx: started.granted_hmx != 0 && other.is_none_or(|other| other.integer_hmx),
            precision: options.precision,
            // No operand is in VTCM. Only a copy that plans an op of a region has any.
            residents: Default::default(),
            vtcm_bytes: (started.granted_vtcm_bytes as usize).min(other.map_or(usize::MAX, |other| other.vtcm_bytes)),
            engines: options.engines,
            attention_engines: options.attention_engines,
        });
        links.push(link);
    }
    let device = least.ok_or_else(|| Error::Invalid("a session needs an NPU".into()))?;
    Ok(Started { links, device, transport })
}
