//! The simulator as a host program meets it: calls, queues, refusals and repeatability.

#[path = "../common/mod.rs"]
mod common;

mod calls;
mod host;
mod loader;
mod platforms;
mod queues;
