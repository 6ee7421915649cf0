//! The verifier and the engine, on executables that are made by hand.

use std::sync::Arc;

use tilewright_runtime::*;

/// Writes one more than each byte that it reads.
#[derive(Debug)]
struct Increment;

impl Kernel for Increment {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        operands
            .write::<u8>(1)
            .iter_mut()
            .zip(operands.read::<u8>(0))
            .for_each(|(to, from)| *to = from.wrapping_add(1));
        Ok(())
    }
}

struct NoHost;

impl Host for NoHost {
    fn call(&mut self, _: usize) -> Result {
        unreachable!("the programs call nothing")
    }
    fn upload(&mut self, _: usize, _: &mut [u8]) -> Result {
        unreachable!("the programs have no streams")
    }
    fn download(&mut self, _: usize, _: &[u8]) -> Result {
        unreachable!("the programs have no streams")
    }
}

const TILES: usize = 16;

/// In each phase, each tile takes its neighbour's byte from one buffer to the other.
fn ring() -> Executable {
    let operand =
        |buffer, byte: usize, writes| Operand { region: Region::contiguous(BufferId(buffer), byte..byte + 1), writes };
    let phase = |from: usize| {
        let operands = |tile| vec![operand(from, (tile + 1) % TILES, false), operand(1 - from, tile, true)];
        let work = |tile| TileWork {
            tile,
            vertices: vec![Vertex { kernel: Arc::new(Increment), operands: operands(tile), set: 0 }],
        };
        Phase { tiles: (0..TILES).map(work).collect(), iterations: 1, runs_freely: false }
    };
    Executable {
        target: Target::baseline(Isa::Portable),
        tiles: TILES,
        shared_bytes: 2 * ALIGNMENT,
        local_bytes: 0,
        remote: Vec::new(),
        labels: Vec::new(),
        collectives: Vec::new(),
        buffers: [0, ALIGNMENT]
            .map(|offset| Buffer {
                name: "ring".into(),
                space: Space::Shared,
                offset,
                bytes: TILES,
                motion: Motion::Still,
            })
            .into(),
        sets: vec![SetInfo {
            name: "pass on".into(),
            step: "fwd".into(),
            kind: SetKind::Exchange,
            ..SetInfo::default()
        }],
        phases: vec![phase(0), phase(1)],
        programs: vec![Program { name: "turn".into(), body: Step::Repeat(5001, Box::new(Step::Phases(0..2))) }],
    }
}

/// The same in one phase, whose buffers change places in each iteration.
fn looped_ring() -> Executable {
    let mut executable = ring();
    executable.phases.truncate(1);
    executable.phases[0].iterations = 10_002;
    executable.buffers[0].motion = Motion::Alternating(ALIGNMENT as isize);
    executable.buffers[1].motion = Motion::Alternating(-(ALIGNMENT as isize));
    executable.programs[0].body = Step::Loop(10_002, Box::new(Step::Phases(0..1)));
    executable
}

#[test]
fn barriers_hold_with_any_number_of_threads() {
    for (threads, executable) in
        [1, 2, 3, 16].into_iter().flat_map(|threads| [(threads, ring()), (threads, looped_ring())])
    {
        let mut engine = Engine::new(executable.into(), threads, false, |_| None).unwrap();
        engine.buffer(BufferId(0)).iter_mut().zip(0..).for_each(|(byte, tile)| *byte = 10 * tile);
        engine.run(0, &mut NoHost).unwrap();
        let expected: Vec<u8> = (0..TILES).map(|tile| ((tile + 10_002) % TILES * 10 + 10_002) as u8).collect();
        assert_eq!(engine.buffer(BufferId(0)), expected, "with {threads} threads");
    }
}

#[test]
fn the_verifier_refuses_what_would_be_unsound() {
    fn region(executable: &mut Executable, operand: usize) -> &mut Region {
        &mut executable.phases[0].tiles[3].vertices[0].operands[operand].region
    }
    type Damage = fn(&mut Executable);
    let of_loops: [(Damage, &str); 5] = [
        (|e| e.phases[0].runs_freely = true, "in the same phase"),
        (|e| e.buffers[1].motion = Motion::Still, "in the same phase"),
        (|e| e.buffers[0].motion = Motion::Linear(1), "leaves its arena"),
        (|e| e.buffers[0].motion = Motion::Alternating(-1), "leaves its arena"),
        (|e| e.phases[0].iterations = 2, "counts too far"),
    ];
    let cases: [(Damage, &str); 12] = [
        (|e| e.buffers[0].space = Space::Remote(0), "outside its arena"),
        (|e| e.programs[0].body = Step::If(BufferId(2), Box::new([Step::Call(0), Step::Call(1)])), "does not exist"),
        (|e| region(e, 1).offset = 4, "in the same phase"),
        (|e| region(e, 0).buffer = BufferId(1), "in the same phase"),
        (|e| e.buffers[1].offset = 0, "in the same phase"),
        (|e| *region(e, 0) = *region(e, 1), "another of its operands"),
        (|e| region(e, 0).offset = TILES, "outside its buffer"),
        (|e| region(e, 1).rows = usize::MAX, "outside its buffer"),
        (|e| *region(e, 0) = Region { rows: 2, pitch: 3, ..*region(e, 0) }, "gaps"),
        (|e| e.shared_bytes = ALIGNMENT, "outside its arena"),
        (|e| e.phases[0].tiles[3].tile = 2, "lists the tiles"),
        (|e| e.programs[0].body = Step::Phases(1..3), "does not exist"),
    ];
    let all = cases.map(|case| (case, ring())).into_iter().chain(of_loops.map(|case| (case, looped_ring())));
    for ((damage, expected), mut executable) in all {
        damage(&mut executable);
        let message = verify(&executable).unwrap_err().to_string();
        assert!(message.contains(expected), "`{expected}` is missing from: {message}");
    }
}
