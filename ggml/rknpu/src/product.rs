//! ggml's `MUL_MAT`, and batches of it that have nothing else between them.

use crate::Npu;
use crate::buffer::{HostBuffer, Resident};
use crate::grid::{Shared, check_rows, row_reader, span};
use crate::ranges::Ranges;
use ggml_backend::{Op, Refusal, Result, Tensor, Type};
use rknpu_host::{MAX_DEPTH, Matrix, Product, Right, Weights};

/// The parameter of a product that holds the precision which it asks for its activations.
const ACTIVATION_PRECISION: usize = 3;
/// [Counts](MulMat::minds_counts) are whole multiples of one over this.
const COUNT_DENOMINATOR: f64 = 256.0;

/// A node that the NPU can compute: `c = a × bᵀ`. For `MUL_MAT`, `b` is repeated over the two outer dimensions.
#[derive(Clone, Copy)]
pub struct MulMat<'a> {
    pub a: Tensor<'a>,
    pub b: Tensor<'a>,
    pub c: Tensor<'a>,
}

/// Who multiplies by a node's `b`.
pub enum Route {
    Resident(Resident),
    /// The NPU, which packs it for this call.
    Transient,
    Cpu,
}

impl<'a> MulMat<'a> {
    /// Reads a `MUL_MAT` or a `MUL_MAT_ID`, or says why the NPU cannot take it. ggml's source 0 is `b`, the weights, and its
    /// source 1 is `a`, the activations.
    pub fn of(node: Tensor<'a>) -> Result<Self, Refusal> {
        let (Op::MUL_MAT | Op::MUL_MAT_ID, Some(b), Some(a)) = (node.op(), node.src(0), node.src(1)) else {
            return Err("it is no product".into());
        };
        check_rows(a)?;
        check_rows(b)?;
        // A node may ask for its activations in F32 or BF16, which have more range than fp16. That is heeded only for weights
        // that are not quantised, whose blocks have one element. Beside quantised weights the CPU too would round the
        // activations to 8 bits, and each row's scale keeps their range.
        if node.asks_for_range(ACTIVATION_PRECISION) && b.ty().block_len() == 1 {
            return Err("it asks for activations in more bits than the NPU takes".into());
        }
        if node.ty() != Type::F32 || !node.is_contiguous() {
            return Err("the result is not contiguous F32".into());
        }
        if !(1..=MAX_DEPTH).contains(&b.ne()[0]) {
            return Err(format!("rows must have from 1 to {MAX_DEPTH} elements").into());
        }
        Ok(Self { a, b, c: node })
    }

    pub fn has_experts(&self) -> bool {
        self.c.op() == Op::MUL_MAT_ID
    }

    /// How many plain products the node is, and the rows of `a` in each. Consecutive rows that meet the same matrix of `b`
    /// are one product, so grouped-query attention packs each head's keys once. For experts it is an estimate, as if the
    /// tokens picked them evenly.
    pub fn batch(&self) -> (usize, usize) {
        let [_, rows, a2, a3] = self.a.ne();
        let [_, columns, b2, b3] = self.b.ne();
        if self.has_experts() {
            // The result has a row for each time that an expert is picked, and `b2` counts the experts.
            let picks = self.c.elements() / columns.max(1);
            let experts = b2.min(picks).max(1);
            (experts, picks.div_ceil(experts))
        } else if [b2, b3] == [1, 1] {
            (1, rows * a2 * a3)
        } else {
            // Each matrix of `b` serves `a2 / b2` consecutive ones of `a`. That repeats along `a`'s last dimension.
            (b2 * a3, rows * a2 / b2)
        }
    }

    /// The number of the matrix of `b` that one of a `MUL_MAT`'s products has.
    fn matrix(&self, product: usize) -> usize {
        let [_, _, b2, b3] = self.b.ne();

        // Products count `b`'s third dimension first, and then `a`'s fourth, over which `b`'s is repeated.
        product % b2 + product / b2 / (self.a.ne()[3] / b3) * b2
    }

    /// Whether `b` is one matrix, or one for each expert.
    pub fn can_be_resident(&self) -> bool {
        self.b.ne()[3] == 1 && (self.has_experts() || self.b.ne()[2] == 1)
    }

