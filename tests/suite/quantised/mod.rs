//! Layers with narrow weights. The micro-kernels' own tests are in `compiler/tests/integer_products.rs`.

mod files;
mod floats;
mod layers;
pub mod reference;
mod tied;
mod training;
