//! Finds a fault of LLVM 22's software pipeliner.
//!
//! In a loop that loads through a pointer and stores with a post-increment of it, the pipeliner moves the load ahead of the
//! store, and adds the step to its offset. With three stages, the second part of the prologue gets both the stepped pointer and
//! two steps of offset. One element is then skipped, and the next is read twice.

use super::Function;

/// How many packets may lie between the store and the load, and between the load and the loop's set-up.
const REACH: usize = 8;

/// The register and the number in an operand such as `vmem(r4++#1)`, where `operator` is `++#`.
fn operand<'a>(text: &'a str, operator: &str) -> Option<(&'a str, i64)> {
    let inside = text.split_once("mem")?.1.split_once('(')?.1.split_once(')')?.0;
    let (register, number) = inside.split_once(operator)?;
    Some((register, number.parse().ok()?))
}

/// The step of the store that last wrote `register` before a packet, if it was such a store that did.
fn last_step(function: &Function, index: usize, register: &str) -> Option<i64> {
    let earlier = function.packets[index.saturating_sub(REACH)..index].iter().rev();
    for text in earlier.take_while(|packet| packet.ends_loop == [false; 2]).flat_map(|packet| &packet.instructions) {
        let Some((written, _)) = text.split_once('=') else { continue };
        match operand(written, "++#") {
            Some((stepped, step)) if stepped == register => return Some(step),
            _ if written.trim_end_matches(['+', '-']).rsplit(' ').next() == Some(register) => return None,
            _ => {}
        }
    }
    None
}

/// Each suspect load, with the index of its packet.
pub fn skipping_loads(function: &Function) -> Vec<(usize, &str)> {
    let is_in_prologue = |index: usize| {
        let around = function.packets.iter().take(index + REACH).skip(index.saturating_sub(REACH / 2));
        around.flat_map(|packet| &packet.instructions).any(|text| text.starts_with("loop0("))
    };
    let skips = |&(index, text): &(usize, &str)| {
        let Some((register, offset)) = text.split_once('=').and_then(|(_, read)| operand(read, "+#")) else {
            return false;
        };
        // An unrolled loop has loads at many offsets.
        let around = function.packets.iter().take(index + REACH / 2).skip(index.saturating_sub(REACH / 2));
        let reads =
            around.flat_map(|packet| &packet.instructions).filter_map(|text| operand(text.split_once('=')?.1, "+#"));
        let is_lone = || reads.filter(|&(other, _)| other == register).count() == 1;
        last_step(function, index, register).is_some_and(|step| offset == 2 * step)
            && is_lone()
            && is_in_prologue(index)
    };
    let packets = function.packets.iter().enumerate();
    packets
        .flat_map(|(index, packet)| packet.instructions.iter().map(move |text| (index, text.as_str())))
        .filter(skips)
        .collect()
}
