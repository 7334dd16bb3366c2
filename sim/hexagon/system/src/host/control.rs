//! Domains and sessions, and the control requests.

use std::ffi::CStr;
use std::ops::RangeInclusive;

use super::Device;
use crate::code;
use crate::machine::Machine;
use crate::process::CallThreads;

/// The domain of the first NPU.
const CDSP: i32 = 3;
/// A session's effective domain is its NPU's, plus this for each session before it.
const SESSION_STEP: i32 = 8;
/// How many sessions an NPU can have.
const SESSIONS: u32 = 4;
const NPU_NAMES: [&str; 4] = ["cdsp", "cdsp1", "cdsp2", "cdsp3"];
/// FastRPC's own threads, unless the program asks for others within these bounds.
const CALL_THREADS: CallThreads = CallThreads { priority: 192, stack_bytes: 16 << 10 };
const PRIORITIES: RangeInclusive<i32> = 1..=255;
const STACK_BYTES: RangeInclusive<i32> = 16 << 10..=8 << 20;
/// In place of either, this asks for the default.
const DEFAULT: i32 = -1;

/// The requests of `remote_session_control`.
mod session_request {
    pub const THREAD_PARAMETERS: u32 = 1;
    pub const UNSIGNED_MODULE: u32 = 2;
    pub const KILL_PROCESS: u32 = 6;
    pub const RESERVE_SESSION: u32 = 13;
    pub const EFFECTIVE_DOMAIN: u32 = 14;
    pub const GET_URI: u32 = 15;
}

/// The requests of `remote_handle_control`.
mod handle_request {
    pub const LATENCY: u32 = 1;
    pub const CAPABILITY: u32 = 2;
}

/// What [`handle_request::CAPABILITY`] can ask.
mod attribute {
    pub const DOMAIN_SUPPORTED: u32 = 0;
    pub const UNSIGNED_PROCESSES: u32 = 1;
    pub const HVX_UNITS_OF_64_BYTES: u32 = 2;
    pub const HVX_UNITS_OF_128_BYTES: u32 = 3;
    pub const VTCM_PAGE_BYTES: u32 = 4;
    pub const VTCM_PAGES: u32 = 5;
    pub const ARCHITECTURE: u32 = 6;
    pub const HMX_DEPTH: u32 = 7;
    pub const HMX_SPATIAL: u32 = 8;
}

/// The architecture is its two decimal digits in the low byte. Devices set bits above that too, so a program must mask them.
const ARCHITECTURE_HIGH_BITS: u32 = 0x8C00;

/// What the host has set up for one effective domain.
pub(crate) struct Session {
    /// `None` until something needs it.
    pub process: Option<usize>,
    /// Whether the program has asked for a process that loads unsigned libraries.
    pub unsigned: bool,
    call_threads: CallThreads,
}

// The data of three requests, as in `remote.h`.

#[repr(C)]
struct ReserveSession {
    domain_name: *const u8,
    domain_name_len: u32,
    session_name: *const u8,
    session_name_len: u32,
    effective_domain: u32,
    session: u32,
}

#[repr(C)]
struct EffectiveDomain {
    domain_name: *const u8,
    domain_name_len: u32,
    session: u32,
    effective_domain: u32,
}

#[repr(C)]
struct GetUri {
    domain_name: *const u8,
    domain_name_len: u32,
    session: u32,
    module_uri: *const u8,
    module_uri_len: u32,
    uri: *mut u8,
    uri_len: u32,
}

/// A request's data, whose size must be exact.
///
/// # Safety
///
/// 1. `data` is null, or valid for reads and writes of `len` bytes.
/// 2. Nothing else touches those bytes while the result lives.
/// 3. Any bits are a value of `T`.
unsafe fn request_data<'a, T>(data: *mut u8, len: u32) -> Result<&'a mut T, i32> {
    let data = Some(data.cast::<T>()).filter(|data| data.is_aligned() && len as usize == size_of::<T>());
    // SAFETY: it is aligned and of the right size, and obligations 1 to 3 give the rest.
    data.and_then(|data| unsafe { data.as_mut() }).ok_or(code::BAD_PARAMETER)
}

/// A C string, which must be UTF-8.
///
/// # Safety
///
/// 1. `text` is null, or ends in a NUL.
/// 2. It stays unchanged while the result lives.
pub(super) unsafe fn c_text<'a>(text: *const u8) -> Result<&'a str, i32> {
    // SAFETY: obligations 1 and 2.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text.cast()) });
    text.and_then(|text| text.to_str().ok()).ok_or(code::BAD_PARAMETER)
}

