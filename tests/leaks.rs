//! Opening, loading, running and closing, over and over, leaves the process as it was.

use crate::hexagon::rig::library_dir;
use crate::support::child::in_child;
use crate::support::program::tiny_model;
use hexagon_sim::{Chip, Holdings, Simulator};
use hexrock::llama::{self, Model, SplitMode};
use hexrock::target::{Target, hexagon::Hexagon, rknpu::Rk3588};
use htp_host::{Driver, Engine, Session, Verdict};
use rknpu_host::{Layout, Matrix, Precision};
use rknpu_sim::Board;
use std::fs;
use std::sync::Arc;

const CYCLES: usize = 200;
/// Enough for caches to reach their size.
const WARM_UP: usize = 40;
/// The least that an allocation takes from the heap.
const SMALLEST_CHUNK: usize = 32;

/// Bytes on the heap, of Rust and C++ alike; then descriptors and mappings.
fn usage() -> (usize, [usize; 2]) {
    // The threads that make a closed session's calls end in their own time.
    let threads = || fs::read_dir("/proc/self/task").unwrap().count();
    let mut last = 0;
    while std::mem::replace(&mut last, threads()) != last {
        std::thread::sleep(std::time::Duration::from_millis(200));
    }
    // A detached thread cannot unmap its own stack. glibc does that when the next thread is joined.
    std::thread::spawn(|| ()).join().unwrap();
    // What rayon's threads leave behind is freed by whichever thread next uses its collector, a few at a time.
    (0..10_000).for_each(|_| crossbeam_epoch::pin().flush());
    let counts = [
        fs::read_dir("/proc/self/fd").unwrap().count(),
        fs::read_to_string("/proc/self/maps").unwrap().lines().count(),
    ];
    // SAFETY: it only reads the allocator's counts.
    let heap = unsafe { libc::mallinfo2() };
    (heap.uordblks + heap.hblkhd, counts)
}

/// Runs, in a process of its own, the cycle that `prepare` makes. One allocation lost in every second cycle would show.
fn assert_no_leak<F: FnMut()>(prepare: impl FnOnce() -> F) {
    let tunables =
        "glibc.malloc.tcache_count=0:glibc.malloc.arena_max=1:glibc.malloc.mmap_max=0:glibc.pthread.stack_cache_size=0";
    let environment =
        |command: &mut std::process::Command| _ = command.env("GLIBC_TUNABLES", tunables).env("MODEL", tiny_model());
    in_child(environment, || {
        let mut cycle = prepare();
        (0..WARM_UP).for_each(|_| cycle());
        let (bytes, counts) = usage();
        (0..CYCLES).for_each(|_| cycle());
        let after = usage();
        assert!(
            after.1 == counts && after.0 < bytes + CYCLES * SMALLEST_CHUNK / 2,
            "from {bytes} and {counts:?} to {after:?}"
        );
    });
}

fn options() -> htp_host::Options {
    let mut options = htp_host::Options::default();
    options.library_dirs.push(library_dir());
    options
}

#[test]
fn hexagon_sessions() {
    assert_no_leak(|| {
        let simulator = Arc::new(Simulator::new(hexagon_sim::Config::new(Chip::V79)).unwrap());
        move || {
            let owner = simulator.clone();
            // SAFETY: the simulator's functions are those of `libcdsprpc`, and the closure keeps it alive.
            let driver = unsafe { Driver::from_resolver(move |name| owner.symbol(name)) }.unwrap();
            assert_eq!(Session::open(driver, &options()).unwrap().test(Engine::Hvx).unwrap(), Verdict::Right);
            assert_eq!(simulator.holdings(), Holdings::default());
        }
    });
}

#[test]
fn rk3588_devices() {
    assert_no_leak(|| {
        let boards =
            [rknpu_sim::Config::vendor(), rknpu_sim::Config::rocket()].map(|config| Arc::new(Board::new(config)));
        move || {
            for board in &boards {
                let (device, mut sums) = (rknpu_on_sim::open(board, &Default::default()).unwrap(), [0.0; 9]);
                let ones = || Matrix::f32(&[1.0; 192], 64).unwrap();
                device
                    .matmul(ones(), &device.upload(ones(), Precision::Fp16, Layout::Prefill).unwrap(), &mut sums[..])
                    .unwrap();
                assert_eq!(sums, [64.0; 9]);
            }
        }
    });
}

/// ggml never lets go of a device, so that stays open while models come and go.
fn models(target: Target) -> impl FnMut() {
    // SAFETY: the test has this process to itself.
    unsafe { target.register() };
    move || {
        let before = target.counters();
        let model = Model::load(std::env::var("MODEL").unwrap().as_ref(), &target, SplitMode::Layer).unwrap();
        let batching = llama::Args {
            ubatch: 8,
            threads: None,
            split_mode: SplitMode::Layer,
            cache_type_k: llama::CacheType::F16,
            cache_type_v: llama::CacheType::F16,
        };
        model.session(8, &batching, None).unwrap().feed(&model.random_tokens(2)).unwrap();
        assert!(target.spent_since(&before)["dma_bytes"] > 0);
    }
}

#[test]
fn models_on_hexagon() {
    let open = || Hexagon::simulated(hexagon_sim::Config::new(Chip::V79), options(), &Default::default()).unwrap();
    assert_no_leak(|| models(Target::new("sim:v79", open())));
}

#[test]
fn models_on_rk3588() {
    let mut settings = ggml_rknpu::Settings::default();
    settings.placement = ggml_rknpu::Placement::Npu;
    let open = || Rk3588::open(Some(Arc::new(Board::new(rknpu_sim::Config::vendor()))), &settings).unwrap();
    assert_no_leak(|| models(Target::new("sim:rk3588", open())));
}
