//! Tensors whose element type the flags decide.

use tilewright::prelude::*;

use super::flags::Format;
use super::layer::Storage;
use crate::data::{FloatType, narrowed, widened};

pub type Any<T> = Tensor<T, AnyShape>;

#[derive(Clone, Copy)]
pub enum ConvTensor {
    Float(Any<f32>),
    Half(Any<f16>),
    Bfloat16(Any<bf16>),
    F143(Scaled<F143, AnyShape>, i32),
    F152(Scaled<F152, AnyShape>, i32),
}

/// Runs `$body` with `$factor` as the tensor, scale included.
macro_rules! with_factor {
    ($operand:expr, |$factor:ident| $body:expr) => {
        match $operand {
            ConvTensor::Float($factor) => $body,
            ConvTensor::Half($factor) => $body,
            ConvTensor::Bfloat16($factor) => $body,
            ConvTensor::F143($factor, _) => $body,
            ConvTensor::F152($factor, _) => $body,
        }
    };
}
pub(crate) use with_factor;

fn stored<T: Element>(graph: &Graph, name: &str, shape: &[usize], is_constant: bool) -> (Any<T>, Step) {
    if is_constant {
        return (graph.variable_with_shape(name, shape, Init::zeros()), Step::sequence([]));
    }
    let input = graph.input_with_shape(name, shape);
    (input, upload(input))
}

impl ConvTensor {
    /// The operand and the step that uploads it. A constant is a variable that no program assigns.
    pub fn new(graph: &Graph, name: &str, shape: &[usize], storage: Storage, is_constant: bool) -> (Self, Step) {
        macro_rules! make {
            (|$tensor:ident| $operand:expr) => {{
                let ($tensor, step) = stored(graph, name, shape, is_constant);
                ($operand, step)
            }};
        }
        let scale = |exponent: i32| graph.variable(&format!("{name}.scale"), [exponent]);
        match storage {
            Storage::Float(FloatType::Float) => make!(|tensor| Self::Float(tensor)),
            Storage::Float(FloatType::Half) => make!(|tensor| Self::Half(tensor)),
            Storage::Float(FloatType::Bfloat16) => make!(|tensor| Self::Bfloat16(tensor)),
            Storage::Quarter(Format::F143, exponent) => {
                make!(|codes| Self::F143(Scaled::new(codes, scale(exponent)), exponent))
            }
            Storage::Quarter(Format::F152, exponent) => {
                make!(|codes| Self::F152(Scaled::new(codes, scale(exponent)), exponent))
            }
        }
    }

    pub fn reshaped(self, shape: &[usize]) -> Self {
        match self {
            Self::Float(tensor) => Self::Float(tensor.reshape_to(shape)),
            Self::Half(tensor) => Self::Half(tensor.reshape_to(shape)),
            Self::Bfloat16(tensor) => Self::Bfloat16(tensor.reshape_to(shape)),
            Self::F143(own, exponent) => Self::F143(Scaled::new(own.codes().reshape_to(shape), own.scale()), exponent),
            Self::F152(own, exponent) => Self::F152(Scaled::new(own.codes().reshape_to(shape), own.scale()), exponent),
        }
    }

    pub fn widened(self) -> Any<f32> {
        match self {
            Self::Float(tensor) => tensor,
            Self::Half(tensor) => tensor.cast(),
            Self::Bfloat16(tensor) => tensor.cast(),
            Self::F143(scaled, _) => scaled.decode(),
            Self::F152(scaled, _) => scaled.decode(),
        }
    }

    /// Writes `values`, and gives what they were rounded to.
    pub fn write(self, session: &mut Session, values: &[f32]) -> Result<Vec<f32>> {
        fn floats<T: Float>(session: &mut Session, tensor: Any<T>, values: &[f32]) -> Result<Vec<f32>> {
            let values = narrowed::<T>(values);
            session.write(tensor, &values).map(|()| widened(&values))
        }
        fn codes<F: Fp8>(session: &mut Session, tensor: Any<F>, exponent: i32, values: &[f32]) -> Result<Vec<f32>> {
            let scale = 2f32.powi(exponent);
            let codes: Vec<F> = values.iter().map(|value| F::from_f32(value / scale, Overflow::Saturate)).collect();
            session.write(tensor, &codes).map(|()| codes.iter().map(|code| code.to_f32() * scale).collect())
        }
        match self {
            Self::Float(tensor) => floats(session, tensor, values),
            Self::Half(tensor) => floats(session, tensor, values),
            Self::Bfloat16(tensor) => floats(session, tensor, values),
            Self::F143(scaled, exponent) => codes(session, scaled.codes(), exponent, values),
            Self::F152(scaled, exponent) => codes(session, scaled.codes(), exponent, values),
        }
    }
}
