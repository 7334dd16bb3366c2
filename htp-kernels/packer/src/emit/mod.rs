//! Writes a scheduled loop as a Rust function of one `asm!`. `loops.rs` and `sweeps.rs` in `htp-kernels/src/hvx` describe its
//! arguments.

mod assembly;

use crate::graph::{Array, Graph, Home, Value};
use crate::schedule::Schedule;
use crate::sweeps;
use assembly::{Assembly, Halfwords};
use fastrpc_idl::VECTOR_BYTES;

// The registers that bring the arguments of a loop over stripes.
const WEIGHTS: usize = 8;
const ROWS: usize = 9;
const PITCH: usize = 10;
const OUTPUT: usize = 11;
const ITERATIONS: usize = 12;
const STRIPES: usize = 13;
const TABLES: usize = 14;
// Two of those serve other ends once the loop is set up.
const RESULT_PITCH: usize = PITCH;
const RESULT: usize = TABLES;

// Those of a sweep, beside its count of iterations. One with accumulators has no pitches, and one with pitches no tables.
const ARRAYS: [usize; sweeps::ARRAYS] = [WEIGHTS, ROWS, PITCH, OUTPUT];
const ARGUMENTS: usize = 14;
const PITCHES: [usize; 2] = [13, 14];
const ACCUMULATORS: usize = 13;
/// It brings the second pitch or the tables. The loop needs it, so those take the place of the arguments once these are loaded.
const LAST_ARGUMENT: usize = 15;

/// The Rust source of a loop over stripes. It runs all the iterations of each stripe in turn, and then stores that stripe's
/// accumulators in fp32. `Loop` in `htp-kernels/src/hvx/loops.rs` describes its arguments.
///
/// A loop for two stripes takes a second one along, a pitch further on. One that expands weights has no accumulators, and stores
/// its results as it goes.
pub fn function(name: &str, graph: &Graph, schedule: &Schedule) -> String {
    let mut assembly = Assembly::new(graph, schedule);
    assembly.save_registers();
    let tables = assembly.set_up();

    // The outer loop, hardware loop 1 from label 2, takes one stripe at a time. Each accumulator's results are a vector for every
    // stripe, and those of the next accumulator follow.
    assembly.packet([
        format!("r{RESULT_PITCH}=asl(r{STRIPES},#{})", VECTOR_BYTES.ilog2()),
        format!("loop1(2f,r{STRIPES})"),
    ]);
    assembly.line("2:");
    assembly.inner_loop();

    // Store each accumulator, and take the row of activations with the same number back to its start. Two stripes share one
    // row, so their second accumulator has none.
    for (index, accumulator) in assembly.accumulators().into_iter().enumerate() {
        let row = graph.pointers.iter().find(|((array, _), _)| *array == Array::Row(index));
        let rewind = row.map(|&(row, bytes)| format!("r{}-=mpyi(r{ITERATIONS},##{bytes})", assembly.pointer(row)));
        assembly.packet([from_qfloat(accumulator)].into_iter().chain(rewind));

        // `RESULT` goes from one accumulator's place to the next. After the last, `OUTPUT` moves on to the next stripe's vector.
        let address = if index == 0 { OUTPUT } else { RESULT };
        let advance = match index + 1 == graph.accumulators {
            true => format!("r{OUTPUT}=add(r{OUTPUT},#{VECTOR_BYTES})"),
            false => format!("r{RESULT}=add(r{address},r{RESULT_PITCH})"),
        };
        assembly.packet([format!("vmem(r{address}+#0)=v{accumulator}"), advance]);
    }
    // The inner loop may have ended in the last packet, and the outer one needs a packet of its own.
    if graph.accumulators == 0 {
        assembly.packet([]);
    }
    assembly.end_loop(1);
    assembly.restore_registers();

    let tables = match constant(&tables) {
        Some(tables) => format!("inout(\"r{TABLES}\") {tables} => _"),
        None => format!("out(\"r{TABLES}\") _"),
    };
    let parameters = "weights: *const Vector, rows: *const Vector, pitch: usize, output: *mut Vector, \
        iterations: usize, stripes: usize";
    // `r15` brings no argument here, but the loop may use it for a constant, a pointer or a result.
    let operands = format!(
        r#"inout("r{WEIGHTS}") weights => _, inout("r{ROWS}") rows => _, inout("r{PITCH}") pitch => _,
            inout("r{OUTPUT}") output => _, in("r{ITERATIONS}") iterations, in("r{STRIPES}") stripes, {tables}, out("r15") _"#
    );
    wrap(name, parameters, &assembly.lines, &operands)
}

