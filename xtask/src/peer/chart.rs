//! The speed-ups as a bar chart.

use htp_linker::Arch;
use std::fmt::Write;

// In pixels.
const LEFT: f64 = 170.0;
const UNIT: f64 = 170.0;
const BAR: usize = 6;
/// Longer bars are cut off, and keep their number.
const MOST: f64 = 3.0;
const COLOURS: [&str; 4] = ["#d9822b", "#2b6cb0", "#2f855a", "#805ad5"];

/// An SVG with a group of bars for each work that the first version has.
pub fn draw(series: &[(Arch, Vec<(String, f64)>)]) -> String {
    let (works, pitch) = (series.first().map_or(&[][..], |first| &first.1), BAR * series.len() + 5);
    let (width, height) = (LEFT + MOST * UNIT + 110.0, 50 + pitch * works.len());
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="11">"#
    );
    svg += "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n<text x=\"4\" y=\"16\">Speed as a multiple of the C backend's (modelled)</text>\n";
    for (index, (arch, _)) in series.iter().enumerate() {
        _ = writeln!(svg, r#"<text x="{}" y="16" fill="{}">■ {arch}</text>"#, 330 + 50 * index, COLOURS[index % 4]);
    }
    for (row, (work, _)) in works.iter().enumerate() {
        let (top, label) = (42 + row * pitch, work.replace('&', "&amp;").replace('<', "&lt;"));
        let ratios = Vec::from_iter(
            series.iter().map(|(_, all)| all.iter().find(|entry| entry.0 == *work).map_or(0.0, |entry| entry.1)),
        );
        _ = write!(svg, r#"<text x="{}" y="{}" text-anchor="end">{label}</text>"#, LEFT - 6.0, top + 10);
        for (index, ratio) in ratios.iter().enumerate() {
            let (y, length) = (top + index * BAR, ratio.min(MOST) * UNIT);
            _ = write!(
                svg,
                r#"<rect x="{LEFT}" y="{y}" width="{length:.0}" height="{BAR}" fill="{}"/>"#,
                COLOURS[index % 4]
            );
        }
        let numbers = Vec::from_iter(ratios.iter().map(|ratio| format!("{ratio:.2}"))).join(", ");
        _ = writeln!(svg, r#"<text x="{}" y="{}">{numbers}</text>"#, LEFT + MOST * UNIT + 8.0, top + 10);
    }
    for times in 1..=MOST as u32 {
        let x = LEFT + f64::from(times) * UNIT;
        _ = writeln!(
            svg,
            r#"<path d="M{x} 38V{height}" stroke="gray"/><text x="{x}" y="34" text-anchor="middle">{times}×</text>"#
        );
    }
    svg + "</svg>\n"
}
