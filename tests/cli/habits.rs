//! What `hexrock run` shares with llama.cpp's own programs.

use crate::support::checkpoint::{CONTEXT, WIDTH};
use crate::support::program::{Run, hexrock};
use ggml_backend::Type;
use hexrock::graph::random_rows;
use hexrock_models::gguf::{Header, write_padded};
use std::collections::BTreeSet;
use std::io::{Seek, Write};
use std::path::Path;
use std::process::Command;

fn run(args: &str) -> Command {
    hexrock(&format!("run --target cpu {args}"))
}

fn text(args: &str) -> String {
    run(&format!("-p Hello -n 12 {args}")).json()["text"].as_str().unwrap().into()
}

fn with_input(args: &str, input: &[u8]) -> Command {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(input).and_then(|()| file.rewind()).unwrap();
    let mut command = run(args);
    command.stdin(file);
    command
}

#[test]
fn the_prompt_may_come_in_every_usual_way() {
    for (args, input, prompt) in [
        ("-n 1", "piped é\n", "piped é"),
        ("-n 1", "\u{feff}two\r\nlines\r\n", "two\nlines"),
        ("-n 1 -f -", "named\n", "named"),
        ("-n 1", "", "The capital of France is"),
        ("-n 1 several words", "unread", "several words"),
        ("-n 1 -p -given", "unread", "-given"),
    ] {
        assert_eq!(with_input(args, input.as_bytes()).json()["prompt"], prompt);
    }
    with_input("-f -", b"").fails(2, &["the prompt is empty"]);
    with_input("-n 1", b"\xff\xfeh\0").fails(1, &["standard input", "not UTF-8"]);
    run("-p one two").fails(2, &["cannot be used with"]);
}

#[test]
fn sampling_is_greedy_unless_asked_for_and_a_seed_repeats_it() {
    let greedy = text("--seed 3");
    for narrow in ["--temp 0 --top-k 9", "--top-k 1", "--top-p 0", "--min-p 1", "--temp 1e-30"] {
        assert_eq!(text(narrow), greedy, "{narrow}");
    }
    let drawn = |seed: &str| text(&format!("--temp 5 --top-k 0 {seed}"));
    assert_eq!(BTreeSet::from(["-s 1", "-s 2", "-s 3"].map(drawn)).len(), 3);
    assert_eq!(BTreeSet::from(["-s 1", "--seed 1", "--seed 2 -s 1"].map(drawn)).len(), 1);
    let random = run("-p Hello -n 12 --temp 5 --top-k 0").json();
    assert_eq!(random["text"], drawn(&format!("-s {}", random["sampling_seed"])));
    for bad in ["--temp=-1", "--temp nan", "--top-p 1.5", "--min-p 2", "--top-k=-1", "-s 4294967295"] {
        run(bad).fails(2, &[bad.split([' ', '=']).next().unwrap()]);
    }
}

#[test]
fn the_context_can_be_chosen() {
    let report = run("-p Hello -n 100 -c 8").json();
    assert!(report["stop"] == "context_full" && report["generated_tokens"] == 3, "{report:#}");
    assert_eq!(text("-c 0"), text("-c 64"));
    run("-p Hello -c 5").fails(1, &["too long", "-c"]);
    run(&format!("-c {}", CONTEXT + 1)).fails(2, &["-c", &CONTEXT.to_string()]);
}

#[test]
fn the_cache_types_reach_llama_cpp_on_every_target() {
    for target in ["cpu", "sim:v79", "sim:rk3588"] {
        let outcome = hexrock(&format!("run --target {target} -n 2 -v -ctk q8_0 -ctv Q4_0")).outcome();
        assert!(
            outcome.status == Some(0) && outcome.stderr.contains("K (q8_0)") && outcome.stderr.contains("V (q4_0)"),
            "{outcome:#?}"
        );
    }
}

/// An adapter for the tiny Llama's last projection of attention.
fn write_adapter(path: &Path, architecture: &str) {
    const RANK: usize = 32;
    let mut header = Header::default();
    for (key, value) in [("general.type", "adapter"), ("adapter.type", "lora"), ("general.architecture", architecture)]
    {
        header.set(key, value);
    }
    let halves = [("a", [WIDTH, RANK], 1), ("b", [RANK, WIDTH], 2)].map(|(half, shape, seed)| {
        let bytes = random_rows(Type::F32, shape[0], shape[1], seed);
        header.add_tensor(&format!("blk.1.attn_output.weight.lora_{half}"), Type::F32, &shape, bytes.len());
        bytes
    });
    let mut file = std::fs::File::create(path).unwrap();
    header.write(&mut file).unwrap();
    halves.iter().for_each(|bytes| write_padded(&mut file, bytes).unwrap());
}

#[test]
fn an_adapter_applies_by_its_scale() {
    hexrock::llama::start().unwrap();
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("adapter.gguf");
    let adapted = |args: &str| {
        let mut command = hexrock(&format!("run -p Hello -n 6 {args} --lora"));
        command.arg(&path);
        command
    };
    adapted("--target cpu").fails(1, &["cannot read the adapter"]);
    write_adapter(&path, "gpt2");
    adapted("--target cpu").fails(1, &["cannot load the adapter", "mismatch"]);
    write_adapter(&path, "llama");
    let plain = run("-p Hello -n 6").json();
    assert_eq!(adapted("--target cpu --lora-scale 0").json()["text"], plain["text"]);
    assert_ne!(adapted("--target cpu").json()["text"], plain["text"]);
    // Two more products than without it, for the prompt and each of five tokens.
    assert_eq!(adapted("--target sim:v79").json()["npu_ops"]["MUL_MAT"], (15 + 2) * 6);
}

#[test]
fn a_closed_pipe_ends_a_run_quietly_and_changes_no_verdict() {
    let closed = || std::io::pipe().unwrap().1;
    let outcome = run("-n 100").stdout(closed()).outcome();
    assert!(
        outcome.status == Some(0) && !outcome.stderr.contains("error") && !outcome.stderr.contains("wall"),
        "{outcome:#?}"
    );
    for json in ["", " --json"] {
        assert_eq!(hexrock(&format!("doctor --target htp{json}")).stdout(closed()).outcome().status, Some(1));
    }
    run("-n 1").stdout(std::fs::File::create("/dev/full").unwrap()).fails(1, &["standard output"]);
}

#[test]
fn bash_completes_an_option() {
    let script = hexrock("completions bash").outcome().stdout;
    let ask = r#"COMP_WORDS=(hexrock run --top); COMP_CWORD=2; _hexrock hexrock --top run; echo "${COMPREPLY[@]}""#;
    let mut file = tempfile::NamedTempFile::new().unwrap();
    write!(file, "{script}\n{ask}").unwrap();
    assert_eq!(Command::new("bash").arg(file.path()).outcome().stdout, "--top-k --top-p\n");
}
