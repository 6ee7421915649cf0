//! The copies through which vertices reach mapped variables.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;
use tilewright_codelets::index::CopyRows;
use tilewright_runtime::{Result, SetKind};

use super::{BufferView, Life, Lowering, Task, read, row_major, write};
use crate::graph::{Area, Node, Value};
use crate::ops::map::Map;

fn add_copy(task: &mut Task, tile: usize, source: &BufferView, target: &BufferView) {
    for [from, to] in source.regions_with(target) {
        task.add(tile, CopyRows, vec![read(from), write(to)]);
    }
}

/// What one tile touches of a mapped variable.
#[derive(Clone, Copy)]
pub(crate) struct Access {
    pub variable: Value,
    pub tile: usize,
    pub writes: bool,
}

/// The exchanges before and after one compute set.
pub(crate) struct Exchange {
    before: Task,
    after: Task,
    /// The variables that the set writes.
    written: Vec<Value>,
    /// The pieces of each part's halo that `before` fills.
    fetched: FxHashMap<(Value, usize), Vec<Area>>,
    is_used: bool,
}

impl Exchange {
    pub fn new(lowering: &Lowering<'_>, node: &Node) -> Self {
        let name = node.op.name();
        Self {
            before: lowering.part_task(format!("inputs of {name}"), "a vertex reads beyond its tile's part"),
            after: lowering.part_task(format!("results of {name}"), "a vertex writes beyond its tile's part"),
            written: node.writes.clone(),
            fetched: FxHashMap::default(),
            is_used: false,
        }
    }

    /// Memory in which a vertex finds `area`. That is its tile's part if it can be, and otherwise a row-major copy.
    pub fn block(&mut self, lowering: &mut Lowering<'_>, access: Access, area: &Area) -> BufferView {
        self.in_place(lowering, access, area, |_| true).unwrap_or_else(|| {
            let copy = lowering.copy_of_parts(access.variable, &area.shape(), access.writes);
            self.through(lowering, access, area, &copy);
            copy
        })
    }

    /// As [`Self::block`], for areas that must follow one another in memory.
    pub fn span(&mut self, lowering: &mut Lowering<'_>, access: Access, areas: &[Area]) -> BufferView {
        if let [area] = areas
            && let Some(view) = self.in_place(lowering, access, area, BufferView::is_row_major)
        {
            return view;
        }
        let copy = lowering.copy_of_parts(access.variable, &[areas.iter().map(Area::elements).sum()], access.writes);
        let mut offset = 0;
        for area in areas {
            let piece = BufferView::dense(copy.buffer, copy.dtype, &area.shape(), &row_major(area.0.len()));
            self.through(lowering, access, area, &BufferView { offset, ..piece });
            offset += area.elements();
        }
        copy
    }

    /// The view of `area` in a part of the tile, if it has one that `suits`. What the part does not own is fetched.
    fn in_place(
        &mut self,
        lowering: &Lowering<'_>,
        Access { variable, tile, writes }: Access,
        area: &Area,
        suits: impl Fn(&BufferView) -> bool,
    ) -> Option<BufferView> {
        self.is_used = true;
        let placement = &lowering.placements[&variable];
        let buffer = lowering.view_of(variable).buffer;
        let index = placement.nearest(area, Some(tile))?;
        let part = &placement.parts[index];
        // A set reads its inputs as they were before it wrote.
        let is_there = if writes {
            part.own.contains(area)
        } else {
            part.held.contains(area) && !self.written.contains(&variable)
        };
        let view = is_there.then(|| placement.view(buffer, part, area)).filter(suits)?;
        let fetched = self.fetched.entry((variable, index)).or_default();
        for (_, owner) in placement.parts.iter().enumerate().filter(|(other, _)| *other != index) {
            let needed = Vec::from_iter(owner.own.intersection(area));
            let missing = fetched
                .iter()
                .fold(needed, |needed, done| needed.into_iter().flat_map(|piece| piece.without(done)).collect());
            for piece in missing {
                add_copy(
                    &mut self.before,
                    tile,
                    &placement.view(buffer, owner, &piece),
                    &placement.view(buffer, part, &piece),
                );
                fetched.push(piece);
            }
        }
        Some(view)
    }

