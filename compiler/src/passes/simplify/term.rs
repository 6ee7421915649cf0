//! Reads a graph as a formula, so that a pattern can be written as one.
//!
//! A term is a tensor, or a number inside the expression of a map. The borders between maps are invisible.

use half::{bf16, f16};
use tilewright_codelets::expr::{Binary, Comparison, Expr, Id, Op, Unary};
use tilewright_runtime::DType;

use super::Site;
use crate::graph::{Node, Value};
use crate::ops::Primitive;
use crate::ops::view::View;

/// Exporters may have computed a constant in `f32`, or printed it with seven digits.
pub(super) fn is_near(own: f64, wanted: f64) -> bool {
    (own - wanted).abs() <= wanted.abs() * 4e-7
}

#[derive(Clone, Copy)]
pub(super) struct Term<'a> {
    site: &'a Site<'a>,
    at: At,
}

#[derive(Clone, Copy, PartialEq)]
enum At {
    Tensor(Value),
    /// A node of the expression that computes this tensor.
    Inside(Value, Id),
}

impl PartialEq for Term<'_> {
    fn eq(&self, other: &Self) -> bool {
        self.at == other.at
    }
}

impl<'a> Term<'a> {
    /// The operand of an operation on elements, which is the same whether it has been broadcast or not.
    pub fn new(site: &'a Site<'a>, value: Value) -> Self {
        Self::below_views(site, value, true)
    }

    /// The operand of any other operation.
    fn whole(site: &'a Site<'a>, value: Value) -> Self {
        Self::below_views(site, value, false)
    }

    fn below_views(site: &'a Site<'a>, mut value: Value, skips_broadcasts: bool) -> Self {
        let keeps_elements = |node: &&Node| match node.op() {
            Some(View::Broadcast) => skips_broadcasts,
            Some(View::Reshape) => site.graph.shape(node.inputs[0]) == site.graph.shape(node.outputs[0]),
            _ => false,
        };
        while let Some(view) = site.producer(value).filter(keeps_elements) {
            value = view.inputs[0];
        }
        Self { site, at: At::Tensor(value) }
    }

    /// Its tensor before any broadcast, unless it exists only inside a map.
    pub fn tensor(self) -> Option<Value> {
        if let At::Tensor(value) = self.at { Some(value) } else { None }
    }

    /// The tensor that it is, or that it is computed for.
    pub fn home(self) -> Value {
        let (At::Tensor(value) | At::Inside(value, _)) = self.at;
        value
    }

    pub fn shape(self) -> &'a [usize] {
        self.site.graph.shape(self.home())
    }

    /// The map that computes it, and its place in that one's expression.
    fn in_map(self) -> Option<(&'a Node, &'a Expr, Id)> {
        let node = self.site.producer(self.home())?;
        let Primitive::Map(expr) = node.op.primitive()? else { return None };
        let id = match self.at {
            At::Tensor(value) => expr.outputs[node.outputs.iter().position(|&output| output == value)?],
            At::Inside(_, id) => id,
        };
        Some((node, expr, id))
    }

    /// The arguments of `op`, if it is that operation on elements.
    pub fn from<const N: usize>(self, op: Op) -> Option<[Self; N]> {
        let (node, expr, id) = self.in_map().filter(|(_, expr, id)| expr.nodes[id.0].op == op)?;
        Some(expr.nodes[id.0].arguments.first_chunk()?.map(|argument| match expr.nodes[argument.0].op.input() {
            Some(input) => Self::new(self.site, node.inputs[input]),
            None => Self { at: At::Inside(self.home(), argument), ..self },
        }))
    }

    pub fn unary(self, op: Unary) -> Option<Self> {
        self.from(Op::Unary(op)).map(|[x]| x)
    }

    pub fn binary(self, op: Binary) -> Option<[Self; 2]> {
        self.from(Op::Binary(op))
    }

    /// What `find` makes of the two sides of a sum or a product, in either order.
    pub fn either<R>(self, op: Binary, find: impl Fn(Self, Self) -> Option<R>) -> Option<R> {
        let [a, b] = self.binary(op)?;
        find(a, b).or_else(|| find(b, a))
    }

    /// `x`, if it is `!x`.
    pub fn negated(self) -> Option<Self> {
        self.from(Op::Compare(Comparison::Equal)).filter(|[_, zero]| zero.is(0.0)).map(|[x, _]| x)
    }

    /// What computes it other than a map, with that one's inputs.
    pub fn primitive<const N: usize>(self) -> Option<(Primitive<'a>, [Self; N])> {
        let node = self.site.producer(self.tensor()?).filter(|node| node.outputs[0] == self.home())?;
        Some((node.op.primitive()?, node.inputs.first_chunk()?.map(|input| Self::whole(self.site, input))))
    }

    /// What it is a cast of, from one float type to another; or else itself.
    pub fn uncast(self) -> Self {
        match self.in_map().map(|(node, expr, id)| (node, &expr.nodes[id.0].op)) {
            Some((node, &Op::Input(input))) if self.site.graph.dtype(node.inputs[input]).is_float() => {
                Self::whole(self.site, node.inputs[input])
            }
            _ => self,
        }
    }

    /// What it is a reshape of; or else itself.
    pub fn unshaped(self) -> Self {
        let reshape = self.tensor().and_then(|value| self.site.producer(value));
        match reshape.filter(|node| node.op() == Some(&View::Reshape)) {
            Some(node) => Self::whole(self.site, node.inputs[0]).unshaped(),
            None => self,
        }
    }

    /// Its number, if it is one constant.
    pub fn number(self) -> Option<f64> {
        match (self.at, self.in_map().map(|(_, expr, id)| &expr.nodes[id.0].op)) {
            (At::Inside(..), Some(&Op::Constant(bits))) => Some(f32::from_bits(bits).into()),
            (At::Tensor(value), Some(&Op::Constant(bits))) if self.site.graph.dtype(value) == DType::F32 => {
                Some(f32::from_bits(bits).into())
            }
            (At::Tensor(value), _) => self.site.folder.borrow_mut().number(self.site.graph, value),
            _ => None,
        }
    }

    /// Whether it is the constant `number`, exactly or rounded to the type of its tensor.
    pub fn is(self, number: f64) -> bool {
        let rounded = match self.site.graph.dtype(self.home()) {
            DType::F16 => f16::from_f64(number).to_f64(),
            DType::Bf16 => bf16::from_f64(number).to_f64(),
            _ => number,
        };
        self.number().is_some_and(|own| is_near(own, number) || is_near(own, rounded))
    }

    /// What it is a constant multiple of, and that factor.
    pub fn unscaled(self) -> (Self, f64) {
        let product = self.either(Binary::Mul, |x, factor| Some((x, factor.number()?)));
        let quotient = || self.binary(Binary::Div).and_then(|[x, divisor]| Some((x, 1.0 / divisor.number()?)));
        product.or_else(quotient).filter(|(x, _)| x.shape() == self.shape()).unwrap_or((self, 1.0))
    }
}
