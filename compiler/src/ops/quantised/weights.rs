//! Weights that are stored as narrow integers, seen as floats.
//!
//! Products and gathers read those floats like any others, and so get the usual gradients, which pass straight through
//! all rounding. Only afterwards do rules make them read the integers.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::quantise::{self, Bits, WidenRows};
use tilewright_runtime::{Blob, Cpu, DType, DefaultFloatMode, Result, SetKind, fail};

use crate::gradient::Backward;
use crate::graph::{Contents, Graph, Node, Type, Value, is_equal};
use crate::lower::{BufferView, Lowering, Task, read, write};
use crate::ops::{Operator, Primitive};

/// How codes stand for weights: each is `(code - zero) × scale`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct WeightsFormat {
    /// The width of a code.
    pub bits: Bits,
    /// The terms of a row that share a scale and a zero point.
    pub group: usize,
    /// Whether a product with these weights may round its other side to bytes.
    pub rounds_inputs: bool,
}

/// Quantised weights. Their first axis counts rows, of which each output has one, and all others count its terms.
#[derive(Clone, Copy, Debug)]
pub struct StoredWeights {
    /// What the others mean.
    pub format: WeightsFormat,
    /// Bytes in the shape of the weights, or a matrix of `u8` with nibbles for whole groups.
    pub codes: Value,
    /// `f32`, as `[rows, groups]`.
    pub scales: Value,
    /// Likewise. Without them, the zero point is 8 for nibbles and 0 for bytes.
    pub zeros: Option<Value>,
}

impl WeightsFormat {
    /// The format to which Tilewright itself rounds rows of so many terms.
    pub fn own(bits: Bits, terms: usize) -> Self {
        Self { bits, group: bits.group(terms), rounds_inputs: true }
    }

    /// The types of the codes and of the scales, for weights of `shape` in Tilewright's own format.
    pub fn own_types(bits: Bits, shape: &[usize]) -> [Type; 2] {
        let terms = shape[1..].iter().product();
        let codes = if bits == Bits::Four { &[shape[0], bits.row_bytes(terms)] } else { shape };
        [Type::new(bits.dtype(), codes), Type::new(DType::F32, &[shape[0], terms.div_ceil(bits.group(terms))])]
    }
}

/// How float weights are rounded to Tilewright's own format, outside any program.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rounding {
    /// The width of a code.
    pub bits: Bits,
    /// That of the floats.
    pub shape: Vec<usize>,
}

impl Rounding {
    /// The name of the scales that belong to the codes `name`. It is part of the format of weights files, and keeps
    /// rotated codes from being taken for plain ones.
    pub fn scales_of(&self, name: &str) -> String {
        if self.bits == Bits::Rotated { format!("{name}_rotated_scale") } else { format!("{name}_scale") }
    }

    /// The codes and the scales of `weights`.
    pub fn apply(&self, weights: &[f32]) -> Result<[(Type, Contents); 2]> {
        let terms = terms_of(&self.shape)?;
        let [codes_type, scales_type] = WeightsFormat::own_types(self.bits, &self.shape);
        let mut codes = Blob::zeroed(codes_type.bytes())?;
        let mut scales = Blob::zeroed(scales_type.bytes())?;
        let _mode = DefaultFloatMode::enter();
        let cpu = Cpu::all().next().expect("every CPU has the portable code");
        self.bits.round(cpu, weights, terms, &mut codes, bytemuck::cast_slice_mut(&mut scales));
        if bytemuck::cast_slice(&scales).iter().any(|scale: &f32| scale.is_nan()) {
            fail!(Input, "holds an infinity or a NaN, which cannot be quantised");
        }
        Ok([(codes_type, codes.into()), (scales_type, scales.into())])
    }
}

impl StoredWeights {
    /// The codes, the scales and any zero points.
    pub fn tensors(&self) -> Vec<Value> {
        [self.codes, self.scales].into_iter().chain(self.zeros).collect()
    }

    /// With other [tensors](Self::tensors).
    pub(crate) fn of(format: WeightsFormat, tensors: &[Value]) -> Self {
        Self { format, codes: tensors[0], scales: tensors[1], zeros: tensors.get(2).copied() }
    }
}

/// The floats that the tensors of [`StoredWeights`] stand for.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::ops) struct Widen(WeightsFormat);

/// As [`Widen`], but again in every run, so that the floats take memory only while their user needs them.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct WidenInRun(pub WeightsFormat);

/// Rounds `f32` weights to Tilewright's own format. It gives them widened again, and then their codes and scales.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(in crate::ops) struct RoundWeights(Bits);

