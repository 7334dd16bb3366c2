//! Attention on both engines, against f64.

use crate::data::{Data, indices};
use crate::gguf::{Random, map_halves};
use crate::rig::{Rig, chips, every_chip, options};
use hexagon_sim::Config;
use htp_host::DataType::{self, *};
use htp_host::{Attention, Engines, Op, Tensor};

const ENGINES: [Engines; 2] = [Engines::Hvx, Engines::Hmx];

struct Case {
    queries: Data,
    keys: Data,
    values: Data,
    mask: Option<Data>,
    sinks: Option<Data>,
    scores: Attention,
}

impl Case {
    /// With no mask, and `group` query heads for each of two cached ones.
    fn new(random: &mut Random, [width, tokens, group, positions]: [usize; 4]) -> Self {
        let [keys, values] = [(); 2].map(|()| Data::of(F16, [width, positions, 2, 1], |_| random.unit()));
        let queries = Data::of(F32, [width, tokens, 2 * group, 1], |_| 4.0 * random.unit());
        Self {
            queries,
            keys,
            values,
            mask: None,
            sinks: None,
            scores: Attention { scale: (width as f32).powf(-0.5), cap: 0.0, max_bias: 0.0 },
        }
    }

    /// Masks what `is_seen` denies, given a token and a position.
    fn masked(self, is_seen: impl Fn(usize, usize) -> bool) -> Self {
        let shape = [self.keys.tensor.shape[1], self.queries.tensor.shape[1], 1, 1];
        Self {
            mask: Some(Data::of(
                F16,
                shape,
                |[position, token, ..]| if is_seen(token, position) { 0.0 } else { f32::NEG_INFINITY },
            )),
            ..self
        }
    }

    fn result(&self) -> Tensor {
        let [_, tokens, heads, sequences] = self.queries.tensor.shape;
        Tensor::contiguous(F32, [self.values.tensor.shape[0], heads, tokens, sequences])
    }

    fn run(&self, rig: &Rig, engines: Engines) -> Vec<f64> {
        let mut device = *rig.session.device();
        device.attention_engines = engines;
        let [queries, keys, values] = [&self.queries, &self.keys, &self.values].map(|data| data.tensor);
        let [mask, sinks] = [&self.mask, &self.sinks].map(|data| data.as_ref().map(|data| data.tensor));
        let op = Op::Attention { queries, keys, values, mask, sinks, scores: self.scores };
        let inputs: Vec<_> =
            [&self.queries, &self.keys, &self.values].into_iter().chain(&self.mask).chain(&self.sinks).collect();
        let outcome = rig.try_compute(&device, op, &inputs, self.result());
        let (result, report) =
            outcome.unwrap_or_else(|error| panic!("{op:?}: {error}; {:?}", rig.simulator.last_fault()));
        assert_eq!(report.hmx_ops, usize::from(engines == Engines::Hmx && device.hmx));
        result.values()
    }

    fn reference(&self) -> Vec<f64> {
        let ([depth, _, heads, _], [width, positions, cached, _]) =
            (self.queries.tensor.shape, self.values.tensor.shape);
        let [scale, cap, max_bias] = [self.scores.scale, self.scores.cap, self.scores.max_bias].map(f64::from);
        let (keys, values, base) = (self.keys.values(), self.values.values(), 1 << heads.ilog2());
        let [_, rows @ ..] = self.result().shape;
        let row = |[_, head, token, sequence]: [usize; 4]| {
            let query: Vec<_> = (0..depth).map(|column| self.queries.at([column, token, head, sequence])).collect();
            let first = head / (heads / cached) * positions;
            let power = if head < base { (head + 1) as f64 } else { (2 * (head - base) + 1) as f64 / 2.0 };
            let scores = (0..positions).map(|position| {
                let dot =
                    scale * query.iter().zip(&keys[(first + position) * depth..]).map(|(q, k)| q * k).sum::<f64>();
                let bias = self.mask.as_ref().map_or(0.0, |mask| mask.at([position, token, head, sequence]));
                (if cap == 0.0 { dot } else { cap * (dot / cap).tanh() })
                    + bias * (-max_bias * power / base as f64).exp2()
            });
            let scores: Vec<_> = scores.chain(self.sinks.as_ref().map(|sinks| sinks.at([head, 0, 0, 0]))).collect();
            let top = scores.iter().copied().fold(-1e30, f64::max);
            let weights: Vec<_> = scores.iter().map(|score| (score - top).exp()).collect();
            let total = weights.iter().sum::<f64>().max(1e-30);
            let column = |column| {
                (0..positions)
                    .map(|position| weights[position] * values[(first + position) * width + column])
                    .sum::<f64>()
            };
            (0..width).map(|index| column(index) / total).collect::<Vec<_>>()
        };
        indices([1, rows[0], rows[1], rows[2]]).flat_map(row).collect()
    }

