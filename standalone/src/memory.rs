//! The memory of one instance: its variables, and the results of the tasks that depend on them.
//!
//! A weight starts in the program's image, and what is packed from it is shared by all instances. Either gets memory of
//! its own only if it changes.

use std::sync::{Arc, PoisonError};

use tilewright_runtime::{Binding, Blob, Engine, Host, Result, Run, Stop, fail};

use crate::embedded::Plan;
use crate::plan::{Source, Task};

/// Each vector has an element for each bound buffer.
pub(crate) struct Memory {
    pub plan: Arc<Plan>,
    engine: Engine,
    arena: Blob,
    bindings: Vec<Binding>,
    own: Vec<Blob>,
    /// Whether it is a result that must be computed before it is read.
    is_stale: Vec<bool>,
}

impl Memory {
    pub fn new(plan: Arc<Plan>, threads: usize) -> Result<Self> {
        let engine = Engine::new(threads, plan.code.executable().tiles)?;
        let sources = &plan.description.sources;
        let mut memory = Self {
            plan: plan.clone(),
            arena: Blob::zeroed(engine.arena_bytes(&plan.code))?,
            engine,
            bindings: vec![Binding::Absent; sources.len()],
            own: sources.iter().map(|_| Blob::default()).collect(),
            is_stale: sources.iter().map(|source| matches!(source, Source::Task(_))).collect(),
        };
        let assigned = Vec::from_iter(plan.description.programs.iter().flat_map(|program| &program.assigns).copied());
        let changing = memory.dependents(&assigned);
        let mut constants = plan.constants.lock().unwrap_or_else(PoisonError::into_inner);
        match &*constants {
            Some(bindings) => memory.bindings.clone_from(bindings),
            None => {
                memory.compute_constants(&changing)?;
                *constants = Some(memory.bindings.clone());
            }
        }
        drop(constants);
        for (is_stale, binding) in memory.is_stale.iter_mut().zip(&memory.bindings) {
            *is_stale &= matches!(binding, Binding::Absent);
        }
        memory.make_own(&changing)?;
        Ok(memory)
    }

    /// `buffers`, and every result that comes from one of them, in rising order.
    pub fn dependents(&self, buffers: &[usize]) -> Vec<usize> {
        let mut depends = vec![false; self.bindings.len()];
        buffers.iter().for_each(|&buffer| depends[buffer] = true);
        for Task { reads, writes, .. } in &self.plan.description.tasks {
            if reads.iter().any(|&input| depends[input]) {
                writes.iter().for_each(|&result| depends[result] = true);
            }
        }
        (0..depends.len()).filter(|&buffer| depends[buffer]).collect()
    }

    fn bytes(&self, buffer: usize) -> usize {
        self.plan.code.executable().bound[buffer].bytes
    }

    /// Binds the first contents of all variables and constants, and the results that are not `changing`. Of those, it
    /// keeps the ones that a program or a changing result reads.
    fn compute_constants(&mut self, changing: &[usize]) -> Result {
        let plan = self.plan.clone();
        let (sources, tasks) = (&plan.description.sources, &plan.description.tasks);
        let changes = |buffer: &usize| changing.binary_search(buffer).is_ok();
        for (buffer, source) in sources.iter().enumerate() {
            self.bindings[buffer] = match *source {
                Source::Embedded(start) => match plan.weights.get(start..start + self.bytes(buffer)) {
                    Some(bytes) => Binding::Static(bytes),
                    None => {
                        fail!(File, "the model's weights end after {} bytes: generate it again", plan.weights.len())
                    }
                },
                Source::Zeros if !changes(&buffer) => Binding::Shared(Blob::sparse(self.bytes(buffer))?.into()),
                _ => Binding::Absent,
            };
        }

        // The readers that each buffer still waits for. A program counts as one that never ends.
        let mut readers = vec![0usize; sources.len()];
        let programs = 0..plan.description.programs.len();
        let (repeated, constant): (Vec<_>, Vec<_>) = tasks.iter().partition(|task| task.writes.iter().any(changes));
        let used = programs.flat_map(|program| plan.code.bound_indices(program));
        used.chain(repeated.iter().flat_map(|task| &task.reads).copied()).for_each(|buffer| readers[buffer] = 1);
        let results = constant.iter().flat_map(|task| &task.writes).copied();
        let kept = Vec::from_iter(results.filter(|&result| readers[result] > 0));
        self.make_own(&kept)?;
        constant.iter().flat_map(|task| &task.reads).for_each(|&input| readers[input] += 1);

        for task in constant {
            self.compute(task)?;
            task.reads.iter().for_each(|&input| readers[input] -= 1);
            for &buffer in task.reads.iter().chain(&task.writes) {
                if readers[buffer] == 0 && matches!(sources[buffer], Source::Task(_)) {
                    self.own[buffer] = Blob::default();
                    self.bindings[buffer] = Binding::Absent;
                    self.is_stale[buffer] = true;
                }
            }
        }
        for result in kept {
            self.bindings[result] = Binding::Shared(std::mem::take(&mut self.own[result]).into());
        }
        Ok(())
    }

    /// Gives those of `buffers` that have none memory of their own, with their present contents.
    pub fn make_own(&mut self, buffers: &[usize]) -> Result {
        let lacking = buffers.iter().copied().filter(|&buffer| !matches!(self.bindings[buffer], Binding::Own(_)));
        let lacking = Vec::from_iter(lacking);
        let blobs = Blob::side_by_side(&Vec::from_iter(lacking.iter().map(|&buffer| self.bytes(buffer))))?;
        for (buffer, mut blob) in lacking.into_iter().zip(blobs) {
            let contents = self.contents(buffer);
            blob[..contents.len()].copy_from_slice(contents);
            self.own[buffer] = blob;
            self.bindings[buffer] = Binding::Own(buffer);
        }
        Ok(())
    }

    /// The bytes of a buffer, if it has any yet.
    pub fn contents(&self, buffer: usize) -> &[u8] {
        match &self.bindings[buffer] {
            Binding::Static(bytes) => bytes,
            Binding::Shared(blob) => blob,
            _ => &self.own[buffer],
        }
    }

    /// The bytes of a buffer that has been [made its own](Self::make_own).
    pub fn contents_mut(&mut self, buffer: usize) -> &mut [u8] {
        &mut self.own[buffer]
    }

    /// Notes that the results among `buffers` are out of date.
    pub fn outdate(&mut self, buffers: &[usize]) {
        for &buffer in buffers {
            self.is_stale[buffer] = matches!(self.plan.description.sources[buffer], Source::Task(_));
        }
    }

    /// Runs one of the executable's programs, after the tasks whose results it needs.
    pub fn run(&mut self, program: usize, host: &mut dyn Host) -> Result {
        let plan = self.plan.clone();
        for buffer in plan.code.bound_indices(program) {
            if self.is_stale[buffer]
                && let Source::Task(task) = plan.description.sources[buffer]
            {
                self.compute(&plan.description.tasks[task])?;
            }
        }
        let Self { engine, arena, bindings, own, .. } = self;
        engine.run(Run { code: &plan.code, arena, bindings, own, clocks: None, stop: Stop::default() }, program, host)
    }

    fn compute(&mut self, task: &Task) -> Result {
        self.make_own(&task.writes)?;
        // The task's program uses its results too, and must not wait for them.
        task.writes.iter().for_each(|&result| self.is_stale[result] = false);
        self.run(task.program, &mut ()).inspect_err(|_| self.outdate(&task.writes))
    }
}
