//! A run of groups as a region: the members that it runs for each chunk of tokens, and the values between them.
//!
//! A member is a group, or more. A product takes in the norm that only products read. And two products whose hidden values are too
//! many for VTCM are a *chain*, which makes and uses a *slab* of those at a time.

use super::flow::{Flow, Reader};
use super::graph::{Input, Value};
use super::group::{Stored, Work};
use super::tokens::token_bytes;
use crate::{DataType, Finish, Norm, Op, Products, Tensor};
use fastrpc_idl::matmul::{Engine, step_columns};
use fastrpc_idl::{TileFormat, VECTOR_BYTES};
use std::ops::Range;

/// A run of groups, and what it needs in order to go through them a chunk at a time. It is the same for any size of
/// chunk.
pub(super) struct Region {
    pub groups: Range<usize>,
    pub tokens: usize,
    pub members: Vec<Member>,
    pub packed_rows: Vec<PackedRows>,
    /// The values that members make or read. Within the region, each is known by its number here.
    pub values: Vec<ValueInfo>,
}

/// One step of a region.
#[derive(Clone, Copy)]
pub(super) enum Member {
    /// A group that is planned as it would be outside a region.
    Op { group: usize },
    /// Products on HMX, with the number of their packed rows. In a chain, the group of the `second` reads their result.
    Product { group: usize, packed: usize, second: Option<usize> },
}

/// Activations as HMX takes them. All the products that want the same share them.
pub(super) struct PackedRows {
    /// The value that is packed. With a norm, it is that norm's input.
    pub source: Input,
    /// Its tensor.
    pub rows: Tensor,
    pub norm: Option<AbsorbedNorm>,
    /// The engine and the weights' format, which decide how the rows are packed.
    pub engine: Engine,
    pub tiles: Option<TileFormat>,
    /// From the first member that uses it to past the last.
    pub users: Range<usize>,
    /// Whether it outlasts a step.
    pub is_kept: bool,
}

/// A norm that is applied as its rows are packed, so that its result never exists.
#[derive(Clone, Copy)]
pub(super) struct AbsorbedNorm {
    pub group: usize,
    pub weight: Input,
    pub epsilon: f32,
}

/// What a region knows of a value that a member makes or reads.
pub(super) struct ValueInfo {
    pub value: Value,
    /// The bytes from one token to the next.
    pub stride: usize,
    /// The bytes of a token that are used.
    pub bytes: usize,
    /// Whether it is one row that serves all tokens, such as a norm's weight.
    pub is_shared: bool,
    /// The member that makes it, or `None` for an input of the region.
    pub maker: Option<usize>,
    /// From the first member that uses it to past the last.
    pub users: Range<usize>,
    /// The last member but one that reads it.
    pub earlier_reader: Option<usize>,
    /// How often the members go through it.
    pub reads: usize,
    /// Whether it is needed after the region.
    pub escapes: bool,
    /// Whether it could be in VTCM.
    pub can_reside: bool,
}

impl ValueInfo {
    /// Its rows for so many tokens, as bytes.
    pub fn rows(&self, tokens: usize) -> Tensor {
        rows_of_bytes(self.bytes, self.stride, if self.is_shared { 1 } else { tokens })
    }
}

/// Makes a tensor of plain bytes, as a move takes it.
pub(super) fn rows_of_bytes(bytes: usize, stride: usize, rows: usize) -> Tensor {
    Tensor { data_type: DataType::I8, shape: [bytes, rows, 1, 1], strides: [1, stride, 0, 0] }
}

impl Member {
    pub fn is_chain(self) -> bool {
        matches!(self, Self::Product { second: Some(_), .. })
    }

    /// The group whose results are the member's.
    pub fn last_group(self) -> usize {
        match self {
            Self::Op { group }
            | Self::Product { group, second: None, .. }
            | Self::Product { second: Some(group), .. } => group,
        }
    }
}

