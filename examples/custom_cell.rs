//! A recurrent cell of our own learns to smooth a noisy wave. Then it runs on a stream, one frame at a time.

use tilewright::prelude::*;

const STEPS: usize = 64;

/// A minimal gated unit: one gate decides both what is read of the state and what is replaced.
#[derive(Module)]
struct Smoother {
    input: Linear<1, 32>,
    gate: Linear<16, 16>,
    candidate: Linear<16, 16>,
    output: Linear<16, 1>,
}

#[codelet]
fn blend(gate: f32, old: f32, new: f32) -> f32 {
    old + gate * (new.tanh() - old)
}

#[graph]
fn cell(net: &Smoother, state: Tensor![f32; 16], x: Tensor![f32; 1]) -> (Tensor![f32; 16], Tensor![f32; 1]) {
    let fed = net.input.forward(x);
    let gate = (fed.slice::<0, 16>(0) + net.gate.forward(state)).sigmoid();
    let state = blend(gate, state, fed.slice::<0, 16>(16) + net.candidate.forward(gate * state));
    (state, net.output.forward(state))
}

#[program]
fn train(
    net: &Smoother,
    adam: &Adam,
    noisy: Tensor![f32; {STEPS}, 1],
    clean: Tensor![f32; {STEPS}, 1],
) -> Tensor![f32] {
    let (_, smoothed) = scan(Tensor::zeros(), noisy, |state, x| cell(net, state, x));
    let loss = smoothed.mean_squared_error(clean);
    adam.update(loss.backward(net));
    loss
}

#[program]
fn frame(net: &Smoother, state: &Tensor![f32; 16], x: Tensor![f32; 1]) -> Tensor![f32; 1] {
    let (next, y) = cell(net, *state, x);
    state.assign(next);
    y
}

/// A wave with noise, and without.
fn wave(start: usize) -> (Vec<f32>, Vec<f32>) {
    let noise = |time: usize| (time.wrapping_mul(time).wrapping_mul(2_654_435_761) % 1009) as f32 / 1009.0 - 0.5;
    (start..start + STEPS).map(|time| ((time as f32 * 0.2).sin(), noise(time))).map(|(y, noise)| (y + noise, y)).unzip()
}

fn main() -> Result {
    let graph = Graph::new();
    let net = graph.module("net");
    let state = graph.state("state", Init::zeros());
    let train = train(&graph, &net, &Adam::new(&graph, 1e-2));
    let frame = frame(&graph, &net, &state);
    let mut session = graph.compile()?;
    for step in 0..1000 {
        session.run(&train, wave(step * 71))?;
    }

    for stream in 1..=2 {
        session.reset(state)?;
        let (noisy, clean) = wave(stream * 100_000);
        let mut errors = [0.0; 2];
        for (x, y) in noisy.into_iter().zip(clean) {
            errors[0] += (x - y).powi(2) / STEPS as f32;
            errors[1] += (session.run(&frame, x)?[0] - y).powi(2) / STEPS as f32;
        }
        println!("stream {stream}: the mean squared error falls from {:.3} to {:.3}", errors[0], errors[1]);
    }
    Ok(())
}
