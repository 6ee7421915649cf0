//! Exact sums of products of bytes.
//!
//! The operator multiplies the codes as they are. Zero points are corrected by a map after it, which becomes its
//! epilogue: `Σ (x - z)(w - v) = Σ x w - z Σ (w - v) - v Σ x`.

use std::{ops::Range, sync::Arc};

use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::{Binary, Builder, Expr, Id};
use tilewright_codelets::gemm::integer::{IntegerKernel, OrderSteps, PadPixels, PairTaps, SumColumns, Terms};
use tilewright_codelets::gemm::{MicroKernel, VectorAxis};
use tilewright_codelets::reduce::Reduction;
use tilewright_codelets::registry::StoredKernel;
use tilewright_runtime::simd::MAX_LANES;
use tilewright_runtime::{ByteProduct, DType, Kernel, Region, Result, SetKind, fail};

use super::field::Field;
use super::vertices::{Vertices, columns};
use crate::graph::{Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, Packing, read, row_major, write};
use crate::machine::in_groups;
use crate::ops::conv::{Axis, ConvShape, Pass, channels_last};
use crate::ops::{Operator, Primitive, replaced, without};
use crate::passes::layout::Layouts;
use crate::plan::{Part, WORD, Workload};

/// One side of an integer product.
#[derive(Clone, Copy, Debug)]
pub struct Codes {
    /// Bytes.
    pub codes: Value,
    /// The code that stands for zero, in the same type. For `u8` weights, None is 128, and otherwise it is 0.
    pub zero: Option<Value>,
}

/// Its inputs are `u8`, the weights, and the `u8` that the padding holds in each sample or in all. The weights have a
/// row for each output, and count as 128 less if they are `u8`. The sums are `i32`, and wrap around.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::ops) struct IntegerProduct {
    /// None for a matmul.
    conv: Option<Arc<ConvShape>>,
}

impl ConvShape {
    /// Whether [`Graph::integer_product`] takes it.
    pub fn suits_integers(&self) -> bool {
        let is_usual = |Axis { window, .. }: &Axis| {
            !window.kernel.flip && [window.kernel.truncation, window.output_padding] == [[0; 2]; 2]
        };
        self.axes.iter().all(is_usual) && !self.result(Pass::Input).contains(&0) && self.output_channels > 0
    }
}

fn multiply(builder: &mut Builder, a: Id, b: Id) -> Id {
    builder.binary_of(DType::I32, Binary::Mul, a, b)
}

impl Graph {
    /// The sums of `(x - zero) × (weights - zero)`, as `i32`. Neither side may be empty.
    ///
    /// Without `conv`, it is `x` times the transposed matrix of weights. `x` is `u8`, and its zero point broadcasts to
    /// the result: it is one number, or one for each row or sample. That of the weights is one, or one for each row.
    pub fn integer_product(&mut self, conv: Option<ConvShape>, x: Codes, weights: Codes) -> Result<Value> {
        let shape = self.shape(weights.codes).to_vec();
        let terms: usize = shape[1..].iter().product();
        let rank = self.shape(x.codes).len();
        // A vector with a number for each output, in a shape that broadcasts to the result.
        let per_output = replaced(&vec![1; if conv.is_some() { rank - 1 } else { 1 }], 0, shape[0]);
        let filler = x.zero.map_or_else(|| self.zeros(DType::U8, &[]), Ok)?;
        let offset = if self.dtype(weights.codes) == DType::U8 { 128 } else { 0 };

        // Each correction is a product of a number for each row and one for each output.
        let mut corrections = Vec::new();
        if let Some(zero) = x.zero {
            let totals = self.reduce(Reduction::Sum, weights.codes, &Vec::from_iter(1..shape.len()))?;
            let negated =
                self.map_one(&Vec::from_iter([totals].into_iter().chain(weights.zero)), DType::I32, |builder, x| {
                    let own_zero = x.get(1).copied().unwrap_or_else(|| builder.integer(offset));
                    let terms = builder.integer(terms as i64);
                    let all_zeros = multiply(builder, own_zero, terms);
                    builder.binary_of(DType::I32, Binary::Sub, all_zeros, x[0])
                })?;
            corrections.push([zero, negated]);
        }
        if let Some(zero) = weights.zero {
            let zeros = self.broadcast(zero, &shape[..1])?;
            let negated = self.map_one(&[zeros], DType::I32, |builder, x| {
                let offset = builder.integer(offset);
                builder.binary_of(DType::I32, Binary::Sub, offset, x[0])
            })?;
            corrections.push([self.window_sums(conv.as_ref(), x.codes, &shape, filler)?, negated]);
        }

        let mut sums = self.code_product(conv, [x.codes, weights.codes, filler])?;
        for [rows, outputs] in corrections {
            let outputs = self.reshape(outputs, &per_output)?;
            sums = self.map_one(&[sums, rows, outputs], DType::I32, |builder, x| {
                let product = multiply(builder, x[1], x[2]);
                builder.binary_of(DType::I32, Binary::Add, x[0], product)
            })?;
        }
        Ok(sums)
    }

