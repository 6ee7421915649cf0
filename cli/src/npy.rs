//! NumPy's `.npy` format, for floats. The crates that read it bring in a whole parser generator for its header.

use tilewright::f16;

use crate::data::{Array, FloatType};

pub const MAGIC: &[u8] = b"\x93NUMPY";

/// The text of `key`'s value in a header, up to the first `end`.
fn field<'a>(header: &'a str, key: &str, end: char) -> Option<&'a str> {
    let (_, rest) = header.split_once(&format!("'{key}'"))?;
    rest.trim_start().strip_prefix(':')?.split([end, '}']).next().map(str::trim)
}

/// The type's code, whether the order is column-major, the shape and the data.
fn parts(bytes: &[u8]) -> Option<(String, bool, Vec<usize>, &[u8])> {
    let (length, rest) = match bytes.strip_prefix(MAGIC)? {
        [1, _, a, b, rest @ ..] => (u32::from_le_bytes([*a, *b, 0, 0]), rest),
        [2 | 3, _, a, b, c, d, rest @ ..] => (u32::from_le_bytes([*a, *b, *c, *d]), rest),
        _ => return None,
    };
    let (header, data) = rest.split_at_checked(length as usize)?;
    let header = str::from_utf8(header).ok()?.replace('"', "'");
    let sizes =
        field(&header, "shape", ')')?.strip_prefix('(')?.split(',').map(str::trim).filter(|size| !size.is_empty());
    let shape = sizes.map(|size| size.trim_end_matches('L').parse().ok()).collect::<Option<_>>()?;
    let is_column_major = field(&header, "fortran_order", ',')?.to_lowercase().parse().ok()?;
    Some((field(&header, "descr", ',')?.trim_matches('\'').into(), is_column_major, shape, data))
}

pub fn decode(bytes: &[u8]) -> Result<(Array, FloatType), String> {
    let (code, is_column_major, shape, data) = parts(bytes).ok_or("its .npy header is damaged")?;
    type Reader = fn(&[u8]) -> f32;
    let (kind, size, read): (_, usize, Reader) = match code.as_str() {
        "<f4" => (FloatType::Float, 4, |b| f32::from_le_bytes([b[0], b[1], b[2], b[3]])),
        ">f4" => (FloatType::Float, 4, |b| f32::from_be_bytes([b[0], b[1], b[2], b[3]])),
        "<f2" => (FloatType::Half, 2, |b| f16::from_le_bytes([b[0], b[1]]).to_f32()),
        ">f2" => (FloatType::Half, 2, |b| f16::from_be_bytes([b[0], b[1]]).to_f32()),
        _ => return Err(format!("it holds `{code}`, not float32 or float16")),
    };
    let needed = shape.iter().fold(size, |bytes, &size| bytes.saturating_mul(size));
    if needed != data.len() {
        return Err(format!("its shape {shape:?} needs {needed} bytes, but it has {}", data.len()));
    }
    let reversed = |position| {
        shape.iter().rev().fold((position, 0), |(rest, offset), size| (rest / size, offset * size + rest % size)).1
    };
    let element = |position| read(&data[size * if is_column_major { reversed(position) } else { position }..]);
    let values = (0..data.len() / size).map(element).collect();
    Ok((Array { shape, values }, kind))
}

/// NumPy has no bfloat16, so that becomes float32.
pub fn encode(array: &Array, kind: FloatType) -> Vec<u8> {
    let (code, data): (_, Vec<u8>) = match kind {
        FloatType::Half => ("<f2", array.values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect()),
        _ => ("<f4", array.values.iter().flat_map(|value| value.to_le_bytes()).collect()),
    };
    let sizes: String = array.shape.iter().map(|size| format!("{size}, ")).collect();
    let header = format!("{{'descr': '{code}', 'fortran_order': False, 'shape': ({sizes})}}");
    // The data start at a multiple of 64 bytes.
    let length = (header.len() + 13).next_multiple_of(64) - 12;
    [MAGIC, &[2, 0], &(length as u32).to_le_bytes(), format!("{header:0$}\n", length - 1).as_bytes(), &data].concat()
}
