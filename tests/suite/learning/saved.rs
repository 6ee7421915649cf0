//! A training program with every operator of this folder, in a saved program and in the compile cache.

use std::path::Path;

use tilewright::layers::PaddingMode;
use tilewright::losses::Ctc;
use tilewright::prelude::*;
use tilewright::{Interpolation, Isa, recompute};

use super::sparse::fired;
use crate::harness::{assert_close, widen};

#[derive(Module)]
struct Net {
    table: Embedding<60, 4>,
    conv: Conv1d<4, 4, 3>,
    norm: BatchNorm<4>,
}

#[program]
fn train(
    net: &Net,
    sgd: &Sgd,
    accumulator: &Accumulator,
    recent: &Tensor![f32; 2],
    rows: Tensor![u32; 2, 5],
) -> Tensor![f32; 2] {
    let x = net.table.forward(rows).transpose();
    let x = recompute(|| net.norm.forward(net.conv.forward(x), Mode::Train).cumsum::<2>());
    let logits = x.resize::<Shape![8]>(Interpolation::Linear).permute::<Shape![8, 2, 4]>(&[2, 0, 1]);
    // Zeros, since the table has 60 rows.
    let lengths = rows.at::<1>(0) / 60;
    let loss = Ctc::new().mean(logits, rows % 3 + 1, lengths + 8, lengths + 2);
    accumulator.add(loss.backward(net));
    sgd.update(accumulator.take(net).clip_norm(1.0));
    recent.assign(recent.with_slice::<0>(1, loss.reshape::<Shape![1]>()));
    *recent
}

#[test]
fn a_saved_or_cached_program_trains_as_its_graph_does() {
    let graph = Graph::new();
    let conv = Conv1d::new().padding_mode(PaddingMode::Circular);
    let net = graph.add("net", Net { table: Embedding::new(), conv, norm: BatchNorm::new() });
    graph.initialise(&net.table, Init::orthogonal(4.0));
    graph.initialise(net.conv.weight(), Init::truncated_normal(0.3, 0.5));
    graph.initialise(net.norm.weight(), Init::between(0.5, 1.0));
    train(&graph, &net, &Sgd::new(&graph, 0.1), &Accumulator::new(&graph), &graph.state("recent", Init::zeros()));
    let losses = |compiled: Compiled| {
        let program = compiled.program::<Tensor![u32; 2, 5], Tensor![f32; 2]>("train").unwrap();
        let mut session = compiled.start().unwrap();
        assert!(fired(&session, "listed rows") > 0 && session.to_string().contains("recompute"));
        widen(&[(); 3].map(|()| session.run(&program, [3, 59, 7, 7, 0, 11, 2, 3, 40, 5]).unwrap()[1]))
    };

    let options = Options::new().isa(Isa::Portable).tiles(2);
    let compiled = graph.build(&options).unwrap();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/program-1-training.tw");
    if std::env::var_os("WRITE_STORED_FILES").is_some() && !stored.exists() {
        compiled.save(&stored).unwrap();
    }
    let expected = losses(compiled);
    assert!(expected[2] < expected[0], "{expected:?}");
    assert_close("the losses", &losses(Compiled::load(stored, &Options::new().tiles(4)).unwrap()), &expected, 1e-5);

    let folder = tempfile::tempdir().unwrap();
    let cached = options.cache(folder.path(), 1 << 20);
    graph.build(&cached).unwrap();
    let again = graph.build(&cached).unwrap();
    assert!(again.passes().is_empty());
    assert_eq!(losses(again), expected);
}
