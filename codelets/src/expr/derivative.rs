//! Reverse-mode derivatives of expressions.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E};

use super::{Binary, Builder, Callee, Comparison, Expr, Id, Node, Op, Unary};

/// A gradient that counts only where its guard holds. Elsewhere it may be NaN, so it is masked and not multiplied.
#[derive(Clone, Copy)]
struct Adjoint {
    value: Id,
    guard: Option<Id>,
}

/// The gradient of each of `inputs` that `wanted` marks, or `None` where it is structurally zero.
///
/// `outputs` are the stored results, which spare computing them again, and `seeds` are their gradients.
pub fn gradient(
    builder: &mut Builder,
    expr: &Expr,
    inputs: &[Id],
    wanted: &[bool],
    outputs: &[Id],
    seeds: &[Option<Id>],
) -> Vec<Option<Id>> {
    let mut flat = Builder::default();
    let own_input = |(index, &input): (usize, &Id)| match builder.is_integer(input) {
        true => flat.push(Op::Integer(super::IntegerOp::Input(index)), &[]),
        false => flat.push(Op::Input(index), &[]),
    };
    let own_inputs: Vec<Id> = inputs.iter().enumerate().map(own_input).collect();
    let flat_outputs = flat.inline_calls(expr, &own_inputs, &|function| function.derivative.is_none());
    let expr = flat.finish(&flat_outputs);

    let mut values = Vec::<Id>::new();
    let varies = expr.varying(wanted);
    for (index, node) in expr.nodes.iter().enumerate() {
        let arguments: Vec<Id> = node.arguments.iter().map(|argument| values[argument.0]).collect();
        // A stored result may be rounded, so it stands in only where nothing else is computed from it.
        let is_last = || !expr.nodes.iter().any(|user| user.arguments.contains(&Id(index)));
        let stored = expr.outputs.iter().position(|output| output.0 == index).filter(|_| is_last());
        values.push(match (node.op.input(), stored) {
            (Some(input), _) => inputs[input],
            (None, Some(output)) => outputs[output],
            (None, None) => builder.push(node.op.clone(), &arguments),
        });
    }

    let mut sweep = Sweep { builder, values, varies, adjoints: vec![None; expr.nodes.len()] };
    for (&output, seed) in expr.outputs.iter().zip(seeds) {
        if let Some(value) = *seed {
            sweep.add(output, Adjoint { value, guard: None });
        }
    }
    let mut gradients = vec![None; inputs.len()];
    for (index, node) in expr.nodes.iter().enumerate().rev() {
        match (&node.op, sweep.adjoints[index]) {
            (Op::Call(callee), _) => sweep.through_call(&expr, Id(index), callee),
            (Op::Input(input), Some(adjoint)) => gradients[*input] = Some(sweep.masked(adjoint)),
            (_, Some(adjoint)) => sweep.through(node, sweep.values[index], adjoint),
            (_, None) => {}
        }
    }
    gradients
}

/// If `expr` is one call of a codelet that has a generated gradient, the gradient of each of `inputs` from a call of
/// that. It reads all inputs, and is faster than what [`gradient`] gives, since it is compiled.
pub fn generated_gradient(
    builder: &mut Builder,
    expr: &Expr,
    inputs: &[Id],
    seeds: &[Option<Id>],
) -> Option<Vec<Option<Id>>> {
    let (nodes, results) = expr.nodes.split_at_checked(expr.nodes.len().checked_sub(seeds.len())?)?;
    let [leaves @ .., Node { op: Op::Call(Callee(function)), arguments }] = nodes else { return None };
    let is_result =
        |(index, node): (usize, &Node)| node.op == Op::Result(index) && expr.outputs[index].0 == nodes.len() + index;
    if function.body.outputs.len() != seeds.len() || !results.iter().enumerate().all(is_result) {
        return None;
    }
    // A result without a gradient must add nothing, even where its slope is infinite.
    let seeds: Vec<Id> = seeds.iter().copied().collect::<Option<_>>()?;
    let leaf = |node: &Node| match node.op {
        Op::Input(input) => Some(inputs[input]),
        Op::Constant(_) => Some(builder.push(node.op.clone(), &[])),
        _ => None,
    };
    let values: Vec<Id> = leaves.iter().map(leaf).collect::<Option<_>>()?;
    let passed = Vec::from_iter(arguments.iter().map(|argument| values[argument.0]).chain(seeds));
    let mut gradients = vec![None; inputs.len()];
    for (argument, part) in arguments.iter().zip(builder.call(function.generated?(), &passed)) {
        if let Op::Input(input) = leaves[argument.0].op {
            gradients[input] =
                Some(gradients[input].map_or(part, |earlier| builder.binary(Binary::Add, earlier, part)));
        }
    }
    Some(gradients)
}