    /// Compares both engines with the reference.
    #[track_caller]
    fn check(&self, rig: &Rig, tolerance: f64) {
        let expected = self.reference();
        for engines in ENGINES {
            self.compare(rig, engines, [&self.run(rig, engines), &expected], tolerance);
        }
    }

    /// Holds each row to within `tolerance` of its length. A row with nothing to attend to must be zeros.
    #[track_caller]
    fn compare(&self, rig: &Rig, engines: Engines, [got, expected]: [&[f64]; 2], tolerance: f64) {
        let width = self.values.tensor.shape[0];
        for (row, (got, expected)) in got.chunks(width).zip(expected.chunks(width)).enumerate() {
            let error = got.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
            let (length, chip) = (expected.iter().map(|x| x * x).sum::<f64>().sqrt(), rig.simulator.config().chip);
            assert!(
                error <= tolerance * length,
                "{chip} {engines:?}: {error:e} of {length:e} in row {row} of {} by {}",
                self.queries.tensor,
                self.keys.tensor
            );
        }
    }
}

/// Random codes, with the scale that `scale` gives for a position and a block of its row.
fn q8_cache(random: &mut Random, shape: [usize; 4], scale: impl Fn(usize, usize) -> f32) -> Data {
    let blocks = indices([shape[0] / 32, shape[1], shape[2], shape[3]]);
    let bytes = blocks.flat_map(|[block, position, ..]| {
        [&half::f16::from_f32(scale(position, block)).to_le_bytes()[..], &random.bytes(32)].concat()
    });
    Data { tensor: Tensor::contiguous(Q8_0, shape), bytes: bytes.collect() }
}

const CACHE_TYPES: [DataType; 10] = [F32, F16, BF16, F8_E4M3, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, IQ4_NL];

/// Random values of about 1, with the heads of a position together as in a model. Those of a position and a head are multiplied
/// by their `gain`, unless they are F16 or F8.
fn cache_of(random: &mut Random, data_type: DataType, shape: [usize; 4], gain: impl Fn(usize, usize) -> f32) -> Data {
    let ([_, positions, heads, _], mut tensor) = (shape, Tensor::contiguous(data_type, shape));
    let row_bytes = tensor.strides[1];
    tensor.strides[1..3].copy_from_slice(&[row_bytes * heads, row_bytes]);
    if matches!(data_type, F32 | BF16) {
        return Data::new(tensor, |[_, position, head, _]| random.unit() * gain(position, head));
    }
    let mut bytes = random.blocks(data_type, positions * heads * row_bytes);
    let usual = match data_type {
        F16 => 128.0,
        Q8_0 | IQ4_NL => 1.0,
        Q4_0 | Q4_1 => 16.0,
        _ => 8.0,
    };
    for (cell, row) in bytes.chunks_mut(row_bytes).enumerate() {
        let gain = if data_type == F16 { 1.0 } else { gain(cell / heads, cell % heads) };
        map_halves(data_type, row, |half| half * usual * gain);
    }
    Data { tensor, bytes }
}

/// Few tokens join the heads where those are whole vectors, and many share each block.
#[test]
fn keys_and_values_of_every_type() {
    let mut random = Random(21);
    for rig in chips().map(Rig::new) {
        for (round, [width, tokens, positions]) in [[64, 1, 301], [96, 3, 70], [128, 33, 130]].into_iter().enumerate() {
            for (number, keys) in CACHE_TYPES.into_iter().enumerate() {
                let mut case = Case::new(&mut random, [width, tokens, 2, positions]);
                let values = CACHE_TYPES[(number + 3 * round) % CACHE_TYPES.len()];
                [case.keys, case.values] = [keys, values]
                    .map(|data_type| cache_of(&mut random, data_type, [width, positions, 2, 1], |_, _| 1.0));
                case.check(&rig, 5e-3);
            }
        }
    }
}

