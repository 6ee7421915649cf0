//! Integers of 4 and 2 bits. They are held in bytes, and the importer remembers which tensors have how many bits.

use tilewright_compiler::Value;
use tilewright_runtime::{DType, Result};

use super::term::map;
use super::{Importer, Item, Node, Tensor};

/// The operators whose results are elements of their first input.
const MOVES: [&str; 21] = [
    "CenterCropPad",
    "Compress",
    "Concat",
    "DepthToSpace",
    "Expand",
    "Flatten",
    "Gather",
    "GatherElements",
    "GatherND",
    "Identity",
    "Pad",
    "Reshape",
    "ScatterElements",
    "ScatterND",
    "Slice",
    "SpaceToDepth",
    "Split",
    "Squeeze",
    "Tile",
    "Transpose",
    "Unsqueeze",
];

/// Lets the results of a node that only moves elements keep their width.
pub(super) fn follow(node: &Node<'_>, results: &[Item]) {
    if !MOVES.contains(&&*node.proto.op) {
        return;
    }
    let Ok(source) = node.input(0) else { return };
    for result in results {
        if let &Item::Tensor(value) = result {
            node.tensor(value).with_bits(source.bits());
        }
    }
}

impl Importer {
    /// `values` as tensors, each with the width of its source.
    pub fn as_narrow_as(&self, values: Vec<Value>, sources: &[Value]) -> Vec<Tensor<'_>> {
        let pairs = values.into_iter().zip(sources);
        pairs.map(|(value, &source)| self.tensor(value).with_bits(self.tensor(source).bits())).collect()
    }
}

impl Tensor<'_> {
    /// The bits of an element, if they are fewer than a byte's.
    pub fn bits(self) -> Option<usize> {
        self.importer.narrow_bits.borrow().get(&self.value).copied()
    }

    pub fn with_bits(self, bits: Option<usize>) -> Self {
        self.importer.narrow_bits.borrow_mut().extend(bits.map(|bits| (self.value, bits)));
        self
    }

    /// The lowest `bits` of each element, in the byte type `dtype`. Floats are rounded first, as in ONNX Runtime.
    pub fn narrowed(self, bits: usize, dtype: DType) -> Result<Self> {
        let codes = f64::from(1 << bits);
        let least = if dtype == DType::I8 { -codes / 2.0 } else { 0.0 };
        let narrowed = map([self], dtype, |[x]| {
            let is_tie = || (x - x.floor()).eq(0.5);
            let away_from_zero = || x.lt(0.0).select(x - 0.5, x + 0.5);
            let whole = if x.dtype.is_float() { is_tie().select(away_from_zero(), x.round()) } else { x };
            (whole.to(DType::I64) - least).modulo(codes) + least
        });
        Ok(narrowed?.with_bits(Some(bits)))
    }
}
