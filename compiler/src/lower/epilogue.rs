//! Lowers the map that was fused with a product to that product's [`Epilogue`], and gives the results their memory.

use std::{ops::Range, sync::Arc};

use tilewright_codelets::expr::Expr;
use tilewright_codelets::gemm::{Epilogue, EpilogueInput, MicroKernel};
use tilewright_runtime::{DType, Operand, Region, Result};

use super::{BufferView, Lowering, Task, fixed_epilogue, read, write};
use crate::graph::{Graph, Node, Value};
use crate::ops::map::expression;

/// Up to so many columns, an expression is faster in a task of its own, which takes them as one long row.
const FEW_COLUMNS: usize = 4;

/// The tensors that a product's epilogue writes and reads. Each result is a matrix whose columns are its innermost axis.
pub(super) struct Operands<'a> {
    /// Each with the distance between its rows.
    outputs: Vec<(BufferView, usize)>,
    inputs: Vec<(BufferView, EpilogueInput)>,
    /// The map that was fused with the product.
    map: Option<&'a Node>,
    /// Whether the epilogue applies that map. Otherwise it gets a task of its own.
    applies_map: bool,
}

impl<'a> Operands<'a> {
    /// For an epilogue that only stores the sums of `node`.
    pub fn of_sums(lowering: &mut Lowering<'_>, node: &'a Node, order: &[usize]) -> Self {
        let outputs = vec![matrix(lowering, node, node.outputs[0], order)];
        Self { outputs, inputs: Vec::new(), map: node.epilogue.as_deref(), applies_map: false }
    }

    /// For one that applies the map that was fused with `node`.
    pub fn of_map(
        lowering: &mut Lowering<'_>,
        node: &'a Node,
        inputs: Vec<(BufferView, EpilogueInput)>,
        order: &[usize],
    ) -> Self {
        let map = node.epilogue.as_deref();
        let outputs = map.iter().flat_map(|map| &map.outputs).map(|&output| matrix(lowering, node, output, order));
        Self { outputs: outputs.collect(), inputs, map, applies_map: true }
    }

    pub fn of_block(&self, rows: &Range<usize>, columns: &Range<usize>) -> impl Iterator<Item = Operand> {
        let outputs = self.outputs.iter().map(|(output, pitch)| write(output.block(rows, columns, *pitch)));
        let inputs = self.inputs.iter().map(|(view, input)| {
            let offset = |row: usize, column: usize| row * input.row_stride + column * input.column_stride;
            read(view.rows(&(offset(rows.start, columns.start)..offset(rows.end - 1, columns.end - 1) + 1), 1))
        });
        outputs.chain(inputs)
    }

    /// The product's task, with what its epilogue adds to its name and to the ways in which it can fail.
    fn described(&self, mut task: Task) -> Task {
        if let Some(map) = self.map
            && self.applies_map
        {
            task.set.name = format!("{} with {}", task.set.name, map.op.name());
            task.is_fallible = expression(map).is_fallible();
        }
        task
    }

    /// Adds the product's task, and then the map's if the epilogue does not apply it.
    pub fn close(self, lowering: &mut Lowering<'_>, task: Task) -> Result {
        lowering.push(self.described(task));
        match self.map {
            Some(map) if !self.applies_map => map.op.lower(map, lowering),
            _ => Ok(()),
        }
    }
}

/// Gives a result of `product` its memory, and returns that with the distance between its rows.
fn matrix(lowering: &mut Lowering<'_>, product: &Node, value: Value, order: &[usize]) -> (BufferView, usize) {
    let view = lowering.output_of_product(product, value, order);
    let (row_axes, column_axis) = order.split_at(order.len() - 1);
    let pitch = view.merged_stride(row_axes).unwrap_or(0).max(view.shape[column_axis[0]]);
    (view, pitch)
}

/// The map that was fused with `product`, as an expression of sums of `dtype` and then of its other `inputs`.
pub(super) fn on_sums(graph: &Graph, product: &Node, dtype: DType, inputs: &[EpilogueInput]) -> Expr {
    let map = product.epilogue.as_deref().expect("the caller has found a map");
    let sums = product.outputs[0];
    let dtypes = Vec::from_iter([dtype].into_iter().chain(inputs.iter().map(|input| input.dtype)));
    Expr::new(&dtypes, |builder, ids| {
        // A map may read the sums twice, where a pass has found two of its inputs to be one.
        let rounded = builder.convert(ids[0], dtype, graph.dtype(sums));
        let mut others = ids[1..].iter().copied();
        let argument = |&input: &Value| if input == sums { Some(rounded) } else { others.next() };
        let arguments: Vec<_> = map.inputs.iter().filter_map(argument).collect();
        builder.inline(expression(map), &arguments)
    })
}

