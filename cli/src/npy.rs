//! NumPy's `.npy` format. `ndarray-npy` reads and writes the header. The elements stay bytes, since the command learns
//! their type only as it runs, and that crate has no `float16`.

use std::io::{self, Write};

use ndarray::{ArrayViewD, IxDyn};
use ndarray_npy::npy::header::{Header, Layout};
use py_literal::Value;
use safetensors::Dtype;
use tilewright::bf16;

use crate::raw::Raw;

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// NumPy's own limit. Headers of plain arrays have about 100 bytes.
const MAX_HEADER_BYTES: usize = 10_000;

const TYPES: [(&str, Dtype); 12] = [
    ("f2", Dtype::F16),
    ("f4", Dtype::F32),
    ("f8", Dtype::F64),
    ("b1", Dtype::BOOL),
    ("i1", Dtype::I8),
    ("i2", Dtype::I16),
    ("i4", Dtype::I32),
    ("i8", Dtype::I64),
    ("u1", Dtype::U8),
    ("u2", Dtype::U16),
    ("u4", Dtype::U32),
    ("u8", Dtype::U64),
];

/// The header, and the data behind it.
fn split(bytes: &[u8]) -> Result<(Header, &[u8]), String> {
    let (length, rest) = match bytes.strip_prefix(MAGIC) {
        Some([1, _, a, b, rest @ ..]) => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        Some([2 | 3, _, a, b, c, d, rest @ ..]) => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return Err("it is not a .npy file of version 1, 2 or 3".into()),
    };
    let (text, data) = rest.split_at_checked(length as usize).ok_or("its .npy header is truncated")?;
    let text = standard_spelling(&String::from_utf8_lossy(text));
    // The parser of Python's literals recurses into brackets. A plain array has only its dict's and its shape's.
    if text.len() > MAX_HEADER_BYTES || text.matches(['{', '(', '[']).count() > 2 {
        return Err("it holds records or has a damaged .npy header, and only floats, integers or bools are read".into());
    }
    let standard = [MAGIC, &[3, 0], &(text.len() as u32).to_le_bytes(), text.as_bytes()].concat();
    let header =
        Header::from_reader(&mut &standard[..]).map_err(|error| format!("its .npy header is damaged ({error})"))?;
    Ok((header, data))
}

/// The crate takes only what NumPy writes today. Python 2 wrote a size as `3L`, and writers in other languages have
/// their own `true`, `false` and padding. No `L` belongs in the header of a plain array.
fn standard_spelling(header: &str) -> String {
    let dict = header.split('}').next().unwrap_or_default().trim();
    dict.replace("true", "True").replace("false", "False").replace('L', "").replace(['\n', '\r'], " ") + "}\n"
}

pub fn decode(bytes: &[u8]) -> Result<Raw, String> {
    let (Header { type_descriptor, layout, shape }, data) = split(bytes)?;
    let code = type_descriptor.as_string().map_or_else(|| type_descriptor.to_string(), String::clone);
    let known = TYPES.into_iter().find(|(name, _)| code.strip_prefix(['<', '>', '|', '=']) == Some(name));
    let (_, dtype) = known.ok_or_else(|| format!("it holds `{code}`, not floats, integers or bools"))?;
    let size = dtype.bitsize() / 8;
    let needed = shape.iter().fold(size, |bytes, &size| bytes.saturating_mul(size));
    if needed != data.len() {
        return Err(format!("its shape {shape:?} needs {needed} bytes, but it has {}", data.len()));
    }
    let mut bytes = if layout.is_fortran() { row_major(data, &shape, size)? } else { data.to_vec() };
    if code.starts_with('>') {
        bytes.chunks_mut(size).for_each(<[u8]>::reverse);
    }
    Ok(Raw { dtype, shape, bytes })
}

/// Reorders column-major elements of `size` bytes.
fn row_major(data: &[u8], shape: &[usize], size: usize) -> Result<Vec<u8>, String> {
    // The file has the axes in reverse. An element's bytes are one more axis, which stays last.
    let stored: Vec<usize> = shape.iter().rev().copied().chain([size]).collect();
    let axes: Vec<usize> = (0..shape.len()).rev().chain([shape.len()]).collect();
    let view = ArrayViewD::from_shape(IxDyn(&stored), data).map_err(|_| format!("its shape {shape:?} is too big"))?;
    Ok(view.permuted_axes(axes).iter().copied().collect())
}

/// NumPy has no bfloat16, so that becomes float32.
pub fn write(array: &Raw<impl AsRef<[u8]>>, writer: &mut dyn Write) -> io::Result<()> {
    /// So many elements are widened at a time, so that no second copy of the array is needed.
    const PIECE: usize = 1 << 16;
    let is_widened = array.dtype == Dtype::BF16;
    let stored = if is_widened { Dtype::F32 } else { array.dtype };
    let Some((code, _)) = TYPES.into_iter().find(|(_, dtype)| *dtype == stored) else {
        return Err(io::Error::other(format!("NumPy has no type for {stored}: write safetensors")));
    };
    let code = format!("{}{code}", if stored.bitsize() == 8 { '|' } else { '<' });
    let header = Header { type_descriptor: Value::String(code), layout: Layout::Standard, shape: array.shape.clone() };
    writer.write_all(&header.to_bytes().map_err(io::Error::other)?)?;
    if !is_widened {
        return writer.write_all(array.bytes.as_ref());
    }
    array.bytes.as_ref().as_chunks().0.chunks(PIECE).try_for_each(|piece| {
        let widened: Vec<f32> = piece.iter().map(|&element| bf16::from_le_bytes(element).to_f32()).collect();
        writer.write_all(bytemuck::cast_slice(&widened))
    })
}
