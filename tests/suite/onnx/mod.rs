//! ONNX models. `.ci/run` also runs ONNX's own tests of each operator, and the exports in ONNX Runtime.

pub mod builder;
mod control;
mod export;
mod files;
mod import;
mod large_fields;
mod layers;
mod merged;
mod operators;
mod rewrites;
mod saving;
mod support;
mod training;
mod wide_products;