/// For an expression in strips, each input's type and whether it is one number. The sums come first, in `f32`.
pub(super) fn kinds(inputs: &[EpilogueInput]) -> Vec<(DType, bool)> {
    let others = inputs.iter().map(|input| (input.dtype, input.row_stride == 0 && input.column_stride == 0));
    [(DType::F32, false)].into_iter().chain(others).collect()
}

/// The epilogue of a product of floats, with its memory.
pub struct ProductResults<'a> {
    pub epilogue: Epilogue,
    operands: Operands<'a>,
    scratch: Option<Region>,
}

impl<'a> ProductResults<'a> {
    /// Gives the results of `node` memory that is dense in `order`. With `only_bias`, the kernel can apply nothing but
    /// a bias in `f32`.
    pub fn new(lowering: &mut Lowering<'_>, node: &'a Node, order: &[usize], only_bias: bool) -> Self {
        let Some((epilogue, inputs)) = Self::fused(lowering, node, order, only_bias) else {
            let epilogue = Epilogue::identity(lowering.graph.dtype(node.outputs[0]));
            return Self { epilogue, operands: Operands::of_sums(lowering, node, order), scratch: None };
        };
        let operands = Operands::of_map(lowering, node, inputs, order);
        let scratch = match &epilogue {
            Epilogue::Expression { program, .. } => {
                Some(Region::contiguous(lowering.scratch(), 0..program.scratch_bytes()))
            }
            _ => None,
        };
        Self { epilogue, operands, scratch }
    }

    /// Whether the product's task will do all of the node's work.
    pub fn is_one_task(lowering: &Lowering<'_>, node: &Node, order: &[usize]) -> bool {
        node.epilogue.is_none() || Self::fused(lowering, node, order, false).is_some()
    }

    /// The epilogue that applies the map, and its inputs. None if there is no map, or it cannot or should not run inside
    /// the product.
    fn fused(
        lowering: &Lowering<'_>,
        node: &Node,
        order: &[usize],
        only_bias: bool,
    ) -> Option<(Epilogue, Vec<(BufferView, EpilogueInput)>)> {
        let map = node.epilogue.as_deref()?;
        let graph = lowering.graph;
        let sums = node.outputs[0];
        let shape = graph.shape(sums);
        let (row_axes, column_axis) = order.split_at(order.len() - 1);
        let as_matrix = |view: &BufferView| {
            let row_stride = view.merged_stride(row_axes)?;
            let column_stride = view.merged_stride(column_axis)?;
            Some((view.clone(), EpilogueInput { dtype: view.dtype, row_stride, column_stride }))
        };
        let others = map.inputs.iter().filter(|&&input| input != sums);
        let mut inputs: Vec<_> = others.map(|&input| as_matrix(lowering.view_of(input))).collect::<Option<_>>()?;
        let described: Vec<EpilogueInput> = inputs.iter().map(|(_, input)| *input).collect();
        let expr = on_sums(graph, node, DType::F32, &described);
        let dtypes: Vec<DType> = map.outputs.iter().map(|&output| graph.dtype(output)).collect();

        let epilogue = if let Some((epilogue, taken)) = fixed_epilogue::recognise(&expr, &described, &dtypes) {
            let is_bias = matches!(
                epilogue,
                Epilogue::Fixed { dtype: DType::F32, scale: false, addend: None, bounds: None, activation: None, .. }
            );
            if only_bias && !is_bias {
                return None;
            }
            inputs = taken.into_iter().map(|input| inputs[input].clone()).collect();
            epilogue
        } else {
            // A panel of few rows or columns makes short strips, and a loop's sums are in the cache anyway.
            let rows: usize = row_axes.iter().map(|&axis| shape[axis]).product();
            if only_bias
                || shape[column_axis[0]] <= FEW_COLUMNS
                || lowering.is_partitioned(shape)
                || rows < MicroKernel::for_f32(lowering.machine.target).tile.rows
            {
                return None;
            }
            let program = Arc::new(lowering.program(&expr, &kinds(&described), &dtypes));
            Epilogue::Expression { program, inputs: described.into(), outputs: dtypes.into() }
        };
        Some((epilogue, inputs))
    }

    /// The product's task, for a caller that adds it in its own way. It must do [all the work](Self::is_one_task).
    pub fn described(&self, task: Task) -> Task {
        self.operands.described(task)
    }

    /// The operands that follow A and B, for a block of the result.
    pub fn operands(&self, rows: &Range<usize>, columns: &Range<usize>) -> Vec<Operand> {
        self.operands.of_block(rows, columns).chain(self.scratch.map(write)).collect()
    }

    /// Adds the product's task, and then the map's if the epilogue does not apply it.
    pub fn close(self, lowering: &mut Lowering<'_>, task: Task) -> Result {
        self.operands.close(lowering, task)
    }
}
