//! The layers that the DSL and the ONNX importer share. They are compositions of operators, and have no kernels.

pub mod activation;
pub mod norm;
pub mod recurrent;
