//! A device's threads, which have all ended once it is closed.

use crate::{Error, Result, big_cores};
use rayon::{ThreadBuilder, ThreadPool, ThreadPoolBuilder};
use std::ops::Deref;
use std::thread::{self, JoinHandle};

/// A rayon pool on the big cores. Dropping one only asks its threads to end, and they could then outlive the library that they run.
pub(crate) struct Threads {
    /// It is dropped first.
    pool: ThreadPool,
    _handles: Handles,
}

struct Handles(Vec<JoinHandle<()>>);

impl Threads {
    /// Starts `count` threads. They are spawned here and not by rayon, so that each can be joined, and keeps to the big
    /// cores if the CPU also has little ones.
    pub fn start(count: usize) -> Result<Self> {
        let mut handles = Handles(Vec::new());
        let big_cores = big_cores::find();
        let spawn = |worker: ThreadBuilder| {
            let name = format!("rknpu-{}", worker.index());
            let big_cores = big_cores.clone();
            handles.0.push(thread::Builder::new().name(name).spawn(move || {
                big_cores::keep_to(&big_cores);
                worker.run()
            })?);
            Ok(())
        };
        let pool = ThreadPoolBuilder::new().num_threads(count).spawn_handler(spawn).build();
        let pool =
            pool.map_err(|cause| Error::System { call: "starting threads", cause: std::io::Error::other(cause) })?;
        Ok(Self { pool, _handles: handles })
    }
}

impl Deref for Threads {
    type Target = ThreadPool;

    fn deref(&self) -> &ThreadPool {
        &self.pool
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        // The pool is idle, since all work on it borrows the device. A panic in that work has reached its caller.
        self.0.drain(..).for_each(|handle| _ = handle.join());
    }
}
