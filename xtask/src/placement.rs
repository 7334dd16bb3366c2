//! Reads where ggml's scheduler has put the nodes of a program's graphs.

use std::collections::BTreeSet;

/// The variable, and its value, that makes the scheduler log each node with its backend.
pub const LOGGING: (&str, &str) = ("GGML_SCHED_DEBUG", "2");

/// The ops of the look-up of inputs. For a batch that mixes tokens and embeddings, llama.cpp writes the tokens' rows into a copy of those.
const LOOK_UP: [&str; 3] = ["GET_ROWS", "DUP", "SET_ROWS"];

/// Reads the log that ggml's scheduler writes under `LOGGING`, and gives the ops that ran on the CPU in graphs that also have
/// nodes on a device. It gives `None` if there is no such graph.
/// The look-up of the tokens' embeddings at a graph's start does not count, since a program keeps that table in its own
/// memory.
pub fn left_to_the_cpu(log: &str) -> Option<BTreeSet<&str>> {
    let mut found = None::<BTreeSet<_>>;
    // The scheduler splits each graph among the backends, so the heading of split 0 starts a graph.
    for graph in log.split("## SPLIT #0:") {
        let nodes = Vec::from_iter(graph.lines().filter_map(node));
        let Some(first_on_device) = nodes.iter().position(|&(_, backend)| backend != "CPU") else { continue };
        let is_look_up = |index: usize, op: &str| index < first_on_device && LOOK_UP.contains(&op);
        let strays =
            nodes.iter().enumerate().filter(|&(index, &(op, backend))| backend == "CPU" && !is_look_up(index, op));
        found.get_or_insert_default().extend(strays.map(|(_, &(op, _))| op));
    }
    found
}

/// The op and the backend in a line such as `node # 7 (  MUL_MAT):  name (  1K) [ HTP0   ] ...`.
fn node(line: &str) -> Option<(&str, &str)> {
    let (op, rest) = line.split_once("node #")?.1.split_once('(')?.1.split_once("):")?;
    Some((op.trim(), rest.split_once(") [")?.1.split([' ', ']']).find(|word| !word.is_empty())?))
}

#[cfg(test)]
mod tests {
    use super::left_to_the_cpu;

    #[test]
    fn only_look_ups_before_a_devices_nodes_are_excused() {
        let graph = |nodes: &[(&str, &str)]| {
            let line = |(op, backend): &(&str, &str)| {
                format!("node #  1 ({op:>10}): x (view) (  1K) [{backend:>5}  ] y [ CPU ]\n")
            };
            format!("## SPLIT #0: CPU\n{}", String::from_iter(nodes.iter().map(line)))
        };
        let reference = graph(&[("GET_ROWS", "CPU"), ("MUL", "CPU")]);
        assert_eq!(left_to_the_cpu(&reference), None);
        let whole = reference + &graph(&[("GET_ROWS", "CPU"), ("MUL", "HTP0")]);
        assert_eq!(left_to_the_cpu(&whole), Some([].into()));
        let cut = whole + &graph(&[("SIN", "CPU"), ("MUL", "HTP0"), ("GET_ROWS", "CPU")]);
        assert_eq!(left_to_the_cpu(&cut), Some(["GET_ROWS", "SIN"].into()));
    }
}