impl Machine {
    /// The open library knows two NPUs, and compares only the start of a name. So it takes `cdsp2` for `cdsp`.
    fn read_npu_name<'a>(&self, name: &'a str) -> &'a str {
        let by_prefix = ["cdsp1", "cdsp"].into_iter().find(|known| name.starts_with(known));
        by_prefix.filter(|_| self.config.platform.open_library).unwrap_or(name)
    }

    /// The effective domain of a session on the NPU with that name.
    pub fn domain_of(&self, name: &str, session: u32) -> Result<i32, i32> {
        let npu = NPU_NAMES.iter().take(self.npus.len()).position(|&known| known == self.read_npu_name(name));
        let npu = npu.filter(|_| session < SESSIONS).ok_or(code::BAD_PARAMETER)?;
        Ok(CDSP + npu as i32 + SESSION_STEP * session as i32)
    }

    fn npu_of(&self, domain: i32) -> Result<usize, i32> {
        let known = (0..SESSION_STEP * SESSIONS as i32).contains(&domain);
        let npu = usize::try_from(domain % SESSION_STEP - CDSP).ok();
        npu.filter(|&npu| known && npu < self.npus.len()).ok_or(code::BAD_PARAMETER)
    }

    /// The session of an effective domain, which is FastRPC's number for one session on one NPU. It is made on first use.
    /// `npu_of` refuses a number that names none.
    pub fn session(&mut self, domain: i32) -> Result<&mut Session, i32> {
        self.npu_of(domain)?;
        Ok(self.sessions.entry(domain).or_insert(Session {
            process: None,
            unsigned: false,
            call_threads: CALL_THREADS,
        }))
    }

    /// The session's DSP process, dead or alive.
    pub fn process_of(&self, domain: i32) -> Option<usize> {
        self.sessions.get(&domain)?.process
    }

    /// How many handles keep a session open. dspqueue has one of its own while there is a queue.
    pub fn handles_of(&self, domain: i32) -> usize {
        let has_queue = self.queues.values().any(|queue| queue.domain == domain);
        self.handles.values().filter(|handle| handle.domain == domain).count() + usize::from(has_queue)
    }

    /// Ends a session and its process, if the handle that was just closed was its last.
    pub fn end_session_if_unused(&mut self, domain: i32) {
        if self.handles_of(domain) == 0 {
            self.end_process(domain);
            self.sessions.remove(&domain);
        }
    }

    /// The session's DSP process, which is started if there is none. It is an error if it is dead.
    pub fn live_process_of(&mut self, domain: i32) -> Result<usize, i32> {
        let &mut Session { process, call_threads, .. } = self.session(domain)?;
        let npu = self.npu_of(domain)?;
        let process = process.or_else(|| self.start_process(npu, call_threads)).ok_or(code::NO_MEMORY)?;
        self.session(domain)?.process = Some(process);
        if self.processes[process].dead { Err(code::NO_SUCH) } else { Ok(process) }
    }

    /// Ends a session's process, with its mappings.
    pub fn end_process(&mut self, domain: i32) {
        if let Some(process) = self.sessions.get_mut(&domain).and_then(|session| session.process.take()) {
            self.stop_process(process);
            self.processes.remove(process);
        }
    }

    /// The value of an attribute in FastRPC's query of capabilities. VTCM is one page. The architecture has the version's
    /// two decimal digits as hex digits, below further bits that devices set too.
    fn capability(&self, asked: u32) -> Result<u32, i32> {
        let config = &self.config;
        let version = config.chip.version();
        Ok(match asked {
            attribute::DOMAIN_SUPPORTED | attribute::UNSIGNED_PROCESSES | attribute::VTCM_PAGES => 1,
            attribute::HVX_UNITS_OF_64_BYTES => 0,
            attribute::HVX_UNITS_OF_128_BYTES => config.hvx_units,
            attribute::VTCM_PAGE_BYTES => config.vtcm_bytes,
            attribute::ARCHITECTURE => ARCHITECTURE_HIGH_BITS | (version / 10) << 4 | (version % 10),
            // The channels and the rows of a tile of bytes.
            attribute::HMX_DEPTH => 32 * config.hmx_units,
            attribute::HMX_SPATIAL => 64 * config.hmx_units,
            _ => return Err(code::BAD_PARAMETER),
        })
    }

    /// Sets the priority and the stack size of the threads on which FastRPC is to serve the session's calls. An error is a
    /// FastRPC code.
    fn set_call_threads(&mut self, domain: i32, priority: i32, stack_bytes: i32) -> Result<(), i32> {
        let choose = |value: i32, default: u32, allowed: RangeInclusive<i32>| match value {
            DEFAULT => Ok(default),
            _ if allowed.contains(&value) => Ok(value as u32),
            _ => Err(code::BAD_PARAMETER),
        };
        let session = self.session(domain)?;
        session.call_threads = CallThreads {
            priority: choose(priority, CALL_THREADS.priority, PRIORITIES)?,
            stack_bytes: choose(stack_bytes, CALL_THREADS.stack_bytes, STACK_BYTES)?,
        };
        Ok(())
    }

    /// Takes the first free session of an NPU. Gives its number, and its effective domain, by which FastRPC's other calls
    /// name it. Session 0 needs no reserving.
    fn reserve_session(&mut self, npu_name: &str) -> Result<(u32, i32), i32> {
        let first = self.domain_of(npu_name, 0)?;
        let mut domains = (1..SESSIONS).map(|session| (session, first + SESSION_STEP * session as i32));
        let free = domains.find(|(_, domain)| !self.sessions.contains_key(domain));
        let (session, domain) = free.ok_or(code::NO_SESSION)?;
        self.session(domain)?;
        Ok((session, domain))
    }
}

