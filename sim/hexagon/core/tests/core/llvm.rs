//! The decoder against LLVM's disassembler.

use crate::machine::{BASE, Flat, assemble, config};
use crate::random::{Packets, Random, forms};
use crate::tools;
use hexagon_core::{Arch, CodeCache, CodeError, Fault, Stop, Thread, disassemble};
use std::fmt::Write;
use std::path::Path;
use std::process::Command;

/// Each packet's instructions as LLVM prints them; `None` where it finds the packet illegal.
pub fn llvm_text(llvm_mc: &Path, version: &str, packets: &[Vec<u32>]) -> Vec<Option<Vec<String>>> {
    // `brkpt` separates the packets, since an illegal one may print anything or nothing.
    let mut input = String::new();
    for words in packets {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).map(|byte| byte.to_string()).collect();
        writeln!(input, "[{}]\n[0 192 32 108]", bytes.join(" ")).unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, input).unwrap();
    let output = Command::new(llvm_mc)
        .args(["--disassemble", "-triple=hexagon", &format!("-mcpu=hexagon{version}")])
        .arg(format!("-mattr=+hvx{version},+hvx-length128b,+hvx-qfloat,+hvx-ieee-fp"))
        .arg(file.path())
        .output()
        .unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let lines = |text: &str| {
        let lines =
            text.lines().map(str::trim).filter(|line| !line.starts_with(['{', '}']) && !line.starts_with("immext"));
        Some(lines.filter(|line| !line.is_empty()).map(String::from).collect::<Vec<_>>())
            .filter(|lines| !lines.is_empty())
    };
    let mut results: Vec<_> = text.split("brkpt").map(lines).collect();
    results.pop();
    assert_eq!(results.len(), packets.len(), "llvm-mc ended with {}", output.status);
    results
}

/// The names that LLVM gives to control registers.
const CONTROL_NAMES: &str = "upcyclelo=c14 upcyclehi=c15 upcycle=c15:14 pktcountlo=c18 pktcounthi=c19 pktcount=c19:18 \
    utimerlo=c30 utimerhi=c31 utimer=c31:30 framelimit=c16 framekey=c17 sa0=c0 lc0=c1 sa1=c2 lc1=c3 p3:0=c4 \
    m0=c6 m1=c7 usr=c8 pc=c9 ugp=c10 gp=c11 cs0=c12 cs1=c13";

/// Sorted statements, with one spelling for spaces, numbers, control registers and frame instructions.
fn canonical<'a>(instructions: impl Iterator<Item = &'a str>) -> Vec<String> {
    let token = |token: &str| {
        let number = match token.strip_prefix("0x") {
            Some(hex) => u64::from_str_radix(hex, 16).ok(),
            None => token.parse::<i64>().ok().map(|number| number as u64),
        };
        number.map_or(token.into(), |number| (number as u32).to_string())
    };
    let statement = |text: &str| {
        let spaced = text.replace(['#'], " ").replace(')', " )").replace(',', " ,").replace(":circ", " :circ");
        let text: String = spaced.replace('(', "( ").split_whitespace().map(token).collect();
        let side = |side: &str| {
            let mut names = CONTROL_NAMES.split_whitespace().filter_map(|pair| pair.split_once('='));
            names.find(|(name, _)| *name == side).map_or(side, |(_, number)| number).to_owned()
        };
        let text = text.split('=').map(side).collect::<Vec<_>>().join("=");
        match text.contains("alloc") {
            true => text.replace("r31:30=", "").replace("(r30)", "").replace("r29,", "").replace(":raw", ""),
            false => text,
        }
    };
    let mut statements: Vec<_> = instructions.flat_map(|text| text.split(';')).map(statement).collect();
    statements.sort();
    statements
}

/// Whether LLVM's text is for an instruction that the tables leave out: supervisor and guest registers, the audio
/// extension, the Z buffer, or a deprecated encoding.
fn is_left_out(text: &str) -> bool {
    let audio =
        ["clip(", "cmpyiw(", "cmpyrw(", "cround(r", "vrmpyz", "vr8mpyz", "vr16mpyz", "zextract", "z = ", ":deprecated"];
    let register = |name: &str| name.starts_with(['r', 'v']) && name[1..].starts_with(|c: char| c.is_ascii_digit());
    let transfer =
        text.split_once(" = ").is_some_and(|(to, from)| !text.contains('(') && register(to) != register(from));
    transfer || text.starts_with("crswap") || audio.iter().any(|name| text.contains(name))
}

/// Whether a `.new` operand is a register of the wrong file, which LLVM lets pass.
fn has_foreign_new_value(text: &str) -> bool {
    let before = text.rsplit_once(".new").map_or("", |(before, _)| before);
    let name = before.rsplit([' ', '(', ',']).next().unwrap_or("");
    name.starts_with('q') || (name.starts_with('v') && !text.contains("vmem"))
}

