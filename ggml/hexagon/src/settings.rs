//! The `GGML_HEXAGON_*` variables that concern ggml. Those of a session are in `htp_host::Options`.

use ggml_backend::{Op, Refusal, Tensor};
use htp_host::variables::{self, PREFIX, Variable, parse_size, parse_switch};
use htp_host::{Buffer, Error, Fusions};
use regex_lite::{Regex, RegexBuilder};

/// Variables of llama.cpp's own backend that have nothing to act on here.
const WITHOUT_MEANING: [&str; 12] = [
    "AR_SCATTER",
    "DMA64",
    "ETM",
    "FA_SPLIT",
    "LI_SELECT",
    "OPLOWER",
    "OPPOLL",
    "OPSTAGE",
    "OPTRACE",
    "RT_REPACK",
    "SSM_SELECT",
    "USE_HMX",
];

/// The default of [`Limits::buffer`].
const BUFFER_BYTES: usize = 128 << 20;
/// The least that it may be set to.
const MIN_BUFFER_BYTES: u64 = 1 << 20;

/// What ggml is told about buffers.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The size at which ggml starts another buffer. Each is mapped whole into the DSP's 32-bit address space, so a
    /// model that does not fit there is remapped in pieces of this size.
    pub buffer: usize,
    /// The memory that each device reports, or 0 for its share of the system's.
    pub reported: usize,
    /// Whether a buffer type for host memory is offered.
    pub host_buffers: bool,
}

/// The settings of the backend.
pub struct Settings {
    pub limits: Limits,
    pub verbose: bool,
    /// Whether the NPUs do the all-reduce of a tensor split.
    pub all_reduce: bool,
    pub fusions: Fusions,
    /// Ops whose names match are declined.
    filter: Option<Regex>,
    /// Whether `GATED_DELTA_NET` is taken.
    delta_net: bool,
}

const VARIABLES: &[Variable<Settings>] = &[
    Variable {
        name: "AR_SELECT",
        expected: "0 (copies by the CPU), 1 or 2",
        apply: |settings, text| parse_selection(text).map(|on| settings.all_reduce = on),
    },
    Variable {
        name: "VERBOSE",
        expected: "a number",
        apply: |settings, text| parse_switch(text).map(|on| settings.verbose = on),
    },
    Variable {
        name: "HOSTBUF",
        expected: "0 or 1",
        apply: |settings, text| parse_switch(text).map(|on| settings.limits.host_buffers = on),
    },
    Variable {
        name: "GDN_SELECT",
        expected: "0 (CPU), 1 or 2",
        apply: |settings, text| parse_selection(text).map(|on| settings.delta_net = on),
    },
    Variable {
        name: "OPFUSION",
        expected: "0 (none), 1 (all) or a mask",
        apply: |settings, text| parse_fusions(text).map(|fusions| settings.fusions = fusions),
    },
    Variable {
        name: "OPFILTER",
        expected: "a regular expression",
        apply: |settings, text| parse_filter(text).map(|filter| settings.filter = Some(filter)),
    },
    Variable {
        name: "MBUF",
        expected: "up to three sizes such as 512M,1G,0, the first two from 1M to under 2G",
        apply: |settings, text| set_sizes(&mut settings.limits, text),
    },
];

/// Reads a choice of implementation. Here 1 and 2 both mean the NPU, and 0 the CPU.
fn parse_selection(text: &str) -> Option<bool> {
    match text.parse::<u32>().ok()? {
        0 => Some(false),
        1 | 2 => Some(true),
        _ => None,
    }
}

/// Reads a mask of fusions, in decimal or in hexadecimal. 1 stands for all of them.
fn parse_fusions(text: &str) -> Option<Fusions> {
    let mask = match text.strip_prefix("0x") {
        Some(hex) => u32::from_str_radix(hex, 16).ok()?,
        None => text.parse().ok()?,
    };
    Some(if mask == 1 { Fusions::ALL } else { Fusions(mask) })
}

/// Makes an expression that must match a whole name, in any case.
fn parse_filter(text: &str) -> Option<Regex> {
    // It must be valid by itself, or one such as `a)|(b` would break out of the group.
    Regex::new(text).ok()?;
    RegexBuilder::new(&format!("^(?:{text})$")).case_insensitive(true).build().ok()
}

