//! Generates bindings from the headers of the pinned ggml.

use bindgen::callbacks::{EnumVariantValue, ParseCallbacks};
use ggml_source::Tree;
use std::fs;
use std::path::PathBuf;

/// Turns `ggml_op::GGML_OP_MUL_MAT` into `ggml_op::MUL_MAT`.
#[derive(Debug)]
struct ShortVariants;

impl ParseCallbacks for ShortVariants {
    fn enum_variant_name(&self, owner: Option<&str>, variant: &str, _: EnumVariantValue) -> Option<String> {
        // The variants of `ggml_backend_dev_type` spell `DEVICE` out. One whose rest starts with a digit keeps its whole name.
        let prefix = owner?.trim_start_matches("enum ").replace("_dev_", "_device_").to_uppercase() + "_";
        variant.strip_prefix(&prefix).filter(|rest| rest.starts_with(char::is_alphabetic)).map(str::to_owned)
    }
}

/// What bindgen reads. `ggml_log_internal` is declared here, since its own header drags in the compiler's SIMD headers.
const HEADER: &str =
    "#include \"ggml-backend-impl.h\"\nvoid ggml_log_internal(enum ggml_log_level, const char *, ...);\n";

/// The number in `GGML_TYPE_COUNT = 43,`. The bindings lack it, since `ggml_type` is left out of them.
fn type_count(header: &str) -> Option<&str> {
    let (_, after_name) = header.split_once("GGML_TYPE_COUNT")?;
    let (_, after_equals) = after_name.split_once('=')?;
    let (number, _) = after_equals.split_once(',')?;
    Some(number)
}

/// Writes the three files that `lib.rs` includes: the bindings, the number of types, and the functions that can be looked up.
fn main() -> Result<(), Box<dyn std::error::Error>> {
    let tree = Tree::pinned().map_err(|error| error.to_string())?;
    println!("cargo::rerun-if-changed={}", tree.dir.join("include").display());
    let bindings = bindgen::builder()
        .header_contents("backend.h", HEADER)
        .clang_args(["include", "src"].map(|dir| format!("-I{}", tree.dir.join(dir).display())))
        .allowlist_item("(ggml|GGML)_.*")
        // These are `ggml_backend`'s own types.
        .blocklist_type("ggml_(tensor|type|backend_device|backend_reg)")
        // It shares its name with an enum, whose constructor would clash with it.
        .blocklist_function("ggml_backend_dev_type")
        .opaque_type("_IO_FILE")
        .default_enum_style(bindgen::EnumVariation::NewType { is_bitfield: false, is_global: false })
        .generate_comments(false)
        .parse_callbacks(Box::new(ShortVariants))
        .generate()?
        .to_string();

    let header = fs::read_to_string(tree.dir.join("include/ggml.h"))?;
    let count = type_count(&header).ok_or("ggml.h lacks GGML_TYPE_COUNT")?;

    // Of the functions that `ggml_backend` looks up, only those that this ggml declares can be linked.
    let words = Vec::from_iter(bindings.split(|letter: char| !letter.is_alphanumeric() && letter != '_'));
    let imports = Vec::from_iter(ggml_backend::imports().into_keys().filter(|name| words.contains(name)));

    let out_dir = PathBuf::from(std::env::var("OUT_DIR")?);
    fs::write(out_dir.join("type_count.rs"), count)?;
    fs::write(out_dir.join("imports.rs"), format!("look_up!({})", imports.join(" ")))?;
    Ok(fs::write(out_dir.join("bindings.rs"), bindings)?)
}
