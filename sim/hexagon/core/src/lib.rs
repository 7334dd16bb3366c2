//! A user-mode instruction-set simulator for one Hexagon hardware thread: v68 to v81, with 128-byte HVX.
//!
//! A [`Thread`] holds the registers. It runs packets from a [`CodeCache`], which the threads of one address space
//! share, against a [`Bus`], which supplies memory and devices.
//!
//! Each packet is translated once. `decode` turns its words into assembly text; `lower` turns the text into a list of
//! micro-ops that can run one after another; `isa` holds what each micro-op computes, keyed by its assembly syntax.

mod bus;
mod cache;
mod config;
mod decode;
mod device;
mod gather;
mod isa;
mod lower;
mod op;
mod run;
mod stop;
mod thread;

pub use bus::{Bus, CacheOp, DmaOp, Fetch, HmxWord, Issue, VectorBytes};
pub use cache::CodeCache;
pub use config::{Arch, Config, Timing};
pub use decode::{Disassembly, disassemble};
pub use stop::{CodeError, Fault, Hazard, Stop};
pub use thread::{Counters, Thread};
