//! Joins nodes, by rules on who reads what.
//!
//! A graph's memory is laid out for its nodes one by one. Joining them moves reads and writes in time, so a rule only proposes a
//! group. That is taken if its members can be brought together, it spoils none of its own operands, and the planner accepts it.

use super::graph::{Graph, Home, Input};
use super::group::{Few, Group, Product, Work};
use super::planner::Planner;
use crate::{Binary, Finish, Op, Refusal, Tensor};
use rustc_hash::FxHashSet;
use smallvec::smallvec;

/// How many nodes apart the members of a group may be. It keeps the pass's time in proportion to the graph.
const REACH: usize = 16;

/// A rule, with its bit of `GGML_HEXAGON_OPFUSION`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Fusion {
    /// A norm and its weight.
    NormWeight = 4,
    /// A matrix product and its bias or residual.
    ProductAdd = 8,
    /// Products that share their activations.
    SharedInput = 16,
    /// The same for experts.
    SharedExpertInput = 32,
    /// Two such products and the function that combines them.
    Gate = 131_072,
    /// Runs of ops that go through some tokens at a time, with the values between them in VTCM.
    Regions = 262_144,
}

/// The rules that may be used, as the sum of their bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fusions(pub u32);

impl Fusions {
    /// Each node runs alone.
    pub const NONE: Self = Self(0);
    /// Every rule, those of later versions included.
    pub const ALL: Self = Self(u32::MAX);

    /// Whether a rule is among them.
    pub fn contains(self, fusion: Fusion) -> bool {
        self.0 & fusion as u32 != 0
    }
}

/// Fuses what nodes it can, and gives the groups in the order in which they are to run. The `late` nodes make attention's
/// queries and are to be moved, so the rule for `siblings` leaves them out.
///
/// It fails if the planner refuses a node that is left alone.
pub(super) fn run(
    graph: &Graph,
    fusions: Fusions,
    late: &FxHashSet<usize>,
    planner: &mut Planner,
) -> Result<Vec<Group>, Refusal> {
    let entries = graph.nodes.iter().map(|_| Entry::Alone).collect();
    let mut pass = Pass { graph, fusions, late, planner, entries };
    for node in 0..graph.nodes.len() {
        // The first rule that applies is taken. `gate` comes before `siblings`, which would join its two products without it.
        let rules = [Pass::norm_and_weight, Pass::gate, Pass::siblings, Pass::product_and_add];
        if pass.is_alone(node) {
            rules.into_iter().find_map(|rule| rule(&mut pass, node));
        }
    }
    let mut groups = Vec::with_capacity(graph.nodes.len());
    for (node, entry) in pass.entries.into_iter().enumerate() {
        match entry {
            Entry::Alone => groups.push(Group::of_node(graph, pass.planner, node)?),
            Entry::Joined(group) => groups.push(*group),
            Entry::Moved => {}
        }
    }
    Ok(groups)
}

/// What runs where a node stands in the graph.
enum Entry {
    /// That node.
    Alone,
    /// A group, of which it is a member.
    Joined(Box<Group>),
    /// Nothing, since the node has moved to another's position.
    Moved,
}

/// The state of the pass.
struct Pass<'a, 'd> {
    graph: &'a Graph,
    fusions: Fusions,
    late: &'a FxHashSet<usize>,
    planner: &'a mut Planner<'d>,
    /// One for each node.
    entries: Vec<Entry>,
}

/// The other side of a node that takes a value and one more operand.
struct Partner {
    /// The number of that node.
    reader: usize,
    operation: Binary,
    /// Whether this other side is the right operand, and the value the left.
    is_right: bool,
    input: Input,
    tensor: Tensor,
}

/// The rules. Each starts from the group's first node, and gives `Some` if it has applied.
impl Pass<'_, '_> {
    /// Fuses the norm at `node` with the multiplication that alone reads it, whose other operand becomes its weight. It gives
    /// `Some` if it has done so.
    fn norm_and_weight(&mut self, node: usize) -> Option<()> {
        let Op::Norm { x, weight: None, norm, epsilon } = self.graph.nodes[node].op else { return None };
        let weight = self.partner(node, Fusion::NormWeight).filter(|partner| partner.operation == Binary::Multiply)?;
        let work = Work::Op(Op::Norm { x, weight: Some(weight.tensor), norm, epsilon });
        let inputs = smallvec![self.graph.nodes[node].inputs[0], weight.input];
        let nodes = smallvec![node, weight.reader];
        let group = Group::new(self.graph, self.planner, &work, inputs, nodes, &[weight.reader]).ok()?;
        self.take(group, weight.reader)
    }

