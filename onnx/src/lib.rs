//! ONNX models: running them, training them and writing them. It needs the feature `onnx`.

mod decoder;
mod export;
mod external;
mod file;
mod folder_lock;
mod import;
mod inference;
mod limits;
mod merged;
mod model;
mod network;
mod order;
mod port;
mod proto;
mod quantise;
mod save;
mod sizes;
mod stages;
mod tensor;
mod weights;

pub use decoder::{Conversation, Decoder};
pub use export::export;
pub use inference::Inference;
pub use model::{Model, NodeOutput};
pub use network::{Call, Network};
pub use port::{Port, Size};
pub use quantise::QuantisationReport;
