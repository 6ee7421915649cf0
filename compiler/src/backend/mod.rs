//! The passes after lowering, which make an executable of tasks.

mod allocate;
mod balance;
mod link;
mod schedule;
mod units;

use rustc_hash::FxHashMap;
use tilewright_runtime::{Executable, Program, Step};
pub use units::Units;

use self::{allocate::Allocator, link::Linker, schedule::Schedule, units::Unit};
use crate::lower::Lowering;
use crate::use_analysis::ProgramInfo;
use crate::{Machine, Optimisation};

/// Gives the executable and the compute set of each plan, and tells `programs` their entries.
pub fn assemble(
    lowering: &Lowering<'_>,
    Units { work, host_buffers }: Units,
    programs: &mut [ProgramInfo],
) -> (Executable, FxHashMap<usize, usize>) {
    let Lowering { graph, machine, skipped, .. } = *lowering;
    let mut allocator = Allocator::new(&lowering.storage, !skipped.contains(&Optimisation::MemoryReuse));
    let mut linker = Linker { host_buffers, ..Linker::default() };
    for (unit, tasks) in work {
        let keeps_barriers = skipped.contains(&Optimisation::BarrierRemoval);
        let mut schedule = Schedule { keeps_barriers, first_phase: linker.phases.len(), ..Schedule::default() };
        let step = schedule.extend(tasks, &lowering.storage);
        schedule.balance(&lowering.storage, machine.tiles);
        allocator.allocate(&mut schedule);
        linker.add(unit, schedule, step);
    }
    let mut entries = Vec::new();
    for ((name, body), info) in graph.programs.iter().zip(programs) {
        info.prepare = entries.len();
        info.run = entries.len() + 1;
        let hoisted = info.blocks.iter().map(|&block| linker.phases_of(Unit::Hoisted(block))).collect();
        entries.push(Program { name: format!("{name}, after its weights change"), body: Step::Sequence(hoisted) });
        entries.push(Program { name: name.clone(), body: linker.step(body) });
    }
    let Allocator { buffers, shared_bytes, local_bytes, remote, .. } = allocator;
    let Machine { target, tiles, .. } = machine;
    let Linker { sets, phases, labels, planned_sets, .. } = linker;
    let executable = Executable {
        target,
        tiles,
        shared_bytes,
        local_bytes,
        remote,
        labels,
        collectives: lowering.collectives.clone(),
        buffers,
        sets,
        phases,
        programs: entries,
    };
    (executable, planned_sets)
}