struct Sweep<'a> {
    builder: &'a mut Builder,
    /// For each node of the expression, its value in the builder.
    values: Vec<Id>,
    varies: Vec<bool>,
    adjoints: Vec<Option<Adjoint>>,
}

impl Sweep<'_> {
    fn masked(&mut self, Adjoint { value, guard }: Adjoint) -> Id {
        let zero = self.builder.constant(0.0);
        guard.map_or(value, |guard| self.builder.select(guard, value, zero))
    }

    fn either_guard(&mut self, a: Option<Id>, b: Option<Id>) -> Option<Id> {
        if a == b { a } else { Some(self.builder.either(a?, b?)) }
    }

    fn add(&mut self, node: Id, new: Adjoint) {
        if !self.varies[node.0] {
            return;
        }
        self.adjoints[node.0] = Some(match self.adjoints[node.0] {
            None => new,
            Some(old) => {
                let (a, b) =
                    if old.guard == new.guard { (old.value, new.value) } else { (self.masked(old), self.masked(new)) };
                Adjoint {
                    value: self.builder.binary(Binary::Add, a, b),
                    guard: self.either_guard(old.guard, new.guard),
                }
            }
        });
    }

    fn add_where(&mut self, node: Id, condition: Id, adjoint: Adjoint) {
        let guard = adjoint.guard.map_or(condition, |guard| self.builder.both(guard, condition));
        self.add(node, Adjoint { guard: Some(guard), ..adjoint });
    }

    fn branch(&mut self, condition: Id, [taken, other]: [Id; 2], adjoint: Adjoint) {
        let otherwise = self.builder.not(condition);
        self.add_where(taken, condition, adjoint);
        self.add_where(other, otherwise, adjoint);
    }

    fn through_call(&mut self, expr: &Expr, call: Id, Callee(function): &Callee) {
        let mut seeds = vec![None; function.body.outputs.len()];
        for (node, adjoint) in expr.nodes.iter().zip(&self.adjoints) {
            if let Op::Result(output) = &node.op
                && node.arguments[..] == [call]
            {
                seeds[*output] = *adjoint;
            }
        }
        let guards = seeds.iter().flatten().map(|seed| seed.guard);
        let (Some(derivative), Some(guard)) = (function.derivative, guards.reduce(|a, b| self.either_guard(a, b)))
        else {
            return;
        };
        let inputs = &expr.nodes[call.0].arguments;
        let mut arguments: Vec<Id> = inputs.iter().map(|input| self.values[input.0]).collect();
        for seed in seeds {
            arguments.push(match seed {
                Some(seed) => self.masked(seed),
                None => self.builder.constant(0.0),
            });
        }
        for (&input, value) in inputs.iter().zip(self.builder.call(derivative(), &arguments)) {
            self.add(input, Adjoint { value, guard });
        }
    }

    fn through(&mut self, node: &Node, result: Id, adjoint: Adjoint) {
        let arguments = &node.arguments;
        let values: Vec<Id> = arguments.iter().map(|argument| self.values[argument.0]).collect();
        let builder = &mut *self.builder;
        let seed = adjoint.value;
        let parts = match node.op {
            Op::Select => return self.branch(values[0], [arguments[1], arguments[2]], adjoint),
            Op::Binary(op @ (Binary::Max | Binary::Min)) => {
                let (low, high) = if op == Binary::Max { (values[1], values[0]) } else { (values[0], values[1]) };
                let wins = builder.compare(Comparison::Less, low, high);
                let other_is_number = builder.compare(Comparison::Equal, values[1], values[1]);
                let other_is_nan = builder.not(other_is_number);
                let first = builder.either(wins, other_is_nan);
                return self.branch(first, [arguments[0], arguments[1]], adjoint);
            }
            Op::Unary(Unary::Floor | Unary::RoundEven) => vec![],
            Op::Unary(op) => vec![unary_rule(builder, op, values[0], result, seed)],
            Op::Binary(Binary::Pow) if self.varies[arguments[1].0] => {
                let [x, z] = [values[0], values[1]];
                let [_, of_exponent] = binary_rule(builder, Binary::Pow, [x, z], result, seed);
                vec![base_rule(builder, x, z, seed), of_exponent]
            }
            Op::Binary(op) => binary_rule(builder, op, [values[0], values[1]], result, seed).to_vec(),
            Op::MulAdd => {
                let [first, second] = binary_rule(builder, Binary::Mul, [values[0], values[1]], result, seed);
                vec![first, second, seed]
            }
            Op::Round(_) | Op::RoundAtRandom(_) => vec![seed],
            // `through_call` handles a call together with its results. The other operations have no derivative.
            _ => vec![],
        };
        arguments.iter().zip(parts).for_each(|(&argument, value)| self.add(argument, Adjoint { value, ..adjoint }));
    }
}

