//! Lowers the map that was fused with an integer product to that product's [`IntegerEpilogue`].
//!
//! The operations that follow the sums one after another become stages in registers, with the bits of the map. What
//! remains of the expression is the tail.

use std::{ops::Range, sync::Arc};

use tilewright_codelets::expr::{self, Binary, Builder, Expr, Id, IntegerOp, Op, Unary};
use tilewright_codelets::gemm::EpilogueInput;
use tilewright_codelets::gemm::integer::{Correction, IntegerEpilogue, MAX_INPUTS, Side, Stage, Store};
use tilewright_codelets::strip::Program;
use tilewright_runtime::{DType, Operand, Region, Result};

use super::epilogue::{Operands, on_sums};
use super::{BufferView, Lowering, Task, write};
use crate::graph::Node;

/// As [`ProductResults`](super::ProductResults), for an integer product.
pub struct IntegerResults<'a> {
    pub epilogue: Arc<IntegerEpilogue>,
    operands: Operands<'a>,
    scratch: Region,
}

impl<'a> IntegerResults<'a> {
    /// Gives the results of `node` memory that is dense in `order`.
    pub fn new(lowering: &mut Lowering<'_>, node: &'a Node, order: &[usize]) -> Self {
        let (epilogue, operands) = Self::fused(lowering, node, order).unwrap_or_else(|| {
            let epilogue = plain(Vec::new(), vec![lowering.graph.dtype(node.outputs[0])]);
            (epilogue, Operands::of_sums(lowering, node, order))
        });
        let bytes = if let Store::Tail(program) = &epilogue.store { program.scratch_bytes() } else { 0 };
        Self { epilogue: Arc::new(epilogue), operands, scratch: Region::contiguous(lowering.scratch(), 0..bytes) }
    }

    fn fused(lowering: &mut Lowering<'_>, node: &'a Node, order: &[usize]) -> Option<(IntegerEpilogue, Operands<'a>)> {
        let map = node.epilogue.as_deref().filter(|map| map.inputs.len() <= MAX_INPUTS)?;
        let graph = lowering.graph;
        let sums = node.outputs[0];
        let others = map.inputs.iter().filter(|&&input| input != sums);
        let inputs: Vec<_> =
            others.map(|&input| as_matrix(lowering, lowering.view_of(input).clone(), order)).collect::<Option<_>>()?;
        let described = Vec::from_iter(inputs.iter().map(|(_, input)| *input));
        let expr = on_sums(graph, node, graph.dtype(sums), &described);
        let dtypes = map.outputs.iter().map(|&output| graph.dtype(output)).collect();
        let at = Id(expr.nodes.iter().position(|node| node.op.input() == Some(0))?);
        let epilogue = Chain { expr: &expr, at, epilogue: plain(described, dtypes) }.follow(lowering)?;
        Some((epilogue, Operands::of_map(lowering, node, inputs, order)))
    }

    /// The operands of the epilogue, for a block of the result.
    pub fn operands(&self, rows: &Range<usize>, columns: &Range<usize>) -> impl Iterator<Item = Operand> {
        self.operands.of_block(rows, columns).chain([write(self.scratch)])
    }

    /// Adds the product's task, and then the map's if the epilogue does not apply it.
    pub fn close(self, lowering: &mut Lowering<'_>, task: Task) -> Result {
        self.operands.close(lowering, task)
    }
}

/// An epilogue that stores the sums as they are.
fn plain(inputs: Vec<EpilogueInput>, outputs: Vec<DType>) -> IntegerEpilogue {
    let (initial, corrections, converts, stages) = Default::default();
    IntegerEpilogue { inputs, outputs, initial, corrections, converts, stages, store: Store::Words }
}

/// An input as a matrix. One number for each sample of a convolution is first repeated for its pixels.
fn as_matrix(
    lowering: &mut Lowering<'_>,
    mut view: BufferView,
    order: &[usize],
) -> Option<(BufferView, EpilogueInput)> {
    let (&column_axis, row_axes) = order.split_last()?;
    let column_stride = view.merged_stride(&[column_axis])?;
    if column_stride == 0 && view.merged_stride(row_axes).is_none() {
        view = lowering.copy(&view.sliced(column_axis, &(0..1)), order, view.dtype);
    }
    let input = EpilogueInput { dtype: view.dtype, row_stride: view.merged_stride(row_axes)?, column_stride };
    Some((view, input))
}

