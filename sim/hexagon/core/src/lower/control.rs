//! Lowers conditions, branches, loops, stack frames, control registers and device instructions.

use super::operand::{self, Operand, Register};
use super::{Lowered, Lowering, Unsupported};
use crate::op::usr::{self, LPCFG};
use crate::op::{Device, Kind, MicroOp, flow, reg};
use crate::{Arch, Thread};

const SP: Operand = Operand::scalar(reg::SP);
const FP: Operand = Operand::scalar(reg::FP);
const LR: Operand = Operand::scalar(reg::LR);
const FRAME: Operand = Operand::pair(Register::Scalar(reg::FP), Register::Scalar(reg::LR));
const FRAMEKEY: Operand = Operand::scalar(reg::FRAMEKEY);

/// A frame starts with the saved FP and LR.
const FRAME_RECORD_BYTES: i32 = 8;
/// `GP` keeps only multiples of this.
const GP_ALIGNMENT: i32 = 64;

/// Instructions that hand their operands to the bus, in order, each with the size of its access if it needs one.
const DEVICES: [(&str, Device, u32); 22] = [
    ("R=memw_locked(R)", Device::LoadLocked, 4),
    ("RR=memd_locked(R)", Device::LoadLocked, 8),
    ("dczeroa(R)", Device::ZeroLine, 0),
    ("dccleana(R)", Device::Clean, 0),
    ("dcinva(R)", Device::Invalidate, 0),
    ("dccleaninva(R)", Device::CleanInvalidate, 0),
    ("icinva(R)", Device::InvalidateCode, 0),
    ("dcfetch(R+R)", Device::Prefetch, 0),
    ("l2fetch(R,R)", Device::L2Fetch, 0),
    ("l2fetch(R,RR)", Device::L2FetchWide, 0),
    ("release(R):at", Device::Release, 0),
    ("release(R):st", Device::Release, 0),
    ("barrier", Device::Barrier, 0),
    ("syncht", Device::SyncThread, 0),
    ("isync", Device::SyncCode, 0),
    ("dmstart(R)", Device::DmaStart, 0),
    ("dmlink(R,R)", Device::DmaLink, 0),
    ("R=dmpoll", Device::DmaPoll, 0),
    ("R=dmwait", Device::DmaWait, 0),
    ("R=dmpause", Device::DmaPause, 0),
    ("dmresume(R)", Device::DmaResume, 0),
    ("pause(R)", Device::Pause, 0),
];

/// Of two branches in a packet, the first that is taken wins.
fn jump(thread: &mut Thread, op: &MicroOp) {
    let target = thread.word(op, 0);
    thread.branch.get_or_insert(target);
}

/// An extender can set the low bits of a relative target, but they are ignored.
fn word_aligned(target: Operand) -> Operand {
    Operand { constant: target.constant & !3, ..target }
}

/// Sets the number of trips, `aux`, after which a loop sets p3.
fn set_loop_prologue(thread: &mut Thread, op: &MicroOp) {
    let usr = &mut thread.r[usize::from(reg::USR)];
    *usr = *usr & !LPCFG | op.aux << LPCFG.trailing_zeros();
}

impl Lowering {
    /// An operand whose bit 0 is set when `text`, the inside of an `if (..)`, holds.
    pub(super) fn condition(&mut self, text: &str) -> Result<Operand, Unsupported> {
        let (pattern, operands) = operand::split(text.trim_start_matches('!'), self.pc);
        let (predicate, negated) = match pattern.as_str() {
            "P" => (operands[0], false),
            "R==R" | "R!=R" => (self.evaluate("P=cmp.eq(R,R)", &operands)?, pattern == "R!=R"),
            "R<=R" => (self.evaluate("P=cmp.gt(R,R)", &operands)?, true),
            "R>=R" => (self.evaluate("P=cmp.gt(R,R)", &[operands[1], operands[0]])?, true),
            _ => (self.evaluate(&format!("P={pattern}"), &operands)?, false),
        };
        // Adding 1 flips bit 0, so a negation needs no micro-op.
        Ok(predicate.plus(i32::from(negated != text.starts_with('!'))))
    }

