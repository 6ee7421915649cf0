//! Counts the parts of a file before it is decoded, since two bytes there can become hundreds in memory.

use prost::encoding::decode_varint;
use tilewright_runtime::{Result, fail};

use crate::limits;

#[derive(Clone, Copy)]
enum Message {
    Model,
    Graph,
    Function,
    Node,
    Attribute,
    SparseTensor,
    ValueInfo,
    Type,
    TensorType,
    Shape,
    /// One whose fields hold no further lists of messages.
    Flat,
}

impl Message {
    fn field(self, tag: u64) -> Option<Self> {
        Some(match (self, tag) {
            (Self::Model, 7) | (Self::Attribute, 6) => Self::Graph,
            (Self::Model, 25) => Self::Function,
            (Self::Graph, 1) | (Self::Function, 7) => Self::Node,
            (Self::Node, 5) | (Self::Function, 11) => Self::Attribute,
            (Self::Graph, 15) | (Self::Attribute, 22) => Self::SparseTensor,
            (Self::Graph | Self::Attribute, 5) | (Self::SparseTensor, 1 | 2) => Self::Flat,
            (Self::Graph, 11 | 12) => Self::ValueInfo,
            (Self::ValueInfo, 2) => Self::Type,
            (Self::Type, 1) => Self::TensorType,
            (Self::TensorType, 2) => Self::Shape,
            _ => return None,
        })
    }
}

/// Fails if the file has too many parts, nests too deeply, or is not made of whole fields.
pub fn check(bytes: &[u8]) -> Result {
    let mut pending = vec![(Message::Model, bytes, 0)];
    let mut parts = 0;
    while let Some((message, mut rest, depth)) = pending.pop() {
        if depth > limits::NESTING {
            fail!(File, "its graphs nest more deeply than the limit of {}", limits::NESTING);
        }
        while !rest.is_empty() {
            let Some((tag, body)) = next_field(&mut rest) else {
                fail!(File, "it is truncated, damaged or not an ONNX model")
            };
            let Some(body) = body else { continue };
            parts += 1;
            if parts > limits::PARTS {
                fail!(File, "it has more than the limit of {} nodes, attributes, tensors and names", limits::PARTS);
            }
            pending.extend(
                message.field(tag).map(|inner| (inner, body, depth + usize::from(matches!(inner, Message::Graph)))),
            );
        }
    }
    Ok(())
}

/// A field's number, and its bytes unless it is a plain number.
fn next_field<'a>(rest: &mut &'a [u8]) -> Option<(u64, Option<&'a [u8]>)> {
    let key = decode_varint(rest).ok()?;
    let body = match key & 7 {
        0 => decode_varint(rest).ok().map(|_| None)?,
        1 => rest.split_off(..8).map(|_| None)?,
        2 => {
            let length = usize::try_from(decode_varint(rest).ok()?).ok()?;
            Some(rest.split_off(..length)?)
        }
        5 => rest.split_off(..4).map(|_| None)?,
        _ => return None,
    };
    Some((key >> 3, body))
}
