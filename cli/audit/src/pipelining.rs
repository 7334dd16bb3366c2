//! Finds a fault of LLVM 22's software pipeliner.
//!
//! In a loop that loads through a pointer and stores with a post-increment of it, the pipeliner moves the load ahead of the
//! store, and adds the step to its offset. With three stages, the second part of the prologue gets both the stepped pointer and
//! two steps of offset. One element is then skipped, and the next is read twice.

use super::Function;

/// How many packets may lie between the store and the load, and between the load and the loop's set-up.
const REACH: usize = 8;

/// What stands between the register and the number in an address: `r4++#1` steps the register, and `r4+#1` does not.
const POST_INCREMENT: &str = "++#";
const OFFSET: &str = "+#";

/// Reads the register and the number of a memory operand that has this operator.
fn operand<'a>(text: &'a str, operator: &str) -> Option<(&'a str, i64)> {
    let (_, rest) = text.split_once("mem")?;
    let (_, rest) = rest.split_once('(')?;
    let (address, _) = rest.split_once(')')?;
    let (register, number) = address.split_once(operator)?;
    Some((register, number.parse().ok()?))
}

/// The register and the offset, if an instruction loads from an offset.
fn offset_load(text: &str) -> Option<(&str, i64)> {
    let (_, read) = text.split_once('=')?;
    operand(read, OFFSET)
}

/// The instructions of the packets from `index - before` up to, but without, `index + after`.
fn around(function: &Function, index: usize, before: usize, after: usize) -> impl Iterator<Item = &String> {
    let packets = function.packets.iter().take(index + after).skip(index.saturating_sub(before));
    packets.flat_map(|packet| &packet.instructions)
}

/// If the last write of `register` before packet `index` is a store's post-increment, as in `memw(r4++#4)=r0`, gives the step
/// as it is written, which counts vectors for `vmem` and bytes otherwise. It gives `None` if an assignment wrote it last, or
/// nothing has within `REACH` packets and since the end of a loop. A load's post-increment and a write of a pair go unnoticed.
fn last_step(function: &Function, index: usize, register: &str) -> Option<i64> {
    let earlier = function.packets[index.saturating_sub(REACH)..index].iter().rev();
    let since_last_loop = earlier.take_while(|packet| packet.ends_loop == [false; 2]);
    for text in since_last_loop.flat_map(|packet| &packet.instructions) {
        let Some((written, _)) = text.split_once('=') else { continue };
        if let Some((stepped, step)) = operand(written, POST_INCREMENT)
            && stepped == register
        {
            return Some(step);
        }
        // The destination may come after a condition, and before the sign of `+=` or `-=`.
        let destination = written.trim_end_matches(['+', '-']).rsplit(' ').next();
        if destination == Some(register) {
            return None;
        }
    }
    None
}

/// Whether `text`, an instruction of packet `index`, has the marks of a fault of LLVM's software pipeliner, by which a loop's
/// prologue skips an element. It loads at an offset of twice what a store has just added to the pointer, it is the only load
/// at an offset from that pointer nearby, and a hardware loop is set up close to it.
fn skips_an_element(function: &Function, index: usize, text: &str) -> bool {
    let Some((register, offset)) = offset_load(text) else { return false };
    if last_step(function, index, register).is_none_or(|step| offset != 2 * step) {
        return false;
    }
    // An unrolled loop has loads at many offsets.
    let nearby_loads = around(function, index, REACH / 2, REACH / 2).filter_map(|text| offset_load(text));
    let is_alone = nearby_loads.filter(|&(other, _)| other == register).count() == 1;
    let is_in_prologue = around(function, index, REACH / 2, REACH).any(|text| text.starts_with("loop0("));
    is_alone && is_in_prologue
}

/// Lists the loads that LLVM's software pipeliner seems to have given a wrong offset, so that a loop skips an element. Each
/// comes with the index of its packet.
pub fn skipping_loads(function: &Function) -> Vec<(usize, &str)> {
    let mut found = Vec::new();
    for (index, packet) in function.packets.iter().enumerate() {
        for text in &packet.instructions {
            if skips_an_element(function, index, text) {
                found.push((index, text.as_str()));
            }
        }
    }
    found
}
