//! Element types and tensors, as files hold them.

use half::{bf16, f16};
use prost::bytes::Bytes;
use tilewright_compiler::Type;
use tilewright_runtime::{DType, Result, fail};

use crate::{limits, proto};

/// Each type by its number in a file, from 1 on.
const TYPES: [(&str, Option<DType>); 28] = [
    ("float", Some(DType::F32)),
    ("uint8", Some(DType::U8)),
    ("int8", Some(DType::I8)),
    ("uint16", Some(DType::U16)),
    ("int16", Some(DType::I16)),
    ("int32", Some(DType::I32)),
    ("int64", Some(DType::I64)),
    ("string", None),
    ("bool", Some(DType::Bool)),
    ("float16", Some(DType::F16)),
    ("double", Some(DType::F64)),
    ("uint32", Some(DType::U32)),
    ("uint64", Some(DType::U64)),
    ("complex64", None),
    ("complex128", None),
    ("bfloat16", Some(DType::Bf16)),
    ("float8e4m3fn", Some(DType::E4M3)),
    ("float8e4m3fnuz", Some(DType::F143)),
    ("float8e5m2", Some(DType::E5M2)),
    ("float8e5m2fnuz", Some(DType::F152)),
    ("uint4", None),
    ("int4", None),
    ("float4e2m1", None),
    ("float8e8m0", None),
    ("uint2", None),
    ("int2", None),
    ("float6e2m3", None),
    ("float6e3m2", None),
];

pub fn dtype(code: i64) -> Result<DType> {
    match usize::try_from(code).ok().and_then(|code| TYPES.get(code.checked_sub(1)?)) {
        Some((_, Some(dtype))) => Ok(*dtype),
        Some((name, None)) => fail!(Graph, "the element type {name} is not supported"),
        None => fail!(Graph, "there is no element type {code}"),
    }
}

pub fn code(dtype: DType) -> i32 {
    TYPES.iter().position(|(_, own)| *own == Some(dtype)).map_or(0, |index| index as i32 + 1)
}

/// For integers of less than a byte, their bits and the type that they are widened to.
pub fn packed(code: i64) -> Option<(usize, DType)> {
    match code {
        21 => Some((4, DType::U8)),
        22 => Some((4, DType::I8)),
        25 => Some((2, DType::U8)),
        26 => Some((2, DType::I8)),
        _ => None,
    }
}

/// A tensor's type, and its elements in row-major order.
#[derive(Clone, Debug, PartialEq)]
pub struct Data {
    pub ty: Type,
    pub bytes: Bytes,
}

impl Data {
    pub fn of(tensor: &proto::Tensor) -> Result<Self> {
        Self::decode(tensor).map_err(|error| error.about(format_args!("the tensor `{}`", tensor.name.escape_debug())))
    }

    fn decode(tensor: &proto::Tensor) -> Result<Self> {
        let shape = limits::sizes(&tensor.dims)?;
        let packed = packed(tensor.data_type.into());
        limits::check_shape(&shape)?;
        let ty = Type { dtype: packed.map_or_else(|| dtype(tensor.data_type.into()), |(_, dtype)| Ok(dtype))?, shape };
        let low = |bytes: [u8; 8]| bytes.into_iter().take(ty.dtype.bytes());
        let bytes: Bytes = match (&tensor.raw, ty.dtype) {
            (Some(raw), _) if !raw.is_empty() => raw.clone(),
            (_, DType::F32) => tensor.floats.iter().flat_map(|value| value.to_le_bytes()).collect(),
            (_, DType::F64) => tensor.doubles.iter().flat_map(|value| value.to_le_bytes()).collect(),
            (_, DType::I64) => tensor.int64s.iter().flat_map(|value| value.to_le_bytes()).collect(),
            (_, DType::U32 | DType::U64) => tensor.uint64s.iter().flat_map(|value| low(value.to_le_bytes())).collect(),
            _ => tensor.int32s.iter().flat_map(|&value| low(i64::from(value).to_le_bytes())).collect(),
        };
        let needed = packed.map_or(ty.bytes(), |(bits, _)| (ty.elements() * bits).div_ceil(8));
        if bytes.len() != needed {
            fail!(File, "{ty} needs {needed} bytes, but it has {}", bytes.len());
        }
        let bytes = match packed {
            Some((bits, dtype)) => {
                let on_top = (0..ty.elements()).map(|index| bytes[index * bits / 8] << (8 - bits - index * bits % 8));
                on_top
                    .map(|top| if dtype == DType::I8 { (top as i8 >> (8 - bits)) as u8 } else { top >> (8 - bits) })
                    .collect()
            }
            None if ty.dtype == DType::Bool => bytes.iter().map(|&byte| u8::from(byte != 0)).collect(),
            None => bytes,
        };
        Ok(Self { ty, bytes })
    }

