//! The simulator fails where silicon does. These tests make the mistakes that the host library cannot, by raw ioctl.

use crate::assert_mentions;
use rknpu_host::Precision;
use rknpu_host::regcmd::{Addresses, Matmul, Word};
use rknpu_sim::{Board, Config, Errno, Fault};

const EINVAL: Errno = 22;
const ETIMEDOUT: Errno = 110;
const SIZE: u64 = 0x4000;
const DESCRIPTORS: usize = 0;
const PROGRAMS: usize = 1;
const OPERANDS: usize = 2;
const RESULTS: usize = 3;

/// A client of either driver with four buffers. A request is a list of 64-bit cells.
struct Client {
    board: Board,
    fd: i32,
    is_rocket: bool,
    /// Each buffer's handle or kernel pointer, device address and mapping.
    buffers: Vec<(u64, u32, *mut u8)>,
}

impl Client {
    fn new(config: Config, fault: Option<Fault>) -> Self {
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

    fn call<const N: usize>(&self, request: u32, mut cells: [u64; N]) -> Result<[u64; N], Errno> {
        assert_eq!(request as usize >> 16 & 0x3fff, 8 * N);
        // SAFETY: the size is the request's, and the only pointers in any request are to live arrays.
        unsafe { self.board.ioctl(self.fd, request, cells.as_mut_ptr().cast()) }.map(|()| cells)
    }

    fn bytes(&mut self, buffer: usize) -> &mut [u8] {
        // SAFETY: the mapping lives as long as the board, and `&mut self` keeps the board idle.
        unsafe { std::slice::from_raw_parts_mut(self.buffers[buffer].2, SIZE as usize) }
    }

    fn sync(&self, buffer: usize, to_device: bool) {
        let name = self.buffers[buffer].0;
        match (self.is_rocket, to_device) {
            (true, true) => self.call(0x4008_6443, [name]).map(drop),
            (true, false) => self.call(0x4010_6442, [name, i64::MAX as u64]).map(drop),
            (false, _) => self.call(0xc020_6445, [2 - u64::from(to_device), name, 0, SIZE]).map(drop),
        }
        .unwrap();
    }

    /// A product of ones: each of the 32 sums, in row `row` of the results, is `k`.
    fn program(&self, k: usize, row: u32, rdma: bool) -> Vec<Word> {
        let (mut task, operands) = (Matmul::new(Precision::Int8, 1, k, 32), self.buffers[OPERANDS].1);
        task.addresses = Addresses { a: operands, b: operands, c: self.buffers[RESULTS].1 + 128 * row };
        task.program(rdma).unwrap()
    }

    /// Stores programs 2 KiB apart, with their descriptors, and links them if asked to.
    fn store(&mut self, programs: &[Vec<Word>], link: bool) {
        for (index, mut words) in programs.iter().cloned().enumerate() {
            let (address, writes) = (self.buffers[PROGRAMS].1 + 2048 * index as u32, words.len() - 4);
            if let Some(next) = programs.get(index + 1).filter(|_| link) {
                words[writes] = Word::new(0x0101, 0x10, address + 2048);
                words[writes + 1] = Word::new(0x0101, 0x14, (next.len() as u32 - 1) / 2);
            }
            self.bytes(PROGRAMS)[2048 * index..][..8 * words.len()].copy_from_slice(bytemuck::cast_slice(&words));
            let descriptor = [0, 0, 0, 0x300, 0, 0, writes as u32, 0, address, 0];
            self.bytes(DESCRIPTORS)[40 * index..][..40].copy_from_slice(bytemuck::cast_slice(&descriptor));
        }
        self.sync(PROGRAMS, true);
    }

    /// Submits the first `count` tasks, naming them in the first slot only.
    fn submit(&self, count: u64, mask: u64) -> Result<(), Errno> {
        let table = self.buffers[DESCRIPTORS].0;
        self.call(0xc068_6441, [1000 << 32 | 5, count << 32, 0, table, 0, 0, 0, mask, count << 32, 0, 0, 0, 0])
            .map(drop)
    }

    fn run(&mut self, programs: &[Vec<Word>]) -> Result<(), Errno> {
        self.store(programs, true);
        self.submit(programs.len() as u64, 1)
    }

    fn result(&mut self, row: usize) -> i32 {
        self.sync(RESULTS, false);
        bytemuck::pod_read_unaligned(&self.bytes(RESULTS)[128 * row..][..4])
    }

    #[track_caller]
    fn assert_complains(&self, word: &str) {
        assert_mentions(self.board.complaints().join("\n"), &[word]);
    }
}

fn vendor() -> Client {
    Client::new(Config::vendor(), None)
}

fn with(mut program: Vec<Word>, offset: u16, value: u32) -> Vec<Word> {
    program
        .iter_mut()
        .filter(|word| word.offset() == offset)
        .for_each(|word| *word = Word::new(word.block(), offset, value));
    program
}

#[test]
fn nothing_crosses_between_cpu_and_device_without_a_sync() {
    let mut client = vendor();
    let program = [client.program(64, 0, false)];
    client.bytes(OPERANDS).fill(2);
    client.run(&program).unwrap();
    assert_eq!(client.bytes(RESULTS)[0], 0, "the CPU's view is stale");
    assert_eq!(client.result(0), 64, "and so was the device's");
    client.sync(OPERANDS, true);
    client.run(&program).unwrap();
    assert_eq!(client.result(0), 256);

    client.bytes(RESULTS)[0] = 7;
    client.run(&program).unwrap();
    assert_eq!(client.result(0), 256 + 7, "a dirty line lands on the result");
    let mut client = Client::new(Config::vendor(), Some(Fault::DirtyPages));
    client.run(&program).unwrap();
    assert_ne!(client.result(0), 64);
}

#[test]
fn a_chain_needs_links_a_count_and_the_right_amounts() {
    let mut client = vendor();
    let programs = [client.program(32, 0, false), client.program(64, 1, true), client.program(96, 2, false)];
    client.store(&programs, true);
    client.submit(2, 1).unwrap();
    assert_eq!([0, 1, 2].map(|row| client.result(row)), [32, 64, 0], "the count stops the walk");
    client.store(&programs, false);
    assert_eq!(client.submit(3, 1), Err(ETIMEDOUT));
    client.assert_complains("no link");
    client.bytes(DESCRIPTORS)[24] = 69;
    assert_eq!(client.submit(1, 1), Err(ETIMEDOUT));
    client.assert_complains("before an enable word");
}

#[test]
fn a_short_task_inherits_from_the_task_two_before_it() {
    let mut client = vendor();
    let short = |row| {
        let full = client.program(32, row, false);
        let kept = full.iter().filter(|word| [0x4004, 0x4020].contains(&word.offset()));
        kept.chain(&full[108..]).copied().collect::<Vec<_>>()
    };
    let chain = [client.program(32, 0, false), client.program(64, 1, false), short(2), short(3)];
    let (later_job, too_soon) = ([short(4)], [chain[0].clone(), short(1)]);
    assert_eq!(client.run(&too_soon), Err(ETIMEDOUT));
    client.assert_complains("never written");
    client.run(&chain).unwrap();
    client.run(&later_job).unwrap();
    assert_eq!([2, 3, 4].map(|row| client.result(row)), [32, 64, 32]);
}

#[test]
fn bad_programs_hang_and_say_why() {
    let mut client = vendor();
    let (short, long) = (client.program(64, 0, false), client.program(64, 0, true));
    let pointer = [&[Word::new(0x0201, 0x1004, 0xe), Word(0)], &short[..]].concat();
    let mut unmarked = short.clone();
    unmarked[110] = Word(0);
    let cases = [
        (pointer, "S_POINTER"),
        (unmarked, "marker"),
        (with(long, 0x5044, 0x7800), "nothing feeds"),
        (with(short.clone(), 0x1038, 0x0101_0010), "whole groups"),
        (with(short.clone(), 0x4058, 63), "the task needs 0x3f"),
        (with(short.clone(), 0x1110, 0x1000), "IOMMU fault"),
        (with(short.clone(), 0x4070, 0x302), "not established"),
    ];
    for (program, word) in cases {
        assert_eq!(client.run(&[program]), Err(ETIMEDOUT), "{word}");
        client.assert_complains(word);
    }
    client.run(&[short]).unwrap();
    assert_eq!(client.result(0), 64);
}

#[test]
fn a_chain_that_loads_a_table_stalls_with_ping_pong_on() {
    let mut client = vendor();
    let plain = client.program(64, 0, false);
    let loading = [&[Word::new(0x1001, 0x4100, 0x2_0000), Word::new(0x1001, 0x4104, 7)], &plain[..]].concat();
    client.run(std::slice::from_ref(&loading)).unwrap();
    assert_eq!(client.run(&[plain, loading]), Err(ETIMEDOUT));
    client.assert_complains("ping-pong");
}

#[test]
fn bad_submits_are_refused() {
    let mut client = vendor();
    client.store(&[client.program(32, 0, false)], true);
    for (count, mask) in [(0, 1), (1, 8), (1, 5), (1, 6), (1, 2), (1, 7), (5000, 1)] {
        assert_eq!(client.submit(count, mask), Err(EINVAL), "{count} tasks, mask {mask}");
    }
    client.assert_complains("outside the array");
    client.buffers[DESCRIPTORS].0 += 1000;
    assert_eq!(client.submit(1, 1), Err(EINVAL));
    client.assert_complains("stale");
}

#[test]
fn rocket_reports_success_for_jobs_that_did_nothing() {
    let cases = [(false, OPERANDS, 0, "DPU_RDMA"), (true, RESULTS, 0, "handle twice"), (true, OPERANDS, 64, "")];
    for (rdma, input, expected, word) in cases {
        let mut client = Client::new(Config::rocket(), None);
        let program = client.program(64, 0, rdma);
        let task = [client.buffers[PROGRAMS].1, program.len() as u32];
        client.store(&[program], false);
        let handles = [input, RESULTS].map(|buffer| client.buffers[buffer].0 as u32);
        let at = |cell: &u32| std::ptr::from_ref(cell).expose_provenance() as u64;
        let job =
            [task.as_ptr().expose_provenance() as u64, at(&handles[0]), at(&handles[1]), 8 << 32 | 1, 1 << 32 | 1];
        client.call(0x4018_6441, [job.as_ptr().expose_provenance() as u64, 40 << 32 | 1, 0]).unwrap();
        assert_eq!(client.result(0), expected);
        client.assert_complains(word);
    }
}
