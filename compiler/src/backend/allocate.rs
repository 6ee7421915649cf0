//! The static memory plan. Buffers share bytes when their lives do not overlap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;
use tilewright_runtime::{ALIGNMENT, Buffer, BufferId, Motion, Space, padded};

use super::schedule::Schedule;
use crate::lower::{Life, Storage, Task};

/// From this size on, a block's memory is worth a second attempt, unless that would take too long.
const TIGHT_BYTES: usize = 8 << 20;
const MAX_TIGHT_BUFFERS: usize = 512;

/// A buffer, with its first and its last use.
type Lifetime = (BufferId, RangeInclusive<usize>);

pub struct Allocator<'a> {
    storage: &'a [Storage],
    pub buffers: Vec<Buffer>,
    persistent_bytes: usize,
    pub shared_bytes: usize,
    pub local_bytes: usize,
    reuses: bool,
}

impl<'a> Allocator<'a> {
    /// Gives an address to each buffer that outlives a block. `bound` has the index of each that is not in the arena.
    pub fn new(storage: &'a [Storage], bound: &FxHashMap<BufferId, usize>, reuses: bool) -> Self {
        let mut end = 0usize;
        let mut buffers = Vec::with_capacity(storage.len());
        for (index, Storage { name, bytes, life }) in storage.iter().enumerate() {
            let (space, offset, bytes) = match (bound.get(&BufferId(index)), life) {
                (Some(&index), _) => (Space::Bound(index), 0, *bytes),
                (None, Life::Persistent) => (Space::Shared, end, *bytes),
                (None, _) => (Space::Shared, 0, 0),
            };
            if space == Space::Shared {
                end = end.saturating_add(padded(bytes));
            }
            buffers.push(Buffer { name: name.clone(), space, offset, bytes, motion: Motion::Still });
        }
        Self { storage, buffers, persistent_bytes: end, shared_bytes: end, local_bytes: 0, reuses }
    }

    /// Gives an address to each other buffer of a schedule. One that a single phase uses becomes local to each tile.
    pub fn allocate(&mut self, Schedule { phases, cycles, .. }: &mut Schedule) {
        // The first and last use, as a phase and a task.
        let mut lives: FxHashMap<BufferId, [(usize, usize); 2]> = FxHashMap::default();
        let mut windows = Vec::new();
        for (phase, tasks) in phases.iter().enumerate() {
            for (position, task) in tasks.iter().enumerate() {
                for (_, operand) in task.operands() {
                    let mut buffer = operand.region.buffer;
                    if let Life::Window(whole, offset, motion) = self.storage[buffer.0].life {
                        windows.push((std::mem::replace(&mut buffer, whole), (whole, offset, motion)));
                    }
                    if !matches!(self.storage[buffer.0].life, Life::Persistent | Life::Variable) {
                        lives.entry(buffer).or_insert([(phase, position); 2])[1] = (phase, position);
                    }
                }
            }
        }
        // What is used both inside and outside a loop lives through all of it.
        for Range { start, end } in cycles.iter().map(|cycle| cycle.phases.clone()) {
            for [(first, _), (last, _)] in lives.values_mut() {
                if *first < end && *last >= start && (*first < start || *last >= end) {
                    *first = start.min(*first);
                    *last = (end - 1).max(*last);
                }
            }
        }
        let mut shared = Vec::new();
        let mut local = vec![Vec::new(); phases.len()];
        for (buffer, [first, last]) in lives {
            let life = self.storage[buffer.0].life;
            if life == Life::Scratch || first.0 == last.0 && life != Life::Shared && self.reuses {
                self.buffers[buffer.0].space = Space::Local;
                local[first.0].push((buffer, first.1..=last.1));
            } else {
                self.buffers[buffer.0].bytes = self.storage[buffer.0].bytes;
                shared.push((buffer, first.0..=if self.reuses { last.0 } else { phases.len() }));
            }
        }
        let mut top = self.pack(&mut shared, self.persistent_bytes);
        if top - self.persistent_bytes >= TIGHT_BYTES && shared.len() <= MAX_TIGHT_BUFFERS {
            top = self.pack_tightly(&mut shared, top);
        }
        self.shared_bytes = self.shared_bytes.max(top);
        for (window, (whole, offset, motion)) in windows {
            let offset = self.buffers[whole.0].offset + offset;
            let bytes = self.storage[window.0].bytes;
            let space = self.buffers[whole.0].space;
            self.buffers[window.0] = Buffer { space, offset, bytes, motion, ..self.buffers[window.0].clone() };
        }
        for (tasks, mut lives) in phases.iter_mut().zip(local) {
            self.rebase(tasks);
            self.local_bytes = self.local_bytes.max(self.pack(&mut lives, 0));
        }
    }