/// Reads `GGML_HEXAGON_MBUF` into `limits`. It has up to three sizes: the limit for buffers, another for those of weights, and
/// the memory to report.
///
/// It gives `None` if they are malformed or out of range. Without the third, the memory is 0, which stands for the device's
/// share of the system's.
fn set_sizes(limits: &mut Limits, text: &str) -> Option<()> {
    let sizes: Vec<u64> = text.split(',').map(|size| parse_size(size.trim())).collect::<Option<_>>()?;
    let (buffers, reported) = sizes.split_at(sizes.len().min(2));
    let allowed = MIN_BUFFER_BYTES..=Buffer::MAX_BYTES as u64;
    if reported.len() > 1 || !buffers.iter().all(|size| allowed.contains(size)) {
        return None;
    }
    // ggml asks for one limit, and so gets the one for weights if that is given.
    limits.buffer = *buffers.last()? as usize;
    limits.reported = reported.first().copied().unwrap_or(0).try_into().ok()?;
    Some(())
}

impl Settings {
    pub fn from_env() -> Result<Self, Error> {
        let trimmed = |name: &str| Some(variables::from_env(name)?.to_string_lossy().trim().to_owned());
        let (settings, warnings) = Self::read(trimmed)?;
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(settings)
    }

    /// Reads the `GGML_HEXAGON_*` variables through `lookup`, which takes a name without its prefix. It also gives the warnings
    /// to log.
    fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<(Self, Vec<String>), Error> {
        let lookup = |name: &str| lookup(name).filter(|value| !value.is_empty());
        // The defaults. With `reported` at 0, a device tells ggml its share of the system's memory. No op is declined by its
        // name (`filter`), and `GATED_DELTA_NET` is taken (`delta_net`).
        let limits = Limits { buffer: BUFFER_BYTES, reported: 0, host_buffers: true };
        let mut settings =
            Self { limits, all_reduce: true, verbose: false, fusions: Fusions::ALL, filter: None, delta_net: true };
        variables::apply(VARIABLES, &mut settings, |name| lookup(name).map(Into::into))?;
        let ignored = WITHOUT_MEANING.into_iter().filter(|name| lookup(name).is_some());
        let warnings =
            ignored.map(|name| format!("{PREFIX}{name} has no meaning in this backend, and is ignored")).collect();
        Ok((settings, warnings))
    }

    /// Declines what the user has turned off.
    pub fn admit(&self, node: Tensor) -> Result<(), Refusal> {
        if self.filter.as_ref().is_some_and(|filter| filter.is_match(node.op_name())) {
            return Err("GGML_HEXAGON_OPFILTER matches it".into());
        }
        if node.op() == Op::GATED_DELTA_NET && !self.delta_net {
            return Err("it is turned off (GGML_HEXAGON_GDN_SELECT=0)".into());
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, &str)]) -> Result<(Settings, Vec<String>), Error> {
        Settings::read(|name| variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.to_string()))
    }

    #[test]
    fn a_malformed_value_is_named() {
        let mut cases = vec![("OPFILTER", "ADD)|(MUL"), ("MBUF", "1G,4G"), ("MBUF", "1G,1G,0,0"), ("GDN_SELECT", "3")];
        cases.extend(VARIABLES.iter().map(|variable| (variable.name, "(x")));
        for (name, value) in cases {
            let message = read(&[(name, value)]).err().expect(name).to_string();
            assert!(message.contains(&format!("GGML_HEXAGON_{name} is {value:?}")), "{message}");
        }
    }

    #[test]
    fn a_variable_without_meaning_gets_one_warning() {
        assert!(read(&[("OPFUSION", "1"), ("ETM", "")]).unwrap().1.is_empty());
        for name in WITHOUT_MEANING.into_iter() {
            let (_, warnings) = read(&[(name, "1")]).unwrap();
            assert!(matches!(&warnings[..], [warning] if warning.contains(name)), "{warnings:?}");
        }
    }

    #[test]
    fn values_mean_what_they_do_in_llama_cpp() {
        let (settings, _) = read(&[("OPFUSION", "12"), ("MBUF", "256M, 512,16G"), ("OPFILTER", "add|mul_.*")]).unwrap();
        assert!(
            settings.fusions.contains(htp_host::Fusion::NormWeight)
                && settings.fusions.contains(htp_host::Fusion::ProductAdd)
                && !settings.fusions.contains(htp_host::Fusion::Gate)
        );
        assert_eq!((settings.limits.buffer, settings.limits.reported), (512 << 20, 16 << 30));
        let filter = settings.filter.unwrap();
        assert_eq!(["ADD", "ADD_ID", "MUL_MAT", "MUL"].map(|name| filter.is_match(name)), [true, false, true, false]);
    }
}
