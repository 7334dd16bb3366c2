//! A client of either driver that makes raw ioctls, and so can do what the host library cannot.

use crate::assert_mentions;
use rknpu_host::Precision;
use rknpu_host::regcmd::{Addresses, Matmul, Word};
use rknpu_sim::{Board, Config, Errno, Fault};

pub const EIO: Errno = 5;
pub const EINVAL: Errno = 22;
pub const ETIMEDOUT: Errno = 110;
pub const SIZE: u64 = 0x10000;
/// Room for a program that loads both tables.
const PROGRAM_BYTES: usize = 10 << 10;
pub const DESCRIPTORS: usize = 0;
pub const PROGRAMS: usize = 1;
pub const OPERANDS: usize = 2;
pub const RESULTS: usize = 3;

/// It has four buffers. A request is a list of 64-bit cells.
pub struct Client {
    pub board: Board,
    pub fd: i32,
    pub is_rocket: bool,
    /// Each buffer's handle or kernel pointer, device address and mapping.
    pub buffers: Vec<(u64, u32, *mut u8)>,
}

impl Client {
    pub fn new(config: Config, fault: Option<Fault>) -> Self {
        let (node, is_rocket) = (config.nodes()[0], config.driver == rknpu_sim::Driver::Rocket);
        let board = Board::new(config);
        fault.inspect(|&fault| board.inject(fault));
        let mut client = Self { fd: board.open(node).unwrap(), board, is_rocket, buffers: Vec::new() };
        for _ in 0..4 {
            let (name, address, offset) = if is_rocket {
                let made = client.call(0xc018_6440, [SIZE, 0, 0]).unwrap();
                (made[0] >> 32, made[1], made[2])
            } else {
                let made = client.call(0xc030_6442, [0x40b << 32, SIZE, 0, 0, 0, 0]).unwrap();
                (made[2], made[3], client.call(0xc010_6443, [made[0] & 0xffff_ffff, 0]).unwrap()[1])
            };
            let start = client.board.mmap(client.fd, SIZE as usize, offset).unwrap();
            client.buffers.push((name, address as u32, start.as_ptr()));
        }
        client.bytes(OPERANDS).fill(1);
        client.sync(OPERANDS, true);
        client
    }

    pub fn call<const N: usize>(&self, request: u32, mut cells: [u64; N]) -> Result<[u64; N], Errno> {
        assert_eq!(request as usize >> 16 & 0x3fff, 8 * N);
        // SAFETY: the size is the request's, and the only pointers in any request are to live arrays.
        unsafe { self.board.ioctl(self.fd, request, cells.as_mut_ptr().cast()) }.map(|()| cells)
    }

    pub fn bytes(&mut self, buffer: usize) -> &mut [u8] {
        // SAFETY: the mapping lives as long as the board, and `&mut self` keeps the board idle.
        unsafe { std::slice::from_raw_parts_mut(self.buffers[buffer].2, SIZE as usize) }
    }

    pub fn sync(&self, buffer: usize, to_device: bool) {
        let name = self.buffers[buffer].0;
        match (self.is_rocket, to_device) {
            (true, true) => self.call(0x4008_6443, [name]).map(drop),
            (true, false) => self.call(0x4010_6442, [name, i64::MAX as u64]).map(drop),
            (false, _) => self.call(0xc020_6445, [2 - u64::from(to_device), name, 0, SIZE]).map(drop),
        }
        .unwrap();
    }

    /// A product of ones: each of the 32 sums, in row `row` of the results, is `k`.
    pub fn program(&self, k: usize, row: u32, rdma: bool) -> Vec<Word> {
        let (mut task, operands) = (Matmul::new(Precision::Int8, 1, k, 32), self.buffers[OPERANDS].1);
        task.addresses = Addresses { a: operands, b: operands, c: self.buffers[RESULTS].1 + 128 * row };
        task.program(rdma).unwrap()
    }

    /// Stores programs apart, with their descriptors, and links them if asked to.
    pub fn store(&mut self, programs: &[Vec<Word>], link: bool) {
        for (index, mut words) in programs.iter().cloned().enumerate() {
            let (address, writes) = (self.buffers[PROGRAMS].1 + (PROGRAM_BYTES * index) as u32, words.len() - 4);
            if let Some(next) = programs.get(index + 1).filter(|_| link) {
                words[writes] = Word::new(0x0101, 0x10, address + PROGRAM_BYTES as u32);
                words[writes + 1] = Word::new(0x0101, 0x14, (next.len() as u32 - 1) / 2);
            }
            self.bytes(PROGRAMS)[PROGRAM_BYTES * index..][..8 * words.len()]
                .copy_from_slice(bytemuck::cast_slice(&words));
            let awaited = if words[writes + 3].value() == 0x60 { 0xc00 } else { 0x300 };
            let descriptor = [0, 0, 0, awaited, 0, 0, writes as u32, 0, address, 0];
            self.bytes(DESCRIPTORS)[40 * index..][..40].copy_from_slice(bytemuck::cast_slice(&descriptor));
        }
        self.sync(PROGRAMS, true);
    }

