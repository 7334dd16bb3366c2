//! Where the tables depart from LLVM's. Everything else in them follows from its files.

use super::tablegen::Instruction;

/// Optional units that the simulator lacks: the audio extension, and HVX's Z buffer.
const ABSENT_UNITS: [&str; 2] = ["UseAudio", "UseZReg"];

/// Supervisor and guest registers, which user code cannot reach and the decoder has no names for.
const PRIVILEGED_OPERANDS: [&str; 5] = ["SysRegs", "SysRegs64", "GuestRegs", "GuestRegs64", "sgp10Const"];

/// The `.tmp` copies. LLVM gives them the type of a multiply, but an itinerary that takes no unit. No device has shown
/// which is right, so they get the stricter: a multiplier.
const TAKE_A_MULTIPLIER: [&str; 2] = ["V6_vassign_tmp", "V6_vcombine_tmp"];

/// Whether one of LLVM's instructions is kept out of the simulator's tables of encodings, so that its decoder does not know
/// it.
pub fn is_left_out(instruction: &Instruction) -> bool {
    let needs_absent_unit = instruction.requires.iter().any(|unit| ABSENT_UNITS.contains(unit));
    let is_privileged = instruction.operands.iter().any(|operand| PRIVILEGED_OPERANDS.contains(&operand.kind));
    // Old encodings of instructions that have another, which is what assemblers emit.
    let is_deprecated = instruction.syntax.ends_with(":deprecated");
    // An extender is a word with the upper bits of the next instruction's constant. The decoder folds it into that instruction
    // before it looks in the tables.
    let is_extender = instruction.kind == "TypeEXTENDER";
    needs_absent_unit || is_privileged || is_deprecated || is_extender
}

/// The class that it has in place of its itinerary's.
pub fn class(instruction: &Instruction) -> Option<&'static str> {
    TAKE_A_MULTIPLIER.contains(&instruction.name).then_some("mpy")
}