/// A cell beyond fp16 gives right results, one that is not finite gives NaN, and neither changes a bit of the head that is joined to it.
#[test]
fn an_unusual_cell_of_any_type_keeps_to_its_head() {
    const WIDTH: usize = 64;
    let types = CACHE_TYPES.into_iter().filter(|data_type| ![F16, F8_E4M3].contains(data_type));
    for (rig, data_type) in chips().flat_map(|chip| types.clone().map(move |data_type| (Rig::new(chip), data_type))) {
        let cache =
            |seed, head, gain| {
                cache_of(&mut Random(seed), data_type, [WIDTH, 90, 2, 1], |at, own| {
                    if (at, own) == (70, head) { gain } else { 1.0 }
                })
            };
        let mut case = Case::new(&mut Random(22), [WIDTH, 1, 2, 90]);
        // These are exact in fp16, and give the large key an ordinary score, so a wrong factor on it would show.
        case.scores.scale = std::f32::consts::LN_2 / 8.0;
        case.queries = Data::new(case.queries.tensor, |at| case.queries.at(at).signum() as f32 / (1 << 17) as f32);
        (case.keys, case.values) = (cache(0, 0, 1.0), cache(1, 0, 1.0));
        let clean = ENGINES.map(|engines| case.run(&rig, engines));
        for (head, is_key, gain) in
            [(0, true, 3e5), (1, true, 3e5), (1, false, 3e5), (0, true, f32::NAN), (1, false, f32::NAN)]
        {
            let [key_gain, value_gain] = if is_key { [gain, 1.0] } else { [1.0, gain] };
            (case.keys, case.values) = (cache(0, head, key_gain), cache(1, head, value_gain));
            let context = format!("{gain} in head {head} of {data_type} on {}", rig.simulator.config().chip);
            for (engines, clean) in ENGINES.into_iter().zip(&clean) {
                let got = case.run(&rig, engines);
                let [own, other] = [head, 1 - head].map(|head| 2 * head * WIDTH..2 * (head + 1) * WIDTH);
                assert!(got[other.clone()] == clean[other], "{context}");
                match gain.is_nan() {
                    true => assert!(got[own].iter().all(|x| x.is_nan()), "{context}"),
                    false => case.compare(&rig, engines, [&got, &case.reference()], 5e-3),
                }
            }
        }
    }
}

#[test]
fn any_shape_with_any_options() {
    let mut random = Random(1);
    for (chip, vtcm_bytes) in chips().flat_map(|chip| [(chip, 0), (chip, 256 << 10)]) {
        let mut options = options();
        options.vtcm_bytes = vtcm_bytes;
        let rig = Rig::with(Config::new(chip), &options);
        for round in 0..12 {
            let shape @ [width, tokens, group, positions] = [
                [32, 40, 64, 96, 128][random.below(5)],
                1 + random.below(1 << (round % 6)),
                1 + random.below(5),
                1 + random.below(700),
            ];
            let mut case = Case::new(&mut random, shape);
            case.queries = Data::of(F32, [width, tokens, 2 * group, 1 + round % 2], |_| 4.0 * random.unit());
            let mask = [
                positions,
                tokens + random.below(3),
                [1, 2, 2 * group][random.below(3)],
                1 + round % 2 * random.below(2),
            ];
            case.mask = (round % 4 > 0).then(|| {
                Data::of(F16, mask, |_| if random.below(4) == 0 { f32::NEG_INFINITY } else { 2.0 * random.unit() })
            });
            case.sinks = (random.below(2) == 0).then(|| Data::of(F32, [2 * group, 1, 1, 1], |_| 6.0 * random.unit()));
            (case.scores.cap, case.scores.max_bias) = ([0.0, 2.0][random.below(2)], [0.0, 8.0][random.below(2)]);
            for cache in [&mut case.keys, &mut case.values].into_iter().filter(|_| width % 32 == 0) {
                if random.below(3) == 0 {
                    *cache = q8_cache(&mut random, cache.tensor.shape, |_, _| 0.008);
                }
            }
            case.check(&rig, 5e-3);
        }
    }
}

#[test]
fn hmx_gives_the_same_bits_however_the_engines_interleave() {
    let case = Case::new(&mut Random(2), [64, 70, 3, 700]).masked(|token, position| position <= 630 + token);
    for chip in chips() {
        let run = |seed| {
            let mut config = Config::new(chip);
            config.seed = seed;
            case.run(&Rig::with(config, &options()), Engines::Hmx)
        };
        let first = run(0);
        assert!((1..5).all(|seed| run(seed) == first), "{chip}");
    }
}

