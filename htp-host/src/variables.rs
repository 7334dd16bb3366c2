//! Reads settings from the `GGML_HEXAGON_*` environment variables, by a table with a row for each.

use crate::Error;
use std::ffi::OsString;

/// What the name of every variable starts with.
pub const PREFIX: &str = "GGML_HEXAGON_";

/// An environment variable that changes some settings `T`.
pub struct Variable<T> {
    /// What follows [`PREFIX`].
    pub name: &'static str,
    /// What a value must be, in the words of the error.
    pub expected: &'static str,
    /// Changes the settings by a trimmed value, or gives `None` if that is malformed.
    pub apply: fn(&mut T, &str) -> Option<()>,
}

/// The value of the variable whose name is [`PREFIX`] and then `name`. An empty one counts as not set.
pub fn from_env(name: &str) -> Option<OsString> {
    std::env::var_os(format!("{PREFIX}{name}")).filter(|value| !value.is_empty())
}

/// Applies each variable of a table that `lookup` has a value for. It fails at the first that is malformed.
///
/// `lookup` is [`from_env`], or something that stands in for it.
pub fn apply<T>(
    table: &[Variable<T>],
    settings: &mut T,
    lookup: impl Fn(&str) -> Option<OsString>,
) -> Result<(), Error> {
    for Variable { name, expected, apply } in table {
        let Some(value) = lookup(name).filter(|value| !value.is_empty()) else { continue };
        if value.to_str().and_then(|text| apply(settings, text.trim())).is_none() {
            return Err(Error::Invalid(format!("{PREFIX}{name} is {value:?}; it must be {expected}")));
        }
    }
    Ok(())
}

/// Reads a number, of which any but 0 means on.
pub fn parse_switch(text: &str) -> Option<bool> {
    Some(text.parse::<u32>().ok()? > 0)
}

/// Reads a size, which is a number with `K`, `M` or `G`, and gives it in bytes. A bare number is in MiB.
pub fn parse_size(text: &str) -> Option<u64> {
    const KIB: u64 = 1 << 10;
    const MIB: u64 = 1 << 20;
    const GIB: u64 = 1 << 30;
    let units = [(['K', 'k'], KIB), (['M', 'm'], MIB), (['G', 'g'], GIB)];
    let suffixed = units.into_iter().find_map(|(suffix, unit)| Some((text.strip_suffix(suffix)?, unit)));
    let (number, unit) = suffixed.unwrap_or((text, MIB));
    number.parse::<u64>().ok()?.checked_mul(unit)
}