    /// Fills `copy` with `area` before the set, and writes it back afterwards if the set changes it.
    fn through(
        &mut self,
        lowering: &Lowering<'_>,
        Access { variable, tile, writes }: Access,
        area: &Area,
        copy: &BufferView,
    ) {
        self.is_used = true;
        let placement = &lowering.placements[&variable];
        let buffer = lowering.view_of(variable).buffer;
        for (owner, piece) in placement.parts.iter().filter_map(|part| Some((part, part.own.intersection(area)?))) {
            let [owned, copied] = [placement.view(buffer, owner, &piece), copy.area(&piece.within(area))];
            add_copy(&mut self.before, tile, &owned, &copied);
            if writes {
                add_copy(&mut self.after, owner.tile, &copied, &owned);
            }
        }
    }

    /// Adds the compute set to the block, between its exchanges.
    pub fn around(self, lowering: &mut Lowering<'_>, compute: Task) {
        lowering.push(self.before);
        lowering.push(Task { is_pinned: self.is_used, ..compute });
        lowering.push(self.after);
    }
}

impl Lowering<'_> {
    pub fn is_mapped(&self, value: Value) -> bool {
        self.placements.contains_key(&value)
    }

    fn part_task(&self, name: String, reason: &str) -> Task {
        Task { is_pinned: true, ..self.task(name, SetKind::Exchange).because(reason) }
    }

    fn copy_of_parts(&mut self, variable: Value, shape: &[usize], is_written_again: bool) -> BufferView {
        let copy =
            self.temporary(&format!("a copy of {}", self.graph.describe(variable)), self.graph.dtype(variable), shape);
        if is_written_again {
            self.storage[copy.buffer.0].life = Life::Shared;
        }
        copy
    }

    /// Copies between a mapped variable, whose memory is that of `mapped`, and all its elements in `whole`.
    pub(super) fn move_parts(&mut self, variable: Value, mapped: &BufferView, whole: &BufferView, gathers: bool) {
        let name = self.graph.describe(variable);
        let mut task = match gathers {
            true => self.part_task(format!("gather {name}"), "a mapped variable is needed in one piece"),
            false => self.part_task(format!("scatter {name}"), "a mapped variable is assigned in one piece"),
        };
        let placement = &self.placements[&variable];
        for part in &placement.parts {
            let [owned, copied] = [placement.view(mapped.buffer, part, &part.own), whole.area(&part.own)];
            let [source, target] = if gathers { [&owned, &copied] } else { [&copied, &owned] };
            add_copy(&mut task, part.tile, source, target);
        }
        self.push(task);
    }

    /// Lowers a node whose operator knows nothing of parts. Each mapped variable that it touches is in one piece meanwhile.
    pub(super) fn lower_in_one_piece(&mut self, node: &Node) -> Result {
        let writes =
            Vec::from_iter(node.writes.iter().chain(node.epilogue.iter().flat_map(|map| &map.writes)).copied());
        let touched = node.reads().chain(writes.iter().copied()).filter(|&value| self.is_mapped(value));
        let mut mapped = Vec::new();
        for variable in BTreeSet::from_iter(touched) {
            let view = self.view_of(variable).clone();
            let is_written = writes.contains(&variable);
            let key = (view.clone(), view.order(), view.dtype);
            let whole = if !is_written {
                let whole = self.copies.get(&key).cloned().unwrap_or_else(|| self.gather(variable, &view));
                self.copies.insert(key, whole.clone());
                whole
            } else if node.op::<Map>().is_some() && node.reads().all(|input| input != variable) {
                BufferView { buffer: self.copy_of_parts(variable, &view.shape, true).buffer, ..view.clone() }
            } else {
                // Earlier views may still read a shared copy, so an assignment gets its own.
                let whole = self.gather(variable, &view);
                self.storage[whole.buffer.0].life = Life::Shared;
                whole
            };
            self.alias(variable, whole.clone());
            mapped.push((variable, view, whole));
        }
        node.op.lower(node, self)?;
        for (variable, view, whole) in mapped {
            if writes.contains(&variable) {
                self.copies.clear();
                let order = row_major(view.shape.len());
                let plain = if whole.is_row_major() { whole } else { self.copy(&whole, &order, whole.dtype) };
                self.move_parts(variable, &view, &plain, false);
            }
            self.alias(variable, view);
        }
        Ok(())
    }

    /// A new copy of a mapped variable, in the layout that it would have without the mapping. That decides how sums round.
    fn gather(&mut self, variable: Value, mapped: &BufferView) -> BufferView {
        let plain = self.copy_of_parts(variable, &mapped.shape, false);
        self.move_parts(variable, mapped, &plain, true);
        let whole = if mapped.is_row_major() { plain } else { self.copy(&plain, &mapped.order(), plain.dtype) };
        BufferView { buffer: whole.buffer, ..mapped.clone() }
    }
}
