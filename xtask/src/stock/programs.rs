//! The programs of llama.cpp's that the archive carries, with the default model in two files.

use super::server::{PATIENCE, Server};
use super::{PROMPT_MACS, PROMPTS, Setup, TARGETS, quietly};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::path::Path;
use std::process::{Command, Stdio};

/// Tries the llama.cpp programs that the archive carries, on the CPU and on each simulator. They get the default model split
/// in two files, with an accent in their names.
pub fn run(setup: &Setup) -> Result<()> {
    let mut split = Command::new(setup.bundled("llama-gguf-split"));
    quietly(split.args(["--split-max-tensors", "150"]).arg(&setup.model).arg(setup.dir.join("modèle")))?;
    let model = setup.dir.join("modèle-00001-of-00002.gguf");

    let word = PROMPTS[0].1;
    setup.compare(&setup.bundled("llama-completion"), word, PROMPT_MACS, |command| complete(command, &model))?;
    setup.compare(&setup.bundled("llama-cli"), "Paris", PROMPT_MACS, |command| chat(command, &model))?;
    setup.compare(&setup.bundled("llama-server"), word, PROMPT_MACS, |command| serve(command, &model))?;
    // These are the names under which ggml knows each target's backend.
    for (target, backend) in TARGETS.into_iter().zip(["HTP", "RKNPU"]) {
        bench(setup, target, backend, &model)?;
    }
    Ok(())
}

/// Has `llama-completion` continue the first prompt.
pub fn complete(command: &mut Command, model: &Path) -> Result<String> {
    quietly(command.arg("-m").arg(model).args(["-p", PROMPTS[0].0, "-n", "4", "--temp", "0", "-t", "1", "-no-cnv"]))
}

/// Asks `llama-cli` a question, and gives the first line of its reply.
fn chat(command: &mut Command, model: &Path) -> Result<String> {
    let question = "What is the capital of France?";
    command.arg("-m").arg(model).args(["-p", question, "-n", "7", "--temp", "0", "-t", "1"]);
    let screen = quietly(command.args(["--single-turn", "--simple-io", "--no-show-timings"]))?;
    let reply = screen.split_once(question).and_then(|(_, rest)| rest.lines().find(|line| !line.trim().is_empty()));
    Ok(reply.with_context(|| format!("llama-cli wrote {screen:?}"))?.into())
}

/// Starts `llama-server` with `command`, has it continue both of `PROMPTS` at once, and stops it. It gives the two texts,
/// joined.
fn serve(command: &mut Command, model: &Path) -> Result<String> {
    let agent = ureq::builder().timeout(PATIENCE).build();
    // The server gets two slots, each of which serves one request at a time, and one thread.
    command.arg("-m").arg(model).args(["-np", "2", "-t", "1"]).stderr(Stdio::null());
    let server = Server::start(command, |address| agent.get(&format!("http://{address}/health")).call().is_ok())?;
    let ask = |slot: usize| {
        let (prompt, word) = PROMPTS[slot];
        let request = json!({ "prompt": prompt, "n_predict": 4, "temperature": 0, "id_slot": slot });
        let reply = agent.post(&format!("http://{}/completion", server.address)).send_string(&request.to_string())?;
        let reply: Value = serde_json::from_str(&reply.into_string()?)?;
        let text = reply["content"].as_str().unwrap_or_default().to_owned();
        ensure!(text.contains(word), "llama-server continued {prompt:?} with {text:?}");
        Ok(text)
    };
    let (first, second) = std::thread::scope(|scope| {
        let other = scope.spawn(|| ask(1));
        (ask(0), other.join().expect("a request does not panic"))
    });
    let texts = format!("{} |{}", first?, second?);
    server.stop().map(|()| texts)
}

/// Runs `llama-bench` as on a device, where it must find the plug-in by itself. `hexrock exec` only puts the simulator in the
/// driver's place, and `env` removes the variable that names the plug-in. `backend` is the name that the results must show.
fn bench(setup: &Setup, target: &str, backend: &str, model: &Path) -> Result<()> {
    let mut command = setup.exec(target, "env");
    command.args(["-u", "GGML_BACKEND_PATH"]).arg(setup.bundled("llama-bench"));
    let counters = setup.counters(&mut command, "counters")?;
    let output =
        quietly(command.arg("-m").arg(model).args(["-p", "32", "-n", "2", "-r", "1", "-t", "1", "-o", "json"]))?;
    // There is one row for the prompt and one for decoding. `avg_ts` is their tokens a second.
    let rows: Vec<Value> = serde_json::from_str(&output)?;
    let is_good = |row: &Value| row["avg_ts"].as_f64() > Some(0.0) && row["backends"].to_string().contains(backend);
    ensure!(rows.len() == 2 && rows.iter().all(is_good), "llama-bench gave {output}");
    println!("  llama-bench on {target}, finding the plug-in by itself: {}", counters.require(PROMPT_MACS)?);
    Ok(())
}
