//! The passes after lowering, which make an executable of tasks.

mod allocate;
mod balance;
mod bound;
mod history;
mod link;
mod schedule;
mod share;
mod units;

pub use bound::{Hoisted, Source};
use rustc_hash::FxHashMap;
use tilewright_runtime::{Executable, Program};
pub use units::Units;

use self::{allocate::Allocator, bound::BoundBuffers, link::Linker, schedule::Schedule, units::Unit};
use crate::lower::{Lowering, Work};
use crate::{Machine, Optimisation};

/// An executable, with what its runner must know.
pub struct Assembled {
    /// Its first programs are the graph's, and the rest are the hoisted tasks.
    pub executable: Executable,
    pub sources: Vec<Source>,
    pub hoisted: Vec<Hoisted>,
    /// The compute set of each plan.
    pub planned_sets: FxHashMap<usize, usize>,
}

/// The graph had `traced` values before the passes.
pub fn assemble(lowering: &Lowering<'_>, Units { hoisted, work, host_buffers }: Units, traced: usize) -> Assembled {
    let Lowering { graph, machine, skipped, .. } = *lowering;
    let mut bound = BoundBuffers::new(lowering, traced);
    let mut distinct = Vec::new();
    for task in hoisted {
        if bound.add(&task, graph.programs.len() + distinct.len(), lowering) {
            distinct.push((Unit::Hoisted(distinct.len()), vec![Work::Task(task)]));
        }
    }
    let BoundBuffers { indices, bound, sources, hoisted, .. } = bound;
    let mut allocator = Allocator::new(&lowering.storage, &indices, !skipped.contains(&Optimisation::MemoryReuse));
    let mut linker = Linker { host_buffers, ..Linker::default() };
    for (unit, tasks) in distinct.into_iter().chain(work) {
        let keeps_barriers = skipped.contains(&Optimisation::BarrierRemoval);
        let mut schedule = Schedule { keeps_barriers, first_phase: linker.phases.len(), ..Schedule::default() };
        let step = schedule.extend(tasks, &lowering.storage);
        schedule.balance(&lowering.storage, &machine);
        allocator.allocate(&mut schedule);
        linker.add(unit, schedule, step);
    }
    let program = |(name, body): &(String, _)| Program { name: name.clone(), body: linker.step(body) };
    let mut programs: Vec<Program> = graph.programs.iter().map(program).collect();
    let after_a_change =
        |task| Program { name: "after a weight changes".into(), body: linker.phases_of(Unit::Hoisted(task)) };
    programs.extend((0..hoisted.len()).map(after_a_change));
    let Allocator { buffers, shared_bytes, local_bytes, .. } = allocator;
    let Machine { target, tiles, .. } = machine;
    let Linker { mut sets, mut phases, labels, planned_sets, .. } = linker;
    // A model keeps a plan for each of its sizes.
    sets.shrink_to_fit();
    phases.shrink_to_fit();
    let executable = Executable {
        target,
        tiles,
        shared_bytes,
        local_bytes,
        bound,
        labels,
        collectives: lowering.collectives.clone(),
        buffers,
        sets,
        phases,
        programs,
    };
    Assembled { executable, sources, hoisted, planned_sets }
}
