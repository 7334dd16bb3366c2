//! The `GGML_HEXAGON_*` variables that concern ggml. Those of a session are in `htp_host::Options`.

use ggml_backend::{Op, Refusal, Tensor};
use htp_host::Fusions;
use htp_host::{Buffer, Error, parse_size};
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

/// What ggml is told about buffers.
#[derive(Clone, Copy)]
pub struct Limits {
    /// The size at which ggml starts another buffer. Each is mapped whole into the DSP's 32-bit address space, so a
    /// model that does not fit there is remapped in pieces of this size.
    pub buffer: usize,
    /// The memory that each device reports, or 0 for its share of the system's.
    pub reported: usize,
    pub host_buffers: bool,
}

pub struct Settings {
    pub limits: Limits,
    pub verbose: bool,
    /// Whether the NPUs do the all-reduce of a tensor split.
    pub all_reduce: bool,
    pub fusions: Fusions,
    filter: Option<Regex>,
    delta_net: bool,
}

type Apply = fn(&mut Settings, &str) -> Option<()>;

const VARIABLES: [(&str, &str, Apply); 7] = [
    ("AR_SELECT", "0 (copies by the CPU), 1 or 2", |settings, text| {
        text.parse::<u32>().ok().filter(|&choice| choice <= 2).map(|choice| settings.all_reduce = choice > 0)
    }),
    ("VERBOSE", "a number", |settings, text| text.parse::<u32>().ok().map(|level| settings.verbose = level > 0)),
    ("HOSTBUF", "0 or 1", |settings, text| text.parse::<u32>().ok().map(|on| settings.limits.host_buffers = on > 0)),
    ("GDN_SELECT", "0 (CPU), 1 or 2", |settings, text| {
        text.parse::<u32>().ok().filter(|&choice| choice <= 2).map(|choice| settings.delta_net = choice > 0)
    }),
    ("OPFUSION", "0 (none), 1 (all) or a mask", |settings, text| {
        let mask = text.strip_prefix("0x").map_or_else(|| text.parse(), |hex| u32::from_str_radix(hex, 16));
        mask.ok().map(|mask| settings.fusions = if mask == 1 { Fusions::ALL } else { Fusions(mask) })
    }),
    ("OPFILTER", "a regular expression", |settings, text| {
        Regex::new(text).ok()?;
        RegexBuilder::new(&format!("^(?:{text})$"))
            .case_insensitive(true)
            .build()
            .ok()
            .map(|filter| settings.filter = Some(filter))
    }),
    ("MBUF", "up to three sizes such as 512M,1G,0, the first two from 1M to under 2G", |settings, text| {
        let sizes: Vec<_> = text.split(',').map(|size| parse_size(size.trim())).collect::<Option<_>>()?;
        let (buffers, reported) = sizes.split_at(sizes.len().min(2));
        let valid =
            reported.len() <= 1 && buffers.iter().all(|size| (1 << 20..=Buffer::MAX_BYTES as u64).contains(size));
        // ggml asks for one limit, and so gets the one for weights.
        settings.limits.buffer = *buffers.last().filter(|_| valid)? as usize;
        reported.first().map_or(Ok(0), |&bytes| bytes.try_into()).ok().map(|bytes| settings.limits.reported = bytes)
    }),
];

impl Settings {
    pub fn from_env() -> Result<Self, Error> {
        let variable = |name: &str| std::env::var_os(format!("GGML_HEXAGON_{name}"));
        let (settings, warnings) = Self::read(|name| Some(variable(name)?.to_string_lossy().trim().to_owned()))?;
        warnings.iter().for_each(|warning| log::warn!("{warning}"));
        Ok(settings)
    }

    fn read(lookup: impl Fn(&str) -> Option<String>) -> Result<(Self, Vec<String>), Error> {
        let lookup = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let limits = Limits { buffer: 128 << 20, reported: 0, host_buffers: true };
        let mut settings =
            Self { limits, all_reduce: true, verbose: false, fusions: Fusions::ALL, filter: None, delta_net: true };
        for (name, expected, apply) in VARIABLES {
            if let Some(value) = lookup(name).filter(|value| apply(&mut settings, value).is_none()) {
                return Err(Error::Invalid(format!("GGML_HEXAGON_{name} is {value:?}; it must be {expected}")));
            }
        }
        let ignored = WITHOUT_MEANING.into_iter().filter(|name| lookup(name).is_some());
        let warnings =
            ignored.map(|name| format!("GGML_HEXAGON_{name} has no meaning in this backend, and is ignored")).collect();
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
        cases.extend(VARIABLES.map(|(name, ..)| (name, "(x")));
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
