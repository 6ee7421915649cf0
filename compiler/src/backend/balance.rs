//! Load balancing. Lowering starts every task on the first tile, so those that are too small for all threads would pile
//! up there. An optimiser has hundreds of them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;
use tilewright_runtime::{BufferId, Vertex};

use crate::Machine;
use crate::groups::Groups;
use crate::lower::{Life, Storage, Task};

/// Work is estimated as the bytes that it touches, and starting a vertex counts as so many.
const VERTEX_BYTES: usize = 2 << 10;
/// Less work than this is done before another thread would have started.
const WORTH_MOVING: usize = 128 << 10;

/// Tasks that meet in a buffer that one of them writes. They must keep their order, and so move together or not at all.
#[derive(Default)]
struct Group {
    tasks: Vec<usize>,
    /// On each thread that it uses.
    work: BTreeMap<usize, usize>,
    is_fixed: bool,
}

impl Group {
    fn total(&self) -> usize {
        self.work.values().fold(0, |all, own| all.saturating_add(*own))
    }

    /// By how many threads it can move up without reaching one of its own, or the end.
    fn room(&self, threads: usize) -> usize {
        let next = self.work.keys().copied().skip(1).chain([threads]);
        self.work.keys().zip(next).map(|(own, next)| next - own - 1).min().filter(|_| !self.is_fixed).unwrap_or(0)
    }
}

fn work_of(vertex: &Vertex) -> usize {
    let bytes = vertex.operands.iter().map(|operand| operand.region.rows.saturating_mul(operand.region.row_bytes));
    bytes.fold(VERTEX_BYTES, usize::saturating_add)
}

fn groups(tasks: &[Task], storage: &[Storage], tiles_per_thread: usize) -> Vec<Group> {
    let mut users = FxHashMap::<BufferId, (bool, Vec<usize>)>::default();
    for (index, task) in tasks.iter().enumerate() {
        for (_, operand) in task.operands().filter(|(_, own)| storage[own.region.buffer.0].life != Life::Scratch) {
            let buffer = operand.region.buffer;
            let (is_written, list) = users.entry(buffer).or_default();
            *is_written |= operand.writes;
            list.extend((list.last() != Some(&index)).then_some(index));
        }
    }
    let mut joined = Groups::new(tasks.len());
    for (_, list) in users.values().filter(|(is_written, _)| *is_written) {
        list.iter().for_each(|&task| joined.join(list[0], task));
    }
    let mut groups = BTreeMap::<usize, Group>::new();
    for (index, task) in tasks.iter().enumerate() {
        let group = groups.entry(joined.first(index)).or_default();
        group.tasks.push(index);
        // Of several errors, that of the lowest tile is reported.
        group.is_fixed |= task.is_fallible || task.is_pinned;
        for (tile, vertex) in &task.vertices {
            let work = group.work.entry(tile / tiles_per_thread).or_default();
            *work = work.saturating_add(work_of(vertex));
        }
    }
    groups.into_values().collect()
}

/// Moves each group of a phase's tasks that leaves threads idle to those with the least work so far, the largest first.
pub fn balance(tasks: &mut [Task], storage: &[Storage], machine: &Machine) {
    let tiles_per_thread = (machine.tiles / machine.threads).max(1);
    let threads = machine.tiles / tiles_per_thread;
    let is_narrow = |task: &Task| task.vertices.iter().all(|(tile, _)| tile / tiles_per_thread + 1 < threads);
    if tasks.iter().filter(|task| is_narrow(task)).count() < 2 {
        return;
    }
    let mut groups = groups(tasks, storage, tiles_per_thread);
    // Tiles that are left over belong to no thread here, and what uses them stays.
    groups.retain(|group| group.work.keys().all(|&thread| thread < threads));
    groups.sort_by_cached_key(|group| (group.room(threads) > 0, Reverse(group.total())));
    let moving = groups.iter().filter(|group| group.room(threads) > 0).skip(1);
    if moving.map(Group::total).fold(0, usize::saturating_add) < WORTH_MOVING {
        return;
    }
    let mut loads = vec![0usize; threads];
    for group in groups {
        let busiest = |shift: &usize| group.work.keys().map(|thread| loads[thread + shift]).max();
        let shift = (0..=group.room(threads)).min_by_key(busiest).unwrap_or(0);
        for (thread, work) in group.work {
            loads[thread + shift] = loads[thread + shift].saturating_add(work);
        }
        for task in group.tasks {
            tasks[task].vertices.iter_mut().for_each(|(tile, _)| *tile += shift * tiles_per_thread);
        }
    }
}
