fn main() {
    // pam_end unloads modules, but Rust's thread-local destructors may run after that.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