impl Graph {
    /// The weights as `f32` of `shape`, which has elements.
    pub fn widen(&mut self, weights: StoredWeights, shape: &[usize]) -> Result<Value> {
        let WeightsFormat { bits, group, .. } = weights.format;
        let terms = terms_of(shape)?;
        if group == 0 || bits == Bits::Four && !group.is_multiple_of(2) {
            fail!(Graph, "a group of quantised weights cannot have {group} terms");
        }
        let groups = terms.div_ceil(group);
        let codes = self.ty(weights.codes);
        let (fits, needed) = match bits {
            Bits::Eight => (matches!(codes.dtype, DType::U8 | DType::I8), shape.to_vec()),
            Bits::Rotated => (codes.dtype == DType::I8 && groups == 1, shape.to_vec()),
            Bits::Four => (codes.dtype == DType::U8, vec![shape[0], groups * (group / 2)]),
        };
        if !fits || codes.shape != needed {
            fail!(Graph, "the codes are {codes}, but weights of {shape:?} need bytes of {needed:?}");
        }
        let tensors = weights.tensors();
        let needed = Type::new(DType::F32, &[shape[0], groups]);
        if let Some(ty) = tensors[1..].iter().map(|&value| self.ty(value)).find(|&ty| *ty != needed) {
            fail!(
                Graph,
                "the scales or zero points are {ty}, but weights of {shape:?} in groups of {group} need {needed}"
            );
        }
        self.apply(Widen(weights.format), &tensors, Type::new(DType::F32, shape))
    }

    /// What `weights` would be if they were stored in Tilewright's own format.
    pub fn round_weights(&mut self, weights: Value, bits: Bits) -> Result<Value> {
        terms_of(self.shape(weights))?;
        let weights = self.cast(weights, DType::F32)?;
        let ty = self.ty(weights).clone();
        let [codes, scales] = WeightsFormat::own_types(bits, &ty.shape);
        Ok(self.add(Arc::new(RoundWeights(bits)), &[weights], vec![ty, codes, scales], &[])?[0])
    }

    /// The integers behind the first result of `node`, if it has any.
    pub(crate) fn stored_weights(&self, node: &Node) -> Option<StoredWeights> {
        if let Some(&Widen(format)) = node.op() {
            return Some(StoredWeights::of(format, &node.inputs));
        }
        let &RoundWeights(bits) = node.op()?;
        let terms = self.shape(node.inputs[0])[1..].iter().product();
        Some(StoredWeights::of(WeightsFormat::own(bits, terms), &node.outputs[1..]))
    }
}

fn terms_of(shape: &[usize]) -> Result<usize> {
    if shape.len() < 2 || shape.contains(&0) {
        fail!(Graph, "quantised weights need at least two axes and some elements, but the shape is {shape:?}");
    }
    Ok(shape[1..].iter().product())
}

/// The task that fills `result` from the dense tensors of weights of this format.
fn widen_rows(lowering: &mut Lowering<'_>, format: WeightsFormat, tensors: &[BufferView], result: &BufferView) -> Task {
    let count = result.shape[0];
    let mut task = lowering.task("widen".into(), SetKind::Compute);
    for (tile, rows) in lowering.machine.partition(&[count], result.elements()) {
        let own = |view: &BufferView| view.rows(&rows, view.elements() / count);
        let kernel = WidenRows {
            bits: format.bits,
            is_signed: tensors[0].dtype == DType::I8,
            terms: result.elements() / count,
            row_bytes: tensors[0].elements() / count,
            group: format.group,
            has_zeros: tensors.len() > 2,
        };
        task.add(tile, kernel, [write(own(result))].into_iter().chain(tensors.iter().map(own).map(read)).collect());
    }
    task
}

fn widen_inputs(lowering: &mut Lowering<'_>, format: WeightsFormat, node: &Node) -> Task {
    let tensors = Vec::from_iter(node.inputs.iter().map(|&input| lowering.dense_row_major(input)));
    let result = lowering.output_row_major(node.outputs[0]);
    widen_rows(lowering, format, &tensors, &result)
}

impl Operator for WidenInRun {
    fn name(&self) -> String {
        "quantised weights".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let task = widen_inputs(lowering, self.0, node);
        // A small model is better off with its floats kept.
        if lowering.fits_the_cache() {
            lowering.push(task)
        } else {
            lowering.push_unhoisted(task)
        }
        Ok(())
    }
}

impl Operator for Widen {
    fn name(&self) -> String {
        "quantised weights".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::Widen(self.0))
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let task = widen_inputs(lowering, self.0, node);
        lowering.push(task);
        Ok(())
    }
}

impl Operator for RoundWeights {
    fn name(&self) -> String {
        "round weights".into()
    }

    fn equals(&self, other: &dyn Operator) -> bool {
        is_equal(self, other)
    }

    fn varies(&self, inputs: &[bool], _: usize) -> Vec<bool> {
        vec![inputs[0], false, false]
    }

    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        Ok(vec![Some(backward.seed())])
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let weights = lowering.dense_row_major(node.inputs[0]);
        let stored = [1, 2].map(|index| lowering.output_row_major(node.outputs[index]));
        let count = weights.shape[0];
        let terms = weights.elements() / count;
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, rows) in lowering.machine.partition(&[count], weights.elements()) {
            let [weights, codes, scales] =
                [&weights, &stored[0], &stored[1]].map(|view| view.rows(&rows, view.elements() / count));
            task.add(
                tile,
                quantise::RoundWeights { bits: self.0, terms },
                vec![read(weights), write(codes), write(scales)],
            );
        }
        lowering.push(task);
        if lowering.is_used(node.outputs[0]) {
            let result = lowering.output_row_major(node.outputs[0]);
            let task = widen_rows(lowering, WeightsFormat::own(self.0, terms), &stored, &result);
            lowering.push(task);
        }
        Ok(())
    }
}
