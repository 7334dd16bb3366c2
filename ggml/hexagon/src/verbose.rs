//! The log lines that `GGML_HEXAGON_VERBOSE` turns on, with the fields of llama.cpp's own Hexagon backend.

use ggml_backend::Tensor;

/// Logs `<device> <event> <OP>|<names>|<dims>|<types>|<strides>|<buffers>|<outcome>` at debug level.
pub fn op(device: &str, event: &str, node: Tensor, outcome: &str) {
    let field = |show: fn(Tensor) -> String| {
        format!("{} -> {}", node.sources().map(show).collect::<Vec<_>>().join(" x "), show(node))
    };
    let fields = [
        field(|tensor| tensor.name().into()),
        field(|tensor| dimensions(tensor, tensor.ne())),
        field(|tensor| tensor.ty().name().into()),
        field(|tensor| dimensions(tensor, tensor.nb()) + if tensor.is_contiguous() { "" } else { "!" }),
        field(|tensor| tensor.buffer_name().unwrap_or("NONE".into()).into()),
    ];
    log::debug!("{device} {event} {}|{}|{outcome}", node.op_name(), fields.join("|"));
}

/// Two numbers for a matrix, else four.
fn dimensions(tensor: Tensor, numbers: [usize; 4]) -> String {
    let count = if tensor.ne()[2..] == [1, 1] { 2 } else { 4 };
    numbers.map(|number| number.to_string())[..count].join(":")
}