/// Each method is the C function of its name.
impl Device {
    /// FastRPC's function of this name, which sets a session up or kills its process. `data` is the request's structure, as
    /// in `remote.h`, and takes any results too. An effective domain is the number of one session on one NPU.
    ///
    /// # Safety
    ///
    /// 1. `data` is null, or holds `len` bytes that nothing else touches during the call.
    /// 2. Each string that it points to ends in a NUL, and a URI's buffer has the size that is given for it.
    pub unsafe fn remote_session_control(&self, request: u32, data: *mut u8, len: u32) -> Result<(), i32> {
        let mut machine = self.lock();
        // SAFETY: `request_data` has obligation 1, and types of integers and pointers. The rest has obligation 2.
        unsafe {
            match request {
                session_request::THREAD_PARAMETERS => {
                    let &mut [domain, priority, stack_bytes] = request_data::<[i32; 3]>(data, len)?;
                    machine.set_call_threads(domain, priority, stack_bytes)?;
                }
                session_request::UNSIGNED_MODULE => {
                    let &mut [domain, enable] = request_data::<[i32; 2]>(data, len)?;
                    machine.session(domain)?.unsigned = enable != 0;
                }
                session_request::KILL_PROCESS if machine.config.platform.kills => {
                    let process = machine.process_of(*request_data::<i32>(data, len)?).ok_or(code::BAD_PARAMETER)?;
                    machine.stop_process(process);
                    self.changed.notify_all();
                }
                session_request::RESERVE_SESSION => {
                    let request = request_data::<ReserveSession>(data, len)?;
                    let (session, domain) = machine.reserve_session(c_text(request.domain_name)?)?;
                    request.session = session;
                    request.effective_domain = domain as u32;
                }
                session_request::EFFECTIVE_DOMAIN => {
                    let request = request_data::<EffectiveDomain>(data, len)?;
                    request.effective_domain = machine.domain_of(c_text(request.domain_name)?, request.session)? as u32;
                }
                session_request::GET_URI => {
                    let request = request_data::<GetUri>(data, len)?;
                    let name = machine.read_npu_name(c_text(request.domain_name)?);
                    let session = request.session;
                    machine.domain_of(name, session)?;
                    let uri = format!("{}&_dom={name}&_session={session}\0", c_text(request.module_uri)?);
                    if request.uri.is_null() || uri.len() > request.uri_len as usize {
                        return Err(code::BAD_PARAMETER);
                    }
                    request.uri.copy_from(uri.as_ptr(), uri.len());
                }
                _ => return Err(code::UNSUPPORTED),
            }
        }
        Ok(())
    }

    /// FastRPC's function of this name. It accepts a vote for low latency, and answers a query of capabilities in its last
    /// word.
    ///
    /// # Safety
    ///
    /// 1. `data` is null, or holds `len` bytes that nothing else touches during the call.
    pub unsafe fn remote_handle_control(&self, request: u32, data: *mut u8, len: u32) -> Result<(), i32> {
        // SAFETY: obligation 1, and the types are of integers.
        unsafe {
            match request {
                // The modelled time of a call already assumes this vote.
                handle_request::LATENCY => request_data::<[u32; 2]>(data, len).map(drop),
                handle_request::CAPABILITY => {
                    let [domain, attribute, value] = request_data::<[u32; 3]>(data, len)?;
                    let machine = self.lock();
                    machine.npu_of(*domain as i32)?;
                    *value = machine.capability(*attribute)?;
                    Ok(())
                }
                _ => Err(code::UNSUPPORTED),
            }
        }
    }

    /// FastRPC's function of this name. Once the handle is found to be open, it is `remote_handle_control`.
    ///
    /// # Safety
    ///
    /// 1. `data` is null, or holds `len` bytes that nothing else touches during the call.
    pub unsafe fn remote_handle64_control(
        &self,
        handle: u64,
        request: u32,
        data: *mut u8,
        len: u32,
    ) -> Result<(), i32> {
        self.lock().handle(handle)?;
        // SAFETY: obligation 1.
        unsafe { self.remote_handle_control(request, data, len) }
    }
}
