//! Reading and writing a model's file, without ever holding all of it.
//!
//! Nearly all of a file is the elements of its tensors. Both directions go through a *skeleton*: the same messages, in
//! which each field of elements is only the number of a [`Payload`]. Prost decodes and encodes the skeleton, and the
//! payloads pass between the file and their own memory.
//!
//! ```text
//! file  ── read ──▶  skeleton + payloads  ── prost ──▶  proto::Model
//!       ◀─ write ──                       ◀──────────
//! ```

mod payload;
mod read;
mod write;

pub use payload::Payload;
pub use read::read;
pub use write::Pieces;

/// The messages that hold tensors, or lists of other messages.
#[derive(Clone, Copy, PartialEq)]
enum Message {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    Tensor,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
}

/// How a field of a tensor holds its elements.
#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Raw,
    /// Numbers of a wire type. Each is a field of its own, or many are packed into one.
    Numbers(u64),
}

// The wire types, which are the low three bits of a field's key.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

impl Message {
    /// The message in the field `tag`.
    fn inner(self, tag: u64) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::SparseTensor,
            (Self::Graph | Self::Attribute, 5) | (Self::SparseTensor, 1 | 2) => Self::Tensor,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            _ => return None,
        })
    }

    /// Whether the field `tag` is a payload, and of which kind.
    fn encoding(self, tag: u64) -> Option<Encoding> {
        match (self, tag) {
            (Self::Tensor, 4) => Some(Encoding::Numbers(FIXED_32)),
            (Self::Tensor, 5 | 7 | 11) => Some(Encoding::Numbers(VARINT)),
            (Self::Tensor, 9) => Some(Encoding::Raw),
            (Self::Tensor, 10) => Some(Encoding::Numbers(FIXED_64)),
            _ => None,
        }
    }
}
