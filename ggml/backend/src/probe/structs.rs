//! Checks that the running ggml lays out its structs as [`abi`](crate::abi) declares them.

use super::require;
use super::tables::Decoy;
use crate::abi::{Properties, RawGraph, RawTensor, flag};
use crate::context::Context;
use crate::ggml::{Functions, text};
use crate::graph::use_count;
use crate::{Result, Type};
use std::ffi::CString;
use std::ptr;

/// What differs among the versions that pass.
pub(crate) struct Structs {
    /// The most bytes in a tensor's name.
    pub longest_name: usize,
    /// Whether nodes have [`flag::COMPUTE`].
    pub marks_computed_nodes: bool,
    /// Whether a graph's use counts are where [`RawGraph`] has them. Without them, nothing is fused.
    pub counts_uses: bool,
}

/// Checks that the running ggml lays out its types, tensors, graphs and devices' properties as `abi` declares them. It gives
/// what may differ among the versions that pass.
///
/// # Safety
/// 1. The functions must be one ggml's.
pub(super) unsafe fn probe(functions: &Functions) -> Result<Structs> {
    /// More tensors than the checks make, and so also enough nodes for their graph.
    const TENSORS: usize = 16;
    let context = Context::new(functions, TENSORS, TENSORS)?;
    // SAFETY: for each, (1) is our obligation 1, and (2), where it has one, is that the check before it has passed.
    unsafe {
        check_types(functions)?;
        let longest_name = check_tensors(functions, &context)?;
        let GraphFeatures { marks_computed_nodes, counts_uses } = check_graphs(functions, &context)?;
        check_properties_size(functions)?;
        Ok(Structs { longest_name, marks_computed_nodes, counts_uses })
    }
}

/// Checks the numbers of the types, and `ggml_type_traits` by way of Q8_0.
///
/// # Safety
/// 1. The functions must be one ggml's.
unsafe fn check_types(functions: &Functions) -> Result<()> {
    for &(ty, name) in Type::NAMED {
        // SAFETY: every supported ggml has these types. They are tried in rising order, and the first wrong name ends the loop.
        // A ggml with fewer may still be asked for one number beyond its tables, which only its own check can catch.
        let found = unsafe { text((functions.ggml_type_name)(ty)) };
        require(
            found.is_some_and(|found| found.eq_ignore_ascii_case(name)),
            &format!("the number of the type {name}"),
        )?;
    }

    // A block of Q8_0 is a scale in fp16, and a byte for each element. This one has a scale of 2, and every byte 3.
    const BLOCK_LEN: usize = 32;
    const BLOCK_BYTES: usize = size_of::<u16>() + BLOCK_LEN;
    const TWO_IN_FP16: u16 = 0x4000;
    let mut block = [u16::from_ne_bytes([3, 3]); BLOCK_BYTES / size_of::<u16>()];
    block[0] = TWO_IN_FP16;
    let mut values = [0.0; BLOCK_LEN];
    // SAFETY: the type is there. Its converter is called only once the fields before it have been found in their places.
    unsafe {
        let traits = &*(functions.ggml_get_type_traits)(Type::Q8_0);
        let are_in_place = traits.name == (functions.ggml_type_name)(Type::Q8_0)
            && traits.block_len == BLOCK_LEN as i64
            && traits.block_bytes == BLOCK_BYTES;
        require(are_in_place, "ggml_type_traits")?;
        if let Some(convert) = traits.to_float {
            convert(block.as_ptr().cast(), values.as_mut_ptr(), BLOCK_LEN as i64);
        }
        require(values == [2.0 * 3.0; BLOCK_LEN], "the converter in ggml_type_traits")
    }
}

/// Checks that ggml's tensors have their fields where `RawTensor` has them. The op, its parameters and sources, and the buffer
/// are left to later probes. Gives the length of the longest name.
///
/// # Safety
/// 1. The functions must be one ggml's.
/// 2. [`check_types`] must have passed.
unsafe fn check_tensors(functions: &Functions, context: &Context) -> Result<usize> {
    /// Any sizes would do that can be told apart, and so would any offset within the tensor.
    const SHAPE: [i64; 4] = [2, 3, 5, 7];
    /// Those of that shape in F16.
    const STRIDES: [usize; 4] = [2, 4, 12, 60];
    const VIEW_OFFSET: usize = 6;
    // SAFETY: the name comes after all our fields, so once it is found in its place they lie inside the tensor.
    unsafe {
        let tensor = context.tensor(Type::F16, &SHAPE);
        // `RawTensor` declares all that comes before the name, so the name must start where that ends.
        require((functions.ggml_get_name)(tensor) == tensor.add(1).cast_const().cast(), "the size of ggml_tensor")?;
        let RawTensor { ty, ne, nb, .. } = *tensor;
        require(ty == Type::F16 && ne == SHAPE && nb == STRIDES, "a tensor's type, shape or strides")?;

        // No data is read. ggml only adds the view's offset to the address.
        (*tensor).data = ptr::dangling_mut::<u64>().cast();
        let view = (functions.ggml_view_1d)(context.raw, tensor, 1, VIEW_OFFSET);
        let is_linked = (*view).view_src == tensor && (*view).view_offs == VIEW_OFFSET;
        let is_placed = (functions.ggml_get_data)(view) == (*tensor).data.wrapping_byte_add(VIEW_OFFSET);
        require(is_linked && is_placed, "a view")?;

        for (set, bit) in [(functions.ggml_set_input, flag::INPUT), (functions.ggml_set_output, flag::OUTPUT)] {
            let flagged = context.tensor(Type::F32, &[1]);
            set(flagged);
            require((*flagged).flags == bit, "a tensor's flags")?;
        }

        // ggml cuts a name to the room that it has, which is less than a whole tensor.
        let too_long = CString::new("x".repeat((functions.ggml_tensor_overhead)()))?;
        (functions.ggml_set_name)(tensor, too_long.as_ptr());
        Ok(text((functions.ggml_get_name)(tensor)).map_or(0, str::len))
    }
}

