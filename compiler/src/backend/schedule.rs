//! Puts tasks into phases. A barrier separates two tasks only where one tile needs what another touched.

use std::{mem::take, ops::Range};

use rustc_hash::FxHashMap;
use tilewright_runtime::{BufferId, Motion, Operand, Region, Step, Trail};

use super::history::History;
use crate::Machine;
use crate::lower::{Life, Storage, Task, Work};

/// Consecutive phases that are repeated.
#[derive(Clone)]
pub struct Cycle {
    pub phases: Range<usize>,
    /// The iterations of a loop that has a counter.
    pub count: Option<usize>,
    /// Whether no tile ever needs what another touched.
    pub runs_freely: bool,
}

#[derive(Default)]
pub struct Schedule {
    /// The tasks of each phase, in order.
    pub phases: Vec<Vec<Task>>,
    /// In order, and each before those inside it.
    pub cycles: Vec<Cycle>,
    /// The number that the first phase has in the executable. Steps count from there, and cycles from 0.
    pub first_phase: usize,
    /// Whether each task has a phase of its own.
    pub keeps_barriers: bool,
}

impl Schedule {
    /// Distributes the small tasks of the phases that are in no loop.
    pub fn balance(&mut self, storage: &[Storage], machine: &Machine) {
        for (index, tasks) in self.phases.iter_mut().enumerate() {
            if !self.cycles.iter().any(|cycle| cycle.phases.contains(&index)) {
                super::balance::balance(tasks, storage, machine);
            }
        }
    }

    /// Adds the phases of `all`, and gives the step that runs them. A loop or an arm has phases of its own.
    pub fn extend(&mut self, all: Vec<Work>, storage: &[Storage]) -> Step {
        let mut steps = Vec::new();
        let mut tasks = Vec::new();
        // The phases from this one on are in no step yet.
        let mut pending = self.phases.len();
        for work in all {
            if !matches!(work, Work::Task(_)) {
                self.phases.extend(into_phases(take(&mut tasks), storage));
            }
            let start = self.phases.len();
            let step = match work {
                Work::Task(task) if self.keeps_barriers => {
                    self.phases.push(vec![task]);
                    None
                }
                Work::Task(task) => {
                    tasks.push(task);
                    None
                }
                Work::Host(step) => Some(step),
                Work::If(test, arms) => Some(Step::If(test, Box::new(arms.map(|arm| self.extend(arm, storage))))),
                Work::While(test, body) => {
                    let body = self.repeat(None, body, storage);
                    body.map(|body| Step::While(test, Box::new([Step::Sequence(Vec::new()), body])))
                }
                Work::Loop(count, body) => {
                    self.repeat(Some(count), body, storage).map(|body| Step::Loop(count, body.into()))
                }
            };
            if let Some(step) = step {
                steps.extend([self.step_of(pending..start), step]);
                pending = self.phases.len();
            }
        }
        self.phases.extend(into_phases(tasks, storage));
        let last = self.step_of(pending..self.phases.len());
        if steps.is_empty() { last } else { Step::Sequence(steps.into_iter().chain([last]).collect()) }
    }

    /// Adds the phases of a loop, and gives the step of one iteration. A loop that runs freely is one phase and needs
    /// none, and neither does an empty one.
    fn repeat(&mut self, count: Option<usize>, body: Vec<Work>, storage: &[Storage]) -> Option<Step> {
        let position = self.cycles.len();
        let start = self.phases.len();
        let step = self.extend(body, storage);
        if start == self.phases.len() {
            return None;
        }
        let is_straight = position == self.cycles.len() && matches!(step, Step::Phases(_));
        let runs_freely = match (count, &self.phases[start..]) {
            (Some(count), [tasks]) => is_straight && !self.keeps_barriers && !tiles_meet(tasks, count, storage),
            _ => false,
        };
        self.cycles.insert(position, Cycle { phases: start..self.phases.len(), count, runs_freely });
        (!runs_freely).then_some(step)
    }

    fn step_of(&self, phases: Range<usize>) -> Step {
        Step::Phases(self.first_phase + phases.start..self.first_phase + phases.end)
    }
}

/// Whether a tile may touch what another writes, in any two iterations. The body's temporaries become local.
fn tiles_meet(tasks: &[Task], count: usize, storage: &[Storage]) -> bool {
    let mut trails = FxHashMap::<BufferId, Vec<(usize, bool, Trail)>>::default();
    for (tile, &Operand { region, writes }) in tasks.iter().flat_map(Task::operands) {
        let (region, motion) = match storage[region.buffer.0].life {
            Life::Window(buffer, offset, motion) => {
                (Region { buffer, offset: offset + region.offset, ..region }, motion)
            }
            Life::Scratch => continue,
            _ => (region, Motion::Still),
        };
        let others = trails.entry(region.buffer).or_default();
        for trail in [0, 1].map(|parity| Trail::new(region, motion, count, parity)) {
            let mut rivals = others.iter().filter(|other| other.0 != tile && (writes || other.1));
            if rivals.any(|(_, _, other)| other.may_meet(&trail, false)) {
                return true;
            }
            others.push((tile, writes, trail));
        }
    }
    false
}

fn into_phases(tasks: Vec<Task>, storage: &[Storage]) -> Vec<Vec<Task>> {
    let mut phases: Vec<Vec<Task>> = Vec::new();
    // For each buffer, its reads and its writes.
    let mut history: FxHashMap<BufferId, [History; 2]> = FxHashMap::default();
    let mut after_checks = 0;
    for (number, task) in tasks.into_iter().enumerate() {
        let shared = || task.operands().filter(|(_, operand)| storage[operand.region.buffer.0].life != Life::Scratch);
        // Independent work, such as packing weights, goes one phase back, where it holds up nothing that follows.
        let mut phase = phases.len().saturating_sub(2);
        let is_large = temporary_bytes_per_tile(&task, storage) >= LARGE_RESULT_BYTES;
        for (tile, operand) in shared() {
            let life = storage[operand.region.buffer.0].life;
            // A run that fails on bad data must leave the variables as they were.
            if operand.writes && life == Life::Variable {
                phase = phase.max(after_checks);
            }
            let rivals =
                history.get(&operand.region.buffer).map_or(&[][..], |lists| &lists[usize::from(!operand.writes)..]);
            phase = rivals.iter().fold(phase, |phase, rival| rival.earliest(phase, tile, &operand.region));
        }
        // Buffers live for whole phases. So a large result is not made early, or beside work that it does not need.
        if is_large && phase + 1 < phases.len() {
            phase = phases.len();
        }
        for (tile, &Operand { region, writes }) in shared() {
            history.entry(region.buffer).or_default()[usize::from(writes)].record(number, phase, tile, region);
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

/// With results of so many bytes on each tile, a barrier costs nothing beside a task.
const LARGE_RESULT_BYTES: usize = 256 << 10;

/// The bytes that a task writes to buffers which share memory, over the tiles up to its last.
fn temporary_bytes_per_tile(task: &Task, storage: &[Storage]) -> usize {
    let is_temporary = |operand: &Operand| {
        !matches!(storage[operand.region.buffer.0].life, Life::Scratch | Life::Variable | Life::Persistent)
    };
    let written = task.operands().filter(|(_, operand)| operand.writes && is_temporary(operand));
    let bytes =
        written.map(|(_, operand)| operand.region.rows * operand.region.row_bytes).fold(0, usize::saturating_add);
    bytes / task.vertices.iter().map(|(tile, _)| tile + 1).max().unwrap_or(1)
}