impl Flow<'_> {
    /// The work of a group that is known to be on HMX.
    pub fn products(&self, group: usize) -> &Products {
        match &*self.groups[group].group.work {
            Work::Products(products) => products,
            Work::Op(_) => unreachable!("only products are on HMX"),
        }
    }

    /// Whether a group's one result is private, and is read only by products on HMX before the group `end`, each of which takes
    /// all of it as its activations. Only such a result can be left unmade as a whole, as that of an absorbed norm or a chain's
    /// first products is.
    fn feeds_only_products(&self, group: usize, end: usize) -> bool {
        let group = &self.groups[group].group;
        let ([stored], [result]) = (&group.stored[..], group.results()) else { return false };
        let takes_rows = |reader: &Reader| {
            if reader.group >= end || self.groups[reader.group].hmx.is_none() {
                return false;
            }
            // The activations come after the weights. They must start where the value does, with no bytes `skipped`.
            let products = self.products(reader.group);
            let input = self.groups[reader.group].group.inputs[reader.input];
            reader.input == products.weights.len() && products.activations == *result && input.skipped == 0
        };
        let readers = &self.uses(stored.value).readers;
        self.graph.is_private(stored.value) && !readers.is_empty() && readers.iter().all(takes_rows)
    }

    /// Gives the input rows and the epsilon of a group, if it is a norm that the products which read it can apply as they
    /// pack their activations. They must all be in the region, which ends before the group `end`.
    fn absorbed_norm(&self, group: usize, end: usize) -> Option<(Tensor, f32)> {
        let own = &self.groups[group].group;
        let Work::Op(Op::Norm { x, weight: Some(weight), norm: Norm::Rms, epsilon }) = *own.work else { return None };
        // Packing does only an RMS norm of F32 rows with no gaps, whose weight is one such row. It adds epsilon to a row's
        // mean square and takes the root, without the floor that the norm's own kernel has, so epsilon must not be negative.
        // The bound of 1 is not derived from the kernel; models' epsilons are far below it.
        let is_plain = x.data_type == DataType::F32
            && own.results()[0].data_type == DataType::F32
            && x.steps_by(0, size_of::<f32>())
            && weight == Tensor { strides: weight.strides, ..Tensor::contiguous(DataType::F32, [x.shape[0], 1, 1, 1]) }
            && weight.steps_by(0, size_of::<f32>())
            && (0.0..1.0).contains(&epsilon);
        // A row must be a whole number of the columns that each reader's kernel takes at a time.
        let is_whole_steps =
            |reader: &Reader| x.shape[0].is_multiple_of(step_columns(self.products(reader.group).weights[0].data_type));
        let is_absorbed = is_plain && self.feeds_only_products(group, end);
        (is_absorbed && self.uses(own.stored[0].value).readers.iter().all(is_whole_steps)).then_some((x, epsilon))
    }

    /// Whether a group of products and the next are a chain, in a region that ends before the group `end`.
    ///
    /// The first must have no addend, and its result must have a multiple of 32 columns and be read by the second alone, as
    /// its activations. The second must be a single product.
    fn starts_chain(&self, group: usize, end: usize) -> bool {
        let own = &self.groups[group].group;
        self.feeds_only_products(group, end)
            && matches!(self.uses(own.stored[0].value).readers[..], [reader] if reader.group == group + 1)
            && !matches!(self.products(group).finish, Finish::Add(_))
            && own.results()[0].shape[0].is_multiple_of(TileFormat::ROWS)
            && self.products(group + 1).weights.len() == 1
    }
}

impl Region {
    /// Makes a region of some groups, by finding its members and the values between them. The groups' `limits` must allow
    /// them to share a region.
    pub fn new(flow: &Flow, groups: Range<usize>) -> Self {
        let tokens = flow.groups[groups.start].axes.as_ref().expect("a region's groups have tokens").tokens;
        let mut region =
            Self { groups: groups.clone(), tokens, members: Vec::new(), packed_rows: Vec::new(), values: Vec::new() };
        let mut group = groups.start;
        while group < groups.end {
            // A norm that its readers apply as they pack is no member, and a chain is one member of two groups.
            if flow.absorbed_norm(group, groups.end).is_none() {
                region.add_member(flow, group);
                group = region.members[region.members.len() - 1].last_group();
            }
            group += 1;
        }
        region
    }

