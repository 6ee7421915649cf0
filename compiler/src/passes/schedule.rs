//! Puts tasks into phases. A barrier separates two tasks only where one tile needs what another touched.

use std::collections::HashMap;

use tilewright_runtime::{BufferId, Operand};

use crate::lower::{Life, Storage, Task};

struct Access {
    phase: usize,
    tile: usize,
    operand: Operand,
}

/// The tasks of each phase, in order.
pub fn schedule(tasks: Vec<Task>, storage: &[Storage]) -> Vec<Vec<Task>> {
    let mut phases: Vec<Vec<Task>> = Vec::new();
    // For each buffer, its reads and its writes.
    let mut history: HashMap<BufferId, [Vec<Access>; 2]> = HashMap::new();
    let mut after_checks = 0;
    for task in tasks {
        let shared = || task.operands().filter(|(_, operand)| storage[operand.region.buffer.0].life != Life::Scratch);
        // Independent work, such as packing weights, goes one phase back, where it holds up nothing that follows.
        let mut phase = phases.len().saturating_sub(2);
        for (tile, operand) in shared() {
            let life = storage[operand.region.buffer.0].life;
            // A run that fails on bad data must leave the variables as they were.
            if operand.writes && life == Life::Variable {
                phase = phase.max(after_checks);
            }
            let rivals =
                history.get(&operand.region.buffer).map_or(&[][..], |lists| &lists[usize::from(!operand.writes)..]);
            for other in rivals.iter().flatten() {
                let needed = other.phase + usize::from(other.tile != tile);
                if needed > phase && other.operand.region.may_overlap(&operand.region) {
                    phase = needed;
                }
            }
        }
        for (tile, &operand) in shared() {
            history.entry(operand.region.buffer).or_default()[usize::from(operand.writes)].push(Access {
                phase,
                tile,
                operand,
            });
        }
        if task.is_fallible {
            after_checks = after_checks.max(phase + 1);
        }
        if phase == phases.len() {
            phases.push(Vec::new());
        }
        phases[phase].push(task);
    }
    phases
}
