//! The verifier and the engine, on executables that are made by hand.

use std::sync::Arc;
use std::time::{Duration, Instant};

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
        Phase { tiles: (0..TILES).map(work).collect(), iterations: 1, runs_freely: false, is_pinned: false }
    };
    Executable {
        target: Target::baseline(Isa::Portable),
        tiles: TILES,
        shared_bytes: 2 * ALIGNMENT,
        local_bytes: 0,
        bound: Vec::new(),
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

fn run(engine: &mut Engine, code: &Arc<Verified>, arena: &mut Blob, stop: Stop<'_>) -> Result {
    engine.run(Run { code, arena, bindings: &[], own: &mut [], clocks: None, stop }, 0, &mut ())
}

fn assert_turns(engine: &mut Engine, code: &Arc<Verified>) {
    let mut arena = Blob::zeroed(engine.arena_bytes(code)).unwrap();
    arena[..TILES].iter_mut().zip(0..).for_each(|(byte, tile)| *byte = 10 * tile);
    run(engine, code, &mut arena, Stop::default()).unwrap();
    let expected: Vec<u8> = (0..TILES).map(|tile| ((tile + 10_002) % TILES * 10 + 10_002) as u8).collect();
    assert_eq!(arena[..TILES], expected, "with {} threads", engine.threads(code));
}

fn verified(executable: Executable) -> Arc<Verified> {
    Verified::new(executable.into()).unwrap().into()
}

#[test]
fn barriers_hold_with_any_number_of_threads() {
    for threads in [1, 2, 3, 16] {
        let mut engine = Engine::new(threads, TILES).unwrap();
        assert_turns(&mut engine, &verified(ring()));
        assert_turns(&mut engine, &verified(looped_ring()));
    }
}

#[test]
fn workers_move_between_runs_that_overlap() {
    let rings = [ring(), looped_ring()].map(verified);
    std::thread::scope(|scope| {
        for threads in [2, 5, 6] {
            let rings = &rings;
            scope.spawn(move || {
                let mut engine = Engine::new(threads, TILES).unwrap();
                rings.iter().for_each(|code| assert_turns(&mut engine, code));
            });
        }
    });
}

#[test]
fn a_run_without_end_stops_at_its_deadline_and_the_engine_goes_on() {
    let mut endless = ring();
    endless.programs[0].body = Step::Repeat(usize::MAX, Box::new(Step::Phases(0..2)));
    let endless = verified(endless);
    let mut engine = Engine::new(2, TILES).unwrap();
    let mut arena = Blob::zeroed(engine.arena_bytes(&endless)).unwrap();
    let stop = Stop { flag: None, deadline: Some(Instant::now() + Duration::from_millis(20)) };
    assert_eq!(run(&mut engine, &endless, &mut arena, stop).unwrap_err().kind(), ErrorKind::Cancelled);
    assert_turns(&mut engine, &verified(ring()));
}

#[test]
fn bindings_that_would_be_unsound_are_refused() {
    let mut executable = ring();
    executable.programs[0].body = Step::Phases(0..1);
    executable.bound = vec![Bound { bytes: TILES, is_remote: false }; 2];
    for (index, buffer) in executable.buffers.iter_mut().enumerate() {
        (buffer.space, buffer.offset) = (Space::Bound(index), 0);
    }
    let code = verified(executable);
    let mut engine = Engine::new(2, TILES).unwrap();
    let mut arena = Blob::zeroed(engine.arena_bytes(&code)).unwrap();
    let mut own = Blob::side_by_side(&[TILES, TILES - 1]).unwrap();
    let shared = |bytes| Binding::Shared(Blob::copy_of(&vec![7; bytes]).unwrap().into());
    let mut run = |bindings: &[Binding]| {
        let run = Run { code: &code, arena: &mut arena, bindings, own: &mut own, clocks: None, stop: Stop::default() };
        engine.run(run, 0, &mut ()).is_ok()
    };
    assert!(!run(&[shared(TILES), shared(TILES)]), "a write to shared bytes");
    assert!(!run(&[Binding::Own(0), Binding::Own(0)]), "a write to what is read");
    assert!(!run(&[shared(TILES - 1), Binding::Own(0)]), "too few shared bytes");
    assert!(!run(&[shared(TILES), Binding::Own(1)]), "too few own bytes");
    assert!(!run(&[shared(TILES), Binding::Own(2)]), "a blob that does not exist");
    assert!(!run(&[Binding::Absent, Binding::Own(0)]) && !run(&[shared(TILES)]), "no memory");
    assert!(run(&[shared(TILES), Binding::Own(0)]));
    assert_eq!(own[0][..], [8; TILES]);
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
        (|e| e.buffers[0].space = Space::Bound(0), "outside its arena"),
        (|e| e.programs[0].body = Step::If(BufferId(2), Box::new([Step::Call(0), Step::Call(1)])), "does not exist"),
        (|e| region(e, 1).offset = 4, "in the same phase"),
        (|e| region(e, 0).buffer = BufferId(1), "in the same phase"),
        (|e| e.buffers[1].offset = 0, "in the same phase"),
        (|e| *region(e, 0) = *region(e, 1), "another of its operands"),
        (|e| region(e, 0).offset = TILES, "outside its buffer"),
        (|e| region(e, 1).rows = usize::MAX, "outside its buffer"),
        (|e| *region(e, 0) = Region { rows: 2, pitch: 0, ..*region(e, 0) }, "rows that overlap"),
        (|e| e.shared_bytes = ALIGNMENT, "outside its arena"),
        (|e| e.phases[0].tiles[3].tile = 2, "lists the tiles"),
        (|e| e.programs[0].body = Step::Phases(1..3), "does not exist"),
    ];
    let all = cases.map(|case| (case, ring())).into_iter().chain(of_loops.map(|case| (case, looped_ring())));
    for ((damage, expected), mut executable) in all {
        damage(&mut executable);
        let message = Verified::new(executable.into()).unwrap_err().to_string();
        assert!(message.contains(expected), "`{expected}` is missing from: {message}");
    }
}