/// v75 has no infinity, and v79 makes NaN of its differences.
#[test]
fn masked_blocks_and_rows_give_the_cpus_answer_everywhere() {
    let windows = [0..0, 0..1, 1199..1200, 600..640, 1030..1200, 0..1200, 63..65];
    let is_seen =
        |token: usize, position| windows[token].contains(&position) && (token != 5 || !(64..1100).contains(&position));
    let case = Case::new(&mut Random(3), [64, 7, 2, 1200]).masked(is_seen);
    let nothing = Case::new(&mut Random(3), [64, 2, 2, 600]).masked(|_, _| false);
    let x = Data::of(F32, [1200, 7, 1, 1], |[column, ..]| (column % 7) as f32);
    let mask = case.mask.as_ref().unwrap();
    for rig in chips().map(Rig::new) {
        case.check(&rig, 4e-3);
        nothing.check(&rig, 0.0);
        let op = Op::SoftMax { x: x.tensor, mask: Some(mask.tensor), sinks: None, scale: 1.0, max_bias: 0.0 };
        let weights = rig.compute(op, &[&x, mask], x.tensor);
        for at @ [position, token, ..] in indices(x.tensor.shape) {
            let weight = weights.at(at);
            // Unlike attention, the CPU's softmax makes NaN of a row with nothing in it.
            let is_right = if token == 0 {
                weight.is_nan()
            } else {
                weight.is_finite() && (weight > 1e-30) == is_seen(token, position)
            };
            assert!(is_right, "{weight} at {at:?}");
        }
    }
}

/// The values have a large mean, so a sum that lost its small terms would show. One position outweighs each other by e^11.
#[test]
fn long_caches_do_not_drift() {
    let mut random = Random(4);
    for (positions, peak) in [(8192, 0), (32_768, 0), (32_768, 32_767)] {
        let mut case = Case::new(&mut random, [64, 1, 2, positions]);
        case.values = Data::new(
            case.values.tensor,
            |[_, position, ..]| if position == peak { -1.0 } else { 3.0 + random.unit() },
        );
        case.mask =
            Some(Data::of(F16, [positions, 1, 1, 1], |[position, ..]| if position == peak { 11.0 } else { 0.0 }));
        case.queries = Data::new(case.queries.tensor, |_| random.unit());
        let reference = case.reference();
        for (rig, engines) in chips().flat_map(|chip| ENGINES.map(|engines| (Rig::new(chip), engines))) {
            let worst = case
                .run(&rig, engines)
                .iter()
                .zip(&reference)
                .map(|(a, b)| (a - b).abs())
                .max_by(f64::total_cmp)
                .unwrap();
            assert!(worst < 4e-3, "{} {engines:?}: off by {worst} over {positions}", rig.simulator.config().chip);
        }
    }
}

/// fp16 would be too coarse for such scores, and too short for such sums.
#[test]
fn large_scores_and_values_keep_their_precision() {
    let mut random = Random(5);
    let mut case = Case::new(&mut random, [64, 20, 2, 300]);
    case.keys = Data::new(case.keys.tensor, |[column, ..]| if column == 0 { 2000.0 } else { random.unit() });
    case.values = Data::new(case.values.tensor, |_| 40_000.0 + 20_000.0 * random.unit());
    let mut beyond = Case::new(&mut random, [64, 3, 1, 2]);
    beyond.keys = Data::new(beyond.keys.tensor, |_| 60_000.0);
    beyond.values = Data::new(beyond.values.tensor, |_| 32_768.0);
    for rig in every_chip().map(Rig::new) {
        case.check(&rig, 2e-3);
        beyond.check(&rig, 2e-3);
    }
}