/// The fields of [`Structs`] that concern graphs.
struct GraphFeatures {
    marks_computed_nodes: bool,
    counts_uses: bool,
}

/// Builds a small graph whose counts of uses are known, and sees what ggml has recorded in it.
///
/// # Safety
/// 1. The functions must be one ggml's.
/// 2. [`check_tensors`] must have passed.
unsafe fn check_graphs(functions: &Functions, context: &Context) -> Result<GraphFeatures> {
    // SAFETY: the graph has room for these. Its tables are read only if they lie in the context's memory.
    unsafe {
        let add = |a, b| (functions.ggml_add)(context.raw, a, b);
        let leaf = context.tensor(Type::F32, &[1]);
        let used_twice = add(leaf, leaf);
        let used_once = add(used_twice, leaf);
        let result = add(used_once, used_twice);
        let graph = context.graph();
        (functions.ggml_build_forward_expand)(graph, result);
        // A ggml from before 0.9.6 sets no flag, and computes every node.
        let flags = (*result).flags;
        require(flags == 0 || flags == flag::COMPUTE, "the flag of a node that is to be computed")?;

        // Another layout would give wild pointers, so nothing is read unless the counts and the keys lie in the context, and
        // the bits of the occupied slots start there.
        let RawGraph { nodes, use_counts, slots, occupied, keys, .. } = *graph;
        let holds = |start: usize, bytes_each: usize| {
            let end = start.saturating_add(slots.saturating_mul(bytes_each));
            start.is_multiple_of(bytes_each) && context.addresses().contains(&start) && end <= context.addresses().end
        };
        // The last test is of the counts themselves, which are how often each tensor is an operand of the sums above.
        let counts_uses = nodes == (functions.ggml_graph_nodes)(graph)
            && holds(use_counts.addr(), size_of::<i32>())
            && holds(keys.addr(), size_of::<usize>())
            && context.addresses().contains(&occupied.addr())
            && [leaf, used_twice, used_once, result].map(|tensor| use_count(graph, tensor)) == [3, 2, 1, 0].map(Some);
        Ok(GraphFeatures { marks_computed_nodes: flags != 0, counts_uses })
    }
}

/// Checks the size of a device's properties. ggml shows it by zeroing them before it asks the device.
///
/// # Safety
/// 1. The functions must be one ggml's.
unsafe fn check_properties_size(functions: &Functions) -> Result<()> {
    // All bits start as ones, so the words that ggml zeroes can be counted. The device is a decoy, which fills in nothing.
    let mut room = [u64::MAX; 128];
    // SAFETY: the decoy's functions write nothing, and the room is many times what any ggml has needed.
    unsafe { (functions.ggml_backend_dev_get_props)(Decoy::new().as_ptr(), room.as_mut_ptr().cast()) };
    let zeroed = room.iter().take_while(|&&word| word == 0).count() * size_of::<u64>();
    require(zeroed == size_of::<Properties>(), "the size of ggml_backend_dev_props")
}

/// Compares the properties of the CPU's device, if there is one yet, with what ggml's functions for the name, the memory and so
/// on give. That shows that `Properties` has its fields in the right places.
///
/// # Safety
/// 1. [`probe`] must have passed.
/// 2. ggml must not be in the midst of making its list of backends.
pub(crate) unsafe fn check_properties(functions: &Functions) -> Result<()> {
    let Some(cpu) = functions.cpu_device() else { return Ok(()) };
    // SAFETY: the device is ggml's, zeros are valid properties, and their size is right by obligation 1.
    unsafe {
        let mut properties = std::mem::zeroed::<Properties>();
        let mut free = 0;
        let mut total = 0;
        (functions.ggml_backend_dev_get_props)(cpu, &mut properties);
        (functions.ggml_backend_dev_memory)(cpu, &mut free, &mut total);
        // Free memory may change between the calls, so it is left out. The two flags are what ggml's CPU device has.
        let agrees = properties.name == (functions.ggml_backend_dev_name)(cpu)
            && properties.description == (functions.ggml_backend_dev_description)(cpu)
            && properties.total_bytes == total
            && properties.kind == (functions.ggml_backend_dev_type)(cpu)
            && properties.wraps_host_memory
            && !properties.has_host_buffers;
        require(agrees, "ggml_backend_dev_props")
    }
}
