//! The host's time to compile a model's graph, and to send its program again for the next token.

use hexagon_sim::{Chip, Config, Simulator};
use htp_host::DataType::{F16, F32, I64, Q4_0};
use htp_host::{
    Attention, Binary, Driver, Fusions, Graph, Home, Norm, Op, Options, Session, Tensor, Tiling, Unary, Value,
};
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

const HEAD_WIDTH: usize = 128;
const POSITIONS: usize = 512;

/// Layers like Qwen3's, without the rotations. All use the same memory, which costs the host no less.
struct Model {
    graph: Graph,
    /// For each value, its offset in the one buffer, and its tiling if it has one.
    places: Vec<(usize, Option<Tiling>)>,
    end: usize,
    tokens: usize,
}

impl Model {
    fn new([width, heads, cached_heads, hidden]: [usize; 4], layers: usize, tokens: usize) -> Self {
        let mut model = Self { graph: Graph::default(), places: Vec::new(), end: 0, tokens };
        let x = model.rows(width);
        let mut state = model.input(x);
        let layer_start = model.end;
        for _ in 0..layers {
            model.end = layer_start;
            let normal = model.norm(state, x);
            let [queries, keys, values] =
                [heads, cached_heads, cached_heads].map(|heads| model.project(normal, width, heads * HEAD_WIDTH));
            let by_heads = |heads| Tensor::contiguous(F32, [HEAD_WIDTH, heads, tokens, 1]);
            let [queries, keys] =
                [(queries, heads), (keys, cached_heads)].map(|(value, heads)| model.norm(value, by_heads(heads)));
            let mixed = model.attend([queries, keys, values], by_heads(heads), cached_heads);
            let added = model.project(mixed, heads * HEAD_WIDTH, width);
            let middle = model.binary(Binary::Add, [added, state], [x, x]);
            let normal = model.norm(middle, x);
            let both = [(); 2].map(|()| model.project(normal, width, hidden));
            let gated = model.binary(Binary::Gated(Unary::Swish { slope: 1.0 }), both, [model.rows(hidden); 2]);
            let added = model.project(gated, hidden, width);
            state = model.binary(Binary::Add, [added, middle], [x, x]);
        }
        model
    }

    fn rows(&self, columns: usize) -> Tensor {
        Tensor::contiguous(F32, [columns, self.tokens, 1, 1])
    }

    fn home(&mut self, tensor: Tensor) -> Home {
        let tiling = Tiling::of(&tensor);
        let start = self.end;
        self.end += tiling.map_or(tensor.extent(), |tiling| tiling.bytes()).next_multiple_of(128);
        self.places.push((start, tiling));
        Home { buffer: 0, bytes: start..self.end }
    }

    fn input(&mut self, tensor: Tensor) -> Value {
        let home = self.home(tensor);
        self.graph.input(home)
    }

    fn add(&mut self, op: Op, inputs: &[Value], result: Tensor) -> Value {
        let home = self.home(result);
        let value = self.graph.add(op, inputs.iter().copied(), result, home);
        self.graph.make_private(value);
        value
    }

    fn binary(&mut self, operation: Binary, inputs: [Value; 2], [a, b]: [Tensor; 2]) -> Value {
        self.add(Op::Binary { a, b, operation }, &inputs, a)
    }

    fn norm(&mut self, value: Value, x: Tensor) -> Value {
        let weight = Tensor::contiguous(F32, [x.shape[0], 1, 1, 1]);
        let normal = self.add(Op::Norm { x, weight: None, norm: Norm::Rms, epsilon: 1e-6 }, &[value], x);
        let factors = self.input(weight);
        self.binary(Binary::Multiply, [normal, factors], [x, weight])
    }

    fn project(&mut self, value: Value, depth: usize, columns: usize) -> Value {
        let weights = Tensor::contiguous(Q4_0, [depth, columns, 1, 1]);
        let matrix = self.input(weights);
        self.add(
            Op::MulMat { weights, activations: self.rows(depth), precise: false },
            &[matrix, value],
            self.rows(columns),
        )
    }

    fn attend(&mut self, [queries, keys, values]: [Value; 3], result: Tensor, cached_heads: usize) -> Value {
        let swap_middle = |mut tensor: Tensor| {
            tensor.shape.swap(1, 2);
            tensor.strides.swap(1, 2);
            tensor
        };
        let (rows, ids) = (self.rows(cached_heads * HEAD_WIDTH), Tensor::contiguous(I64, [self.tokens, 1, 1, 1]));
        let cells = self.input(ids);
        let cache = Tensor::contiguous(F16, [rows.shape[0], POSITIONS, 1, 1]);
        let [keys, values] = [keys, values].map(|new| self.add(Op::SetRows { rows, ids }, &[new, cells], cache));
        let cache = swap_middle(Tensor::contiguous(F16, [HEAD_WIDTH, cached_heads, POSITIONS, 1]));
        let scores = Attention { scale: 0.1, cap: 0.0, max_bias: 0.0 };
        let op =
            Op::Attention { queries: swap_middle(result), keys: cache, values: cache, mask: None, sinks: None, scores };
        self.add(op, &[queries, keys, values], result)
    }
}

fn milliseconds(best_of: impl Iterator<Item = Duration>) -> f64 {
    best_of.min().unwrap_or_default().as_secs_f64() * 1e3
}

fn main() -> Result<(), Box<dyn Error>> {
    const QWEN3_4B: [usize; 4] = [2560, 32, 8, 9728];
    /// The simulator has to run what is sent, so that is narrow.
    const NARROW: [usize; 4] = [128, 1, 1, 256];

    let cache = tempfile::tempdir()?;
    let mut options = Options::default();
    options.library_dirs.push(htp_libs::unpack(cache.path())?);
    let simulator = Arc::new(Simulator::new(Config::new(Chip::V79))?);
    // SAFETY: the simulator's functions are those of `libcdsprpc`, and the closure keeps it alive.
    let session = Session::open(unsafe { Driver::from_resolver(move |name| simulator.symbol(name)) }?, &options)?;

    for (layers, tokens) in [(36, 1), (36, 512), (360, 1)] {
        let model = Model::new(QWEN3_4B, layers, tokens);
        let compile = |_| {
            let start = Instant::now();
            session.device().compile(&model.graph, Fusions::ALL).map(|_| start.elapsed())
        };
        let times = (0..9).map(compile).collect::<Result<Vec<_>, _>>()?;
        println!("Compiling {layers} layers for {tokens} tokens: {:.2} ms", milliseconds(times.into_iter()));
    }

    let model = Model::new(NARROW, 36, 1);
    let program = session.device().compile(&model.graph, Fusions::ALL)?;
    let buffer = session.alloc(model.end)?;
    let send = |_| {
        let start = Instant::now();
        let operand = |&(offset, tiling): &(usize, Option<Tiling>)| {
            tiling.map_or(buffer.flat(offset), |tiling| buffer.tiled(offset, tiling, 0))
        };
        session.submit_borrowed(&program.bind(&Vec::from_iter(model.places.iter().map(operand)), None).tasks())?;
        let time = start.elapsed();
        session.wait().map(|_| time)
    };
    let times = (0..9).map(send).collect::<Result<Vec<_>, _>>()?;
    println!(
        "Sending the {} steps of 36 layers again: {:.2} ms",
        program.steps().len(),
        milliseconds(times.into_iter())
    );
    Ok(())
}
