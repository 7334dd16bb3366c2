//! One hardware thread's state.

use crate::op::{MicroOp, reg, vreg};
use crate::{Hazard, Issue, VectorBytes};
use bytemuck::{Pod, Zeroable};
use hvx_qfloat::{HIDDEN_RESET, Hidden};

/// What a thread has done since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    /// All packets, those of wait loops included.
    pub packets: u64,
    /// Packets spent going round wait loops (see [`Issue::spinning`]).
    pub wait_packets: u64,
    /// Packets with an HVX instruction.
    pub hvx_packets: u64,
    /// Integer multiply-adds by HVX: 128 for a `vrmpy`.
    pub hvx_macs: u64,
    /// Cycles spent in `run`, stalls included.
    pub cycles: u64,
    /// Cycles lost to HVX interlocks.
    pub interlock_cycles: u64,
    /// Cycles that the bus charged with [`Issue::stall`].
    pub bus_cycles: u64,
}

/// A vector register's data.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct Vector(pub VectorBytes);

/// Where a vector register's value came from: [`PLAIN`], [`LIVE`], or else the address of the packet that moved a
/// qfloat result without its hidden bits. The numbers are ordered so that the maximum of two is the worse.
pub(crate) type Origin = u32;
/// No qfloat result: the hidden bits read as reset.
pub(crate) const PLAIN: Origin = 0;
/// An extended qfloat result, with its hidden bits.
pub(crate) const LIVE: Origin = 1;

/// A qfloat that was stored.
#[derive(Clone, Copy, Default)]
struct Spill {
    address: u32,
    origin: Origin,
    /// Tells whether the memory still holds that value, whoever else may have written there.
    fingerprint: u64,
}

/// Spills are remembered by address modulo this many vectors.
const SPILLS: usize = 1024;
/// The longest trip, in packets, that counts as a wait loop.
const LONGEST_WAIT_LOOP: u64 = 64;

/// A fingerprint has r0 to r31 and the loop registers, then the four predicates, and then the PC.
const FIRST_PREDICATE_KEY: usize = reg::LC1 as usize + 1;
const PC_KEY: usize = FIRST_PREDICATE_KEY + 4;

/// An unrelated odd multiplier for each register in a fingerprint.
const KEYS: [u64; PC_KEY + 1] = {
    let mut keys = [0x9E37_79B9_7F4A_7C15_u64; PC_KEY + 1];
    let mut n = 1;
    while n < keys.len() {
        keys[n] = keys[n - 1].rotate_left(29).wrapping_mul(keys[0]) | 1;
        n += 1;
    }
    keys
};

/// One hardware thread's registers, clock and counters.
#[derive(Clone)]
pub struct Thread {
    /// The vector file, indexed as in [`vreg`].
    pub(crate) v: [Vector; vreg::COUNT],
    /// Meaningful only where the origin is [`LIVE`].
    pub(crate) hidden: [Hidden; vreg::COUNT],
    pub(crate) origin: [Origin; vreg::COUNT],
    /// The scalar file, indexed as in [`reg`].
    pub(crate) r: [u32; reg::COUNT],
    pub(crate) at: Issue,
    /// The target of the branch that this packet takes.
    pub(crate) branch: Option<u32>,
    /// The vector registers that the previous packet wrote.
    pub(crate) last_writes: u32,
    /// Found by a micro-op that has no bus to tell.
    pub(crate) hazard: Option<Hazard>,
    pub(crate) counters: Counters,
    /// Whether any packet did work since the last wait instruction.
    pub(crate) worked: bool,
    /// The address and packet number of the last two wait instructions, the latest first.
    waits: [Option<(u32, u64)>; 2],
    /// Empty until the first spill.
    spills: Vec<Spill>,
}

impl Default for Thread {
    fn default() -> Self {
        Self::new()
    }
}

impl Thread {
    /// A thread whose registers and clock are all zero, and whose vectors hold no qfloat.
    pub fn new() -> Self {
        Self {
            v: Zeroable::zeroed(),
            hidden: [HIDDEN_RESET; vreg::COUNT],
            origin: [PLAIN; vreg::COUNT],
            r: [0; reg::COUNT],
            at: Issue::default(),
            branch: None,
            last_writes: 0,
            hazard: None,
            counters: Counters::default(),
            worked: false,
            waits: [None; 2],
            spills: Vec::new(),
        }
    }

    /// General register `n`. Panics unless `n` is below 32.
    pub fn reg(&self, n: usize) -> u32 {
        self.r[..32][n]
    }

    /// Sets general register `n`. Panics unless `n` is below 32.
    pub fn set_reg(&mut self, n: usize, value: u32) {
        self.r[..32][n] = value;
    }

    /// Vector register `n`. Panics unless `n` is below 32.
    pub fn vector(&self, n: usize) -> &VectorBytes {
        &self.v[..32][n].0
    }

    /// Sets vector register `n`, as a load would. Panics unless `n` is below 32.
    pub fn set_vector(&mut self, n: usize, value: &VectorBytes) {
        self.v[..32][n].0 = *value;
        self.origin[n] = PLAIN;
    }

    /// The address of the next packet, or of the one that faulted.
    pub fn pc(&self) -> u32 {
        self.at.pc
    }

    /// Sets the address of the next packet.
    pub fn set_pc(&mut self, pc: u32) {
        self.at.pc = pc;
    }

    /// Sets the PC from r31.
    pub fn return_from_call(&mut self) {
        self.at.pc = self.r[usize::from(reg::LR)];
    }

