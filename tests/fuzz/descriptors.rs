//! Batch descriptors, spoilt on their way to the DSP. It must answer each batch, touch nothing but its buffers, and go on.

use super::{search, spoil_word};
use crate::hexagon::rig::library_dir;
use fastrand::Rng;
use fastrpc_idl::batch::{Control, MAX_IN_FLIGHT, Request};
use hexagon_sdk_sys::error::AEE_ENOSUCH;
use hexagon_sdk_sys::{Queue, QueueBuffer, host as sys};
use hexagon_sim::{Config, Hazard, Simulator};
use htp_host::DataType::{F16, F32, I32, Q4_0, Q4_K, Q8_0};
use htp_host::{
    Attention, Binary, Buffer, Driver, Engine, Engines, Error, Norm, Op, Options, Plan, Session, Task, Tensor, Tiling,
    Verdict,
};
use std::cell::RefCell;
use std::ffi::c_void;
use std::ptr::{NonNull, null_mut};
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

/// What garbage may cause and do no harm by: it spoils only the batch's own results.
const HARMLESS: [Hazard; 5] =
    [Hazard::DmaOrder, Hazard::DmaInFlight, Hazard::HmxValue, Hazard::HmxInFlight, Hazard::MissingInvalidate];
/// A batch that takes more cycles has hung. The good ones take under a hundredth of this.
const MAX_CYCLES: u64 = 50_000_000;
const BUFFER_BYTES: usize = 1 << 18;

// The host library calls the driver from threads of its own too.
static SIMULATOR: Mutex<Option<Arc<Simulator>>> = Mutex::new(None);
static CONTROL: AtomicPtr<Control> = AtomicPtr::new(null_mut());
static DEADLINE: AtomicU64 = AtomicU64::new(u64::MAX);

thread_local! {
    /// The mutations of the next batch.
    static SPOILERS: RefCell<Vec<Rng>> = const { RefCell::new(Vec::new()) };
    static CHANGES: RefCell<String> = const { RefCell::new(String::new()) };
}

fn simulator() -> Arc<Simulator> {
    SIMULATOR.lock().unwrap().clone().unwrap()
}

macro_rules! forward {
    ($name:ident($($argument:expr),*)) => {
        // SAFETY: the simulator's function has that type, and gets what the driver's caller gave.
        unsafe { std::mem::transmute::<NonNull<c_void>, sys::$name>(simulator().symbol(stringify!($name)).unwrap())($($argument),*) }
    };
}

unsafe extern "C" fn allocate(heap: i32, flags: u32, size: usize) -> *mut c_void {
    let memory = forward!(rpcmem_alloc2(heap, flags, size));
    if size >= size_of::<Control>() {
        CONTROL.store(memory.cast(), SeqCst);
    }
    memory
}

unsafe extern "C" fn write(
    queue: Queue,
    flags: u32,
    count: u32,
    buffers: *mut QueueBuffer,
    len: u32,
    message: *const u8,
    timeout: u32,
) -> i32 {
    // SAFETY: every message is a request, and the control block is live and not in the DSP's hands.
    let (mut request, control) = unsafe { (message.cast::<Request>().read_unaligned(), &mut *CONTROL.load(SeqCst)) };
    let (tables, counts) = (&mut control.tables[request.sequence as usize % MAX_IN_FLIGHT], request);
    for mut random in SPOILERS.take() {
        for _ in 0..random.u8(1..4) {
            let (name, words): (_, &mut [u32]) = match random.u8(0..16) {
                0 => ("request", &mut bytemuck::cast_slice_mut(std::slice::from_mut(&mut request))[1..]),
                1 => ("buffers", bytemuck::cast_slice_mut(&mut tables.buffers[..counts.buffers as usize])),
                2..5 => ("ops", bytemuck::cast_slice_mut(&mut tables.ops[..counts.ops as usize])),
                5..10 => ("tensors", bytemuck::cast_slice_mut(&mut tables.tensors[..counts.tensors as usize])),
                _ => ("words", &mut tables.words[..counts.words as usize]),
            };
            let index = random.usize(..words.len());
            let new = spoil_word(&mut random, words[index]);
            CHANGES.with_borrow_mut(|changes| *changes += &format!(" {name}[{index}] {} -> {new};", words[index]));
            words[index] = new;
        }
    }
    DEADLINE.store(simulator().stats().cycles + MAX_CYCLES, SeqCst);
    forward!(dspqueue_write(queue, flags, count, buffers, len, (&raw const request).cast(), timeout))
}

unsafe extern "C" fn read(
    queue: Queue,
    flags: *mut u32,
    most: u32,
    count: *mut u32,
    buffers: *mut QueueBuffer,
    room: u32,
    len: *mut u32,
    message: *mut u8,
    _timeout: u32,
) -> i32 {
    const LOOK_US: u32 = 200_000;
    if simulator().stats().cycles > DEADLINE.load(SeqCst) {
        return AEE_ENOSUCH;
    }
    forward!(dspqueue_read(queue, flags, most, count, buffers, room, len, message, LOOK_US))
}

fn open() -> Session {
    let mut config = Config::new(format!("v{}", htp_libs::LIBRARIES.last().unwrap().version).parse().unwrap());
    config.warn_only = HARMLESS.into();
    let simulator = Arc::new(Simulator::new(config).unwrap());
    *SIMULATOR.lock().unwrap() = Some(simulator.clone());
    let resolve = move |name: &str| match name {
        "rpcmem_alloc2" => NonNull::new(allocate as sys::rpcmem_alloc2 as _),
        "dspqueue_write" => NonNull::new(write as sys::dspqueue_write as _),
        "dspqueue_read" => NonNull::new(read as sys::dspqueue_read as _),
        _ => simulator.symbol(name),
    };
    let mut options = Options::default();
    options.library_dirs.push(library_dir());
    // SAFETY: the three pass their calls on to the simulator.
    Session::open(unsafe { Driver::from_resolver(resolve) }.unwrap(), &options).unwrap()
}

