//! Proves what the engine's `unsafe` code relies on: every access is in bounds, and none races.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    ALIGNMENT, BufferId, Cpu, Executable, MAX_OPERANDS, Motion, Operand, Phase, Region, Result, Space, Step, Trail,
    Vertex, fail,
};

/// An executable that is safe to run on this CPU, given the bound buffers that each program uses.
#[derive(Debug)]
pub struct Verified {
    executable: Arc<Executable>,
    cpu: Cpu,
    widest_phase: usize,
    /// For each program.
    bound: Vec<Vec<BoundUse>>,
}

/// What a program does to a bound buffer.
#[derive(Clone, Copy, Debug)]
pub struct BoundUse {
    /// Its position among the bound buffers.
    pub index: usize,
    /// Whether a step may change it.
    pub is_written: bool,
}

impl Verified {
    /// Checks `executable`.
    pub fn new(executable: Arc<Executable>) -> Result<Self> {
        let cpu = verify(&executable)?;
        let widest_phase = executable.phases.iter().map(|phase| phase.tiles.len()).max().unwrap_or(0);
        let bound = (0..executable.programs.len()).map(|program| executable.bound_uses(program)).collect();
        Ok(Self { executable, cpu, widest_phase, bound })
    }

    /// What was checked.
    #[inline]
    pub fn executable(&self) -> &Executable {
        &self.executable
    }

    /// The index of each bound buffer that a program uses.
    pub fn bound_indices(&self, program: usize) -> impl Iterator<Item = usize> + Clone {
        self.bound[program].iter().map(|used| used.index)
    }

    pub(crate) fn bound_by(&self, program: usize) -> &[BoundUse] {
        &self.bound[program]
    }

    pub(crate) fn cpu(&self) -> Cpu {
        self.cpu
    }

    pub(crate) fn widest_phase(&self) -> usize {
        self.widest_phase
    }
}

impl Executable {
    /// Each bound buffer that a program uses, once.
    pub fn bound_uses(&self, program: usize) -> Vec<BoundUse> {
        let mut uses = BTreeMap::<usize, bool>::new();
        let mut note = |buffer: BufferId, writes: bool| {
            if let Space::Bound(index) = self.buffers[buffer.0].space {
                *uses.entry(index).or_default() |= writes;
            }
        };
        self.programs[program].body.visit(&mut |step| match *step {
            Step::Phases(ref phases) => {
                let vertices = self.phases[phases.clone()].iter().flat_map(|phase| &phase.tiles);
                let operands = vertices.flat_map(|work| &work.vertices).flat_map(|vertex| &vertex.operands);
                operands.for_each(|operand| note(operand.region.buffer, operand.writes));
            }
            Step::Download(_, buffer) | Step::If(buffer, _) | Step::While(buffer, _) => note(buffer, false),
            Step::Upload(_, buffer) => note(buffer, true),
            Step::Start(index) => note(self.collectives[index].from, false),
            Step::Finish(index) => note(self.collectives[index].to, true),
            Step::Sequence(_) | Step::Repeat(..) | Step::Loop(..) | Step::Labelled(..) | Step::Call(_) => {}
        });
        uses.into_iter().map(|(index, is_written)| BoundUse { index, is_written }).collect()
    }
}

/// Checks `executable`, and returns the proof that this CPU can run it.
fn verify(executable: &Executable) -> Result<Cpu> {
    let cpu = Cpu::new(executable.target.isa)?;
    if !executable.target.runs_here() {
        fail!(Options, "the program was compiled for {:?}, but this CPU has {:?}", executable.target, cpu.target());
    }
    for buffer in &executable.buffers {
        let arena = executable.arena_bytes(buffer.space);
        let is_aligned = buffer.offset % ALIGNMENT == 0 || buffer.motion != Motion::Still;
        let exists = !matches!(buffer.space, Space::Bound(index) if index >= executable.bound.len());
        if !is_aligned || !exists || buffer.offset.checked_add(buffer.bytes).is_none_or(|end| end > arena) {
            fail!(Internal, "{buffer:?} is misaligned, or outside its arena of {arena} bytes");
        }
    }
    executable.phases.iter().try_for_each(|phase| verify_phase(executable, phase))?;
    executable.programs.iter().try_for_each(|program| verify_step(executable, &program.body, 1))?;
    Ok(cpu)
}

/// The counter stays below `iterations`.
fn verify_step(executable: &Executable, step: &Step, iterations: usize) -> Result {
    let is_shared =
        |buffer: &BufferId| executable.buffers.get(buffer.0).is_some_and(|buffer| buffer.space != Space::Local);
    let allows = |phases: &[Phase]| phases.iter().all(|phase| phase.runs_freely || phase.iterations >= iterations);
    match step {
        Step::Sequence(steps) => steps.iter().try_for_each(|step| verify_step(executable, step, iterations)),
        Step::Repeat(_, body) => verify_step(executable, body, iterations),
        Step::Loop(count, body)
            if count.checked_mul(executable.phases.len()).is_some_and(|all| all <= isize::MAX as usize) =>
        {
            verify_step(executable, body, *count)
        }
        Step::Labelled(label, body) if *label < executable.labels.len() => verify_step(executable, body, iterations),
        Step::If(test, steps) | Step::While(test, steps) if is_shared(test) && executable.buffers[test.0].bytes > 0 => {
            steps.iter().try_for_each(|step| verify_step(executable, step, iterations))
        }
        Step::Call(_) => Ok(()),
        Step::Start(index) | Step::Finish(index)
            if executable.collectives.get(*index).is_some_and(|own| is_shared(&own.from) && is_shared(&own.to)) =>
        {
            Ok(())
        }
        Step::Phases(phases) if executable.phases.get(phases.clone()).is_some_and(allows) => Ok(()),
        Step::Upload(_, buffer) | Step::Download(_, buffer) if is_shared(buffer) => Ok(()),
        _ => {
            fail!(Internal, "the step {step:?} names a phase or a shared buffer that does not exist, or counts too far")
        }
    }
}

