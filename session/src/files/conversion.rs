//! The element types of safetensors, and conversions between them and ours.

use std::borrow::Cow;

use half::{bf16, f16};
use safetensors::Dtype;
use tilewright_runtime::{DType, DefaultFloatMode, E4M3, E5M2, F143, F152, Fp8};

const TYPES: [(DType, Dtype); 17] = [
    (DType::F32, Dtype::F32),
    (DType::F16, Dtype::F16),
    (DType::Bf16, Dtype::BF16),
    (DType::I32, Dtype::I32),
    (DType::U32, Dtype::U32),
    (DType::I64, Dtype::I64),
    (DType::U8, Dtype::U8),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::U16, Dtype::U16),
    (DType::U64, Dtype::U64),
    (DType::F64, Dtype::F64),
    (DType::Bool, Dtype::BOOL),
    (DType::E4M3, Dtype::F8_E4M3),
    (DType::E5M2, Dtype::F8_E5M2),
    (DType::F143, Dtype::F8_E4M3FNUZ),
    (DType::F152, Dtype::F8_E5M2FNUZ),
];

/// The name that safetensors has for a type.
pub(super) fn stored_type(dtype: DType) -> Dtype {
    TYPES.iter().find(|(listed, _)| *listed == dtype).expect("every type is listed").1
}

fn decode<const N: usize, X>(bytes: &[u8], read: impl Fn([u8; N]) -> X) -> Vec<X> {
    bytes.as_chunks().0.iter().map(|&element| read(element)).collect()
}

/// The elements, if they are floats.
pub(super) fn floats(bytes: &[u8], dtype: Dtype) -> Option<Vec<f64>> {
    fn fp8<F: Fp8>(bytes: &[u8]) -> Vec<f64> {
        decode(bytes, |[code]| F::from_bits(code).to_f32().into())
    }
    Some(match dtype {
        Dtype::F64 => decode(bytes, f64::from_le_bytes),
        Dtype::F32 => decode(bytes, |bytes| f32::from_le_bytes(bytes).into()),
        Dtype::F16 => decode(bytes, |bytes| f16::from_le_bytes(bytes).into()),
        Dtype::BF16 => decode(bytes, |bytes| bf16::from_le_bytes(bytes).into()),
        Dtype::F8_E4M3 => fp8::<E4M3>(bytes),
        Dtype::F8_E5M2 => fp8::<E5M2>(bytes),
        Dtype::F8_E4M3FNUZ => fp8::<F143>(bytes),
        Dtype::F8_E5M2FNUZ => fp8::<F152>(bytes),
        _ => return None,
    })
}

/// Elements of one type as another. Only floats convert: to floats unless they overflow, and to integers and bools if
/// that restores them exactly. The error completes "the tensor …".
pub(super) fn converted(bytes: &[u8], from: Dtype, to: DType) -> Result<Cow<'_, [u8]>, String> {
    if from == Dtype::BOOL && bytes.iter().any(|&byte| byte > 1) {
        return Err("holds a bool that is neither 0 nor 1".into());
    }
    if from == stored_type(to) {
        return Ok(bytes.into());
    }
    let _mode = DefaultFloatMode::enter();
    let Some(values) = floats(bytes, from).filter(|_| !to.is_fp8()) else {
        return Err(format!("holds {from}, which cannot become {to}"));
    };
    let bytes = if to.is_float() { rounded(&values, to) } else { restored_integers(&values, from, to) };
    bytes.map(Cow::Owned)
}

fn rounded(values: &[f64], to: DType) -> Result<Vec<u8>, String> {
    let mut bytes = Vec::with_capacity(values.len() * to.bytes());
    for &value in values {
        let mut keep = |element: &[u8], is_finite: bool| {
            bytes.extend_from_slice(element);
            is_finite
        };
        let single = value as f32;
        let is_finite = match to {
            DType::F32 => keep(&single.to_le_bytes(), single.is_finite()),
            DType::F16 => keep(&f16::from_f32(single).to_le_bytes(), f16::from_f32(single).is_finite()),
            DType::Bf16 => keep(&bf16::from_f32(single).to_le_bytes(), bf16::from_f32(single).is_finite()),
            _ => keep(&value.to_le_bytes(), true),
        };
        if value.is_finite() && !is_finite {
            return Err(format!("holds {value:e}, which is too big for {to}"));
        }
    }
    Ok(bytes)
}

/// Calling `.half()` on each tensor of a state dict turns its indices and masks into floats too. They can be restored
/// only where the float type has every integer, since a larger one may have been rounded.
fn restored_integers(values: &[f64], from: Dtype, to: DType) -> Result<Vec<u8>, String> {
    let significant_bits = match from {
        Dtype::F64 => f64::MANTISSA_DIGITS,
        Dtype::F32 => f32::MANTISSA_DIGITS,
        Dtype::F16 => f16::MANTISSA_DIGITS,
        Dtype::BF16 => bf16::MANTISSA_DIGITS,
        _ => return Err(format!("holds {from}, which cannot become {to}")),
    };
    let bits = 8 * to.bytes();
    let range: std::ops::Range<i128> = match to {
        DType::Bool => 0..2,
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => -1 << (bits - 1)..1 << (bits - 1),
        _ => 0..1 << bits,
    };
    let mut bytes = Vec::with_capacity(values.len() * to.bytes());
    for &value in values {
        let integer = value as i128;
        if value.fract() != 0.0 || !range.contains(&integer) {
            return Err(format!("holds {value:?}, which {to} cannot"));
        }
        if integer.abs() >= 1 << significant_bits {
            return Err(format!("holds {value:?} as {from}, which may have rounded it: save it as {to}"));
        }
        bytes.extend_from_slice(&integer.to_le_bytes()[..to.bytes()]);
    }
    Ok(bytes)
}
