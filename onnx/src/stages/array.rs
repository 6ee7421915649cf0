//! Tensors on the host, between the stages.

use half::{bf16, f16};
use tilewright_compiler::Type;
use tilewright_runtime::{DType, E4M3, E5M2, F143, F152, Fp8, Result, fail};

use crate::limits;

/// A tensor's elements in row-major order.
#[derive(Clone, Debug)]
pub struct Array {
    pub ty: Type,
    /// The bits of an element, if they are fewer than those of the byte that holds it.
    pub bits: Option<usize>,
    pub bytes: Vec<u8>,
}

impl Default for Array {
    fn default() -> Self {
        Self { ty: Type::new(DType::U8, &[0]), bits: None, bytes: Vec::new() }
    }
}

impl Array {
    pub fn view(&self) -> View<'_> {
        View { dtype: self.ty.dtype, shape: &self.ty.shape, bits: self.bits, bytes: &self.bytes }
    }

    /// Gives it a type and room for the elements, which the caller then appends. It keeps its memory.
    pub fn start(&mut self, dtype: DType, shape: &[usize], bits: Option<usize>) -> Result {
        limits::check_shape(shape)?;
        self.ty.dtype = dtype;
        shape.clone_into(&mut self.ty.shape);
        self.bits = bits;
        self.bytes.clear();
        self.reserve(self.ty.bytes())
    }

    pub fn reserve(&mut self, bytes: usize) -> Result {
        if self.bytes.try_reserve(bytes).is_err() {
            fail!(OutOfMemory, "a tensor of {} needs {bytes} more bytes, which the system refused", self.ty);
        }
        Ok(())
    }

    pub fn assign(&mut self, view: View<'_>) -> Result {
        self.start(view.dtype, view.shape, view.bits)?;
        self.bytes.extend_from_slice(view.bytes);
        Ok(())
    }

    /// Makes it a tensor of `i64`.
    pub fn assign_positions(&mut self, shape: &[usize], positions: impl IntoIterator<Item = usize>) -> Result {
        self.start(DType::I64, shape, None)?;
        positions.into_iter().for_each(|position| self.bytes.extend_from_slice(&(position as i64).to_ne_bytes()));
        Ok(())
    }

    /// Makes it the slices of `x` at these `positions` of an axis. Without an axis, `x` counts as one row.
    pub fn assign_slices(&mut self, x: View<'_>, axis: Option<usize>, positions: &[usize]) -> Result {
        let slices = x.slices(axis);
        let mut shape = if axis.is_some() { x.shape.to_vec() } else { vec![0] };
        shape[axis.unwrap_or(0)] = positions.len();
        self.start(x.dtype, &shape, x.bits)?;
        if slices.run_bytes > 0 {
            for block in 0..slices.blocks {
                positions.iter().for_each(|&position| self.bytes.extend_from_slice(slices.run(block, position)));
            }
        }
        Ok(())
    }
}

/// A borrowed tensor. Its bytes need not be aligned.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub dtype: DType,
    pub shape: &'a [usize],
    pub bits: Option<usize>,
    pub bytes: &'a [u8],
}

/// A tensor as `[blocks, count, run]`, where `count` is the size of one axis.
pub struct Slices<'a> {
    pub blocks: usize,
    pub count: usize,
    pub run_bytes: usize,
    bytes: &'a [u8],
}

impl<'a> Slices<'a> {
    pub fn run(&self, block: usize, position: usize) -> &'a [u8] {
        &self.bytes[(block * self.count + position) * self.run_bytes..][..self.run_bytes]
    }
}

impl<'a> View<'a> {
    pub fn ty(self) -> Type {
        Type::new(self.dtype, self.shape)
    }

    pub fn elements(self) -> usize {
        self.shape.iter().product()
    }

    pub fn to_array(self) -> Result<Array> {
        let mut array = Array::default();
        array.assign(self).map(|()| array)
    }

    /// Checks an axis that may count from the end.
    pub fn axis(self, axis: i64) -> Result<usize> {
        let rank = self.shape.len() as i64;
        if !(-rank..rank).contains(&axis) {
            fail!(Graph, "in {}: the axis is {axis}, but must be from {} to {}", self.ty(), -rank, rank - 1);
        }
        Ok(axis.rem_euclid(rank) as usize)
    }

