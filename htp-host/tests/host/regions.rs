//! A feed-forward block, compiled into regions, against the same block in f64.

use crate::gguf::{Random, value};
use crate::rig::{Rig, chips, every_chip, options};
use hexagon_sim::{Chip, Config};
use htp_host::DataType::{self, F32, Q4_0, Q4_K, Q5_1, Q8_0};
use htp_host::{
    Binary, Engines, Fusions, Graph, Home, Input, Norm, Op, Precision, Report, Tensor, Tiling, Unary, Value,
};

const WIDTH: usize = 256;
const EPSILON: f32 = 1e-5;

/// `x + down(gate(n) × up(n))`, where `n` is the norm of `x` times its weight.
struct Block {
    tokens: usize,
    hidden: usize,
    data_type: DataType,
    function: Unary,
    /// How many times what is added goes through a norm too. In Gemma it is once.
    post_norms: usize,
    /// Whether `x` is the result of a copy, and not an input of the graph.
    copies_x: bool,
    x: Vec<f32>,
    norm: Vec<f32>,
    /// The gate's, the up's and the down's.
    matrices: [Vec<u8>; 3],
}

impl Block {
    fn new(random: &mut Random, data_type: DataType, function: Unary, tokens: usize, hidden: usize) -> Self {
        let bytes = Tensor::contiguous(data_type, [WIDTH, hidden, 1, 1]).extent();
        let matrices = [(); 3].map(|()| random.blocks(data_type, bytes));
        // The gates then lie on both sides of their bend.
        let usual_weight =
            (0..WIDTH).map(|column| value(data_type, &matrices[0], column).abs()).sum::<f32>() / WIDTH as f32;
        let norm = Vec::from_iter((0..WIDTH).map(|_| (1.0 + random.unit() / 2.0) * 0.15 / usual_weight));
        let x = Vec::from_iter((0..tokens * WIDTH).map(|_| random.unit()));
        Self { tokens, hidden, data_type, function, post_norms: 0, copies_x: false, x, norm, matrices }
    }

    fn weights(&self, matrix: usize) -> Tensor {
        let shape = if matrix < 2 { [WIDTH, self.hidden, 1, 1] } else { [self.hidden, WIDTH, 1, 1] };
        Tensor::contiguous(self.data_type, shape)
    }

    /// Each value has a buffer of its own. The first five are the inputs, and the last is the result.
    fn graph(&self) -> Graph {
        let [x, hidden] = [WIDTH, self.hidden].map(|columns| Tensor::contiguous(F32, [columns, self.tokens, 1, 1]));
        let (mut graph, factors) = (Graph::default(), Tensor::contiguous(F32, [WIDTH, 1, 1, 1]));
        let mut homes = (0..).map(|buffer| Home { buffer, bytes: 0..1 });
        let [state, scale, gates, ups, downs] = [(); 5].map(|()| graph.input(homes.next().unwrap()));
        let mut add = |op, inputs: &[Value], result| {
            inputs.iter().filter(|input| input.index() > downs.index()).for_each(|&input| graph.make_private(input));
            graph.add(op, inputs.iter().copied(), result, homes.next().unwrap())
        };
        let product = |matrix, activations| Op::MulMat { weights: self.weights(matrix), activations, precise: false };
        let norm = Op::Norm { x, weight: None, norm: Norm::Rms, epsilon: EPSILON };
        let state = if self.copies_x { add(Op::Copy { x }, &[state], x) } else { state };
        let normal = add(norm, &[state], x);
        let scaled = add(Op::Binary { a: x, b: factors, operation: Binary::Multiply }, &[normal, scale], x);
        let [gate, up] = [gates, ups].map(|weights| add(product(0, x), &[weights, scaled], hidden));
        let operation = Binary::Gated(self.function);
        let gated = add(Op::Binary { a: hidden, b: hidden, operation }, &[gate, up], hidden);
        let down = add(product(2, hidden), &[downs, gated], x);
        let down = (0..self.post_norms).fold(down, |down, _| add(norm, &[down], x));
        add(Op::Binary { a: x, b: x, operation: Binary::Add }, &[down, state], x);
        graph
    }

