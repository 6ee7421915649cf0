//! Where the parts of a mapped variable lie in its memory.
//!
//! A part holds its own elements, and room around them for the halo that its vertices read from other parts. So a codelet
//! gets one view of both, and an exchange copies only the halo.
//!
//! ```text
//! ┌ held ────────────┐
//! │ ┌ own ─────────┐ │ ◄── halo, filled by an exchange
//! │ │              │ │
//! │ └──────────────┘ │
//! └──────────────────┘
//! ```

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::boxes::BoxCopy;
use tilewright_runtime::{ALIGNMENT, BufferId, Region, Result};

use super::{BufferView, row_major};
use crate::Machine;
use crate::graph::{Area, Graph, Move, Type, Value};
use crate::passes::prune::Blocks;

/// Parts start this far apart, since a core prefetches cache lines in pairs.
const PART_ALIGNMENT: usize = 2 * ALIGNMENT;

/// The placement of each mapped variable.
pub type Placements = BTreeMap<Value, Arc<Placement>>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Part {
    pub tile: usize,
    pub own: Area,
    pub held: Area,
    /// Where its memory starts, in elements.
    offset: usize,
}

/// The parts of one variable.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    ty: Type,
    pub(crate) parts: Vec<Part>,
    bytes: usize,
}

/// A block of a mapped variable that a vertex reads.
pub(crate) struct PartRead {
    pub variable: Value,
    pub tile: usize,
    pub area: Area,
}

/// Places every mapped variable. Those that are `fixed` are in memory already, and stay as they are.
pub(crate) fn place(
    graph: &Graph,
    blocks: &Blocks,
    machine: &Machine,
    fixed: &[(Value, Layout<'_>)],
) -> Result<Placements> {
    let mut placements = Placements::new();
    let is_fixed = |variable: Value| fixed.iter().any(|(other, _)| *other == variable);
    for variable in (0..graph.values().len()).map(Value) {
        if let Some(mapping) = graph.mapping(variable).filter(|_| !is_fixed(variable)) {
            let parts = mapping.parts(&graph.describe(variable), graph.shape(variable), machine)?.into_iter();
            let parts = parts.map(|(tile, own)| Part { tile, held: own.clone(), own, offset: 0 }).collect();
            placements.insert(variable, Placement { ty: graph.ty(variable).clone(), parts, bytes: 0 }.into());
        }
    }
    placements.extend(fixed.iter().filter_map(|(variable, layout)| Some((*variable, layout.placement?.clone()))));
    if placements.is_empty() {
        return Ok(placements);
    }
    for node in blocks.nodes.iter().flatten() {
        for PartRead { variable, tile, area } in node.op.part_reads(node, graph, &placements, machine) {
            // A vertex gets a copy of what its own set writes.
            if let Some(placement) =
                placements.get_mut(&variable).filter(|_| !is_fixed(variable) && !node.writes.contains(&variable))
                && let Some(index) = placement.nearest(&area, Some(tile))
            {
                let part = &mut Arc::make_mut(placement).parts[index];
                part.held = part.held.hull(&area);
            }
        }
    }
    for (_, placement) in placements.iter_mut().filter(|(variable, _)| !is_fixed(**variable)) {
        let Placement { ty, parts, bytes } = Arc::make_mut(placement);
        for part in parts {
            part.offset = *bytes / ty.dtype.bytes();
            *bytes += (part.held.elements() * ty.dtype.bytes()).next_multiple_of(PART_ALIGNMENT);
        }
    }
    Ok(placements)
}

impl Placement {
    /// The size of its memory.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Each part's tile, and the bytes that it holds.
    pub(crate) fn holdings(&self) -> impl Iterator<Item = (usize, usize)> {
        self.parts.iter().map(|part| (part.tile, part.held.elements() * self.ty.dtype.bytes()))
    }

    /// The first of the parts that own the most of `area`, among those of a tile if one is given.
    pub(crate) fn nearest(&self, area: &Area, tile: Option<usize>) -> Option<usize> {
        let parts = self.parts.iter().enumerate().filter(|(_, part)| tile.is_none_or(|tile| part.tile == tile));
        let shares = parts.map(|(index, part)| (index, part.own.shared_elements(area)));
        shares.filter(|(_, share)| *share > 0).rev().max_by_key(|(_, share)| *share).map(|(index, _)| index)
    }

    /// Where a part holds `area`, if the variable's memory is `buffer`.
    pub(crate) fn view(&self, buffer: BufferId, part: &Part, area: &Area) -> BufferView {
        let shape = part.held.shape();
        let held = BufferView::dense(buffer, self.ty.dtype, &shape, &row_major(shape.len()));
        BufferView { offset: part.offset, ..held }.area(&area.within(&part.held))
    }

    /// Calls `copy` with each run of own elements, as its bytes in the variable's memory and in row-major order.
    fn for_each_run(&self, mut copy: impl FnMut(std::ops::Range<usize>, std::ops::Range<usize>)) {
        let Type { dtype, shape } = &self.ty;
        let whole = BufferView::dense(BufferId(0), *dtype, shape, &row_major(shape.len()));
        let row = |region: &Region, row: usize| {
            let start = region.offset + row * region.pitch;
            start..start + region.row_bytes
        };
        for part in &self.parts {
            for [stored, plain] in self.view(BufferId(0), part, &part.own).regions_with(&whole.area(&part.own)) {
                (0..stored.rows).for_each(|index| copy(row(&stored, index), row(&plain, index)));
            }
        }
    }
}

/// How a variable or a constant lies in its memory.
#[derive(Clone, Copy, Debug)]
pub struct Layout<'a> {
    /// Its strides, unless it is mapped.
    pub view: &'a BufferView,
    /// Its parts, if it is.
    pub placement: Option<&'a Arc<Placement>>,
}

impl Layout<'_> {
    /// The size of its memory.
    pub fn bytes(self) -> usize {
        self.placement.map_or(self.view.elements() * self.view.dtype.bytes(), |placement| placement.bytes)
    }

    /// Whether its memory holds just its elements, in row-major order.
    pub fn is_row_major(self) -> bool {
        self.placement.is_none() && self.view.is_row_major()
    }

    /// Copies row-major `bytes` to their places in its `memory`.
    pub fn store(self, bytes: &[u8], memory: &mut [u8]) {
        match self.placement {
            Some(placement) => placement.for_each_run(|stored, plain| memory[stored].copy_from_slice(&bytes[plain])),
            None => self.view.store(bytes, memory),
        }
    }

    /// The copies that [`store`](Self::store) makes, for a program without the compiler.
    pub fn boxes(self) -> Vec<BoxCopy> {
        let whole = self.view.as_row_major();
        let copy = |plain: &BufferView, stored: &BufferView| Move::between(plain, stored).0;
        let Some(placement) = self.placement else { return vec![copy(&whole, self.view)] };
        let of_part = |part: &Part| copy(&whole.area(&part.own), &placement.view(BufferId(0), part, &part.own));
        placement.parts.iter().map(of_part).collect()
    }

    /// The reverse of [`Self::store`].
    pub fn load(self, memory: &[u8], bytes: &mut [u8]) {
        match self.placement {
            Some(placement) => placement.for_each_run(|stored, plain| bytes[plain].copy_from_slice(&memory[stored])),
            None => self.view.load(memory, bytes),
        }
    }
}
