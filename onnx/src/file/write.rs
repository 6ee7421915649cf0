//! Puts the payloads back into a skeleton as it is written.

use std::io::Write;

use prost::Message as _;
use prost::encoding::{decode_varint, encode_varint};
use tilewright_runtime::Result;

use super::{DELIMITED, FIXED_32, FIXED_64, Message, Payload};
use crate::proto;

/// A file that is ready to be written. Its tensors are unpacked only then, one at a time.
#[derive(Default)]
pub struct Pieces {
    pieces: Vec<Piece>,
    len: usize,
}

enum Piece {
    Bytes(Vec<u8>),
    Payload(Payload),
}

impl Pieces {
    /// The file of a model.
    pub fn of(mut model: proto::Model) -> Self {
        let mut payloads = Vec::new();
        for payload in model.tensors().into_iter().flat_map(proto::Tensor::payloads) {
            payload.number = payloads.len() as u32;
            payloads.push(payload.clone());
        }
        Self::spliced(Message::Model, &model.encode_to_vec(), &payloads).expect("prost writes whole fields")
    }

    /// A message of a skeleton, with its payloads in the place of their numbers.
    fn spliced(message: Message, mut rest: &[u8], payloads: &[Payload]) -> Option<Self> {
        let mut pieces = Self::default();
        while !rest.is_empty() {
            let field = rest;
            let key = decode_varint(&mut rest).ok()?;
            let length = match key & 7 {
                DELIMITED => decode_varint(&mut rest).ok()? as usize,
                FIXED_32 => 4,
                FIXED_64 => 8,
                _ => decode_varint(&mut rest).map(|_| 0).ok()?,
            };
            let body = rest.split_off(..length)?;
            let mut inner = Self::default();
            if let Some(message) = message.inner(key >> 3) {
                inner = Self::spliced(message, body, payloads)?;
            } else if message.encoding(key >> 3).is_some() {
                inner.push_payload(payloads[Payload::decode(body).ok()?.number as usize].clone());
            } else {
                pieces.push_bytes(&field[..field.len() - rest.len()]);
                continue;
            }
            let mut header = Vec::new();
            encode_varint(key, &mut header);
            encode_varint(inner.len as u64, &mut header);
            pieces.push_bytes(&header);
            for piece in inner.pieces {
                match piece {
                    Piece::Bytes(bytes) => pieces.push_bytes(&bytes),
                    Piece::Payload(payload) => pieces.push_payload(payload),
                }
            }
        }
        Some(pieces)
    }

    /// The size of the file.
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) {
        self.len += bytes.len();
        match self.pieces.last_mut() {
            Some(Piece::Bytes(last)) => last.extend_from_slice(bytes),
            _ => self.pieces.push(Piece::Bytes(bytes.into())),
        }
    }

    pub fn push_payload(&mut self, payload: Payload) {
        self.len += payload.len();
        self.pieces.push(Piece::Payload(payload));
    }

    pub fn write_to(&self, writer: &mut dyn Write) -> Result {
        self.pieces.iter().try_for_each(|piece| match piece {
            Piece::Bytes(bytes) => Ok(writer.write_all(bytes)?),
            Piece::Payload(payload) => payload.write_to(writer),
        })
    }
}
