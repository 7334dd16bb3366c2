//! A host program for `server.s`.

use std::ffi::{CString, c_void};
use std::ptr::{from_mut, null_mut};
use std::sync::LazyLock;

use hexagon_sdk_sys::{Queue, QueueBuffer, QueueCallback, RemoteArg, RemoteBuf, Scalars, host};
use hexagon_sim::{Chip, Config, Simulator};
use tempfile::TempDir;

use crate::common::{assemble, call};

pub const MIB: usize = 1 << 20;
pub const SECOND: u32 = 1_000_000;

/// The methods of `server.s`.
#[derive(Clone, Copy)]
pub enum Method {
    Start = 2,
    Stop,
    StartWithCallback,
    Format,
    Map,
    Race,
    WeakImport,
    CountDown,
    Spin,
    Overflow,
    Unknown,
}

/// Its queue commands.
#[derive(Clone, Copy)]
pub enum Command {
    Copy,
    Crash,
    Hang,
    AwaitHost,
    ForgetFlush,
}

pub fn build(text: &str) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    assemble(text, &dir.path().join("lib.so"));
    std::fs::read(dir.path().join("lib.so")).unwrap()
}

pub static SERVER: LazyLock<Vec<u8>> = LazyLock::new(|| build(include_str!("server.s")));

/// A simulator, and the directory that it takes libraries from.
pub struct Host(pub Simulator, TempDir);

pub fn status(code: i32) -> Result<(), u32> {
    if code == 0 { Ok(()) } else { Err(code as u32) }
}

pub struct Shared {
    pub start: *mut c_void,
    pub fd: i32,
    pub len: usize,
}

impl Shared {
    pub fn word(&self, index: usize) -> u32 {
        assert!(4 * index < self.len);
        // SAFETY: the word lies in the buffer.
        unsafe { self.start.cast::<u32>().add(index).read_volatile() }
    }

    pub fn set_word(&self, index: usize, value: u32) {
        assert!(4 * index < self.len);
        // SAFETY: the word lies in the buffer.
        unsafe { self.start.cast::<u32>().add(index).write_volatile(value) }
    }
}

/// A session whose library serves a queue.
pub struct Server {
    pub handle: u64,
    pub queue: Queue,
    pub buffer: Shared,
}

impl Host {
    pub fn new() -> Host {
        Host::with(Config::new(Chip::V79))
    }

    pub fn with(mut config: Config) -> Host {
        let dir = tempfile::tempdir().unwrap();
        config.search_path.push(dir.path().into());
        let host = Host(Simulator::new(config).unwrap(), dir);
        host.install(&SERVER);
        host
    }

    pub fn install(&self, library: &[u8]) {
        std::fs::write(self.1.path().join("libserver.so"), library).unwrap();
    }

    pub fn fault(&self) -> String {
        self.0.last_fault().unwrap_or_default()
    }

    pub fn control<T>(&self, request: u32, data: &mut T) -> Result<(), u32> {
        status(call!(self.remote_session_control(request, from_mut(data).cast(), size_of::<T>() as u32)))
    }

    pub fn open_uri(&self, uri: &str) -> Result<u64, u32> {
        let (uri, mut handle) = (CString::new(uri).unwrap(), 0);
        status(call!(self.remote_handle64_open(uri.as_ptr(), &mut handle))).map(|()| handle)
    }

    /// Gives the effective domain and the handle.
    pub fn open_in(&self, name: &str, session_id: u32) -> Result<(i32, u64), u32> {
        let c_name = CString::new(name).unwrap();
        let (domain_name, domain_name_len) = (c_name.as_ptr(), name.len() as u32);
        let mut request = host::EffectiveDomain { domain_name, domain_name_len, session_id, effective_domain_id: 0 };
        self.control(host::FASTRPC_GET_EFFECTIVE_DOMAIN_ID, &mut request)?;
        let domain = request.effective_domain_id as i32;
        self.control(host::DSPRPC_CONTROL_UNSIGNED_MODULE, &mut host::UnsignedModule { domain, enable: 1 })?;
        let uri =
            format!("file:///libserver.so?server_skel_handle_invoke&_modver=1.0&_dom={name}&_session={session_id}");
        Ok((domain, self.open_uri(&uri)?))
    }