    /// Fuses the product at `node`, a later one of the same activations, and the binary op that combines their results. It
    /// gives `Some` if it has done so.
    fn gate(&mut self, node: usize) -> Option<()> {
        let first = Product::of_node(self.graph, node)?;
        let Partner { reader, operation, is_right, input, .. } = self.partner(node, Fusion::Gate)?;
        // The op's other operand must be a later product that differs only in its weights, which nothing else reads either, and
        // which is still *alone*: in no fused group.
        let other = (node + 1..reader).find(|&other| Input::from(self.graph.nodes[other].output) == input)?;
        self.partner(other, Fusion::Gate).filter(|_| self.is_alone(other))?;
        let second = Product::of_node(self.graph, other).filter(|second| second.is_sibling_of(&first))?;
        // The products go in the order of the op's operands. `is_right` says that `second` is the right one.
        let members = if is_right { [first, second] } else { [second, first] };
        // The op finishes them, and brings no further input.
        let group = Product::join(self.graph, self.planner, &members, Finish::Combine(operation), Some((reader, None)));
        self.take(group.ok()?, reader)
    }

    /// Fuses the product at `node` with its *siblings*: later products that differ only in their weights. Each is tried in
    /// turn, and is left out if the planner refuses it or it cannot be brought forward. It gives `Some` if any has joined.
    ///
    /// A `late` product makes attention's queries, and stays apart so that it can be moved.
    fn siblings(&mut self, node: usize) -> Option<()> {
        let mut members: Few<_> = smallvec![Product::of_node(self.graph, node)?];
        let fusion = if members[0].ids.is_some() { Fusion::SharedExpertInput } else { Fusion::SharedInput };
        if !self.fusions.contains(fusion) || self.late.contains(&node) {
            return None;
        }
        // Any sibling is among the later readers of the same activations.
        let activations = members[0].shared()[0].value;
        let readers = &self.graph.values[activations.index()].readers;
        let later = &readers[readers.partition_point(|&reader| reader <= node)..];
        for &other in later.iter().take_while(|&&other| other <= node + REACH) {
            let Some(sibling) = Product::of_node(self.graph, other) else { continue };
            if !sibling.is_sibling_of(&members[0]) || !self.is_alone(other) || self.late.contains(&other) {
                continue;
            }
            members.push(sibling);
            // Each stores its own result, so no gate or addition comes last.
            let group = Product::join(self.graph, self.planner, &members, Finish::Store, None);
            if group.ok().and_then(|group| self.take(group, node)).is_none() {
                members.pop();
            }
        }
        (members.len() > 1).then_some(())
    }

    /// Fuses the product at `node` with the addition that alone reads it. It gives `Some` if it has done so.
    fn product_and_add(&mut self, node: usize) -> Option<()> {
        let product = Product::of_node(self.graph, node)?;
        let addend = self.partner(node, Fusion::ProductAdd).filter(|partner| partner.operation == Binary::Add)?;
        let last = Some((addend.reader, Some(addend.input)));
        let group = Product::join(self.graph, self.planner, &[product], Finish::Add(addend.tensor), last);
        self.take(group.ok()?, addend.reader)
    }
}

impl Pass<'_, '_> {
    /// Whether a node has not been fused with any other.
    fn is_alone(&self, node: usize) -> bool {
        matches!(self.entries[node], Entry::Alone)
    }

