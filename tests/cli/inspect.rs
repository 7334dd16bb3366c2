//! `hexrock inspect`.

use crate::support::program::{Run, hexrock, number};

#[test]
fn every_library_passes_the_strict_audit() {
    for library in htp_libs::LIBRARIES {
        let report = hexrock(&format!("inspect v{} --strict --disasm", library.version)).json();
        assert_eq!(report["version"], library.version);
        // An audit that saw no loops, or could not read them, would find nothing too.
        let code = report["code"].as_array().unwrap();
        let loops: usize = code.iter().map(|function| function["inner_loops"].as_array().unwrap().len()).sum();
        assert!(loops > 300 && !report.to_string().contains("unknown("), "{loops} loops");
    }
}

#[test]
fn a_planted_f64_instruction_fails_it_and_is_located() {
    /// `{ r1:0 = dfadd(r1:0, r3:2) }`, from `llvm-mc`.
    const DFADD: u32 = 0xe800_c260;
    let (library, dir) = (htp_libs::LIBRARIES[0], tempfile::tempdir().unwrap());
    let mut bytes = library.bytes.to_vec();
    let image = hexrock_audit::Image::parse(&bytes).unwrap();
    let entry = image.functions.iter().find(|function| function.name.ends_with("_skel_handle_invoke")).unwrap();
    // The code's addresses are its offsets in the file.
    let (at, file) = (entry.range.start as usize, dir.path().join("a é.so"));
    bytes[at..][..4].copy_from_slice(&DFADD.to_le_bytes());
    std::fs::write(&file, bytes).unwrap();

    let report = hexrock("inspect --strict").arg(&file).json_with_status(1);
    assert!(report["findings"][0]["kind"] == "promotion" && number(&report, "/findings/0/address") == at as f64);
    hexrock("inspect --strict --spills").arg(&file).json();
    hexrock("inspect --strict --func matmul").arg(&file).json();
    let place = &hexrock(&format!("inspect --addr2line {:#x}", at + 2)).arg(&file).json()["places"][0];
    assert!(place["function"] == *entry.name && place["packet"].as_str().unwrap().contains("dfadd"), "{place}");
}

#[test]
fn what_cannot_be_inspected_is_named() {
    let library = format!("inspect v{}", htp_libs::LIBRARIES[0].version);
    hexrock("inspect /no/such.so").fails(1, &["/no/such.so"]);
    hexrock("inspect Cargo.toml").fails(1, &["Cargo.toml", "not a Hexagon ELF file"]);
    hexrock(&format!("{library} --func nothing_like_it")).fails(2, &["nothing_like_it"]);
    hexrock(&format!("{library} --addr2line ffffff00")).fails(1, &["0xffffff00"]);
}

#[test]
fn a_plan_shows_regions_and_their_maps() {
    let report = hexrock("inspect --plan --target sim:v79 --shape small --prompt-tokens 128").json();
    let [prefill, decode] = ["prefill", "decode"].map(|stage| report[stage].to_string());
    assert!(
        ["a region of 128 tokens", "KiB, steps", "on HMX in integers"].iter().all(|sign| prefill.contains(sign)),
        "{prefill}"
    );
    assert!(decode.contains("Products") && !decode.contains("a region"), "{decode}");
    let in_fp16 =
        hexrock("inspect --plan --target sim:v79 --shape small --prompt-tokens 128 --htp-precision fp16").json();
    assert!(in_fp16["prefill"].to_string().contains("on HMX in fp16"));
    hexrock("inspect --plan --target cpu --shape small").fails(1, &["only a Hexagon NPU"]);
    hexrock("inspect --plan v79").fails(2, &["--plan"]);
}