    /// Its results, and the program in print.
    fn run(&self, rig: &Rig) -> (Vec<f32>, Report, String) {
        let program = rig.session.device().compile(&self.graph(), Fusions::ALL).unwrap();
        let tilings = [0, 1, 2].map(|matrix| Tiling::of(&self.weights(matrix)).unwrap());
        let matrices = [0, 1, 2].map(|matrix| {
            let buffer = rig.session.alloc(tilings[matrix].bytes()).unwrap();
            buffer.write(|storage| tilings[matrix].write(storage, 0, &self.matrices[matrix])).unwrap();
            buffer
        });
        let inputs = [&self.x, &self.norm].map(|values| rig.upload(bytemuck::cast_slice(values)));
        let nodes = 7 + self.post_norms + usize::from(self.copies_x);
        let made =
            Vec::from_iter((0..nodes).map(|_| rig.upload(&vec![0xff; 4 * self.tokens * self.hidden.max(WIDTH)])));
        let mut operands = Vec::from_iter(inputs.iter().map(|buffer| buffer.flat(0)));
        operands.extend(matrices.iter().zip(tilings).map(|(buffer, tiling)| buffer.tiled(0, tiling, 0)));
        operands.extend(made.iter().map(|buffer| buffer.flat(0)));
        let scratch = rig.session.alloc(program.scratch_bytes().max(1)).unwrap();
        let report = rig.session.run_borrowed(&program.bind(&operands, Some(&scratch)).tasks());
        let report = report.unwrap_or_else(|error| panic!("{error} in\n{program}"));
        let results = made[nodes - 1].read_range(0..4 * self.x.len(), |bytes| bytemuck::cast_slice(bytes).to_vec());
        (results, report, program.to_string())
    }

    /// What is added to each token.
    fn reference(&self) -> Vec<Vec<f64>> {
        let [gates, ups, downs] = [0, 1, 2].map(|matrix| {
            let weights = self.weights(matrix);
            let row =
                |bytes| Vec::from_iter((0..weights.shape[0]).map(|at| f64::from(value(self.data_type, bytes, at))));
            Vec::from_iter(self.matrices[matrix].chunks(weights.strides[1]).map(row))
        });
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let bend = |x: f64| match self.function {
            Unary::Swish { slope } => x / (1.0 + (-f64::from(slope) * x).exp()),
            Unary::Gelu => x / 2.0 * (1.0 + ((2.0 / std::f64::consts::PI).sqrt() * (x + 0.044_715 * x.powi(3))).tanh()),
            _ => x.max(0.0),
        };
        let root_mean_square = |x: &[f64]| (dot(x, x) / WIDTH as f64 + f64::from(EPSILON)).sqrt();
        let token = |x: &[f32]| {
            let x = Vec::from_iter(x.iter().copied().map(f64::from));
            let root = root_mean_square(&x);
            let normal = Vec::from_iter(x.iter().zip(&self.norm).map(|(x, &weight)| x / root * f64::from(weight)));
            let gated =
                Vec::from_iter(gates.iter().zip(&ups).map(|(gate, up)| bend(dot(gate, &normal)) * dot(up, &normal)));
            let mut added = Vec::from_iter(downs.iter().map(|row| dot(row, &gated)));
            for _ in 0..self.post_norms {
                let root = root_mean_square(&added);
                added.iter_mut().for_each(|value| *value /= root);
            }
            added
        };
        self.x.chunks(WIDTH).map(token).collect()
    }

    /// For each token, the length of its error over that of what is added to it.
    fn errors(&self, results: &[f32]) -> Vec<f64> {
        let tokens = results.chunks(WIDTH).zip(self.x.chunks(WIDTH)).zip(self.reference());
        let error = |((results, x), exact): ((&[f32], &[f32]), Vec<f64>)| {
            let off = (0..WIDTH).map(|at| (f64::from(results[at]) - f64::from(x[at]) - exact[at]).powi(2));
            (off.sum::<f64>() / exact.iter().map(|value| value * value).sum::<f64>()).sqrt()
        };
        tokens.map(error).collect()
    }
}

