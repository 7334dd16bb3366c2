//! What other runtimes send and the library does not: convolution, pooling, operand reuse, more types and more tables.

use crate::client::*;
use half::f16;
use rknpu_host::Precision;
use rknpu_host::regcmd::{Addresses, Form, Matmul, Sum, Word};

const WEIGHTS_AT: usize = 0x8000;

/// `[channel / lanes][position][lanes]`, of `value(channel, position)`.
fn cube<T>(channels: usize, positions: usize, lanes: usize, value: impl Fn(usize, usize) -> T) -> Vec<T> {
    let element = |index: usize| value(index / (lanes * positions) * lanes + index % lanes, index / lanes % positions);
    (0..channels * positions).map(element).collect()
}

fn small_integers(count: usize, rng: &mut fastrand::Rng) -> Vec<i8> {
    (0..count).map(|_| rng.i8(-4..=4)).collect()
}

/// A kernel's travel over a plane. Each pair is for x and y.
#[derive(Debug)]
struct Window {
    input: [usize; 2],
    kernel: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    padding: [usize; 2],
}

impl Window {
    fn random(rng: &mut fastrand::Rng, most_dilation: usize) -> Self {
        let mut pair = |least: usize, most: usize| [(); 2].map(|()| rng.usize(least..=most));
        Self {
            input: pair(5, 9),
            kernel: pair(2, 3),
            stride: pair(1, 2),
            dilation: pair(1, most_dilation),
            padding: pair(0, 1),
        }
    }

    fn output(&self) -> [usize; 2] {
        let reach = |axis: usize| self.dilation[axis] * (self.kernel[axis] - 1) + 1;
        [0, 1].map(|axis| (self.input[axis] + 2 * self.padding[axis] - reach(axis)) / self.stride[axis] + 1)
    }

    /// The input position under each tap at an output position, or `None` in the padding.
    fn taps(&self, position: usize) -> Vec<Option<usize>> {
        let mut taps = Vec::new();
        for (row, column) in (0..self.kernel[1]).flat_map(|row| (0..self.kernel[0]).map(move |column| (row, column))) {
            let x = (position % self.output()[0] * self.stride[0] + column * self.dilation[0])
                .wrapping_sub(self.padding[0]);
            let y =
                (position / self.output()[0] * self.stride[1] + row * self.dilation[1]).wrapping_sub(self.padding[1]);
            taps.push((x < self.input[0] && y < self.input[1]).then(|| y * self.input[0] + x));
        }
        taps
    }

    /// Turns a product of one row for each output position into this convolution.
    fn convolution(&self, client: &Client, precision: Precision, sum: Sum, [k, n]: [usize; 2]) -> Vec<Word> {
        let ([width, height], [out_width, out_height]) = (self.input, self.output());
        let mut task = Matmul::new(precision, out_width * out_height, k, n);
        let operands = client.buffers[OPERANDS].1;
        task.addresses = Addresses { a: operands, b: operands + WEIGHTS_AT as u32, c: client.buffers[RESULTS].1 };
        (task.form, task.sum) = (Form::Cube, sum);
        let kernel_bytes = precision.bytes(k) * self.kernel[0] * self.kernel[1];
        let last_output = (out_height - 1) << 16 | (out_width - 1);
        let values = [
            (0x1010, 16 * (height + 1)),
            (
                0x1014,
                (self.dilation[1] - 1) << 21 | (self.dilation[0] - 1) << 16 | self.stride[1] << 3 | self.stride[0],
            ),
            (0x1020, width << 16 | height),
            (0x1028, out_width),
            (0x1030, kernel_bytes * n),
            (0x1034, kernel_bytes),
            (0x1038, self.kernel[0] << 24 | self.kernel[1] << 16 | n),
            (0x1044, precision.bytes(width * k).div_ceil(64)),
            (0x1068, self.padding[0] << 4 | self.padding[1]),
            (0x107c, 4 * width),
            (0x1080, width * (height - 4)),
            (0x1084, width << 16 | height),
            (0x3014, last_output),
            (0x4030, out_width - 1),
            (0x4034, out_height - 1),
            (0x405c, last_output),
            (0x500c, out_width - 1),
            (0x5010, out_height - 1),
        ];
        with_all(task.program(true).unwrap(), &values)
    }

