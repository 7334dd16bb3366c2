//! What ran where. It is counted from the graphs that each device computed, and takes no backend's word for it.

use crate::target::Product;
use ggml_backend::{Graph, Op, Refusal, Registry, Tensor};
use ggml_sys as sys;
use serde::Serialize;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fmt;

/// Multiply-adds, and how many of them were in products with a model's weights.
#[derive(Default)]
struct Macs {
    all: u64,
    weights: u64,
}

/// One op on the CPU.
#[derive(Clone, Copy, Debug)]
pub struct CpuWork {
    pub(crate) macs: u64,
    /// Those that it reads and writes.
    pub(crate) bytes: usize,
}

#[derive(Default)]
struct Tally {
    npu: Option<Registry>,
    on_npu: Macs,
    on_cpu: Macs,
    npu_graphs: u64,
    npu_products: Vec<Product>,
    cpu_work: Vec<CpuWork>,
    npu_ops: BTreeMap<&'static str, u64>,
    cpu_ops: BTreeMap<(&'static str, Refusal), u64>,
}

// ggml hands out a graph's pieces on the thread that asked for it.
thread_local!(static TALLY: RefCell<Tally> = RefCell::default());

/// Starts a fresh count of the ops that each device computes, on the backends that are opened from now on. `npu` is the
/// target's backend, if it has one, which is asked why it left an op to the CPU.
pub(crate) fn start(npu: Option<Registry>) {
    TALLY.set(Tally { npu, ..Tally::default() });
    // SAFETY: these are ggml's own devices, and the program uses llama.cpp from one thread.
    unsafe {
        for index in 0..sys::ggml_backend_dev_count() {
            ggml_backend::watch_graphs(sys::ggml_backend_dev_get(index), count);
        }
    }
}

/// Adds a graph that a device has computed to the tally. `on_cpu` says whether that device is the CPU's.
fn count(graph: Graph, on_cpu: bool) {
    TALLY.with_borrow_mut(|tally| {
        tally.npu_graphs += u64::from(!on_cpu);
        for node in graph.nodes() {
            // An NPU's backend may have had the host compute a node of its graph. That counts for the CPU.
            let was_handed_back = !on_cpu && ggml_backend::was_run_on_host(node);
            let on_cpu = on_cpu || was_handed_back;
            let work = macs(node);
            let total = if on_cpu { &mut tally.on_cpu } else { &mut tally.on_npu };
            total.all += work;
            // A product's weights are its source 0.
            total.weights += if node.src(0).is_some_and(Tensor::is_weight) { work } else { 0 };
            if on_cpu {
                tally.cpu_work.push(CpuWork { macs: work, bytes: bytes(node) });
                *tally.cpu_ops.entry((node.op_name(), reason(tally.npu, node, was_handed_back))).or_default() += 1;
            } else {
                *tally.npu_ops.entry(node.op_name()).or_default() += 1;
                if let Some(weights) = node.src(0).filter(|first| node.op() == Op::MUL_MAT && first.is_weight()) {
                    let [k, n, ..] = weights.ne();
                    tally.npu_products.push(Product { ty: weights.ty(), k, n, tokens: node.elements() / n.max(1) });
                }
            }
        }
    });
}

/// Why a node ran on the CPU. `npu` is `None` if the target is the CPU, and `was_handed_back` says that the NPU's backend
/// was given the node and had the host compute it.
fn reason(npu: Option<Registry>, node: Tensor, was_handed_back: bool) -> Refusal {
    match npu.map(|npu| npu.supports_op(node)) {
        None => "the target is the CPU".into(),
        Some(Err(refusal)) => refusal,
        Some(Ok(())) if was_handed_back => "the backend took it, and found the CPU the better place".into(),
        Some(Ok(())) if node.sources().any(Tensor::is_weight) => "llama.cpp keeps its weights with the CPU".into(),
        Some(Ok(())) => "llama.cpp placed it beside other work on the CPU".into(),
    }
}

/// The multiply-adds of a matrix op as its shapes define them, masked positions included; 0 for any other op.
fn macs(node: Tensor) -> u64 {
    // `each` is the multiply-adds for one element of the result: a product's depth, or a filter's width × height × channels.
    let ne = |source| node.src(source).map_or([0; 4], Tensor::ne);
    // Ops are matched by name, since `Op` has constants only for those that our backends read.
    let each = match node.op_name() {
        "MUL_MAT" | "MUL_MAT_ID" => ne(0)[0],
        "OUT_PROD" => ne(0)[1],
        "CONV_2D" => ne(0)[..3].iter().product(),
        // Each query meets each key, and then each value.
        // Sources 0 to 2 are the queries, keys and values. Their dimension 0 is a head's length, and 1 counts positions.
        "FLASH_ATTN_EXT" => return (ne(0)[1..].iter().product::<usize>() * ne(1)[1] * (ne(1)[0] + ne(2)[0])) as u64,
        _ => 0,
    };
    node.elements() as u64 * each as u64
}

/// The bytes that an op reads and writes. Those that pick rows or experts touch only what they pick.
fn bytes(node: Tensor) -> usize {
    let of = |source| node.src(source).map_or(0, Tensor::nbytes);
    match node.op() {
        // The rows that are copied count twice, as read and as written. They are the result here, and source 0 in `SET_ROWS`.
        Op::GET_ROWS => 2 * node.nbytes(),
        Op::SET_ROWS => 2 * of(0),
        Op::MUL_MAT_ID => {
            // The result has a row for each pick of an expert, and no more matrices than that are read.
            // Source 1 is the activations.
            let experts = node.src(0).map_or(1, |weights| weights.ne()[2]);
            of(0) / experts * experts.min(node.ne()[1] * node.ne()[2]) + of(1) + node.nbytes()
        }
        _ => node.sources().chain([node]).map(Tensor::nbytes).sum(),
    }
}

/// How often an op ran on the CPU for one reason.
#[derive(Debug, Serialize)]
pub struct CpuOp {
    op: &'static str,
    count: u64,
    reason: Refusal,
}

/// The count since a session began.
#[derive(Debug, Serialize)]
pub struct Placement {
    /// The NPU's share of the multiply-adds of all matrix ops, attention included.
    pub npu_mac_share: f64,
    /// The share that it has when it runs every weight matmul and nothing else.
    pub npu_mac_share_floor: f64,
    /// Its share of the multiply-adds of the weight matmuls.
    pub npu_weight_mac_share: f64,
    npu_macs: u64,
    cpu_macs: u64,
    npu_graphs: u64,
    npu_ops: BTreeMap<&'static str, u64>,
    cpu_ops: Vec<CpuOp>,
    #[serde(skip)]
    pub(crate) npu_products: Vec<Product>,
    #[serde(skip)]
    pub(crate) cpu_work: Vec<CpuWork>,
}

/// Gives what has run on the NPU and on the CPU since `start` or the last call, and counts afresh from here. Only `npu`,
/// the target's backend, is kept. `cpu_work` has the multiply-adds and bytes of each op on the CPU, for a cost model.
pub fn take() -> Placement {
    let Tally { on_npu, on_cpu, npu_graphs, npu_ops, cpu_ops, npu_products, cpu_work, npu } = TALLY.take();
    TALLY.set(Tally { npu, ..Tally::default() });
    let share = |part: u64, whole: u64| part as f64 / whole.max(1) as f64;
    let all = on_npu.all + on_cpu.all;
    let weights = on_npu.weights + on_cpu.weights;
    Placement {
        npu_mac_share: share(on_npu.all, all),
        // The share that the NPU would have if it ran all products with weights, and nothing else.
        npu_mac_share_floor: share(weights, all),
        npu_weight_mac_share: share(on_npu.weights, weights),
        npu_macs: on_npu.all,
        cpu_macs: on_cpu.all,
        npu_graphs,
        npu_ops,
        npu_products,
        cpu_work,
        cpu_ops: cpu_ops.into_iter().map(|((op, reason), count)| CpuOp { op, count, reason }).collect(),
    }
}

impl fmt::Display for Placement {
    /// Writes a line with the NPU's shares of the work and its ops, and then one for each reason why ops ran on the CPU.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        // Rounded down, so that 100% means all.
        let percent = |share: f64| (1000.0 * share).floor() / 10.0;
        let all = percent(self.npu_mac_share);
        let weights = percent(self.npu_weight_mac_share);
        write!(f, "on the NPU  {all}% of all multiply-adds, {weights}% of those with weights")?;
        if !self.npu_ops.is_empty() {
            let ops: Vec<_> = self.npu_ops.iter().map(|(op, count)| format!("{count} {op}")).collect();
            write!(f, ": {} in {} graphs", ops.join(", "), self.npu_graphs)?;
        }
        let mut by_reason = BTreeMap::<&str, Vec<String>>::new();
        for CpuOp { op, count, reason } in &self.cpu_ops {
            by_reason.entry(reason).or_default().push(format!("{count} {op}"));
        }
        by_reason.iter().try_for_each(|(reason, ops)| write!(f, "\non the CPU  {} ({reason})", ops.join(", ")))
    }
}
