//! Gives the library the real one's name, and keeps it loaded: it has a thread and an exit handler.

fn main() {
    if std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux" || os == "android") {
        println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libcdsprpc.so,-z,nodelete");
    }
}
