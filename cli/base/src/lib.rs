//! What `hexrock` and its model crate share: files, the terminal, and llama.cpp's start and log. It is no stable API.

pub mod files;
pub mod llama_log;
pub mod progress;
pub mod terminal;

use anyhow::{Result, anyhow};
use llama_cpp_2::llama_backend::LlamaBackend;
use std::fmt;
use std::io::{self, Write};
use std::sync::OnceLock;

/// A mistake in the command line that its parser cannot see. It gives exit status 2.
#[derive(Debug)]
pub struct Usage(pub String);

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Usage {}

/// Prints a line on standard error. If that is closed there is nobody left to tell.
pub fn say(line: impl fmt::Display) {
    let _ = io::stderr().write_all(&terminal::escaped(format!("{line}\n").as_bytes()));
}

/// Starts llama.cpp, once for the process. That uses none of ggml's devices. Its log shows only the backends' warnings,
/// unless [`llama_log::capture`] is asked for more, before or after.
pub fn start_llama() -> Result<&'static LlamaBackend> {
    static STARTED: OnceLock<Result<LlamaBackend, String>> = OnceLock::new();
    let start = || {
        let verbose = false;
        llama_log::capture(verbose);
        ggml_sys::bind().map_err(|error| error.to_string())?;
        LlamaBackend::init().map_err(|error| error.to_string())
    };
    STARTED.get_or_init(start).as_ref().map_err(|cause| anyhow!("cannot start llama.cpp: {cause}"))
}
