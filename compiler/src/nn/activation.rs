//! The activation functions of recurrent cells.

use tilewright_codelets::expr::{Builder, Id, Op, Unary};
use tilewright_codelets::{element::Traced, library};
use tilewright_runtime::{DType, Result};

use crate::{Graph, Value};

/// A function that a cell can apply. The ONNX importer has its own, which take parameters and clip their input.
pub trait Activate {
    /// Adds the nodes that apply it to `value`, which is `f32` of `[batch, hidden]`.
    fn activate(&self, graph: &mut Graph, value: Value) -> Result<Value>;
}

/// The function of a gate or of a candidate state.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + exp(-x))`.
    Sigmoid,
    /// `max(x, 0)`.
    Relu,
    /// `0.2 x + 0.5`, held between 0 and 1.
    HardSigmoid,
    /// `x (1 + erf(x / sqrt(2))) / 2`.
    Gelu,
    /// GELU's approximation by `tanh`.
    GeluTanh,
    /// `x sigmoid(x)`.
    Silu,
    /// The softmax over the hidden units.
    Softmax,
}

// `Activation` is released to users, and this trait is not.
#[doc(hidden)]
impl Activate for Activation {
    fn activate(&self, graph: &mut Graph, value: Value) -> Result<Value> {
        let formula: fn(&mut Builder, Id) -> Id = match self {
            Self::Softmax => return graph.softmax(value, graph.shape(value).len() - 1, false),
            Self::Tanh => |builder, x| builder.unary(Unary::Tanh, x),
            Self::Relu => |builder, x| builder.unary(Unary::Relu, x),
            Self::Sigmoid => |builder, x| builder.unary(Unary::Sigmoid, x),
            Self::HardSigmoid => |builder, x| {
                let slope = builder.constant(0.2);
                let middle = builder.constant(0.5);
                let line = builder.push(Op::MulAdd, &[x, slope, middle]);
                builder.clamp(line, 0.0, 1.0)
            },
            Self::Gelu => |builder, x| Traced::run(builder, [x], |[x]| [library::gelu(x)])[0],
            Self::GeluTanh => |builder, x| Traced::run(builder, [x], |[x]| [library::gelu_tanh(x)])[0],
            Self::Silu => |builder, x| Traced::run(builder, [x], |[x]| [library::silu(x)])[0],
        };
        graph.map_one(&[value], DType::F32, |builder, x| formula(builder, x[0]))
    }
}
