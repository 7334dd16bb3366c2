//! The all-reduce of llama.cpp's tensor split, on the NPUs.

use crate::buffer::locate;
use crate::stream::Stream;
use ggml_backend::{Backend, Communicator, Result, Tensor, Type};
use htp_host::{Collective, Term};
use std::any::Any;

/// Adds up the partial results of the devices of a tensor split.
#[derive(Default)]
pub struct Reducer(Collective);

impl Communicator for Reducer {
    /// Starts to replace each backend's tensor by the sum of all. One that was not computed counts as zeros.
    ///
    /// It gives `false`, and leaves the sum to ggml, unless all are F32 with no gaps and of one size.
    fn all_reduce(&mut self, backends: &mut [&mut dyn Backend], tensors: &[Tensor]) -> Result<bool> {
        let elements = tensors[0].elements();
        let is_plain_row =
            |tensor: &Tensor| tensor.ty() == Type::F32 && tensor.is_contiguous() && tensor.elements() == elements;
        if !tensors.iter().all(is_plain_row) {
            return Ok(false);
        }
        if elements == 0 {
            return Ok(true);
        }

        let mut npus = Vec::new();
        for backend in backends {
            let stream = (*backend as &mut dyn Any).downcast_mut::<Stream>().ok_or("a backend is not this one's")?;
            npus.push(stream.start()?);
        }
        let locations = tensors.iter().map(|&tensor| locate(tensor)).collect::<Result<Vec<_>>>()?;
        let terms = npus.iter().zip(&locations).zip(tensors).map(|((npu, location), tensor)| Term {
            session: &npu.session,
            place: location.operand(),
            counts: tensor.is_computed(),
        });
        self.0.all_reduce(&Vec::from_iter(terms), elements)?;
        // All devices share their totals.
        npus[0].count(|totals| totals.all_reduces += 1);
        Ok(true)
    }
}
