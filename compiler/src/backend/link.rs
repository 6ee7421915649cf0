//! Numbers the phases and sets of all blocks, and joins them into programs.

use rustc_hash::FxHashMap;
use tilewright_runtime::{self as runtime, Phase, TileWork, Vertex};

use super::schedule::Schedule;
use super::share::SharedKernels;
use super::units::Unit;
use crate::graph::Step;
use crate::lower::Task;

#[derive(Default)]
pub struct Linker {
    pub sets: Vec<runtime::SetInfo>,
    pub phases: Vec<Phase>,
    pub labels: Vec<String>,
    pub steps: FxHashMap<Unit, runtime::Step>,
    pub host_buffers: FxHashMap<Unit, runtime::BufferId>,
    pub planned_sets: FxHashMap<usize, usize>,
    pub kernels: SharedKernels,
}

impl Linker {
    /// Adds a unit's phases, which `step` runs.
    pub fn add(&mut self, unit: Unit, Schedule { phases, cycles, .. }: Schedule, mut step: runtime::Step) {
        // Collectives stand only at the top of a block.
        if let runtime::Step::Sequence(steps) = &mut step {
            for step in
                steps.iter_mut().filter(|step| matches!(step, runtime::Step::Start(_) | runtime::Step::Finish(_)))
            {
                *step = runtime::Step::Labelled(self.label("collectives"), step.clone().into());
            }
        }
        self.steps.insert(unit, step);
        for (phase, tasks) in phases.into_iter().enumerate() {
            let mut around = cycles.iter().rev().filter(|cycle| cycle.phases.contains(&phase));
            let counted = around.find_map(|cycle| Some((cycle.count?, cycle.runs_freely)));
            let (iterations, runs_freely) = counted.unwrap_or((1, false));
            let is_pinned = tasks.iter().any(|task| task.is_pinned);
            let mut tiles = empty_tiles(&tasks);
            for task in tasks {
                for (tile, Vertex { kernel, mut operands, .. }) in task.vertices {
                    operands.shrink_to_fit();
                    let vertex = Vertex { kernel: self.kernels.share(kernel), operands, set: self.sets.len() };
                    let position = tiles.partition_point(|work| work.tile < tile);
                    tiles[position].vertices.push(vertex);
                }
                self.planned_sets.extend(task.plans.map(|plan| (plan, self.sets.len())));
                self.sets.push(task.set);
            }
            self.phases.push(Phase { tiles, iterations, runs_freely, is_pinned });
        }
    }

    fn label(&mut self, label: &str) -> usize {
        let index = self.labels.iter().take_while(|other| *other != label).count();
        self.labels.extend((index == self.labels.len()).then(|| label.into()));
        index
    }

    pub fn phases_of(&self, unit: Unit) -> runtime::Step {
        self.steps[&unit].clone()
    }

    /// The buffer of the condition that `step` ends with.
    fn tested(&self, step: &Step) -> runtime::BufferId {
        let mut buffer = runtime::BufferId(usize::MAX);
        step.visit(&mut |step| {
            if let &Step::Test(value) = step {
                buffer = self.host_buffers[&Unit::Transfer(value, false)];
            }
        });
        buffer
    }

    pub fn step(&mut self, step: &Step) -> runtime::Step {
        use runtime::Step::{Download, If, Labelled, Repeat, Sequence, Upload, While};
        match *step {
            Step::Sequence(ref steps) => Sequence(steps.iter().map(|step| self.step(step)).collect()),
            Step::Repeat(0, _) => Sequence(Vec::new()),
            Step::Repeat(count, ref body) => Repeat(count, Box::new(self.step(body))),
            Step::Labelled(ref label, ref body) => Labelled(self.label(label), Box::new(self.step(body))),
            Step::Test(value) => self.phases_of(Unit::Transfer(value, false)),
            Step::If(ref steps) => {
                let [test, then, otherwise] = steps.each_ref().map(|step| self.step(step));
                Sequence(vec![test, If(self.tested(&steps[0]), Box::new([then, otherwise]))])
            }
            Step::While(ref steps) => {
                While(self.tested(&steps[0]), Box::new(steps.each_ref().map(|step| self.step(step))))
            }
            Step::Block(block) => self.phases_of(Unit::Block(block)),
            Step::Upload(value) => {
                let unit = Unit::Transfer(value, true);
                Sequence(vec![Upload(value.0, self.host_buffers[&unit]), self.phases_of(unit)])
            }
            Step::Download(handle, value) => {
                let unit = Unit::Transfer(value, false);
                Sequence(vec![self.phases_of(unit), Download(handle.0, self.host_buffers[&unit])])
            }
        }
    }
}

/// The tiles on which `tasks` have work, in rising order. Each has room for just its vertices, since a plan keeps them.
fn empty_tiles(tasks: &[Task]) -> Vec<TileWork> {
    let mut tiles: Vec<usize> = tasks.iter().flat_map(|task| &task.vertices).map(|(tile, _)| *tile).collect();
    tiles.sort_unstable();
    let empty = |uses: &[usize]| TileWork { tile: uses[0], vertices: Vec::with_capacity(uses.len()) };
    let mut tiles: Vec<TileWork> = tiles.chunk_by(usize::eq).map(empty).collect();
    tiles.shrink_to_fit();
    tiles
}
