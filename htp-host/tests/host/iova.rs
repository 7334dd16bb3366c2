//! Buffers that do not all fit the IOVA space.

use crate::data::Data;
use crate::rig::{assert_all_given_back, chips, driver};
use crate::several_npus::on_npus;
use hexagon_sim::{Platform, Simulator};
use htp_host::{Binary, Buffer, DataType, Error, Op, Options, Session, Task};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use std::sync::Arc;

const MIB: usize = 1 << 20;
/// What the control block, a board and the sum take, and less than 1 MiB more.
const OWN: usize = 4 * MIB;
/// Enough for two NPUs to share an op.
const ELEMENTS: usize = 4096;
const ROW_BYTES: usize = 4 * ELEMENTS;

fn chip_with(mut platform: Platform, iova_bytes: usize, npus: u32) -> (Arc<Simulator>, Options) {
    let (mut config, mut options) = on_npus(chips().next().unwrap(), npus);
    platform.iova_bytes = iova_bytes as u64;
    (config.platform, options.hmx, options.hvx_threads) = (platform, false, 2);
    (Arc::new(Simulator::new(config).unwrap()), options)
}

/// Buffers whose last rows hold their numbers, from 1.
struct Model {
    weights: Vec<Buffer>,
    sum: Buffer,
    session: Session,
}

impl Model {
    fn new(session: Session, sizes: impl IntoIterator<Item = usize>) -> Self {
        let weights = sizes.into_iter().zip(1u8..).map(|(size, number)| {
            let buffer = session.alloc(size).unwrap();
            buffer.write(|bytes| bytemuck::cast_slice_mut(&mut bytes[size - ROW_BYTES..]).fill(f32::from(number)));
            buffer
        });
        Self { weights: weights.collect(), sum: session.alloc(ROW_BYTES).unwrap(), session }
    }

    /// Adds up those buffers' rows, checks the sum, and gives the bytes that the DSP had to map.
    fn add_up(&self, order: impl Iterator<Item = usize> + Clone) -> Result<u64, Error> {
        let row = Data::of(DataType::F32, [ELEMENTS, 1, 1, 1], |_| 0.0).tensor;
        let plan = self.session.device().plan(&Op::Binary { a: row, b: row, operation: Binary::Add }, &row).unwrap();
        let task = |at: usize| {
            let term = self.weights[at].flat(self.weights[at].len() - ROW_BYTES);
            Task { plan: &plan, inputs: vec![self.sum.flat(0), term], outputs: vec![self.sum.flat(0)] }
        };
        self.sum.write(|bytes| bytes.fill(0));
        let report = self.session.run(&Vec::from_iter(order.clone().map(task)))?;
        let expected = order.map(|at| at as f32 + 1.0).sum::<f32>();
        let sums = self.sum.read(|bytes| bytemuck::cast_slice::<_, f32>(bytes).to_vec());
        assert!(sums.iter().all(|sum| (sum - expected).abs() < 0.01), "{} for {expected}", sums[0]);
        Ok(report.mapped_bytes)
    }
}

#[test]
fn a_cycle_registers_again_little_more_than_what_does_not_fit() {
    for platform in [Platform::ANDROID, Platform::LINUX] {
        let (simulator, options) = chip_with(platform, OWN + 24 * MIB, 1);
        let model = Model::new(Session::open(driver(&simulator, &[]).unwrap(), &options).unwrap(), [MIB; 36]);
        let tokens: Vec<_> = (0..10).map(|_| model.add_up(0..36).unwrap()).collect();
        let mapped = tokens[3..].iter().sum::<u64>() as f64 / 7.0 / MIB as f64;
        assert!((12.0..12.0 * 1.3).contains(&mapped), "{mapped} MiB");
        drop(model);
        assert_all_given_back(&simulator);
    }
}

#[test]
fn an_idle_session_gives_its_space_to_another() {
    for (platform, own_process) in [(Platform::ANDROID, false), (Platform::WINDOWS, true)] {
        let (simulator, mut options) = chip_with(platform, 2 * OWN + 8 * MIB, 1);
        let driver = driver(&simulator, &[]).unwrap();
        let first = Model::new(Session::open(driver.clone(), &options).unwrap(), [MIB; 12]);
        options.own_process = own_process;
        let second = Model::new(Session::open(driver, &options).unwrap(), [6 * MIB]);
        for _ in 0..2 {
            first.add_up(0..12).unwrap();
            second.add_up(0..1).unwrap();
        }
    }
}

#[test]
fn an_op_that_cannot_have_room_gives_the_bytes_and_the_remedy() {
    let (simulator, options) = chip_with(Platform::LINUX, OWN + 4 * MIB, 1);
    let model = Model::new(Session::open(driver(&simulator, &[]).unwrap(), &options).unwrap(), [MIB, 6 * MIB]);
    let message = model.add_up(0..2).unwrap_err().to_string();
    assert!(["6291456 bytes", "IOVA", "GGML_HEXAGON_MBUF"].iter().all(|words| message.contains(words)), "{message}");
    model.add_up(0..1).unwrap();
}

#[test]
fn where_only_freeing_gives_space_back_the_error_is_the_same_and_freeing_helps() {
    let mut platform = Platform::ANDROID;
    platform.unmap_frees_iova = false;
    let (simulator, options) = chip_with(platform, OWN + 4 * MIB, 1);
    let mut model = Model::new(Session::open(driver(&simulator, &[]).unwrap(), &options).unwrap(), [MIB; 5]);
    assert!(matches!(model.add_up(0..5), Err(Error::Iova { .. })));
    model.add_up(0..4).unwrap();
    model.weights[0] = model.session.alloc(ROW_BYTES).unwrap();
    model.add_up(1..5).unwrap();
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(15), ..Default::default() })]

    #[test]
    fn any_order_of_use_adds_up_in_any_room_that_holds_one_op(
        platform in prop::sample::select(Platform::ALL.map(|(_, platform)| platform).to_vec()),
        npus in 1u32..=2,
        sizes in prop::collection::vec(1usize..=3, 8),
        order in prop::collection::vec(0usize..8, 1..30),
        room in 3usize..10,
        window in 3u64..10,
    ) {
        let processes_in_space = if platform.iova_shared { npus as usize } else { 1 };
        let (simulator, mut options) = chip_with(platform, processes_in_space * (OWN + room * MIB), npus);
        options.window_bytes = Some(OWN as u64 + window * MIB as u64);
        let session = Session::open(driver(&simulator, &[]).unwrap(), &options).unwrap();
        let model = Model::new(session, sizes.iter().map(|size| size * MIB));
        for _ in 0..2 {
            model.add_up(order.iter().copied()).unwrap();
        }
        drop(model);
        assert_all_given_back(&simulator);
    }
}
