//! Three whole programs of kinds that no example has.

use tilewright::prelude::*;

use crate::reference::Random;

dim!(Batch, Steps, Words, Height, Width);

#[derive(Module)]
struct Autoencoder {
    down: Conv2d<1, 8, 3, Stride<2>>,
    mean: Linear<128, 8>,
    spread: Linear<128, 8>,
    expand: Linear<8, 128>,
    up: ConvTranspose2d<8, 1, 4, Stride<2>>,
}

#[program]
fn reconstruct(net: &Autoencoder, adam: &Adam, batch: Batch, x: Tensor![f32; Batch, 1, 8, 8]) -> Tensor![f32] {
    let features = net.down.forward(x).relu().flatten();
    let mean = net.mean.forward(features);
    let spread = net.spread.forward(features);
    let code = mean + mean.normal_like() * spread.exp();
    let logits = net.up.forward(net.expand.forward(code).relu().reshape::<Shape![Batch, 8, 4, 4]>());
    let loss = logits.fit().binary_cross_entropy(x);
    let divergence = ((mean.square() + (spread * 2.0).exp() - 1.0) / 2.0 - spread).mean_all();
    adam.update((loss + divergence * 0.01).backward(net));
    loss
}

#[test]
fn an_autoencoder_learns_from_every_row() {
    let rows = include_str!("../../examples/digits/digits.csv").lines().take(300);
    let pixel = |text: &str| text.parse::<f32>().unwrap() / 16.0;
    let pictures: Vec<[f32; 64]> =
        rows.map(|row| row.split(',').take(64).map(pixel).collect::<Vec<_>>().try_into().unwrap()).collect();

    let graph = Graph::new();
    let net = graph.module("net");
    let adam = Adam::new(&graph, 1e-2);
    let sizes = pictures.chunks(64).map(<[_]>::len);
    let reconstruct = graph.for_sizes(sizes, |rows| reconstruct(&graph, &net, &adam, Batch(rows)));
    let mut session = graph.compile().unwrap();
    let batches = pictures.chunks(64).cycle().take(150);
    let losses: Vec<f32> = batches.map(|batch| session.run(&reconstruct, batch).unwrap()).collect();
    // The best that ignores the picture, each pixel's mean, gives 0.42.
    assert!(losses[0] > 0.6 && losses[145..].iter().all(|&loss| loss < 0.35), "{losses:?}");
}

#[derive(Module)]
struct Tagger {
    embedding: EmbeddingOf<Words, Const<16>>,
    lstm: Lstm<16, 32, 1, Bidirectional>,
    head: Linear<64, 4>,
}

#[program]
fn tag(
    net: &Tagger,
    adam: &Adam,
    steps: Steps,
    batch: Batch,
    words: Tensor![u32; Steps, Batch],
    tags: Tensor![u32; Steps, Batch],
    lengths: Tensor![u32; Batch],
) -> Tensor![f32] {
    let states = net.lstm.over(net.embedding.forward(words)).lengths(lengths).outputs();
    let logits = net.head.forward(states.dropout(0.1, Mode::Train).fit_axis::<2>());
    let is_real = words.positions::<0>().less(lengths);
    adam.update(logits.cross_entropy_each(tags).mean_where(is_real).backward(net));
    logits.argmax::<2>().equal(tags).cast::<f32>().mean_where(is_real)
}

#[test]
fn a_tagger_sees_both_neighbours_in_sentences_of_any_length() {
    let mut random = Random(3);
    let sentences: Vec<Vec<u32>> =
        (0..100).map(|_| (0..1 + random.below(11)).map(|_| random.below(10) as u32).collect()).collect();
    let sizes = |batch: &[Vec<u32>]| (batch.iter().map(Vec::len).max().unwrap().next_multiple_of(4), batch.len());

    let graph = Graph::new();
    graph.bind(Words(10));
    let net = graph.module("net");
    let adam = Adam::new(&graph, 2e-2);
    let tag = graph.for_sizes(sentences.chunks(32).map(sizes), |(steps, rows)| {
        tag(&graph, &net, &adam, Steps(steps), Batch(rows))
    });
    let mut session = graph.compile().unwrap();
    let mut accuracies = Vec::new();
    for batch in sentences.chunks(32).cycle().take(80) {
        let (steps, rows) = sizes(batch);
        let word = |step: usize, row: usize| batch[row].get(step).copied().unwrap_or(0);
        let table = |entry: &dyn Fn(usize, usize) -> u32| {
            (0..steps * rows).map(|at| entry(at / rows, at % rows)).collect::<Vec<_>>()
        };
        let tags = table(&|step, row| word(step.wrapping_sub(1), row) % 2 * 2 + word(step + 1, row) % 2);
        let lengths: Vec<u32> = batch.iter().map(|sentence| sentence.len() as u32).collect();
        accuracies.push(session.run(&tag, (table(&word), tags, lengths)).unwrap());
    }
    assert!(accuracies[0] < 0.5 && accuracies[76..].iter().all(|&accuracy| accuracy > 0.97), "{accuracies:?}");
}

#[test]
fn heat_spreads_until_it_is_steady() {
    const TOLERANCE: f32 = 1e-2;
    let height = 13;
    let width = 19;
    let mut expected: Vec<f32> = (0..height * width).map(|at| if at < width { 100.0 } else { 0.0 }).collect();

    let graph = Graph::new();
    graph.bind(Height(height));
    graph.bind(Width(width));
    let heat: Tensor![f32; Height, Width] = graph.state("heat", &expected);
    let change: Tensor![f32] = graph.state("change", f32::INFINITY);
    let count: Tensor![u32] = graph.state("count", 0);
    let inside = |at: Tensor![u32; Height, Width], size: usize| at.greater(0) & at.less(size as u32 - 1);
    let relax = graph.update(|| {
        let mean = (heat.shift::<0>(1) + heat.shift::<0>(-1) + heat.shift::<1>(1) + heat.shift::<1>(-1)) / 4.0;
        let next = (inside(heat.positions::<0>(), height) & inside(heat.positions::<1>(), width)).select(mean, heat);
        change.assign((next - heat).abs().max_all());
        heat.assign(next);
        count.assign(count + 1);
    });
    let solve = graph.program("solve", while_loop(change.greater(TOLERANCE), relax));
    let mut session = graph.compile().unwrap();
    session.run(&solve, ()).unwrap();

    let mut rounds = 0;
    let mut largest = f32::INFINITY;
    while largest > TOLERANCE {
        let old = expected.clone();
        for at in (1..height - 1).flat_map(|row| row * width + 1..(row + 1) * width - 1) {
            expected[at] = (old[at - width] + old[at + width] + old[at - 1] + old[at + 1]) / 4.0;
        }
        largest = old.iter().zip(&expected).map(|(old, new)| (new - old).abs()).fold(0.0, f32::max);
        rounds += 1;
    }
    assert_eq!(session.read(count).unwrap(), rounds);
    assert_eq!(session.read(heat).unwrap(), expected);
}
