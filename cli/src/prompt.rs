//! Where `hexrock run` gets its prompt: an argument, a file or standard input.

use anyhow::{Context, Result, ensure};
use hexrock_base::{Usage, files, say};
use std::io::{self, IsTerminal};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

const DEFAULT: &str = "The capital of France is";

#[derive(clap::Args)]
#[group(id = "source_of_prompt", multiple = false)]
pub struct Args {
    /// The message to answer, or for a model without a chat template the text to continue. Without any prompt, it is what is
    /// piped in, or else "The capital of France is".
    #[arg(value_name = "PROMPT")]
    words: Vec<String>,
    /// The prompt, which here may start with a hyphen.
    #[arg(short, long, allow_hyphen_values = true)]
    prompt: Option<String>,
    /// Read the prompt from a file; `-` is standard input.
    #[arg(short, long, value_name = "TEXT_FILE")]
    file: Option<PathBuf>,
}

impl Args {
    /// The file that it is read from, if any.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref().filter(|path| *path != "-")
    }

    /// The prompt from `-p`, `-f` or the arguments, of which clap allows only one. With none it is what is piped in, or the
    /// default if that is nothing. `-f -` reads standard input too. An empty prompt is wrong usage.
    pub fn text(&self) -> Result<String> {
        let text = match (&self.prompt, &self.file) {
            (Some(text), _) => text.clone(),
            (None, Some(_)) => without_last_newline(self.file().map_or_else(read_standard_input, files::read_text)?),
            (None, None) if !self.words.is_empty() => self.words.join(" "),
            (None, None) if io::stdin().is_terminal() => DEFAULT.into(),
            (None, None) => match read_standard_input()? {
                nothing if nothing.is_empty() => DEFAULT.into(),
                piped => without_last_newline(piped),
            },
        };
        ensure!(!text.is_empty(), Usage("the prompt is empty; give some text with -p or -f".into()));
        Ok(text)
    }
}

/// Drops one newline from the end. Editors and `echo` end their text with one, and llama.cpp drops it too.
fn without_last_newline(mut text: String) -> String {
    if text.ends_with('\n') {
        text.pop();
    }
    text
}

/// Reads standard input to its end. A script may have left it open without meaning to, so a wait is announced.
fn read_standard_input() -> Result<String> {
    const QUIET_WAIT: Duration = Duration::from_secs(2);
    let (finished, has_finished) = mpsc::channel::<()>();
    let announce = move || {
        if has_finished.recv_timeout(QUIET_WAIT) == Err(RecvTimeoutError::Timeout) {
            say("Reading the prompt from standard input, until that is closed. -p gives one without it");
        }
    };
    // If the thread cannot start, all that is lost is the announcement.
    drop(std::thread::Builder::new().spawn(announce));
    let text = files::text_from(io::stdin().lock()).context("cannot read standard input");
    // Closing the channel wakes the thread, which then says nothing.
    drop(finished);
    text
}