    /// Without an axis, each element is a slice.
    pub fn slices(self, axis: Option<usize>) -> Slices<'a> {
        let (blocks, count, run) = match axis {
            Some(axis) => {
                (limits::product(&self.shape[..axis]), self.shape[axis], limits::product(&self.shape[axis + 1..]))
            }
            None => (1, self.elements(), 1),
        };
        Slices { blocks, count, run_bytes: run * self.dtype.bytes(), bytes: self.bytes }
    }

    /// Visits the exact value of each element.
    pub fn for_each(self, mut visit: impl FnMut(Number)) {
        macro_rules! each {
            ($variant:ident, $read:expr) => {
                self.bytes.as_chunks().0.iter().for_each(|&bytes| visit(Number::$variant($read(bytes).into())))
            };
        }
        fn fp8<T: Fp8>([code]: [u8; 1]) -> f32 {
            T::from_bits(code).to_f32()
        }
        match self.dtype {
            DType::F64 => each!(Float, f64::from_ne_bytes),
            DType::F32 => each!(Float, f32::from_ne_bytes),
            DType::F16 => each!(Float, f16::from_ne_bytes),
            DType::Bf16 => each!(Float, bf16::from_ne_bytes),
            DType::F143 => each!(Float, fp8::<F143>),
            DType::F152 => each!(Float, fp8::<F152>),
            DType::E4M3 => each!(Float, fp8::<E4M3>),
            DType::E5M2 => each!(Float, fp8::<E5M2>),
            DType::I64 => each!(Signed, i64::from_ne_bytes),
            DType::I32 => each!(Signed, i32::from_ne_bytes),
            DType::I16 => each!(Signed, i16::from_ne_bytes),
            DType::I8 => each!(Signed, i8::from_ne_bytes),
            DType::U64 => each!(Unsigned, u64::from_ne_bytes),
            DType::U32 => each!(Unsigned, u32::from_ne_bytes),
            DType::U16 => each!(Unsigned, u16::from_ne_bytes),
            DType::U8 | DType::Bool => each!(Unsigned, u8::from_ne_bytes),
            other => unreachable!("no model has {other}"),
        }
    }

    /// Its one element. `what` names the tensor.
    fn only(self, what: &str, fits: bool, kind: &str) -> Result<Number> {
        if !fits || self.elements() != 1 {
            fail!(Graph, "{what} must be one {kind}, but is {}", self.ty());
        }
        let mut only = Number::Signed(0);
        self.for_each(|number| only = number);
        Ok(only)
    }

    pub fn one_bool(self, what: &str) -> Result<bool> {
        Ok(!self.only(what, self.dtype == DType::Bool, "bool")?.is_zero())
    }

    pub fn one_float(self, what: &str) -> Result<f32> {
        Ok(self.only(what, self.dtype.is_float(), "float")?.to_f32())
    }

    /// It saturates.
    pub fn one_integer(self, what: &str) -> Result<i64> {
        Ok(match self.only(what, self.dtype.is_integer(), "integer")? {
            Number::Signed(integer) => integer,
            Number::Unsigned(integer) => integer.try_into().unwrap_or(i64::MAX),
            Number::Float(float) => float as i64,
        })
    }
}

/// An element of any type.
#[derive(Clone, Copy)]
pub enum Number {
    Float(f64),
    Signed(i64),
    Unsigned(u64),
}

impl Number {
    pub fn is_zero(self) -> bool {
        match self {
            Self::Float(float) => float == 0.0,
            Self::Signed(integer) => integer == 0,
            Self::Unsigned(integer) => integer == 0,
        }
    }

    pub fn to_f32(self) -> f32 {
        match self {
            Self::Float(float) => float as f32,
            Self::Signed(integer) => integer as f32,
            Self::Unsigned(integer) => integer as f32,
        }
    }

    /// A key that orders numbers of one type. The two zeros are equal, and so are all NaNs, which come last.
    pub fn rank(self) -> u64 {
        const SIGN: u64 = 1 << 63;
        match self {
            Self::Float(float) if float.is_nan() => u64::MAX,
            Self::Float(float) if float < 0.0 => !float.to_bits(),
            Self::Float(float) => float.to_bits() | SIGN,
            Self::Signed(integer) => integer as u64 ^ SIGN,
            Self::Unsigned(integer) => integer,
        }
    }
}
