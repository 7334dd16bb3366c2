//! A safe wrapper of ggml's backend interface.
//!
//! A backend implements [`Device`] and [`Backend`], and [`BufferType`] and [`Buffer`] if it has memory of its own.
//! [`Registry::new`] turns its devices into the tables that ggml calls. Errors and panics stop at that boundary and
//! are logged with their cause through [`log`].
//!
//! This crate links no ggml, and is built from none of its headers. It calls the one that is already in the process:
//!
//! - a plug-in is a `cdylib` whose only content is [`plugin!`];
//! - a static library calls [`Family::register_linked`];
//! - a Rust program that links ggml calls [`bind`], then [`Registry::register`].
//!
//! ggml's layouts and numbers change between releases, so all three start by *probing* it: they call its own functions and
//! watch what those do. `docs/any-ggml.md` has the method.

mod abi;
mod backend;
mod buffer;
mod communicator;
mod context;
mod cpu;
mod device;
mod event;
mod family;
mod ggml;
mod graph;
mod guard;
mod library;
mod logger;
mod memory;
mod op;
mod probe;
mod registry;
mod repack;
mod table;
mod tensor;
mod types;
mod unscheduled;
mod watch;

pub use abi::{RawDevice, RawRegistry, RawTensor};
pub use backend::Backend;
pub use buffer::{Buffer, BufferType, Layout};
pub use communicator::Communicator;
pub use cpu::{compute_in_place, compute_on_cpu, copy_tensor, cpu_supports};
pub use device::{Device, DeviceInfo, Kind, Refusal};
pub use event::Event;
pub use family::{Family, Import, REQUIRED_VARIABLE};
pub use ggml::{Need, bind, imports, imports_in_c};
pub use graph::Graph;
pub use library::own_directory;
pub use logger::log_to_ggml;
pub use memory::Memory;
pub use op::Op;
pub use registry::Registry;
pub use repack::{cpu_repacks, repack};
pub use tensor::Tensor;
pub use types::Type;
pub use unscheduled::Loaded;
pub use watch::{Watcher, note_run_on_host, was_run_on_host, watch_graphs};

/// Any failure of a backend. It is logged with its chain of causes.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// The result of a call into a backend.
pub type Result<T, E = Error> = std::result::Result<T, E>;
