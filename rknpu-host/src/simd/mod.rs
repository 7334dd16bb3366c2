//! The host's inner loops: NEON on AArch64, and plain loops with the same results elsewhere.
//!
//! Rows are padded to multiples of 32 before they get here. Only the sums take other lengths.

#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg_attr(target_arch = "aarch64", allow(dead_code, reason = "the sums' tails and the tests use it"))]
mod portable;

#[cfg(target_arch = "aarch64")]
pub use neon::*;
#[cfg(not(target_arch = "aarch64"))]
pub use portable::*;

/// One row's partial sums, a slice of K each: `count` runs of fp32 or int32 bits, `stride` elements apart.
#[derive(Clone, Copy)]
pub struct Partials<'a> {
    pub bits: &'a [u32],
    pub stride: usize,
    pub count: usize,
}

impl<'a> Partials<'a> {
    /// Each slice's sums for `len` columns from `first` on.
    #[inline]
    fn at(self, first: usize, len: usize) -> impl DoubleEndedIterator<Item = &'a [u32]> {
        (0..self.count).map(move |slice| &self.bits[slice * self.stride + first..][..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn random(rng: &mut fastrand::Rng, len: usize) -> Vec<f32> {
        (0..len).map(|_| (rng.f32() - 0.5) * 2f32.powi(rng.i32(-12..3))).collect()
    }

    #[test]
    fn conversions_round_to_nearest_even() {
        let mut row = random(&mut fastrand::Rng::with_seed(1), 320);
        row[..4].copy_from_slice(&[0.5 / 32.0, 1.5 / 32.0, -2.5 / 32.0, -3.0]);
        assert_eq!(peak(&row), 3.0);
        let mut halves = [0; 640];
        let mut bytes = [0; 320];
        to_fp16(&row, 32.0, &mut halves);
        to_int8(&row, 32.0, &mut bytes);
        for (index, value) in row.iter().enumerate() {
            assert_eq!(halves[2 * index..][..2], half::f16::from_f32_const(value * 32.0).to_le_bytes());
            assert_eq!(bytes[index] as i8, (value * 32.0).round_ties_even() as i8);
        }
        for (place, bad) in [(0, f32::NAN), (77, f32::INFINITY), (319, -f32::NAN), (130, f32::NEG_INFINITY)] {
            let mut row = row.clone();
            row[place] = bad;
            assert!(!peak(&row).is_finite());
        }
    }

    #[test]
    fn the_transform_is_hadamards_matrix() {
        let mut rng = fastrand::Rng::with_seed(2);
        for len in [32, 64, 128, 256, 512] {
            let row = random(&mut rng, len);
            let gains = random(&mut rng, len);
            let mut turned = row.clone();
            let mut plain = row.clone();
            hadamard(&mut turned, &gains);
            portable::hadamard(&mut plain, &gains);
            assert_eq!(turned, plain);
            for (i, &found) in turned.iter().enumerate() {
                let term = |j: usize| {
                    f64::from(row[j] * gains[j]) * if (i & j).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 }
                };
                assert!((f64::from(found) - (0..len).map(term).sum::<f64>()).abs() < 1e-5);
            }
        }
    }

    #[test]
    fn halves_are_joined_for_each_row_of_a_tile() {
        let mut rng = fastrand::Rng::with_seed(4);
        let height = 3;
        let mut out = [0; 64];
        let tile = Vec::from_iter((0..8 * height).map(|_| [[(); 8]; 2].map(|half| half.map(|()| rng.i16(..)))));
        for row in 0..height {
            join_halves(&tile, height, row, &mut out);
            for (column, &found) in out.iter().enumerate() {
                let [high, low] = tile[column / 8 * height + row].map(|half| i32::from(half[column % 8]));
                assert_eq!(found, 16 * high + low);
            }
        }
    }

    #[test]
    fn sums_add_slices_in_order_at_any_length() {
        let mut rng = fastrand::Rng::with_seed(3);
        for (len, count) in [(1, 1), (15, 2), (16, 3), (83, 4), (300, 2)] {
            let stride = len + 5;
            let scales = random(&mut rng, len);
            let floats = random(&mut rng, stride * count);
            let integers: Vec<i32> = floats.iter().map(|_| rng.i32(-1 << 27..1 << 27)).collect();
            let mut from_floats = vec![9.0; len];
            let mut from_integers = vec![9.0; len];
            let mut exact = vec![9; len];
            sum_fp32(Partials { bits: bytemuck::cast_slice(&floats), stride, count }, 0.3, &scales, &mut from_floats);
            let partials = Partials { bits: bytemuck::cast_slice(&integers), stride, count };
            sum_int32(partials, 0.3, &scales, &mut from_integers);
            sum_exact(partials, &mut exact);
            for column in 0..len {
                assert_eq!(
                    from_floats[column],
                    floats[column..].iter().step_by(stride).sum::<f32>() * (0.3 * scales[column])
                );
                assert_eq!(exact[column], integers[column..].iter().step_by(stride).sum::<i32>());
                assert_eq!(from_integers[column], exact[column] as f32 * (0.3 * scales[column]));
            }
        }
    }
}
