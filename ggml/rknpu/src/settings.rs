//! The `GGML_RKNPU_*` variables.

use rknpu_host::{Chip, Error, Layout, Options, Precision, Result};
use std::time::Duration;

/// The names of the precisions. In `w4a8`, 4-bit weights meet 8-bit activations.
pub const PRECISIONS: [(&str, Precision); 3] =
    [("fp16", Precision::Fp16), ("int8", Precision::Int8), ("w4a8", Precision::Int4)];

/// A precision's name among [`PRECISIONS`].
pub fn precision_name(precision: Precision) -> &'static str {
    PRECISIONS.iter().find(|known| known.1 == precision).map_or("", |known| known.0)
}

/// What goes to the NPU. A prefill's products with dense weights always do, with the ops between them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Placement {
    /// Also any other product, and attention, that the cost model finds quicker there.
    #[default]
    Auto,
    /// No others, but for a prefill's experts where that is quicker.
    Prefill,
    /// All that it can compute, but for attention on one token.
    Npu,
}

/// How the backend works.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Settings {
    /// The type of the resident weights.
    pub precision: Precision,
    /// Whether that holds even where the chip lacks it, or a model's copy does not fit in fp16. Otherwise int8 is taken then.
    pub keeps_precision: bool,
    /// Whether the CPU gets weights as their file has them, and not repacked.
    pub keeps_file_layout: bool,
    /// What the resident weights are packed for.
    pub layout: Layout,
    /// Which products go to the NPU.
    pub placement: Placement,
    /// How to open the device.
    pub options: Options,
}

/// Reads one variable into `setting`, if it is set.
fn read<T>(setting: &mut T, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<()> {
    if let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) {
        let refuse = || Error::Invalid(format!("{name} is {value:?}; it must be {expected}"));
        *setting = value.to_str().and_then(parse).ok_or_else(refuse)?;
    }
    Ok(())
}

/// Reads a variable that holds one of some names.
fn choose<T: Copy>(setting: &mut T, name: &str, choices: &[(&str, T)]) -> Result<()> {
    let names: Vec<_> = choices.iter().map(|choice| choice.0).collect();
    read(setting, name, &names.join(" or "), |text| {
        choices.iter().find(|choice| choice.0 == text).map(|choice| choice.1)
    })
}

impl Settings {
    /// The defaults, changed by the environment. A value that makes no sense is an error.
    pub fn from_env() -> Result<Self> {
        let mut settings = Self::default();
        // `None` leaves the precision to the chip and the memory.
        let mut precision = None;
        let precisions = PRECISIONS.iter().map(|&(name, precision)| (name, Some(precision))).chain([("auto", None)]);
        choose(&mut precision, "GGML_RKNPU_PRECISION", &Vec::from_iter(precisions))?;
        settings.set_precision(precision);
        let Self { keeps_file_layout, layout, placement, options, .. } = &mut settings;
        choose(keeps_file_layout, "GGML_RKNPU_REPACK", &[("0", true), ("1", false)])?;
        // For prefill the weights' depth is cut into slices, to leave room for many rows. For decode it is whole, up to a limit.
        choose(layout, "GGML_RKNPU_LAYOUT", &[("prefill", Layout::Prefill), ("decode", Layout::Decode)])?;
        // Beside a prefill's products, the NPU takes what the cost model finds quicker, next to nothing, or all that it can.
        let placements = [("auto", Placement::Auto), ("prefill", Placement::Prefill), ("npu", Placement::Npu)];
        choose(placement, "GGML_RKNPU_PLACEMENT", &placements)?;
        // The mask has a bit for each of up to three cores. `stages` is the most chunks into which rows are cut, so that the
        // host works on one while the NPU has another. The longest timeout is an hour.
        let up_to = |most: u32| move |text: &str| text.parse().ok().filter(|number| (1..=most).contains(number));
        read(&mut options.core_mask, "GGML_RKNPU_CORE_MASK", "from 1 to 7", up_to(7))?;
        read(&mut options.threads, "GGML_RKNPU_THREADS", "from 1 to 256", |text| Some(up_to(256)(text)? as usize))?;
        read(&mut options.stages, "GGML_RKNPU_STAGES", "from 1 to 16", |text| Some(up_to(16)(text)? as usize))?;
        let milliseconds = |text: &str| Some(Duration::from_millis(up_to(3_600_000)(text)?.into()));
        read(&mut options.timeout, "GGML_RKNPU_TIMEOUT_MS", "from 1 to 3600000", milliseconds)?;
        Ok(settings)
    }

    /// Fixes the precision, or leaves it to the chip and the memory.
    pub fn set_precision(&mut self, precision: Option<Precision>) {
        self.precision = precision.unwrap_or_default();
        self.keeps_precision = precision.is_some();
    }

    /// Fails if they fix a precision that a chip lacks.
    pub fn check(&self, chip: Chip) -> Result<()> {
        if self.keeps_precision { chip.require(self.precision) } else { Ok(()) }
    }
}
