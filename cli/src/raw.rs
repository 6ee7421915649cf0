//! Tensors of any element type, as files hold them.

use std::borrow::Cow;

use crate::failure::{Failure, Outcome};
use safetensors::Dtype;
use tilewright::Element;
use tilewright::{DType, Float, bf16, f16};

use crate::data::{Array, FloatType, narrowed, with_float};

/// Little-endian elements in row-major order.
pub struct Raw<Bytes = Vec<u8>> {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub bytes: Bytes,
}

/// An empty vector with room for a copy of `name`, or an error where an ordinary allocation would abort the process.
pub fn room_for(bytes: usize, name: &str) -> Outcome<Vec<u8>> {
    let mut room = Vec::new();
    match room.try_reserve_exact(bytes) {
        Ok(()) => Ok(room),
        Err(_) => {
            Err(Failure::out_of_memory(format!("a copy of `{name}` needs {bytes} bytes, which the system refused")))
        }
    }
}

/// Runs `$body` with `$T` standing for the Rust type of a [`DType`].
macro_rules! with_element {
    ($dtype:expr, |$T:ident| $body:expr) => {
        $crate::raw::with_element!(@ $dtype, $T, $body, F32 f32, F16 tilewright::f16, Bf16 tilewright::bf16, I32 i32, U32 u32,
            I64 i64, U8 u8, Bool bool, I8 i8, I16 i16, U16 u16, U64 u64, F64 f64, F143 tilewright::F143, F152 tilewright::F152, E4M3 tilewright::E4M3, E5M2 tilewright::E5M2)
    };
    (@ $dtype:expr, $T:ident, $body:expr, $($variant:ident $type:ty),*) => {
        match $dtype {
            $(tilewright::DType::$variant => { type $T = $type; $body })*
            other => unreachable!("{other} is newer than the command"),
        }
    };
}
pub(crate) use with_element;

pub fn stored_type(dtype: DType) -> Dtype {
    match dtype {
        DType::E4M3 => Dtype::F8_E4M3,
        DType::E5M2 => Dtype::F8_E5M2,
        DType::F143 => Dtype::F8_E4M3FNUZ,
        DType::F152 => Dtype::F8_E5M2FNUZ,
        other => {
            use Dtype::*;
            let plain = [F64, F32, F16, BF16, I8, I16, I32, I64, U8, U16, U32, U64, BOOL];
            let has_its_name = |stored: &Dtype| stored.to_string().eq_ignore_ascii_case(&other.to_string());
            plain.into_iter().find(has_its_name).unwrap_or_else(|| unreachable!("{other} is newer than the command"))
        }
    }
}

fn float_type(dtype: Dtype) -> Option<FloatType> {
    [(Dtype::F32, FloatType::Float), (Dtype::F16, FloatType::Half), (Dtype::BF16, FloatType::Bfloat16)]
        .into_iter()
        .find(|(own, _)| *own == dtype)
        .map(|(_, kind)| kind)
}

impl Raw {
    pub fn of_floats(Array { shape, values }: &Array, kind: FloatType) -> Self {
        fn of<T: Float>(shape: &[usize], values: &[f32]) -> Raw {
            Raw {
                dtype: stored_type(T::DTYPE),
                shape: shape.into(),
                bytes: bytemuck::cast_slice(&narrowed::<T>(values)).into(),
            }
        }
        with_float!(kind, |T| of::<T>(shape, values))
    }

    fn each<const N: usize, X>(&self, read: impl Fn([u8; N]) -> X) -> Option<Vec<X>> {
        Some(self.bytes.as_chunks().0.iter().map(|&element| read(element)).collect())
    }

    pub fn floats(&self) -> Option<Array> {
        let values = match self.dtype {
            Dtype::F64 => self.each(|bytes| f64::from_le_bytes(bytes) as f32),
            Dtype::F32 => self.each(f32::from_le_bytes),
            Dtype::F16 => self.each(|bytes| f16::from_le_bytes(bytes).to_f32()),
            Dtype::BF16 => self.each(|bytes| bf16::from_le_bytes(bytes).to_f32()),
            _ => None,
        };
        Some(Array { shape: self.shape.clone(), values: values? })
    }

    /// Its values and its type, if it holds floats that the layers take.
    pub fn layer_floats(&self) -> Result<(Array, FloatType), String> {
        self.floats()
            .zip(float_type(self.dtype))
            .ok_or_else(|| format!("it holds {}, not F32, F16 or BF16", self.dtype))
    }

    /// Its values, if it holds floats or integers.
    fn numbers(&self) -> Option<Vec<f64>> {
        match (self.dtype, self.integers()) {
            (_, Some(integers)) => Some(integers.into_iter().map(|integer| integer as f64).collect()),
            (Dtype::F64, _) => self.each(f64::from_le_bytes),
            _ => Some(self.floats()?.values.into_iter().map(f64::from).collect()),
        }
    }

    /// Whether it holds integers or bools.
    pub fn is_integral(&self) -> bool {
        use Dtype::*;
        matches!(self.dtype, BOOL | U8 | I8 | U16 | I16 | U32 | I32 | U64 | I64)
    }

    fn integers(&self) -> Option<Vec<i128>> {
        macro_rules! read {
            ($($variant:ident $type:ty),*) => {
                match self.dtype { $(Dtype::$variant => self.each(|bytes| <$type>::from_le_bytes(bytes).into()),)* _ => None }
            };
        }
        read!(BOOL u8, U8 u8, I8 i8, U16 u16, I16 i16, U32 u32, I32 i32, U64 u64, I64 i64)
    }

    /// The elements of the input `name`.
    pub fn elements<T: Element>(&self, name: &str) -> Outcome<Vec<T>> {
        let bytes = self
            .converted(T::DTYPE)
            .map_err(|problem| Failure::bad_flags(format!("the input `{}` {problem}", name.escape_debug())))?;
        Ok(bytes.chunks_exact(size_of::<T>()).map(bytemuck::checked::pod_read_unaligned).collect())
    }

    /// Its bytes as `dtype`. Any number rounds to a float, and none may overflow.
    pub fn converted(&self, dtype: DType) -> Result<Cow<'_, [u8]>, String> {
        if self.dtype == stored_type(dtype) && dtype != DType::Bool {
            return Ok(Cow::Borrowed(&self.bytes));
        }
        if dtype == DType::F64
            && let Some(values) = self.numbers()
        {
            return Ok(values.into_iter().flat_map(f64::to_le_bytes).collect());
        }
        if let Some(kind) = float_type(stored_type(dtype))
            && let Some(values) = self.numbers()
        {
            kind.check_range(values.iter().copied())?;
            let values = values.into_iter().map(|value| value as f32).collect();
            return Ok(Self::of_floats(&Array { shape: self.shape.clone(), values }, kind).bytes.into());
        }
        let Some(values) = self.integers().filter(|_| !dtype.is_float()) else {
            return Err(format!("holds {}, which cannot become {dtype}", self.dtype));
        };
        let bits = if dtype == DType::Bool { 1 } else { 8 * dtype.bytes() };
        let range = if dtype.to_string().starts_with('i') { -1 << (bits - 1)..1 << (bits - 1) } else { 0..1 << bits };
        match values.iter().find(|value| !range.contains(*value)) {
            Some(value) => Err(format!("holds {value}, which {dtype} cannot")),
            None => Ok(values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(dtype.bytes())).collect()),
        }
    }
}
