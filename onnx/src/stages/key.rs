//! What a stage was planned for.
//!
//! Planning is a function of the steps that were done before and of what it looks at in the slots. A key records both.
//! So a plan whose key matches is the very plan that would be made anew, and results do not depend on the cache.

use tilewright_compiler::Type;

use super::array::View;
use super::outline::Slot;
use super::values::{Held, Values};

/// A set of a body's steps.
#[derive(Clone, Default, PartialEq)]
pub struct Steps(Vec<u64>);

impl Steps {
    pub fn contains(&self, step: usize) -> bool {
        self.0.get(step / 64).is_some_and(|word| word >> (step % 64) & 1 == 1)
    }

    pub fn insert(&mut self, step: usize) {
        self.0.resize(self.0.len().max(step / 64 + 1), 0);
        self.0[step / 64] |= 1 << (step % 64);
    }
}

pub struct Key {
    pub body: usize,
    pub done: Steps,
    pub seen: Vec<(Slot, Seen)>,
}

/// What planning found in a slot.
pub enum Seen {
    Absent,
    Data(Tensor),
    Known(Tensor),
    Sequence(Vec<Tensor>),
}

pub struct Tensor {
    ty: Type,
    bits: Option<usize>,
    /// The elements, if they became a constant.
    pub bytes: Option<Box<[u8]>>,
}

impl Tensor {
    pub fn like(view: View<'_>) -> Self {
        Self { ty: view.ty(), bits: view.bits, bytes: None }
    }

    fn matches(&self, view: View<'_>) -> bool {
        self.ty.shape == view.shape
            && (self.ty.dtype, self.bits) == (view.dtype, view.bits)
            && self.bytes.as_ref().is_none_or(|bytes| **bytes == *view.bytes)
    }
}

impl Seen {
    pub fn tensors(&mut self) -> &mut [Tensor] {
        match self {
            Self::Absent => &mut [],
            Self::Data(tensor) | Self::Known(tensor) => std::slice::from_mut(tensor),
            Self::Sequence(tensors) => tensors,
        }
    }
}

impl Key {
    pub fn matches(&self, body: usize, done: &Steps, values: &Values<'_>) -> bool {
        let is_as_seen = |(slot, seen): &(Slot, Seen)| match (seen, &values.slots[*slot]) {
            (Seen::Absent, Held::Absent) => true,
            (Seen::Data(tensor), Held::Given(_) | Held::Data(_)) | (Seen::Known(tensor), Held::Known(_)) => {
                values.view(*slot).is_some_and(|view| tensor.matches(view))
            }
            (Seen::Sequence(tensors), Held::Sequence(parts)) => {
                tensors.len() == parts.len() && tensors.iter().zip(parts).all(|(own, part)| own.matches(part.view()))
            }
            _ => false,
        };
        // The slots come last: those of other stages may hold what an earlier call left there.
        self.body == body && self.done == *done && self.seen.iter().all(is_as_seen)
    }

    /// About how much memory it takes.
    pub fn bytes(&mut self) -> usize {
        let tensors = self.seen.iter_mut().flat_map(|(_, seen)| &*seen.tensors());
        let size = |tensor: &Tensor| {
            size_of::<(Slot, Seen)>()
                + size_of_val(&*tensor.ty.shape)
                + tensor.bytes.as_ref().map_or(0, |own| own.len())
        };
        size_of_val(&*self.done.0) + tensors.map(size).sum::<usize>()
    }
}