fn rig(chip: Chip, precision: Precision, vtcm_bytes: u32) -> Rig {
    let mut options = options();
    (options.engines, options.precision, options.vtcm_bytes) = (Engines::Hmx, precision, vtcm_bytes);
    Rig::with(Config::new(chip), &options)
}

/// What a token may err by, after three products. In integers each errs by about 1%, as the CPU's do, in bytes by 2 to 3%, and in fp16 by 0.05%.
/// Where few gates are open, a token's error is several times the usual.
fn tolerance(precision: Precision) -> f64 {
    match precision {
        Precision::Fp16 => 6e-3,
        Precision::W8a8 => 0.12,
        _ => 4e-2,
    }
}

#[test]
fn a_block_is_right_in_any_room() {
    let mut programs = String::new();
    let oldest = every_chip().filter(|&chip| chips().all(|other| other != chip));
    for (seed, chip) in (0..).zip(chips().chain(oldest)) {
        let mut random = Random(seed);
        for round in 0..12 {
            let precision = [Precision::W8a16, Precision::W8a8, Precision::Fp16][round % 3];
            let data_type = [Q4_0, Q8_0, Q4_K, Q5_1][round % 4];
            let function =
                [Unary::Swish { slope: 1.0 }, Unary::Gelu, Unary::Swish { slope: 1.702 }, Unary::Relu][random.below(4)];
            let (tokens, hidden) = (33 + random.below(130), 256 * (1 + random.below(4)));
            let vtcm_bytes = (64 << 10) * (5 + random.below(20) as u32);
            let block = Block::new(&mut random, data_type, function, tokens, hidden);
            let (results, report, program) = block.run(&rig(chip, precision, vtcm_bytes));
            let errors = block.errors(&results);
            let context = format!("{chip}, {precision:?}, {data_type}, {function:?}, {vtcm_bytes} bytes:\n{program}");
            assert!(errors.iter().all(|&error| error < tolerance(precision)), "{errors:?} on {context}");
            assert_eq!(report.retries, 0, "{context}");
            programs += &program;
        }
    }
    assert!(
        ["by slabs", "stored", "Norm + Products", "in bytes"].iter().all(|sign| programs.contains(sign)),
        "{programs}"
    );
}

/// The block's result takes the room of `x`, which has to come back for the last sum. The simulator would notice if its store were
/// still under way. However many ops come before that sum, none may work in the room that `x` is coming back to.
#[test]
fn a_residual_that_does_not_fit_is_parked() {
    let forms = [(1, false), (1, true), (2, false), (3, true)];
    for (chip, (post_norms, copies_x)) in chips().flat_map(|chip| forms.map(|form| (chip, form))) {
        let block = Block::new(&mut Random(5), Q4_0, Unary::Gelu, 200, 512);
        let block = Block { post_norms, copies_x, ..block };
        let roomy = rig(chip, Precision::W8a16, 0);
        let parks = |&vtcm_bytes: &u32| {
            let mut device = *roomy.session.device();
            device.vtcm_bytes = vtcm_bytes as usize;
            let program = device.compile(&block.graph(), Fusions::ALL).unwrap();
            program.steps().len() == 1 && program.to_string().contains("loaded again")
        };
        let vtcm_bytes = (5..40).rev().map(|pages| pages << 16).find(parks).expect("some size of VTCM calls for that");
        let (results, report, program) = block.run(&rig(chip, Precision::W8a16, vtcm_bytes));
        let errors = block.errors(&results);
        assert!(errors.iter().all(|&error| error < tolerance(Precision::W8a16)), "{errors:?} on {chip}:\n{program}");
        assert!(report.retries == 0 && program.contains("loaded again"), "{program}");
    }
}

