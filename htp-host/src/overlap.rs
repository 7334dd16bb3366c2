//! Whether two tensors in one buffer share a byte.

use crate::Tensor;
use std::ops::Range;

/// A flat tensor at its offset, which has been checked against the buffer.
#[derive(Clone, Copy)]
pub(crate) struct Placed {
    pub tensor: Tensor,
    pub offset: usize,
}

impl Placed {
    /// Whether each of its elements lies exactly on the same element of the other.
    pub fn coincides_with(&self, other: &Self) -> bool {
        let block = |tensor: &Tensor| (tensor.data_type.block_bytes(), tensor.data_type.block_columns());
        self.offset == other.offset
            && self.tensor.shape == other.tensor.shape
            && block(&self.tensor) == block(&other.tensor)
            && (0..4).all(|dimension| self.tensor.steps_by(dimension, other.tensor.strides[dimension]))
    }

    /// Whether the two share a byte. Views of one tensor may interleave and share nothing, so where the extents meet, the
    /// rows are compared.
    pub fn overlaps(&self, other: &Self) -> bool {
        if self.offset.max(other.offset) >= self.end().min(other.end()) {
            return false;
        }
        // Both lists are sorted, so a run that ends before the other list's next one starts can meet no later one.
        let mut own = self.runs().into_iter().peekable();
        let mut others = other.runs().into_iter().peekable();
        while let (Some(a), Some(b)) = (own.peek(), others.peek()) {
            if a.end <= b.start {
                own.next();
            } else if b.end <= a.start {
                others.next();
            } else {
                return true;
            }
        }
        false
    }

    fn end(&self) -> usize {
        self.offset + self.tensor.extent()
    }

    /// Its stretches of consecutive bytes in the buffer, in the order of their starts. It must not be empty.
    fn runs(&self) -> Vec<Range<usize>> {
        let mut dimensions = Vec::from_iter(self.tensor.strides.into_iter().zip(self.tensor.counts()));
        dimensions.sort_unstable();

        // From the shortest stride up, a dimension lengthens the one run for as long as it leaves no gap. The others repeat it.
        let mut starts = vec![self.offset];
        let mut len = self.tensor.data_type.block_bytes();
        for (stride, count) in dimensions {
            if starts.len() == 1 && stride <= len {
                len += (count - 1) * stride;
            } else {
                starts = (0..count).flat_map(|index| starts.iter().map(move |start| start + index * stride)).collect();
            }
        }
        starts.sort_unstable();
        starts.into_iter().map(|start| start..start + len).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DataType;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use std::collections::HashSet;

    fn placed() -> impl Strategy<Value = Placed> {
        ([1..4usize, 1..4, 1..4, 1..3], [0..4usize, 0..20, 0..40, 0..60], 0..40usize).prop_map(
            |(shape, strides, offset)| Placed { tensor: Tensor { data_type: DataType::F16, shape, strides }, offset },
        )
    }

    fn bytes(Placed { tensor, offset }: Placed) -> HashSet<usize> {
        let step = |starts: Vec<usize>, (count, stride): (usize, usize)| {
            starts.iter().flat_map(|start| (0..count).map(move |index| start + index * stride)).collect()
        };
        tensor.shape.into_iter().zip(tensor.strides).fold(vec![offset, offset + 1], step).into_iter().collect()
    }

    impl std::fmt::Debug for Placed {
        fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
            write!(f, "{:?} at {}", self.tensor, self.offset)
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 5000, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_agrees_with_a_list_of_all_bytes(a in placed(), b in placed()) {
            prop_assert_eq!(a.overlaps(&b), !bytes(a).is_disjoint(&bytes(b)));
        }
    }
}