/// An operand, with its offset counted from the start of its arena.
struct Access {
    space: Space,
    trail: Trail,
    writes: bool,
    tile: usize,
    set: usize,
}

fn verify_phase(executable: &Executable, phase: &Phase) -> Result {
    let tiles = || phase.tiles.iter().map(|work| work.tile);
    if phase.tiles.is_empty() || !tiles().chain([executable.tiles]).is_sorted_by(|a, b| a < b) {
        fail!(Internal, "a phase lists the tiles {:?} of {}", tiles().collect::<Vec<_>>(), executable.tiles);
    }
    let buffers = phase.tiles.iter().flat_map(|work| &work.vertices).flat_map(|vertex| &vertex.operands);
    let mut buffers = buffers.filter_map(|operand| executable.buffers.get(operand.region.buffer.0));
    let parities = 1 + usize::from(buffers.any(|buffer| matches!(buffer.motion, Motion::Alternating(_))));
    let mut shared = Vec::new();
    let mut accesses = Vec::new();
    for parity in 0..parities {
        if !phase.runs_freely {
            shared.clear();
        }
        for work in &phase.tiles {
            for vertex in &work.vertices {
                verify_vertex(executable, vertex, work.tile, phase.iterations, parity, &mut accesses)?;
                shared.extend(accesses.drain(..).filter(|access| access.space != Space::Local));
            }
        }
        verify_tiles(executable, &shared, !phase.runs_freely)?;
    }
    Ok(())
}

fn verify_tiles(executable: &Executable, shared: &[Access], in_step: bool) -> Result {
    let mut writes: Vec<&Access> = shared.iter().filter(|access| access.writes).collect();
    writes.sort_by_key(|write| (write.space, write.trail.all.offset));
    // The furthest end among the writes so far tells the backward scan where to stop.
    let reach: Vec<(Space, usize)> = (writes.iter())
        .scan((Space::Shared, 0), |reach, write| {
            *reach = (write.space, write.trail.all.hull().end).max(*reach);
            Some(*reach)
        })
        .collect();
    for access in shared {
        let hull = access.trail.all.hull();
        let started = writes.partition_point(|write| (write.space, write.trail.all.offset) < (access.space, hull.end));
        let mut near = (0..started)
            .rev()
            .take_while(|&index| reach[index] > (access.space, hull.start))
            .map(|index| writes[index]);
        if let Some(write) = near.find(|write| {
            write.tile != access.tile && write.space == access.space && write.trail.may_meet(&access.trail, in_step)
        }) {
            let describe = |access: &Access| format!("`{}` on tile {}", executable.sets[access.set].name, access.tile);
            let buffer = &executable.buffers[write.trail.all.buffer.0].name;
            fail!(
                Internal,
                "{} writes bytes of `{buffer}` that {} uses in the same phase",
                describe(write),
                describe(access)
            );
        }
    }
    Ok(())
}

/// Fills `accesses`, which must be empty.
fn verify_vertex(
    executable: &Executable,
    vertex: &Vertex,
    tile: usize,
    iterations: usize,
    parity: usize,
    accesses: &mut Vec<Access>,
) -> Result {
    let Some(set) = executable.sets.get(vertex.set) else {
        fail!(Internal, "a vertex belongs to set {}, which does not exist", vertex.set);
    };
    let name = &set.name;
    if vertex.operands.len() > MAX_OPERANDS {
        fail!(Internal, "a vertex of `{name}` has {} operands; the limit is {MAX_OPERANDS}", vertex.operands.len());
    }
    for &Operand { region, writes } in &vertex.operands {
        let Some(buffer) = executable.buffers.get(region.buffer.0).filter(|buffer| region.hull().end <= buffer.bytes)
        else {
            fail!(Internal, "a vertex of `{name}` reaches outside its buffer: {region:?}");
        };
        if !(region.is_contiguous() || region.pitch > region.row_bytes) {
            fail!(Internal, "a vertex of `{name}` has rows that overlap: {region:?}");
        }
        let [lowest, highest] = buffer.motion.extremes(iterations).map(|shift| shift + buffer.offset as i128);
        if lowest < 0 || highest + buffer.bytes as i128 > executable.arena_bytes(buffer.space) as i128 {
            fail!(Internal, "{buffer:?} leaves its arena within {iterations} iterations");
        }
        let region = Region { offset: buffer.offset + region.offset, ..region };
        let trail = Trail::new(region, buffer.motion, iterations, parity);
        let mut rivals = accesses.iter().filter(|other| other.space == buffer.space && (writes || other.writes));
        if rivals.any(|other| other.trail.may_meet(&trail, true)) {
            fail!(Internal, "a vertex of `{name}` writes bytes of `{}` that another of its operands uses", buffer.name);
        }
        accesses.push(Access { space: buffer.space, trail, writes, tile, set: vertex.set });
    }
    Ok(())
}
