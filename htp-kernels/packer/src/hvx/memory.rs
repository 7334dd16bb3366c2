//! The loads and stores of loops over stripes.

use super::{V, Vector, halves, v};
use crate::graph::{Array, Home, Node, Pointer, Value, record};
use crate::packet::Class;
use fastrpc_idl::VECTOR_BYTES;

/// A load or store reaches eight vectors back from its pointer, and seven on.
const REACH: usize = 8;
/// So a pointer in the middle of so many vectors serves them all.
const WINDOW: usize = 2 * REACH;
/// The most vectors in an iteration for which each window has a pointer of its own. Longer iterations work their addresses
/// out as they go.
const PINNED_VECTORS: usize = 2 * WINDOW;

/// Records the load of vector `index`, of the `count` that a stripe's weights have in an iteration. `stripe` is its number among
/// those that the loop takes together.
pub fn load(stripe: usize, index: usize, count: usize) -> Vector {
    let array = Array::Weights(stripe);
    let is_alone_in_window = index + 1 == count && index.is_multiple_of(WINDOW);
    if is_alone_in_window && count <= PINNED_VECTORS {
        // One pointer reaches a `WINDOW` of vectors, and this one's would serve no other. So the load itself can move it on to
        // the next iteration, which saves an addition. `m0` holds the bytes of an iteration. In an iteration of more than
        // `PINNED_VECTORS`, windows have no pointers of their own: all addresses are worked out from a single one.
        return v(from_pointer("{d}=vmem({p}++m0)".into(), Class::Load, Home::Vector, (array, VECTOR_BYTES * index)));
    }
    v(access(array, index, count, Class::Load, "{d}={a}", &[]))
}

/// Sets one of the `count` vectors of this iteration's output.
pub fn store<T>(index: usize, count: usize, vector: V<T>) {
    access(Array::Output, index, count, Class::Store, "{a}={0}", &[vector.0]);
}

/// Records the load of word `index` of a row's activations in this iteration, and gives its scalar register.
///
/// `with_partner` loads the aligned pair of words that it is in. Equal loads are recorded once, so both words share it. That
/// saves a slot, and takes a register for longer.
pub fn word(row: usize, index: usize, with_partner: bool) -> Value {
    // A row has one pointer, which stands 0 bytes into the iteration's share.
    let load = |text: String, home: Home| from_pointer(text, Class::ScalarLoad, home, (Array::Row(row), 0));
    if with_partner {
        let pair = load(format!("{{d}}=memd({{p}}+#{})", index / 2 * size_of::<u64>()), Home::ScalarPair);
        return halves(pair)[index % 2];
    }
    load(format!("{{d}}=memw({{p}}+#{})", index * size_of::<u32>()), Home::Scalar)
}

/// Loads one of a code book's tables for these `indices` alone.
pub fn load_table(number: usize, indices: Vector) -> Value {
    assert!(number < REACH, "a format's code books may have at most {REACH} tables");
    // The comment keeps this load apart from those for other indices, so that the table takes its register only briefly.
    let Value::Node(user, _) = indices.0 else { unreachable!("indices are no constants") };
    from_pointer(format!("{{d}}=vmem({{p}}+#{number})/*{user}*/"), Class::Load, Home::Vector, (Array::Tables, 0))
}

/// Records a load or store of vector `index` of an iteration's `count`, and gives what a load brings. In its `text`, `{a}`
/// stands for the address.
fn access(array: Array, index: usize, count: usize, class: Class, text: &str, operands: &[Value]) -> Value {
    // An instruction's offset is short, so one pointer reaches only `WINDOW` vectors, from the middle of them.
    let middle = index / WINDOW * WINDOW + REACH;
    let middle_bytes = VECTOR_BYTES * middle;
    let mut operands = operands.to_vec();
    // A short iteration has a pointer for each window. A long one has only one, and works out the middle as a further operand.
    let (base, pointer) = if count <= PINNED_VECTORS {
        ("{p}".to_owned(), Some((array, middle_bytes)))
    } else {
        operands.push(from_pointer(
            format!("{{d}}=add({{p}},#{middle_bytes})"),
            Class::Address,
            Home::Scalar,
            (array, 0),
        ));
        (format!("{{{}}}", operands.len() - 1), None)
    };
    let text = text.replace("{a}", &format!("vmem({base}+#{})", index as isize - middle as isize));
    let home = if class == Class::Load { Home::Vector } else { Home::Nowhere };
    record(Node { text, class, operands, home, pointer })
}

/// Records an instruction that reads no register but a pointer.
fn from_pointer(text: String, class: Class, home: Home, pointer: Pointer) -> Value {
    record(Node { text, class, operands: vec![], home, pointer: Some(pointer) })
}
