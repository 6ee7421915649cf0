//! Element types and tensors, as files hold them.

use bytemuck::pod_read_unaligned;
use half::{bf16, f16};
use tilewright_compiler::{Contents, Type};
use tilewright_runtime::{Blob, DType, Result, fail};

use crate::file::Payload;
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
#[derive(Clone, Debug)]
pub struct Data {
    pub ty: Type,
    pub contents: Contents,
}

impl PartialEq for Data {
    fn eq(&self, other: &Self) -> bool {
        self.ty == other.ty && self.contents.key() == other.contents.key()
    }
}

/// The field that holds the elements of a tensor of `dtype`, unless there are none, and whether it has them as varints.
fn payload(tensor: &proto::Tensor, dtype: DType) -> (Option<&Payload>, bool) {
    match (&tensor.raw, dtype) {
        (Some(raw), _) if raw.len() > 0 => (Some(raw), false),
        (_, DType::F32) => (tensor.floats.first(), false),
        (_, DType::F64) => (tensor.doubles.first(), false),
        (_, DType::I64) => (tensor.int64s.first(), true),
        (_, DType::U32 | DType::U64) => (tensor.uint64s.first(), true),
        _ => (tensor.int32s.first(), true),
    }
}

/// The elements of `ty` that a file's bytes stand for. Mostly they are those very bytes.
fn widened(stored: Contents, ty: &Type, packed: Option<(usize, DType)>) -> Result<Contents> {
    let needed = packed.map_or(ty.bytes(), |(bits, _)| (ty.elements() * bits).div_ceil(8));
    if stored.len() != needed {
        fail!(File, "{ty} needs {needed} bytes, but it has {}", stored.len());
    }
    if packed.is_none() && ty.dtype != DType::Bool {
        return Ok(stored);
    }
    let bytes = stored.bytes()?;
    let mut elements = Blob::zeroed(ty.bytes())?;
    for (index, element) in elements.iter_mut().enumerate() {
        *element = match packed {
            Some((bits, dtype)) => {
                let top = bytes[index * bits / 8] << (8 - bits - index * bits % 8);
                if dtype == DType::I8 { (top as i8 >> (8 - bits)) as u8 } else { top >> (8 - bits) }
            }
            None => u8::from(bytes[index] != 0),
        };
    }
    Ok(elements.into())
}

impl Data {
    /// The elements are decoded only once, since a model is imported again for each size of its inputs.
    pub fn of(tensor: &proto::Tensor) -> Result<Self> {
        Self::decode(tensor).map_err(|error| error.about(format_args!("the tensor `{}`", tensor.name.escape_debug())))
    }

    fn decode(tensor: &proto::Tensor) -> Result<Self> {
        let shape = limits::sizes(&tensor.dims)?;
        let packed = packed(tensor.data_type.into());
        limits::check_shape(&shape)?;
        let ty = Type { dtype: packed.map_or_else(|| dtype(tensor.data_type.into()), |(_, dtype)| Ok(dtype))?, shape };
        let contents = match payload(tensor, ty.dtype) {
            (Some(payload), true) => payload.elements(|| widened(payload.integers(ty.dtype)?, &ty, packed))?,
            (Some(payload), false) => payload.elements(|| widened(payload.contents()?, &ty, packed))?,
            (None, _) => widened(Blob::default().into(), &ty, packed)?,
        };
        Ok(Self { ty, contents })
    }

    pub fn of_sparse(tensor: &proto::SparseTensor) -> Result<Self> {
        let (Some(stored), Some(indices)) = (&tensor.values, &tensor.indices) else {
            fail!(File, "a sparse tensor lacks its values or its indices");
        };
        let values = Self::of(stored)?;
        let indices = Self::of(indices)?;
        let shape = limits::sizes(&tensor.dims)?;
        limits::check_shape(&shape)?;
        let expand = || values.scattered(&indices, &shape);
        let contents = payload(stored, values.ty.dtype).0.map_or_else(expand, |payload| payload.dense(expand))?;
        Ok(Self { ty: Type { dtype: values.ty.dtype, shape }, contents })
    }

    /// Zeros of `shape`, with these elements at `indices`.
    fn scattered(&self, indices: &Self, shape: &[usize]) -> Result<Contents> {
        let size = self.ty.dtype.bytes();
        let elements = limits::table(shape)?;
        let sizes = if indices.ty.shape.len() == 2 && !shape.is_empty() { shape.into() } else { vec![elements] };
        if indices.ty.dtype != DType::I64 || indices.ty.elements() != self.ty.elements() * sizes.len() {
            fail!(File, "a sparse tensor of {shape:?} has the values {} and the indices {}", self.ty, indices.ty);
        }
        let mut bytes = Blob::zeroed(elements * size)?;
        let places = integers(&indices.contents.bytes()?);
        for (value, place) in self.contents.bytes()?.chunks(size).zip(places.chunks(sizes.len())) {
            let step = |position: usize, (&index, &size)| {
                Some(position * size + usize::try_from(index).ok().filter(|&index| index < size)?)
            };
            let Some(position) = place.iter().zip(&sizes).try_fold(0, step) else {
                fail!(File, "a sparse tensor of {shape:?} has the index {place:?}");
            };
            bytes[position * size..][..size].copy_from_slice(value);
        }
        Ok(bytes.into())
    }

    /// The same numbers as another of the float types of 16 and 32 bits. Any other type stays.
    pub fn converted(&self, dtype: DType) -> Result<Self> {
        let own = self.ty.dtype;
        if own == dtype || !is_common_float(own) || !is_common_float(dtype) {
            return Ok(self.clone());
        }
        let ty = Type::new(dtype, &self.ty.shape);
        let mut bytes = Blob::zeroed(ty.bytes())?;
        for (source, target) in self.contents.bytes()?.chunks(own.bytes()).zip(bytes.chunks_mut(dtype.bytes())) {
            let value: f32 = match own {
                DType::F16 => pod_read_unaligned::<f16>(source).into(),
                DType::Bf16 => pod_read_unaligned::<bf16>(source).into(),
                _ => pod_read_unaligned(source),
            };
            match dtype {
                DType::F16 if value.is_finite() && f16::from_f32(value).is_infinite() => {
                    fail!(Input, "it holds {value:e}, which is too big for {dtype}")
                }
                DType::F16 => target.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
                DType::Bf16 => target.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
                _ => target.copy_from_slice(&value.to_le_bytes()),
            }
        }
        Ok(Self { ty, contents: Contents::from(bytes).shared() })
    }

    pub fn into_proto(self, name: &str) -> proto::Tensor {
        let dims = self.ty.shape.iter().map(|&size| size as i64).collect();
        proto::Tensor {
            dims,
            data_type: code(self.ty.dtype),
            name: name.into(),
            raw: Some(self.contents.into()),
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