/// Its values reach 128 times fp16's largest, and beside it the CPU takes such queries too.
#[test]
fn a_q8_cache_keeps_its_whole_range() {
    const USUAL: f32 = 0.008;
    let is_seen = |token: usize, position: usize| position <= 120 + 2 * token;
    for (rig, width) in every_chip().flat_map(|chip| [32, 160].map(|width| (Rig::new(chip), width))) {
        let shape = [width, 150, 2, 1];
        // Token 5 is the first to see one. Its neighbours have values that only HMX's sums cannot hold.
        let cache = |seed, scale: f32| {
            q8_cache(&mut Random(seed), shape, |position, block| match position {
                130 | 141 if block == width / 32 - 1 => scale,
                100 if seed == 1 => 100.0,
                _ => USUAL,
            })
        };
        let mut case = Case::new(&mut Random(12), [width, 13, 2, 150]).masked(is_seen);
        (case.keys, case.values) = (cache(0, USUAL), cache(1, USUAL));
        let earlier = |case: &Case| ENGINES.map(|engines| case.run(&rig, engines)[..5 * 4 * width].to_vec());
        let expected = earlier(&case);
        for scale in [511.0, 512.0, -65_504.0] {
            for (key_scale, value_scale) in [(scale, USUAL), (USUAL, scale), (scale, scale)] {
                (case.keys, case.values) = (cache(0, key_scale), cache(1, value_scale));
                case.check(&rig, 5e-3);
                assert!(earlier(&case) == expected, "{key_scale}, {value_scale} on {}", rig.simulator.config().chip);
            }
        }

        // These queries and keys give ordinary scores, so a wrong factor on either would show.
        let (mut random, queries) = (Random(13), case.queries.tensor);
        case.keys = q8_cache(&mut random, shape, |_, _| 1.0 / (1 << 24) as f32);
        case.queries = Data::new(queries, |[_, token, ..]| random.unit() * if token % 3 == 0 { 8e5 } else { 1e3 });
        case.check(&rig, 5e-3);
        case.keys = q8_cache(&mut random, shape, |position, _| if position % 2 == 0 { 520.0 } else { 400.0 });
        case.queries = Data::new(queries, |[column, token, ..]| if column == token { 1.0 / 4096.0 } else { 0.0 });
        case.check(&rig, 5e-3);
    }
}

/// With ALiBi's least slope, even the lowest finite mask would leave a cell most of its weight.
#[test]
fn a_masked_cell_with_a_high_score_has_no_weight() {
    let mut case = Case::new(&mut Random(6), [1, 1, 2, 2]).masked(|_, position| position == 0);
    case.queries = Data::new(case.queries.tensor, |_| 1.0);
    case.values = Data::new(case.values.tensor, |_| 1.0);
    case.scores.max_bias = 16.0;
    for (rig, lead) in chips().flat_map(|chip| [6.0, 40.0].map(|lead| (Rig::new(chip), lead))) {
        case.keys = Data::new(case.keys.tensor, |[_, position, ..]| lead * position as f32);
        case.check(&rig, 1e-3);
    }
}

/// A cache keeps the cells of other sequences, and of tokens that were removed.
#[test]
fn cells_that_no_query_sees_change_no_bit() {
    let is_seen = |token: usize, position: usize| position % 5 != 2 && position <= 150 + token;
    // ALiBi makes the scores long.
    let kinds = [(1, 4, 8.0), (20, 2, 8.0), (1, 4, 0.0), (20, 2, 0.0)];
    for (rig, (tokens, group, max_bias)) in chips().flat_map(|chip| kinds.map(|kind| (Rig::new(chip), kind))) {
        let mut case = Case::new(&mut Random(7), [64, tokens, group, 200]).masked(is_seen);
        case.scores.max_bias = max_bias;
        let clean = [&mut case.keys, &mut case.values].map(|cache| {
            // As in a model, so that heads go in pairs for one token.
            cache.tensor.strides = [2, 256, 128, 256 * 200];
            cache.clone()
        });
        let expected = ENGINES.map(|engines| case.run(&rig, engines));
        for filler in [0.0, 100.0, -65_504.0, f32::INFINITY, f32::NAN] {
            [case.keys, case.values] = clean.each_ref().map(|clean| {
                Data::new(clean.tensor, |at| if is_seen(tokens - 1, at[1]) { clean.at(at) as f32 } else { filler })
            });
            let chip = rig.simulator.config().chip;
            assert!(ENGINES.map(|engines| case.run(&rig, engines)) == expected, "{filler} for {tokens} on {chip}");
        }
    }
}

