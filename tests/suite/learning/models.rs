//! Three whole models, each written as the manual says.

use tilewright::Parameters;
use tilewright::losses::Ctc;
use tilewright::prelude::*;
use tilewright::signal::{MelFilters, Stft};

use crate::reference::Random;

#[derive(Module)]
struct Values {
    hidden: Linear<6, 32>,
    head: Linear<32, 2>,
}

/// The value of going left or right from each of six cells.
#[graph]
fn values<B: Dim>(net: &Values, cells: Tensor![u32; B]) -> Tensor![f32; B, 2] {
    net.head.forward(net.hidden.forward(cells.one_hot::<f32, _>()).relu())
}

#[program]
fn explore(net: &Values, cells: Tensor![u32; 32]) -> Tensor![u32; 32] {
    values(net, cells).sample::<1>()
}

#[program]
fn learn(
    net: &Values,
    target: &Values,
    adam: &Adam,
    cells: Tensor![u32; 32],
    moves: Tensor![u32; 32],
    next: Tensor![u32; 32],
) {
    let goal = next.equal(5).select(1.0, 0.9 * values(target, next).max::<1>());
    adam.update(values(net, cells).pick(moves).huber(goal, 1.0).backward(net).clip_norm(1.0));
    Parameters::of(target).move_towards(net, 0.05);
}

#[program]
fn copy(net: &Values, target: &Values) {
    Parameters::of(target).copy_from(net);
}

#[program]
fn all_values(net: &Values) -> Tensor![f32; 5, 2] {
    values(net, <Tensor![u32; 5]>::zeros().positions::<0>())
}

#[test]
fn a_dqn_with_a_target_network_finds_the_values_of_a_corridor() -> Result {
    let graph = Graph::new();
    let (net, target) = (graph.module("net"), graph.module("target"));
    let (explore, copy, all_values) = (explore(&graph, &net), copy(&graph, &net, &target), all_values(&graph, &net));
    let learn = learn(&graph, &net, &target, &Adam::new(&graph, 5e-3));
    let mut session = graph.compile()?;
    session.run(&copy, ())?;
    let mut random = Random(1);
    for _ in 0..800 {
        let cells = [(); 32].map(|()| random.below(5) as u32);
        let moves = session.run(&explore, cells)?.to_vec();
        let next = Vec::from_iter(cells.iter().zip(&moves).map(|(cell, right)| (cell + 2 * right).saturating_sub(1)));
        session.run(&learn, (cells, moves, next))?;
    }
    for (cell, found) in session.run(&all_values, ())?.chunks(2).enumerate() {
        assert!(found[1] > found[0] && (found[1] - 0.9f32.powi(4 - cell as i32)).abs() < 0.02, "{cell}: {found:?}");
    }
    Ok(())
}

#[derive(Module)]
struct Gan {
    generator: Linear<2, 2>,
    critic: (Linear<2, 32>, LayerNorm<32>, Linear<32, 1>),
}

type Points = Tensor![f32; 64, 2];

fn score(gan: &Gan, points: Points) -> Tensor![f32] {
    let (hidden, norm, head) = &gan.critic;
    head.forward(norm.forward(hidden.forward(points)).gelu()).sum_all()
}

fn generate(gan: &Gan) -> Points {
    gan.generator.forward(Points::zeros().normal_like())
}

/// Gives the mean length of the critic's gradient, which the penalty holds near 1.
#[program]
fn criticise(gan: &Gan, adam: &Adam) -> Tensor![f32] {
    let real = Points::zeros().normal_like() * 0.5 + <Tensor![f32; 2]>::constant([2.0, -1.0]);
    let fake = generate(gan);
    let share: Points = <Tensor![f32; 64]>::zeros().uniform_like().insert_axis::<1>();
    let between = fake + (real - fake) * share;
    let lengths = score(gan, between).backward(between).of(between).square().sum::<1>().sqrt();
    let loss = (score(gan, fake) - score(gan, real)) / 64 + 10 * (lengths - 1).square().mean_all();
    adam.update(loss.backward(&gan.critic));
    lengths.mean_all()
}

#[program]
fn improve(gan: &Gan, adam: &Adam) -> Tensor![f32; 2] {
    let fake = generate(gan);
    adam.update((-score(gan, fake)).backward(&gan.generator));
    fake.mean::<0>()
}

