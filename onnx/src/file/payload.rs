//! The field of a tensor that holds its elements.

use std::io::Write;
use std::sync::{Arc, OnceLock};

use prost::bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType, decode_varint, encode_varint};
use prost::{DecodeError, Message};
use tilewright_compiler::Contents;
use tilewright_runtime::{Blob, DType, Error, ErrorKind, Result, fail};

/// The field of a skeleton's payload that holds its number.
const NUMBER: u32 = 1;

/// The bytes of a field: raw elements, or packed numbers. Clones share them, and what has been decoded from them.
#[derive(Clone, Debug, Default)]
pub struct Payload {
    /// What stands for it in a skeleton.
    pub(super) number: u32,
    /// It is absent only while a skeleton is being decoded.
    shared: Option<Arc<Shared>>,
}

#[derive(Debug)]
struct Shared {
    stored: Stored,
    /// The elements of its tensor.
    elements: OnceLock<Contents>,
    /// The whole of the sparse tensor whose values it holds.
    dense: OnceLock<Contents>,
}

#[derive(Debug)]
enum Stored {
    Bytes(Contents),
    /// Varints that the elements give again bit for bit, and that so need no memory of their own.
    Varints {
        elements: Contents,
        dtype: DType,
        len: usize,
    },
}

impl From<Contents> for Payload {
    fn from(contents: Contents) -> Self {
        Self::new(Stored::Bytes(contents))
    }
}

impl Payload {
    fn new(stored: Stored) -> Self {
        Self { number: 0, shared: Some(Arc::new(Shared { stored, elements: OnceLock::new(), dense: OnceLock::new() })) }
    }

    fn shared(&self) -> &Shared {
        self.shared.as_ref().expect("reading gives every payload its bytes")
    }

    /// How many bytes it has in a file.
    pub fn len(&self) -> usize {
        match &self.shared().stored {
            Stored::Bytes(contents) => contents.len(),
            Stored::Varints { len, .. } => *len,
        }
    }

    /// Those bytes.
    pub fn contents(&self) -> Result<Contents> {
        match &self.shared().stored {
            Stored::Bytes(contents) => Ok(contents.clone()),
            Stored::Varints { elements, dtype, .. } => Ok(to_varints(&elements.bytes()?, *dtype).into()),
        }
    }

    pub(super) fn write_to(&self, writer: &mut dyn Write) -> Result {
        Ok(writer.write_all(&self.contents()?.bytes()?)?)
    }

    /// Its varints, each cut to the size of `dtype`.
    pub fn integers(&self, dtype: DType) -> Result<Contents> {
        if let Stored::Varints { elements, dtype: own, .. } = &self.shared().stored
            && *own == dtype
        {
            return Ok(elements.clone());
        }
        let bytes = self.contents()?.bytes()?;
        let mut elements = Blob::zeroed(bytes.iter().filter(|&&byte| byte < 0x80).count() * dtype.bytes())?;
        let mut rest = &bytes[..];
        for element in elements.chunks_mut(dtype.bytes()) {
            let number = decode_varint(&mut rest).map_err(|error| Error::new(ErrorKind::File, error.to_string()))?;
            element.copy_from_slice(&number.to_le_bytes()[..dtype.bytes()]);
        }
        if !rest.is_empty() {
            fail!(File, "a list of integers ends within a number");
        }
        Ok(elements.into())
    }

    /// The same varints, held as elements of `dtype` if those give them again.
    pub(super) fn compacted(&self, dtype: DType) -> Result<Self> {
        let compact = Self::new(Stored::Varints { elements: self.integers(dtype)?.shared(), dtype, len: self.len() });
        let is_same = compact.contents()?.bytes()?[..] == self.contents()?.bytes()?[..];
        Ok(if is_same { compact } else { self.clone() })
    }

    /// The elements of its tensor. Only the first call needs `decode`.
    pub fn elements(&self, decode: impl FnOnce() -> Result<Contents>) -> Result<Contents> {
        cached(&self.shared().elements, decode)
    }

    /// As [`Self::elements`], for the sparse tensor whose values it holds.
    pub fn dense(&self, expand: impl FnOnce() -> Result<Contents>) -> Result<Contents> {
        cached(&self.shared().dense, expand)
    }
}

fn cached(cache: &OnceLock<Contents>, make: impl FnOnce() -> Result<Contents>) -> Result<Contents> {
    if let Some(contents) = cache.get() {
        return Ok(contents.clone());
    }
    let contents = make()?.shared();
    Ok(cache.get_or_init(|| contents).clone())
}

fn to_varints(elements: &[u8], dtype: DType) -> Vec<u8> {
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32);
    let mut bytes = Vec::with_capacity(elements.len());
    for element in elements.chunks(dtype.bytes()) {
        let mut wide = [if is_signed && element[element.len() - 1] >= 0x80 { 0xFF } else { 0 }; 8];
        wide[..element.len()].copy_from_slice(element);
        encode_varint(u64::from_le_bytes(wide), &mut bytes);
    }
    bytes
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        self.shared.as_ref().map(Arc::as_ptr) == other.shared.as_ref().map(Arc::as_ptr)
    }
}

/// As a skeleton has it.
impl Message for Payload {
    fn encode_raw(&self, buf: &mut impl BufMut) {
        encoding::uint32::encode(NUMBER, &self.number, buf);
    }

    fn merge_field(
        &mut self,
        _: u32,
        wire: WireType,
        buf: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        encoding::uint32::merge(wire, &mut self.number, buf, context)
    }

    fn encoded_len(&self) -> usize {
        encoding::uint32::encoded_len(NUMBER, &self.number)
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}
