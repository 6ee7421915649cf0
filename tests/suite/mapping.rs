//! Variables that are mapped to tiles, and their exchanges.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::thread::{self, ThreadId};

use tilewright::prelude::*;
use tilewright::tile::{Point, View, ViewMut, chunk};
use tilewright::{Inputs, Mapping};

use crate::harness::{Any, assert_mentions, compile_error, ramp};
use crate::reference::Random;

const SHAPE: [usize; 2] = [14, 22];

#[codelet]
fn blur(old: View<f32>, mut new: ViewMut<f32>) {
    for (row, column) in (0..old.rows() - 2).flat_map(|row| (0..old.columns() - 2).map(move |column| (row, column))) {
        let around = old.block(row..row + 3, column..column + 3);
        new[[row, column]] = 0.1 * (around.iter().flatten().sum::<f32>() + new[[row, column]]);
    }
}

/// One step on all cells but those of the edge, in `grid` blocks that follow the plate's even parts.
fn blur_step(grid: [usize; 2], from: Any<f32>, to: Any<f32>) {
    let own = |point: [usize; 2]| {
        [0, 1].map(|axis| {
            let part = chunk(point[axis], grid[axis], SHAPE[axis]);
            part.start.max(1)..part.end.min(SHAPE[axis] - 1)
        })
    };
    let around = |point| <(_, _)>::from(own(point).map(|range| range.start - 1..range.end + 1));
    blur::update(grid, from.blocks(around), to.blocks(|point| <(_, _)>::from(own(point))));
}

fn plates(graph: &Graph, mappings: [Option<Mapping>; 2]) -> [Any<f32>; 2] {
    let mut random = Random(1);
    let plates = ["a", "b"].map(|name| graph.variable_with_shape(name, &SHAPE, random.floats(SHAPE[0] * SHAPE[1])));
    for (plate, mapping) in plates.into_iter().zip(mappings) {
        if let Some(mapping) = mapping {
            graph.map_to_tiles(plate, mapping);
        }
    }
    plates
}

#[codelet]
fn reverse(source: &[f32], target: &mut [f32]) {
    target.iter_mut().zip(source.iter().rev()).for_each(|(target, source)| *target += source);
}

/// Everything that can read or write a variable does so.
fn everything(mappings: [Option<Mapping>; 2], options: &Options) -> Vec<Vec<f32>> {
    let graph = Graph::new();
    let [a, b] = plates(&graph, mappings);
    let blurs = graph.update(|| {
        blur_step([2, 2], a, b);
        blur_step([3, 1], b, a);
        blur_step([2, 3], a, a);
    });
    let (earlier, mixed) = graph.fwd(|| {
        let earlier = a.transpose();
        a.assign(a * 0.5 + b);
        b.assign(earlier.transpose().softmax::<1>());
        earlier.matmul(a)
    });
    let mut set = graph.compute_set("reverse");
    set.add(0, reverse::vertex(a.elements(5..70), b.elements(100..165)));
    set.add(2, reverse::vertex(b.elements(154..160), b.elements(44..50)));
    set.add(1, reverse::vertex(a.elements(132..176), a.elements(0..44)));
    let program =
        graph.program("all", sequence![repeat(2, blurs), mixed, set.into_step(), download(earlier), download(b)]);
    let mut session = graph.compile_with(options).unwrap();
    session.run(&program, ()).unwrap();
    session.write(b, ramp(SHAPE[0] * SHAPE[1])).unwrap();
    session.run(&program, ()).unwrap();
    [a, b, earlier].map(|tensor| session.read(tensor).unwrap().to_vec()).into()
}

#[test]
fn no_mapping_changes_a_bit() {
    let expected = everything([None, None], &Options::new().tiles(3).threads(1));
    let mappings = [
        None,
        Some(Mapping::even()),
        Some(Mapping::blocks([2, 2])),
        Some(Mapping::blocks([1, 30])),
        Some(Mapping::blocks([5, 3])),
        Some(Mapping::ranges([(2, (0..14, 0..1)), (0, (0..3, 1..22)), (2, (3..14, 1..9)), (1, (3..14, 9..22))])),
    ];
    for (first, second) in mappings.iter().flat_map(|first| mappings.iter().map(move |second| (first, second))) {
        for [tiles, threads] in [[3, 1], [4, 2], [16, 3]] {
            let got = everything([first.clone(), second.clone()], &Options::new().tiles(tiles).threads(threads));
            assert!(got == expected, "{first:?} and {second:?} on {tiles} tiles");
        }
    }
}

