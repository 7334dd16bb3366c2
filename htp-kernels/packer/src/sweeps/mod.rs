//! The loops that go along rows of fp32: those that pack HMX's activations, those that finish its sums, and those of norms
//! and sums.
//!
//! A sweep takes up to four arrays, and some argument vectors, over which it writes its accumulators.
//! `htp-kernels/src/hvx/sweeps.rs` says what each one's are.

mod gate;
mod pack;
mod rows;
mod slab;
mod widen;

use crate::graph::{Array, Graph, Home, Node, Value, record};
use crate::hvx::{V, v};
use crate::packet::Class;
use fastrpc_idl::VECTOR_BYTES;
use std::cell::Cell;

/// The arrays that a sweep can have. The first two may have a pitch that is known only as it runs.
pub const ARRAYS: usize = 4;

/// One of the generated loops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sweep {
    /// Sums what the scales of a pair of rows are worked out from.
    Measure(Rows),
    /// Scales a pair of rows into tiles.
    Pack(Rows),
    /// Scales a pair of rows into halfwords, and rotates those.
    PackRotated {
        is_normed: bool,
        /// The vectors of each row in an iteration.
        blocks: usize,
    },
    /// As `Measure`, for a pair of rows in a slab.
    MeasureSlab,
    /// Scales such a pair into integers, where it lies.
    PackSlab,
    /// Turns sums into results.
    Widen {
        is_integer: bool,
        addend: Addend,
    },
    /// Turns the sums of a gate's two products into its results.
    Gate {
        is_gelu: bool,
        form: GateForm,
    },
    /// Sums the squares of a norm's row.
    SquareRow,
    /// Scales that row, and multiplies it by the norm's weights.
    ScaleRow,
    /// The same two, for rows that are one iteration each.
    SquareEachRow,
    ScaleEachRow,
    /// Adds two rows.
    AddRows,
}

/// What a gate takes and gives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GateForm {
    /// Sums in fp16 become rows of fp32.
    Floats,
    /// Integer sums do.
    Integers,
    /// Integer sums become pairs of rows in bf16.
    Slab,
}

/// A kind of activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// Whether HMX takes them as integers, and not as fp16.
    pub is_integer: bool,
    /// Whether they are multiplied by a norm's weight.
    pub is_normed: bool,
}

/// What is added to a result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Addend {
    /// Nothing.
    None,
    /// The product over earlier columns, or any other term for which the sum's last place does not matter.
    Earlier(Floats),
    /// The operand of a fused `ADD`, which must round as the CPU's does.
    Exact(Floats),
}

/// A chip's arithmetic.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Floats {
    /// Before v79. A sum is up to a unit off, even with zero, and what is not finite counts as a large number.
    Legacy,
    /// It rounds as IEEE does.
    Extended,
}

impl Sweep {
    /// Lists every sweep that is generated. Some measure activations and pack them for HMX, some *widen* its sums to fp32
    /// results or take them through a gate, and the others serve norms and additions. `Legacy` floats are those of chips
    /// before v79.
    ///
    /// The sum with an `Earlier` addend, such as the result of earlier passes, may be off in its last place. That with an
    /// `Exact` one rounds as the CPU's `ADD` does. *Rotated* rows have been through a Hadamard transform.
    pub fn all() -> Vec<Self> {
        let mut all = Vec::new();
        for is_integer in [false, true] {
            for rows in [false, true].map(|is_normed| Rows { is_integer, is_normed }) {
                all.extend([Self::Measure(rows), Self::Pack(rows)]);
            }
            let sums =
                [Floats::Legacy, Floats::Extended].map(|floats| [Addend::Earlier(floats), Addend::Exact(floats)]);
            all.extend(
                sums.into_iter().flatten().chain([Addend::None]).map(|addend| Self::Widen { is_integer, addend }),
            );
        }
        // `blocks` is the vectors of each row in an iteration. Four fill their packets better, and two take what those leave
        // of a row.
        for blocks in [2, 4] {
            all.extend([false, true].map(|is_normed| Self::PackRotated { is_normed, blocks }));
        }
        all.extend([Self::MeasureSlab, Self::PackSlab]);
        all.extend([Self::SquareRow, Self::ScaleRow, Self::SquareEachRow, Self::ScaleEachRow, Self::AddRows]);
        for form in [GateForm::Floats, GateForm::Integers, GateForm::Slab] {
            all.extend([false, true].map(|is_gelu| Self::Gate { is_gelu, form }));
        }
        all
    }

