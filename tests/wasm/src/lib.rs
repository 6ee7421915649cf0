//! With `#[macro_use] extern crate`, this replaces `#[test]` in every module of a crate that is built for WebAssembly.

#[cfg(target_family = "wasm")]
pub use wasm_bindgen_test::wasm_bindgen_test as test;