/// Under a causal mask, the later tokens of a batch see cells that the earlier ones do not.
#[test]
fn a_cell_that_other_queries_see_changes_no_bit() {
    const WIDTH: usize = 64;
    let position = 70;
    for (rig, tokens) in chips().flat_map(|chip| [2, 37].map(|tokens| (Rig::new(chip), tokens))) {
        let first_to_see = tokens / 2;
        let mut case = Case::new(&mut Random(9), [WIDTH, tokens, 2, 128])
            .masked(|token, at| at + first_to_see <= position + token);
        let clean = [&mut case.keys, &mut case.values].map(|cache| {
            cache.tensor.strides = [2, 256, 128, 256 * 128];
            cache.clone()
        });
        let earlier = |case: &Case| ENGINES.map(|engines| case.run(&rig, engines)[..first_to_see * 4 * WIDTH].to_vec());
        let expected = earlier(&case);
        for filler in [100.0, 900.0, -65_504.0] {
            [case.keys, case.values] = clean.each_ref().map(|clean| {
                Data::new(clean.tensor, |at| if at[1] == position { filler } else { clean.at(at) as f32 })
            });
            assert!(earlier(&case) == expected, "{filler} for {tokens} on {}", rig.simulator.config().chip);
        }
        // With the last filler, the rounding of a query to fp16 cannot change which cell wins.
        case.check(&rig, 3e-3);
    }
}

#[test]
fn scores_of_many_millions_keep_their_order() {
    for (rig, sign) in chips().flat_map(|chip| [1.0, -1.0].map(|sign| (Rig::new(chip), sign))) {
        let mut case = Case::new(&mut Random(10), [64, 3, 1, 9]);
        case.scores.scale = 1.0;
        case.queries = Data::new(case.queries.tensor, |_| sign * 60_000.0);
        case.keys = Data::new(case.keys.tensor, |[_, position, ..]| 100.0 * (1 + position * 4 % 9) as f32);
        case.check(&rig, 2e-3);
    }
}

#[test]
fn a_nan_in_a_mask_or_a_sink_reaches_its_rows() {
    const WIDTH: usize = 64;
    for (rig, engines) in chips().flat_map(|chip| ENGINES.map(|engines| (Rig::new(chip), engines))) {
        let mut case = Case::new(&mut Random(11), [WIDTH, 5, 2, 100]);
        case.mask = Some(Data::of(F16, [100, 5, 1, 1], |at| if at[..2] == [80, 3] { f32::NAN } else { 0.0 }));
        case.sinks = Some(Data::row(&[0.0, f32::NAN, 0.0, 0.0]));
        for (row, got) in case.run(&rig, engines).chunks(WIDTH).enumerate() {
            assert_eq!(got[0].is_nan(), row / 4 == 3 || row % 4 == 1, "row {row} on {}", rig.simulator.config().chip);
        }
    }
}

#[test]
fn a_scale_that_is_not_finite_gives_nan_though_its_codes_are_zero() {
    for (rig, engines) in chips().flat_map(|chip| ENGINES.map(|engines| (Rig::new(chip), engines))) {
        for (is_key, scale) in [(true, f32::NAN), (false, f32::NAN), (false, f32::INFINITY)] {
            let mut case = Case::new(&mut Random(14), [32, 3, 1, 4]);
            let mut cache =
                q8_cache(&mut Random(15), [32, 4, 2, 1], |position, _| if position == 0 { scale } else { 0.01 });
            cache.bytes.chunks_mut(34).for_each(|block| block[2..].fill(0));
            *(if is_key { &mut case.keys } else { &mut case.values }) = cache;
            assert!(case.run(&rig, engines).iter().all(|x| x.is_nan()), "{scale} on {}", rig.simulator.config().chip);
        }
    }
}

#[test]
fn a_nan_reaches_the_rows_that_see_it_and_no_others() {
    const WIDTH: usize = 64;
    let (position, cached_head) = (70, 1);
    for (rig, tokens) in chips().flat_map(|chip| [2, 40].map(|tokens| (Rig::new(chip), tokens))) {
        let first_to_see = tokens / 2;
        for (operand, poison) in (0..3).flat_map(|operand| [(operand, f32::NAN), (operand, f32::INFINITY)]) {
            let mut case = Case::new(&mut Random(8), [WIDTH, tokens, 2, 128])
                .masked(|token, at| at + first_to_see <= position + token);
            for cache in [&mut case.keys, &mut case.values] {
                cache.tensor.strides = [2, 256, 128, 256 * 128];
            }
            let clean = ENGINES.map(|engines| case.run(&rig, engines));
            let (data, place) = match operand {
                0 => (&mut case.queries, [5, first_to_see, 3, 0]),
                1 => (&mut case.keys, [5, position, cached_head, 0]),
                _ => (&mut case.values, [5, position, cached_head, 0]),
            };
            *data = Data::new(data.tensor, |at| if at == place { poison } else { data.at(at) as f32 });
            for (engines, clean) in ENGINES.into_iter().zip(clean) {
                for (row, (got, clean)) in case.run(&rig, engines).chunks(WIDTH).zip(clean.chunks(WIDTH)).enumerate() {
                    let (token, head) = (row / 4, row % 4);
                    let sees_it = match operand {
                        0 => (token, head) == (first_to_see, 3),
                        _ => token >= first_to_see && head / 2 == cached_head,
                    };
                    let is_right = if sees_it { got[5].is_nan() } else { got == clean };
                    let chip = rig.simulator.config().chip;
                    assert!(
                        is_right,
                        "{poison} in operand {operand}, row {row} of {tokens} tokens on {chip} {engines:?}"
                    );
                }
            }
        }
    }
}

