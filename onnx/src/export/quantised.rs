//! Integer products, and weights that are stored as narrow integers.

use tilewright_codelets::quantise::ROTATED_TERMS;
use tilewright_compiler::ops::conv::ConvShape;
use tilewright_compiler::ops::quantised::{Bits, WeightsFormat};
use tilewright_compiler::{Graph, Value};
use tilewright_runtime::{DType, Result, fail};

use super::conv::{attributes, is_plain};
use super::writer::{Wire, Writer, int};

/// The three results of rounding a whole tensor.
pub fn round_tensor(w: &Writer, x: Wire) -> Vec<Wire> {
    let results = ["codes", "scale", "zero"].map(|name| w.wire(name));
    w.node("DynamicQuantizeLinear", &[x], &results, Vec::new());
    vec![w.cast(results[0], DType::U8, DType::I64), results[1], w.cast(results[2], DType::U8, DType::I64)]
}

/// `x` are the codes, the weights of `dtype`, and the one code that the padding holds.
pub fn product(w: &Writer, x: &[Wire], dtype: DType, conv: Option<&ConvShape>) -> Result<Wire> {
    // Not every runtime multiplies `u8` by `i8` exactly, so the weights are `u8` with a zero point of 128.
    let unsigned = if dtype == DType::I8 { w.op("Add", &[x[1], w.scalar(128i64)]) } else { x[1] };
    let [codes, weights, filler] = [x[0], unsigned, x[2]].map(|wire| w.cast(wire, DType::I64, DType::U8));
    let zeros = [w.scalar(0u8), w.scalar(128u8)];
    let sums = match conv {
        None => w.op("MatMulInteger", &[codes, w.op("Transpose", &[weights]), zeros[0], zeros[1]]),
        Some(shape) => {
            let mut windows = Vec::from_iter(shape.axes.iter().map(|axis| axis.window));
            if !windows.iter().copied().all(is_plain) {
                fail!(Graph, "only a stride, padding and a dilated kernel can be exported");
            }
            let mut pads = Vec::new();
            for end in 0..2 {
                pads.extend([0, 0]);
                pads.extend(windows.iter_mut().map(|window| std::mem::take(&mut window.input.padding[end])));
            }
            let padded = w.op("Pad", &[codes, w.sizes(&pads), w.reshape(filler, &[])]);
            let attributes = [attributes(&windows), vec![int("group", shape.groups)]].concat();
            w.op_with("ConvInteger", &[padded, weights, zeros[0], zeros[1]], attributes)
        }
    };
    Ok(w.cast(sums, DType::I32, DType::I64))
}

/// The floats of `shape` that the codes, the scales and any zero points in `x` stand for.
pub fn widen(w: &Writer, x: &[Wire], format: WeightsFormat, graph: &Graph, [codes, result]: [Value; 2]) -> Wire {
    let shape = graph.shape(result);
    let terms = graph.ty(result).elements() / shape[0];
    let mut rows = w.reshape(x[0], &[shape[0], graph.ty(codes).elements() / shape[0]]);
    if format.bits == Bits::Four {
        let halves =
            w.op("Mod", &[w.op("Div", &[w.op("Unsqueeze", &[rows, w.list(&[2])]), w.list(&[1, 16])]), w.scalar(16i64)]);
        rows = w.slice(w.reshape(halves, &[shape[0], 2 * graph.shape(codes)[1]]), 1, [0, terms as i64, 1]);
    }
    let groups = w.sizes(&Vec::from_iter((0..terms).map(|term| term / format.group)));
    let per_term = |parameters: Wire| w.op_with("Gather", &[parameters, groups], [int("axis", 1)]);
    let usual_zero = || w.scalar(if format.bits == Bits::Four { 8f32 } else { 0.0 });
    let steps =
        w.op("Sub", &[w.cast(rows, DType::I64, DType::F32), x.get(2).copied().map_or_else(usual_zero, per_term)]);
    let rows = w.op("Mul", &[steps, per_term(x[1])]);
    w.reshape(if format.bits == Bits::Rotated { rotated(w, rows, [shape[0], terms]) } else { rows }, shape)
}

/// The Hadamard transform of each whole block of a matrix's rows.
fn rotated(w: &Writer, matrix: Wire, [rows, terms]: [usize; 2]) -> Wire {
    let size = ROTATED_TERMS;
    let sign = |at: usize| if ((at / size) & (at % size)).count_ones().is_multiple_of(2) { 1.0 } else { -1.0 };
    let transform =
        w.constant(&[size, size], &Vec::from_iter((0..size * size).map(|at| sign(at) / size.isqrt() as f32)));
    let whole = terms / size * size;
    if whole == 0 {
        return matrix;
    }
    let blocks = w.reshape(w.slice(matrix, 1, [0, whole as i64, 1]), &[rows * whole / size, size]);
    let blocks = w.reshape(w.op("MatMul", &[blocks, transform]), &[rows, whole]);
    w.op_with("Concat", &[blocks, w.slice(matrix, 1, [whole as i64, terms as i64, 1])], [int("axis", 1)])
}
