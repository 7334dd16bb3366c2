//! Has no code: its manifest does the work.
//!
//! Cargo chooses a dependency's features from the packages that a command names, and compiles it again, with all that
//! depends on it, for each choice. One feature of one of bindgen's dependencies is enough to compile llama.cpp twice. So
//! `hexrock` and `xtask` depend on this crate, which asks for the features that `cargo test --workspace` ends up with.
//! Of the libraries, only tests do, so their users pay nothing. `tests/features.rs` says when a line is missing.
