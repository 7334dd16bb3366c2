//! Writes a scheduled loop as a Rust function of one `asm!`. `htp-kernels/src/hvx/loops.rs` describes its arguments.

use crate::graph::{Graph, Home, Stream, Value};
use crate::schedule::Schedule;
use std::collections::BTreeSet;

// The registers of the arguments. The last two serve other ends once the loop is set up.
const WEIGHTS: usize = 8;
pub const ROWS: usize = 9;
const OUTPUT: usize = 11;
const STEPS: usize = 12;
const STRIPES: usize = 13;
const PITCH: usize = 10;
const TABLE: usize = 14;

fn instruction(graph: &Graph, schedule: &Schedule, index: usize) -> String {
    let (node, pinned, results) = (&graph.nodes[index], &schedule.registers.pinned, &schedule.registers.results);
    let name = |value: Value| match value {
        Value::Node(input, half) => {
            let (low, home) = (results[input], graph.nodes[input].home);
            let file = if matches!(home, Home::Scalar | Home::ScalarPair) { 'r' } else { 'v' };
            match (home, half) {
                (Home::ScalarPair | Home::VectorPair, None) => format!("{file}{}:{low}", low + 1),
                _ => format!("{file}{}", low + half.unwrap_or(0)),
            }
        }
        Value::Number(number) => format!("r{}", find(&pinned.numbers, number)),
        constant => format!("v{}", find(&pinned.vectors, constant)),
    };
    let mut text = node.text.replace("{d}", &name(Value::Node(index, None)));
    for (position, &operand) in node.operands.iter().enumerate() {
        text = text
            .replace(&format!("{{{position}}}"), &name(operand))
            .replace(&format!("{{-{position}}}"), &name(operand)[1..]);
    }
    node.pointer.map_or(text.clone(), |pointer| text.replace("{p}", &format!("r{}", find(&pinned.pointers, pointer))))
}

fn find<T: PartialEq>(pinned: &[(T, usize)], wanted: T) -> usize {
    pinned.iter().find(|(known, _)| *known == wanted).expect("it is pinned").1
}

fn packet(instructions: &[String]) -> String {
    format!("{{ {} }}", if instructions.is_empty() { "nop".into() } else { instructions.join("; ") })
}

/// Loads the constants and points the pointers. Gives the halfwords of the tables too.
fn set_up(schedule: &Schedule, lines: &mut Vec<String>) -> Vec<[u16; 64]> {
    let (pinned, mut tables) = (&schedule.registers.pinned, Vec::new());
    for &(value, register) in &pinned.vectors {
        match value {
            Value::Splat(word) => lines.extend([format!("r0=##{word}"), format!("v{register}=vsplat(r0)")]),
            Value::Table(entries, apart) => {
                tables.push(std::array::from_fn(|index| entries[index / apart % entries.len()]));
                lines.push(format!("v{register}=vmem(r{TABLE}++#1)"));
            }
            _ => {}
        }
    }
    let numbers = Vec::from_iter(pinned.numbers.iter().map(|(number, register)| format!("r{register}=#{number}")));
    lines.extend(numbers.chunks(4).map(packet));
    lines.extend(pinned.pointers.iter().map(|&((stream, offset), register)| match stream {
        Stream::Weights(0) => format!("r{register}=add(r{WEIGHTS},#{offset})"),
        Stream::Weights(_) => format!("r{register}=add(r{WEIGHTS},add(r{PITCH},##{offset}))"),
        Stream::Output => format!("r{register}=add(r{OUTPUT},#{offset})"),
        Stream::Row(_) => format!("{{ r{register}=r{ROWS}; r{ROWS}=add(r{ROWS},r{PITCH}) }}"),
    }));
    tables
}

/// One stripe. The first pass starts alone and joins the loop in its middle, and the last one ends alone.
fn stripe(graph: &Graph, schedule: &Schedule, lines: &mut Vec<String>) {
    let (period, times) = (schedule.period, &schedule.times);
    let overlap = times.iter().max().map_or(0, |last| (last + 1).saturating_sub(period));
    let at = |wanted: &[usize]| {
        let nodes = (0..times.len()).filter(|index| wanted.contains(&times[*index]));
        Vec::from_iter(nodes.map(|index| instruction(graph, schedule, index)))
    };
    let alone = |first: usize| {
        (first..first + overlap).map(|time| at(&[time])).filter(|all| !all.is_empty()).map(|all| packet(&all))
    };
    let totals = &schedule.registers.pinned.vectors[..graph.totals];
    let start = totals
        .iter()
        .map(|(_, total)| format!("v{total}=vxor(v{total},v{total})"))
        .chain([format!("loop0(3f,r{STEPS})")]);
    lines.extend(Vec::from_iter(start).chunks(3).map(packet));
    lines.extend(alone(0).chain((overlap > 0).then(|| "jump 4f".into())));
    lines.push("3:".into());
    for time in 0..period {
        lines.extend((time == overlap).then(|| "4:".into()));
        lines.push(packet(&at(&[time, time + period])) + if time + 1 == period { ":endloop0" } else { "" });
    }
    lines.extend(alone(period));
}

