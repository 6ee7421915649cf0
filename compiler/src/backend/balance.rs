//! Load balancing: distributes the small tasks of a phase, which lowering leaves on the first tile.
//! An optimiser has hundreds of them.

use rustc_hash::FxHashMap;
use tilewright_runtime::BufferId;

use crate::groups::Groups;
use crate::lower::{Life, Storage, Task};

/// Fewer tasks than this are done before another thread would have started.
const MANY_TASKS: usize = 64;

pub fn balance(tasks: &mut [Task], storage: &[Storage], tiles: usize) {
    let is_small =
        |task: &Task| !task.is_fallible && !task.is_pinned && task.vertices.iter().all(|(tile, _)| *tile == 0);
    if tasks.iter().filter(|task| is_small(task)).count() < MANY_TASKS {
        return;
    }
    // Tasks that meet in a buffer that one of them writes must keep their order, and so move together or not at all.
    let mut users = FxHashMap::<BufferId, (bool, Vec<usize>)>::default();
    for (index, task) in tasks.iter().enumerate() {
        for (_, operand) in task.operands().filter(|(_, own)| storage[own.region.buffer.0].life != Life::Scratch) {
            let (is_written, list) = users.entry(operand.region.buffer).or_default();
            *is_written |= operand.writes;
            list.push(index);
        }
    }
    let mut groups = Groups::new(tasks.len());
    for (_, list) in users.values().filter(|(is_written, _)| *is_written) {
        list.iter().for_each(|&task| groups.join(list[0], task));
    }
    let mut moves = vec![true; tasks.len()];
    (0..tasks.len()).for_each(|task| moves[groups.first(task)] &= is_small(&tasks[task]));
    let moving: Vec<usize> = (0..tasks.len()).filter(|&task| groups.first(task) == task && moves[task]).collect();
    for (index, task) in tasks.iter_mut().enumerate() {
        if let Ok(rank) = moving.binary_search(&groups.first(index)) {
            task.vertices.iter_mut().for_each(|(tile, _)| *tile = rank * tiles / moving.len());
        }
    }
}
