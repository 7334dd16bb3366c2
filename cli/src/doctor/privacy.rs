//! Takes the user's directories, and so their name, out of a report.

use serde_json::Value;
use std::env;

/// The variables whose paths can reach a message.
const PATHS: [&str; 6] = [
    "GGML_HEXAGON_LIBHTP_DIR",
    "HEXROCK_CACHE",
    "XDG_CACHE_HOME",
    "LD_LIBRARY_PATH",
    "ADSP_LIBRARY_PATH",
    "DSP_LIBRARY_PATH",
];

/// A shorter path, such as `/` or `.`, gives nothing away, and replacing it would garble the report.
const MIN_PATH_BYTES: usize = 3;

/// Replaces paths in a report. It holds them, the longest first, each with what stands for it.
pub struct Scrubber(Vec<(String, String)>);

impl Scrubber {
    /// Collects the paths to hide. Those of a variable become `$NAME`, the home directory `~`, and the current directory `.`.
    pub fn new() -> Self {
        let mut paths = Vec::new();
        for (name, value) in PATHS.into_iter().filter_map(|name| Some((name, hexrock_cache::variable(name)?))) {
            // FastRPC's lists have semicolons.
            let parts = Vec::from_iter(value.to_string_lossy().split(';').flat_map(env::split_paths));
            paths.extend(parts.into_iter().chain([value]).map(|path| (path, format!("${name}"))));
        }
        paths.extend(env::home_dir().map(|home| (home, "~".into())));
        paths.extend(env::current_dir().map(|dir| (dir, ".".into())));
        let paths = paths.into_iter().map(|(path, name)| (path.to_string_lossy().into_owned(), name));
        let mut paths = Vec::from_iter(paths.filter(|(path, _)| path.len() >= MIN_PATH_BYTES));
        // The longest is replaced first, since a shorter one may be its start.
        paths.sort_by_key(|(path, _)| std::cmp::Reverse(path.len()));
        Self(paths)
    }

    /// Replaces the paths in every string of a value.
    pub fn apply(&self, value: Value) -> Value {
        match value {
            Value::String(text) => self.0.iter().fold(text, |text, (path, name)| text.replace(path, name)).into(),
            Value::Array(items) => items.into_iter().map(|item| self.apply(item)).collect(),
            Value::Object(fields) => fields.into_iter().map(|(key, value)| (key, self.apply(value))).collect(),
            other => other,
        }
    }
}