    /// The same for a depthwise one, whose output has the type of its input.
    fn depthwise(&self, client: &Client, precision: Precision, channels: usize) -> Vec<Word> {
        let (code, sum) = if precision == Precision::Fp16 { (2, Sum::Fp16) } else { (0, Sum::Int8) };
        let values = [
            (0x100c, code << 7 | code << 4 | 3),
            (0x1030, precision.bytes(channels) * self.kernel[0] * self.kernel[1]),
            (0x1038, self.kernel[0] << 24 | self.kernel[1] << 16 | 1),
            (0x3010, code << 8 | 3),
            (0x400c, 0x1fc),
            (0x4050, 0x36c),
            (0x40c0, 64 * self.output()[0] * self.output()[1]),
            (0x5044, 0x7816),
        ];
        with_all(self.convolution(client, precision, sum, [channels; 2]), &values)
    }
}

fn put_as(client: &mut Client, precision: Precision, offset: usize, values: &[i8]) {
    match precision {
        Precision::Fp16 => client.put(offset, &Vec::from_iter(values.iter().map(|&value| f16::from(value).to_bits()))),
        _ => client.put(offset, values),
    };
}

#[test]
fn convolutions_match_a_direct_sum() {
    let (mut client, mut rng) = (rocket(), fastrand::Rng::with_seed(1));
    let (k, n) = (64, 32);
    for (precision, _) in [Precision::Fp16, Precision::Int8].into_iter().cycle().zip(0..30) {
        let mut window = Window::random(&mut rng, 2);
        // Nine taps of fp16 would not fit the operands' buffer.
        window.kernel[0] = 2;
        let (positions, taps) = (window.input[0] * window.input[1], window.kernel[0] * window.kernel[1]);
        let (features, weights) = (small_integers(k * positions, &mut rng), small_integers(n * taps * k, &mut rng));
        let feature = |channel: usize, position: usize| features[channel * positions + position];
        let group = precision.tile().columns;
        let weight = |kernel: usize, tap: usize, channel: usize| {
            weights[(((kernel / group * (k / 32) + channel / 32) * taps + tap) * group + kernel % group) * 32
                + channel % 32]
        };
        put_as(&mut client, precision, 0, &cube(k, positions, 16 / precision.bytes(1), feature));
        put_as(&mut client, precision, WEIGHTS_AT, &weights);
        client.run(&[window.convolution(&client, precision, Sum::Fp32, [k, n])]).unwrap();
        let expected = cube(n, window.output()[0] * window.output()[1], 4, |kernel, position| {
            let inside = window.taps(position).into_iter().enumerate().filter_map(|(tap, at)| Some((tap, at?)));
            let products = inside.flat_map(|(tap, at)| (0..k).map(move |c| feature(c, at) * weight(kernel, tap, c)));
            products.map(f32::from).sum::<f32>()
        });
        assert_eq!(client.results::<f32>(expected.len()), expected, "{precision} {window:?}");
    }
}