#[test]
fn an_exchange_moves_the_halos_and_nothing_else() {
    // The cells next to a part's edge that a vertex of another part reads.
    for (parts, halo_cells) in [([2, 1], 2 * 22), ([1, 2], 2 * 14), ([2, 2], 4 * (11 + 7 + 1))] {
        let graph = Graph::new();
        let [a, b] = plates(&graph, [0, 1].map(|_| Some(Mapping::blocks(parts))));
        let program = graph.program("blur", graph.update(|| blur_step(parts, a, b)));
        let mut session = graph.compile_with(&Options::new().tiles(4).profile(true)).unwrap();
        assert_eq!(Vec::from_iter(session.compiled().exchanges()), [("inputs of blur", 4 * halo_cells)]);
        session.run(&program, ()).unwrap();
        let bytes = format!("{} bytes", 4 * halo_cells);
        assert_mentions(&session.to_string(), &["exchange", "inputs of blur", &bytes]);
        assert_mentions(&session.profile().unwrap().to_string(), &["reads beyond its tile's part", &bytes]);
    }
}

#[test]
fn a_halo_that_several_vertices_of_a_tile_read_is_moved_once() {
    let graph = Graph::new();
    let [a, b] = plates(&graph, [0, 1].map(|_| Some(Mapping::even())));
    graph.program("blur", graph.update(|| blur_step([2, 5], a, b)));
    assert_eq!(
        Vec::from_iter(graph.build(&Options::new().tiles(2)).unwrap().exchanges()),
        [("inputs of blur", 4 * 2 * 22)]
    );
}

#[test]
fn a_tile_counts_the_parts_that_it_holds() {
    let graph = Graph::new();
    let [a, b] = plates(&graph, [0, 1].map(|_| Some(Mapping::ranges([(3, (0..7, ..)), (0, (7..14, ..))]))));
    graph.program("blur", graph.update(|| blur_step([2, 1], a, b)));
    let held = 4 * 22 * (8 + 7);
    assert_eq!(graph.build(&Options::new().tiles(8)).unwrap().memory().bytes_per_tile(), held);
    assert_mentions(
        &graph.build(&Options::new().tiles(8).bytes_per_tile(held - 1)).unwrap_err().to_string(),
        &["tile 0 of 8"],
    );
    assert_mentions(
        &graph.build(&Options::new().tiles(3)).unwrap_err().to_string(),
        &["`a`", "tile 3", "`Options::tiles`"],
    );
}

static VISITS: Mutex<Vec<(usize, ThreadId)>> = Mutex::new(Vec::new());

#[codelet]
fn visit([part]: Point<1>, _x: ViewMut<f32>) {
    VISITS.lock().unwrap().push((part, thread::current().id()));
}

#[test]
fn a_part_stays_with_its_thread() {
    let Some(_) = crate::harness::as_child() else {
        // Other tests' runs would take the workers away.
        let status = crate::harness::child("mapping::a_part_stays_with_its_thread", "-".as_ref()).status();
        return assert!(status.unwrap().success());
    };
    let graph = Graph::new();
    let x: Tensor![f32; 4] = graph.variable("x", Init::zeros());
    graph.map_to_tiles(x, Mapping::even());
    let program = graph.program("visit", repeat(200, graph.update(|| visit::update([4], x.blocks(|[part]| part)))));
    graph.compile_with(&Options::new().tiles(4).threads(2)).unwrap().run(&program, ()).unwrap();
    let visits = VISITS.lock().unwrap();
    let by_caller = |part: usize| visits.iter().filter(|visit| **visit == (part, thread::current().id())).count();
    // A thread that has no core for long loses a turn. Without pinning, the caller would take nearly all of them.
    assert!(
        by_caller(0) + by_caller(1) > 300 && by_caller(2) + by_caller(3) < 100,
        "{:?}",
        [0, 1, 2, 3].map(by_caller)
    );
}

dim!(Batch);

#[program]
fn learn(layer: &Linear<6, 5>, sgd: &Sgd, batch: Batch, x: Tensor![f32; Batch, 6]) -> Tensor![f32] {
    let loss = layer.forward(x).square().sum_all();
    sgd.update(loss.backward(layer));
    loss
}

