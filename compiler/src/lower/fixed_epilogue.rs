//! Recognises the epilogues that the micro-kernels apply in their registers.

use tilewright_codelets::expr::{Binary, Comparison, Expr, Id, Node, Op, Unary};
use tilewright_codelets::gemm::{Activation, Epilogue, EpilogueInput};
use tilewright_runtime::DType;

const SCALE: EpilogueInput = EpilogueInput { dtype: DType::F32, row_stride: 0, column_stride: 0 };
const BIAS: EpilogueInput = EpilogueInput { column_stride: 1, ..SCALE };

/// The [`Epilogue::Fixed`] that computes `expr` to the bit, and the order in which it takes `inputs`. Input 0 of `expr` is
/// the sums. The steps are matched from the last to the first.
pub(super) fn recognise(expr: &Expr, inputs: &[EpilogueInput], outputs: &[DType]) -> Option<(Epilogue, Vec<usize>)> {
    let (&[id], &[dtype @ (DType::F32 | DType::F16 | DType::Bf16)]) = (&expr.outputs[..], outputs) else { return None };
    let mut rest = Rest { expr, inputs, id, taken: Vec::new() };
    let activation = if dtype == DType::F32 { rest.activation() } else { None };
    let most = if activation.is_none() { rest.bound(true) } else { None };
    let mut least = if activation.is_none() { rest.bound(false) } else { None };
    // The epilogue rounds last. A ReLU commutes with that, but other bounds need not.
    let may_round = most.or(least).is_none() || dtype == DType::F32;
    if least.is_none() && activation.is_none() && rest.peel(Op::Unary(Unary::Relu)) {
        least = Some(0.0);
    }
    if may_round {
        rest.peel(Op::Round(dtype));
    }
    let addend = rest.operand(Binary::Add, |input| input != BIAS && EpilogueInput { row_stride: 0, ..input } == BIAS);
    let [scale, bias] = match rest.node() {
        Node { op: Op::MulAdd, arguments }
            if [1, 2].map(|index| rest.input(arguments[index]).map(|own| inputs[own])) == [Some(SCALE), Some(BIAS)] =>
        {
            rest.taken.extend([rest.input(arguments[2])?, rest.input(arguments[1])?]);
            rest.id = arguments[0];
            [true; 2]
        }
        _ if rest.operand(Binary::Add, |input| input == BIAS).is_some() => [false, true],
        _ => [rest.operand(Binary::Mul, |input| input == SCALE).is_some(), false],
    };
    let bounds = most.or(least).map(|_| [least.unwrap_or(f32::NEG_INFINITY), most.unwrap_or(f32::INFINITY)]);
    let epilogue =
        Epilogue::Fixed { scale, bias, addend: addend.map(|input| input.row_stride), bounds, activation, dtype };
    (rest.node().op == Op::Input(0)).then(|| (epilogue, rest.taken.into_iter().rev().collect()))
}

/// An expression whose last operations have been taken off.
struct Rest<'a> {
    expr: &'a Expr,
    inputs: &'a [EpilogueInput],
    id: Id,
    /// The inputs that those used.
    taken: Vec<usize>,
}

impl<'a> Rest<'a> {
    fn node(&self) -> &'a Node {
        &self.expr.nodes[self.id.0]
    }

    /// The index in `inputs` of the node `id`, if it is one of them.
    fn input(&self, id: Id) -> Option<usize> {
        self.expr.nodes[id.0].op.input()?.checked_sub(1)
    }

    /// Takes off the last operation if it is `op`.
    fn peel(&mut self, op: Op) -> bool {
        (self.node().op == op).then(|| self.id = self.node().arguments[0]).is_some()
    }

    /// Takes off a call of an activation.
    fn activation(&mut self) -> Option<Activation> {
        let Node { op: Op::Result(0), arguments } = self.node() else { return None };
        let Node { op: Op::Call(callee), arguments } = &self.expr.nodes[arguments[0].0] else { return None };
        Activation::of(&callee.0).inspect(|_| self.id = arguments[0])
    }

    /// Takes off a commutative operation with a suitable input.
    fn operand(&mut self, op: Binary, suits: impl Fn(EpilogueInput) -> bool) -> Option<EpilogueInput> {
        let (true, &[a, b]) = (self.node().op == Op::Binary(op), &self.node().arguments[..]) else { return None };
        let suitable = |(own, rest)| Some((self.input(own).filter(|&input| suits(self.inputs[input]))?, rest));
        let (input, rest) = [(b, a), (a, b)].into_iter().find_map(suitable)?;
        self.id = rest;
        self.taken.push(input);
        Some(self.inputs[input])
    }

    /// Takes off a constant bound, as `clamp`, `minimum` and `maximum` write it.
    fn bound(&mut self, is_upper: bool) -> Option<f32> {
        let constant = |id: Id| match self.expr.nodes[id.0].op {
            Op::Constant(bits) => Some(f32::from_bits(bits)).filter(|bound| !bound.is_nan()),
            _ => None,
        };
        let (rest, bound) = match (&self.node().op, &self.node().arguments[..]) {
            // A bound of zero is left out: given -0 and +0, these return the bound, and the epilogue returns the value.
            (&Op::Binary(op), &[rest, bound]) if op == if is_upper { Binary::Minimum } else { Binary::Maximum } => {
                (rest, constant(bound).filter(|&bound| bound != 0.0)?)
            }
            (Op::Select, &[test, bound, rest]) => {
                let test = &self.expr.nodes[test.0];
                let sides = if is_upper { [bound, rest] } else { [rest, bound] };
                (
                    rest,
                    constant(bound)
                        .filter(|_| test.op == Op::Compare(Comparison::Less) && test.arguments[..] == sides)?,
                )
            }
            _ => return None,
        };
        self.id = rest;
        Some(bound)
    }
}
