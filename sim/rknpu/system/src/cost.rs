//! Modelled time. `docs/rk3588-cost.md` gives the source of each figure.

/// Seconds from a submit to its first task, plus from the last task to the caller's wake-up.
pub const SUBMIT: f64 = 50e-6;
/// The vendor driver's two sleeps around the reset that follows a time-out.
pub const VENDOR_RECOVERY: f64 = 0.2;
/// The first of them, during which a job that was only slow can still finish.
pub const VENDOR_ABORT: f64 = 0.1;
/// How long the vendor's driver waits to switch IOMMU domains.
pub const VENDOR_SWITCH_WAIT: f64 = 6.0;
const TASK: f64 = 3e-6;
const CORE_BYTES_PER_SECOND: f64 = 11e9;
const CHIP_BYTES_PER_SECOND: f64 = 28e9;

/// What one task did.
#[derive(Clone, Copy)]
pub struct Work {
    pub macs: u64,
    pub macs_per_cycle: u64,
    pub bytes: u64,
    /// Bytes from one output line to the next; 0 for a single line.
    pub output_pitch: u64,
}

impl Work {
    /// Widely spaced output lines slow a task: measured at 8, 16 and 32 KiB, and taken as linear in between.
    fn slowdown(&self) -> f64 {
        let kib = self.output_pitch as f64 / 1024.0;
        if kib <= 8.0 { 1.0 + (kib - 4.0).max(0.0) * 0.05 } else { 1.2 + (kib - 8.0) * 0.0375 }
    }
}

/// Seconds until the last of some cores, started together and sharing the memory bus evenly, has finished. `cores` has the
/// tasks of each. A task takes a fixed time, plus the longer of its arithmetic and its traffic, which widely spaced output
/// lines slow.
pub fn together(cores: &[Vec<Work>], clock_hz: u32) -> f64 {
    let busy = cores.iter().filter(|tasks| !tasks.is_empty()).count();
    let rate = CORE_BYTES_PER_SECOND.min(CHIP_BYTES_PER_SECOND / busy.max(1) as f64);
    let task = |work: &Work| {
        let arithmetic = work.macs as f64 / (work.macs_per_cycle as f64 * f64::from(clock_hz));
        TASK + arithmetic.max(work.bytes as f64 / rate) * work.slowdown()
    };
    cores.iter().map(|tasks| tasks.iter().map(task).sum()).fold(0.0, f64::max)
}
