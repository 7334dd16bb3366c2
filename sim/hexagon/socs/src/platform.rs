//! The software around a DSP: its firmware, the kernel's driver and the FastRPC library.
//!
//! `docs/simulator-platforms.md` gives the source of each trait.

use std::str::FromStr;

use crate::{BadSetting, switch, variable};

pub(crate) const GIB: u64 = 1 << 30;

/// What becomes of a dspqueue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Queues {
    /// It works, with or without a packet callback on the DSP.
    Working,
    /// It works, but the DSP cannot import it without a packet callback.
    Callbacks,
    /// Queue Monitor firmware under a library that never calls the monitor: the import demands a packet callback, and no
    /// packet arrives.
    Unmonitored,
    /// Any import succeeds, and no packet arrives.
    Silent,
    /// `dspqueue_create` fails.
    Absent,
}

impl Queues {
    /// Every variant, with the name that [`FromStr`] takes.
    pub const ALL: [(&str, Self); 5] = [
        ("working", Self::Working),
        ("callbacks", Self::Callbacks),
        ("unmonitored", Self::Unmonitored),
        ("silent", Self::Silent),
        ("absent", Self::Absent),
    ];

    /// Whether the DSP can import one only with a packet callback.
    pub fn demand_callback(self) -> bool {
        matches!(self, Self::Callbacks | Self::Unmonitored)
    }

    /// Whether the host's packets reach the DSP.
    pub fn deliver(self) -> bool {
        matches!(self, Self::Working | Self::Callbacks)
    }
}

/// How a device's FastRPC differs from others. Start from a constant and assign fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Platform {
    /// What becomes of a dspqueue.
    pub queues: Queues,
    /// Whether the host may give a queue's reads and writes a timeout. If not, that is a fault.
    pub queue_timeouts: bool,
    /// Whether the request to kill a DSP process is granted.
    pub kills: bool,
    /// Whether a URI may name a library by its absolute path. If not, any name is looked for on the search path.
    pub absolute_uris: bool,
    /// Whether a remote call that the kernel restarts after a signal reaches the DSP a second time.
    pub resends_calls: bool,
    /// Whether the library is that of qualcomm/fastrpc, with its codes, its reading of names and its way of closing.
    pub open_library: bool,
    /// The IOVA space that `fastrpc_mmap` takes from.
    pub iova_bytes: u64,
    /// Whether all DSP processes share that space. If not, each has as much.
    pub iova_shared: bool,
    /// Whether `fastrpc_munmap` gives the space back. If not, only `rpcmem_free` does.
    pub unmap_frees_iova: bool,
}

impl Platform {
    /// A phone, with the vendor's kernel and library.
    pub const ANDROID: Self = Self {
        queues: Queues::Working,
        queue_timeouts: true,
        kills: true,
        absolute_uris: true,
        resends_calls: false,
        open_library: false,
        // The driver's DMA addresses have 32 bits. A 5.0 GB model fails to map on an 8 Gen 3.
        iova_bytes: 4 * GIB,
        iova_shared: false,
        unmap_frees_iova: true,
    };

    /// A laptop with Queue Monitor firmware, the mainline kernel and the open library.
    pub const LINUX: Self = Self {
        queues: Queues::Unmonitored,
        kills: false,
        absolute_uris: false,
        resends_calls: true,
        open_library: true,
        ..Self::ANDROID
    };

    /// A laptop with the closed Windows driver. What no program has been seen to do there fails.
    pub const WINDOWS: Self = Self {
        queue_timeouts: false,
        kills: false,
        absolute_uris: false,
        // The low end of the 8 to 10 GB reported for an X Elite, which a second process did not raise.
        iova_bytes: 8_000_000_000,
        iova_shared: true,
        ..Self::ANDROID
    };

    /// The constants, with the names that [`FromStr`] takes.
    pub const ALL: [(&str, Self); 3] = [("android", Self::ANDROID), ("linux", Self::LINUX), ("windows", Self::WINDOWS)];

    /// This platform, or that of `HEXROCK_SIM_PLATFORM`, with the traits that other `HEXROCK_SIM_*` variables set.
    pub fn with_variables(self) -> Result<Self, BadSetting> {
        let mut platform = variable("_PLATFORM")?.unwrap_or(self);
        platform.queues = variable("_QUEUES")?.unwrap_or(platform.queues);
        platform.iova_bytes = variable("_IOVA_BYTES")?.unwrap_or(platform.iova_bytes);
        let switches = [
            ("_QUEUE_TIMEOUTS", &mut platform.queue_timeouts),
            ("_KILLS", &mut platform.kills),
            ("_ABSOLUTE_URIS", &mut platform.absolute_uris),
            ("_RESENDS_CALLS", &mut platform.resends_calls),
            ("_OPEN_LIBRARY", &mut platform.open_library),
            ("_IOVA_SHARED", &mut platform.iova_shared),
            ("_UNMAP_FREES_IOVA", &mut platform.unmap_frees_iova),
        ];
        for (suffix, is_on) in switches {
            *is_on = switch(suffix, *is_on)?;
        }
        Ok(platform)
    }
}

fn choose<T: Copy>(choices: &[(&str, T)], name: &str) -> Result<T, BadSetting> {
    let found = choices.iter().find(|choice| choice.0 == name);
    found.map(|choice| choice.1).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
        BadSetting(format!("choose one of {}", names.join(", ")))
    })
}

impl FromStr for Queues {
    type Err = BadSetting;

    fn from_str(name: &str) -> Result<Self, BadSetting> {
        choose(&Self::ALL, name)
    }
}

impl FromStr for Platform {
    type Err = BadSetting;

    fn from_str(name: &str) -> Result<Self, BadSetting> {
        choose(&Self::ALL, name)
    }
}