pub fn function(name: &str, graph: &Graph, schedule: &Schedule) -> String {
    let (pinned, results) = (&schedule.registers.pinned, &schedule.registers.results);
    let loaded = graph
        .nodes
        .iter()
        .zip(results)
        .filter(|(node, _)| matches!(node.home, Home::Scalar | Home::ScalarPair))
        .map(|(_, &low)| low);
    let saved = BTreeSet::from_iter(
        loaded.chain(pinned.scalars()).filter(|register| (16..28).contains(register)).map(|register| register & !1),
    );
    let frame = |access: fn(String, String) -> String| {
        let all = saved
            .iter()
            .zip((0..).step_by(8))
            .map(|(low, at)| access(format!("r{}:{low}", low + 1), format!("memd(r29+#{at})")));
        Vec::from_iter(Vec::from_iter(all).chunks(2).map(packet))
    };
    let mut lines = vec![format!("r29=add(r29,#-{})", 8 * saved.len())];
    lines.extend(frame(|pair, place| format!("{place}={pair}")));
    if graph.nodes.iter().any(|node| node.text.contains("++m0")) {
        lines.extend([format!("r0=#{}", graph.pointers[0].1), "m0=r0".into()]);
    }
    let tables = set_up(schedule, &mut lines);

    let totals = &pinned.vectors[..graph.totals];
    lines.extend([format!("{{ r{PITCH}=asl(r{STRIPES},#7); loop1(2f,r{STRIPES}) }}"), "2:".into()]);
    stripe(graph, schedule, &mut lines);
    let advance = format!("r{OUTPUT}=add(r{OUTPUT},#128)");
    for (index, (_, total)) in totals.iter().enumerate() {
        if graph.stores_tiles() {
            lines.push(packet(&[format!("vmem(r{ROWS}+#{})=v{total}", crate::requantise::SUM)]));
            continue;
        }
        let row = graph.pointers.iter().find(|((stream, _), _)| *stream == Stream::Row(index));
        let rewind = row.map(|&(row, bytes)| format!("r{}-=mpyi(r{STEPS},##{bytes})", find(&pinned.pointers, row)));
        let from = if index == 0 { OUTPUT } else { TABLE };
        let next = if index + 1 == totals.len() { advance.clone() } else { format!("r{TABLE}=add(r{from},r{PITCH})") };
        lines.push(packet(&Vec::from_iter([format!("v{total}.sf=v{total}.qf32")].into_iter().chain(rewind))));
        lines.push(packet(&[format!("vmem(r{from}+#0)=v{total}"), next]));
    }
    lines.extend(totals.is_empty().then(|| packet(&[])));
    *lines.last_mut().expect("there are lines") += ":endloop1";
    lines.extend(frame(|pair, place| format!("{pair}={place}")));
    lines.push(format!("r29=add(r29,#{})", 8 * saved.len()));

    let text: String = lines.iter().map(|line| format!("            {line:?},\n")).collect();
    let table = match tables.is_empty() {
        true => format!("out(\"r{TABLE}\") _"),
        false => format!("inout(\"r{TABLE}\") &const {{ Tables({tables:?}) }} => _"),
    };
    let scratch: String = (0..8).chain([15, 28]).map(|register| format!("out(\"r{register}\") _, ")).collect();
    format!(
        r#"#[inline(never)]
unsafe fn {name}(weights: *const Vector, rows: *const Vector, pitch: usize, output: *mut Vector, steps: usize, stripes: usize) {{
    // SAFETY: the caller's contract. The block is the whole function, so it may use what a call may.
    unsafe {{
        core::arch::asm!(
{text}            inout("r{WEIGHTS}") weights => _, inout("r{ROWS}") rows => _, inout("r{PITCH}") pitch => _,
            inout("r{OUTPUT}") output => _, in("r{STEPS}") steps, in("r{STRIPES}") stripes, {table},
            {scratch}options(raw),
        );
    }}
}}

"#
    )
}
