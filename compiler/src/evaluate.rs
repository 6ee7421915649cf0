//! Computes a node of small constants on the spot. Compiling and running it would take hundreds of times as long, and
//! the shape arithmetic of an imported model has thousands of such nodes.
//!
//! The results have the bits that the portable kernels give: a map runs in their interpreter, and all else is exact.

use bytemuck::{cast_slice, cast_slice_mut};
use tilewright_codelets::expr::{Expr, Op};
use tilewright_codelets::reduce::Reduction;
use tilewright_codelets::strip::{self, Program, STRIP, Slot, Source};
use tilewright_runtime::{BufferId, Cpu, DType, DefaultFloatMode, Isa};

use crate::graph::{Contents, Graph, Node, Type};
use crate::lower::{BufferView, row_major};
use crate::ops::Primitive;

/// For larger tensors, the kernels are worth their compilation.
pub const MAX_ELEMENTS: usize = 4096;

/// The results of `node`, given the elements of its inputs. There are none if the operation is not among those here, or
/// if it fails. The kernels must then decide, and they also have the message.
pub fn evaluate(graph: &Graph, node: &Node, inputs: &[Contents]) -> Option<Vec<Contents>> {
    let input_type = |index: usize| graph.ty(node.inputs[index]);
    let result = graph.ty(*node.outputs.first()?);
    let bytes = match node.op.primitive()? {
        Primitive::Map(expr) => return map(graph, node, expr, inputs),
        Primitive::Reshape => return Some(vec![inputs[0].clone()]),
        Primitive::Permute(order) => pick(&dense(input_type(0)).permuted(order), &inputs[0]),
        Primitive::Broadcast => pick(&dense(input_type(0)).broadcast(&result.shape), &inputs[0]),
        Primitive::Slice { axis, start } => {
            pick(&dense(input_type(0)).sliced(axis, &(start..start + result.shape[axis])), &inputs[0])
        }
        Primitive::Concat { axis } => concat(inputs, result.shape[..axis].iter().product()),
        Primitive::Gather => gather(&inputs[0], input_type(0).shape[0], &integers(input_type(1).dtype, &inputs[1])?)?,
        Primitive::Reduce(reduction, _) if result.elements() == 1 => {
            reduce(reduction, &integers(input_type(0).dtype, &inputs[0])?)?.to_ne_bytes().into()
        }
        _ => return None,
    };
    Some(vec![bytes.into()])
}

/// The view of a tensor's own row-major bytes.
fn dense(ty: &Type) -> BufferView {
    BufferView::dense(BufferId(0), ty.dtype, &ty.shape, &row_major(ty.shape.len()))
}

/// The elements that `view` selects of `bytes`, in row-major order.
fn pick(view: &BufferView, bytes: &[u8]) -> Vec<u8> {
    let size = view.dtype.bytes();
    let mut picked = Vec::with_capacity(view.elements() * size);
    for position in 0..view.elements() {
        picked.extend_from_slice(&bytes[(view.offset + view.offset_of(position)) * size..][..size]);
    }
    picked
}

/// Joins each of the `rows` of all parts.
fn concat(parts: &[Contents], rows: usize) -> Vec<u8> {
    let mut joined = Vec::with_capacity(parts.iter().map(|part| part.len()).sum());
    for row in 0..rows {
        for part in parts {
            let row_bytes = part.len() / rows;
            joined.extend_from_slice(&part[row * row_bytes..][..row_bytes]);
        }
    }
    joined
}

/// Whether a negative index counts from the end is left to the kernel.
fn gather(table: &[u8], rows: usize, indices: &[i64]) -> Option<Vec<u8>> {
    let row_bytes = table.len().checked_div(rows)?;
    let mut gathered = Vec::with_capacity(indices.len() * row_bytes);
    for &index in indices {
        let row = usize::try_from(index).ok().filter(|&row| row < rows)?;
        gathered.extend_from_slice(&table[row * row_bytes..][..row_bytes]);
    }
    Some(gathered)
}

fn reduce(reduction: Reduction, terms: &[i64]) -> Option<i64> {
    match reduction {
        Reduction::Sum => terms.iter().try_fold(0i64, |sum, &term| sum.checked_add(term)),
        Reduction::Max => terms.iter().copied().max(),
        Reduction::Min => terms.iter().copied().min(),
    }
}

/// The elements, if they have one of the types in which shapes and indices are written.
fn integers(dtype: DType, bytes: &[u8]) -> Option<Vec<i64>> {
    match dtype {
        DType::I64 => Some(bytes.as_chunks().0.iter().map(|&element| i64::from_ne_bytes(element)).collect()),
        DType::I32 => Some(bytes.as_chunks().0.iter().map(|&element| i32::from_ne_bytes(element).into()).collect()),
        _ => None,
    }
}

fn map(graph: &Graph, node: &Node, expr: &Expr, inputs: &[Contents]) -> Option<Vec<Contents>> {
    // A user's codelet may panic, which only the engine turns into an error.
    if expr.nodes.iter().any(|node| matches!(node.op, Op::Call(_))) {
        return None;
    }
    let _mode = DefaultFloatMode::enter();
    let cpu = Cpu::new(Isa::Portable).ok()?;
    let elements = graph.ty(node.outputs[0]).elements();
    let kinds: Vec<(DType, bool)> = node.inputs.iter().map(|&input| (graph.dtype(input), false)).collect();
    let dtypes: Vec<DType> = node.outputs.iter().map(|&output| graph.dtype(output)).collect();
    let program = Program::new(expr, &kinds, &dtypes);

    // The interpreter needs aligned memory, which the bytes of a constant need not be. So strips pass through this.
    let mut aligned = vec![0u64; STRIP.min(elements)];
    let mut registers = vec![0u64; program.scratch_bytes().div_ceil(size_of::<u64>())];
    let mut interpreter = program.start(cpu, cast_slice_mut(&mut registers), aligned.len(), &mut |_, _| {}).ok()?;
    let mut results = vec![Vec::new(); dtypes.len()];
    for start in (0..elements).step_by(STRIP) {
        let length = STRIP.min(elements - start);
        let mut load = |input: usize, slot: Slot<'_>| {
            let (dtype, _) = kinds[input];
            let bytes = &mut cast_slice_mut(&mut aligned)[..length * dtype.bytes()];
            bytes.copy_from_slice(&inputs[input][start * dtype.bytes()..][..length * dtype.bytes()]);
            Source { bytes, dtype, step: 1 }.load(cpu, &[0], length, slot);
        };
        interpreter.run(length, &mut load).ok()?;
        for (output, (result, &dtype)) in results.iter_mut().zip(&dtypes).enumerate() {
            let size = length * dtype.bytes();
            strip::store(cpu, &interpreter.output(output), 0, dtype, &mut cast_slice_mut(&mut aligned)[..size]);
            result.extend_from_slice(&cast_slice(&aligned)[..size]);
        }
    }
    Some(results.into_iter().map(Contents::from).collect())
}
