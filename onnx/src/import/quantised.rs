//! What the importer remembers of quantised tensors.
//!
//! A file may dequantise every operand, apply a float operator and quantise the result. Each of those is imported as it
//! is written, with a [`Note`] on its result. A later operator that finds notes on its inputs goes back to the codes,
//! and whatever floats nothing reads in the end are pruned.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use tilewright_compiler::ops::quantised::{Bits, StoredWeights, WeightsFormat};
use tilewright_compiler::{Type, Value};
use tilewright_runtime::{DType, Result};

use super::ops::Lowering;
use super::term::map;
use super::{Item, Node, Tensor, tables};

/// The operators that give elements of their first input, and no others. So they can work on its codes.
const MOVES: [&str; 12] = [
    "DepthToSpace",
    "Expand",
    "Flatten",
    "Gather",
    "MaxPool",
    "Reshape",
    "Slice",
    "SpaceToDepth",
    "Split",
    "Squeeze",
    "Tile",
    "Unsqueeze",
];

/// Which elements share a scale and a zero point.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Sharing {
    All,
    /// Those at one position of this axis.
    Axis(usize),
    /// So many neighbours along this axis.
    Blocks {
        axis: usize,
        size: usize,
    },
}

/// `(codes - zero) × scale`. The two have no axes, one, or those of the codes, as `sharing` asks.
#[derive(Clone, Copy)]
pub struct Affine<T> {
    pub codes: T,
    pub scale: T,
    pub zero: Option<T>,
    pub sharing: Sharing,
}

impl<T> Affine<T> {
    fn map<U>(self, convert: impl Fn(T) -> U) -> Affine<U> {
        Affine {
            codes: convert(self.codes),
            scale: convert(self.scale),
            zero: self.zero.map(convert),
            sharing: self.sharing,
        }
    }
}

/// Where a tensor has come from.
#[derive(Clone)]
pub enum Note {
    /// `f32` from bytes.
    Dequantised(Affine<Value>),
    /// `i8` that are 128 less than these `u8`, which the kernels prefer.
    Signed(Value),
    /// `sums × scales + biases`, with integer sums and one of each for each channel.
    Scaled { sums: Value, scales: Value, biases: Value },
    /// These tensors side by side along an axis. Some of them have been dequantised.
    Joined(Vec<Value>, usize),
}

#[derive(Default)]
pub struct Notes {
    notes: RefCell<HashMap<Value, Note>>,
    /// The tensors that are computed from an integer product.
    after_product: RefCell<HashSet<Value>>,
    /// Whether the latest node's results are.
    pub is_after_product: Cell<bool>,
}

fn moves_elements(node: &Node<'_>) -> Result<bool> {
    if !matches!(&*node.proto.op, "Resize" | "Upsample") {
        return Ok(MOVES.contains(&&*node.proto.op));
    }
    let extrapolates = node.text("coordinate_transformation_mode")?.is_some_and(|mode| mode == "tf_crop_and_resize");
    Ok(!extrapolates && node.text("mode")?.is_none_or(|mode| mode == "nearest"))
}

/// Applies `lowering`, to the codes of the node's first input if that gives the same.
pub(super) fn lower(node: &Node<'_>, lowering: Lowering) -> Result<Vec<Item>> {
    let notes = &node.importer.notes;
    let is_after = |item: &Item| matches!(item, Item::Tensor(value) if notes.after_product.borrow().contains(value));
    notes.is_after_product.set(node.inputs.iter().any(is_after));

    let first = moves_elements(node)?.then(|| node.input(0).ok()).flatten();
    let keeps_order = |affine: &Affine<Tensor<'_>>| {
        node.proto.op != "MaxPool" || !node.gives(1) && affine.scale.literal().is_some_and(|scale| scale > 0.0)
    };
    let affine = first.and_then(Tensor::affine).filter(|affine| affine.sharing == Sharing::All && keeps_order(affine));
    let unsigned = first.and_then(|x| if let Note::Signed(codes) = x.note()? { Some(codes) } else { None });
    let codes = affine.map(|affine| affine.codes.value).or(unsigned);
    let mut results = match codes {
        Some(codes) => lowering(&node.with_inputs([&[Item::Tensor(codes)], &node.inputs[1..]].concat()))?,
        None => lowering(node)?,
    };
    for result in &mut results {
        let Item::Tensor(value) = result else { continue };
        let moved = node.importer.tensor(*value);
        if codes.is_some() && matches!(moved.dtype(), DType::U8 | DType::I8) {
            *value = affine
                .map_or_else(|| moved.signed(), |affine| Affine { codes: moved, ..affine }.floats(DType::F32))?
                .value;
        }
        *value = tables::follow(node, lowering, node.importer.tensor(*value))?.value;
        if notes.is_after_product.get() {
            notes.after_product.borrow_mut().insert(*value);
        }
    }
    Ok(results)
}

