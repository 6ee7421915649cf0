//! Splits a file into a skeleton and payloads as it is read.
//!
//! It also counts the parts before they are decoded, since two bytes in a file can become hundreds in memory.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read, Take};

use prost::Message as _;
use prost::bytes::Bytes;
use prost::encoding::encode_varint;
use tilewright_compiler::Contents;
use tilewright_runtime::{Blob, DType, Error, ErrorKind, Result, fail};
use tilewright_session::FileKind;

use super::{DELIMITED, Encoding, FIXED_32, FIXED_64, Message, Payload, VARINT};
use crate::{limits, proto, tensor};

/// The length of a message in the skeleton is known only at its end, so it gets a varint of this fixed size.
const LENGTH_BYTES: usize = 5;

/// Reads a model from a file of `size` bytes, or from a pipe, which has no size.
pub fn read(source: &mut dyn Read, size: Option<u64>) -> Result<proto::Model> {
    limits::check_file(size.unwrap_or(0))?;
    let mut start = Vec::new();
    Read::take(&mut *source, FileKind::PREFIX_BYTES as u64).read_to_end(&mut start)?;
    let mut source = BufReader::new(start.chain(source));
    let mut splitter = Splitter {
        source: (&mut source as &mut dyn BufRead).take(limits::FILE_BYTES + 1),
        skeleton: Vec::new(),
        payloads: Vec::new(),
        parts: 0,
    };
    let split = splitter.file(size.unwrap_or(u64::MAX));
    limits::check_file(splitter.position())?;
    split.and_then(|()| splitter.decode()).map_err(|error| match FileKind::of(&start) {
        Some(kind) => Error::new(ErrorKind::File, format!("it is not an ONNX model, but {kind}")),
        None => error,
    })
}

fn damaged() -> Error {
    Error::new(ErrorKind::File, "it is truncated, damaged or not an ONNX model")
}

fn undecodable(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::File, format!("it is damaged or not an ONNX model ({cause})"))
}

struct Splitter<'a> {
    source: Take<&'a mut dyn BufRead>,
    skeleton: Vec<u8>,
    payloads: Vec<Payload>,
    parts: usize,
}

/// Numbers that came as fields of their own, by their tags. They are packed into one payload.
type Unpacked = BTreeMap<u64, Vec<u8>>;

