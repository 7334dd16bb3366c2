//! `GGML_HEXAGON_DEVICES`: which ggml devices there are, and the NPUs of each.

use htp_host::{Error, variables};
use std::collections::BTreeSet;

const MAX_DEVICES: usize = 16;
/// NPUs and processes are numbered below this.
const MAX_NUMBER: u32 = 16;

/// One device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub name: String,
    pub npus: Vec<u32>,
    /// Which DSP process it has on each of them. It only tells them apart: the driver numbers its own.
    pub process: u32,
}

impl Entry {
    /// Whether some NPU is in both.
    pub fn shares_an_npu(&self, other: &Self) -> bool {
        self.npus.iter().any(|npu| other.npus.contains(npu))
    }

    /// Whether the two have one name, or one process on some NPU.
    fn clashes_with(&self, other: &Self) -> bool {
        self.name == other.name || (self.process == other.process && self.shares_an_npu(other))
    }
}

/// A list of devices. The default is `HTP0` alone.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Devices {
    pub(crate) entries: Vec<Entry>,
    /// To be logged when they are opened.
    warnings: Vec<String>,
}

impl Default for Devices {
    fn default() -> Self {
        Self { entries: vec![Entry { name: "HTP0".into(), npus: vec![0], process: 0 }], warnings: Vec::new() }
    }
}

impl Devices {
    /// Reads `GGML_HEXAGON_DEVICES`, or else its old name `GGML_HEXAGON_NDEV`. With neither, it gives the default.
    pub fn from_env() -> Result<Self, Error> {
        let new = variables::from_env("DEVICES");
        let old = variables::from_env("NDEV");
        let mut devices = match new.as_ref().or(old.as_ref()) {
            Some(text) => Self::parse(&text.to_string_lossy())?,
            None => Self::default(),
        };
        if old.is_some() {
            devices.warnings.push("GGML_HEXAGON_NDEV is the old name of GGML_HEXAGON_DEVICES".into());
        }
        Ok(devices)
    }

    /// Reads a count of processes on the first NPU, or a list such as `HTP0:0,HTP0:1` or `HTP0[0-1],HTP1[2-3]`.
    ///
    /// An entry that is malformed, or repeats a name or a process, is skipped with a warning. It is an error if none is left.
    pub fn parse(text: &str) -> Result<Self, Error> {
        if let Ok(count) = text.trim().parse::<u32>()
            && (1..=MAX_DEVICES as u32).contains(&count)
        {
            let entry = |process| Entry { name: format!("HTP{process}"), npus: vec![0], process };
            return Ok(Self { entries: (0..count).map(entry).collect(), warnings: Vec::new() });
        }

        // A comma within brackets separates NPUs, not devices.
        let mut in_brackets = false;
        let ends_entry = |letter| {
            in_brackets = letter == '[' || (in_brackets && letter != ']');
            letter == ',' && !in_brackets
        };
        let mut entries = Vec::<Entry>::new();
        let mut warnings = Vec::new();
        for item in text.split(ends_entry).map(str::trim) {
            let problem = match parse_entry(item) {
                None => "is not of a form such as HTP1, HTP0:1 or HTP0[0-1]",
                Some(entry) if entries.iter().any(|other| entry.clashes_with(other)) => {
                    "repeats an earlier one's process"
                }
                Some(_) if entries.len() == MAX_DEVICES => "is beyond the 16 devices that there can be",
                Some(entry) => {
                    entries.push(entry);
                    continue;
                }
            };
            warnings.push(format!("GGML_HEXAGON_DEVICES has {item:?}, which {problem}; it is skipped"));
        }
        if entries.is_empty() {
            return Err(Error::Invalid(format!(
                "GGML_HEXAGON_DEVICES is {text:?}; it must be a number from 1 to 16, or a list such as HTP0,HTP1 or HTP0[0-1]"
            )));
        }
        Ok(Self { entries, warnings })
    }

    /// How many NPUs a chip needs for them.
    pub fn npus(&self) -> u32 {
        self.named_npus().last().map_or(0, |last| last + 1)
    }

    /// The numbers of the NPUs that any of them runs on.
    pub fn named_npus(&self) -> BTreeSet<u32> {
        self.entries.iter().flat_map(|entry| &entry.npus).copied().collect()
    }

    /// What was amiss in the variables that they were read from, such as an entry that is skipped.
    pub fn warnings(&self) -> &[String] {
        &self.warnings
    }
}

