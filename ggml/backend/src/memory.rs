//! The memory that a device reports. These NPUs have none of their own, and use the system's.

/// Bytes of memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Memory {
    /// What can be allocated now without swapping.
    pub free: usize,
    /// All there is.
    pub total: usize,
}

impl Memory {
    /// Reads the machine's memory. It is zero where that cannot be found out.
    pub fn of_system() -> Self {
        /// Free memory is rounded down to this. llama.cpp divides layers among devices by their free memory, so those that it
        /// asks in a row must give one answer.
        const STEP: usize = 32 << 20;
        let Self { free, total } = read().unwrap_or_default();
        Self { free: free / STEP * STEP, total }
    }

    /// The share of one among so many devices.
    pub fn divided_by(self, devices: usize) -> Self {
        Self { free: self.free / devices, total: self.total / devices }
    }
}

/// Reads the machine's available and total memory from `/proc/meminfo`.
#[cfg(unix)]
fn read() -> Option<Memory> {
    // A line is such as "MemTotal:   8000000 kB", where the unit is 1024 bytes.
    let lines = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = |label: &str| {
        let kibibytes = lines.lines().find_map(|line| line.strip_prefix(label)?.strip_suffix("kB"))?;
        Some(kibibytes.trim().parse::<usize>().ok()? << 10)
    };
    Some(Memory { free: bytes("MemAvailable:")?, total: bytes("MemTotal:")? })
}

#[cfg(windows)]
fn read() -> Option<Memory> {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: a place to write, which has its own size in it.
    let is_filled = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    is_filled.then_some(Memory { free: status.ullAvailPhys as usize, total: status.ullTotalPhys as usize })
}
