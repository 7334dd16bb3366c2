//! Progress bars on standard error. They are drawn only on a terminal, and vanish when dropped.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::time::Duration;

/// A bar that counts steps.
pub fn steps(label: &str, total: usize) -> ProgressBar {
    bar(label, ProgressBar::new(total as u64), "{msg} [{bar:30}] {pos}/{len} {elapsed}")
}

/// A bar that counts bytes, of a total that may be unknown.
pub fn bytes(label: &str, total: Option<u64>) -> ProgressBar {
    let counter = total.map_or_else(ProgressBar::no_length, ProgressBar::new);
    bar(label, counter, "{msg} [{bar:30}] {bytes}/{total_bytes} {bytes_per_sec}")
}

/// Styles a bar by indicatif's `template`. On a terminal it is redrawn twice a second, even if nothing advances.
fn bar(label: &str, bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates above are valid").progress_chars("=> ");
    let bar = bar.with_style(style).with_message(label.to_owned()).with_finish(ProgressFinish::AndClear);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(500));
    }
    bar
}