/// Walks from the sums towards the result.
struct Chain<'a> {
    expr: &'a Expr,
    /// The node that `epilogue` has computed so far.
    at: Id,
    epilogue: IntegerEpilogue,
}

impl<'a> Chain<'a> {
    /// None if the tail would have to start from integers.
    fn follow(mut self, lowering: &Lowering<'_>) -> Option<IntegerEpilogue> {
        while self.correct().is_some() {}
        if let Some((next, _)) = self.user_of(self.at).filter(|(_, node)| node.op == TO_FLOAT) {
            self.at = next;
            self.epilogue.converts = true;
        }
        let is_integer = self.node(self.at).op.gives_integer();
        while !is_integer && let Some((next, stage)) = self.stage() {
            self.at = next;
            self.epilogue.stages.push(stage);
        }

        let word = if is_integer { DType::I32 } else { DType::F32 };
        let codes = self.user_of(self.at).filter(|(_, node)| node.op == TO_CODES).map(|(next, _)| next);
        self.epilogue.store = match (&self.expr.outputs[..], &self.epilogue.outputs[..], self.rounding()) {
            (&[output], &[dtype], _) if output == self.at && dtype == word => Store::Words,
            (&[output], [DType::U8], Some(zero)) if codes == Some(output) => {
                self.epilogue.stages.truncate(self.epilogue.stages.len() - 2);
                Store::Codes(zero)
            }
            _ if is_integer => return None,
            _ => Store::Tail(Arc::new(self.tail(lowering))),
        };
        Some(self.epilogue)
    }