    /// Lowers a branch, the start of a hardware loop, a stack frame, a move of a control register, or an instruction that
    /// just goes to the bus. It is `None` for any other statement. The last argument of `start_loop` is the count of trips
    /// after which a pipelined loop sets p3, which only loop 0 has.
    pub(super) fn control(&mut self, pattern: &str, operands: &[Operand]) -> Option<Lowered> {
        if let Some(&(_, device, size)) = DEVICES.iter().find(|(known, ..)| *known == pattern) {
            let (results, sources) = operands.split_at(usize::from(pattern.contains('=')));
            self.push(Kind::Device(device), size, results, sources);
            return Some(Ok(()));
        }
        Some(match (pattern, operands) {
            ("jump R" | "jumpr R" | "jumprh R", &[target]) => self.jump(target),
            ("call R" | "callr R" | "callrh R", &[target]) => {
                self.jump(target).and_then(|()| self.emit("R=R", &[LR], &[Operand::constant(self.next as i32)]))
            }
            ("hintjr(R)" | "trace(R)" | "unpause", _) => Ok(()),
            ("loop0(R,R)", _) => self.start_loop(reg::SA0, operands, Some(0)),
            ("loop1(R,R)", _) => self.start_loop(reg::SA1, operands, None),
            ("P=sp1loop0(R,R)" | "P=sp2loop0(R,R)" | "P=sp3loop0(R,R)", [p3, setup @ ..]) => {
                let trips = u32::from(pattern.as_bytes()["P=sp".len()] - b'0');
                // A move without a source writes 0, which clears p3.
                self.start_loop(reg::SA0, setup, Some(trips)).and_then(|()| self.emit("R=R", &[*p3], &[]))
            }
            ("allocframe(R)", &[size]) => self.allocate_frame(SP, size.constant),
            ("allocframe(R,R):raw", &[sp, size]) => self.allocate_frame(sp, size.constant),
            ("deallocframe" | "dealloc_return", []) => self.free_frame(FRAME, FP, pattern.contains("return")),
            ("RR=deallocframe(R):raw" | "RR=dealloc_return(R):raw", &[frame, fp]) => {
                self.free_frame(frame, fp, pattern.contains("return"))
            }
            ("memw_locked(R,P)=R" | "memd_locked(R,P)=RR", &[address, done, value]) => {
                let size = if value.is_pair() { 8 } else { 4 };
                self.push(Kind::Device(Device::StoreConditional), size, &[done], &[address, value]);
                Ok(())
            }
            ("R=C" | "RR=CC", &[to, from]) => self.read_control(to, from),
            ("C=R" | "CC=RR", &[to, from]) => {
                (0..to.count()).try_for_each(|n| self.write_control(to.half(n), from.half(n)))
            }
            _ => return None,
        })
    }

    fn jump(&mut self, target: Operand) -> Lowered {
        self.sequence.branches = true;
        self.packet.flow |= flow::BRANCH;
        self.push_handler(jump, 0, &[], &[word_aligned(target)]);
        Ok(())
    }

    /// `setup` is the start address and the count, for the register `start` and the one after it.
    fn start_loop(&mut self, start: u8, setup: &[Operand], prologue: Option<u32>) -> Lowered {
        if let Some(trips) = prologue {
            self.push_handler(set_loop_prologue, trips, &[], &[]);
        }
        let registers = Operand::pair(Register::Scalar(start), Register::Scalar(start + 1));
        self.emit("RR=combine(R,R)", &[registers], &[setup[1], word_aligned(setup[0])])
    }