    /// The number of a value among the region's `values`.
    pub fn number_of(&self, value: Value) -> Option<usize> {
        self.values.iter().position(|info| info.value == value)
    }

    /// Appends the member that begins with a group, and notes what it reads and makes. It is a plain op, or products on HMX in
    /// one pass, which take in the next group too if the two are a chain.
    fn add_member(&mut self, flow: &Flow, group: usize) {
        let Some((engine, _)) = flow.groups[group].hmx else {
            for number in 0..flow.groups[group].group.inputs.len() {
                self.note_read(flow, group, number);
            }
            self.note_results(flow, group);
            return self.members.push(Member::Op { group });
        };
        let second = flow.starts_chain(group, self.groups.end).then_some(group + 1);
        let packed = self.packed_rows_for(flow, group, engine);
        // A chain goes through its activations again for each slab.
        self.packed_rows[packed].is_kept |= second.is_some();
        let last = second.unwrap_or(group);
        if matches!(flow.products(last).finish, Finish::Add(_)) {
            // The addend is the last input.
            self.note_read(flow, last, flow.groups[last].group.inputs.len() - 1);
        }
        self.note_results(flow, last);
        self.members.push(Member::Product { group, packed, second });
    }

    /// Finds or adds the packed rows that the next member needs: its group's activations in the form that `engine` multiplies.
    /// Gives their number.
    fn packed_rows_for(&mut self, flow: &Flow, group: usize, engine: Engine) -> usize {
        let products = flow.products(group);
        let member = self.members.len();
        // The activations follow the weights among the inputs.
        let number = products.weights.len();
        let input = flow.groups[group].group.inputs[number];
        let tiles = products.weights[0].data_type.tiles();

        // If the activations are a norm that is applied during packing, what is read is that norm's own input.
        let mut packed = PackedRows {
            source: input,
            rows: products.activations,
            norm: None,
            engine,
            tiles,
            users: member..member + 1,
            is_kept: false,
        };
        let mut reader = Reader { group, input: number };
        if let Some(maker) = flow.uses(input.value).maker.filter(|maker| self.groups.contains(maker))
            && let Some((rows, epsilon)) = flow.absorbed_norm(maker, self.groups.end)
        {
            // A norm's inputs are its rows and its weight.
            let inputs = &flow.groups[maker].group.inputs;
            packed.source = inputs[0];
            packed.rows = rows;
            packed.norm = Some(AbsorbedNorm { group: maker, weight: inputs[1], epsilon });
            reader = Reader { group: maker, input: 0 };
        }

        // Rows that were packed earlier serve if they are the same, and nothing can have changed their source since.
        let contents = |packed: &PackedRows| {
            let norm = packed.norm.map(|norm| (norm.weight, norm.epsilon));
            (packed.source, packed.rows, norm, packed.engine, packed.tiles)
        };
        if let Some(known) = self.packed_rows.iter().position(|known| contents(known) == contents(&packed))
            && self.is_steady(flow, packed.source.value)
        {
            self.packed_rows[known].users.end = member + 1;
            self.packed_rows[known].is_kept = true;
            return known;
        }
        self.note_read(flow, reader.group, reader.input);
        self.packed_rows.push(packed);
        self.packed_rows.len() - 1
    }

    /// Whether no group of the region writes another value into the memory of this one.
    fn is_steady(&self, flow: &Flow, value: Value) -> bool {
        let stored = flow.groups[self.groups.clone()].iter().flat_map(|stage| &stage.group.stored);
        let mut lasting = stored.filter(|stored| stored.value != value && !flow.graph.is_private(stored.value));
        lasting.all(|stored| !flow.graph.home(stored.value).overlaps(flow.graph.home(value)))
    }

