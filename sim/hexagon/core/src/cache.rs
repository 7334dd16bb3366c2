//! Translated packets, by address.

use crate::op::{MicroOp, Packet};
use crate::{Bus, CodeError, Config, Fault, Fetch, decode, lower};
use std::collections::HashMap;

/// Entries of the direct-mapped table in front of the map: enough for 64 KiB of code with no clash.
const BUCKETS: usize = 1 << 14;

/// Decoded packets, by address. The threads of one address space share one.
pub struct CodeCache {
    pub(crate) config: Config,
    /// Whether packets are bound to the AVX2 builds of their micro-ops.
    pub(crate) avx2: bool,
    /// The micro-ops of all packets, one after another.
    pub(crate) ops: Vec<MicroOp>,
    /// The packet that was last reached at each [`bucket`].
    recent: Box<[Packet; BUCKETS]>,
    all: HashMap<u32, Packet>,
}

impl CodeCache {
    /// An empty cache.
    pub fn new(config: Config) -> Self {
        #[cfg(target_arch = "x86_64")]
        let avx2 = is_x86_feature_detected!("avx2");
        #[cfg(not(target_arch = "x86_64"))]
        let avx2 = false;
        Self { avx2, ..Self::portable(config) }
    }

    /// An empty cache that uses no optional instructions of the host. Results are the same, only slower.
    pub fn portable(config: Config) -> Self {
        Self { config, avx2: false, ops: Vec::new(), recent: empty_buckets(), all: HashMap::new() }
    }

    /// The addresses of the packets that have been reached, in no order.
    pub fn addresses(&self) -> impl ExactSizeIterator<Item = u32> {
        self.all.keys().copied()
    }

    /// Forgets every packet. Call it when code is unmapped or changed.
    pub fn clear(&mut self) {
        self.ops.clear();
        self.all.clear();
        self.recent = empty_buckets();
    }

    /// The packet at `pc`, unless [`Self::fill`] is needed first.
    #[inline(always)]
    pub(crate) fn get(&self, pc: u32) -> Option<&Packet> {
        Some(&self.recent[bucket(pc)]).filter(|packet| packet.pc == pc)
    }

    /// Makes [`Self::get`] find the packet at `pc`, which is translated if it is new. `all` keeps every translated packet,
    /// and `recent` is the direct-mapped table in front of it, in which `get` looks.
    #[cold]
    #[inline(never)]
    pub(crate) fn fill<B: Bus>(&mut self, bus: &mut B, pc: u32) -> Result<(), Fault<B::Error>> {
        let packet = match self.all.get(&pc) {
            Some(packet) => *packet,
            None => {
                let packet = self.translate(&fetch(bus, pc)?, pc).map_err(Fault::Code)?;
                self.all.insert(pc, packet);
                packet
            }
        };
        self.recent[bucket(pc)] = packet;
        Ok(())
    }

    /// Translates the packet at `pc`, and appends its micro-ops to `ops`. With no `words`, `pc` is the address of a function
    /// that the simulator implements itself (a host call).
    fn translate(&mut self, words: &[u32], pc: u32) -> Result<Packet, CodeError> {
        let (packet, ops) = if words.is_empty() {
            lower::host_call()
        } else {
            lower::packet(&decode::packet(words, pc)?, self.config, self.avx2)?
        };
        let first = self.ops.len() as u32;
        self.ops.extend_from_slice(&ops);
        Ok(Packet { pc, first, op_count: ops.len() as u8, bytes: 4 * words.len() as u8, ..packet })
    }
}

/// Reads the words of the packet at `pc`. There are none if `pc` is a function that the simulator implements itself.
fn fetch<B: Bus>(bus: &mut B, pc: u32) -> Result<Vec<u32>, Fault<B::Error>> {
    if !pc.is_multiple_of(4) {
        return Err(Fault::Code(CodeError::MisalignedPc));
    }
    let mut words = Vec::new();
    while words.len() < decode::MOST_WORDS && !words.last().copied().is_some_and(decode::ends_packet) {
        match bus.fetch(pc.wrapping_add(4 * words.len() as u32)).map_err(Fault::Bus)? {
            Fetch::Word(word) => words.push(word),
            Fetch::HostCall => break,
        }
    }
    Ok(words)
}

#[inline(always)]
fn bucket(pc: u32) -> usize {
    (pc / 4) as usize % BUCKETS
}

/// Each bucket holds an address that belongs to another, so nothing matches.
fn empty_buckets() -> Box<[Packet; BUCKETS]> {
    let buckets: Box<[Packet]> =
        (0..BUCKETS as u32).map(|bucket| Packet { pc: !(4 * bucket), ..Packet::default() }).collect();
    buckets.try_into().expect("there are BUCKETS of them")
}
