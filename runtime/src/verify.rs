//! Proves what the engine's `unsafe` code relies on: every access is in bounds, and none races.

use crate::{ALIGNMENT, Cpu, Executable, MAX_OPERANDS, Operand, Phase, Region, Result, Space, Step, Vertex, fail};

/// Checks `executable`, and returns the proof that this CPU can run it.
pub fn verify(executable: &Executable) -> Result<Cpu> {
    let cpu = Cpu::new(executable.target.isa)?;
    if executable.target.bf16_pairs && !cpu.target().bf16_pairs {
        fail!(Options, "the program was compiled for AVX-512 with dpbf16, which this CPU does not have");
    }
    for buffer in &executable.buffers {
        let arena = if buffer.space == Space::Shared { executable.shared_bytes } else { executable.local_bytes };
        if buffer.offset % ALIGNMENT != 0 || buffer.offset.checked_add(buffer.bytes).is_none_or(|end| end > arena) {
            fail!(Internal, "{buffer:?} is misaligned, or outside its arena of {arena} bytes");
        }
    }
    executable.phases.iter().try_for_each(|phase| verify_phase(executable, phase))?;
    executable.programs.iter().try_for_each(|program| verify_step(executable, &program.body))?;
    Ok(cpu)
}

fn verify_step(executable: &Executable, step: &Step) -> Result {
    match step {
        Step::Sequence(steps) => steps.iter().try_for_each(|step| verify_step(executable, step)),
        Step::Repeat(_, body) => verify_step(executable, body),
        Step::Phases(phases) if executable.phases.get(phases.clone()).is_some() => Ok(()),
        Step::Upload(_, buffer) | Step::Download(_, buffer)
            if executable.buffers.get(buffer.0).is_some_and(|buffer| buffer.space == Space::Shared) =>
        {
            Ok(())
        }
        _ => fail!(Internal, "the step {step:?} names a phase or a shared buffer that does not exist"),
    }
}

/// An operand, with its offset counted from the start of its arena.
struct Access {
    space: Space,
    region: Region,
    writes: bool,
    tile: usize,
    set: usize,
}

fn verify_phase(executable: &Executable, phase: &Phase) -> Result {
    let tiles = || phase.tiles.iter().map(|work| work.tile);
    if !tiles().chain([executable.tiles]).is_sorted_by(|a, b| a < b) {
        fail!(Internal, "a phase lists the tiles {:?} of {}", tiles().collect::<Vec<_>>(), executable.tiles);
    }
    let mut shared = Vec::new();
    for work in &phase.tiles {
        for vertex in &work.vertices {
            let accesses = verify_vertex(executable, vertex, work.tile)?;
            shared.extend(accesses.into_iter().filter(|access| access.space == Space::Shared));
        }
    }
    let mut writes: Vec<&Access> = shared.iter().filter(|access| access.writes).collect();
    writes.sort_by_key(|write| write.region.offset);
    // The furthest end among the writes so far tells the backward scan where to stop.
    let reach: Vec<usize> = (writes.iter())
        .scan(0, |reach, write| {
            *reach = write.region.hull().end.max(*reach);
            Some(*reach)
        })
        .collect();
    for access in &shared {
        let hull = access.region.hull();
        let started = writes.partition_point(|write| write.region.offset < hull.end);
        let mut near = (0..started).rev().take_while(|&index| reach[index] > hull.start).map(|index| writes[index]);
        if let Some(write) = near.find(|write| write.tile != access.tile && write.region.may_overlap(&access.region)) {
            let describe = |access: &Access| format!("`{}` on tile {}", executable.sets[access.set].name, access.tile);
            let buffer = &executable.buffers[write.region.buffer.0].name;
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

fn verify_vertex(executable: &Executable, vertex: &Vertex, tile: usize) -> Result<Vec<Access>> {
    let Some(set) = executable.sets.get(vertex.set) else {
        fail!(Internal, "a vertex belongs to set {}, which does not exist", vertex.set);
    };
    let name = &set.name;
    if vertex.operands.len() > MAX_OPERANDS {
        fail!(Internal, "a vertex of `{name}` has {} operands; the limit is {MAX_OPERANDS}", vertex.operands.len());
    }
    let mut accesses: Vec<Access> = Vec::new();
    for &Operand { region, writes } in &vertex.operands {
        let Some(buffer) = executable.buffers.get(region.buffer.0).filter(|buffer| region.hull().end <= buffer.bytes)
        else {
            fail!(Internal, "a vertex of `{name}` reaches outside its buffer: {region:?}");
        };
        if !(region.is_contiguous() || writes && region.pitch > region.row_bytes) {
            fail!(Internal, "a vertex of `{name}` reads rows with gaps, or has rows that overlap: {region:?}");
        }
        let region = Region { offset: buffer.offset + region.offset, ..region };
        let mut rivals = accesses.iter().filter(|other| other.space == buffer.space && (writes || other.writes));
        if rivals.any(|other| other.region.may_overlap(&region)) {
            fail!(Internal, "a vertex of `{name}` writes bytes of `{}` that another of its operands uses", buffer.name);
        }
        accesses.push(Access { space: buffer.space, region, writes, tile, set: vertex.set });
    }
    Ok(accesses)
}