#[test]
fn depthwise_convolutions_match_a_direct_sum() {
    const CHANNELS: usize = 128;
    let (mut client, mut rng) = (rocket(), fastrand::Rng::with_seed(2));
    for (precision, _) in [Precision::Fp16, Precision::Int8].into_iter().cycle().zip(0..20) {
        let window = Window::random(&mut rng, 2);
        let (positions, taps) = (window.input[0] * window.input[1], window.kernel[0] * window.kernel[1]);
        let (features, weights) =
            (small_integers(CHANNELS * positions, &mut rng), small_integers(taps * CHANNELS, &mut rng));
        let (lanes, group) = (16 / precision.bytes(1), 64 / precision.bytes(1));
        put_as(&mut client, precision, 0, &cube(CHANNELS, positions, lanes, |c, at| features[c * positions + at]));
        put_as(&mut client, precision, WEIGHTS_AT, &weights);
        // int8 also has a bias for each channel, an offset for the weights, and a value to pad with.
        let mut program = window.depthwise(&client, precision, CHANNELS);
        let mut biases = [0; CHANNELS];
        let [offset, pad] = if precision == Precision::Int8 { [2, 1] } else { [0, 0] };
        if precision == Precision::Int8 {
            biases = biases.map(|_| rng.i32(-20..20));
            let address = client.put(0xf000, &biases) as usize;
            program =
                with_all(program, &[(0x1184, 1), (0x4040, 0x2_0150), (0x4054, 2), (0x501c, 2), (0x5020, address)]);
        }
        client.run(&[program]).unwrap();
        let expected = cube(CHANNELS, window.output()[0] * window.output()[1], lanes, |c, position| {
            let own_pad = if c % 64 < 32 && c % 2 == 1 { 0 } else { pad };
            let product = |(tap, at): (usize, Option<usize>)| {
                let weight = weights[(c / group * taps + tap) * group + c % group] + offset;
                i32::from(at.map_or(own_pad, |at| features[c * positions + at]) * weight)
            };
            window.taps(position).into_iter().enumerate().map(product).sum::<i32>() + biases[c]
        });
        if precision == Precision::Int8 {
            assert!(
                client
                    .results::<i8>(expected.len())
                    .into_iter()
                    .eq(expected.iter().map(|&sum| sum.clamp(-128, 127) as i8))
            );
        } else {
            let found = client.results(expected.len()).into_iter().map(|bits| f16::from_bits(bits).to_f32() as i32);
            assert!(found.eq(expected), "{window:?}");
        }
    }
}

fn pooling(window: &Window, method: usize, channels: usize, [source, destination]: [u32; 2]) -> Vec<Word> {
    let (&Window { input: [width, height], kernel, stride, padding, .. }, [out_width, out_height]) =
        (window, window.output());
    let reciprocal = |side: usize| usize::from(f16::from_f32(65536.0 / side as f32).to_bits());
    let pad_value = [f16::ZERO, f16::NEG_INFINITY, f16::INFINITY][method];
    let writes = [
        (0x6004, 0xe),
        (0x7004, 0xe),
        (0x600c, width - 1),
        (0x6010, height - 1),
        (0x6014, channels - 1),
        (0x6018, out_width - 1),
        (0x601c, out_height - 1),
        (0x6020, channels - 1),
        (0x6024, 0x10 | method),
        (0x6034, (stride[1] - 1) << 20 | (stride[0] - 1) << 16 | (kernel[1] - 1) << 8 | (kernel[0] - 1)),
        (0x6038, reciprocal(kernel[0])),
        (0x603c, reciprocal(kernel[1])),
        (0x6040, 0x101 * (padding[1] << 4 | padding[0])),
        (0x6044, pad_value.to_bits().into()),
        (0x6070, destination as usize),
        (0x607c, 16 * out_width * out_height),
        (0x6084, (16 * out_width * out_height) | 2),
        (0x60dc, 3),
        (0x700c, width - 1),
        (0x7010, height - 1),
        (0x7014, channels - 1),
        (0x701c, source as usize),
        (0x7024, 16 * width),
        (0x7028, 16 * width * height),
        (0x7030, 2),
    ];
    program_of(&writes, 0x60)
}

#[test]
fn poolings_match_a_direct_reduction() {
    const CHANNELS: usize = 24;
    let mut rng = fastrand::Rng::with_seed(3);
    for mut client in [vendor(), rocket()] {
        for method in (0..3).cycle().take(18) {
            let window = Window::random(&mut rng, 1);
            let positions = window.input[0] * window.input[1];
            let features = small_integers(CHANNELS * positions, &mut rng);
            put_as(
                &mut client,
                Precision::Fp16,
                0,
                &cube(CHANNELS, positions, 8, |c, at| features[c * positions + at]),
            );
            let addresses = [OPERANDS, RESULTS].map(|buffer| client.buffers[buffer].1);
            client.run(&[pooling(&window, method, CHANNELS, addresses)]).unwrap();
            let expected = cube(CHANNELS, window.output()[0] * window.output()[1], 8, |c, position| {
                let taps = window.taps(position);
                let values = taps.iter().flatten().map(|at| f32::from(features[c * positions + at]));
                let average = values.clone().sum::<f32>() / taps.len() as f32;
                [average, values.clone().fold(-9.0, f32::max), values.fold(9.0, f32::min)][method]
            });
            for (bits, expected) in client.results(expected.len()).into_iter().zip(expected) {
                let tolerance = if method == 0 { expected.abs() / 800.0 } else { 0.0 };
                assert!((f16::from_bits(bits).to_f32() - expected).abs() <= tolerance, "{method} {window:?}");
            }
        }
        // `rocket` listens only for the DPU, so there each pooling ends by the watchdog.
        assert_eq!(client.board.stats().resets, if client.is_rocket { 18 } else { 0 });
    }
}