impl<'a> Tensor<'a> {
    pub fn note(self) -> Option<Note> {
        self.importer.notes.notes.borrow().get(&self.value).cloned()
    }

    pub fn noted(self, note: Note) -> Self {
        if self.importer.settings.keeps_integers {
            self.importer.notes.notes.borrow_mut().insert(self.value, note);
        }
        self
    }

    /// What it has been dequantised from.
    pub fn affine(self) -> Option<Affine<Self>> {
        let Note::Dequantised(affine) = self.note()? else { return None };
        Some(affine.map(|value| self.importer.tensor(value)))
    }

    /// Gives `permuted` the note of this tensor, whose axes it has in `order`.
    pub(super) fn pass_note(self, permuted: Self, order: &[usize]) -> Result<Self> {
        let Some(mut affine) = self.affine() else { return Ok(permuted) };
        let moved = |axis: usize| order.iter().position(|&own| own == axis).unwrap_or(axis);
        affine.codes = affine.codes.permute(order)?;
        match affine.sharing {
            Sharing::All => {}
            Sharing::Axis(axis) => affine.sharing = Sharing::Axis(moved(axis)),
            Sharing::Blocks { axis, size } => {
                affine.scale = affine.scale.permute(order)?;
                affine.zero = affine.zero.map(|zero| zero.permute(order)).transpose()?;
                affine.sharing = Sharing::Blocks { axis: moved(axis), size };
            }
        }
        Ok(permuted.noted(Note::Dequantised(affine.map(|tensor| tensor.value))))
    }

    /// The code that all its bytes have, if it is a constant.
    pub fn only_code(self) -> Option<f32> {
        let contents = self.importer.folder.borrow().peek(&self.importer.graph.borrow(), self.value)?.clone();
        let bytes = contents.bytes().ok()?;
        let first = *bytes.first().filter(|first| bytes.iter().all(|byte| byte == *first))?;
        match self.dtype() {
            DType::U8 => Some(first.into()),
            DType::I8 => Some((first as i8).into()),
            _ => None,
        }
    }

    /// Its bytes as `f32`. One constant becomes a literal in the maps that read it.
    pub fn code_as_float(self) -> Result<Self> {
        match self.only_code() {
            Some(code) => self.importer.table(&[], |_| code),
            None => self.cast(DType::F32),
        }
    }

    /// The `i8` that are 128 less than these `u8`.
    pub fn signed(self) -> Result<Self> {
        Ok(map([self], DType::I8, |[code]| code.to(DType::F32) - 128.0)?.noted(Note::Signed(self.value)))
    }

    /// `u8` as they are, or those that are 128 more than these `i8`.
    pub fn unsigned(self) -> Result<Self> {
        match (self.note(), self.dtype()) {
            (Some(Note::Signed(codes)), _) => Ok(self.importer.tensor(codes)),
            (_, DType::I8) => match (self.elements() == 1).then(|| self.only_code()).flatten() {
                Some(code) => self.importer.constant(Type::new(DType::U8, &self.shape()), vec![(code + 128.0) as u8]),
                None => map([self], DType::U8, |[code]| code.to(DType::F32) + 128.0),
            },
            _ => Ok(self),
        }
    }

