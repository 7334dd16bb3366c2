//! Rewrites the instructions that upstream LLVM cannot assemble: chiefly, HMX mnemonics become their words.
//!
//! This works on the inline assembly in LLVM's text form, where macros are expanded and registers not yet chosen.

use anyhow::{Context, Result};

/// Each form without its spaces and operands, and its word without registers or packet bits.
const FORMS: &[(&str, u32)] = &[
    ("activation.hf=mxmem(,)", 0x9200_00e4),
    ("activation.hf=mxmem(,):deep", 0x9200_00e2),
    ("activation.hf=mxmem(,):single", 0x9200_00f8),
    ("activation.ub=mxmem(,):deep", 0x9200_00e0),
    ("activation.ub=mxmem(,):deep:cm", 0x9200_00e1),
    ("weight.hf=mxmem(,)", 0x9200_20ef),
    ("weight.b=mxmem(,)", 0x9200_20e0),
    ("weight.b=mxmem(,):deep", 0x9200_20e8),
    ("bias=mxmem2()", 0x9200_03fe),
    ("mxclracc", 0xa6e0_0011),
    ("mxclracc.hf", 0xa6e0_0013),
    ("mxswapacc", 0xa6e0_0014),
    ("mxmem(,):after.hf=acc", 0xa6e0_2004),
    ("mxmem(,):after:pos.hf=acc", 0xa6e0_2009),
    ("cvt.ub=acc()", 0xa6e0_1710),
    ("cvt.uh=acc():2x1", 0xa6e0_1810),
    ("mxmem(,)=cvt", 0xa6e0_0018),
    ("mxmem(,):cm=cvt", 0xa6e0_0019),
];
// The values of a word's two parse bits.
const PACKET_CONTINUES: u32 = 1 << 14;
const PACKET_ENDS: u32 = 3 << 14;
/// Where the numbers of the first and the second register go in a word.
const REGISTER_SHIFTS: [u32; 2] = [16, 8];
const SCALAR_REGISTERS: u32 = 32;
/// A newline, as LLVM escapes it in a string.
const NEWLINE: &str = r"\0A";

/// Rewrites the inline assembly in a module of LLVM's text form, so that upstream LLVM can assemble it. HMX instructions,
/// which that does not know, become their encoded words.
pub fn rewrite(module: &str) -> Result<String> {
    let mut out = String::with_capacity(module.len());
    for line in module.lines() {
        match line.split_once(" asm sideeffect \"").and_then(|(head, rest)| Some((head, rest.split_once('"')?))) {
            Some((head, (text, tail))) if is_hmx(text) => {
                out += &format!("{head} asm sideeffect \"{}\"{tail}", words(text)?)
            }
            // Nor does LLVM know the performance counters' names. The simulator has none, so a read of one gives 0.
            Some((head, (text, tail))) if text.contains("= upmucnt") => out += &format!("{head} asm \"$0 = #0\"{tail}"),
            _ => out += line,
        }
        out.push('\n');
    }
    // The words refer to `.Lhmx_` and an operand, which LLVM prints as a register's name, such as `r5`. These symbols give the
    // assembler that register's number.
    for number in 0..SCALAR_REGISTERS {
        out += &format!("module asm \".set .Lhmx_r{number}, {number}\"\n");
    }
    Ok(out)
}

fn is_hmx(text: &str) -> bool {
    ["mxmem", "mxclracc", "mxswapacc", "acc("].iter().any(|word| text.contains(word))
}

/// Rewrites the text of one inline assembly statement, as LLVM escapes it, with a `.word` for each HMX instruction.
fn words(text: &str) -> Result<String> {
    // `\09` is a tab, and `$(` and `$)` are escaped braces. Braces, which enclose a packet, are dropped: only the loads of an
    // activation and its weight share one, and the bits of their words say so.
    let text = text.replace(r"\09", " ").replace("$(", "").replace("$)", "").replace(['{', '}'], "");
    let statements =
        text.split(NEWLINE).flat_map(|line| line.split(';')).map(str::trim).filter(|line| !line.is_empty());
    let lines = statements.map(|statement| if is_hmx(statement) { word(statement) } else { Ok(statement.into()) });
    Ok(lines.collect::<Result<Vec<_>>>()?.join(NEWLINE))
}

/// Encodes one HMX instruction as a `.word`. Its registers are not chosen yet, so the assembler adds their numbers, from the
/// `.Lhmx_` symbols that `rewrite` defines.
fn word(statement: &str) -> Result<String> {
    let compact = statement.replace(' ', "");
    let operands = compact.split(['(', ')']).nth(1).into_iter().flat_map(|list| list.split(','));
    // The instruction without its operands, such as `weight.hf=mxmem(,)`.
    let form = operands.clone().fold(compact.clone(), |form, operand| form.replacen(operand, "", 1));
    let known = FORMS.iter().find(|(known, _)| *known == form);
    let (_, base) = known.with_context(|| format!("the encoding of the HMX instruction `{statement}` is not known"))?;
    // A word's parse bits say whether its packet ends there. An activation's load is followed by its weight's.
    let parse = if form.starts_with("activation") { PACKET_CONTINUES } else { PACKET_ENDS };
    let registers = operands.zip(REGISTER_SHIFTS).map(|(operand, shift)| format!(" + (.Lhmx_{operand} << {shift})"));
    Ok(format!(".word {:#x}{}", base | parse, registers.collect::<String>()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_becomes_one_packet_and_other_assembly_stays() {
        let pair = r"{\0A activation.hf = mxmem($1, $10):deep\0A weight.hf = mxmem($2, $0)\0A}\0A";
        let module = format!("call void asm sideeffect \"{pair}\", \"r\"()\ncall void asm sideeffect \"{{ syncht }}\"");
        let rewritten = rewrite(&module).unwrap();
        let first = r".word 0x920040e2 + (.Lhmx_$1 << 16) + (.Lhmx_$10 << 8)";
        let second = r".word 0x9200e0ef + (.Lhmx_$2 << 16) + (.Lhmx_$0 << 8)";
        assert!(rewritten.starts_with(&module.replace(pair, &format!(r"{first}\0A{second}"))), "{rewritten}");
    }

    #[test]
    fn an_unknown_form_is_named() {
        assert!(words("weight.n = mxmem($0,$1):2x").unwrap_err().to_string().contains("weight.n = mxmem($0,$1):2x"));
    }
}