#[test]
fn a_pooling_cannot_read_a_tiny_cube_that_another_wrote() {
    for (side, outcome) in [(8, Ok(())), (4, Err(ETIMEDOUT))] {
        let mut client = vendor();
        let halving =
            |side| Window { input: [side; 2], kernel: [2; 2], stride: [2; 2], dilation: [1; 2], padding: [0; 2] };
        let [operands, results] = [OPERANDS, RESULTS].map(|buffer| client.buffers[buffer].1);
        client.run(&[pooling(&halving(side), 1, 8, [operands, results])]).unwrap();
        assert_eq!(client.run(&[pooling(&halving(side / 2), 1, 8, [results, operands])]), outcome);
    }
}

#[test]
fn an_operand_can_be_reused_within_a_job_and_not_from_another() {
    for (reuse, address_register) in [(0x1000, 0x1070), (0x2000, 0x1110)] {
        for mut client in [vendor(), rocket()] {
            // It would give 128 if it fetched the operand.
            let twos = client.put(WEIGHTS_AT, &[2u8; 2048]) as usize;
            let reusing = with_all(client.program(64, 1, true), &[(0x1040, reuse | 0xb1), (address_register, twos)]);
            client.run(&[client.program(64, 0, true), reusing.clone()]).unwrap();
            assert_eq!(client.result(1), 64);
            let skipped = if reuse == 0x1000 { 64 } else { 2048 };
            assert_eq!(client.board.stats().dma_bytes, 2 * (64 + 2048 + 128) - skipped);
            client.run(&[reusing]).unwrap();
            assert!(![64, 128].contains(&client.result(1)));
            client.assert_complains("reuses");
        }
    }
}

#[test]
fn a_first_data_bank_other_than_zero_gives_wrong_sums() {
    let mut client = vendor();
    client.run(&[with(client.program(64, 0, false), 0x1040, 0x1b1)]).unwrap();
    assert_ne!(client.result(0), 64);
    client.assert_complains("FC_DATA_BANK");
}

/// A product of one row by 16 columns, with the bytes of an fp16 one of depth 64.
fn float_product(client: &Client, sum: Sum) -> Vec<Word> {
    let (mut task, operands) = (Matmul::new(Precision::Fp16, 1, 64, 16), client.buffers[OPERANDS].1);
    task.addresses = Addresses { a: operands, b: operands + WEIGHTS_AT as u32, c: client.buffers[RESULTS].1 };
    (task.form, task.sum) = (Form::Cube, sum);
    task.program(false).unwrap()
}

#[test]
fn bf16_and_tf32_have_the_range_of_fp32_and_their_own_precision() {
    let (mut client, mut rng) = (vendor(), fastrand::Rng::with_seed(4));
    for (k, run, kept_bits) in [(64, 32, 0xffff_0000), (32, 16, 0xffff_e000)] {
        let [a, b] = [(k, 1e20), (16 * k, 1e-10)].map(|(len, size)| Vec::from_iter((0..len).map(|_| size * rng.f32())));
        let mut values = vec![(0x1024, (k - 1) << 16 | k), (0x1088, k)];
        if run == 32 {
            let top = |all: &[f32]| Vec::from_iter(all.iter().map(|value| (value.to_bits() >> 16) as u16));
            client.put(0, &top(&a));
            client.put(WEIGHTS_AT, &top(&b));
            values.extend([(0x100c, 0x1b0), (0x3010, 0x301), (0x4010, 0xac00_0003)]);
        } else {
            client.put(0, &a);
            client.put(WEIGHTS_AT, &b);
            values.extend([(0x100c, 0x3f0), (0x3010, 0x701), (0x4010, 0xb400_0005)]);
        }
        client.run(&[with_all(float_product(&client, Sum::Fp32), &values)]).unwrap();
        let cut = |value: f32| f64::from(f32::from_bits(value.to_bits() & kept_bits));
        for (column, found) in client.results::<f32>(16).into_iter().enumerate() {
            let exact: f64 = (0..k).map(|c| cut(a[c]) * cut(b[(c / run * 16 + column) * run + c % run])).sum();
            assert!((f64::from(found) / exact - 1.0).abs() < 1e-6, "{found} for {exact}");
        }
    }
}

