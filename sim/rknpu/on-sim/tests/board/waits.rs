//! Waits that must end.

use crate::{Case, Rig};
use rknpu_host::{Layout, Matrix, Options, Precision};
use rknpu_sim::Config;
use std::sync::mpsc;
use std::time::Duration;

/// One device's row reader runs on a rayon pool with jobs to spare, and so stands in for a caller's `par_iter`.
#[test]
fn the_workers_of_a_callers_thread_pool_can_share_a_device() {
    let (done, finished) = mpsc::channel();
    std::thread::spawn(move || {
        let mut options = Options::default();
        options.threads = 1;
        let (pool, shared) = (Rig::with(Config::vendor(), &options).unwrap().device, Rig::new(Config::vendor()).device);
        let case = Case::new([3, 64, 40]);
        let weights = case.upload(&shared).unwrap();
        let multiply = || assert_eq!(case.multiply(&shared, &weights).unwrap(), case.expected());
        let upload = || drop(case.upload(&shared).unwrap());
        for call in [&multiply as &(dyn Fn() + Sync), &upload].repeat(4) {
            let read = |row: usize, out: &mut [f32]| {
                out.fill(1.0);
                if row.is_multiple_of(16) {
                    call();
                }
            };
            pool.upload(Matrix::from_fn(96, 1024, &read).unwrap(), Precision::Fp16, Layout::Prefill).unwrap();
        }
        done.send(()).unwrap();
    });
    finished.recv_timeout(Duration::from_secs(60)).expect("no call waits for a lock that its own thread holds");
}
