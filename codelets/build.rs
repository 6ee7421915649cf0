//! Tells the crate its optimisation level, which no `cfg` shows.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-env=KERNEL_OPT_LEVEL={}", std::env::var("OPT_LEVEL").unwrap_or_default());
}
