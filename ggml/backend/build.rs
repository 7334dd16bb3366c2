//! Generates bindings from the headers of the ggml tree being built against.

use bindgen::callbacks::{EnumVariantValue, ParseCallbacks};
use ggml_source::{TREE_VARIABLE, Tree};
use std::path::PathBuf;

/// Turns `ggml_op::GGML_OP_MUL_MAT` into `ggml_op::MUL_MAT`.
#[derive(Debug)]
struct ShortVariants;

impl ParseCallbacks for ShortVariants {
    fn enum_variant_name(&self, owner: Option<&str>, variant: &str, _: EnumVariantValue) -> Option<String> {
        let prefix = owner?.trim_start_matches("enum ").replace("_dev_", "_device_").to_uppercase() + "_";
        variant.strip_prefix(&prefix).filter(|rest| rest.starts_with(char::is_alphabetic)).map(str::to_owned)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-env-changed={TREE_VARIABLE}");
    let tree = Tree::selected().map_err(|error| error.to_string())?;
    println!("cargo::rustc-env=BUILT_FOR_GGML={}", tree.version);
    for input in ["include", "src/ggml-backend-impl.h", "src/ggml-impl.h", "CMakeLists.txt"] {
        println!("cargo::rerun-if-changed={}", tree.dir.join(input).display());
    }
    // The logger and the graph's fields are declared in a header that drags in the compiler's SIMD headers.
    let mut header = String::from(
        "#include \"ggml-backend-impl.h\"\nvoid ggml_log_internal(enum ggml_log_level, const char *, ...);\n",
    );
    let internals = std::fs::read_to_string(tree.dir.join("src/ggml-impl.h"))?;
    for (start, end) in [
        ("\ntypedef uint32_t ggml_bitset_t", ";"),
        ("\nstruct ggml_hash_set {", "\n};"),
        ("\nenum ggml_cgraph_eval_order {", "\n};"),
        ("\nstruct ggml_cgraph {", "\n};"),
    ] {
        let body = internals.split_once(start).and_then(|(_, rest)| rest.split_once(end));
        header.extend([start, body.ok_or_else(|| format!("ggml-impl.h lacks `{}`", start.trim()))?.0, end]);
    }
    bindgen::builder()
        .header_contents("backend.h", &header)
        .clang_args(["include", "src"].map(|dir| format!("-I{}", tree.dir.join(dir).display())))
        .allowlist_item("(ggml|GGML)_.*")
        // It shares its name with an enum, whose constructor would clash with it.
        .blocklist_function("ggml_backend_dev_type")
        .opaque_type("_IO_FILE")
        .default_enum_style(bindgen::EnumVariation::NewType { is_bitfield: false, is_global: false })
        .derive_default(true)
        .generate_comments(false)
        .parse_callbacks(Box::new(ShortVariants))
        .generate()?
        .write_to_file(PathBuf::from(std::env::var("OUT_DIR")?).join("bindings.rs"))?;
    Ok(())
}
