//! `cargo xtask peer --socs`: whole models on every simulated Snapdragon, beside what others have measured on the devices.
//!
//! Simulating a whole model takes too long. So one layer and two are timed, and the difference counts for each further layer.

use super::tables;
use crate::plugin::Plugin;
use anyhow::Result;
use hexagon_socs::Chip;
use rayon::prelude::*;
use std::path::Path;

/// The tokens of a prompt. QAIRT's figures are for so many.
const PROMPT_TOKENS: usize = 128;
/// The cached positions that a generated token attends to.
const POSITIONS: usize = 512;

/// An SoC, and tokens a second in prefill and in decode as their source gives them. `docs/performance.md` names the sources.
type Published = (&'static str, [&'static str; 2]);

struct Model {
    title: &'static str,
    /// Its name in `measure.cpp`.
    shape: &'static str,
    layers: u32,
    /// The columns and the rows of its output head.
    head: [usize; 2],
    qairt: &'static [Published],
    c_backend: &'static [Published],
}

const MODELS: [Model; 2] = [
    Model {
        title: "Llama 3.2 1B",
        shape: "model",
        layers: 16,
        head: [2048, 128_256],
        qairt: &[
            ("qcs6490", ["-", "12"]),
            ("x-elite", ["2,112", "43.8"]),
            ("8-elite", ["3,216", "60.2"]),
            ("8-elite-gen5", ["4,604", "75.5"]),
        ],
        c_backend: &[("qcs6490", ["115", "9.6"]), ("8-elite", ["169", "51.5"])],
    },
    Model {
        title: "Qwen3 4B",
        shape: "qwen3-4b",
        layers: 36,
        head: [2560, 151_936],
        qairt: &[("x-elite", ["1,310", "21.8"]), ("8-elite", ["1,951", "24.9"]), ("8-elite-gen5", ["2,639", "28.8"])],
        c_backend: &[("x-elite", ["345", "12.5"]), ("8-elite", ["535", "18.1"])],
    },
];

/// The time of so many `layers`, from those of one and of two.
fn extrapolate([one, two]: [f64; 2], layers: u32) -> f64 {
    one + (two - one) * f64::from(layers - 1)
}

impl Model {
    /// Gives the model's modelled tokens a second in prefill and in decode, with Q4_0 weights. `program` is built from
    /// `measure.cpp`. Only one layer and two are simulated, and their difference counts for each further layer. The output
    /// head, in Q6_K, is timed apart and counts for one token in both.
    fn speeds(&self, program: &Path, backend: &Plugin) -> Result<[f64; 2]> {
        // The time of a workload, in microseconds.
        let time = |work: String| tables::micros_unchecked(program, backend, &work.parse()?);
        let [columns, rows] = self.head;
        let head = time(format!("q6_K:{columns}:{rows}:1"))?;
        let speed = |tokens: usize, positions: usize| {
            let of_layers = |layers: u32| time(format!("{}:q4_0:{layers}:{tokens}:{positions}", self.shape));
            let micros = extrapolate([of_layers(1)?, of_layers(2)?], self.layers) + head;
            anyhow::Ok(tokens as f64 * 1e6 / micros)
        };
        Ok([speed(PROMPT_TOKENS, PROMPT_TOKENS)?, speed(1, POSITIONS)?])
    }
}

/// A whole number, with a comma before its last three digits.
fn with_comma(value: f64) -> String {
    let whole = value.round() as u64;
    if whole < 1000 { whole.to_string() } else { format!("{},{:03}", whole / 1000, whole % 1000) }
}

/// Prints a table for each model, with our modelled speeds on each SoC beside those published for QAIRT, Qualcomm's own
/// runtime, and for the C backend. `program` is built from `measure.cpp`, and `on_any_soc` is our backend with all its DSP
/// libraries.
pub fn print(program: &Path, on_any_soc: &Plugin) -> Result<()> {
    for model in &MODELS {
        let row = |chip: &Chip| {
            let title = chip.soc().title;
            let soc = chip.own_name();
            let [prefill, decode] = model.speeds(program, &on_any_soc.on_soc(soc))?;
            let cells = |all: &[Published]| all.iter().find(|row| row.0 == soc).map_or(["-"; 2], |row| row.1);
            let [qairt_prefill, qairt_decode] = cells(model.qairt);
            let [c_prefill, c_decode] = cells(model.c_backend);
            let prefill = with_comma(prefill);
            Ok(format!(
                "| {title} | {prefill} | {qairt_prefill} | {c_prefill} | {decode:.1} | {qairt_decode} | {c_decode} |"
            ))
        };
        let rows = Vec::from_iter(Chip::sold()).par_iter().map(row).collect::<Result<Vec<_>>>()?;
        println!(
            "| {} | Prefill: ours, modelled | QAIRT, measured | C, measured | Decode: ours, modelled | QAIRT, measured | C, measured |",
            model.title
        );
        println!("|---|{}\n{}\n", "---:|".repeat(6), rows.join("\n"));
    }
    println!("Tokens a second, for a prompt of {PROMPT_TOKENS} and for one more over {POSITIONS} positions.");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_published_figure_has_a_row() {
        for (soc, _) in MODELS.iter().flat_map(|model| model.qairt.iter().chain(model.c_backend)) {
            assert!(Chip::sold().any(|chip| chip.own_name() == *soc), "{soc}");
        }
    }

    #[test]
    fn what_only_the_first_layer_costs_counts_once() {
        assert_eq!(extrapolate([130.0, 230.0], 16), 30.0 + 16.0 * 100.0);
        assert_eq!([999.4, 999.6, 12_045.0].map(with_comma), ["999", "1,000", "12,045"]);
    }
}
