//! The keys and the values that an attention keeps from run to run.
//!
//! A plan reserves every position up to the capacity, and its kernels touch only those in use. So one plan serves all lengths.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::attention::{PANEL, cache};
use tilewright_runtime::{DType, Region, Result, SetKind, fail};

use super::Masking;
use crate::graph::{Graph, Initial, Node, Role, Type, Value};
use crate::lower::{Lowering, read, write};
use crate::machine::in_groups;
use crate::ops::index::IndexCheck;
use crate::ops::{Operator, replaced};

/// The variables of one attention's cache.
#[derive(Clone, Copy, Debug)]
pub struct CachedHeads {
    /// `[batch, heads, panels, width, PANEL]`: each panel of positions is transposed.
    pub keys: Value,
    /// `[batch, heads, capacity, width]`.
    pub values: Value,
}

/// Takes new rows and live lengths, and writes the rows from each sequence's start up to its length.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::ops) struct Append {
    capacity: usize,
}

/// Takes the index of each sequence's source, and the lengths that the sequences then have.
#[derive(Debug, Serialize, Deserialize)]
pub(in crate::ops) struct Reorder(IndexCheck);

impl CachedHeads {
    /// The type that the keys would have as rows.
    fn key_rows(&self, graph: &Graph) -> Type {
        Type::new(graph.dtype(self.keys), &replaced(graph.shape(self.values), 3, graph.shape(self.keys)[3]))
    }
}

impl Graph {
    /// Makes the variables `name.keys` and `name.values`. `keys` is the type of the keys as rows, up to the capacity.
    pub fn cached_heads(&mut self, name: &str, keys: &Type, value_width: usize, role: Role) -> Result<CachedHeads> {
        let &[batch, heads, capacity @ 1..=0xFFFF_FFFF, width @ (1..)] = &keys.shape[..] else {
            fail!(Graph, "a cache of {keys} needs a width of at least 1, and a capacity from 1 to {}", u32::MAX);
        };
        if !matches!(keys.dtype, DType::F32 | DType::F16 | DType::Bf16) {
            fail!(Graph, "a cache holds f32, f16 or bf16, not {}", keys.dtype);
        }
        let mut variable = |field: &str, shape: &[usize]| {
            self.variable(&format!("{name}.{field}"), Type::new(keys.dtype, shape), Initial::Zeros, role)
        };
        Ok(CachedHeads {
            keys: variable("keys", &[batch, heads, capacity.div_ceil(PANEL), width, PANEL])?,
            values: variable("values", &[batch, heads, capacity, value_width])?,
        })
    }

    /// Writes `[keys, values]` to the positions that [`live`](Self::live_lengths) gives each sequence: from its start up
    /// to its length. Any further rows are padding. A run fails if the cache has no room for them.
    pub fn append(&mut self, cache: CachedHeads, new: [Value; 2], live: Value) -> Result {
        let held = [cache.key_rows(self), self.ty(cache.values).clone()];
        let rows = self.check_axis(new[0], 2)?;
        for ((new, held), variable) in new.into_iter().zip(held).zip([cache.keys, cache.values]) {
            self.check_float(new)?;
            let needed = replaced(&held.shape, 2, rows);
            if self.shape(new) != needed {
                fail!(Graph, "the cache takes keys and values of {needed:?}, but was given {:?}", self.shape(new));
            }
            let new = self.without_fp8(new)?;
            self.add(Arc::new(Append { capacity: held.shape[2] }), &[new, live], Vec::new(), &[variable])?;
        }
        Ok(())
    }

    /// As [`Self::attention`], over what the cache holds. `masking` has its live lengths.
    pub fn cached_attention(
        &mut self,
        q: Value,
        cache: CachedHeads,
        masking: Masking,
        scale: Option<f32>,
    ) -> Result<Value> {
        let operands = [q, cache.keys, cache.values];
        self.check_operands(operands, &cache.key_rows(self))?;
        self.add_attention(operands, masking, scale)
    }

    /// Makes each sequence a copy of the one that `sources` names. `lengths` are the `u32` that they then have.
    pub fn reorder_sequences(&mut self, cache: CachedHeads, sources: Value, lengths: Value) -> Result {
        for variable in [cache.keys, cache.values] {
            let check = self.index_check("reorder", sources, "sequences")?;
            self.add(Arc::new(Reorder(check)), &[sources, lengths], Vec::new(), &[variable])?;
        }
        Ok(())
    }
}

impl Operator for Append {
    fn name(&self) -> String {
        "append to cache".into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let new = match lowering.view_of(node.inputs[0]) {
            view if view.strides[3] == 1 => view.clone(),
            _ => lowering.dense_row_major(node.inputs[0]),
        };
        let live = lowering.dense_row_major(node.inputs[1]);
        let cache = lowering.view_of(node.writes[0]).clone();
        let name: Arc<str> = lowering.graph.describe(node.writes[0]).into();
        let heads = new.shape[1];
        let mut task = lowering.task(self.name(), SetKind::Exchange).fallible();
        for (tile, share) in lowering.machine.partition(&new.shape[..2], new.elements()) {
            for (sequence, all) in in_groups(share, heads) {
                let own = new.at(sequence).sliced(0, &(all.start - sequence * heads..all.end - sequence * heads));
                let kernel = cache::Append {
                    dtypes: [new.dtype, cache.dtype],
                    has_panels: cache.shape.len() == 5,
                    heads: all.len(),
                    rows: new.shape[2],
                    width: new.shape[3],
                    strides: [new.strides[1], new.strides[2]],
                    capacity: self.capacity,
                    sequence,
                    name: name.clone(),
                };
                let positions = live.rows(&(sequence..sequence + 1), 2);
                task.add(
                    tile,
                    kernel,
                    vec![read(own.whole()), read(positions), write(cache.rows(&all, cache.strides[1]))],
                );
            }
        }
        lowering.push(task);
        Ok(())
    }
}

impl Operator for Reorder {
    fn name(&self) -> String {
        "reorder cache".into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let [sources, lengths] = [0, 1].map(|index| lowering.dense_row_major(node.inputs[index]));
        let cache = lowering.view_of(node.writes[0]).clone();
        let (batch, head_elements) = (cache.shape[0], cache.strides[1]);
        let panel_bytes = PANEL * cache.shape[3] * cache.dtype.bytes();
        let scratch = Region::contiguous(lowering.scratch(), 0..batch * panel_bytes);
        let mut task = lowering.task(self.name(), SetKind::Exchange).fallible();
        for (tile, heads) in lowering.machine.partition(&cache.shape[1..2], cache.elements() / 16) {
            for head in heads {
                let own =
                    cache.block(&(0..batch), &(head * head_elements..(head + 1) * head_elements), cache.strides[0]);
                let kernel = cache::Reorder { sources: self.0.indices(batch, 0), panel_bytes };
                task.add(tile, kernel, vec![write(scratch), read(sources.whole()), read(lengths.whole()), write(own)]);
            }
        }
        lowering.push(task);
        Ok(())
    }
}