    /// Notes in `values` that the next member reads a group's input of that `number`. It adds the value
    /// if that is new, and finds whether it can still be resident.
    fn note_read(&mut self, flow: &Flow, group: usize, number: usize) {
        let own = &flow.groups[group].group;
        let value = own.inputs[number].value;
        let member = self.members.len();

        // How it is read: the bytes from one token to the next, and where the first ends. A *shared* row, one that serves all
        // tokens as a norm's weight does, counts as one token.
        let tensor = own.tensors()[number];
        let is_shared = matches!(*own.work, Work::Op(_)) && tensor.shape[1..] == [1; 3];
        let end = own.inputs[number].skipped + tensor.extent();
        let read = flow.token_read(group, number).or(is_shared.then_some((end.next_multiple_of(VECTOR_BYTES), end)));

        // A value that is not known yet is an input of the region. A copy of it in VTCM is valid only if it is *steady*: no
        // group of the region writes another value into its memory.
        let index = self.number_of(value).unwrap_or_else(|| {
            let stride = read.map_or(0, |(stride, _)| stride);
            let can_reside = self.is_steady(flow, value);
            let users = member..member;
            self.values.push(ValueInfo {
                value,
                stride,
                bytes: 0,
                is_shared,
                maker: None,
                users,
                earlier_reader: None,
                reads: 0,
                escapes: false,
                can_reside,
            });
            self.values.len() - 1
        });

        // It can be resident only if every reader goes through it by the same tokens.
        let info = &mut self.values[index];
        if info.reads > 0 && info.users.end <= member {
            info.earlier_reader = Some(info.users.end - 1);
        }
        info.users.end = member + 1;
        // Attention goes through its mask once for each head of the cache, so that counts as two reads, which makes it worth
        // loading. The count does nothing for the keys and values, which are not read by tokens.
        info.reads += if matches!(*own.work, Work::Op(Op::Attention { .. })) && number > 0 { 2 } else { 1 };
        info.bytes = info.bytes.max(read.map_or(0, |(_, end)| end));
        info.can_reside &= read.is_some_and(|(stride, end)| stride == info.stride && end <= stride)
            && is_shared == info.is_shared
            && can_reside(&tensor, info.stride);
    }

    /// Adds a group's results to `values` as made by the next member. One that `escapes` is needed
    /// after the region.
    fn note_results(&mut self, flow: &Flow, group: usize) {
        let stage = &flow.groups[group];
        let member = self.members.len();
        let axis = stage.axes.as_ref().and_then(|axes| axes.results);
        for (&Stored { value, .. }, result) in stage.group.stored.iter().zip(stage.group.results()) {
            // Rows that ids scatter get a stride of 0, and so cannot be resident.
            let (stride, bytes) = axis.map_or((0, 0), |axis| token_bytes(result, axis));
            let is_read_later = flow.uses(value).readers.iter().any(|reader| reader.group >= self.groups.end);
            let is_packed = *result == Tensor::contiguous(result.data_type, result.shape) && stride == bytes;
            // A result that is not private may be read as another value with the same home. A later member would then miss what
            // is only in VTCM. This has nothing to do with `is_shared`, which marks one row that serves all tokens, as no
            // result is.
            let is_unshared = flow.graph.is_private(value) || group + 1 == self.groups.end;
            self.values.push(ValueInfo {
                value,
                stride,
                bytes,
                is_shared: false,
                maker: Some(member),
                users: member..member + 1,
                earlier_reader: None,
                reads: 0,
                escapes: is_read_later || !flow.graph.is_private(value),
                can_reside: is_packed && can_reside(result, stride) && is_unshared,
            });
        }
    }
}

/// Whether a tensor whose tokens are `stride` bytes apart could be in VTCM. Each token must start on a vector. Indices
/// cannot, as they are read by the scalar core, which is slow in VTCM.
fn can_reside(tensor: &Tensor, stride: usize) -> bool {
    matches!(tensor.data_type, DataType::F32 | DataType::F16 | DataType::BF16)
        && stride > 0
        && stride.is_multiple_of(VECTOR_BYTES)
}