    /// Finds the other operand of the binary op that alone reads a node's result.
    ///
    /// It gives `None` unless `fusion` is allowed, and the op is not fused yet and reads the whole result into one of the same
    /// shape and type. The op must also be within `REACH` nodes, which bounds the pass's time.
    fn partner(&self, node: usize, fusion: Fusion) -> Option<Partner> {
        let own = &self.graph.nodes[node];
        let reader =
            self.graph.sole_reader(own.output).filter(|&reader| reader <= node + REACH && self.is_alone(reader))?;
        let user = &self.graph.nodes[reader];
        let Op::Binary { a, b, operation } = user.op else { return None };
        // The node's result is the left operand on side 0, and the partner is on the other.
        let side = user.inputs.iter().position(|&input| input == own.output.into())?;
        let is_alike = (own.result.shape, own.result.data_type) == (user.result.shape, user.result.data_type);
        let partner =
            Partner { reader, operation, is_right: side == 0, input: user.inputs[1 - side], tensor: [a, b][1 - side] };
        (self.fusions.contains(fusion) && is_alike && [a, b][side] == own.result).then_some(partner)
    }

    /// Has a group run in place of its nodes, at the `position` that one of them has in the graph's order. It gives
    /// `None`, and changes nothing, if that might change a result.
    fn take(&mut self, group: Group, position: usize) -> Option<()> {
        if !group.nodes.iter().all(|&member| self.can_move(&group, member, position)) {
            return None;
        }
        if self.spoils_a_later_read(&group) || !self.writes_apart(&group) {
            return None;
        }
        for &member in &group.nodes {
            self.entries[member] = Entry::Moved;
        }
        self.entries[position] = Entry::Joined(Box::new(group));
        Some(())
    }

    /// Whether the node `member` of a group can run at that `position`, without a conflict with what it passes.
    fn can_move(&self, group: &Group, member: usize, position: usize) -> bool {
        let mut between = (member.min(position)..member.max(position)).filter(|other| !group.nodes.contains(other));
        between.all(|other| !self.disturbs(member, other) && !self.disturbs(other, member))
    }

    /// Whether what runs where the node `writer` stands writes memory that is read or written where the node `user` does.
    fn disturbs(&self, writer: usize, user: usize) -> bool {
        let [_, written] = self.homes(writer);
        let used = self.homes(user);
        written.iter().any(|written| used.iter().flatten().any(|used| used.overlaps(written)))
    }

    /// The homes that are read, and those that are written, by what now runs where a node stands: the node itself, a fused
    /// group, or nothing if the node has moved into a group elsewhere.
    fn homes(&self, node: usize) -> [Few<&Home>; 2] {
        let own = &self.graph.nodes[node];
        match &self.entries[node] {
            Entry::Alone => [
                own.inputs.iter().map(|input| self.graph.home(input.value)).collect(),
                smallvec![self.graph.home(own.output)],
            ],
            Entry::Joined(group) => [group.reads(self.graph).collect(), group.writes(self.graph).collect()],
            Entry::Moved => Default::default(),
        }
    }

    /// Whether one of a group's nodes, run on its own, would write over an input of the group that a later one reads. Fused,
    /// that write does not come first, so the later node would read other data.
    fn spoils_a_later_read(&self, group: &Group) -> bool {
        group.nodes.iter().any(|&node| {
            let written = self.graph.home(self.graph.nodes[node].output);
            let later_members = group.nodes.iter().filter(|&&later| later > node);
            let later_inputs = later_members.flat_map(|&later| &self.graph.nodes[later].inputs);
            let mut from_memory = later_inputs.filter(|input| group.inputs.contains(input));
            from_memory.any(|input| self.graph.home(input.value).overlaps(written))
        })
    }

    /// Whether a group's results overlap neither one another, nor an input that its plan has yet to read when it writes them.
    /// A plan that works in place may write exactly over an input.
    fn writes_apart(&self, group: &Group) -> bool {
        let plan = &group.plan;
        for (index, stored) in group.stored.iter().enumerate() {
            let written = self.graph.home(stored.value);
            if group.stored[..index].iter().any(|earlier| self.graph.home(earlier.value).overlaps(written)) {
                return false;
            }
            for (number, input) in group.inputs.iter().enumerate() {
                let read = self.graph.home(input.value);
                let is_in_place = plan.works_in_place
                    && read == written
                    && input.skipped == 0
                    && plan.inputs[number] == plan.outputs[index];
                if read.overlaps(written) && !plan.has_read(number) && !is_in_place {
                    return false;
                }
            }
        }
        true
    }
}
