//! Takes a chain of layers band by band, so that the large tensors between them never leave the cache.
//!
//! Each tile gets some rows of the last result, and cuts them into bands. For each band, every layer computes the rows
//! that the next one needs, into scratch memory. Rows that the band before needed too are moved to the front and kept:
//!
//! ```text
//! rows of the expansion     0 1 2 3 4 5 6 7 8 9
//! band 0 needs              █ █ █ █
//! band 1 needs                  ░ ░ █ █             █ computed
//! band 2 needs                      ░ ░ █ █         ░ kept
//! ```
//!
//! Only at the border between two tiles are rows computed twice. Each sum has the same terms in the same order as
//! without bands, so no result changes.

mod cut;

use rustc_hash::FxHashMap;
use smallvec::{SmallVec, smallvec};
use tilewright_codelets::index::Concat;
use tilewright_runtime::{BufferId, Region, Result};

pub(crate) use self::cut::Banding;
use self::cut::{Cut, Link, Rows, bands, cut};
use super::describe::Subject;
use super::{Life, Lowering, Task, read, write};
use crate::Optimisation;
use crate::graph::{Node, Value};
use crate::machine::blocks;

/// Longer chains would compute too much twice, and take long to search.
const MAX_CHAIN: usize = 5;

/// Nodes that are lowered together. Most stand alone.
type Path<'a> = SmallVec<[&'a Node; 2]>;

fn result(node: &Node) -> Option<Value> {
    let [result] = node.epilogue.as_deref().unwrap_or(node).outputs[..] else { return None };
    Some(result)
}

