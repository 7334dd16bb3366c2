//! Running the `hexrock` program.

use super::hub::{Fault, Hub};
use serde_json::Value;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

/// The one setting that tests pass on, so that a changed kernel can be tried without building them again.
pub const LIBRARY_VARIABLE: &str = "GGML_HEXAGON_LIBHTP_DIR";

/// `hexrock` with the space-separated `args`, and no other backend settings from the environment.
pub fn online(args: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_hexrock-under-test"));
    // `run` would wait there for a prompt.
    command.args(args.split(' ')).stdin(Stdio::null());
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"GGML_")) {
        command.env_remove(name);
    }
    command.envs(std::env::var_os(LIBRARY_VARIABLE).map(|dir| (LIBRARY_VARIABLE, dir)));
    command
}

/// The same with nothing of the user's: it has `cache`, and a hub at `endpoint`.
pub fn isolated(args: &str, cache: &Path, endpoint: &str) -> Command {
    let mut command = online(args);
    command.env_clear().env("HEXROCK_CACHE", cache).env("HF_HOME", cache.join("hub")).env("HF_ENDPOINT", endpoint);
    command.envs(std::env::var_os(LIBRARY_VARIABLE).map(|dir| (LIBRARY_VARIABLE, dir)));
    command
}

/// The same with the tiny checkpoints in place of the real models.
pub fn hexrock(args: &str) -> Command {
    static SHARED: LazyLock<(PathBuf, Hub)> = LazyLock::new(|| (cache_of_this_build(), Hub::start(Fault::None)));
    isolated(args, &SHARED.0, &SHARED.1.endpoint)
}

/// Each build starts afresh, as the converter or the checkpoints may have changed.
fn cache_of_this_build() -> PathBuf {
    let built = std::env::current_exe().unwrap().metadata().unwrap().modified().unwrap();
    let caches = Path::new(env!("CARGO_TARGET_TMPDIR")).join("caches");
    let cache = caches.join(built.duration_since(std::time::UNIX_EPOCH).unwrap().as_millis().to_string());
    for old in caches.read_dir().into_iter().flatten().flatten().filter(|old| old.path() != cache) {
        // Another test process may be removing it too.
        let _ = std::fs::remove_dir_all(old.path());
    }
    cache
}

/// The file of the tiny Llama in Q4_0.
pub fn tiny_model() -> PathBuf {
    hexrock("run --target cpu -n 1").json()["model"].as_str().unwrap().into()
}

/// How a program ended.
#[derive(Debug)]
pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

pub trait Run {
    fn outcome(&mut self) -> Outcome;

    /// Adds `--json`, expects that status, and gives the one object that is all of standard output.
    #[track_caller]
    fn json_with_status(&mut self, status: i32) -> Value;

    #[track_caller]
    fn json(&mut self) -> Value {
        self.json_with_status(0)
    }

    /// Expects that status, no output, and one error message with all of `words`.
    #[track_caller]
    fn fails(&mut self, status: i32, words: &[&str]) {
        let outcome = self.outcome();
        let messages = outcome.stderr.lines().filter(|line| line.starts_with("error: ")).count();
        assert!(outcome.status == Some(status) && outcome.stdout.is_empty() && messages == 1, "{outcome:#?}");
        let message = &outcome.stderr[outcome.stderr.find("error: ").unwrap()..];
        assert!(words.iter().all(|word| message.contains(word)), "wanted {words:?} in {outcome:#?}");
        // A simulator's fault has its call stack on indented lines.
        assert!(status == 2 || message.lines().skip(1).all(|line| line.starts_with("  ")), "{outcome:#?}");
    }
}

impl Run for Command {
    fn outcome(&mut self) -> Outcome {
        let output = self.output().unwrap();
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Outcome { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    fn json_with_status(&mut self, status: i32) -> Value {
        let outcome = self.arg("--json").outcome();
        assert_eq!(outcome.status, Some(status), "{:?}\n{}\n{}", self.get_args(), outcome.stdout, outcome.stderr);
        serde_json::from_str::<serde_json::Map<_, _>>(&outcome.stdout).unwrap().into()
    }
}

/// The number at a JSON pointer such as `/counters/cycles`.
#[track_caller]
pub fn number(report: &Value, pointer: &str) -> f64 {
    report.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no number at {pointer} in {report:#}"))
}

/// Whether to run at full size, as `cargo xtask rk3588` does.
pub fn is_long() -> bool {
    std::env::var_os("HEXROCK_LONG_TESTS").is_some()
}

/// The program on the tiny model, or at full size on the default one.
pub fn sized(args: &str) -> Command {
    if is_long() { online(args) } else { hexrock(args) }
}