/// The Rust source of a sweep: a function of that `name` with one loop and no outer one. It loads its argument vectors,
/// runs its iterations, and stores its accumulators over the arguments. `Sweep` in `htp-kernels/src/hvx/sweeps.rs` describes
/// how it is called.
pub fn sweep(name: &str, graph: &Graph, schedule: &Schedule) -> String {
    let mut assembly = Assembly::new(graph, schedule);
    assembly.save_registers();

    // Load the argument vectors. The accumulators will go where they were.
    for &(value, register) in &schedule.registers.pinned.vectors {
        if let Value::Argument(index) = value {
            assembly.line(format!("v{register}=vmem(r{ARGUMENTS}+#{index})"));
        }
    }
    // The arguments' register is also that of the tables and of the second pitch. One of those now takes it over.
    let keep_address = (graph.accumulators > 0).then(|| format!("r{ACCUMULATORS}=r{ARGUMENTS}"));
    assembly.packet(keep_address.into_iter().chain([format!("r{ARGUMENTS}=r{LAST_ARGUMENT}")]));

    // In a pitched array, rows lie a pitch apart. Each access moves its pointer on by an iteration's rows, whose bytes it
    // takes from the modifier register `m0` or `m1`.
    for (number, pitch) in PITCHES.into_iter().enumerate() {
        if graph.accesses(|array| array == Array::Pitched(number)) {
            assembly.line(format!("r0=asl(r{pitch},#{})", sweeps::ROWS.ilog2()));
            assembly.line(format!("m{number}=r0"));
        }
    }
    let tables = assembly.set_up();
    assembly.inner_loop();

    // Convert the accumulators that are qfloats, and store all.
    for (index, accumulator) in assembly.accumulators().into_iter().enumerate() {
        if graph.nodes.iter().any(|node| node.home == Home::Accumulator(index) && node.text.contains("qf32")) {
            assembly.line(from_qfloat(accumulator));
        }
    }
    for (index, accumulator) in assembly.accumulators().into_iter().enumerate() {
        assembly.line(format!("vmem(r{ACCUMULATORS}+#{index})=v{accumulator}"));
    }
    assembly.restore_registers();

    // No sweep has both tables and a second pitch, so they arrive in the same register.
    let last_argument = constant(&tables).unwrap_or("pitches[1]".into());
    let parameters = "arrays: [*const Vector; 4], pitches: [usize; 2], arguments: *mut Vector, iterations: usize";
    let arrays =
        ARRAYS.iter().enumerate().map(|(index, register)| format!("inout(\"r{register}\") arrays[{index}] => _, "));
    let operands = format!(
        r#"{}in("r{ITERATIONS}") iterations, inout("r{}") pitches[0] => _, inout("r{LAST_ARGUMENT}") {last_argument} => _,
            inout("r{ARGUMENTS}") arguments => _"#,
        String::from_iter(arrays),
        PITCHES[0],
    );
    wrap(name, parameters, &assembly.lines, &operands)
}

/// The instruction that converts a vector register where it is.
fn from_qfloat(register: usize) -> String {
    format!("v{register}.sf=v{register}.qf32")
}

/// The Rust expression for the address of some tables, if there are any.
fn constant(tables: &[Halfwords]) -> Option<String> {
    (!tables.is_empty()).then(|| format!("&const {{ Tables({tables:?}) }}"))
}

/// The source of a function whose whole body is these `lines` of assembly. `operands` are those of its `asm!`.
fn wrap(name: &str, parameters: &str, lines: &[String], operands: &str) -> String {
    let text: String = lines.iter().map(|line| format!("            {line:?},\n")).collect();
    // These are the registers that a loop may overwrite without saving them, beside those that bring its arguments.
    let scratch: String = (0..8).chain([28]).map(|register| format!("out(\"r{register}\") _, ")).collect();
    format!(
        r#"#[inline(never)]
unsafe fn {name}({parameters}) {{
    // SAFETY: the caller's contract. The block is the whole function, so it may use what a call may.
    unsafe {{
        core::arch::asm!(
{text}            {operands},
            {scratch}options(raw),
        );
    }}
}}

"#
    )
}