    pub fn of_sparse(tensor: &proto::SparseTensor) -> Result<Self> {
        let (Some(values), Some(indices)) = (&tensor.values, &tensor.indices) else {
            fail!(File, "a sparse tensor lacks its values or its indices");
        };
        let values = Self::of(values)?;
        let indices = Self::of(indices)?;
        let shape = limits::sizes(&tensor.dims)?;
        limits::check_shape(&shape)?;
        let size = values.ty.dtype.bytes();
        let elements = limits::table(&shape)?;
        let sizes = if indices.ty.shape.len() == 2 && !shape.is_empty() { shape.clone() } else { vec![elements] };
        if indices.ty.dtype != DType::I64 || indices.ty.elements() != values.ty.elements() * sizes.len() {
            fail!(File, "a sparse tensor of {shape:?} has the values {} and the indices {}", values.ty, indices.ty);
        }
        let mut bytes = vec![0; elements * size];
        for (value, place) in values.bytes.chunks(size).zip(integers(&indices.bytes).chunks(sizes.len())) {
            let step = |position: usize, (&index, &size)| {
                Some(position * size + usize::try_from(index).ok().filter(|&index| index < size)?)
            };
            let Some(position) = place.iter().zip(&sizes).try_fold(0, step) else {
                fail!(File, "a sparse tensor of {shape:?} has the index {place:?}");
            };
            bytes[position * size..][..size].copy_from_slice(value);
        }
        Ok(Self { ty: Type { dtype: values.ty.dtype, shape }, bytes: bytes.into() })
    }

    /// The same numbers as another of the float types of 16 and 32 bits. Any other type stays.
    pub fn converted(&self, dtype: DType) -> Result<Self> {
        let halves = self.bytes.as_chunks().0.iter();
        let values: Vec<f32> = match self.ty.dtype {
            own if own == dtype || !is_common_float(own) || !is_common_float(dtype) => return Ok(self.clone()),
            DType::F16 => halves.map(|&bytes| f16::from_le_bytes(bytes).into()).collect(),
            DType::Bf16 => halves.map(|&bytes| bf16::from_le_bytes(bytes).into()).collect(),
            _ => self.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect(),
        };
        let overflows = |value: &&f32| dtype == DType::F16 && value.is_finite() && f16::from_f32(**value).is_infinite();
        if let Some(value) = values.iter().find(overflows) {
            fail!(Input, "it holds {value:e}, which is too big for {dtype}");
        }
        let bytes = match dtype {
            DType::F16 => values.into_iter().flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            DType::Bf16 => values.into_iter().flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            _ => values.into_iter().flat_map(f32::to_le_bytes).collect(),
        };
        Ok(Self { ty: Type::new(dtype, &self.ty.shape), bytes })
    }

    pub fn into_proto(self, name: &str) -> proto::Tensor {
        let dims = self.ty.shape.iter().map(|&size| size as i64).collect();
        proto::Tensor {
            dims,
            data_type: code(self.ty.dtype),
            name: name.into(),
            raw: Some(self.bytes),
            ..Default::default()
        }
    }
}

/// Whether the kernels for products, norms and gradients take it.
pub fn is_common_float(dtype: DType) -> bool {
    matches!(dtype, DType::F32 | DType::F16 | DType::Bf16)
}

pub fn integers(bytes: &[u8]) -> Vec<i64> {
    bytes.as_chunks().0.iter().map(|&element| i64::from_le_bytes(element)).collect()
}