/// A model's cache has the heads of one position together, and for few tokens they are joined.
#[test]
fn neighbouring_heads_keep_to_their_own_cells() {
    for chip in chips() {
        let (rig, mut random) = (Rig::new(chip), Random(9));
        for [width, tokens, group, cached] in [[64, 1, 4, 8], [64, 3, 3, 2], [64, 2, 1, 4], [128, 1, 2, 4]] {
            let mut case = Case::new(&mut random, [width, tokens, 1, 900]).masked(|token, at| at + 5 * token < 890);
            case.queries = Data::of(F32, [width, tokens, group * cached, 1], |_| 4.0 * random.unit());
            let mut cache = Tensor::contiguous(F16, [width, 900, cached, 1]);
            cache.strides[1..3].copy_from_slice(&[2 * width * cached, 2 * width]);
            // The last head has an outlier in each half.
            let is_outlier = |at: [usize; 4]| at == [7, 333, cached - 1, 0];
            case.keys = Data::new(cache, |at| if is_outlier(at) { 30_000.0 } else { random.unit() });
            case.values = Data::new(cache, |at| if is_outlier(at) { 30_000.0 } else { random.unit() });
            case.check(&rig, 4e-3);
        }
    }
}

/// Short scores have no room to spare at either end, and a block's greatest may lie far from another's.
#[test]
fn scores_and_biases_near_the_limits_of_a_halfword_are_right() {
    const WIDTH: usize = 64;
    // Whole numbers, which fp16 does not round.
    const LEVELS: [f32; 8] = [-66.0, -61.0, -59.0, -40.0, 0.0, 59.0, 61.0, 66.0];
    for (rig, bias) in every_chip().flat_map(|chip| [1.99, 2.0, 40.0].map(|bias| (Rig::new(chip), bias))) {
        let mut random = Random(16);
        let mut case = Case::new(&mut random, [WIDTH, 2 * LEVELS.len(), 1, 1100]);
        case.scores.scale = std::f32::consts::LN_2;
        case.queries =
            Data::new(case.queries.tensor, |[column, token, ..]| [LEVELS[token / 2], 1.0, 0.0][column.min(2)]);
        // The odd tokens also see the last cells, whose scores are about zero.
        case.keys = Data::new(case.keys.tensor, |[column, at, ..]| {
            [f32::from(at < 1090), -((at % 2) as f32), 0.0][column.min(2)]
        });
        case.mask = Some(Data::of(F16, [1100, 2 * LEVELS.len(), 1, 1], |[at, token, ..]| match at % 3 {
            _ if at >= 1090 && token % 2 == 0 => f32::NEG_INFINITY,
            kind => [bias, -bias, f32::NEG_INFINITY][kind],
        }));
        case.check(&rig, 4e-3);
    }
}

/// A rig for each chip, with all its VTCM and with so little that blocks are short and come in pieces.
fn rigs_for_prompts(seed: u64) -> impl Iterator<Item = Rig> {
    chips().flat_map(move |chip| {
        [0, 1280 << 10, 1536 << 10].map(|vtcm_bytes| {
            let (mut config, mut options) = (Config::new(chip), options());
            (config.seed, options.vtcm_bytes) = (seed, vtcm_bytes);
            Rig::with(config, &options)
        })
    })
}