#[test]
fn a_sum_beyond_fp16_is_an_infinity() {
    let mut client = vendor();
    put_as(&mut client, Precision::Fp16, 0, &[100; 64]);
    put_as(&mut client, Precision::Fp16, WEIGHTS_AT, &[-100; 16 * 64]);
    client.run(&[float_product(&client, Sum::Fp16)]).unwrap();
    assert_eq!(client.results::<u16>(16), [f16::NEG_INFINITY.to_bits(); 16]);
}

#[test]
fn an_integer_sum_can_be_scaled_as_it_is_cast() {
    let mut client = vendor();
    let values = [(0x4010, 0xa000_0000), (0x4084, 3), (0x4088, 1 << 31)];
    client.run(&[with_all(client.program(64, 0, false), &values)]).unwrap();
    assert_eq!(client.results::<f32>(32), [192.0; 32]);
}

/// Looks eight inputs up, at an index of 32 times the input. Below 0 the table is 0, and then entry `i` is `i`.
fn look_up(inputs: [f32; 8], offset: i32, minus_exp: usize) -> Vec<f32> {
    let mut client = vendor();
    let source = client.put(0, &inputs.map(|x| f16::from_f32(x).to_bits()));
    let mut writes = vec![(0x4004, 0xe), (0x5004, 0xe), (0x4100, 0x2_0000)];
    writes.extend(
        [(0x4104, 0); 513].into_iter().chain([(0x4100, 0x3_0000)]).chain((0..513).map(|entry| (0x4104, entry))),
    );
    writes.extend([
        (0x400c, 0x1e5),
        (0x4010, 0x4800_0002),
        (0x4020, client.buffers[RESULTS].1 as usize),
        (0x403c, 0x7_0007),
        (0x4040, 0x53),
        (0x4058, 7),
        (0x4060, 0x2_0040),
        (0x4068, usize::from(f16::from_f32(32.0).to_bits()) << 16),
        (0x4070, 0x300),
        (0x4080, offset as u32 as usize),
        (0x4084, 0x1_0001),
        (0x4088, 1 << 31 | minus_exp << 12),
        (0x4108, 0x68),
        (0x410c, 0x5_0500),
        (0x4110, 0xffff_c000),
        (0x411c, 0x4000),
        (0x5014, 7),
        (0x5018, source as usize),
        (0x5034, 1),
        (0x5044, 0x1_7849),
    ]);
    client.run(&[program_of(&writes, 0x18)]).unwrap();
    client.results(8).into_iter().map(|bits| f16::from_bits(bits).to_f32()).collect()
}

#[test]
fn a_table_spikes_just_where_its_result_and_offset_cancel() {
    let inputs = [-100.0, -1.0, 0.0, 0.5, 1.0, 7.5, 8.5, 9.0];
    let entries = [0, 0, 0, 0, 1, 7, 8, 9];
    for (offset, minus_exp, spike) in [(0, 15, 4.0), (1, 15, f32::NAN), (-8, 14, 8.0), (-1, 13, 16.0), (-9, 10, 128.0)]
    {
        let result = |count: i32| if count == 0 { spike } else { count as f32 / (1 << minus_exp) as f32 };
        assert_eq!(look_up(inputs, offset, minus_exp), entries.map(|entry| result(entry + offset)), "offset {offset}");
    }
}
