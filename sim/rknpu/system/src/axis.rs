//! How a kernel slides along one side of a plane, in a convolution or a pooling.

#[derive(Clone, Copy, PartialEq)]
pub struct Axis {
    /// Positions of the input and of the output.
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    pub stride: usize,
    pub dilation: usize,
    /// Positions of padding before the input. There are as many after it as the output needs.
    pub padding: usize,
}

impl Axis {
    /// The input that an output meets with one tap of the kernel, or `None` for padding.
    pub fn source(self, output: usize, tap: usize) -> Option<usize> {
        let padded = output * self.stride + tap * self.dilation;
        padded.checked_sub(self.padding).filter(|&input| input < self.input)
    }

    /// Whether each output meets just the input in its own place.
    pub fn is_pointwise(self) -> bool {
        (self.kernel, self.stride, self.padding, self.output) == (1, 1, 0, self.input)
    }
}

/// For each output position of a convolution or pooling, line by line, the index of the input position under each tap of
/// the kernel. It is `None` where a tap meets padding.
pub fn windows(x: Axis, y: Axis) -> impl Iterator<Item = Vec<Option<usize>>> {
    (0..y.output * x.output).map(move |position| {
        let source = |tap: usize| {
            let line = y.source(position / x.output, tap / x.kernel)?;
            Some(line * x.input + x.source(position % x.output, tap % x.kernel)?)
        };
        (0..y.kernel * x.kernel).map(source).collect()
    })
}