/// HMX must never meet them, so the chunk that has one is computed again on HVX. Its inputs must still be there for that.
#[test]
fn a_token_beyond_hmx_spoils_no_other() {
    for chip in chips() {
        for precision in [Precision::W8a16, Precision::Fp16] {
            let rig = rig(chip, precision, 2 << 20);
            for (token, stray) in [(0, f32::NAN), (70, f32::INFINITY), (99, 1e15)] {
                let mut block = Block::new(&mut Random(3), Q8_0, Unary::Swish { slope: 1.0 }, 100, 512);
                block.x[token * WIDTH + 7] = stray;
                let (results, report, program) = block.run(&rig);
                let mut errors = block.errors(&results);
                errors.remove(token);
                assert!(
                    errors.iter().all(|&error| error < tolerance(Precision::W8a16)),
                    "{errors:?} on {chip}:\n{program}"
                );
                let own = &results[token * WIDTH..][..WIDTH];
                assert_eq!(own.iter().all(|result| result.is_finite()), stray.is_finite(), "{stray} on {chip}");
                assert!(report.retries > 0 && program.contains("a region"), "{program}");
            }
        }
    }
}

/// A shut gate lets through a little, and a row of nothing but those must still have its own precision.
#[test]
fn gates_that_are_all_but_shut_keep_their_precision() {
    for chip in chips() {
        let rig = rig(chip, Precision::W8a16, 0);
        for (function, gate) in [(Unary::Swish { slope: 1.0 }, -12.0), (Unary::Gelu, -3.0)] {
            let mut block = Block::new(&mut Random(4), Q8_0, function, 40, 256);
            // All activations are 1 after the norm, and all of the gate's weights are the same.
            let scale = half::f16::from_f32(gate / WIDTH as f32 / 127.0);
            block.matrices[0] = [&scale.to_le_bytes()[..], &[127; 32]].concat().repeat(WIDTH * 256 / 32);
            block.norm.fill(1.0 / (1e-12f32 / (1e-12 + EPSILON)).sqrt());
            block.x.fill(1e-6);
            let errors = block.errors(&block.run(&rig).0);
            assert!(errors.iter().all(|&error| error < 0.1), "{errors:?} for {function:?} on {chip}");
        }
    }
}

/// A norm and a sum work on resident rows where they lie. They must give what they do on their way through memory, whatever the rows hold.
#[test]
fn rows_that_stay_in_their_place_get_the_same_results() {
    const TOKENS: usize = 75;
    for (chip, columns) in chips().flat_map(|chip| [256, 320, 1024].map(|columns| (chip, columns))) {
        let x = Tensor::contiguous(F32, [columns, TOKENS, 1, 1]);
        let factors = Tensor::contiguous(F32, [columns, 1, 1, 1]);
        let mut graph = Graph::default();
        let mut homes = (0..).map(|buffer| Home { buffer, bytes: 0..1 });
        let [state, weight] = [(); 2].map(|()| graph.input(homes.next().unwrap()));
        let mut add = |op, inputs: &[Value]| {
            inputs.iter().filter(|input| input.index() > weight.index()).for_each(|&input| graph.make_private(input));
            graph.add(op, inputs.iter().copied(), x, homes.next().unwrap())
        };
        let [copy, other_copy] = [(); 2].map(|()| add(Op::Copy { x }, &[state]));
        let normal = add(Op::Norm { x, weight: Some(factors), norm: Norm::Rms, epsilon: EPSILON }, &[copy, weight]);
        let sum = add(Op::Binary { a: x, b: x, operation: Binary::Add }, &[normal, other_copy]);
        let result = add(Op::Copy { x }, &[sum]);

        let rig = rig(chip, Precision::W8a16, 0);
        let mut random = Random(6);
        // Each stray is in a row, or else in the weights.
        for (input, stray) in [(0, 1.0), (0, f32::NAN), (0, f32::INFINITY), (0, 1e30), (1, f32::NAN)] {
            let mut inputs = [TOKENS, 1].map(|rows| Vec::from_iter((0..rows * columns).map(|_| random.unit())));
            let place = random.below(inputs[input].len());
            inputs[input][place] = stray;
            let [(in_region, program), (in_memory, _)] = [Fusions::ALL, Fusions::NONE].map(|fusions| {
                let program = rig.session.device().compile(&graph, fusions).unwrap();
                let mut buffers = Vec::from_iter(inputs.iter().map(|values| rig.upload(bytemuck::cast_slice(values))));
                buffers.resize_with(result.index() + 1, || rig.upload(&vec![0; x.extent()]));
                let operands = Vec::from_iter(buffers.iter().map(|buffer| buffer.flat(0)));
                let scratch = rig.session.alloc(program.scratch_bytes().max(1)).unwrap();
                let report = rig.session.run_borrowed(&program.bind(&operands, Some(&scratch)).tasks());
                report.unwrap_or_else(|error| panic!("{error}: {:?} in\n{program}", rig.simulator.last_fault()));
                let bits_unless_nan = |value: &f32| (!value.is_nan()).then_some(value.to_bits());
                let read = |bytes: &[u8]| Vec::from_iter(bytemuck::cast_slice(bytes).iter().map(bits_unless_nan));
                (buffers[result.index()].read_range(0..x.extent(), read), program.to_string())
            });
            assert!(program.starts_with("nodes 0, 1, 2, 3, 4: a region"), "{program}");
            assert!(in_region == in_memory, "{stray} in input {input}, with {columns} columns on {chip}:\n{program}");
        }
    }
}