/// With this many queries the threads share each block. No size here is a whole number of quads, units or pieces.
#[test]
fn prompts_of_any_shape_are_right_however_the_threads_interleave() {
    let mut random = Random(18);
    for shape @ [width, tokens, group, positions] in [[64, 203, 3, 333], [128, 150, 2, 650], [96, 61, 9, 130]] {
        // The first token sees nothing, and in the longest cache many see nothing of the last block.
        let mut case = Case::new(&mut random, shape).masked(|token, at| at * tokens < token * positions);
        if width == 96 {
            case.values = q8_cache(&mut random, case.values.tensor.shape, |_, _| 0.008);
            case.sinks = Some(Data::of(F32, [2 * group, 1, 1, 1], |_| 6.0 * random.unit()));
        }
        let expected = case.reference();
        for (rig, reseeded) in rigs_for_prompts(0).zip(rigs_for_prompts(1)) {
            let got = case.run(&rig, Engines::Hmx);
            case.compare(&rig, Engines::Hmx, [&got, &expected], 4e-3);
            assert!(case.run(&reseeded, Engines::Hmx) == got, "{shape:?} on {}", rig.simulator.config().chip);
        }
    }
}

/// What one thread finds in any piece of a block, every thread that reads the block must heed.
#[test]
fn an_unusual_cell_of_a_prompt_reaches_only_the_tokens_after_it() {
    const WIDTH: usize = 128;
    const TOKENS: usize = 256;
    // Two heads for each of two cached ones.
    const ROW: usize = 4 * WIDTH;
    let mut case = Case::new(&mut Random(19), [WIDTH, TOKENS, 2, TOKENS]).masked(|token, at| at <= token);
    let clean = [case.keys.clone(), case.values.clone()];
    for rig in rigs_for_prompts(0) {
        let chip = rig.simulator.config().chip;
        [case.keys, case.values] = clean.clone();
        let expected = case.run(&rig, Engines::Hmx);
        for (half, position, filler) in [(0, 10, f32::NAN), (1, 200, f32::NAN), (0, 240, 30_000.0), (1, 70, 30_000.0)] {
            let mut cache = clean.clone();
            let cell = |at: [usize; 4]| if at[..2] == [5, position] { filler } else { clean[half].at(at) as f32 };
            cache[half] = Data::new(clean[half].tensor, cell);
            [case.keys, case.values] = cache;
            let got = case.run(&rig, Engines::Hmx);
            let (before, after) = got.split_at(position * ROW);
            assert!(before == &expected[..position * ROW], "{filler} at {position} on {chip}");
            if filler.is_nan() {
                assert!(after.iter().all(|x| x.is_nan()), "NaN at {position} on {chip}");
            } else {
                case.compare(&rig, Engines::Hmx, [&got, &case.reference()], 4e-3);
            }
        }
    }
}

#[test]
fn a_q8_cache_keeps_its_whole_range_in_any_piece_of_a_block() {
    const TOKENS: usize = 256;
    let mut random = Random(20);
    let mut case = Case::new(&mut random, [128, TOKENS, 2, TOKENS]).masked(|token, at| at <= token);
    let scale = |position: usize, _| if position % 100 == 30 { 600.0 } else { 0.008 };
    case.values = q8_cache(&mut random, case.values.tensor.shape, scale);
    let expected = case.reference();
    for rig in rigs_for_prompts(0) {
        case.compare(&rig, Engines::Hmx, [&case.run(&rig, Engines::Hmx), &expected], 5e-3);
    }
}

/// Units have whole quads of tokens where that is quicker, which may leave the last with very few.
#[test]
fn a_few_tokens_beyond_whole_quads_are_right() {
    let mut random = Random(19);
    for tokens in [33, 59, 101, 129] {
        let case = Case::new(&mut random, [64, tokens, 4, 600]).masked(|token, at| at + tokens <= 600 + token);
        let expected = case.reference();
        for rig in chips().map(Rig::new) {
            case.compare(&rig, Engines::Hmx, [&case.run(&rig, Engines::Hmx), &expected], 4e-3);
        }
    }
}

#[test]
fn many_queries_read_a_long_cache_once() {
    let case = Case::new(&mut Random(17), [64, 192, 2, 3000]).masked(|token, at| at <= 2800 + token);
    let bytes = |data: &Data| data.tensor.extent() as u64;
    // Each of the two cached heads takes the mask once.
    let least =
        bytes(&case.keys) + bytes(&case.values) + 2 * (bytes(&case.queries) + case.mask.as_ref().map_or(0, bytes));
    for rig in chips().map(Rig::new) {
        let before = rig.simulator.stats().dma_bytes;
        case.run(&rig, Engines::Hmx);
        let moved = rig.simulator.stats().dma_bytes - before;
        assert!(moved <= least + least / 50, "{moved} bytes for {least} on {}", rig.simulator.config().chip);
    }
}
