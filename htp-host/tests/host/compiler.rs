//! Random graphs in crowded memory, compiled with every fusion and with none.

use crate::gguf::Random;
use crate::rig::{Rig, chips, options};
use hexagon_sim::Config;
use htp_host::DataType::{F16, F32};
use htp_host::{Binary, Engines, Fusions, Graph, Home, Norm, Op, Program, Tensor, Unary, Value};

const WIDTH: usize = 64;
/// Places for activations. There are so few that results keep landing where others lay.
const PLACES: usize = 7;
const MATRICES: usize = 3;
const MATRIX_BYTES: usize = 2 * WIDTH * WIDTH;

/// A graph whose memory is handed out as ggml does: a place is free once its value has had its last reader.
struct Maker {
    random: Random,
    graph: Graph,
    rows: Tensor,
    homes: Vec<Home>,
    /// What each place holds that may yet be read.
    live: [Option<Value>; PLACES],
    matrices: Vec<Value>,
}

impl Maker {
    fn new(seed: u64, tokens: usize) -> Self {
        let rows = Tensor::contiguous(F32, [WIDTH, tokens, 1, 1]);
        let (graph, homes, live, matrices) = Default::default();
        let mut maker = Self { random: Random(seed), graph, rows, homes, live, matrices };
        for matrix in 0..MATRICES {
            let value = maker.input(Home { buffer: 1, bytes: matrix * MATRIX_BYTES..(matrix + 1) * MATRIX_BYTES });
            maker.matrices.push(value);
        }
        (0..2).for_each(|place| maker.live[place] = Some(maker.input(maker.home(place))));
        maker
    }

    fn home(&self, place: usize) -> Home {
        Home { buffer: 0, bytes: place * self.rows.extent()..(place + 1) * self.rows.extent() }
    }

    fn input(&mut self, home: Home) -> Value {
        self.homes.push(home.clone());
        self.graph.input(home)
    }

    /// The newest values are the likeliest, so that patterns arise.
    fn pick(&mut self) -> Value {
        let mut live = Vec::from_iter(self.live.iter().flatten().copied());
        live.sort_by_key(|value| std::cmp::Reverse(value.index()));
        live[self.random.below(live.len()).min(self.random.below(live.len()))]
    }

    /// Frees each of the `inputs` at random, and surely if there is no other room.
    fn release(&mut self, inputs: &[Value]) {
        for place in 0..PLACES {
            let count = self.live.iter().flatten().count();
            let is_done = count >= PLACES - 1 || (count > 2 && self.random.below(3) > 0);
            if let Some(value) = self.live[place].take_if(|value| inputs.contains(value) && is_done) {
                self.graph.make_private(value);
            }
        }
    }

    fn add_node(&mut self) {
        let (rows, [a, b]) = (self.rows, [self.pick(), self.pick()]);
        let binary = |operation| (Op::Binary { a: rows, b: rows, operation }, vec![a, b]);
        let (op, inputs) = match self.random.below(9) {
            0..4 => {
                let weights = Tensor::contiguous(F16, [WIDTH, WIDTH, 1, 1]);
                (
                    Op::MulMat { weights, activations: rows, precise: false },
                    vec![self.matrices[self.random.below(MATRICES)], a],
                )
            }
            4 | 5 => (Op::Norm { x: rows, weight: None, norm: Norm::Rms, epsilon: 1e-5 }, vec![a]),
            6 => binary(Binary::Add),
            7 => binary(Binary::Multiply),
            _ => binary(Binary::Gated(Unary::Tanh)),
        };
        // All but a product may write over what they read.
        let is_product = matches!(op, Op::MulMat { .. });
        if !is_product {
            self.release(&inputs);
        }
        let free = Vec::from_iter((0..PLACES).filter(|&place| self.live[place].is_none()));
        let place = free[self.random.below(free.len())];
        self.homes.push(self.home(place));
        self.live[place] = Some(self.graph.add(op, inputs.iter().copied(), rows, self.home(place)));
        if is_product {
            self.release(&inputs);
        }
    }