#[test]
#[ignore = "needs llvm-mc 22"]
fn decoder_agrees_with_llvm() {
    let llvm_mc = tools::llvm_mc();
    let mut source = Packets { random: Random(1), forms: forms(), pointer: 0x1234_5678 };
    let mut packets = Vec::new();
    for _ in 0..tools::rounds() {
        packets.extend(forms().into_iter().map(|form| source.around(form)));
        packets.extend((0..2000).map(|_| source.mixed()));
        // Arbitrary words find what the tables lack. Most instructions have many fixed zeros.
        let random = &mut source.random;
        packets.extend((0..5000).map(|_| vec![random.word() & (random.word() | 0xFFE0_00E0) | 3 << 14]));
    }
    packets.retain(|words| words.len() <= 4 && !words.iter().any(|word| word & !0xC000 == 0x6C20_0000));

    let (mut compared, mut differences) = (0, Vec::new());
    for (words, theirs) in packets.iter().zip(llvm_text(&llvm_mc, "v81", &packets)) {
        let Some(theirs) = theirs else { continue };
        let agrees = match disassemble(words, 0) {
            Ok(ours) => canonical(ours.instructions()) == canonical(theirs.iter().map(String::as_str)),
            Err(CodeError::Unknown { .. }) if theirs.iter().any(|text| is_left_out(text)) => continue,
            Err(CodeError::IllegalPacket(_)) if theirs.iter().any(|text| has_foreign_new_value(text)) => continue,
            Err(_) => false,
        };
        compared += 1;
        if !agrees {
            differences
                .push(format!("{words:08x?} {theirs:?} {:?}", disassemble(words, 0).map(|ours| ours.to_string())));
        }
    }
    tools::report(&format!("llvm-mc: {compared} packets compared, {} differences", differences.len()));
    assert!(differences.is_empty(), "{}", differences[..differences.len().min(80)].join("\n"));
    assert!(compared > 3000 * tools::rounds(), "LLVM accepted too few packets");
}

/// The oldest version for which LLVM reads each form as it does for the newest.
#[test]
#[ignore = "needs llvm-mc 22"]
fn forms_begin_with_the_version_that_llvm_says() {
    const VERSIONS: [u32; 6] = [68, 69, 73, 75, 79, 81];
    let llvm_mc = tools::llvm_mc();
    let mut source = Packets { random: Random(2), forms: forms(), pointer: 0x1234_5678 };
    let mut packets = Vec::from_iter(forms().into_iter().map(|form| source.around(form)));
    packets.retain(|words| words.len() <= 4 && !words.iter().any(|word| word & !0xC000 == 0x6C20_0000));

    let texts = VERSIONS.map(|version| llvm_text(&llvm_mc, &format!("v{version}"), &packets));
    let newest = &texts[VERSIONS.len() - 1];
    let mut compared = 0;
    for (index, words) in packets.iter().enumerate().filter(|(index, _)| newest[*index].is_some()) {
        let Ok(ours) = disassemble(words, 0) else { continue };
        let theirs = VERSIONS.into_iter().zip(&texts).find(|(_, texts)| texts[index] == newest[index]);
        assert_eq!(ours.versions().max(), theirs.map(|(version, _)| version), "{ours}");
        compared += 1;
    }
    assert!(compared > 2000, "LLVM accepted only {compared} packets");
}

#[test]
#[ignore = "needs llvm-mc 22"]
fn two_shifts_share_a_packet_only_where_llvm_lets_them() {
    let llvm_mc = tools::llvm_mc();
    let shift = assemble("v31.w=vasl(v30.w,v29.w)")[0];
    for (arch, expected_to_share) in [(Arch::V75, 0), (Arch::V79, 0), (Arch::V81, 19)] {
        // Each form with zeros in all its fields, and then that shift.
        let mut shifts = forms();
        shifts.retain(|form| ["shift", "shiftperm"].contains(&form.class));
        shifts.retain(|form| form.since.parse::<u32>().unwrap() <= arch as u32);
        let fixed_bits = |bits: &str| bits.bytes().fold(0, |word, bit| word << 1 | u32::from(bit == b'1'));
        let packets = Vec::from_iter(shifts.iter().map(|form| vec![fixed_bits(form.bits) | 1 << 14, shift]));

        let mut sharing = 0;
        for (words, theirs) in packets.iter().zip(llvm_text(&llvm_mc, &arch.to_string(), &packets)) {
            let mut thread = Thread::new();
            thread.set_pc(BASE);
            let stop = thread.run(&mut CodeCache::new(config(arch)), &mut Flat::new(words, 0x100), 1);
            let is_refused = matches!(stop, Stop::Fault { fault: Fault::Code(CodeError::IllegalPacket(_)), .. });
            assert_eq!(is_refused, theirs.is_none(), "{} on {arch}", disassemble(words, 0).unwrap());
            sharing += usize::from(!is_refused);
        }
        assert_eq!(sharing, expected_to_share, "on {arch}");
    }
}
