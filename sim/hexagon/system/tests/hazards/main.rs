//! Each hazard check, proved by a small DSP program that commits the fault and by a twin that does not.
//!
//! A case is Hexagon assembly written like a patch. Lines that start with `-` are only in the faulty program, and lines
//! that start with `+` only in the correct one. `!` marks the packet that the report must name. `name:` at the start of
//! a line begins a function; the text before any such line is the function `first`. `runtime.s` has the helpers.

#[path = "../common/mod.rs"]
mod common;

mod caches;
mod dma;
mod harness;
mod hmx;
mod programs;