    /// Submits the first `count` tasks, naming them in the first slot only.
    pub fn submit(&self, count: u64, mask: u64) -> Result<(), Errno> {
        let table = self.buffers[DESCRIPTORS].0;
        self.call(0xc068_6441, [1000 << 32 | 5, count << 32, 0, table, 0, 0, 0, mask, count << 32, 0, 0, 0, 0])
            .map(drop)
    }

    /// Gives `rocket` a job of tasks, as addresses and counts of words, that reads one handle and writes the results.
    pub fn queue(&self, tasks: &[[u32; 2]], task_size: u64, input: u32) -> Result<(), Errno> {
        let handles = [input, self.buffers[RESULTS].0 as u32];
        let [inputs, outputs] = handles.each_ref().map(pointer);
        let job = [pointer(tasks), inputs, outputs, task_size << 32 | tasks.len() as u64, 1 << 32 | 1];
        self.call(0x4018_6441, [pointer(&job), 40 << 32 | 1, 0]).map(drop)
    }

    /// Stores programs, and gives them as tasks for `rocket`.
    pub fn tasks(&mut self, programs: &[Vec<Word>]) -> Vec<[u32; 2]> {
        self.store(programs, !self.is_rocket);
        let addresses = (self.buffers[PROGRAMS].1..).step_by(PROGRAM_BYTES);
        programs.iter().zip(addresses).map(|(program, address)| [address, program.len() as u32]).collect()
    }

    /// Submits programs as one job.
    pub fn run(&mut self, programs: &[Vec<Word>]) -> Result<(), Errno> {
        let tasks = self.tasks(programs);
        match self.is_rocket {
            true => self.queue(&tasks, 8, self.buffers[OPERANDS].0 as u32),
            false => self.submit(programs.len() as u64, 1),
        }
    }

    /// Puts operands at an offset of their buffer, and gives their address.
    pub fn put<T: bytemuck::Pod>(&mut self, offset: usize, elements: &[T]) -> u32 {
        self.bytes(OPERANDS)[offset..][..size_of_val(elements)].copy_from_slice(bytemuck::cast_slice(elements));
        self.sync(OPERANDS, true);
        self.buffers[OPERANDS].1 + offset as u32
    }

    pub fn results<T: bytemuck::Pod>(&mut self, count: usize) -> Vec<T> {
        self.sync(RESULTS, false);
        bytemuck::cast_slice(self.bytes(RESULTS))[..count].to_vec()
    }

    pub fn result(&mut self, row: usize) -> i32 {
        self.sync(RESULTS, false);
        bytemuck::pod_read_unaligned(&self.bytes(RESULTS)[128 * row..][..4])
    }

    #[track_caller]
    pub fn assert_complains(&self, word: &str) {
        assert_mentions(self.board.complaints().join("\n"), &[word]);
    }
}

fn pointer<T: ?Sized>(value: &T) -> u64 {
    std::ptr::from_ref(value).expose_provenance() as u64
}

pub fn rocket() -> Client {
    Client::new(Config::rocket(), None)
}

pub fn vendor() -> Client {
    Client::new(Config::vendor(), None)
}

pub fn with(mut program: Vec<Word>, offset: u16, value: u32) -> Vec<Word> {
    program
        .iter_mut()
        .filter(|word| word.offset() == offset)
        .for_each(|word| *word = Word::new(word.block(), offset, value));
    program
}

pub fn with_all(program: Vec<Word>, values: &[(u16, usize)]) -> Vec<Word> {
    values.iter().fold(program, |program, &(offset, value)| with(program, offset, value as u32))
}

/// A program of just these writes.
pub fn program_of(writes: &[(u16, usize)], enable: u32) -> Vec<Word> {
    let write = |&(offset, value): &(u16, usize)| Word::new(0x100 << (offset >> 12) | 1, offset, value as u32);
    assert!(writes.iter().all(|&(offset, _)| offset >= 0x4000), "the CNA and CORE have other block numbers");
    let trailer = [Word(0), Word::new(0x0101, 0x14, 0), Word::new(0x0041, 0, 0), Word::new(0x0081, 8, enable)];
    writes.iter().map(write).chain(trailer).collect()
}