    fn node(&self, id: Id) -> &'a expr::Node {
        &self.expr.nodes[id.0]
    }

    /// The node that reads `id`, if nothing else needs that.
    fn user_of(&self, id: Id) -> Option<(Id, &'a expr::Node)> {
        let nodes = (0..).map(Id).zip(&self.expr.nodes);
        let mut uses = nodes.flat_map(|user| user.1.arguments.iter().filter(move |&&own| own == id).map(move |_| user));
        uses.next().filter(|_| uses.next().is_none() && !self.expr.outputs.contains(&id))
    }

    /// The argument of a commutative `node` that is not the chain.
    fn other(&self, node: &expr::Node) -> Id {
        node.arguments[usize::from(node.arguments[0] == self.at)]
    }

    /// How `id` varies over the result, if it is a constant or an input of `dtype`.
    fn side(&self, id: Id, dtype: DType) -> Option<Side> {
        if let Op::Constant(bits) = self.node(id).op {
            return Some(Side::Number(f32::from_bits(bits)));
        }
        let index = self.node(id).op.input()?.checked_sub(1)?;
        match self.epilogue.inputs[index] {
            input if input.dtype != dtype => None,
            EpilogueInput { column_stride: 0, .. } => Some(Side::Rows(index)),
            EpilogueInput { column_stride: 1, row_stride: 0, .. } => Some(Side::Columns(index)),
            EpilogueInput { column_stride: 1, .. } => Some(Side::Matrix(index)),
            _ => None,
        }
    }

    fn number(&self, id: Id) -> Option<f32> {
        if let Side::Number(number) = self.side(id, DType::F32)? { Some(number) } else { None }
    }

    /// Takes the next node if it adds integers to the sums.
    fn correct(&mut self) -> Option<()> {
        let of_integers = |op: Binary| Op::Integer(IntegerOp::Binary(op, DType::I32));
        let (next, sum) = self.user_of(self.at).filter(|(_, node)| node.op == of_integers(Binary::Add))?;
        let addend = self.other(sum);
        let factors =
            if self.node(addend).op == of_integers(Binary::Mul) { &self.node(addend).arguments[..] } else { &[addend] };
        let columns =
            if let Side::Columns(input) = self.side(*factors.last()?, DType::I32)? { input } else { return None };
        let rows = match *factors {
            [rows, _] => match self.side(rows, DType::I32).or_else(|| self.side(rows, DType::U8))? {
                Side::Rows(input) => Some(input),
                _ => return None,
            },
            _ => None,
        };
        let is_same_in_all_rows = rows.is_none_or(|input| self.epilogue.inputs[input].row_stride == 0);
        match self.epilogue.initial {
            None if is_same_in_all_rows => self.epilogue.initial = Some(Correction { columns, rows }),
            _ => self.epilogue.corrections.push(Correction { columns, rows }),
        }
        self.at = next;
        Some(())
    }

    /// The stage that comes next, after the node that it computes.
    fn stage(&self) -> Option<(Id, Stage)> {
        let (next, node) = self.user_of(self.at)?;
        let is_first = node.arguments[0] == self.at;
        // A bound of zero is left out: given -0 and +0, these return the bound, and a stage returns the value.
        let bound = || self.number(self.other(node)).filter(|bound| *bound != 0.0 && !bound.is_nan());
        let stage = match node.op {
            Op::Binary(Binary::Add) => {
                self.side(self.other(node), DType::F32).map(Stage::Add).or_else(|| self.codes(self.other(node)))?
            }
            Op::Binary(Binary::Sub) if is_first => Stage::Add(Side::Number(-self.number(node.arguments[1])?)),
            Op::Binary(Binary::Mul) => Stage::Mul(self.side(self.other(node), DType::F32)?),
            Op::Binary(Binary::Maximum) => Stage::AtLeast(bound()?),
            Op::Binary(Binary::Minimum) => Stage::AtMost(bound()?),
            Op::Unary(Unary::Relu) => Stage::AtLeast(0.0),
            Op::Unary(Unary::RoundEven) => Stage::Round,
            Op::MulAdd if is_first => match [1, 2].map(|index| self.side(node.arguments[index], DType::F32)) {
                [Some(Side::Columns(scales)), Some(Side::Columns(biases))] => Stage::MulAdd { scales, biases },
                _ => return None,
            },
            TO_CODES if self.rounding().is_some() => {
                return self
                    .user_of(next)
                    .filter(|(_, node)| node.op == TO_FLOAT)
                    .map(|(back, _)| (back, Stage::Saturate));
            }
            _ => return None,
        };
        Some((next, stage))
    }

    /// The stage that adds `id`, if that is `(codes - zero) × scale`.
    fn codes(&self, id: Id) -> Option<Stage> {
        let arguments = |id: Id, op: Op| (self.node(id).op == op).then_some(&self.node(id).arguments);
        let product = arguments(id, Op::Binary(Binary::Mul))?;
        let difference = arguments(product[0], Op::Binary(Binary::Sub))?;
        let Side::Matrix(codes) = self.side(arguments(difference[0], TO_FLOAT)?[0], DType::U8)? else { return None };
        Some(Stage::AddCodes { codes, zero: self.number(difference[1])?, scale: self.number(product[1])? })
    }

    /// The zero point, if the last two stages round and add one.
    fn rounding(&self) -> Option<u8> {
        let [.., Stage::Round, Stage::Add(Side::Number(zero))] = self.epilogue.stages[..] else { return None };
        Some(zero as u8).filter(|&code| f32::from(code) == zero)
    }

    /// The rest of the expression, whose input 0 is what the stages give.
    fn tail(&self, lowering: &Lowering<'_>) -> Program {
        let mut builder = Builder::default();
        let mut copies: Vec<Id> = Vec::new();
        for (id, node) in (0..).map(Id).zip(&self.expr.nodes) {
            let arguments = Vec::from_iter(node.arguments.iter().map(|argument| copies[argument.0]));
            copies.push(if id == self.at {
                builder.input(0, DType::F32)
            } else {
                builder.push(node.op.clone(), &arguments)
            });
        }
        let rest = builder.finish(&Vec::from_iter(self.expr.outputs.iter().map(|output| copies[output.0])));
        lowering.program(&rest, &super::epilogue::kinds(&self.epilogue.inputs), &self.epilogue.outputs)
    }
}

const TO_FLOAT: Op = Op::Integer(IntegerOp::ToFloat(DType::F32));
const TO_CODES: Op = Op::Integer(IntegerOp::FromFloat(DType::U8));