#[test]
fn a_gan_with_a_gradient_penalty_through_a_layer_norm_finds_its_data() -> Result {
    let graph = Graph::new();
    let gan: Gan = graph.module("gan");
    graph.initialise_by(&gan, |_, shape| (shape.len() == 2).then(|| Init::xavier_normal(0.5)));
    let adam = Adam::new(&graph, 5e-3).betas(0.5, 0.9);
    let (criticise, improve) = (criticise(&graph, &gan, &adam), improve(&graph, &gan, &adam));
    let mut session = graph.compile()?;
    let mut means = [0.0; 3];
    for round in 0..900 {
        let length = (0..4).try_fold(0.0, |_, _| session.run(&criticise, ()))?;
        let centre = session.run(&improve, ())?;
        if round >= 700 {
            means.iter_mut().zip([centre[0], centre[1], length]).for_each(|(mean, new)| *mean += new / 200.0);
        }
    }
    assert!(means.iter().zip([2.0, -1.0, 1.0]).all(|(mean, expected)| (mean - expected).abs() < 0.25), "{means:?}");
    Ok(())
}

const SAMPLES: usize = 2400;

#[derive(Module)]
struct Listener {
    conv: Conv1d<16, 24, 3>,
    gru: Gru<24, 24>,
    head: Linear<24, 4>,
}

#[graph]
fn listen<B: Dim>(net: &Listener, sound: Tensor![f32; B, {SAMPLES}]) -> Tensor![f32; 31, B, 4] {
    let log_mel = (MelFilters::<16>::new(8000.0).apply(Stft::new(200, 80).power(sound)) + 1e-2).ln() / 4;
    let features = net.conv.forward(log_mel).relu().permute::<Shape![31, B, 24]>(&[2, 0, 1]);
    net.head.forward(net.gru.forward(features))
}

#[program]
fn train(
    net: &Listener,
    adam: &Adam,
    sound: Tensor![f32; 8, {SAMPLES}],
    tones: Tensor![u32; 8, 4],
    counts: Tensor![u32; 8],
) -> Tensor![u32; 31, 8] {
    let logits = listen(net, sound);
    let steps = <Tensor![u32; 8]>::zeros() + Stft::new(200, 80).frames(SAMPLES) as u32;
    adam.update(Ctc::new().mean(logits, tones, steps, counts).backward(net).clip_norm(5.0));
    logits.argmax::<2>()
}

/// Up to four tones of three pitches in noise, each for a random time.
fn utterance(random: &mut Random) -> (Vec<f32>, Vec<u32>) {
    let tones = Vec::from_iter((0..1 + random.below(4)).map(|_| 1 + random.below(3) as u32));
    let mut sound = Vec::from_iter(random.floats(SAMPLES).iter().map(|noise| 0.05 * noise));
    for (slot, &tone) in sound.chunks_mut(SAMPLES / 4).zip(&tones) {
        let samples = slot[random.below(100)..300 + random.below(60)].iter_mut().enumerate();
        samples.for_each(|(time, sample)| *sample += (time as f32 * 0.6 * tone as f32).sin());
    }
    (sound, tones)
}

#[test]
fn a_ctc_model_on_log_mel_features_learns_to_transcribe_tones() -> Result {
    let graph = Graph::new();
    let train = train(&graph, &graph.module("net"), &Adam::new(&graph, 1e-2));
    let mut session = graph.compile()?;
    let mut random = Random(1);
    let mut right = 0;
    for step in 0..250 {
        let (sounds, tones): (Vec<_>, Vec<_>) = (0..8).map(|_| utterance(&mut random)).unzip();
        let padded = Vec::from_iter(tones.iter().flat_map(|tones| tones.iter().copied().chain([0; 4]).take(4)));
        let counts = Vec::from_iter(tones.iter().map(|tones| tones.len() as u32));
        // Each batch is new, so what the model hears before its update is a test.
        let best = session.run(&train, (sounds.concat(), padded, counts))?;
        for (sample, tones) in tones.iter().enumerate().filter(|_| step >= 240) {
            let mut heard = Vec::from_iter(best[sample..].iter().step_by(8).copied());
            heard.dedup();
            heard.retain(|&class| class != 0);
            right += usize::from(heard == *tones);
        }
    }
    assert!(right >= 76, "{right} of 80");
    Ok(())
}
