//! Operands, and the splitting of assembly text into operands and a *pattern*.
//!
//! A pattern is the text with each operand replaced by its kind: `r1=add(r2,#3)` has the pattern `R=add(R,R)`. The kinds
//! are R (a register or an immediate), RR, P, M, C, CC, V, VV and Q.

use crate::op::{reg, vreg};

/// A register of either file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Register {
    Scalar(u8),
    Vector(u8),
}

const ZERO: Register = Register::Scalar(reg::ZERO);

impl Register {
    pub fn index(self) -> u8 {
        let (Self::Scalar(index) | Self::Vector(index)) = self;
        index
    }

    /// Whether programs can see it.
    pub fn is_architectural(self) -> bool {
        match self {
            Self::Scalar(index) => index < reg::ZERO,
            Self::Vector(index) => index < vreg::TEMPORARY,
        }
    }

    pub fn is_predicate(self) -> bool {
        matches!(self, Self::Scalar(index) if (reg::P0..reg::P0 + 4).contains(&index))
    }

    /// Its bit in a mask of v0 to v31.
    pub fn vector_bit(self) -> u32 {
        if let Self::Vector(index @ 0..32) = self { 1 << index } else { 0 }
    }
}

impl std::fmt::Display for Register {
    /// Writes its name in assembly. The scalar file holds the general registers, then the control registers, and then the
    /// predicates. The vector file holds the vectors, then their predicates, and then a gather's result.
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match *self {
            Self::Scalar(n @ ..reg::CONTROL) => write!(f, "r{n}"),
            Self::Scalar(n @ ..reg::P0) => write!(f, "c{}", n - reg::CONTROL),
            Self::Scalar(n) => write!(f, "p{}", n - reg::P0),
            Self::Vector(n @ ..vreg::Q0) => write!(f, "v{n}"),
            Self::Vector(n @ ..vreg::GATHERED) => write!(f, "q{}", n - vreg::Q0),
            Self::Vector(_) => write!(f, "vtmp"),
        }
    }
}

/// One or two registers, plus a constant.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Operand {
    /// Low, then high.
    pub registers: [Register; 2],
    pub constant: i32,
    /// For each register: whether it is read after this packet's write to it.
    pub is_new: [bool; 2],
}

impl Operand {
    pub const fn constant(constant: i32) -> Self {
        Self { registers: [ZERO; 2], constant, is_new: [false; 2] }
    }

    pub const fn single(register: Register) -> Self {
        Self::pair(register, ZERO)
    }

    pub const fn scalar(index: u8) -> Self {
        Self::single(Register::Scalar(index))
    }

    pub const fn pair(low: Register, high: Register) -> Self {
        Self { registers: [low, high], constant: 0, is_new: [false; 2] }
    }

    /// Two single operands as a pair.
    pub fn join(low: Self, high: Self) -> Self {
        Self { is_new: [low.is_new[0], high.is_new[0]], ..Self::pair(low.registers[0], high.registers[0]) }
    }

    /// The low (0) or high (1) register of a pair.
    pub fn half(self, n: usize) -> Self {
        Self { is_new: [self.is_new[n], false], ..Self::single(self.registers[n]) }
    }

    pub fn plus(self, constant: i32) -> Self {
        Self { constant: self.constant.wrapping_add(constant), ..self }
    }

    /// The low register's index in its file.
    pub fn index(self) -> u8 {
        self.registers[0].index()
    }

    pub fn is_pair(self) -> bool {
        self.registers[1] != ZERO
    }

    /// How many registers it has, or 1 for a constant.
    pub fn count(self) -> usize {
        1 + usize::from(self.is_pair())
    }

    pub fn is_constant(self) -> bool {
        self.registers[0] == ZERO
    }
}

/// Splits a statement of the packet at `pc` into its pattern and operands: `r1=add(r2,#3)` gives `R=add(R,R)`, and r1, r2
/// and 3.
pub fn split(text: &str, pc: u32) -> (String, Vec<Operand>) {
    let mut pattern = String::new();
    let mut operands = Vec::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let word = span(rest, |c| c.is_ascii_alphanumeric() || c == '_');
        if let Some((kind, mut operand, length)) = operand(rest, word, pc) {
            rest = &rest[length..];
            if let Some(tail) = rest.strip_prefix(".new") {
                rest = tail;
                operand.is_new = [true; 2];
            }
            pattern.push_str(kind);
            operands.push(operand);
        } else {
            let (copied, tail) = rest.split_at(word.len().max(first.len_utf8()));
            pattern.push_str(copied);
            rest = tail;
        }
    }
    (pattern, operands)
}

/// The longest prefix of `text` whose characters are all `wanted`.
fn span(text: &str, wanted: impl Fn(char) -> bool) -> &str {
    &text[..text.find(|c| !wanted(c)).unwrap_or(text.len())]
}

/// Reads the operand at the start of `text`, whose first word is `word`, if there is one. Gives the letters that stand for
/// it in a pattern (an immediate is an R too), its value, and the length of its text.
fn operand(text: &str, word: &str, pc: u32) -> Option<(&'static str, Operand, usize)> {
    if let Some(number) = text.strip_prefix('#') {
        let digits = span(number, |c| c.is_ascii_digit() || c == '-');
        return Some(("R", Operand::constant(digits.parse::<i64>().ok()? as i32), 1 + digits.len()));
    }
    match word {
        "pc" => return Some(("R", Operand::constant(pc as i32), 2)),
        "gp" => return Some(("R", Operand::scalar(reg::GP), 2)),
        "vtmp" => return Some(("V", Operand::single(Register::Vector(vreg::GATHERED)), 4)),
        _ => {}
    }

    // A register such as `r3`, or a pair such as `r3:2`, whose high register comes first.
    let (kinds, file, base): (_, fn(u8) -> Register, _) = match word.get(..1)? {
        "r" => (["R", "RR"], Register::Scalar, 0),
        "p" => (["P", "P"], Register::Scalar, reg::P0),
        "m" => (["M", "M"], Register::Scalar, reg::M0),
        "c" => (["C", "CC"], Register::Scalar, reg::CONTROL),
        "v" => (["V", "VV"], Register::Vector, 0),
        "q" => (["Q", "Q"], Register::Vector, vreg::Q0),
        _ => return None,
    };
    let first = file(base + word[1..].parse::<u8>().ok()?);
    let second = span(text[word.len()..].strip_prefix(':').unwrap_or(""), |c| c.is_ascii_digit());
    Some(match second.parse::<u8>() {
        Ok(low) => (kinds[1], Operand::pair(file(base + low), first), word.len() + 1 + second.len()),
        Err(_) => (kinds[0], Operand::single(first), word.len()),
    })
}
