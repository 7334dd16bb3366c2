//! The host library and the simulator, each tested against the other, against the CPU and against captures from boards.

mod blocks;
mod captures;
mod client;
mod drivers;
mod field_cases;
mod foreign;
mod hazards;
mod int4;
mod layers;
mod products;
mod programs;
mod rk3576;
mod silicon;
mod spaces;
mod waits;

use rknpu_host::regcmd::{Matmul, Program};
use rknpu_host::{Device, Layout, Matrix, Options, Precision};
use rknpu_sim::{Board, Config};
use std::sync::Arc;

/// Whether to run at full size, as `cargo xtask rk3588` does.
fn is_long() -> bool {
    std::env::var_os("HEXROCK_LONG_TESTS").is_some()
}

fn both_drivers() -> [Config; 2] {
    [Config::vendor(), Config::rocket()]
}

struct Rig {
    board: Arc<Board>,
    device: Device,
}

impl Rig {
    fn new(config: Config) -> Self {
        Self::with(config, &Options::default()).unwrap()
    }

    fn with(config: Config, options: &Options) -> rknpu_host::Result<Self> {
        let board = Arc::new(Board::new(config));
        Ok(Self { device: rknpu_on_sim::open(&board, options)?, board })
    }

    /// Uploads random weights and holds one product with them against the CPU: exactly for integers.
    #[track_caller]
    fn check(&self, precision: Precision, layout: Layout, shape: [usize; 3]) {
        let mut case = Case::new(shape);
        if precision == Precision::Int4 {
            case.a.iter_mut().chain(&mut case.b).for_each(|value| *value >>= 4);
        }
        if precision != Precision::Fp16 {
            let weights = self.device.upload(case.b(), precision, layout).unwrap();
            assert!(
                case.multiply(&self.device, &weights).unwrap() == case.expected(),
                "{precision} {shape:?} {layout:?}"
            );
        } else {
            // Multiples of 1/64 are exact in fp16, so only the order of the fp32 additions differs from the CPU's.
            let [a, b] = [&case.a, &case.b].map(|all| all.iter().map(|&x| f32::from(x) / 64.0).collect::<Vec<_>>());
            let weights = self.device.upload(Matrix::f32(&b, case.k).unwrap(), precision, layout).unwrap();
            let mut c = vec![f32::NAN; shape[0] * shape[2]];
            self.device.matmul(Matrix::f32(&a, case.k).unwrap(), &weights, &mut c[..]).unwrap();
            let is_close = |(&found, exact): (&f32, i32)| (found - exact as f32 / 4096.0).abs() <= case.k as f32 * 1e-7;
            assert!(c.iter().zip(case.expected()).all(is_close), "fp16 {shape:?} {layout:?}");
        }
    }
}

/// Random int8 operands of an M×K×N product, over the whole range.
struct Case {
    a: Vec<i8>,
    b: Vec<i8>,
    k: usize,
}

impl Case {
    fn new(shape: [usize; 3]) -> Self {
        Self::seeded(shape, shape.iter().sum::<usize>() as u64)
    }

    fn seeded([m, k, n]: [usize; 3], seed: u64) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let [a, b] = [m, n].map(|rows| {
            let mut elements = vec![0; rows * k];
            rng.fill(bytemuck::cast_slice_mut(&mut elements));
            elements
        });
        Self { a, b, k }
    }

    fn a(&self) -> Matrix<'_> {
        Matrix::i8(&self.a, self.k).unwrap()
    }

    fn b(&self) -> Matrix<'_> {
        Matrix::i8(&self.b, self.k).unwrap()
    }

    fn upload(&self, device: &Device) -> rknpu_host::Result<rknpu_host::Weights> {
        device.upload(self.b(), Precision::Int8, Layout::Prefill)
    }

    fn output(&self) -> Vec<i32> {
        vec![i32::MIN; self.a.len() / self.k * (self.b.len() / self.k)]
    }

    fn multiply(&self, device: &Device, weights: &rknpu_host::Weights) -> rknpu_host::Result<Vec<i32>> {
        let mut c = self.output();
        device.matmul(self.a(), weights, &mut c[..]).map(|()| c)
    }

    fn expected(&self) -> Vec<i32> {
        let [a, b] = [&self.a, &self.b].map(|all| all.iter().map(|&x| i16::from(x)).collect::<Vec<_>>());
        let dot = |a: &[i16], b: &[i16]| a.iter().zip(b).map(|(&a, &b)| i32::from(a) * i32::from(b)).sum();
        a.chunks(self.k).flat_map(|a| b.chunks(self.k).map(move |b| dot(a, b))).collect()
    }
}

fn product(program: Program) -> Matmul {
    let Program::Product(product) = program else { panic!("{program} is no product") };
    product
}

fn random_floats(len: usize, seed: u64) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| rng.f32() + rng.f32() + rng.f32() - 1.5).collect()
}

/// The error of `c` as the product of `a` and `b`, relative to that product, in the root mean square.
fn relative_error(a: &[f32], b: &[f32], k: usize, c: &[f32]) -> f64 {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    let exact: Vec<f64> = a.chunks(k).flat_map(|a| b.chunks(k).map(move |b| dot(a, b))).collect();
    assert_eq!(exact.len(), c.len());
    let error: f64 = exact.iter().zip(c).map(|(exact, &found)| (exact - f64::from(found)).powi(2)).sum();
    (error / exact.iter().map(|exact| exact * exact).sum::<f64>()).sqrt()
}

#[track_caller]
fn assert_mentions(error: impl std::fmt::Display, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}