    /// The name of its function.
    pub fn name(self) -> String {
        let arithmetic = |is_integer: bool| if is_integer { "integers" } else { "floats" };
        let rows =
            |rows: Rows| format!("{}{}", if rows.is_normed { "normed_" } else { "" }, arithmetic(rows.is_integer));
        match self {
            Self::Measure(kind) => format!("measure_{}", rows(kind)),
            Self::Pack(kind) => format!("pack_{}", rows(kind)),
            Self::PackRotated { is_normed, blocks } => {
                format!("pack_{}rotated_{blocks}", if is_normed { "normed_" } else { "" })
            }
            Self::MeasureSlab => "measure_slab".into(),
            Self::PackSlab => "pack_slab".into(),
            Self::SquareRow => "square_row".into(),
            Self::ScaleRow => "scale_row".into(),
            Self::SquareEachRow => "square_each_row".into(),
            Self::ScaleEachRow => "scale_each_row".into(),
            Self::AddRows => "add_rows".into(),
            // `floats` is how the chip adds, and not the addend's type: `Legacy` before v79, and `Extended` from then on.
            Self::Widen { is_integer, addend } => match addend {
                Addend::None => format!("widen_{}", arithmetic(is_integer)),
                Addend::Earlier(floats) => format!("accumulate_{}_{floats:?}", arithmetic(is_integer)).to_lowercase(),
                Addend::Exact(floats) => format!("add_{}_{floats:?}", arithmetic(is_integer)).to_lowercase(),
            },
            Self::Gate { is_gelu, form } => {
                format!("{}_{form:?}", if is_gelu { "geglu" } else { "swiglu" }).to_lowercase()
            }
        }
    }

    /// Records the graph of one iteration.
    pub(crate) fn trace(self) -> Graph {
        let accumulators = match self {
            Self::Measure(rows) => pack::measure(rows),
            Self::Pack(rows) => pack::pack(rows),
            Self::PackRotated { is_normed, blocks } => pack::rotated(is_normed, blocks),
            Self::MeasureSlab => slab::measure(),
            Self::PackSlab => slab::pack(),
            Self::SquareRow => rows::square(),
            Self::ScaleRow => rows::scale(),
            Self::SquareEachRow => rows::square_each(),
            Self::ScaleEachRow => rows::scale_each(),
            Self::AddRows => rows::add(),
            Self::Widen { is_integer, addend } => widen::trace(is_integer, addend),
            Self::Gate { is_gelu, form } => gate::trace(is_gelu, form),
        };
        // Tracing has noted how many vectors an iteration takes of each array. The other arrays, whose rows lie a pitch apart,
        // move on as they are accessed, and so get 0.
        let strides = STRIDES.take();
        let bytes = |array| if let Array::Swept(number) = array { strides[number] * VECTOR_BYTES } else { 0 };
        // A load that has one reader becomes a `.tmp` load in that reader's packet, which takes no HVX unit. A reader of
        // two such loads takes in only the last.
        let folds_loads = true;
        Graph::finish(accumulators, folds_loads, bytes)
    }
}

// The vectors that an iteration moves each array on by, as the accesses of the sweep that is being traced have noted.
thread_local!(static STRIDES: Cell<[usize; ARRAYS]> = Cell::default());

/// An array, and how an iteration goes through it.
#[derive(Clone, Copy)]
enum Access {
    /// Its number, and the vectors in an iteration. They lie side by side, and are at most eight.
    Dense(usize, usize),
    /// Its number, the vectors in an iteration, and how many vectors apart they lie.
    Spaced(usize, usize, usize),
    /// Its number, which is 0 or 1. It has [`ROWS`] vectors in an iteration, a pitch apart.
    Pitched(usize),
}

/// The rows of results in an iteration. With fewer, a gate's long chain of operations would not fit in the two iterations
/// that overlap.
pub const ROWS: usize = 8;

impl Access {
    /// Records a load or a store of this array's vector `index` within the iteration, and gives what a load brings. In its
    /// `text`, `{a}` stands for the address. An array's vectors lie side by side, a fixed number `apart`, or a pitch apart
    /// that is known only at run time.
    fn record(self, index: usize, class: Class, text: &str, operands: &[Value]) -> Value {
        // Notes by how many vectors an iteration moves that array on, for `Sweep::trace`.
        let note_stride = |number: usize, vectors: usize| {
            let mut strides = STRIDES.get();
            strides[number] = vectors;
            STRIDES.set(strides);
        };
        let (pointer, address) = match self {
            Self::Dense(number, count) => {
                note_stride(number, count);
                ((Array::Swept(number), 0), format!("vmem({{p}}+#{index})"))
            }
            // Each vector has a pointer of its own, so many bytes into the iteration's share.
            Self::Spaced(number, count, apart) => {
                note_stride(number, count * apart);
                ((Array::Swept(number), index * apart * VECTOR_BYTES), "vmem({p}+#0)".into())
            }
            // Each row has a pointer of its own, so the accesses may come in any order. Each moves its pointer on to the
            // next iteration, by the bytes in the array's modifier register.
            Self::Pitched(number) => ((Array::Pitched(number), index), format!("vmem({{p}}++m{number})")),
        };
        let home = if class == Class::Load { Home::Vector } else { Home::Nowhere };
        record(Node {
            text: text.replace("{a}", &address),
            class,
            operands: operands.into(),
            home,
            pointer: Some(pointer),
        })
    }

    fn load<T>(self, index: usize) -> V<T> {
        v(self.record(index, Class::Load, "{d}={a}", &[]))
    }

    /// Loads for one reader alone, which takes a slot but neither a unit nor a register.
    fn peek<T>(self, index: usize) -> V<T> {
        // The first claim takes any earlier load of this vector out of sharing, so that the second load is a new one.
        self.load::<T>(index).claimed();
        self.load(index).claimed()
    }

    fn store<T>(self, index: usize, vector: V<T>) {
        self.record(index, Class::Store, "{a}={0}", &[vector.0]);
    }
}

/// An argument that keeps a register.
fn argument<T>(index: usize) -> V<T> {
    v(Value::Argument(index))
}