    /// The sum of the codes that each result reads, in a shape that broadcasts to the result.
    fn window_sums(&mut self, conv: Option<&ConvShape>, x: Value, weights: &[usize], filler: Value) -> Result<Value> {
        let groups = conv.map_or(1, |conv| conv.groups);
        let one = self.map_one(&[], DType::I8, |builder, _| builder.integer(1))?;
        let ones = self.broadcast(one, &replaced(weights, 0, groups))?;
        let of_groups = conv.map(|conv| ConvShape { output_channels: 1, ..conv.clone() });
        let sums = self.code_product(of_groups, [x, ones, filler])?;
        let Some(conv) = conv.filter(|_| groups > 1) else { return Ok(sums) };
        let apart = self.unsqueeze(sums, &[2])?;
        let repeated = self.broadcast(apart, &replaced(self.shape(apart), 2, conv.output_channels))?;
        self.reshape(repeated, &conv.result(Pass::Forward))
    }

    fn code_product(&mut self, conv: Option<ConvShape>, inputs: [Value; 3]) -> Result<Value> {
        let [x, weights, _] = inputs.map(|input| self.ty(input));
        let shape = match (&conv, x.shape.last(), &weights.shape[..]) {
            (Some(conv), ..)
                if [&x.shape, &weights.shape] == Pass::Forward.operands().map(|role| conv.result(role)).each_ref() =>
            {
                Some(conv.result(Pass::Forward)).filter(|_| conv.suits_integers())
            }
            (None, Some(&terms), &[outputs, own]) if own == terms && terms > 0 => {
                Some(replaced(&x.shape, x.shape.len() - 1, outputs))
            }
            _ => None,
        };
        let are_bytes = x.dtype == DType::U8 && matches!(weights.dtype, DType::U8 | DType::I8);
        let Some(shape) = shape.filter(|_| are_bytes) else {
            fail!(Graph, "{x} cannot be multiplied as integers by weights of {weights} with a row for each output");
        };
        self.apply(IntegerProduct { conv: conv.map(Arc::new) }, &inputs, Type { dtype: DType::I32, shape })
    }
}

impl Operator for IntegerProduct {
    fn name(&self) -> String {
        if self.conv.is_some() { "int8 conv" } else { "int8 matmul" }.into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn flops(&self, node: &Node, graph: &Graph) -> f64 {
        let terms: usize = graph.shape(node.inputs[1])[1..].iter().product();
        2.0 * graph.ty(node.outputs[0]).elements() as f64 * terms as f64
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::IntegerProduct(self.conv.as_deref()))
    }

