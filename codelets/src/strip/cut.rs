//! Cuts an expression into the codelets that a generated crate has for it.
//!
//! Most expressions become one. A cut falls between what all strips share and the rest, between floats and integers, and
//! between two long functions of which one waits for the other. A CPU overlaps those only in loops of their own.

use std::collections::BTreeSet;

use tilewright_runtime::DType;

use super::Program;
use super::allocate::{Listing, Step, Value};
use super::printed::Printed;
use super::program::{Action, Indices};
use super::simplify::simplified;
use crate::expr::{Binary, Builder, Expr, Id, IntegerOp, Node, Op, ops::Cost};

/// Which codelet of an expression computes a node. They run in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Piece {
    is_for_each_strip: bool,
    /// Even for integers, and odd for floats.
    position: usize,
}

impl Program {
    /// As [`new`](Self::new), but it only calls codelets. Each is given by its index in `codelets`, which gains the
    /// bodies that it lacks. A body has only operations on floats, or only those of [`IntegerOp`].
    pub fn printed(expr: &Expr, inputs: &[(DType, bool)], outputs: &[DType], codelets: &mut Vec<Expr>) -> Self {
        let expr = simplified(expr, inputs, outputs, |_| true);
        let mut listing =
            Listing { outputs: expr.outputs.iter().map(|output| output.0).collect(), ..Listing::default() };
        for (index, Node { op, arguments }) in expr.nodes.iter().enumerate() {
            let from_arguments = || arguments.iter().all(|argument| listing.values[argument.0].is_uniform);
            let is_uniform = op.input().map_or_else(from_arguments, |input| inputs[input].1);
            listing.values.push(Value { is_integer: op.gives_integer(), is_uniform });
            let load = |action| Step { action, arguments: Indices::new(), results: Indices::from_slice(&[index]) };
            listing.steps.extend(Action::loading(op).map(load));
        }
        let pieces = assign(&expr, &listing.values);
        for piece in BTreeSet::from_iter(pieces.iter().flatten().copied()) {
            listing.steps.push(extract(&expr, &pieces, piece, codelets));
        }
        let mut program = listing.allocate();
        // Only a program with a register of integers keeps its floats in their registers, as a codelet of integers needs.
        if expr.has(&|op| matches!(op, Op::Integer(_))) {
            program.integers = program.integers.max(1);
        }
        program
    }
}

/// Each codelet that needs a constant has its own copy.
fn is_constant(op: &Op) -> bool {
    matches!(op, Op::Constant(_) | Op::Integer(IntegerOp::Constant(_)))
}

/// The earliest piece for each node. Inputs have none, and constants have one only if they are outputs.
fn assign(expr: &Expr, values: &[Value]) -> Vec<Option<Piece>> {
    let mut pieces = Vec::<Option<Piece>>::new();
    // Whether a node is a long function, or waits for one in its own piece.
    let mut is_late = Vec::new();
    for (index, Node { op, arguments }) in expr.nodes.iter().enumerate() {
        if op.input().is_some() || is_constant(op) && !expr.outputs.contains(&Id(index)) {
            pieces.push(None);
            is_late.push(false);
            continue;
        }
        let first = Piece { is_for_each_strip: !values[index].is_uniform, position: 0 };
        let mut piece = arguments.iter().filter_map(|argument| pieces[argument.0]).fold(first, Piece::max);
        let takes_floats = !matches!(op, Op::Integer(_));
        piece.position += usize::from((piece.position % 2 == 1) != takes_floats);
        let is_long = matches!(op, Op::Unary(op) if op.cost() == Cost::Long) || *op == Op::Binary(Binary::Pow);
        let waits = arguments.iter().any(|argument| pieces[argument.0] == Some(piece) && is_late[argument.0]);
        piece.position += if is_long && waits { 2 } else { 0 };
        pieces.push(Some(piece));
        is_late.push(is_long || waits);
    }
    pieces
}

/// The call of the codelet for one piece.
fn extract(expr: &Expr, pieces: &[Option<Piece>], piece: Piece, codelets: &mut Vec<Expr>) -> Step {
    let is_own = |index: &usize| pieces[*index] == Some(piece);
    let mut builder = Builder::default();
    let mut copies = vec![None; expr.nodes.len()];
    let mut arguments = Indices::new();
    for index in (0..expr.nodes.len()).filter(is_own) {
        let mut copy = |&Id(argument): &Id| {
            *copies[argument].get_or_insert_with(|| {
                let op = &expr.nodes[argument].op;
                if is_constant(op) {
                    return builder.push(op.clone(), &[]);
                }
                arguments.push(argument);
                builder.input(arguments.len() - 1, if op.gives_integer() { DType::I64 } else { DType::F32 })
            })
        };
        let node = &expr.nodes[index];
        let own = Vec::from_iter(node.arguments.iter().map(&mut copy));
        copies[index] = Some(builder.push(node.op.clone(), &own));
    }

    let foreign = expr.nodes.iter().enumerate().filter(|(index, _)| !is_own(index));
    let needed = foreign.flat_map(|(_, node)| &node.arguments).chain(&expr.outputs);
    let results = Indices::from_iter(BTreeSet::from_iter(needed.map(|id| id.0).filter(is_own)));
    let body = builder.finish(&Vec::from_iter(results.iter().filter_map(|&result| copies[result])));
    let index = codelets.iter().position(|known| known.is_same_as(&body)).unwrap_or_else(|| {
        codelets.push(body);
        codelets.len() - 1
    });
    Step { action: Action::Printed(Printed::unlinked(index)), arguments, results }
}
