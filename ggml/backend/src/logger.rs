//! Sends [`log`] records to ggml's log, so that the program's own filter and sink apply.

use crate::abi::log_level;
use crate::ggml::ggml;
use crate::guard::c_string;
use log::{Level, LevelFilter, Metadata, Record};
use std::sync::{PoisonError, RwLock};

/// The prefixes of the backends that log. There are two where a program links both backends statically.
static PREFIXES: RwLock<Vec<&str>> = RwLock::new(Vec::new());

/// Chooses the prefix, such as `ggml-rknpu`, whose last word is in the name of the record's module; or else the first.
fn prefix_for(record: &Record) -> &'static str {
    let prefixes = PREFIXES.read().unwrap_or_else(PoisonError::into_inner);
    let is_named = |prefix: &&&str| record.target().contains(prefix.trim_start_matches("ggml-"));
    prefixes.iter().find(is_named).or(prefixes.first()).copied().unwrap_or_default()
}

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &Metadata) -> bool {
        true
    }

    /// Passes a record to ggml's log as one line, after the prefix of the backend that it is from.
    fn log(&self, record: &Record) {
        let level = match record.level() {
            Level::Error => log_level::ERROR,
            Level::Warn => log_level::WARNING,
            Level::Info => log_level::INFO,
            Level::Debug | Level::Trace => log_level::DEBUG,
        };
        let line = c_string(&format!("{}: {}\n", prefix_for(record), record.args()));
        // SAFETY: the format takes one string, and `line` outlives the call.
        unsafe { (ggml().ggml_log_internal)(level, c"%s".as_ptr(), line.as_ptr()) }
    }

    fn flush(&self) {}
}

/// Logs through ggml from now on, as "`prefix`: message". A logger of the program's own stays in place. Backends that are
/// linked together share ours, which gives each record the prefix that matches its module, or else the first.
pub fn log_to_ggml(prefix: &'static str) {
    let mut prefixes = PREFIXES.write().unwrap_or_else(PoisonError::into_inner);
    if !prefixes.contains(&prefix) {
        prefixes.push(prefix);
    }
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(LevelFilter::Debug);
    }
}
