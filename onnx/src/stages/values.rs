//! What the slots hold during one call.

use std::sync::Arc;

use tilewright_runtime::{Result, fail};
use tilewright_session::serving::Input;

use super::array::{Array, View};
use super::outline::Slot;

/// The contents of a slot. Clones share their elements.
#[derive(Clone, Default)]
pub enum Held {
    /// An input that is left out, or an empty optional.
    #[default]
    Absent,
    /// This one of the caller's tensors.
    Given(usize),
    Data(Arc<Array>),
    /// A small tensor that follows from shapes. Later stages take it as a constant.
    Known(Arc<Array>),
    Sequence(Vec<Arc<Array>>),
}

impl Held {
    /// The same as data, for a state of a loop. As a constant it would need a plan for each step.
    pub fn into_data(self) -> Self {
        if let Self::Known(array) = self { Self::Data(array) } else { self }
    }
}

pub struct Values<'a> {
    /// They are kept from call to call, for their memory.
    pub slots: &'a mut [Held],
    pub given: &'a [Input<'a>],
}

impl Values<'_> {
    /// The slot's tensor, if it holds one.
    pub fn view(&self, slot: Slot) -> Option<View<'_>> {
        match &self.slots[slot] {
            Held::Given(index) => {
                let Input { ty, bytes, .. } = &self.given[*index];
                Some(View { dtype: ty.dtype, shape: &ty.shape, bits: None, bytes })
            }
            Held::Data(array) | Held::Known(array) => Some(array.view()),
            Held::Absent | Held::Sequence(_) => None,
        }
    }

    /// The elements of a slot's tensor, or of this `part` of its sequence.
    pub fn bytes(&self, slot: Slot, part: usize) -> &[u8] {
        match &self.slots[slot] {
            Held::Sequence(parts) => &parts[part].bytes,
            _ => self.view(slot).map_or(&[], |view| view.bytes),
        }
    }

    /// Adds to the sequence in a slot.
    pub fn append(&mut self, slot: Slot, array: Recycled) {
        if let Held::Sequence(parts) = &mut self.slots[slot] {
            parts.push(array.0);
        }
    }

    /// The tensor at this position of a node's `inputs`, unless it is left out.
    pub fn optional(&self, inputs: &[Slot], index: usize) -> Result<Option<View<'_>>> {
        match inputs.get(index) {
            Some(&slot) if matches!(self.slots[slot], Held::Sequence(_)) => {
                fail!(Graph, "input {index} is a sequence, but must be a tensor")
            }
            slot => Ok(slot.and_then(|&slot| self.view(slot))),
        }
    }

    pub fn input(&self, inputs: &[Slot], index: usize) -> Result<View<'_>> {
        let Some(view) = self.optional(inputs, index)? else { fail!(Graph, "input {index} is missing") };
        Ok(view)
    }

    /// Empties a slot, and gives an array for its next contents. That has the old one's memory, unless it is shared.
    pub fn recycle(&mut self, slot: Slot) -> Recycled {
        match std::mem::take(&mut self.slots[slot]) {
            Held::Data(array) if Arc::strong_count(&array) == 1 => Recycled(array),
            _ => Recycled::default(),
        }
    }

    pub fn assign(&mut self, slot: Slot, view: View<'_>) -> Result {
        let mut array = self.recycle(slot);
        array.get().assign(view)?;
        self.slots[slot] = array.into();
        Ok(())
    }
}

/// An array that nothing else refers to.
#[derive(Default)]
pub struct Recycled(Arc<Array>);

impl Recycled {
    pub fn get(&mut self) -> &mut Array {
        Arc::make_mut(&mut self.0)
    }
}

impl From<Recycled> for Held {
    fn from(array: Recycled) -> Self {
        Self::Data(array.0)
    }
}
