//! Moves the making of attention's queries down to that attention.
//!
//! A long prompt is cut into chunks of tokens, and all must have written their keys and values before any is attended to. Queries
//! that were made beside those would wait in memory meanwhile. Made afterwards, they stay in VTCM, for the price of a second norm.
//! Where that is too high, they are still a product of their own, so that they can be stored beside that of the keys and values.

use super::graph::{Graph, Input, Value};
use super::group::{Group, Work};
use crate::{Binary, Device, Op};
use rustc_hash::FxHashSet;

/// How many nodes, or groups, before its attention a product may be.
const REACH: usize = 24;
/// Queries that take no more than one part in so many of VTCM are left alone, since all their tokens may well fit at
/// once.
const SMALL_SHARE: usize = 4;

/// Finds the nodes that should run just before their attention, so that its queries can stay in VTCM: those from the product
/// that makes large queries to the queries themselves. Each must be read by the next alone.
pub(super) fn late_nodes(device: &Device, graph: &Graph) -> FxHashSet<usize> {
    let mut late = FxHashSet::default();
    for (attention, node) in graph.nodes.iter().enumerate() {
        let Op::Attention { queries, .. } = node.op else { continue };
        if queries.extent() <= device.vtcm_bytes / SMALL_SHARE {
            continue;
        }
        // Walk back from the queries. The nodes on the way count only if it reaches a product.
        let mut chain = Vec::new();
        // The queries are attention's first input, and the way goes on through the first of each op.
        let mut value = node.inputs[0].value;
        while let Some(maker) = graph.maker(value) {
            if graph.sole_reader(value).is_none() || maker + REACH <= attention {
                break;
            }
            chain.push(maker);
            match graph.nodes[maker].op {
                Op::MulMat { .. } => {
                    late.extend(chain);
                    break;
                }
                Op::Rope { .. } | Op::Norm { .. } | Op::Binary { .. } | Op::Unary { .. } | Op::Copy { .. } => {
                    value = graph.nodes[maker].inputs[0].value;
                }
                _ => break,
            }
        }
    }
    late
}

/// Moves the groups that have `late` nodes, which make an attention's queries, down to just before that attention. Gives the
/// values that are now made at another time, when their homes may be in use.
pub(super) fn run(graph: &mut Graph, groups: &mut Vec<Group>, late: &FxHashSet<usize>) -> FxHashSet<Value> {
    let mut displaced = FxHashSet::default();
    // The list is built anew, so that groups are inserted only near its end.
    for group in std::mem::take(groups) {
        let is_attention = matches!(*group.work, Work::Op(Op::Attention { .. }));
        groups.push(group);
        if is_attention {
            sink_to_last(graph, groups, late, &mut displaced);
        }
    }
    displaced
}

/// Moves the groups that make the queries of the last group, an attention, to just before that, so that the queries can stay in
/// VTCM. They must have `late` nodes, those on the way from a product to large queries. It gives `None` if they cannot move.
/// Otherwise it adds their results to `displaced`, the values that get scratch because their homes may now be in use.
///
/// If that product reads a norm that others read too, the norm stays, and a second copy of it goes with the product. Where that
/// would not pay, nothing moves.
fn sink_to_last(
    graph: &mut Graph,
    groups: &mut Vec<Group>,
    late: &FxHashSet<usize>,
    displaced: &mut FxHashSet<Value>,
) -> Option<()> {
    let attention = groups.len() - 1;
    let within_reach = attention.saturating_sub(REACH)..attention;
    let maker =
        |value: Value| within_reach.clone().rfind(|&at| groups[at].stored.iter().any(|stored| stored.value == value));
    let is_late =
        |at: &usize| groups[*at].stored.len() == 1 && groups[*at].nodes.iter().any(|node| late.contains(node));

    // Find the groups from the product to the queries, in their order.
    let mut chain = Vec::new();
    let mut reader = attention;
    while !matches!(*groups[reader].work, Work::Products(_)) {
        reader = maker(groups[reader].inputs[0].value).filter(is_late)?;
        chain.insert(0, reader);
    }

    // The product's activations are made again, if they are a norm that others read too.
    // They follow its weights among the inputs.
    let source = groups[reader].inputs[1].value;
    let is_shared_norm =
        |at: &usize| matches!(*groups[*at].work, Work::Op(Op::Norm { .. })) && graph.is_private(source);
    let norm = maker(source).filter(is_shared_norm).filter(|_| graph.sole_reader(source).is_none());

    // The second norm holds everything up until its input has been loaded. That pays only if the same value is also added to
    // a product, as a residual is, since it then need not be loaded for that.
    norm.is_none_or(|norm| is_added_to_product(graph, groups[norm].inputs[0].value)).then_some(())?;

    // Nothing that they move past may write what they read.
    let moved = || norm.iter().chain(&chain).copied();
    let is_own = |value: Value| moved().any(|at| groups[at].stored[0].value == value);
    let is_undisturbed = |at: usize| {
        // The first norm still writes its home, which may be that of its input.
        let passed =
            (at..attention).filter(|other| !chain.contains(other)).flat_map(|other| groups[other].writes(graph));
        let read =
            || groups[at].inputs.iter().filter(|input| !is_own(input.value)).map(|input| graph.home(input.value));
        passed.into_iter().all(|written| read().all(|home| !home.overlaps(written)))
    };
    moved().all(is_undisturbed).then_some(())?;

    // The second norm gets a value of its own, which the product then reads.
    let mut sunk = Vec::from_iter(moved().map(|at| groups[at].clone()));
    if norm.is_some() {
        let copy = graph.input(graph.home(source).clone());
        graph.make_private(copy);
        sunk[0].stored[0].value = copy;
        sunk[1].inputs[1].value = copy;
    }
    displaced.extend(sunk.iter().map(|group| group.stored[0].value));
    let stay = Vec::from_iter((chain[0]..attention).filter(|at| !chain.contains(at)).map(|at| groups[at].clone()));
    groups.splice(chain[0]..attention, stay.into_iter().chain(sunk));
    Some(())
}

/// Whether any addition reads both `value` and the result of a product, as in most models one does with the residual. The two
/// may be the same value.
fn is_added_to_product(graph: &Graph, value: Value) -> bool {
    let is_product = |input: &Input| {
        graph.maker(input.value).is_some_and(|maker| matches!(graph.nodes[maker].op, Op::MulMat { .. }))
    };
    let mut readers = graph.values[value.index()].readers.iter().map(|&reader| &graph.nodes[reader]);
    readers
        .any(|node| matches!(node.op, Op::Binary { operation: Binary::Add, .. }) && node.inputs.iter().any(is_product))
}