    /// The buffer that keeps the resident copy of `b`, if `b` is such weights in memory of ours.
    pub fn owner(&self) -> Option<&'a HostBuffer> {
        self.b.buffer().filter(|_| self.b.is_weight() && self.can_be_resident())
    }

    /// Whether the CPU's sums would be exact if `a` held *counts*: whole multiples of 1/256, such as indices, ones and halves. A
    /// graph may rely on that, and fp16 has neither the digits nor the range for it.
    pub fn minds_counts(&self) -> bool {
        self.b.ty().block_len() == 1
    }

    /// Whether the weights are not quantised and `a` holds only counts: whole multiples of 1/256, such as indices, ones and
    /// halves. A graph may rely on their sums being exact, which fp16 does not give, so the CPU must then multiply. The
    /// search stops at the first row that holds anything else.
    pub fn multiplies_counts(&self) -> Result<bool> {
        let read = row_reader(self.a, 0)?;
        let mut row = vec![0.0; self.a.ne()[0]];
        let holds_counts = |index| {
            read(index, &mut row);
            row.iter().all(|&value| (f64::from(value) * COUNT_DENOMINATOR).fract() == 0.0)
        };
        Ok(self.minds_counts() && (0..self.a.ne()[1..].iter().product()).all(holds_counts))
    }

    /// The copy of `b`, which is made if need be.
    pub fn resident(&self) -> Result<Option<Resident>> {
        // SAFETY: ggml writes no operand of a graph that is being computed, and no work of ours is running.
        let found = self.owner().map_or(Ok(None), |owner| unsafe { owner.resident(self.b) });
        found.map_err(|error| format!("cannot give {:?} to the NPU: {error}", self.b).into())
    }

    /// Decides who multiplies. All that comes before the node must have been computed, as this reads `a`.
    ///
    /// The CPU does if `b` is not quantised and `a` holds only values such as indices, whose sums must stay exact. Otherwise
    /// weights that our buffer can keep resident use their copy on the NPU, which is made now if it is missing or stale, and
    /// go to the CPU only if they can get none. Any other `b` is packed for this one call, if the chip has the fp16 for that.
    pub fn route(&self, npu: &Npu) -> Result<Route> {
        Ok(match self.owner() {
            _ if self.multiplies_counts()? => Route::Cpu,
            Some(_) => self.resident()?.map_or(Route::Cpu, Route::Resident),
            None if npu.require_fp16().is_err() => Route::Cpu,
            None => Route::Transient,
        })
    }
}

/// The `MUL_MAT`s at the start of `nodes` that can run together: none writes what another reads or writes.
pub fn independent<'a>(nodes: &[Tensor<'a>]) -> Vec<MulMat<'a>> {
    let mut read = Ranges::default();
    let mut written = Ranges::default();
    let admit = |&node: &Tensor<'a>| {
        let next = MulMat::of(node).ok().filter(|next| !next.has_experts())?;
        if [next.a, next.b, next.c].into_iter().any(|used| written.overlaps(&span(used)))
            || read.overlaps(&span(next.c))
        {
            return None;
        }
        read.insert(span(next.a));
        read.insert(span(next.b));
        written.insert(span(next.c));
        Some(next)
    };
    nodes.iter().map_while(admit).collect()
}

/// B for one product: resident weights, or else the `n` rows of `k` that `read` gives.
pub fn right_operand<'a>(
    resident: Option<&'a Weights>,
    read: Option<&'a (impl Fn(usize, &mut [f32]) + Sync)>,
    n: usize,
    k: usize,
) -> Result<Right<'a>> {
    Ok(match resident {
        Some(weights) => Right::Resident(weights),
        None => Right::Transient(Matrix::from_fn(n, k, read.ok_or("B has no reader")?)?),
    })
}

impl Npu {
    /// Computes independent products in one call, in which host work overlaps the NPU's.
    ///
    /// If the NPU is short of memory, the CPU computes them instead. Any other failure is passed on.
    pub(crate) fn multiply(&self, nodes: &[MulMat]) -> Result<()> {
        let mut on_npu = Vec::with_capacity(nodes.len());
        for node in nodes {
            match node.route(self)? {
                Route::Resident(weights) => on_npu.push((node, Some(weights))),
                Route::Transient => on_npu.push((node, None)),
                Route::Cpu => self.on_cpu(&[node.c])?,
            }
        }
        self.or_on_cpu(self.multiply_on_npu(&on_npu), &Vec::from_iter(on_npu.iter().map(|(node, _)| node.c)))
    }

    /// Runs independent `MUL_MAT`s as one batch. Each comes with the NPU's copy of its B, or `None` if the call is to pack that.
    fn multiply_on_npu(&self, nodes: &[(&MulMat, Option<Resident>)]) -> Result<()> {
        // A node is a product for each matrix of B. They borrow their readers, so those are made first.
        let mut operands = Vec::new();
        for (node, weights) in nodes {
            // Each of its products takes `m` rows of depth `k`, and gives `m` rows of `n`.
            let (count, m) = node.batch();
            let [k, n, ..] = node.b.ne();
            for index in 0..count {
                let read_b = weights.is_none().then(|| row_reader(node.b, node.matrix(index) * n)).transpose()?;
                let c = Shared::of(node.c)?.values::<f32>(index * m * n, m * n);
                operands.push(([m, k, n], row_reader(node.a, index * m)?, read_b, weights, c));
            }
        }
        let mut products = Vec::with_capacity(operands.len());
        for &([m, k, n], ref read_a, ref read_b, weights, c) in &operands {
            // Without experts, a resident weight is one matrix.
            let b = right_operand(weights.as_ref().map(|weights| &weights[0]), read_b.as_ref(), n, k)?;
            // SAFETY: these are rows of a contiguous F32 result, which no other product here reads or writes.
            products.push(Product::new(Matrix::from_fn(m, k, read_a)?, b, unsafe { &mut *c })?);
        }
        Ok(self.device.run(&mut products)?)
    }
}
