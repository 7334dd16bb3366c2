//! The simulator fails where silicon and its drivers do. These tests make mistakes that the host library cannot.

use crate::client::*;
use rknpu_host::regcmd::Word;
use rknpu_sim::{Config, Fault};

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
fn a_sync_for_the_cpu_keeps_what_the_cpu_has_written() {
    for mut client in [vendor(), rocket()] {
        client.bytes(OPERANDS).fill(2);
        client.sync(OPERANDS, false);
        client.run(&[client.program(64, 0, true)]).unwrap();
        assert_eq!(client.result(0), 256);
        client.bytes(RESULTS)[0] = 7;
        assert_eq!(client.result(0), 256 + 7);
    }
}

#[test]
fn sram_is_synced_from_its_start_whatever_the_offset() {
    let mut client = Client::new(Config { sram_bytes: 4096, ..Config::vendor() }, None);
    let made = client.call(0xc030_6442, [0x103 << 32, 4096, 0, 0, 0, 0]).unwrap();
    let offset = client.call(0xc010_6443, [made[0] & 0xffff_ffff, 0]).unwrap()[1];
    // SAFETY: the mapping has so many bytes, and the board is idle.
    unsafe { client.board.mmap(client.fd, 4096, offset).unwrap().write_bytes(2, 4096) };
    client.call(0xc020_6445, [1, made[2], 64, 64]).unwrap();
    let reading = |row: u32| with(client.program(64, row, false), 0x1070, made[3] as u32 + 64 * row);
    client.run(&[reading(0), reading(1)]).unwrap();
    assert_eq!([0, 1].map(|row| client.result(row)), [128, 0]);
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

/// So many writes of just the DPU's S_POINTER and C's address, and the trailer.
fn shortened(full: &[Word], writes: usize) -> Vec<Word> {
    let kept = full.iter().filter(|word| [0x4004, 0x4020].contains(&word.offset()));
    kept.cycle().take(writes).chain(&full[full.len() - 4..]).copied().collect()
}

#[test]
fn a_short_task_inherits_from_the_task_two_before_it() {
    let mut client = vendor();
    let short = |row| shortened(&client.program(32, row, false), 12);
    let chain = [client.program(32, 0, false), client.program(64, 1, false), short(2), short(3)];
    let (later_job, too_soon) = ([short(4)], [chain[0].clone(), short(1)]);
    assert_eq!(client.run(&too_soon), Err(ETIMEDOUT));
    client.assert_complains("= 0x0 selects");
    client.run(&chain).unwrap();
    client.run(&later_job).unwrap();
    assert_eq!([2, 3, 4].map(|row| client.result(row)), [32, 64, 32]);
}

#[test]
fn tasks_of_addresses_alone_run_only_under_rocket() {
    for (mut client, expected) in [(rocket(), Ok(())), (vendor(), Err(ETIMEDOUT))] {
        let full = client.program(64, 0, true);
        let short = shortened(&client.program(64, 1, true), 4);
        assert_eq!(client.run(&[full.clone(), full, short]), expected);
        assert_eq!(client.result(1), if expected.is_ok() { 64 } else { 0 });
    }
}

#[test]
fn a_register_that_was_never_written_is_zero() {
    let mut client = vendor();
    let mut program = client.program(64, 0, false);
    program.retain(|word| word.value() != 0 || word.block() < 0x0200);
    assert!(program.len() < 60);
    client.run(&[program]).unwrap();
    assert_eq!(client.result(0), 64);
}

#[test]
fn a_short_argument_is_extended_with_zeros_and_nothing_after_it_is_touched() {
    let client = vendor();
    let mut cells = [0x3 << 32, 100, 0, 0, 0, u64::MAX];
    // SAFETY: the request covers the first five cells, which hold no pointers.
    unsafe { client.board.ioctl(client.fd, 0xc028_6442, cells.as_mut_ptr().cast()) }.unwrap();
    assert_eq!((cells[1], cells[5], client.board.stats().live_windows), (4096, u64::MAX, 1));
}

#[test]
fn each_driver_has_its_own_error_for_a_full_window() {
    let small = |config| Client::new(Config { window_bytes: 4 * SIZE, ..config }, None);
    let create = |client: &Client, flags: u64| client.call(0xc030_6442, [flags << 32, 4096, 0, 0, 0, 0]).unwrap_err();
    let (vendor, rocket) = (small(Config::vendor()), small(Config::rocket()));
    assert_eq!([create(&vendor, 0x403), create(&vendor, 0x402)], [14, 12], "EFAULT, or ENOMEM if contiguous");
    assert_eq!(rocket.call(0xc018_6440, [4096, 0, 0]), Err(28), "ENOSPC");
    vendor.board.inject(Fault::NoMemory { after: 0, attempts: 1 });
    assert_eq!(create(&vendor, 0x403), 12, "ENOMEM is for pages");
}

#[test]
fn a_job_that_ends_just_after_its_time_out_blocks_every_switch_of_domain() {
    // The product takes two cycles, and the client waits for a second.
    for (clock_hz, can_switch) in [(1_000_000, true), (1, true), (2, false)] {
        let mut client = Client::new(Config { clock_hz, ..Config::vendor() }, None);
        assert_eq!(client.run(&[client.program(64, 0, false)]).is_ok(), clock_hz > 2);
        assert_eq!(client.call(0xc008_6440, [1 << 32 | 25]).is_ok(), can_switch, "{clock_hz} Hz");
        assert!(client.call(0xc030_6442, [0x403 << 32, 4096, 0, 0, 0, u64::from(can_switch)]).is_ok());
    }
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
fn bad_submits_are_refused_or_crash_the_kernel() {
    let refused = [(0, 1), (1, 8), (1, 5), (1, 6)].map(|submit| (submit, EINVAL));
    let outside_the_array = [(1, 2), (1, 7), (5000, 1)].map(|submit| (submit, EIO));
    for ((count, mask), errno) in refused.into_iter().chain(outside_the_array) {
        let mut client = vendor();
        client.store(&[client.program(32, 0, false)], true);
        assert_eq!(client.submit(count, mask), Err(errno), "{count} tasks, mask {mask}");
        assert_eq!(client.submit(1, 1).is_err(), errno == EIO);
    }
    let mut client = vendor();
    client.buffers[DESCRIPTORS].0 += 1000;
    assert_eq!(client.submit(1, 1), Err(EIO));
    client.assert_complains("stale");
}

#[test]
fn rocket_reports_success_for_jobs_that_did_nothing() {
    let cases = [
        (false, 1, OPERANDS, 0, "DPU_RDMA"),
        (true, 1, RESULTS, 0, "handle twice"),
        (true, 0, OPERANDS, 0, "no tasks"),
        (true, 1, OPERANDS, 64, ""),
    ];
    for (rdma, count, input, expected, word) in cases {
        let mut client = rocket();
        let tasks = client.tasks(&[client.program(64, 0, rdma)]);
        client.queue(&tasks[..count], 8, client.buffers[input].0 as u32).unwrap();
        assert_eq!(client.result(0), expected);
        client.assert_complains(word);
    }
}

#[test]
fn a_job_that_rocket_rejects_crashes_the_kernel() {
    for (words, task_size, input, word) in [(0, 8, 1, "no words"), (130, 4, 1, "short"), (130, 8, 99, "unknown handle")]
    {
        let client = rocket();
        assert_eq!(client.queue(&[[0, words]], task_size, input), Err(EIO));
        assert!(client.board.has_crashed());
        client.assert_complains(word);
    }
}

#[test]
fn closing_a_descriptor_before_its_job_is_waited_for_crashes_the_kernel() {
    for waits_on in [RESULTS, OPERANDS] {
        let mut client = rocket();
        client.run(&[client.program(64, 0, true)]).unwrap();
        client.sync(waits_on, false);
        client.board.close(client.fd);
        assert_eq!(client.board.has_crashed(), waits_on != RESULTS);
    }
}

#[test]
fn under_rocket_an_address_left_at_zero_reads_the_first_buffer() {
    let mut client = rocket();
    client.bytes(DESCRIPTORS)[64..].fill(3);
    let program = with(client.program(32, 0, true), 0x1110, 0);
    client.sync(DESCRIPTORS, true);
    client.run(&[program]).unwrap();
    assert_eq!(client.results::<i32>(32)[31], 3 * 32);
    assert_eq!(client.board.stats().zero_buffer_accesses, 1);
}
