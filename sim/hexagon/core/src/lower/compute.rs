//! Lowers the instructions that only compute, by finding their pattern in the tables of `isa`.
//!
//! Where the tables lack a pattern, it is built from simpler ones: `x += f(..)` from `f` and an addition, and an
//! operation on vector pairs from the same on each half.

use super::operand::{Operand, Register};
use super::{Lowered, Lowering, Unsupported};
use crate::isa::{self, hvx_histogram, modifier};
use crate::op::{Device, Kind, reg, vreg};

/// How each compound assignment combines scalars, scalar pairs and vectors. A sum of vectors depends on their lanes.
const COMBINERS: [(&str, [&str; 3]); 5] = [
    ("+=", ["R=add(R,R)", "RR=add(RR,RR)", ""]),
    ("-=", ["R=sub(R,R)", "RR=sub(RR,RR)", ""]),
    ("&=", ["R=and(R,R)", "RR=and(RR,RR)", "V=vand(V,V)"]),
    ("|=", ["R=or(R,R)", "RR=or(RR,RR)", "V=vor(V,V)"]),
    ("^=", ["R=xor(R,R)", "RR=xor(RR,RR)", "V=vxor(V,V)"]),
];

impl Lowering {
    /// Lowers a statement that only computes, which is any that is no branch, control instruction, load or store.
    pub(super) fn compute(&mut self, pattern: &str, operands: &[Operand]) -> Lowered {
        match (pattern, operands) {
            ("nop", _) => return Ok(()),
            // A frame too large for `allocframe` is made like this, unseen by the hardware's check.
            ("R=add(R,R)", &[d, s, size]) if d == Operand::scalar(reg::SP) && s == d && size.constant < 0 => {
                self.push(Kind::Device(Device::CheckStack), 0, &[], &[s.plus(size.constant)]);
            }
            // This is zero whatever the register held, so it must not pass for a copy of a qfloat.
            ("V=vxor(V,V)", &[d, u, v]) if u == v => return self.emit("V=vsplat(R)", &[d], &[Operand::constant(0)]),
            ("vshuff(V,V,R)" | "vdeal(V,V,R)", &[high, low, _]) => {
                return self.emit(&format!("VV={pattern}"), &[Operand::join(low, high)], operands);
            }
            _ if pattern.contains("hist") => return self.histogram(pattern, operands),
            _ => {}
        }
        if let Some(masked) = pattern.strip_prefix("if (") {
            // `if (Q) V.w+=V.w` is a sum of all lanes, and then a choice between that and the old value.
            let (&[q, x, u], Some((test, sum))) = (operands, masked.split_once(") ")) else { return Err(Unsupported) };
            let lane = &sum[.."V.w".len()];
            let result = self.temporary_like(x);
            let name = if sum.contains('+') { "vadd" } else { "vsub" };
            self.emit(&format!("{lane}={name}({lane},{lane})"), &[result], &[x, u])?;
            return self.emit("V=vmux(Q,V,V)", &[x], &if test == "Q" { [q, result, x] } else { [q, x, result] });
        }

        // Any other is an assignment, whose results are the operands on its left. A carry is both read and written.
        let (left, right) = pattern.split_once('=').ok_or(Unsupported)?;
        let (results, sources) = operands.split_at_checked(1 + left.matches(',').count()).ok_or(Unsupported)?;
        let mut results = results.to_vec();
        let mut sources = sources.to_vec();
        if right.ends_with(":carry") && sources.len() == 3 {
            results.push(sources[2]);
        }
        let right = if pattern.contains('V') { right.to_owned() } else { self.select_halves(right, &mut sources)? };
        let target = left.trim_end_matches(['+', '-', '&', '|', '^']);
        let assignment = &pattern[target.len()..=left.len()];
        self.assign(target, assignment, &right, &results, &sources)
    }