/// Ids may send the last token's row to where the first token's is read, and leave other rows as they were. So a reader must wait for
/// all chunks and read the table's own memory, even if the table is said to be private.
#[test]
fn rows_that_ids_scatter_are_read_only_when_all_are_there() {
    const TOKENS: usize = 700;
    let x = Tensor::contiguous(F32, [256, TOKENS, 1, 1]);
    let ids = Tensor::contiguous(DataType::I32, [TOKENS, 1, 1, 1]);
    let numbers = Vec::from_iter((0..x.extent() / size_of::<f32>()).map(|number| number as f32));
    // The rows go in reverse to the start of a table that has one more.
    let table = Tensor::contiguous(F32, [256, TOKENS + 1, 1, 1]);
    let reversed = Vec::from_iter((0..TOKENS as i32).rev());
    let mut rows = Vec::from_iter(numbers.chunks(256).rev());
    rows.push(&[0.0; 256]);

    for (is_private, first_row) in [(false, 0), (true, 0), (true, 1)] {
        let mut graph = Graph::default();
        let mut homes = (0..).map(|buffer| Home { buffer, bytes: 0..table.extent() });
        let [source, places] = [(); 2].map(|()| graph.input(homes.next().unwrap()));
        let copy = graph.add(Op::Copy { x }, [source], x, homes.next().unwrap());
        let scattered = graph.add(Op::SetRows { rows: x, ids }, [copy, places], table, homes.next().unwrap());
        let read = Input { value: scattered, skipped: first_row * table.strides[1] };
        let result = graph.add(Op::Copy { x }, [read], x, homes.next().unwrap());
        graph.make_private(copy);
        if is_private {
            graph.make_private(scattered);
        }

        for (chip, vtcm_bytes) in chips().flat_map(|chip| [0, 512 << 10].map(|bytes| (chip, bytes))) {
            let rig = rig(chip, Precision::W8a16, vtcm_bytes);
            let program = rig.session.device().compile(&graph, Fusions::ALL).unwrap();
            let mut buffers =
                vec![rig.upload(bytemuck::cast_slice(&numbers)), rig.upload(bytemuck::cast_slice(&reversed))];
            buffers.resize_with(result.index() + 1, || rig.upload(&vec![0; table.extent()]));
            let operands = Vec::from_iter(buffers.iter().map(|buffer| buffer.flat(0)));
            let scratch = rig.upload(&vec![0xff; program.scratch_bytes().max(1)]);
            rig.session.run_borrowed(&program.bind(&operands, Some(&scratch)).tasks()).unwrap();
            let expected = rows[first_row..][..TOKENS].concat();
            let is_right = buffers[result.index()]
                .read_range(0..x.extent(), |bytes| bytes == bytemuck::cast_slice::<_, u8>(&expected));
            assert!(is_right, "with {vtcm_bytes} bytes of VTCM on {chip}:\n{graph}{program}");
        }
    }
}
