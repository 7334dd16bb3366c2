//! Trades slots for registers, by making values anew just before each use.

use super::{Array, Graph, Home, Node, Value, immediate};
use crate::packet::Class;

/// The operand that in some instructions reaches only the first eight scalar registers. A number there is pinned to one of those.
const SHORT_REACH_POSITION: usize = 2;

impl Graph {
    /// The same loop, but that the chosen splats, numbers and loads of weights are made anew for each use. That takes more slots,
    /// and frees the registers that held them in between.
    pub fn rematerialised(&self, is_chosen: impl Fn(Value) -> bool) -> Self {
        let is_reloaded = |index: usize| {
            let node = &self.nodes[index];
            // A load that moves its pointer on would move it again. Those of a long iteration are not repeated either: they have
            // no `pointer`, as another node works out their address.
            let is_repeatable = node.class == Class::Load && !node.post_increments();
            is_repeatable && matches!(node.pointer, Some((Array::Weights(_), _))) && is_chosen(Value::Node(index, None))
        };

        let mut nodes = Vec::new();
        let mut new_indices = vec![0; self.nodes.len()];
        for (index, mut node) in self.nodes.iter().cloned().enumerate().filter(|(index, _)| !is_reloaded(*index)) {
            let mut push = |node: Node| {
                nodes.push(node);
                Value::Node(nodes.len() - 1, None)
            };
            for (position, operand) in node.operands.iter_mut().enumerate() {
                *operand = match *operand {
                    Value::Node(input, _) if is_reloaded(input) => push(self.nodes[input].clone()),
                    Value::Node(input, half) => Value::Node(new_indices[input], half),
                    Value::Splat(word) if is_chosen(*operand) => {
                        let scalar = push(set_scalar(word));
                        push(splat(scalar))
                    }
                    // Some instructions, such as `valign`, take their third operand only from the first eight scalar registers.
                    // So every number in that position stays pinned.
                    Value::Number(word) if position < SHORT_REACH_POSITION && is_chosen(*operand) => {
                        push(set_scalar(word))
                    }
                    other => other,
                };
            }
            new_indices[index] = nodes.len();
            nodes.push(node);
        }
        Self { nodes, pointers: self.pointers.clone(), accumulators: self.accumulators, tables: self.tables.clone() }
    }
}

fn set_scalar(word: u32) -> Node {
    let text = format!("{{d}}={}", immediate(word as usize));
    Node { text, class: Class::Address, operands: vec![], home: Home::Scalar, pointer: None }
}

fn splat(scalar: Value) -> Node {
    let text = "{d}=vsplat({0})".into();
    Node { text, class: Class::Multiplier, operands: vec![scalar], home: Home::Vector, pointer: None }
}
