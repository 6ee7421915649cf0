//! The work of compiling and running grows in proportion to the graph.
//!
//! Allocated bytes stand for the work, since they do not depend on the machine's load. The allocator counts for the
//! whole process, so this is the only test of its binary.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tilewright::prelude::*;

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const RAMP: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];

/// So many views in a chain, of which every second needs a copy, and the gradient through them.
fn chained_views(count: usize) {
    let graph = Graph::new();
    let x = graph.variable_with_shape::<f32>("x", &[2, 3], RAMP);
    let (results, step) = graph.fwd(|| {
        let y = (0..count / 2).fold(x, |y, _| y.transpose().reshape_to(&[2, 3]));
        [y, (y * y).sum_all().backward(x).of(x)]
    });
    let program = graph.program("views", sequence![step, Step::sequence(results.map(download))]);
    let mut session = graph.compile_with(&Options::new().threads(1)).unwrap();
    session.run(&program, ()).unwrap();
    // This shuffle comes back to its start after four rounds.
    assert_eq!(session.read(results[0]).unwrap(), RAMP);
    assert_eq!(session.read(results[1]).unwrap(), RAMP.map(|x| 2.0 * x));
}

/// So many outputs, each of which is looked up by its name.
fn many_outputs(count: usize) {
    let graph = Graph::new();
    let x = graph.variable_with_shape::<f32>("x", &[6], RAMP);
    let (outputs, step) =
        graph.fwd(|| Vec::from_iter((0..count).map(|index| (x + index as f32).named(&format!("y{index}")))));
    let program = graph.program("outputs", sequence![step, Step::sequence(outputs.into_iter().map(download))]);
    let mut session = graph.compile_with(&Options::new().threads(1)).unwrap();
    session.run(&program, ()).unwrap();
    for index in 0..count {
        let output = session.compiled().tensor::<f32, AnyShape>(&format!("y{index}")).unwrap();
        assert_eq!(session.read(output).unwrap(), RAMP.map(|x| x + index as f32));
    }
}

#[test]
fn five_times_the_graph_allocates_about_five_times_as_much() {
    let jobs = [("views", chained_views as fn(usize), 15_000), ("outputs", many_outputs, 1_500)];
    for (name, job, count) in jobs {
        let [small, large] = [count / 5, count].map(|count| {
            let region = Region::new(ALLOCATOR);
            job(count);
            region.change().bytes_allocated
        });
        assert!(large < 8 * small, "{count} {name} allocate {large} bytes, and a fifth of them {small}");
    }
}
