//! `hexrock exec`. `cargo xtask stock` runs it on llama.cpp's own programs.

use crate::support::child::built_library;
use crate::support::program::{Run, hexrock};
use std::fs;
use std::process::Command;
use tempfile::TempDir;

/// The `lib` of an archive, under an awkward name.
fn archive() -> TempDir {
    let dir = tempfile::Builder::new().prefix("hexrock é ").tempdir().unwrap();
    ["simulator", "preload"].iter().for_each(|part| fs::create_dir(dir.path().join(part)).unwrap());
    for (built, place) in [
        ("ggml_autoload", "preload/libggml_autoload.so"),
        ("ggml_hexagon_plugin", "libggml-hexagon.so"),
        ("ggml_rknpu_plugin", "libggml-rknpu.so"),
        ("cdsprpc_sim", "simulator/libcdsprpc.so"),
        ("rknpu_sim_preload", "simulator/librknpu_sim_preload.so"),
    ] {
        std::os::unix::fs::symlink(built_library(built), dir.path().join(place)).unwrap();
    }
    dir
}

fn exec(dir: &TempDir, args: &str) -> Command {
    let mut command = hexrock(&format!("exec {args} --plugins"));
    command.arg(dir.path()).arg("--").env("PATH", "/usr/bin:/bin");
    command
}

/// The program here is `hexrock doctor`, behind `env` as it is a static build.
#[test]
fn the_program_finds_the_simulator_in_the_drivers_place() {
    let dir = archive();
    for (target, found, chip) in [("sim:v73", "htp", "Hexagon v73"), ("sim:rk3588-rocket", "rknpu", "under rocket")] {
        let report = exec(&dir, &format!("--target {target}"))
            .args(["env", env!("CARGO_BIN_EXE_hexrock-under-test"), "doctor", "--target", found])
            .json();
        assert!(report["target"] == found && report.to_string().contains(chip), "{report:#}");
    }
}

#[test]
fn it_sets_the_plug_in_and_keeps_the_rest() {
    let dir = archive();
    let script = r#"echo "$GGML_BACKEND_PATH|$GGML_RKNPU_PRECISION|$LD_LIBRARY_PATH|$0"; exit 7"#;
    let run =
        |args| exec(&dir, args).args(["sh", "-c", script, "é --json $x"]).env("LD_LIBRARY_PATH", "/mine").outcome();
    let lib = dir.path().display();
    for (args, expected) in [
        ("--target sim:v79", format!("{lib}/libggml-hexagon.so||{lib}/preload/:{lib}/simulator/:/mine")),
        (
            "--target sim:rk3588 --rk-precision int8",
            format!("{lib}/libggml-rknpu.so|int8|{lib}/preload/:{lib}/simulator/:/mine"),
        ),
        ("--target cpu", "||/mine".into()),
    ] {
        let outcome = run(args);
        assert_eq!((outcome.status, outcome.stdout, &*outcome.stderr), (Some(7), expected + "|é --json $x\n", ""));
    }
}

/// As from `cargo install`.
#[test]
fn the_program_alone_has_its_plug_ins_inside() {
    let dir = tempfile::tempdir().unwrap();
    ["bin", "lib"].iter().for_each(|part| fs::create_dir(dir.path().join(part)).unwrap());
    // Another project's file of the same name.
    fs::write(dir.path().join("lib/libggml-hexagon.so"), "").unwrap();
    let script = r#"cmp "$GGML_BACKEND_PATH" "$0" && ls "$GGML_HEXAGON_LIBHTP_DIR""#;
    // A shell makes the copy. One that this process has written may be busy while another test starts a program.
    let mut command = Command::new("sh");
    command.args(["-c", r#"cp "$0" bin/hexrock && exec bin/hexrock "$@""#, env!("CARGO_BIN_EXE_hexrock-under-test")]);
    command.current_dir(&dir).env("HEXROCK_CACHE", dir.path());
    command.args(["exec", "--target", "sim:v79", "--", "sh", "-c", script]).arg(built_library("ggml_hexagon_plugin"));
    let outcome = command.outcome();
    assert!(outcome.status == Some(0) && outcome.stdout.contains("libggml-htp-v79.so"), "{outcome:#?}");
}

#[test]
fn what_cannot_work_is_explained() {
    let (dir, empty) = (archive(), tempfile::tempdir().unwrap());
    exec(&dir, "--target sim:v79")
        .arg(env!("CARGO_BIN_EXE_hexrock-under-test"))
        .fails(1, &["static build", "BUILD_SHARED_LIBS"]);
    exec(&dir, "--target sim:v79").arg("llama-nothing").fails(1, &["no program llama-nothing"]);
    exec(&empty, "--target sim:v79").arg("true").fails(1, &["libggml-hexagon.so", "cargo xtask dist"]);
    exec(&dir, "--target htp").arg("true").fails(1, &["no FastRPC driver"]);
    hexrock("exec --target cpu").fails(2, &["PROGRAM"]);
}

#[test]
fn a_second_hexagon_backend_gets_a_warning() {
    let (dir, theirs) = (archive(), tempfile::tempdir().unwrap());
    fs::copy("/bin/true", theirs.path().join("true")).unwrap();
    fs::write(theirs.path().join("libggml-hexagon.so"), "").unwrap();
    let outcome = exec(&dir, "--target sim:v79").arg(theirs.path().join("true")).outcome();
    assert!(outcome.status == Some(0) && outcome.stderr.contains("its own Hexagon backend"), "{outcome:#?}");
}