    /// Sets `FRAMELIMIT`, the lowest address that a new frame may take SP to.
    pub fn set_stack_limit(&mut self, limit: u32) {
        self.r[usize::from(reg::FRAMELIMIT)] = limit;
    }

    /// Sets `UGP`, the thread pointer.
    pub fn set_thread_pointer(&mut self, pointer: u32) {
        self.r[usize::from(reg::UGP)] = pointer;
    }

    /// The thread's clock, in core cycles.
    pub fn now(&self) -> u64 {
        self.at.now
    }

    /// Sets the clock, as after a sleep.
    pub fn set_now(&mut self, now: u64) {
        self.at.now = now;
    }

    /// What the thread has done so far.
    pub fn counters(&self) -> Counters {
        Counters { bus_cycles: self.at.stalled, ..self.counters }
    }

    /// A hash of the PC and the general, predicate and loop registers. A loop that keeps it is making no progress. Each
    /// register is multiplied by its own odd key.
    pub fn fingerprint(&self) -> u64 {
        let hash = |words: &[u32], keys: &[u64]| {
            words.iter().zip(keys).fold(0u64, |sum, (&word, key)| sum.wrapping_add(key.wrapping_mul(word.into())))
        };
        hash(&self.r[..=usize::from(reg::LC1)], &KEYS)
            .wrapping_add(hash(&self.r[usize::from(reg::P0)..][..4], &KEYS[FIRST_PREDICATE_KEY..]))
            .wrapping_add(hash(&[self.at.pc], &KEYS[PC_KEY..]))
    }

    /// Source `n` of `op`, as 32 bits.
    #[inline(always)]
    pub(crate) fn word(&self, op: &MicroOp, n: usize) -> u32 {
        self.r[usize::from(op.src[n][0])].wrapping_add_signed(op.imm[n])
    }

    /// Source `n` of `op`, as 64 bits.
    #[inline(always)]
    pub(crate) fn double(&self, op: &MicroOp, n: usize) -> u64 {
        let [low, high] = op.src[n].map(|index| u64::from(self.r[usize::from(index)]));
        (high << 32 | low).wrapping_add_signed(op.imm[n].into())
    }

    #[inline(always)]
    pub(crate) fn put_word(&mut self, op: &MicroOp, value: u32) {
        self.r[usize::from(op.dst[0])] = value;
    }

    #[inline(always)]
    pub(crate) fn put_double(&mut self, op: &MicroOp, value: u64) {
        self.r[usize::from(op.dst[0])] = value as u32;
        self.r[usize::from(op.dst[1])] = (value >> 32) as u32;
    }

    /// The origin of a value that this packet moves without its hidden bits.
    #[inline(always)]
    pub(crate) fn moved(&self, origin: Origin) -> Origin {
        if origin == LIVE { self.at.pc } else { origin }
    }

    /// Notes that vector register `index` was stored at `address`.
    #[inline(always)]
    pub(crate) fn note_store(&mut self, address: u32, index: usize) {
        if self.origin[index] != PLAIN || !self.spills.is_empty() {
            self.note_spill(address, index);
        }
    }

    /// Notes that vector register `index` was stored at `address`. A qfloat loses its hidden bits in memory, so the store
    /// is remembered, with a hash of the data, for a later load to recognise. Plain data replaces what was remembered
    /// there.
    fn note_spill(&mut self, address: u32, index: usize) {
        self.spills.resize(SPILLS, Spill::default());
        let origin = self.moved(self.origin[index]);
        let spill = &mut self.spills[spill_index(address)];
        if origin != PLAIN {
            *spill = Spill { address, origin, fingerprint: fingerprint(&self.v[index]) };
        } else if spill.address == address {
            spill.origin = PLAIN;
        }
    }

    /// Notes that vector register `index` was loaded from `address`.
    #[inline(always)]
    pub(crate) fn note_load(&mut self, address: u32, index: usize) {
        self.origin[index] = match self.spills.get(spill_index(address)) {
            Some(spill) if spill.address == address && spill.fingerprint == fingerprint(&self.v[index]) => spill.origin,
            _ => PLAIN,
        };
    }

    /// Notes a `pause`, `dmpoll` or `dmwait`, and decides whether the thread is spinning: back at the same one within a few
    /// packets, with no work in between. A loop may hold two of them, so `waits` has the address and packet count of the
    /// last two.
    pub(crate) fn note_wait(&mut self) {
        let pc = self.at.pc;
        let packet = self.counters.packets;
        if std::mem::take(&mut self.worked) {
            self.waits = [None; 2];
        }
        self.at.spinning =
            self.waits.iter().flatten().any(|&(at, then)| at == pc && packet - then <= LONGEST_WAIT_LOOP);
        // In a wait loop, all the packets since the last such instruction were spent waiting.
        if let (true, Some((_, then))) = (self.at.spinning, self.waits[0]) {
            self.counters.wait_packets += packet - then;
        }
        self.waits = [Some((pc, packet)), self.waits[0]];
    }
}

#[inline(always)]
fn spill_index(address: u32) -> usize {
    address as usize / size_of::<Vector>() % SPILLS
}

fn fingerprint(vector: &Vector) -> u64 {
    bytemuck::cast_ref::<_, [u64; 16]>(vector).iter().fold(0, |sum, part| sum.rotate_left(5).wrapping_add(*part))
}

/// Turns a vector register number into an index that needs no bounds check.
#[inline(always)]
pub(crate) fn vector_index(index: u8) -> usize {
    usize::from(index) % vreg::COUNT
}
