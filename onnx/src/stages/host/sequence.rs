//! Operators on a sequence that the host holds, such as a list that a loop appends to.

use std::sync::Arc;

use tilewright_runtime::{Result, fail};

use crate::stages::array::Array;
use crate::stages::outline::{Step, check_outputs};
use crate::stages::values::{Held, Values};

#[derive(Clone, Copy)]
pub enum SequenceOperator {
    At,
    Erase,
    Insert,
    Length,
}

impl SequenceOperator {
    pub fn run(self, step: &Step<'_>, values: &mut Values<'_>) -> Result {
        check_outputs(step.node, 1)?;
        let Some(Held::Sequence(parts)) = step.inputs.first().map(|&slot| &values.slots[slot]) else {
            fail!(Graph, "input 0 must be a sequence");
        };
        let count = parts.len() as i64;
        let position = |index: i64| {
            if !(-count..count).contains(&index) {
                fail!(Graph, "the position is {index}, but must be from {} to {}", -count, count - 1);
            }
            Ok(index.rem_euclid(count) as usize)
        };
        let given = |input: usize, default: i64| {
            values.optional(&step.inputs, input)?.map_or(Ok(default), |index| index.one_integer("the position"))
        };
        let result = match self {
            Self::At => {
                Held::Data(parts[position(values.input(&step.inputs, 1)?.one_integer("the position")?)?].clone())
            }
            Self::Erase => {
                let mut parts = parts.clone();
                parts.remove(position(given(1, -1)?)?);
                Held::Sequence(parts)
            }
            Self::Insert => {
                let index = given(2, count)?;
                let index = if index == count { parts.len() } else { position(index)? };
                let part = Arc::new(values.input(&step.inputs, 1)?.to_array()?);
                Held::Sequence([&parts[..index], &[part], &parts[index..]].concat())
            }
            Self::Length => {
                let mut length = Array::default();
                length.assign_positions(&[], [parts.len()])?;
                Held::Data(length.into())
            }
        };
        if let Some(&slot) = step.outputs.first() {
            values.slots[slot] = result;
        }
        Ok(())
    }
}