    /// The values that are still live at the end, and the program.
    fn run(&self, rig: &Rig, fusions: Fusions) -> (Vec<f32>, Program) {
        let mut random = Random(0);
        let numbers = Vec::from_iter((0..PLACES * self.rows.extent() / 4).map(|_| random.unit()));
        let weights = Vec::from_iter((0..MATRICES * WIDTH * WIDTH).map(|_| half::f16::from_f32(random.unit() / 5.0)));
        let buffers = [rig.upload(bytemuck::cast_slice(&numbers)), rig.upload(bytemuck::cast_slice(&weights))];
        let operands = Vec::from_iter(self.homes.iter().map(|home| buffers[home.buffer].flat(home.bytes.start)));
        let program = rig.session.device().compile(&self.graph, fusions).unwrap();
        let scratch = rig.session.alloc(program.scratch_bytes().max(1)).unwrap();
        rig.session
            .run_borrowed(&program.bind(&operands, Some(&scratch)).tasks())
            .unwrap_or_else(|error| panic!("{error} in\n{}\n{program}", self.graph));
        let read = |value: &Value| {
            buffers[0].read_range(self.homes[value.index()].bytes.clone(), |bytes| bytemuck::cast_slice(bytes).to_vec())
        };
        (self.live.iter().flatten().flat_map(read).collect(), program)
    }
}

#[test]
fn fusion_changes_no_result_whatever_shares_memory() {
    const NODES: usize = 14;
    let (mut fused_nodes, mut regions) = (0, 0);
    for (chip, engines) in chips().zip([Engines::Hvx, Engines::Hmx].into_iter().cycle()) {
        let mut random = Random(1);
        for vtcm_bytes in [0, (64 << 10) * (2 + random.below(8) as u32)] {
            let mut options = options();
            (options.vtcm_bytes, options.engines) = (vtcm_bytes, engines);
            let rig = Rig::with(Config::new(chip), &options);
            for round in 0..40 {
                // Regions need more tokens than a tile has rows.
                let tokens = if round % 2 == 0 { 1 + random.below(3) } else { 33 + random.below(200) };
                let mut maker = Maker::new(random.below(1 << 30) as u64, tokens);
                (0..NODES).for_each(|_| maker.add_node());
                let [(fused, program), (plain, _)] =
                    [Fusions::ALL, Fusions::NONE].map(|fusions| maker.run(&rig, fusions));
                // A weight that is fused into a norm is a unit off, which HMX's rounding may make more of.
                let tolerance = 5e-3 * plain.iter().fold(0f32, |most, x| most.max(x.abs()));
                assert!(
                    fused.iter().zip(&plain).all(|(a, b)| (a - b).abs() <= tolerance),
                    "{chip}:\n{}\n{program}",
                    maker.graph
                );
                fused_nodes += NODES - program.steps().len();
                regions += program.steps().iter().filter(|step| step.parts().len() > 1).count();
            }
        }
    }
    assert!(fused_nodes > 50 && regions > 20, "only {fused_nodes} nodes were fused, and {regions} regions made");
}

/// `docs/architecture.md` shows both forms of it.
#[test]
fn the_manual_shows_what_a_block_compiles_to() {
    const MANUAL: &str = include_str!("../../../docs/architecture.md");
    let rows = |columns| Tensor::contiguous(F32, [columns, 512, 1, 1]);
    let (x, hidden, factors) = (rows(2048), rows(8192), Tensor::contiguous(F32, [2048, 1, 1, 1]));
    let product = |activations: Tensor, result: Tensor| {
        let weights = Tensor::contiguous(htp_host::DataType::Q4_0, [activations.shape[0], result.shape[0], 1, 1]);
        Op::MulMat { weights, activations, precise: false }
    };
    let mut graph = Graph::default();
    let mut homes = (0..).map(|buffer| Home { buffer, bytes: 0..1 });
    let [state, scale, gates, ups, downs] = [(); 5].map(|()| graph.input(homes.next().unwrap()));
    let mut add = |op, inputs: &[Value], result| {
        inputs.iter().filter(|input| input.index() > downs.index()).for_each(|&input| graph.make_private(input));
        graph.add(op, inputs.iter().copied(), result, homes.next().unwrap())
    };
    let normal = add(Op::Norm { x, weight: None, norm: Norm::Rms, epsilon: 1e-5 }, &[state], x);
    let scaled = add(Op::Binary { a: x, b: factors, operation: Binary::Multiply }, &[normal, scale], x);
    let [gate, up] = [gates, ups].map(|weights| add(product(x, hidden), &[weights, scaled], hidden));
    let swiglu = Binary::Gated(Unary::Swish { slope: 1.0 });
    let gated = add(Op::Binary { a: hidden, b: hidden, operation: swiglu }, &[gate, up], hidden);
    let down = add(product(hidden, x), &[downs, gated], x);
    add(Op::Binary { a: x, b: x, operation: Binary::Add }, &[down, state], x);

    let program = Rig::new(hexagon_sim::Chip::V79).session.device().compile(&graph, Fusions::ALL).unwrap();
    assert!(MANUAL.contains(&graph.to_string()) && MANUAL.contains(&program.to_string()), "\n{graph}\n{program}");
}