impl Lowering<'_> {
    /// The nodes of a block, in groups that are lowered together. In a group of several, each is the only reader of the
    /// large result of the one before, and all have moved down to the last one's position.
    pub(super) fn paths<'n>(&self, nodes: &'n [Node]) -> Vec<Path<'n>> {
        let mut paths: Vec<Path<'_>> = nodes.iter().map(|node| smallvec![node]).collect();
        let is_plain = self.partition.is_none() && self.placements.is_empty() && !self.finds_nan;
        if !is_plain || self.machine.scratch_bytes != usize::MAX || self.skipped.contains(&Optimisation::Fusion) {
            return paths;
        }
        // The large results since the last assignment, each with the position of its path.
        let mut open = FxHashMap::<Value, usize>::default();
        for (position, node) in nodes.iter().enumerate() {
            if node.has_effect() {
                open.clear();
            }
            if !node.op.works_in_bands() {
                continue;
            }
            if let Some(earlier) = open.remove(&node.inputs[0]) {
                paths[position] = std::mem::take(&mut paths[earlier]);
                paths[position].push(node);
            }
            let is_large =
                |value: Value| self.graph.ty(value).bytes() / self.machine.threads > self.machine.l2_bytes / 2;
            open.extend(result(node).filter(|&own| is_large(own) && self.is_read_once(own)).map(|own| (own, position)));
        }
        paths
    }

    /// Lowers a path, with those stretches of it in bands for which that saves the most.
    pub(super) fn lower_path(&mut self, path: &[&Node]) -> Result {
        let mut links = Vec::new();
        for &node in path {
            match node.op.banding(node, self) {
                Some(banding) => {
                    let row_bytes = result(node).map_or(0, |result| self.graph.ty(result).bytes() / banding.rows);
                    links.push(Link { node, banding, row_bytes });
                }
                None => {
                    self.lower_links(&std::mem::take(&mut links))?;
                    self.lower_node(node)?;
                }
            }
        }
        self.lower_links(&links)
    }

    fn lower_links(&mut self, links: &[Link<'_>]) -> Result {
        // For the links from each on: the most cycles that can be saved, and the first chain's length and cut.
        let mut best = vec![(0.0, 1, None); links.len() + 1];
        for first in (0..links.len()).rev() {
            best[first].0 = best[first + 1].0;
            for end in first + 2..=links.len().min(first + MAX_CHAIN) {
                if let Some(cut) = cut(&links[first..end], &self.machine)
                    && cut.gain + best[end].0 > best[first].0
                {
                    best[first] = (cut.gain + best[end].0, end - first, Some(cut));
                }
            }
        }
        let mut first = 0;
        while first < links.len() {
            let (_, length, cut) = best[first];
            match cut {
                Some(cut) => self.lower_chain(&links[first..first + length], cut)?,
                None => self.lower_node(links[first].node)?,
            }
            first += length;
        }
        Ok(())
    }

    fn lower_chain(&mut self, chain: &[Link<'_>], cut: Cut) -> Result {
        let bands = bands(chain, cut, &self.machine);
        let first_plan = self.plans.len();
        let mut tasks = Vec::new();
        for (index, Link { node, .. }) in chain.iter().enumerate() {
            self.begin(node);
            let rows = Vec::from_iter(bands.iter().map(|(_, rows)| rows[index].new.clone()));
            tasks.push(node.op.lower_in_bands(node, self, &rows)?);
        }
        // The buffer of each result but the last, and the bytes in one of its rows.
        let between = chain[..chain.len() - 1].iter();
        let between = between.filter_map(|link| Some((self.view_of(result(link.node)?).buffer, link.row_bytes)));
        let between: Vec<(BufferId, usize)> = between.collect();
        for (buffer, _) in &between {
            self.storage[buffer.0].life = Life::Scratch;
        }

        self.subject =
            Subject::of_chain(&Vec::from_iter(chain.iter().map(|link| link.node)), self.graph, self.is_terse);
        let names = Vec::from_iter(tasks.iter().map(|task| task.set.name.as_str()));
        let mut merged = self.task(format!("in bands: {}", names.join("; ")), tasks[0].set.kind);
        merged.is_fallible = tasks.iter().any(|task| task.is_fallible);
        merged.plans = first_plan..self.plans.len();
        // The operations have put a band's number where a vertex's tile belongs, and the sort keeps them in order.
        let mut vertices = Vec::from_iter(tasks.into_iter().flat_map(|task| task.vertices));
        vertices.sort_by_cached_key(|(band, _)| *band);
        let mut vertices = vertices.into_iter().peekable();
        for (band, (tile, rows)) in bands.iter().enumerate() {
            for (index, &(buffer, row_bytes)) in between.iter().enumerate() {
                let Rows { needed, new } = &rows[index];
                if needed.start < new.start {
                    let shift = needed.start - bands[band - 1].1[index].needed.start;
                    move_to_front(
                        &mut merged,
                        *tile,
                        buffer,
                        shift * row_bytes,
                        (new.start - needed.start) * row_bytes,
                    );
                }
            }
            while let Some((_, mut vertex)) = vertices.next_if(|(own, _)| *own == band) {
                for region in
                    vertex.operands.iter_mut().map(|operand| &mut operand.region).filter(|own| !own.is_empty())
                {
                    if let Some(index) = between.iter().position(|(buffer, _)| *buffer == region.buffer) {
                        region.offset -= rows[index].needed.start * between[index].1;
                    }
                }
                merged.vertices.push((*tile, vertex));
            }
        }
        self.push(merged);
        Ok(())
    }
}

/// Moves so many `bytes` down by `shift`, to the start of a buffer. A vertex cannot read what it writes, so it may take several.
fn move_to_front(task: &mut Task, tile: usize, buffer: BufferId, shift: usize, bytes: usize) {
    for part in blocks(0..if shift == 0 { 0 } else { bytes }, shift) {
        let source = Region::contiguous(buffer, part.start + shift..part.end + shift);
        let copy = Concat { row_bytes: vec![part.len()], skipped: 0 };
        task.add(tile, copy, vec![write(Region::contiguous(buffer, part)), read(source)]);
    }
}
