//! Where the threads spend their time, by function.
//!
//! It is sampled: each quantum of a thread, some hundred cycles, counts for the function that it ends in.

use crate::process::Process;
use std::collections::HashMap;

/// What all threads spent in one function, without its callees.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Hotspot {
    /// Its name.
    pub function: String,
    /// Modelled cycles, with stalls and waiting.
    pub cycles: u64,
    /// Packets outside wait loops.
    pub packets: u64,
    /// Of the cycles, those lost to HVX interlocks, to memory and to other HVX threads, outside wait loops.
    pub stalls: u64,
}

/// The counts of a [`Hotspot`].
#[derive(Clone, Copy, Default)]
pub(crate) struct Spent {
    pub cycles: u64,
    pub packets: u64,
    pub stalls: u64,
}

/// What each function has spent, by its mangled name.
#[derive(Default)]
pub(crate) struct Profile(HashMap<String, Spent>);

impl Profile {
    /// Adds a quantum to the function at `pc`.
    pub fn add(&mut self, process: &Process, pc: u32, spent: Spent) {
        let name = process.image_at(pc).and_then(|image| image.function_at(pc)).map_or("unnamed", |(_, name)| name);
        let total = self.0.entry(name.into()).or_default();
        total.cycles += spent.cycles;
        total.packets += spent.packets;
        total.stalls += spent.stalls;
    }

    /// Lists the functions, those with the most packets first.
    pub fn hotspots(&self) -> Vec<Hotspot> {
        let hotspot = |(name, &Spent { cycles, packets, stalls }): (&String, &Spent)| Hotspot {
            function: format!("{:#}", rustc_demangle::demangle(name)),
            cycles,
            packets,
            stalls,
        };
        let mut all: Vec<_> = self.0.iter().map(hotspot).collect();
        all.sort_by(|a, b| (b.packets, &a.function).cmp(&(a.packets, &b.function)));
        all
    }
}
