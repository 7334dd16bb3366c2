//! The known-answer test of HMX. Some v73 chips lack its fp16 half, and give wrong products with no fault.

use crate::{DataType, Engines, Error, Op, Session, Task, Tensor};
use half::f16;

const DEPTH: usize = 64;
const SIDE: usize = 32;

/// Small integers with no pattern that a transposed or shifted tile would share. Their sums are exact in fp16.
fn value(seed: usize, index: usize) -> f32 {
    (((index + seed) as u32).wrapping_mul(0x9e37_79b9) >> 29) as f32 - 4.0
}

/// Multiplies two known matrices on HMX, and describes the first thing that is wrong.
pub(crate) fn fault(session: &Session) -> Result<Option<String>, Error> {
    // Each NPU gets a stripe.
    let npus = session.device().npus as usize;
    let weights = Tensor::contiguous(DataType::F16, [DEPTH, SIDE * npus, 1, 1]);
    let activations = Tensor::contiguous(DataType::F32, [DEPTH, SIDE, 1, 1]);
    let result = Tensor::contiguous(DataType::F32, [SIDE * npus, SIDE, 1, 1]);
    let mut device = *session.device();
    device.engines = Engines::Hmx;
    let plan = match device.plan(&Op::MulMat { weights, activations, precise: false }, &result) {
        Ok(plan) if plan.uses_hmx() => plan,
        _ => return Ok(Some("there is too little VTCM to run it".into())),
    };

    let w: Vec<_> = (0..DEPTH * SIDE * npus).map(|index| f16::from_f32(value(1, index))).collect();
    let x: Vec<_> = (0..DEPTH * SIDE).map(|index| value(7777, index)).collect();
    let (x_at, result_at) = (weights.extent(), weights.extent() + activations.extent());
    let buffer = session.alloc(result_at + result.extent())?;
    buffer.write(|bytes| {
        bytes[..x_at].copy_from_slice(bytemuck::cast_slice(&w));
        bytes[x_at..result_at].copy_from_slice(bytemuck::cast_slice(&x));
    });
    let task =
        Task { plan: &plan, inputs: vec![buffer.flat(0), buffer.flat(x_at)], outputs: vec![buffer.flat(result_at)] };
    match session.run(&[task]) {
        Ok(report) if report.hmx_ops == npus => {}
        Ok(_) => return Ok(Some("its results overflowed".into())),
        Err(Error::Dsp { message, .. }) => return Ok(Some(message)),
        Err(error) => return Err(error),
    }

    let expected = x
        .chunks(DEPTH)
        .flat_map(|x| w.chunks(DEPTH).map(move |w| w.iter().zip(x).map(|(w, x)| w.to_f32() * x).sum::<f32>()));
    Ok(buffer.read(|bytes| {
        let mut pairs = bytemuck::cast_slice::<_, f32>(&bytes[result_at..]).iter().zip(expected);
        let wrong = pairs.find(|&(got, expected)| got.is_nan() || (got - expected).abs() > 0.25);
        wrong.map(|(got, expected)| format!("it gave {got} for {expected}"))
    }))
}
