//! ONNX models. `.ci/run` also runs ONNX's own tests of each operator, and the exports in ONNX Runtime.

pub mod builder;
mod control;
mod decoder;
mod export;
mod files;
mod formula;
mod import;
mod large_fields;
mod layers;
mod merged;
mod microsoft;
mod operators;
mod quantised;
mod rewrites;
mod sampling;
mod saving;
mod stages;
mod stored;
mod support;
mod training;
mod wide_products;