    pub fn open(&self) -> Result<u64, u32> {
        Ok(self.open_in("cdsp", 0)?.1)
    }

    pub fn close(&self, handle: u64) -> Result<(), u32> {
        status(call!(self.remote_handle64_close(handle)))
    }

    pub fn invoke(&self, handle: u64, method: Method, mut input: u64) -> Result<[u32; 8], u32> {
        let mut output = [0; 8];
        let buffers = [(from_mut(&mut input).cast(), 8), (output.as_mut_ptr().cast(), 32)];
        let mut arguments = buffers.map(|(ptr, len)| RemoteArg { buf: RemoteBuf { ptr, len } });
        let scalars = Scalars { method: method as _, in_bufs: 1, out_bufs: 1, ..Scalars::default() }.to_bits();
        status(call!(self.remote_handle64_invoke(handle, scalars, arguments.as_mut_ptr()))).map(|()| output)
    }

    pub fn allocate(&self, len: usize) -> Shared {
        let start = call!(self.rpcmem_alloc2(host::RPCMEM_HEAP_ID_SYSTEM, host::RPCMEM_DEFAULT_FLAGS, len));
        Shared { start, fd: call!(self.rpcmem_to_fd(start)), len }
    }

    pub fn map(&self, domain: i32, buffer: &Shared, flags: u32) -> Result<(), u32> {
        status(call!(self.fastrpc_mmap(domain, buffer.fd, buffer.start, 0, buffer.len, flags)))
    }

    pub fn unmap(&self, domain: i32, buffer: &Shared) -> Result<(), u32> {
        status(call!(self.fastrpc_munmap(domain, buffer.fd, buffer.start, buffer.len)))
    }

    pub fn serve(&self) -> Server {
        self.serve_in("cdsp", 0, Method::Start, (None, null_mut()))
    }

    /// The request ring holds four packets.
    pub fn serve_in(&self, name: &str, session: u32, start: Method, callback: (QueueCallback, *mut c_void)) -> Server {
        let (domain, handle) = self.open_in(name, session).unwrap();
        let (buffer, mut queue, mut id) = (self.allocate(2 * MIB), null_mut(), 0);
        self.map(domain, &buffer, host::FASTRPC_MAP_FD).unwrap();
        assert_eq!(call!(self.dspqueue_create(domain, 0, 168, 0, callback.0, None, callback.1, &mut queue)), 0);
        assert_eq!(call!(self.dspqueue_export(queue, &mut id)), 0);
        self.invoke(handle, start, id).unwrap();
        Server { handle, queue, buffer }
    }

    pub fn write(&self, queue: Queue, fd: i32, message: &[u8], timeout: u32) -> Result<(), u32> {
        let mut buffer = QueueBuffer { fd: fd as _, flags: 0x90, ..QueueBuffer::default() };
        status(call!(self.dspqueue_write(queue, 0, 1, &mut buffer, message.len() as u32, message.as_ptr(), timeout)))
    }

    pub fn send(&self, server: &Server, command: Command) -> Result<(), u32> {
        self.write(server.queue, server.buffer.fd, &(command as u32).to_le_bytes(), SECOND)
    }

    /// The answer: how often the session has handed VTCM over.
    pub fn receive(&self, queue: Queue, timeout: u32) -> Result<u32, u32> {
        let ([mut flags, mut count, mut len], mut buffer, mut message) = ([0; 3], QueueBuffer::default(), [0; 4]);
        let into = message.as_mut_ptr();
        status(call!(self.dspqueue_read(queue, &mut flags, 1, &mut count, &mut buffer, 4, &mut len, into, timeout)))?;
        assert_eq!([flags, count, len, buffer.size], [3, 1, 4, 2 * MIB as u32]);
        Ok(u32::from_le_bytes(message))
    }

    /// Has a pattern copied, and checks the copy.
    pub fn copy(&self, server: &Server, pattern: u32) -> u32 {
        let words = MIB / 4;
        (0..words).for_each(|n| server.buffer.set_word(n, pattern ^ n as u32));
        self.send(server, Command::Copy).unwrap();
        let answer = self.receive(server.queue, u32::MAX).unwrap_or_else(|code| panic!("{code}: {}", self.fault()));
        assert!((0..words).all(|n| server.buffer.word(words + n) == pattern ^ n as u32));
        answer
    }
}