    /// Lowers `allocframe`. It pushes FP and LR below `sp`, points FP at them, and takes `size` more bytes, which are
    /// checked against the stack's limit. LR is saved XORed with `FRAMEKEY`, as the hardware does.
    fn allocate_frame(&mut self, sp: Operand, size: i32) -> Lowered {
        let zero = Operand::constant(0);
        let new_fp = sp.plus(-FRAME_RECORD_BYTES);
        let new_sp = new_fp.plus(-size);
        self.push(Kind::Device(Device::CheckStack), 0, &[], &[new_sp]);
        let scrambled = self.evaluate("R=xor(R,R)", &[LR, FRAMEKEY])?;
        self.push(Kind::StoreDouble, 0, &[], &[new_fp, zero, Operand::join(FP, scrambled)]);
        self.emit("RR=combine(R,R)", &[Operand::join(sp, FP)], &[new_fp, new_sp])
    }

    /// Lowers `deallocframe`, or `dealloc_return` if it `returns`. It loads the FP and LR that are saved at `fp` into the
    /// pair `frame`, and puts SP just above them. LR was saved XORed with `FRAMEKEY`.
    fn free_frame(&mut self, frame: Operand, fp: Operand, returns: bool) -> Lowered {
        let saved = self.temporary_pair();
        self.push(Kind::LoadDouble, 0, &[saved], &[fp]);
        let link = self.evaluate("R=xor(R,R)", &[saved.half(1), FRAMEKEY])?;
        self.emit("R=R", &[SP], &[fp.plus(FRAME_RECORD_BYTES)])?;
        self.emit("RR=combine(R,R)", &[frame], &[link, saved.half(0)])?;
        if returns { self.jump(link) } else { Ok(()) }
    }

    /// Lowers a move from a control register, or a pair of them. The counters, the PC and the register that joins the four
    /// predicates have no storage, so their values are made here.
    fn read_control(&mut self, to: Operand, from: Operand) -> Lowered {
        // A counter is a pair of registers without storage. It is read whole, into a temporary.
        let counter = from.index() & !1;
        let from = if matches!(counter, reg::UPCYCLE | reg::PKTCOUNT | reg::UTIMER) {
            let count = self.temporary_pair();
            self.push(Kind::Device(Device::Counter), counter.into(), &[count], &[]);
            if from.is_pair() { count } else { count.half(usize::from(from.index() & 1)) }
        } else {
            from
        };
        (0..to.count()).try_for_each(|n| match from.half(n).index() {
            reg::PREDICATES => {
                self.emit("R=bytes(P,P,P,P)", &[to.half(n)], &[0, 1, 2, 3].map(|p| Operand::scalar(reg::P0 + p)))
            }
            reg::PC => self.emit("R=R", &[to.half(n)], &[Operand::constant(self.pc as i32)]),
            _ => self.emit("R=R", &[to.half(n)], &[from.half(n)]),
        })
    }

    /// Lowers a move to one control register. That of the predicates is split into its four bytes, and `USR` and `GP` keep
    /// only their writable bits. From v81, `USR` has a mode that is not simulated, so the new value is checked for it.
    fn write_control(&mut self, to: Operand, from: Operand) -> Lowered {
        match to.index() {
            reg::PREDICATES => (0..4).try_for_each(|p| {
                let field = [from, Operand::constant(8), Operand::constant(8 * i32::from(p))];
                self.emit("R=extractu(R,R,R)", &[Operand::scalar(reg::P0 + p)], &field)
            }),
            reg::USR => {
                if self.config.arch >= Arch::V81 {
                    self.push(Kind::Device(Device::CheckModes), 0, &[], &[from]);
                }
                self.emit("R=and(R,R)", &[to], &[from, Operand::constant(usr::WRITABLE as i32)])
            }
            reg::GP => self.emit("R=and(R,R)", &[to], &[from, Operand::constant(!(GP_ALIGNMENT - 1))]),
            // Read-only.
            index if index == reg::PC || matches!(index & !1, reg::UPCYCLE | reg::UTIMER) => Ok(()),
            _ => self.emit("R=R", &[to], &[from]),
        }
    }
}