    /// The same floats. If they are constant codes with a scale for each row or for blocks of one, the compiler's
    /// rules will read those.
    pub fn as_stored_rows(self) -> Result<Self> {
        let is_matrix = |affine: &Affine<Self>| self.rank() == 2 && self.elements() > 0 && affine.codes.is_constant();
        let Some(Affine { codes, scale, zero, sharing }) = self.affine().filter(is_matrix) else { return Ok(self) };
        let [rows, terms] = self.dims()?;
        let group = match sharing {
            Sharing::All | Sharing::Axis(0) => terms,
            Sharing::Blocks { axis: 1, size } => size,
            _ => return Ok(self),
        };
        let per_group = |parameter: Self| -> Result<Value> {
            Ok(parameter.along(0, 2)?.broadcast(&[rows, terms.div_ceil(group)])?.cast(DType::F32)?.value)
        };
        let weights = StoredWeights {
            format: WeightsFormat { bits: Bits::Eight, group, rounds_inputs: false },
            codes: codes.value,
            scales: per_group(scale)?,
            zeros: zero.filter(|zero| zero.only_code() != Some(0.0)).map(per_group).transpose()?,
        };
        self.importer.build(|graph| graph.widen(weights, &[rows, terms]))
    }
}

impl Sharing {
    /// Shapes a scale or a zero point so that it broadcasts to `x`.
    pub fn aligned<'a>(self, parameter: Tensor<'a>, x: Tensor<'a>) -> Result<Tensor<'a>> {
        match self {
            _ if parameter.elements() == 1 => parameter.scalar(),
            Self::All => parameter.scalar(),
            Self::Axis(axis) => parameter.shaped(&[x.size(axis)])?.along(axis, x.rank()),
            Self::Blocks { axis, size } => {
                let mut shape = x.shape();
                shape[axis] = x.size(axis).div_ceil(size);
                parameter.shaped(&shape)?.repeat_each(axis, size.min(x.size(axis)))?.slice(axis, 0..x.size(axis))
            }
        }
    }
}

impl<'a> Affine<Tensor<'a>> {
    /// With one scale and zero point for all codes.
    pub fn whole(codes: Tensor<'a>, scale: Tensor<'a>, zero: Option<Tensor<'a>>) -> Result<Self> {
        let zero = zero.map(Tensor::scalar).transpose()?;
        Ok(Self { codes, scale: scale.float()?.scalar()?, zero, sharing: Sharing::All })
    }

    /// With one for all, or one for each position of `axis`.
    pub fn along(axis: usize, codes: Tensor<'a>, scale: Tensor<'a>, zero: Option<Tensor<'a>>) -> Result<Self> {
        if scale.elements() == 1 && zero.is_none_or(|zero| zero.elements() == 1) {
            return Self::whole(codes, scale, zero);
        }
        codes.at_least(axis + 1)?;
        Ok(Self { codes, scale: scale.float()?, zero, sharing: Sharing::Axis(axis) })
    }

    /// The same numbers from codes of `u8`, if these are bytes.
    pub fn unsigned(self) -> Result<Self> {
        if self.codes.dtype() != DType::I8 {
            return Ok(self);
        }
        let zero = self.zero.map_or_else(|| self.codes.importer.table(&[], |_| 0i8), |zero| zero.like(self.codes))?;
        Ok(Self { codes: self.codes.unsigned()?, zero: Some(zero.unsigned()?), ..self })
    }

    /// The codes less their zero point, as `f32`.
    pub fn steps(self) -> Result<Tensor<'a>> {
        let x = self.codes.numeric()?;
        let Some(zero) = self.zero else { return x.cast(DType::F32) };
        let zero = self.sharing.aligned(zero.like(x)?, x)?;
        if matches!(x.dtype(), DType::U8 | DType::I8) {
            return map([x, zero.code_as_float()?], DType::F32, |[x, zero]| x.to(DType::F32) - zero);
        }
        map([x, zero], DType::F32, |[x, zero]| if x.dtype.is_integer() { x.to(DType::I64) - zero } else { x - zero })
    }

    /// The numbers that it stands for.
    pub fn floats(mut self, dtype: DType) -> Result<Tensor<'a>> {
        if matches!(self.codes.note(), Some(Note::Signed(_))) {
            self = self.unsigned()?;
        }
        let scale = self.sharing.aligned(self.scale, self.codes)?;
        let floats = map([self.steps()?, scale], dtype, |[steps, scale]| steps * scale)?;
        let is_usual = matches!(self.codes.dtype(), DType::U8 | DType::I8) && [dtype, scale.dtype()] == [DType::F32; 2];
        Ok(if is_usual { floats.noted(Note::Dequantised(self.map(|tensor| tensor.value))) } else { floats })
    }
}
