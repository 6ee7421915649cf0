//! Updates of some rows or slices, against the same graphs with whole tensors.

use tilewright::prelude::*;
use tilewright::{ErrorKind, Mapping, Optimisation, Parameters};

use crate::harness::{Any, assert_close, assert_mentions, every_isa, widen};
use crate::reference::Random;

/// How often a rule has fired.
pub fn fired(session: &Session, rule: &str) -> usize {
    session.compiled().rewrites().find(|(name, _)| *name == rule).map_or(0, |(_, count)| count)
}

const ROWS: usize = 301;

type Indices = Tensor![i32; 3, 11];

/// Runs the steps that `build` makes, three times over. All weights must end as they do with whole tensors, and with the
/// same bits on any tiles. It gives the session with the rules.
#[track_caller]
fn agrees(build: impl Fn(&Graph, Indices) -> (Vec<Any<f32>>, Vec<Step>)) -> Session {
    let graph = Graph::new();
    let indices = graph.input("indices");
    let (variables, steps) = build(&graph, indices);
    let program = graph.program("step", sequence![upload(indices), Step::sequence(steps)]);
    let run = |options: &Options| {
        let mut session = graph.compile_with(options).unwrap();
        let mut random = Random(7);
        for _ in 0..3 {
            // The first and the last row are among them, and some come twice.
            let rows = (0..33).map(|_| [random.below(ROWS), random.below(4), ROWS - 1][random.below(3)] as i32);
            session.write(indices, Vec::from_iter(rows)).unwrap();
            session.run(&program, ()).unwrap();
        }
        let contents: Vec<f32> =
            variables.iter().flat_map(|&variable| session.read(variable).unwrap().to_vec()).collect();
        (contents, session)
    };
    let compare = |options: Options| {
        let (got, session) = run(&options);
        assert_close(
            "the weights",
            &widen(&got),
            &widen(&run(&options.clone().without(Optimisation::Rewrites)).0),
            1e-5,
        );
        assert_eq!(got, run(&options.tiles(1).threads(1)).0);
        session
    };
    every_isa().map(compare).last().unwrap()
}

fn table(graph: &Graph, shape: &[usize]) -> Any<f32> {
    graph.variable_with_shape("table", &[&[ROWS], shape].concat(), Init::normal(1.0))
}

fn loss(table: Any<f32>, indices: Indices) -> Tensor![f32] {
    table.gather::<0, _>(indices.reshape::<Shape![33]>()).sin().square().sum_all()
}

/// Whether no operation of a run takes a whole table, apart from a decay that runs only when it is set.
#[track_caller]
fn assert_touches_only_rows(session: &Session) {
    let listing = session.to_string();
    assert!(fired(session, "listed rows") > 0 && !listing.contains("scatter_add"), "{listing}");
}

#[test]
fn optimisers_touch_only_the_gathered_rows() {
    for shape in [&[][..], &[1], &[19], &[3, 5], &[700]] {
        assert_touches_only_rows(&agrees(|graph, indices| {
            let table = table(graph, shape);
            let sgd = Sgd::new(graph, 0.1);
            (vec![table], vec![graph.update(|| sgd.update(loss(table, indices).backward(table).clip_norm(0.5)))])
        }));
        assert_touches_only_rows(&agrees(|graph, indices| {
            let table = table(graph, shape);
            let adam = AdamW::new(graph, 0.1).lazy();
            let scale = LossScale::dynamic(graph, 8.0);
            (
                vec![table],
                vec![graph.update(|| adam.update(scale.backward(loss(table, indices), table).clip_value(0.3)))],
            )
        }));
    }
}

#[test]
fn sums_of_gradients_and_accumulators_stay_lists() {
    let session = agrees(|graph, indices| {
        let table = table(graph, &[19]);
        let adam = Adam::new(graph, 0.1).lazy();
        let accumulator = Accumulator::new(graph);
        let gradients = |shift: i32| loss(table, (indices + shift) % ROWS as i32).backward(table);
        let add = |shift: i32| graph.update(|| accumulator.add(gradients(shift) * 0.5 + gradients(2 * shift)));
        (vec![table], vec![add(5), add(17), graph.update(|| adam.update(accumulator.take(table).clip_norm(1.0)))])
    });
    assert_touches_only_rows(&session);
}

#[test]
fn a_gradient_for_all_rows_reaches_all_rows() {
    for is_dense_first in [false, true] {
        let mut session = agrees(|graph, indices| {
            let table = table(graph, &[5]);
            let sgd = Sgd::new(graph, 0.1);
            let accumulator = Accumulator::new(graph);
            let add = |is_dense: bool| {
                let loss = || if is_dense { table.square().sum_all() } else { loss(table, indices) };
                graph.update(|| accumulator.add(loss().backward(table)))
            };
            (
                vec![table],
                vec![add(is_dense_first), add(!is_dense_first), graph.update(|| sgd.update(accumulator.take(table)))],
            )
        });
        let table: Any<f32> = session.compiled().tensor("table").unwrap();
        let trained = session.read(table).unwrap().to_vec();
        session.reset(table).unwrap();
        assert!(session.read(table).unwrap().iter().zip(trained).all(|(first, last)| *first != last));
    }
}