    fn takes_epilogue(&self) -> bool {
        true
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        if let Some(conv) = &self.conv {
            for value in [node.inputs[0], node.outputs[0]] {
                layouts.prefer(value, channels_last(conv.axes.len() + 2));
            }
        }
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let shape = lowering.graph.shape(node.outputs[0]);
        let order = if self.conv.is_some() { channels_last(shape.len()) } else { row_major(shape.len()) };
        let column_axis = order[order.len() - 1];
        let rows = without(shape, column_axis);
        let x = lowering.dense(node.inputs[0], &order);
        let filler = lowering.dense_row_major(node.inputs[2]);
        let mut field = self.conv.as_deref().map_or_else(|| Field::of_rows(rows.iter().product()), Field::of_conv);
        let groups = self.conv.as_ref().map_or(1, |conv| conv.groups);
        let channels = x.shape[column_axis];
        let is_depthwise = groups > 1 && channels == groups && shape[column_axis] == groups;
        let method = match is_depthwise {
            true => Method::depthwise(lowering, node, &mut field),
            false => Method::dense(lowering, node, &field, groups),
        }?;

        let is_staged = !field.is_input() || method.reads_beyond;
        let input_bytes = x.elements() * method.pixel_bytes / channels;
        let workload = Workload {
            kernel: MicroKernel::for_f32(lowering.machine.target),
            columns: method.packing.columns,
            depth: method.packing.steps() * method.packing.step_terms.div_ceil(WORD),
            steps: method.packing.steps() as f64 * IntegerKernel(lowering.machine.target).step_cost(),
            row_words: input_bytes.div_ceil(WORD * rows.iter().product::<usize>()),
            is_staged,
            rows,
        };
        // Only padding needs to know its sample, and only a convolution has any.
        let samples = if field.is_input() { 1 } else { filler.elements() };
        let sample_rows = workload.rows.iter().product::<usize>() / samples;
        let [padded, paired] = [lowering.scratch(), lowering.scratch()];
        let mut vertices = Vertices::new(lowering, node, &order, workload, method.terms, method.packed);
        for Part { tile, rows, panels } in vertices.parts() {
            for (sample, rows) in in_groups(rows, sample_rows) {
                let pixels = field.covered(&rows);
                let mut a = x.rows(&pixels, channels);
                if is_staged {
                    let (copies, sources) = field.copies(&pixels);
                    let spare = method.pairing.map_or(0, |[_, distance]| distance * channels) + MAX_LANES;
                    a = Region::contiguous(padded, 0..pixels.len() * channels + spare);
                    let operands = [x.rows(&sources, channels), filler.rows(&(sample..sample + 1), 1)].map(read);
                    vertices.task.add(
                        tile,
                        PadPixels { channels, pixels: copies },
                        [&operands[..], &[write(a)]].concat(),
                    );
                }
                if let Some([step, distance]) = method.pairing {
                    let pairs = PairTaps { channels, pixels: pixels.len().div_ceil(step), step, distance };
                    let spare = method.packing.columns.width;
                    let words = Region::contiguous(paired, 0..(pairs.pixels * channels + spare) * WORD);
                    vertices.task.add(tile, pairs, vec![read(a), write(words)]);
                    a = words;
                }
                let sources = field.rows(&rows, method.pixel_bytes);
                vertices.add(&Part { tile, rows, panels: panels.clone() }, a, &sources, channels / groups);
            }
        }
        vertices.close(lowering)
    }
}

/// How the taps of a window become the steps of a sum.
struct Method {
    terms: Terms,
    packing: Packing,
    packed: Vec<BufferView>,
    /// The bytes of A for each pixel of the field.
    pixel_bytes: usize,
    /// Whether a row's last step reaches past its pixels, so that the input cannot be read in place.
    reads_beyond: bool,
    /// The `step` and the `distance` of [`PairTaps`], if A is made by that.
    pairing: Option<[usize; 2]>,
}

