//! Which results nobody reads but the nodes that are compiled together. Those may stay in VTCM, or never exist.

use ggml_backend::{Graph, Op, Tensor};
use std::collections::{HashMap, HashSet};

/// A matrix with this many rows is taken for a model's last. Before 2026, llama.cpp read that product's activations as the
/// embeddings, without marking them as an output.
const VOCABULARY_ROWS: usize = 30_000;

/// The ids of those among `nodes` whose results are private. A result is if all that name it or a view of it are among the nodes,
/// or are such views; and none of them writes there.
pub fn private_results(whole: Graph, nodes: &[Tensor]) -> HashSet<usize> {
    let views = Vec::from_iter(whole.views());
    let mut named = HashMap::<usize, usize>::new();
    let sources = || nodes.iter().chain(&views).flat_map(|node| node.sources());
    sources().for_each(|source| *named.entry(source.id()).or_default() += 1);
    let is_contained =
        |tensor: Tensor| named.get(&tensor.id()).is_some_and(|&count| whole.readers(tensor) == Some(count));

    let own = nodes.iter().filter(|&&node| node.root().id() == node.id() && is_contained(node));
    let mut private = HashSet::from_iter(own.map(|node| node.id()));
    let contained_views =
        HashSet::<_>::from_iter(views.iter().filter(|&&view| is_contained(view)).map(|view| view.id()));
    for tensor in sources().chain(nodes.iter().chain(&views).copied()) {
        if tensor.root().id() != tensor.id() && !contained_views.contains(&tensor.id()) {
            private.remove(&tensor.root().id());
        }
    }
    for &node in nodes.iter().filter(|node| node.op() == Op::MUL_MAT) {
        if let Some(rows) = node.src(1).filter(|_| node.ne()[0] >= VOCABULARY_ROWS || !named.contains_key(&node.id())) {
            private.remove(&rows.root().id());
        }
    }
    private
}
