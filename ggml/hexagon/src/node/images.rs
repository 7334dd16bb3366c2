//! The nodes of vision, speech and diffusion models.

use super::{NO_KERNEL, Reader};
use ggml_backend::{Op as GgmlOp, Refusal};
use htp_host::{Interpolation, Op, Pooling, Sliding, Tensor};

/// The values of ggml's `ggml_scale_mode`, and of the flags beside it.
mod scale_mode {
    pub const NEAREST: i32 = 0;
    pub const BILINEAR: i32 = 1;
    pub const BICUBIC: i32 = 2;
    pub const ALIGN_CORNERS: i32 = 1 << 8;
    pub const ANTIALIASED: i32 = BILINEAR | 1 << 9;
}

/// The values of ggml's `ggml_op_pool`.
mod pool {
    pub const MAX: i32 = 0;
    pub const AVG: i32 = 1;
}

/// Inserts a dimension of size 1 at `dim`, and moves those after it outwards. The last, which must be 1, is dropped.
fn with_unit_dimension(mut tensor: Tensor, dim: usize) -> Tensor {
    tensor.shape[dim..].rotate_right(1);
    tensor.strides[dim..].rotate_right(1);
    tensor.shape[dim] = 1;
    tensor
}

impl Reader<'_> {
    /// Translates a node of a vision, speech or diffusion model into the planner's op, or gives `None` for any other.
    ///
    /// A number is a source's for `take`, and a parameter's for `int`, `float`, `size` and `sizes`. Both are where ggml's
    /// constructor puts them. That for `sliding` is how many dimensions the kernel moves along.
    pub(super) fn of_images(&mut self) -> Result<Option<Op>, Refusal> {
        Ok(Some(match self.node.op() {
            GgmlOp::CONV_2D => Op::Conv2d { kernel: self.take(0)?, images: self.take(1)?, sliding: self.sliding(2)? },
            GgmlOp::CONV_2D_DW => {
                Op::DepthwiseConv2d { kernel: self.take(0)?, images: self.take(1)?, sliding: self.sliding(2)? }
            }
            GgmlOp::CONV_3D => Op::Conv3d {
                kernel: self.take(0)?,
                volumes: self.take(1)?,
                channels: self.size(9)?,
                sliding: self.sliding(3)?,
            },
            // A signal is an image of one line.
            GgmlOp::CONV_TRANSPOSE_1D => {
                self.result = with_unit_dimension(self.result, 1);
                let kernel = with_unit_dimension(self.take(0)?, 1);
                let images = with_unit_dimension(self.take(1)?, 1);
                Op::TransposedConv2d { kernel, images, stride: [self.size(0)?, 1] }
            }
            // It has one stride for both dimensions.
            GgmlOp::CONV_TRANSPOSE_2D => {
                Op::TransposedConv2d { kernel: self.take(0)?, images: self.take(1)?, stride: self.sizes([0, 0])? }
            }
            GgmlOp::IM2COL => self.patches()?,
            GgmlOp::IM2COL_3D => {
                let [width, height, depth, _] = self.kernel_shape()?;
                let kernel = [width, height, depth];
                Op::Patches3d { volumes: self.take(1)?, channels: self.size(9)?, kernel, sliding: self.sliding(3)? }
            }
            GgmlOp::COL2IM_1D => {
                Op::OverlapAdd { patches: self.take(0)?, stride: self.size(0)?, padding: self.size(2)? }
            }
            // A signal is an image of one line here too. Parameter 0 is the kind of pooling, in both. `MeanInside` leaves the
            // padding out of the mean, as ggml's `POOL_1D` does. Its `POOL_2D` counts it.
            GgmlOp::POOL_1D => {
                let [window, stride, padding] = self.sizes([1, 2, 3])?;
                self.pool([window, 1], [stride, 1], [padding, 0], Pooling::MeanInside)?
            }
            GgmlOp::POOL_2D => {
                let window = self.sizes([1, 2])?;
                let stride = self.sizes([3, 4])?;
                let padding = self.sizes([5, 6])?;
                self.pool(window, stride, padding, Pooling::Mean)?
            }
            GgmlOp::UPSCALE => self.resize()?,
            GgmlOp::PAD_REFLECT_1D => Op::Reflect { x: self.take(0)?, before: self.size(0)? },
            GgmlOp::GROUP_NORM => Op::GroupNorm { x: self.take(0)?, groups: self.size(0)?, epsilon: self.float(1) },
            // A result that is padded beyond the width in its parameter is declined.
            GgmlOp::TIMESTEP_EMBEDDING if self.size(0)? == self.result.shape[0] => {
                Op::TimestepEmbedding { times: self.take(0)?, max_period: self.int(1) as f32 }
            }
            GgmlOp::WIN_PART => Op::Windows { image: self.take(0)? },
            GgmlOp::WIN_UNPART => Op::JoinWindows { windows: self.take(0)? },
            GgmlOp::GET_REL_POS => Op::RelativeRows { table: self.take(0)? },
            GgmlOp::ADD_REL_POS => {
                Op::AddRelative { scores: self.take(0)?, across: self.take(1)?, down: self.take(2)? }
            }
            _ => return Ok(None),
        }))
    }

    /// Reads the first parameters: the strides of so many dimensions, then their paddings, and then their dilations.
    ///
    /// Further dimensions keep a stride and a dilation of 1, and no padding.
    fn sliding(&self, dims: usize) -> Result<Sliding, Refusal> {
        let mut sliding = Sliding::PLAIN;
        for dim in 0..dims {
            sliding.stride[dim] = self.size(dim)?;
            sliding.padding[dim] = self.size(dims + dim)?;
            sliding.dilation[dim] = self.size(2 * dims + dim)?;
        }
        Ok(sliding)
    }

    /// The shape of the first source. Patches need no more of their kernel, so it is not taken.
    fn kernel_shape(&self) -> Result<[usize; 4], Refusal> {
        Ok(self.node.src(0).ok_or("an input is missing")?.ne())
    }

    /// Translates ggml's `IM2COL`, which lays out the patches under a convolution's kernel as rows, in one dimension or in two.
    ///
    /// Source 0 is the kernel, and source 1 the images. The parameters are the stride, the padding and the dilation, each
    /// across and then down, and last whether there are two dimensions.
    fn patches(&mut self) -> Result<Op, Refusal> {
        let [width, height, ..] = self.kernel_shape()?;
        let mut images = self.take(1)?;
        let mut kernel = [width, height];
        let mut stride = self.sizes([0, 1])?;
        let mut padding = self.sizes([2, 3])?;
        let mut dilation = self.sizes([4, 5])?;
        let is_2d = self.int(6) != 0;
        if !is_2d {
            // A signal is an image of one line, down which nothing moves.
            kernel[1] = 1;
            stride[1] = 1;
            padding[1] = 0;
            dilation[1] = 1;
            // The images get a height of 1, and so does the result, whose dimension 0 runs along a patch.
            images = with_unit_dimension(images, 1);
            self.result = with_unit_dimension(self.result, 2);
        }
        Ok(Op::Patches { images, kernel, stride, padding, dilation })
    }

    /// A pooling node, whose parameter 0 chooses the maximum or the mean. Each pair is for across and down.
    ///
    /// `mean` is the kind of mean: ggml's `POOL_2D` counts the padding in it, and its `POOL_1D` does not.
    fn pool(
        &mut self,
        window: [usize; 2],
        stride: [usize; 2],
        padding: [usize; 2],
        mean: Pooling,
    ) -> Result<Op, Refusal> {
        let pooling = match self.int(0) {
            pool::MAX => Pooling::Max,
            pool::AVG => mean,
            _ => return Err(NO_KERNEL),
        };
        // Nothing moves along the third dimension.
        let sliding =
            Sliding { stride: [stride[0], stride[1], 1], padding: [padding[0], padding[1], 0], ..Sliding::PLAIN };
        Ok(Op::Pool { images: self.take(0)?, window, sliding, pooling })
    }

    /// ggml's `UPSCALE`, whose one parameter is a mode with flags beside it.
    fn resize(&mut self) -> Result<Op, Refusal> {
        let interpolation = match self.int(0) & !scale_mode::ALIGN_CORNERS {
            scale_mode::NEAREST => Interpolation::Nearest,
            scale_mode::BILINEAR => Interpolation::Bilinear,
            scale_mode::BICUBIC => Interpolation::Bicubic,
            scale_mode::ANTIALIASED => Interpolation::Antialiased,
            _ => return Err(NO_KERNEL),
        };
        Ok(Op::Resize { x: self.take(0)?, interpolation, aligns_corners: self.int(0) & scale_mode::ALIGN_CORNERS != 0 })
    }
}