#[test]
fn tables_in_other_layouts_are_updated_alike() {
    assert_touches_only_rows(&agrees(|graph, indices| {
        let table = table(graph, &[6]);
        graph.map_to_tiles(table, Mapping::even());
        let sgd = Sgd::new(graph, 0.1);
        (vec![table], vec![graph.update(|| sgd.update(loss(table, indices).backward(table)))])
    }));
    // A convolution keeps its weights with the first axis innermost.
    assert_touches_only_rows(&agrees(|graph, indices| {
        let table = table(graph, &[2, 3]);
        let sums = graph.variable_with_shape("sums", &[1, ROWS, 1], Init::zeros());
        let ones = graph.constant_with_shape::<f32>(&[1, 2, 3], Init::fill(1.0));
        let sgd = Sgd::new(graph, 0.1);
        let train = graph.update(|| sgd.update(loss(table, indices).backward(table)));
        (
            vec![table, sums],
            vec![train, graph.update(|| sums.assign(Convolution::new([Window::new()]).forward(ones, table)))],
        )
    }));
}

#[test]
fn scatter_add_and_with_slice_assign_in_place() {
    assert_touches_only_rows(&agrees(|graph, indices| {
        let table = table(graph, &[7]);
        let counts: Tensor![u8; {ROWS}] = graph.variable("counts", Init::zeros());
        let seen = graph.variable_with_shape("seen", &[ROWS], Init::zeros());
        let rows = indices.reshape::<Shape![33]>();
        let step = graph.update(|| {
            table.assign(table.scatter_add::<0, _>(rows, table.slice_range(0, 1..34)));
            counts.assign(counts.scatter_add::<0, _>(rows, rows.cast::<u8>()));
            seen.assign(counts.cast::<f32>().fit());
        });
        (vec![table, seen], vec![step])
    }));
    let session = agrees(|graph, indices| {
        let table = table(graph, &[3, 11]);
        let new = indices.cast::<f32>();
        let step = graph.update(|| {
            let before = table.slice_range(0, 7..9);
            table.assign(table.with_slice::<0>(7, new.broadcast::<Shape![2, 3, 11]>()));
            table.assign(table.with_slice::<1>(0, table.slice_range(1, 1..3)));
            table.assign(table.with_slice::<2>(10, table.slice_range(2, 4..5).sin()));
            table.assign(table.with_slice::<0>(0, before));
            // This one is no part of the present contents, and must write them all.
            let old = table.with_slice::<0>(3, before);
            table.assign(table * 2);
            table.assign(old);
        });
        (vec![table], vec![step])
    });
    assert_eq!(fired(&session, "slice in place"), 4);
}

#[program]
fn train(table: &Embedding<1000, 4>, update: &dyn Fn(Gradients), rows: Tensor![u32; 2]) {
    update(table.forward(rows).sum_all().backward(table));
}

#[test]
fn a_decay_that_is_set_later_reaches_every_row_and_a_bad_index_none() {
    let graph = Graph::new();
    let table = graph.module("table");
    graph.initialise(&table, Init::fill(1.0));
    let sgd = Sgd::new(&graph, 0.5);
    let decay = sgd.setting(Setting::WeightDecay);
    let train = train(&graph, &table, &|gradients| sgd.update(gradients));
    let mut session = graph.compile().unwrap();
    session.run(&train, [1, 1]).unwrap();
    session.write(decay, 1.0).unwrap();
    let error = session.run(&train, [2, 1000]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Input);
    assert_mentions(&error.to_string(), &["holds 1000", "1000 rows"]);
    session.run(&train, [2, 3]).unwrap();
    let firsts = Vec::from_iter(session.read(table.weight()).unwrap().iter().step_by(4).take(5).copied());
    assert_eq!(firsts, [0.5, 0.0, 0.0, 0.0, 0.5]);
}

#[test]
fn a_checkpoint_without_row_marks_keeps_its_sums() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("checkpoint.safetensors");
    let start = |has_marks: bool| {
        let graph = Graph::new();
        let table: Embedding<1000, 4> = graph.module("table");
        graph.initialise(&table, Init::zeros());
        let (sgd, accumulator) = (Sgd::new(&graph, 1.0), Accumulator::new(&graph));
        // An accumulator that is taken from first has the variables that it had in the first release.
        let take = || graph.program("take", graph.update(|| sgd.update(accumulator.take(Parameters::of(&table)))));
        let early = (!has_marks).then(take);
        let add = train(&graph, &table, &|gradients| accumulator.add(gradients));
        let take = early.unwrap_or_else(take);
        (graph.compile().unwrap(), add, take, table)
    };
    let (mut old, add, ..) = start(false);
    old.run(&add, [7, 999]).unwrap();
    old.save_checkpoint(&path).unwrap();
    let (mut new, _, take, table) = start(true);
    new.load_checkpoint(&path).unwrap();
    new.run(&take, ()).unwrap();
    let changed = new.read(table.weight()).unwrap().chunks(4).enumerate().filter(|(_, row)| *row == [-1.0; 4]);
    assert_eq!(Vec::from_iter(changed.map(|(index, _)| index)), [7, 999]);
    assert!(fired(&new, "listed rows") > fired(&old, "listed rows"));
}