/// Reads the number of an NPU or a process. It has digits only, and no sign.
fn parse_number(text: &str) -> Option<u32> {
    let digits = text.trim();
    if !digits.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    digits.parse().ok().filter(|&number| number < MAX_NUMBER)
}

/// Reads `HTP<npu>[:<process>]`, or `HTP<label>[<npus>[:<process>]]` whose outer brackets are literal. The process is 0 unless
/// it is given, and the name is the text without its spaces. It gives `None` if the text is malformed, or if any number in it
/// is `MAX_NUMBER` or more.
fn parse_entry(text: &str) -> Option<Entry> {
    let mut place = text.strip_prefix("HTP")?;
    let bracketed = place.split_once('[');
    if let Some((label, rest)) = bracketed {
        // The label must be a number, though it is only a part of the name.
        parse_number(label)?;
        place = rest.strip_suffix(']')?;
    }
    let (list, process) = place.split_once(':').unwrap_or((place, "0"));

    // Ranges are allowed only within brackets, and no NPU may be named twice.
    let mut npus = Vec::new();
    for item in list.split(',') {
        let (first, last) = match item.split_once('-') {
            Some(ends) if bracketed.is_some() => ends,
            _ => (item, item),
        };
        let range = parse_number(first)?..=parse_number(last)?;
        if range.is_empty() || npus.iter().any(|npu| range.contains(npu)) {
            return None;
        }
        npus.extend(range);
    }
    Some(Entry { name: text.split_whitespace().collect(), npus, process: parse_number(process)? })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn summary(text: &str) -> String {
        let devices = Devices::parse(text).unwrap();
        let entries = devices.entries.iter().map(|Entry { name, npus, process }| format!("{name}={npus:?}:{process}"));
        entries.chain(devices.warnings.iter().map(|_| "!".into())).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn every_documented_form_is_read() {
        for (text, expected) in [
            ("3", "HTP0=[0]:0 HTP1=[0]:1 HTP2=[0]:2"),
            ("HTP0:0,HTP0:1", "HTP0:0=[0]:0 HTP0:1=[0]:1"),
            ("HTP0:0, HTP1:0", "HTP0:0=[0]:0 HTP1:0=[1]:0"),
            ("HTP0,HTP1", "HTP0=[0]:0 HTP1=[1]:0"),
            ("HTP0[0-1]", "HTP0[0-1]=[0, 1]:0"),
            ("HTP0[0,1]", "HTP0[0,1]=[0, 1]:0"),
            ("HTP0[0-1],HTP1[2-3]", "HTP0[0-1]=[0, 1]:0 HTP1[2-3]=[2, 3]:0"),
            ("HTP0[0-1:0],HTP1[0-1:1]", "HTP0[0-1:0]=[0, 1]:0 HTP1[0-1:1]=[0, 1]:1"),
        ] {
            assert_eq!(summary(text), expected);
        }
    }

    #[test]
    fn a_bad_entry_is_skipped_with_a_warning() {
        for bad in [
            "",
            "GPU1",
            "HTP",
            "HTP1:",
            "HTP1-2",
            "HTP1[]",
            "HTP1[2-1]",
            "HTP1[1,1]",
            "HTP0:0",
            "HTP1[0-1]",
            "HTP99",
            "HTP1[1",
        ] {
            assert_eq!(summary(&format!("HTP0,{bad}")), "HTP0=[0]:0 !", "{bad}");
        }
        for text in ["0", "17", "-1", "é", "HTP0[0-4000000000]"] {
            assert!(Devices::parse(text).unwrap_err().to_string().contains(text));
        }
    }

    #[test]
    fn any_text_gives_distinct_processes_or_an_error() {
        let pieces =
            ["HTP", "HTP0", "HTP1", "0", "1", "3", "15", "99999999999", ",", ",", ":", "[", "]", "-", " ", "é", "\0"];
        let mut random = fastrand::Rng::with_seed(6);
        let mut several = 0;
        for _ in 0..100_000 {
            let text: String = (0..random.usize(..12)).map(|_| pieces[random.usize(..pieces.len())]).collect();
            let Ok(devices) = Devices::parse(&text) else { continue };
            let places = || devices.entries.iter().flat_map(|entry| entry.npus.iter().map(|npu| (*npu, entry.process)));
            assert!(
                devices.npus() <= MAX_NUMBER
                    && std::collections::BTreeSet::from_iter(places()).len() == places().count(),
                "{text:?}"
            );
            several += u32::from(places().count() > 1);
        }
        assert!(several > 100);
    }
}