    /// Lowers `vhist`, `vwhist256` and `vwhist128`. Their input is the result of the packet's `.tmp` load, which they do
    /// not name, so `IMPLIED` stands for it until the packet is scheduled. They may have a mask, and the parity of the
    /// values to count, for which −1 means both.
    fn histogram(&mut self, pattern: &str, operands: &[Operand]) -> Lowered {
        let input = Operand { is_new: [true, false], ..Operand::single(Register::Vector(vreg::IMPLIED)) };
        let mask = self.mask_or_all(operands.first().copied().filter(|_| pattern.contains('Q')))?;
        let parity = operands.last().copied().filter(|_| pattern.contains('R')).unwrap_or(Operand::constant(-1));
        let handler = match pattern.split(['(', ':']).next() {
            Some("vhist") => hvx_histogram::count,
            Some("vwhist256") => hvx_histogram::weigh_in_halfwords,
            _ => hvx_histogram::weigh_in_words,
        };
        self.push_handler(handler, modifier::split(pattern).1, &[], &[input, mask, parity]);
        Ok(())
    }

    /// Makes each source that `right`, the right side of a pattern, takes as `R.h` or `R.l` a temporary with that half,
    /// sign-extended. Gives `right` with the letter H for such operands, as the tables of instructions have them.
    fn select_halves(&mut self, right: &str, sources: &mut [Operand]) -> Result<String, Unsupported> {
        for (argument, source) in right.split(',').zip(sources) {
            for (half, key) in [("R.h", "R=asrh(R)"), ("R.l", "R=sxth(R)")] {
                if argument.contains(half) {
                    *source = self.evaluate(key, &[*source])?;
                }
            }
        }
        Ok(right.replace("R.h", "H").replace("R.l", "H"))
    }

    /// Lowers a statement whose pattern is `target`, `assignment` and `right` in a row, such as `R`, `+=` and `mpyi(R,R)`.
    ///
    /// In the keys of the tables, `#` is an immediate, `:*` stands for any modifiers, and `*=` for any of `=`, `+=` and
    /// `-=`. An entry that takes one more source than the statement has gets the accumulator first: the result's old value,
    /// or 0.
    fn assign(
        &mut self,
        target: &str,
        assignment: &str,
        right: &str,
        results: &[Operand],
        sources: &[Operand],
    ) -> Lowered {
        let (call, modifiers) = modifier::split(right);
        let subtracts = if assignment == "-=" { modifier::SUBTRACT } else { 0 };
        let immediate = sources.last().is_some_and(|last| last.is_constant());

        // Look for a line of the tables, from the most specific key to the least. Only the last takes any assignment.
        let keys = [
            (if immediate { format!("{target}{assignment}{right}").replace("R)", "#)") } else { String::new() }, false),
            (format!("{target}{assignment}{right}"), false),
            (format!("{target}{assignment}{call}:*"), false),
            (format!("{target}*={call}"), true),
        ];
        if let Some((entry, any_assignment)) = keys.iter().find_map(|(key, any)| Some((isa::find(key)?, *any))) {
            let mut sources = sources.to_vec();
            if entry.arity > sources.len() {
                sources.insert(0, if any_assignment && assignment == "=" { Operand::constant(0) } else { results[0] });
            }
            self.push_entry(entry, modifiers | subtracts, results, &sources);
            return Ok(());
        }

        // With no such line, a compound assignment is a plain one into a temporary, and then its operator.
        let result = results[0];
        if let Some((_, combiners)) = COMBINERS.iter().find(|(operator, _)| *operator == assignment) {
            let term = self.temporary_like(result);
            self.assign(target, "=", right, &[term], sources)?;
            if target.starts_with('R') {
                return self.emit(combiners[usize::from(result.is_pair())], results, &[result, term]);
            }
            let lane = target.replace("VV", "V").replace(".u", ".");
            let key = if assignment == "+=" { format!("{lane}=vadd({lane},{lane})") } else { combiners[2].into() };
            return (0..result.count())
                .try_for_each(|n| self.emit(&key, &[result.half(n)], &[result.half(n), term.half(n)]));
        }

        // A sum or difference of pairs is one for each half.
        match sources {
            [u, v] if right.starts_with("vadd(VV") || right.starts_with("vsub(VV") => {
                let key = format!("{target}={right}").replace("VV", "V");
                (0..2).try_for_each(|n| self.emit(&key, &[result.half(n)], &[u.half(n), v.half(n)]))
            }
            _ => Err(Unsupported),
        }
    }
}