/// Builds the nodes of a formula that is written in prefix form, with parentheses.
macro_rules! formula {
    ($b:ident, (if $condition:tt $then:tt $otherwise:tt)) => {{
        let parts = [formula!($b, $condition), formula!($b, $then), formula!($b, $otherwise)];
        $b.select(parts[0], parts[1], parts[2])
    }};
    ($b:ident, ($x:tt is $op:ident $y:tt)) => {{
        let x = formula!($b, $x);
        let y = formula!($b, $y);
        $b.compare(Comparison::$op, x, y)
    }};
    ($b:ident, ($op:ident $x:tt $y:tt)) => {{
        let x = formula!($b, $x);
        let y = formula!($b, $y);
        $b.binary(Binary::$op, x, y)
    }};
    ($b:ident, ($op:ident $x:tt)) => {{
        let x = formula!($b, $x);
        $b.unary(Unary::$op, x)
    }};
    ($b:ident, {$constant:expr}) => {
        $b.constant($constant)
    };
    ($b:ident, $constant:literal) => {
        $b.constant($constant)
    };
    ($b:ident, $node:ident) => {
        $node
    };
}

/// The gradient of `x`, where `y = op(x)` has the gradient `g`.
fn unary_rule(b: &mut Builder, op: Unary, x: Id, y: Id, g: Id) -> Id {
    match op {
        Unary::Neg => formula!(b, (Neg g)),
        Unary::Abs => formula!(b, (if (0.0 is Less x) g (if (x is Less 0.0) (Neg g) 0.0))),
        Unary::Sqrt => formula!(b, (Div g (Add y y))),
        Unary::Exp => formula!(b, (Mul g y)),
        Unary::Ln => formula!(b, (Div g x)),
        Unary::Log2 => formula!(b, (Div (Mul g {LOG2_E}) x)),
        Unary::Ln1p => formula!(b, (Div g (Add x 1.0))),
        Unary::Tanh => formula!(b, (Mul g (Sub 1.0 (Mul y y)))),
        Unary::Sigmoid => formula!(b, (Mul g (Mul y (Sub 1.0 y)))),
        Unary::Erf => formula!(b, (Mul g (Mul {FRAC_2_SQRT_PI} (Exp (Neg (Mul x x)))))),
        Unary::Sin => formula!(b, (Mul g (Cos x))),
        Unary::Atan => formula!(b, (Div g (Add 1.0 (Mul x x)))),
        Unary::Cos => formula!(b, (Neg (Mul g (Sin x)))),
        Unary::Relu => formula!(b, (if (y is LessEqual 0.0) 0.0 g)),
        Unary::Floor | Unary::RoundEven => formula!(b, 0.0),
    }
}

/// The gradient of `x`, where `x^z` has the gradient `g` and `z` varies too.
///
/// At `z = 0` it is zero, but still changes with `z`. So a constant replaces it only where `1 / x` is not finite.
fn base_rule(b: &mut Builder, x: Id, z: Id, g: Id) -> Id {
    let has_no_reciprocal = formula!(b, (({f32::MIN_POSITIVE} is LessEqual (Abs x)) is Equal 0.0));
    formula!(b, (if (Min (z is Equal 0.0) has_no_reciprocal) 0.0 (Mul g (Mul z (Pow x (Sub z 1.0))))))
}

/// The gradients of `x` and `z`, where `y = op(x, z)` has the gradient `g`. Ties share it, as in PyTorch.
fn binary_rule(b: &mut Builder, op: Binary, [x, z]: [Id; 2], y: Id, g: Id) -> [Id; 2] {
    let share =
        |b: &mut Builder, low: Id, high: Id| formula!(b, (if (x is Equal z) (Mul g 0.5) (if (high is Less low) 0.0 g)));
    match op {
        Binary::Add => [g, g],
        Binary::Sub => [g, formula!(b, (Neg g))],
        Binary::Mul => [formula!(b, (Mul g z)), formula!(b, (Mul g x))],
        Binary::Div => [formula!(b, (Div g z)), formula!(b, (Neg (Mul (Div g z) (Div x z))))],
        Binary::Pow => [
            formula!(b, (if (z is Equal 0.0) 0.0 (Mul g (Mul z (Pow x (Sub z 1.0)))))),
            formula!(b, (if (Min (x is Equal 0.0) (0.0 is LessEqual z)) 0.0 (Mul g (Mul y (Ln x))))),
        ],
        Binary::Maximum | Binary::Max => [share(b, z, x), share(b, x, z)],
        Binary::Minimum | Binary::Min => [share(b, x, z), share(b, z, x)],
    }
}