impl Splitter<'_> {
    fn position(&self) -> u64 {
        limits::FILE_BYTES + 1 - self.source.limit()
    }

    fn fill(&mut self, target: &mut [u8]) -> Result {
        match self.source.read_exact(target) {
            Err(error) if error.kind() != io::ErrorKind::UnexpectedEof => Err(error.into()),
            filled => filled.map_err(|_| damaged()),
        }
    }

    fn varint(&mut self) -> Result<u64> {
        let mut number = 0;
        for shift in (0..u64::BITS).step_by(7) {
            let mut byte = [0];
            self.fill(&mut byte)?;
            let bits = u64::from(byte[0] & 0x7F);
            if bits << shift >> shift != bits {
                break;
            }
            number |= bits << shift;
            if byte[0] < 0x80 {
                return Ok(number);
            }
        }
        Err(damaged())
    }

    fn file(&mut self, end: u64) -> Result {
        loop {
            match self.source.fill_buf() {
                Ok([]) => return Ok(()),
                Ok(_) => self.field(Message::Model, end, 0, &mut Unpacked::new())?,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// Takes a message that lasts until the position `end`, within `depth` graphs.
    fn message(&mut self, message: Message, end: u64, depth: usize) -> Result {
        if depth > limits::NESTING {
            fail!(File, "its graphs nest more deeply than the limit of {}", limits::NESTING);
        }
        let start = self.skeleton.len();
        self.skeleton.extend([0; LENGTH_BYTES]);
        let mut unpacked = Unpacked::new();
        while self.position() < end {
            self.field(message, end, depth, &mut unpacked)?;
        }
        if self.position() > end {
            return Err(damaged());
        }
        unpacked.into_iter().for_each(|(tag, numbers)| self.add_payload(tag, numbers.into()));
        let length = (self.skeleton.len() - start - LENGTH_BYTES) as u64;
        for (index, byte) in self.skeleton[start..][..LENGTH_BYTES].iter_mut().enumerate() {
            *byte = (length >> (7 * index)) as u8 & 0x7F | if index + 1 < LENGTH_BYTES { 0x80 } else { 0 };
        }
        Ok(())
    }

    fn field(&mut self, message: Message, end: u64, depth: usize, unpacked: &mut Unpacked) -> Result {
        let key = self.varint()?;
        let tag = key >> 3;
        let wire = key & 7;
        let encoding = message.encoding(tag);
        if tag == 0 {
            return Err(damaged());
        }
        if wire != DELIMITED {
            let mut number = [0; 8];
            let is_element = encoding == Some(Encoding::Numbers(wire));
            match wire {
                VARINT => number = self.varint()?.to_le_bytes(),
                FIXED_32 => self.fill(&mut number[..4])?,
                FIXED_64 => self.fill(&mut number)?,
                _ => return Err(damaged()),
            }
            let target = if is_element {
                unpacked.entry(tag).or_default()
            } else {
                encode_varint(key, &mut self.skeleton);
                &mut self.skeleton
            };
            match wire {
                VARINT => encode_varint(u64::from_le_bytes(number), target),
                FIXED_32 => target.extend(&number[..4]),
                _ => target.extend(number),
            }
            return Ok(());
        }

        let length = self.varint()?;
        let field_end = self.position().checked_add(length).filter(|&own| own <= end).ok_or_else(damaged)?;
        self.parts += 1;
        if self.parts > limits::PARTS {
            fail!(File, "it has more than the limit of {} nodes, attributes, tensors and names", limits::PARTS);
        }
        if let Some(encoding) = encoding {
            if let Some(earlier) = unpacked.remove(&tag) {
                self.add_payload(tag, earlier.into());
            }
            limits::check_file(field_end)?;
            return self.payload(tag, encoding, length as usize);
        }
        encode_varint(key, &mut self.skeleton);
        if let Some(inner) = message.inner(tag) {
            return self.message(inner, field_end, depth + usize::from(inner == Message::Graph));
        }
        encode_varint(length, &mut self.skeleton);
        let copied = self.source.by_ref().take(length).read_to_end(&mut self.skeleton)?;
        if (copied as u64) < length { Err(damaged()) } else { Ok(()) }
    }

    fn payload(&mut self, tag: u64, encoding: Encoding, length: usize) -> Result {
        // Most weights are soon packed and freed, and huge pages can be slow to get, above all in a virtual machine.
        let mut bytes = Blob::sparse(length)?;
        self.fill(&mut bytes)?;
        let is_whole = match encoding {
            Encoding::Raw => true,
            Encoding::Numbers(FIXED_32) => length.is_multiple_of(4),
            Encoding::Numbers(FIXED_64) => length.is_multiple_of(8),
            Encoding::Numbers(_) => bytes.last().is_none_or(|&last| last < 0x80),
        };
        if !is_whole {
            return Err(undecodable("a tensor's list of elements ends within a number"));
        }
        self.add_payload(tag, bytes.into());
        Ok(())
    }

    /// Contents are shared at once, so that a second copy of a model takes no more memory than its largest tensor.
    fn add_payload(&mut self, tag: u64, contents: Contents) {
        let mut stand_in = Payload::default();
        stand_in.number = self.payloads.len() as u32;
        prost::encoding::message::encode(tag as u32, &stand_in, &mut self.skeleton);
        self.payloads.push(contents.shared().into());
    }

    fn decode(self) -> Result<proto::Model> {
        let Self { mut skeleton, mut payloads, .. } = self;
        // The model's notes are slices of it.
        skeleton.shrink_to_fit();
        let mut model = proto::Model::decode(Bytes::from(skeleton)).map_err(undecodable)?;
        if model.graph.is_none() || model.opsets.is_empty() {
            fail!(File, "it is truncated or not an ONNX model: it has no graph, or no opset");
        }
        for tensor in model.tensors() {
            for payload in tensor.payloads() {
                *payload = std::mem::take(&mut payloads[payload.number as usize]);
            }
            settle(tensor)?;
        }
        // A list has room for at least four, which would be most of the memory of a model's nodes.
        for node in model.graph.iter_mut().flat_map(|graph| &mut graph.nodes) {
            node.attributes.shrink_to_fit();
            node.inputs.shrink_to_fit();
            node.outputs.shrink_to_fit();
        }
        Ok(model)
    }
}

/// Leaves at most one payload in each field, and holds varints as the elements that they stand for.
fn settle(tensor: &mut proto::Tensor) -> Result {
    let proto::Tensor { floats, doubles, int32s, int64s, uint64s, .. } = tensor;
    for parts in [floats, doubles, int32s, int64s, uint64s] {
        parts.retain(|part| part.len() > 0);
        if parts.len() > 1 {
            let mut joined = Blob::zeroed(parts.iter().map(Payload::len).sum())?;
            let mut rest = &mut joined[..];
            parts.drain(..).try_for_each(|part| part.write_to(&mut rest))?;
            parts.push(Contents::from(joined).shared().into());
        }
    }
    // A tensor of an unknown type is refused only if it is used.
    let dtype = tensor::dtype(tensor.data_type.into()).unwrap_or(DType::U8);
    for payload in [&mut tensor.int32s, &mut tensor.int64s, &mut tensor.uint64s].into_iter().flatten() {
        *payload = payload.compacted(dtype).map_err(|error| match error.kind() {
            ErrorKind::File => undecodable(error),
            _ => error,
        })?;
    }
    Ok(())
}