impl Method {
    /// A step has some channels of a pixel.
    fn dense(lowering: &mut Lowering<'_>, node: &Node, field: &Field, groups: usize) -> Result<Self> {
        let mut weights = lowering.view_of(node.inputs[1]).clone();
        let channels = weights.shape[1];
        let rank = weights.shape.len();
        let [line_taps, dilation] = field.line_taps();
        let step_bytes = IntegerKernel(lowering.machine.target).step_bytes();
        // Few channels would leave steps partly empty, so then a step goes on into the next pixel.
        let joins_taps = line_taps > 1 && dilation == 1 && groups == 1 && !channels.is_multiple_of(step_bytes);
        let tap_axes = Vec::from_iter(2..rank);
        if joins_taps || weights.merged_stride(&tap_axes).is_none() {
            weights = lowering.copy(&weights, &channels_last(rank), weights.dtype);
        }
        let [joined, apart] = if joins_taps { [line_taps, 1] } else { [1, line_taps] };
        let lines = field.line_offsets();
        let tap_stride = weights.merged_stride(&tap_axes).unwrap_or(0);
        let packing = Packing {
            columns: columns(&lowering.machine, VectorAxis::Columns, groups, weights.shape[0] / groups),
            segments: lines.len() * apart,
            terms: joined * channels,
            step_terms: step_bytes,
            strides: [weights.strides[0], joined * tap_stride, weights.strides[1]],
            makes_signed: weights.dtype == DType::U8,
        };
        let pixel_bytes = groups * channels;
        let segments = lines.iter().flat_map(|line| (0..apart).map(move |tap| (line + tap * dilation) * pixel_bytes));
        let offsets = checked(segments.flat_map(|start| (start..start + packing.terms).step_by(step_bytes)))?;
        let mut packed = vec![lowering.pack_unchanged(&weights, packing)];
        let (steps, panel_width) = (packing.steps(), packing.columns.width);
        match lowering.machine.target.bytes {
            ByteProduct::Pairs => {
                packed.push(for_each_panel(lowering, "order steps", &packed[0], 1 + steps, || OrderSteps {
                    steps,
                    panel_width,
                }));
            }
            ByteProduct::SignedQuads => {
                packed.push(for_each_panel(lowering, "sum columns", &packed[0], panel_width, || SumColumns {
                    steps,
                    panel_width,
                }));
            }
            _ => {}
        }
        let reads_beyond = !packing.terms.is_multiple_of(step_bytes);
        Ok(Self { terms: Terms::Bytes(offsets), packing, packed, pixel_bytes, reads_beyond, pairing: None })
    }

    /// A word has one channel under two neighbouring taps.
    fn depthwise(lowering: &mut Lowering<'_>, node: &Node, field: &mut Field) -> Result<Self> {
        let narrow = lowering.view_of(node.inputs[1]).clone();
        let channels = narrow.shape[0];
        let weights = lowering.temporary("widened weights", DType::I16, &narrow.shape);
        let signed = Expr::new(&[narrow.dtype], |builder, x| {
            let offset = builder.integer(if narrow.dtype == DType::U8 { 128 } else { 0 });
            vec![builder.binary_of(DType::I16, Binary::Sub, x[0], offset)]
        });
        lowering.map(
            &signed,
            std::slice::from_ref(&narrow),
            std::slice::from_ref(&weights),
            &row_major(narrow.shape.len()),
        );

        // With an even stride, no window reads the words of the odd pixels.
        let step = if field.align_to_pairs() { 2 } else { 1 };
        let pixel_bytes = channels * WORD / step;
        let [taps, distance] = field.line_taps();
        let lines = field.line_offsets();
        let packing = Packing {
            columns: columns(&lowering.machine, VectorAxis::Channels, 1, channels),
            segments: lines.len(),
            terms: taps,
            step_terms: 2,
            strides: [weights.strides[0], taps, 1],
            makes_signed: false,
        };
        let pairs = |line: usize| (0..taps).step_by(2).map(move |tap| (line + tap * distance) * pixel_bytes);
        let terms = Terms::Channels(checked(lines.into_iter().flat_map(pairs))?);
        let packed = vec![lowering.pack_unchanged(&weights, packing)];
        Ok(Self { terms, packing, packed, pixel_bytes, reads_beyond: true, pairing: Some([step, distance]) })
    }
}

fn checked(offsets: impl Iterator<Item = usize>) -> Result<Arc<[u32]>> {
    let narrowed = |offset: usize| match u32::try_from(offset) {
        Ok(offset) => Ok(offset),
        Err(_) => fail!(OutOfMemory, "a window of an integer product spans {offset} bytes, and the limit is 4 GiB"),
    };
    offsets.map(narrowed).collect()
}

/// So many `words` that a kernel computes from each of `panels`.
fn for_each_panel<K: Kernel + StoredKernel>(
    lowering: &mut Lowering<'_>,
    name: &str,
    panels: &BufferView,
    words: usize,
    kernel: impl Fn() -> K,
) -> BufferView {
    let results = lowering.temporary(name, DType::U32, &[panels.shape[0], words]);
    let mut task = lowering.task(name.into(), SetKind::Exchange);
    for (tile, share) in lowering.packing_shares(panels, panels.shape[0], panels.elements() / WORD) {
        let own = |view: &BufferView, share: &Range<usize>| view.rows(share, view.shape[1]);
        task.add(tile, kernel(), vec![read(own(panels, &share)), write(own(&results, &share))]);
    }
    lowering.push(task);
    results
}