#[program]
fn predict(layer: &Linear<6, 5>, x: Tensor![f32; 1, 6]) -> Tensor![f32; 1, 5] {
    layer.forward(x)
}

#[test]
fn a_mapped_weight_is_trained_at_any_size_saved_and_served() {
    let folder = tempfile::tempdir().unwrap();
    let outcomes = [None, Some(Mapping::blocks([2, 3]))].map(|mapping| {
        let graph = Graph::new();
        let layer: Linear<6, 5> = graph.module("layer");
        if let Some(mapping) = mapping {
            graph.map_to_tiles(layer.weight(), mapping);
        }
        let sgd = Sgd::new(&graph, 1e-4);
        let learn = graph.for_any_size(Batch(2), |graph, batch| learn(graph, &layer, &sgd, batch));
        let predict = predict(&graph, &layer);
        let mut session = graph.compile_with(&Options::new().tiles(4)).unwrap();
        let mut outcome = Vec::from([2, 5, 2].map(|rows| session.run(&learn, ramp(6 * rows)).unwrap()));
        let file = folder.path().join("weights.safetensors");
        session.save_weights(&file).unwrap();
        session.reset_all().unwrap();
        session.load_weights(&file).unwrap();
        let served = session.predictor(&predict).unwrap().run(&Inputs::new().with("x", [1, 6], &ramp(6))).unwrap();
        outcome.extend(served.iter().flat_map(|output| output.elements::<f32>().unwrap()));
        session.make_weights_constant();
        outcome.extend(session.run(&predict, ramp(6)).unwrap());
        outcome
    });
    assert_eq!(outcomes[0], outcomes[1]);
    assert_eq!(BTreeSet::from_iter(outcomes[0].iter().map(|value| value.to_bits())).len(), 3 + 5);
}

#[test]
fn wrong_mappings_are_named() {
    let error = |mapping: Mapping| compile_error(|graph| _ = plates(graph, [Some(mapping), None]));
    assert_mentions(&error(Mapping::blocks([2])), &["map_to_tiles at", "`a` is [14, 22]", "each axis"]);
    assert_mentions(&error(Mapping::blocks([100, 100])), &["10000 parts"]);
    assert_mentions(&error(Mapping::ranges([(0, (0..8, ..)), (1, (7..14, ..))])), &["[0..8, 0..22]", "overlap"]);
    assert_mentions(&error(Mapping::ranges([(0, (0..7, ..))])), &["154 of the 308"]);
    assert_mentions(&error(Mapping::ranges([(0, (0..15, ..))])), &["not within"]);
    assert_mentions(
        &compile_error(|graph| graph.map_to_tiles(graph.input::<f32, Shape![2]>("x"), Mapping::even())),
        &["only a variable"],
    );
    let twice =
        |graph: &Graph| graph.map_to_tiles(plates(graph, [Some(Mapping::even()), None])[0], Mapping::blocks([1, 1]));
    assert_mentions(&compile_error(twice), &["another mapping"]);
}

#[test]
fn mapped_weights_round_as_other_weights_do() {
    let outcomes = [false, true].map(|maps| {
        let graph = Graph::new();
        let (conv, norm, head): (Conv2d<5, 20, 3>, BatchNorm<20>, Linear<20, 70>) = graph.module("net");
        let total: Tensor![f32; 1, 20, 4, 4] = graph.variable("total", Init::uniform(1.0));
        if maps {
            graph.map_to_tiles(conv.weight(), Mapping::blocks([2, 1, 1, 3]));
            graph.map_to_tiles(head.weight(), Mapping::even());
            graph.map_to_tiles(total, Mapping::blocks([1, 3, 2, 1]));
        }
        let x: Tensor![f32; 1, 5, 4, 4] = graph.variable("x", Init::uniform(1.0));
        let (y, step) = graph.fwd(|| {
            total.assign(total + norm.forward(conv.forward(x), Mode::Infer).fit::<Shape![1, 20, 4, 4]>());
            head.forward(total.sum_over(&[2, 3]).fit::<Shape![1, 20]>()) + total.sum_all() + conv.weight().sum_all()
        });
        let program = graph.program("run", sequence![repeat(2, step), download(y)]);
        let mut session = graph.compile_with(&Options::new().tiles(3)).unwrap();
        session.run(&program, ()).unwrap();
        [session.read(y).unwrap().to_vec(), session.read(total).unwrap().to_vec()]
    });
    assert_eq!(outcomes[0], outcomes[1]);
}