    /// Shrinks each local buffer to the largest part that one tile uses.
    fn rebase(&mut self, tasks: &mut [Task]) {
        let mut starts: FxHashMap<(usize, BufferId), usize> = FxHashMap::default();
        for (tile, operand) in tasks.iter().flat_map(Task::operands).filter(|(_, operand)| !operand.region.is_empty()) {
            let start = starts.entry((tile, operand.region.buffer)).or_insert(usize::MAX);
            *start = (*start).min(operand.region.offset / ALIGNMENT * ALIGNMENT);
        }
        for (tile, vertex) in tasks.iter_mut().flat_map(|task| &mut task.vertices) {
            for region in vertex.operands.iter_mut().map(|operand| &mut operand.region) {
                let buffer = &mut self.buffers[region.buffer.0];
                if buffer.space == Space::Local && !region.is_empty() {
                    region.offset -= starts[&(*tile, region.buffer)];
                    buffer.bytes = buffer.bytes.max(region.hull().end);
                }
            }
        }
    }

    /// Places the largest buffers first, which leaves fewer gaps but takes quadratic time. It keeps the addresses that
    /// they have unless that ends below `top`, and returns the end.
    fn pack_tightly(&mut self, lives: &mut [Lifetime], top: usize) -> usize {
        lives.sort_by_key(|(buffer, _)| Reverse(self.buffers[buffer.0].bytes));
        // In the order of their addresses.
        let mut placed: Vec<(Range<usize>, &Lifetime)> = Vec::with_capacity(lives.len());
        for entry @ (buffer, life) in &*lives {
            let bytes = padded(self.buffers[buffer.0].bytes);
            let mut start = self.persistent_bytes;
            for (taken, _) in
                placed.iter().filter(|(_, (_, other))| other.start() <= life.end() && life.start() <= other.end())
            {
                if start.saturating_add(bytes) <= taken.start {
                    break;
                }
                start = start.max(taken.end);
            }
            let position = placed.partition_point(|(taken, _)| taken.start <= start);
            placed.insert(position, (start..start.saturating_add(bytes), entry));
        }
        let end = placed.iter().map(|(taken, _)| taken.end).max().unwrap_or(top);
        if end < top {
            placed.iter().for_each(|(taken, (buffer, _))| self.buffers[buffer.0].offset = taken.start);
        }
        end.min(top)
    }

    /// Gives each buffer the lowest offset from `base` that is free for its life, and returns the end.
    fn pack(&mut self, lives: &mut [Lifetime], base: usize) -> usize {
        lives.sort_by_key(|(buffer, life)| (*life.start(), Reverse(self.buffers[buffer.0].bytes), *buffer));
        // The last use, start and end of each placed buffer; and the end of each gap, by its start.
        let mut alive = BinaryHeap::<Reverse<(usize, _, _)>>::new();
        let mut gaps = BTreeMap::from([(base, usize::MAX)]);
        let mut top = base;
        for (buffer, life) in &*lives {
            while let Some(&Reverse((_, start, end))) = alive.peek().filter(|Reverse((last, ..))| last < life.start()) {
                alive.pop();
                let end = gaps.remove(&end).unwrap_or(end);
                let before = gaps.range(..start).next_back().filter(|(_, gap_end)| **gap_end == start);
                gaps.insert(before.map_or(start, |(start, _)| *start), end);
            }
            let bytes = padded(self.buffers[buffer.0].bytes);
            // The last gap reaches `usize::MAX`, so a buffer that fits none is too big for any machine. Mapping that size fails.
            let Some((&offset, &end)) = gaps.iter().find(|(start, end)| *end - *start >= bytes) else {
                return usize::MAX;
            };
            self.buffers[buffer.0].offset = offset;
            if bytes > 0 {
                gaps.remove(&offset);
                gaps.extend((offset + bytes < end).then_some((offset + bytes, end)));
                alive.push(Reverse((*life.end(), offset, offset + bytes)));
            }
            top = top.max(offset + bytes);
        }
        top
    }
}
