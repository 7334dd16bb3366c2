//! The Snapdragons that the Hexagon simulator models: their units, the software around them, and what things cost.
//!
//! To add one, add a row to `table.rs`. The simulator, `hexrock --target` and `cargo xtask` all read that table. It is a
//! crate of its own so that they can do so without building the simulator.

mod chip;
mod platform;
mod table;
mod timing;

use std::fmt::{self, Display};
use std::str::FromStr;

pub use chip::Soc;
pub use platform::{Platform, Queues};
pub use table::Chip;
pub use timing::{HmxTiming, IssueTiming, Timing};

/// A name or a variable that is not understood. The text says what would be.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BadSetting(String);

impl Display for BadSetting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for BadSetting {}

/// The value of `HEXROCK_SIM` with that suffix, if it is set and not empty.
pub fn variable<T: FromStr<Err: Display>>(suffix: &str) -> Result<Option<T>, BadSetting> {
    let name = format!("HEXROCK_SIM{suffix}");
    let Some(value) = std::env::var_os(&name).filter(|value| !value.is_empty()) else { return Ok(None) };
    let text = value.to_str().ok_or_else(|| BadSetting(format!("{name} is not UTF-8")))?;
    text.parse().map(Some).map_err(|error| BadSetting(format!("{name}={text}: {error}")))
}

/// Likewise for a variable that is 0 for off, and any other number for on.
pub fn switch(suffix: &str, default: bool) -> Result<bool, BadSetting> {
    Ok(variable::<u32>(suffix)?.map_or(default, |value| value != 0))
}
