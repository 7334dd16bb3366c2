//! The subcommands, and the output that they share.

pub mod bench;
pub mod check;
pub mod doctor;
pub mod exec;
pub mod inspect;
mod plan;
pub mod regcmd;
pub mod run;
pub mod trace;
mod workload;

use anyhow::{Context, Result};
use hexrock_base::terminal::Escaper;
use hexrock_base::{Usage, say};
use serde::Serialize;
use serde_json::{Map, Value};
use std::cell::RefCell;
use std::fmt;
use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

/// Whoever read standard output has had enough, as `head` does. It ends the command quietly, with status 0.
#[derive(Debug)]
struct ReaderHasLeft;

impl fmt::Display for ReaderHasLeft {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("standard output is closed")
    }
}

impl std::error::Error for ReaderHasLeft {}

/// Standard output: text as it comes, or with `--json` one object at the end.
pub struct Output {
    object: Option<Map<String, Value>>,
}

impl Output {
    pub fn new(json: bool) -> Self {
        Self { object: json.then(Map::new) }
    }

    pub fn is_json(&self) -> bool {
        self.object.is_some()
    }

    /// Prints text, unless the output is JSON. If nobody reads it any more, the command goes on, since its status may be a verdict.
    pub fn text(&self, text: impl AsRef<[u8]>) -> Result<()> {
        self.stream(text).or_else(|error| if error.is::<ReaderHasLeft>() { Ok(()) } else { Err(error) })
    }

    /// Prints text that is the command's whole purpose. If nobody reads it any more, the command ends.
    pub fn stream(&self, text: impl AsRef<[u8]>) -> Result<()> {
        if self.is_json() { Ok(()) } else { print(text.as_ref()) }
    }

    /// Prints a line of commentary on standard error, unless the output is JSON.
    pub fn remark(&self, line: impl fmt::Display) {
        if !self.is_json() {
            say(line);
        }
    }

    /// Adds the fields of a struct or map to the JSON object, if there is one.
    pub fn fields(&mut self, fields: impl Serialize) -> Result<()> {
        if let (Some(object), Value::Object(fields)) = (&mut self.object, serde_json::to_value(fields)?) {
            object.extend(fields);
        }
        Ok(())
    }

    /// Prints the JSON object if there is one, and any error. The status is 2 for wrong usage, 1 for another failure, and 0
    /// for success or if standard output's reader has left.
    pub fn finish(self, mut result: Result<()>) -> ExitCode {
        if let Some(mut object) = self.object {
            if let Err(error) = &result {
                object.insert("error".into(), format!("{error:#}").into());
            }
            result = result.and(print(format!("{:#}\n", Value::Object(object)).as_bytes()));
        }
        let Some(error) = result.err().filter(|error| !error.is::<ReaderHasLeft>()) else { return ExitCode::SUCCESS };
        say(format_args!("error: {error:#}"));
        /// As clap gives for the mistakes that it finds itself.
        const USAGE_STATUS: u8 = 2;
        if error.is::<Usage>() { ExitCode::from(USAGE_STATUS) } else { ExitCode::FAILURE }
    }
}

/// Writes to standard output and flushes it. On a terminal, control characters are spelt out, so that a model's text cannot
/// control it. A closed pipe gives the error `ReaderHasLeft`.
fn print(bytes: &[u8]) -> Result<()> {
    // It lasts from call to call, since a character may be split between two.
    thread_local!(static ESCAPER: RefCell<Escaper> = RefCell::default());
    let mut stdout = io::stdout().lock();
    // A file or a pipe gets the text as it is.
    let bytes = if stdout.is_terminal() { &ESCAPER.with_borrow_mut(|escaper| escaper.escape(bytes)) } else { bytes };
    match stdout.write_all(bytes).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(ReaderHasLeft.into()),
        written => written.context("cannot write to standard output"),
    }
}