/// An op of each kernel, with its number of inputs and the tiling of the first.
fn plans(session: &Session) -> Vec<(Plan, usize, Option<Tiling>)> {
    let tensor = |data_type, [a, b, c]: [usize; 3]| Tensor::contiguous(data_type, [a, b, c, 1]);
    let (x, ids) = (tensor(F32, [256, 3, 2]), tensor(I32, [3, 2, 1]));
    let (q4, q8, half) = (tensor(Q4_K, [256, 70, 1]), tensor(Q8_0, [256, 70, 1]), tensor(F16, [256, 70, 1]));
    let (experts, cache, y) = (tensor(Q4_0, [256, 70, 4]), tensor(F16, [256, 70, 2]), tensor(F32, [70, 3, 2]));
    let (mask, scores) = (Some(tensor(F16, [70, 3, 1])), Attention { scale: 0.1, cap: 0.0, max_bias: 0.0 });
    let transposed = Tensor { shape: [3, 256, 2, 1], strides: [1024, 4, 3072, 0], ..x };
    let on_both = [
        (Op::MulMat { weights: q4, activations: x, precise: false }, y, 2, Some(q4)),
        (Op::MulMat { weights: half, activations: x, precise: false }, y, 2, None),
        (Op::MulMatId { weights: experts, activations: x, ids, precise: false }, y, 3, Some(experts)),
        (
            Op::Attention { queries: x, keys: cache, values: cache, mask, sinks: None, scores },
            tensor(F32, [256, 2, 3]),
            4,
            None,
        ),
    ];
    let others = [
        (Op::GetRows { rows: q8, ids: tensor(I32, [3, 1, 1]) }, tensor(F32, [256, 3, 1]), 2, Some(q8)),
        (Op::SetRows { rows: x, ids }, tensor(Q8_0, [256, 9, 2]), 2, None),
        (Op::Binary { a: x, b: tensor(F16, [256, 1, 1]), operation: Binary::Add }, x, 2, None),
        (Op::Norm { x, weight: None, norm: Norm::Rms, epsilon: 1e-5 }, x, 1, None),
        (Op::SoftMax { x: y, mask, sinks: None, scale: 1.0, max_bias: 0.0 }, y, 2, None),
        (Op::Copy { x: transposed }, tensor(F16, [3, 256, 2]), 1, None),
        (Op::Sort { x, descending: true }, tensor(I32, [256, 3, 2]), 1, None),
        (Op::Solve { a: tensor(F32, [3, 3, 2]), b: x }, x, 2, None),
    ];
    let on_hmx = on_both.iter().map(|case| (case, Engines::Hmx));
    let plan = |((op, result, inputs, weights), engines): (&(Op, Tensor, usize, Option<Tensor>), Engines)| {
        let mut device = *session.device();
        (device.engines, device.attention_engines) = (engines, engines);
        (device.plan(op, result).unwrap(), *inputs, weights.as_ref().and_then(Tiling::of))
    };
    on_both.iter().chain(&others).map(|case| (case, Engines::Hvx)).chain(on_hmx).map(plan).collect()
}

struct Bench {
    session: Session,
    plans: Vec<(Plan, usize, Option<Tiling>)>,
    buffers: [Buffer; 5],
}

impl Bench {
    fn new() -> Self {
        let session = open();
        Self { plans: plans(&session), buffers: [(); 5].map(|()| session.alloc(BUFFER_BYTES).unwrap()), session }
    }

    /// Runs two ops on zeros, so that the feed has something to look ahead to.
    fn run(&self, chosen: [usize; 2], spoilers: Vec<Rng>) -> Result<(), Error> {
        self.buffers.iter().for_each(|buffer| buffer.write(|bytes| bytes.fill(0)));
        let task = |index: usize| {
            let (plan, inputs, tiling) = &self.plans[index];
            let mut inputs = Vec::from_iter(self.buffers[..*inputs].iter().map(|buffer| buffer.flat(0)));
            tiling.iter().for_each(|&tiling| inputs[0] = self.buffers[0].tiled(0, tiling, 0));
            Task { plan, inputs, outputs: vec![self.buffers[4].flat(0)] }
        };
        SPOILERS.set(spoilers);
        self.session.run(&chosen.map(task)).map(drop)
    }
}

#[test]
fn batches() {
    let mut kept = None;
    search(1500, |input, coverage| {
        let random = &mut input.start();
        // After a failed assertion here, the next seed starts afresh.
        allocation_counter::opt_out(|| _ = kept.get_or_insert_with(Bench::new));
        let bench = kept.take().unwrap();
        let chosen = [(); 2].map(|()| random.usize(..bench.plans.len()));
        let outcome = bench.run(chosen, input.mutations().collect());
        coverage.add_dsp_packets(|| simulator().packets_reached());
        let [first, second] = chosen.map(|index| &bench.plans[index].0);
        let context = format!("{first}; {second};{} {outcome:?}", CHANGES.take());
        assert!(
            matches!(outcome, Ok(()) | Err(Error::Dsp { .. } | Error::Peer { .. })),
            "{context}; {:?}",
            simulator().last_fault()
        );
        let engine = random.choice([Engine::Hvx, Engine::HmxFloat]).unwrap();
        let after = bench.run(chosen, Vec::new()).and_then(|()| bench.session.test(engine));
        assert!(matches!(after, Ok(Verdict::Right)), "{context}; then {after:?}; {:?}", simulator().last_fault());
        kept = Some(bench);
        outcome.is_ok()
    });
}
