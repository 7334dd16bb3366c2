//! Host time per instruction: `cargo bench -p hvx-qfloat`.

use std::hint::black_box;
use std::time::Instant;

use half::f16;
use hvx_qfloat::*;

/// The best of many short runs, which leaves out the time that other programs took.
fn nanoseconds<R>(run: impl Fn() -> R) -> f64 {
    const CALLS: u32 = 500;
    let time = |_| {
        let start = Instant::now();
        for _ in 0..CALLS {
            black_box(&run());
        }
        start.elapsed().as_secs_f64() * 1e9 / f64::from(CALLS)
    };
    (0..200).map(time).fold(f64::INFINITY, f64::min)
}

fn main() {
    // Both signs, a range of sizes, and zeros.
    let value = |lane: usize| (lane as f32 % 7.0 - 3.0) * 0.37 * (lane + 1) as f32;
    let sf: &Vector = &std::array::from_fn(|byte| value(byte / 4).to_le_bytes()[byte % 4]);
    let hf: &Vector = &std::array::from_fn(|byte| f16::from_f32(value(byte / 2)).to_le_bytes()[byte % 2]);
    let masked: &Vector = &std::array::from_fn(|byte| f32::NEG_INFINITY.to_le_bytes()[byte % 4]);

    println!("{:<44}{:>10}{:>10}", "nanoseconds", "legacy", "extended");
    macro_rules! measure {
        ($flavour:ident, $qf32:ident, $qf16:ident: $($name:ident($($argument:ident),*))*) => {$(
            print!("{:<44}", stringify!($name($($argument),*)));
            for $flavour in [Flavour::Legacy, Flavour::Extended] {
                let (wide, narrow) = (vadd_sf($flavour, sf, sf), vadd_hf($flavour, hf, hf));
                let ($qf32, $qf16) = (wide.source(), narrow.source());
                black_box(($qf32, $qf16));
                print!("{:>10.1}", nanoseconds(|| $name($(black_box($argument)),*)));
            }
            println!();
        )*};
    }
    measure!(flavour, qf32, qf16:
        vadd_sf(flavour, sf, sf)
        vadd_qf32(flavour, qf32, qf32)
        vadd_qf32_mix(flavour, qf32, sf)
        vadd_qf32_mix(flavour, qf32, masked)
        vmpy_qf32_sf(flavour, sf, sf)
        vmpy_qf32(flavour, qf32, qf32)
        vmpy_qf32_hf(flavour, hf, hf)
        vadd_hf(flavour, hf, hf)
        vadd_qf16(flavour, qf16, qf16)
        vmpy_qf16_hf(flavour, hf, hf)
        vconv_sf_qf32(flavour, qf32)
        vconv_hf_qf16(flavour, qf16)
        vconv_hf_qf32(flavour, qf32, qf32)
        vconv_sf_w(sf)
        vconv_w_sf(sf)
        vconv_hf_h(hf)
        vconv_h_hf(hf)
        vgtsf(flavour, sf, sf)
        vgthf(flavour, hf, hf)
        vmax_sf(flavour, sf, sf)
        vmax_hf(flavour, hf, hf)
    );
}
