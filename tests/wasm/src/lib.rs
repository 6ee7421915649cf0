//! With `#[macro_use] extern crate`, this replaces `#[test]` in every module of a crate that is built for WebAssembly.

#[cfg(target_family = "wasm")]
pub use wasm_bindgen_test::wasm_bindgen_test as test;

#[cfg(target_family = "wasm")]
#[wasm_bindgen::prelude::wasm_bindgen(module = "node:fs")]
extern "C" {
    /// Reads a file through node, since the standard library has no files there.
    #[wasm_bindgen(js_name = readFileSync)]
    pub fn read_file(path: &str) -> Vec<u8>;
}
