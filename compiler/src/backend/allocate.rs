//! The static memory plan. Buffers share bytes when their lives do not overlap.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::{Range, RangeInclusive};

use rustc_hash::FxHashMap;
use tilewright_runtime::{ALIGNMENT, Buffer, BufferId, Motion, Space};

use super::schedule::Schedule;
use crate::lower::{Life, Storage, Task};

pub struct Allocator<'a> {
    storage: &'a [Storage],
    pub buffers: Vec<Buffer>,
    persistent_bytes: usize,
    pub shared_bytes: usize,
    pub local_bytes: usize,
    pub remote: Vec<(String, usize)>,
    reuses: bool,
}

/// The room that a buffer takes. The gap keeps big tensors of one size out of each other's cache sets.
fn padded(bytes: usize) -> usize {
    bytes.next_multiple_of(ALIGNMENT) + if bytes >= 4096 { 5 * ALIGNMENT } else { 0 }
}

impl<'a> Allocator<'a> {
    /// Gives an address to each buffer that outlives a block.
    pub fn new(storage: &'a [Storage], reuses: bool) -> Self {
        let mut end = 0usize;
        let mut buffers = Vec::new();
        let mut remote = Vec::new();
        for Storage { name, bytes, life, is_remote } in storage {
            if *is_remote {
                buffers.push(Buffer {
                    name: name.clone(),
                    space: Space::Remote(remote.len()),
                    offset: 0,
                    bytes: *bytes,
                    motion: Motion::Still,
                });
                remote.push((name.clone(), *bytes));
                continue;
            }
            let lasts = matches!(life, Life::Persistent | Life::Variable);
            let (offset, bytes) = if lasts { (end, *bytes) } else { (0, 0) };
            buffers.push(Buffer { name: name.clone(), space: Space::Shared, offset, bytes, motion: Motion::Still });
            end = end.saturating_add(padded(bytes));
        }
        Self { storage, buffers, persistent_bytes: end, shared_bytes: end, local_bytes: 0, remote, reuses }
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
        self.shared_bytes = self.shared_bytes.max(self.pack(shared, self.persistent_bytes));
        for (window, (whole, offset, motion)) in windows {
            let offset = self.buffers[whole.0].offset + offset;
            let bytes = self.storage[window.0].bytes;
            self.buffers[window.0] = Buffer { offset, bytes, motion, ..self.buffers[window.0].clone() };
        }
        for (tasks, lives) in phases.iter_mut().zip(local) {
            self.rebase(tasks);
            self.local_bytes = self.local_bytes.max(self.pack(lives, 0));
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

    /// Gives each buffer the lowest offset from `base` that is free for its life, and returns the end.
    fn pack(&mut self, mut lives: Vec<(BufferId, RangeInclusive<usize>)>, base: usize) -> usize {
        lives.sort_by_key(|(buffer, life)| (*life.start(), Reverse(self.buffers[buffer.0].bytes), *buffer));
        // The last use, start and end of each placed buffer; and the end of each gap, by its start.
        let mut alive = BinaryHeap::<Reverse<(usize, _, _)>>::new();
        let mut gaps = BTreeMap::from([(base, usize::MAX)]);
        let mut top = base;
        for (buffer, life) in lives {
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
