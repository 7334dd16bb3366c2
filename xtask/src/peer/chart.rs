//! The speed-ups as a bar chart.

use htp_linker::Arch;
use std::fmt::Write;

// Lengths are in pixels.
/// Where the bars start. The labels are to the left of that.
const LEFT: f64 = 170.0;
/// The length of a bar for the C backend's own speed.
const PIXELS_PER_RATIO: f64 = 170.0;
const BAR_HEIGHT: usize = 6;
/// The space between the groups of bars.
const GROUP_GAP: usize = 5;
/// Where the first group starts, below the title and the scale.
const TOP: usize = 42;
const BOTTOM_MARGIN: usize = 8;
/// From the top of a group to the baseline of its text.
const BASELINE: usize = 10;
/// The room for the numbers, to the right of the bars.
const NUMBERS_WIDTH: f64 = 110.0;
/// The spaces between the bars and the text on either side.
const LABEL_GAP: f64 = 6.0;
const NUMBERS_GAP: f64 = 8.0;
const LEGEND_LEFT: usize = 330;
const LEGEND_PITCH: usize = 50;
/// Longer bars are cut off, and keep their number.
const MAX_RATIO: f64 = 3.0;
/// Where a bar of that ratio ends.
const RIGHT: f64 = LEFT + MAX_RATIO * PIXELS_PER_RATIO;
const COLOURS: [&str; 4] = ["#d9822b", "#2b6cb0", "#2f855a", "#805ad5"];

fn colour(series: usize) -> &'static str {
    COLOURS[series % COLOURS.len()]
}

/// Draws a bar chart of speed-ups over the C backend, as the text of an SVG file. A series is a Hexagon version, with each
/// workload's name and speed-up. Each workload of the first series gets a group of bars, with one bar for each series.
/// All positions and lengths are in pixels.
pub fn draw(series: &[(Arch, Vec<(String, f64)>)]) -> String {
    let works = series.first().map_or(&[][..], |(_, works)| works);
    let pitch = BAR_HEIGHT * series.len() + GROUP_GAP;
    let width = RIGHT + NUMBERS_WIDTH;
    let height = TOP + pitch * works.len() + BOTTOM_MARGIN;

    // The title and the legend.
    let mut svg = format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="11">"#
    );
    svg += "\n<rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n<text x=\"4\" y=\"16\">Speed as a multiple of the C backend's (modelled)</text>\n";
    for (index, (arch, _)) in series.iter().enumerate() {
        let x = LEGEND_LEFT + LEGEND_PITCH * index;
        _ = writeln!(svg, r#"<text x="{x}" y="16" fill="{}">■ {arch}</text>"#, colour(index));
    }

    for (row, (work, _)) in works.iter().enumerate() {
        let ratio_in =
            |works: &[(String, f64)]| works.iter().find(|(name, _)| name == work).map_or(0.0, |&(_, ratio)| ratio);
        let ratios = Vec::from_iter(series.iter().map(|(_, works)| ratio_in(works)));
        draw_group(&mut svg, TOP + row * pitch, work, &ratios);
    }

    // The scale comes last, so that its lines lie over the bars.
    for times in 1..=MAX_RATIO as u32 {
        let x = LEFT + f64::from(times) * PIXELS_PER_RATIO;
        _ = writeln!(
            svg,
            r#"<path d="M{x} 38V{height}" stroke="gray"/><text x="{x}" y="34" text-anchor="middle">{times}×</text>"#
        );
    }
    svg + "</svg>\n"
}

/// Appends one workload's part of the chart, from `top` pixels down: its name on the left, a bar for each of its speed-ups in
/// `ratios`, and their numbers on the right.
fn draw_group(svg: &mut String, top: usize, work: &str, ratios: &[f64]) {
    let baseline = top + BASELINE;
    let label = work.replace('&', "&amp;").replace('<', "&lt;");
    _ = write!(svg, r#"<text x="{}" y="{baseline}" text-anchor="end">{label}</text>"#, LEFT - LABEL_GAP);
    for (index, ratio) in ratios.iter().enumerate() {
        let y = top + index * BAR_HEIGHT;
        let length = ratio.min(MAX_RATIO) * PIXELS_PER_RATIO;
        let fill = colour(index);
        _ = write!(svg, r#"<rect x="{LEFT}" y="{y}" width="{length:.0}" height="{BAR_HEIGHT}" fill="{fill}"/>"#);
    }
    let numbers = Vec::from_iter(ratios.iter().map(|ratio| format!("{ratio:.2}"))).join(", ");
    _ = writeln!(svg, r#"<text x="{}" y="{baseline}">{numbers}</text>"#, RIGHT + NUMBERS_GAP);
}
