//! What matrix products and convolutions share: their operands, scales, rounding and bias.

use tilewright_codelets::expr::{Binary, Op};
use tilewright_compiler::{self as compiler, Value};
use tilewright_runtime::{DType, Element, Float, Fp8, Result};

use crate::shape::{Matmul, Shape};
use crate::tensor::handle::Handle;
use crate::tensor::scale_factor;
use crate::{Scaled, Tensor};

mod sealed {
    use super::Handle;

    pub struct Parts {
        pub elements: Handle,
        /// The exponent of their scale.
        pub scale: Option<Handle>,
    }

    pub trait Sealed {
        fn parts(self) -> Parts;
    }
}
use sealed::Parts;

/// An operand of a matrix product or a convolution: a tensor of any float type, or a [`Scaled`] one.
pub trait Factor: sealed::Sealed + Copy {
    /// Its shape.
    type Shape: Shape;

    /// The matrix product of any two float types, as `U`.
    ///
    /// An `f32` operand beside a 16-bit one is rounded to that type. Sums are taken in `f32`.
    #[track_caller]
    fn matmul_as<U: Float, R: Factor>(self, right: R) -> Tensor<U, <Self::Shape as Matmul<R::Shape>>::Output>
    where
        Self::Shape: Matmul<R::Shape>,
    {
        Product::new(self, right).matmul("matmul")
    }
}

impl<T, S> sealed::Sealed for Tensor<T, S> {
    fn parts(self) -> Parts {
        Parts { elements: self.handle, scale: None }
    }
}

impl<T: Element, S: Shape> Factor for Tensor<T, S>
where
    T::Sum: Float,
{
    type Shape = S;
}

impl<F: Fp8, S: Shape> sealed::Sealed for Scaled<F, S> {
    fn parts(self) -> Parts {
        Parts { elements: self.codes().handle, scale: Some(self.scale().handle) }
    }
}

impl<F: Fp8, S: Shape> Factor for Scaled<F, S> {
    type Shape = S;
}

/// The type that a product rounds its operands to. A bf16 holds any 8-bit float exactly.
pub(crate) fn rounding(types: [DType; 2]) -> DType {
    match types {
        [a, b] if [a, b].iter().all(|&dtype| dtype.is_fp8() || dtype == DType::Bf16) => DType::Bf16,
        [a, b] if a.is_fp8() || b.is_fp8() => DType::F32,
        [DType::F32, other] | [other, DType::F32] => other,
        [a, b] if a == b => a,
        _ => DType::F32,
    }
}

/// `left × right × scales + bias`, before it is recorded as a matrix product or a convolution.
pub(crate) struct Product {
    operands: [Handle; 2],
    scales: Vec<Handle>,
    bias: Option<Handle>,
}

impl Product {
    pub fn new(left: impl Factor, right: impl Factor) -> Self {
        let left = left.parts();
        let right = right.parts();
        let scales = left.scale.into_iter().chain(right.scale).collect();
        Self { operands: [left.elements, right.elements], scales, bias: None }
    }

    pub fn plus(self, bias: Option<Handle>) -> Self {
        Self { bias, ..self }
    }

    /// Records the product.
    ///
    /// `multiply` takes the operands, the type that they are rounded to, and the result's type. `align` shapes the
    /// bias for the sums.
    #[track_caller]
    pub fn build<U: Float, S>(
        self,
        name: &str,
        align: fn(&mut compiler::Graph, Value, Value) -> Result<Value>,
        multiply: impl FnOnce(&mut compiler::Graph, [Value; 2], DType, DType) -> Result<Value>,
    ) -> Tensor<U, S> {
        let handles: Vec<Handle> = self.operands.iter().chain(&self.scales).chain(&self.bias).copied().collect();
        Tensor::build(name, &handles, |graph, values| {
            let operands = [values[0], values[1]];
            let (scales, bias) = values[2..].split_at(self.scales.len());
            let round = rounding(operands.map(|operand| graph.dtype(operand)));
            if values.len() == 2 {
                return multiply(graph, operands, round, U::DTYPE);
            }
            let factor = (!scales.is_empty()).then(|| scale_factor(graph, scales)).transpose()?;
            let sums = multiply(graph, operands, round, DType::F32)?;
            let bias = bias
                .first()
                .map(|&bias| graph.cast(bias, DType::F32).and_then(|bias| align(graph, bias, sums)))
                .transpose()?;
            let op = match (factor, bias) {
                (Some(_), Some(_)) => Op::MulAdd,
                (Some(_), None) => Op::Binary(Binary::Mul),
                _ => Op::Binary(Binary::Add),
            };
            let inputs: Vec<Value> = [sums].into_iter().chain(factor).chain(bias).collect();
            graph.map_one(&inputs, U::DTYPE, |builder, inputs| builder.push(op, inputs))
        })
    }

    /// Records it as a matrix product. The left side may be a vector.
    #[track_caller]
    pub fn matmul<U: Float, S>(self, name: &str) -> Tensor<U, S> {
        self.build(
            name,
            |_, bias, _| Ok(bias),
            |graph, [left, right], round, dtype| {
                if graph.shape(left).len() != 1 || graph.shape(right).len() < 2 {
                    return graph.matmul(left, right, round, dtype);
                }
                let row = graph.unsqueeze(left, &[0])?;
                let product = graph.matmul(row, right, round, dtype)?;
                let mut shape = graph.shape(product).to_vec();
                shape.remove(shape.len() - 2);
                graph.reshape(product, &shape)
            },
        )
    }
}
