//! Measures what the comparison with the peers does not: a user's codelet, small runs, and growth.

use std::time::{Duration, Instant};

use tilewright::Optimisation;
use tilewright::prelude::*;
use tilewright::simd::math;

const ROWS: usize = 64;
const COLUMNS: usize = 1024;

dim!(Batch);

#[codelet]
fn mish(x: f32) -> f32 {
    if x > 20.0 { x } else { x * x.exp().ln_1p().tanh() }
}

/// Each method of the handle is one intrinsic.
#[codelet(derivative = mish_gradient_by_hand)]
fn mish_by_hand(simd: impl Simd, x: &[f32], y: &mut [f32]) {
    for (x, y) in x.chunks_exact(lanes(simd)).zip(y.chunks_exact_mut(lanes(simd))) {
        let x = simd.load(x);
        let gate = math::tanh(simd, math::ln_1p(simd, math::exp(simd, x)));
        simd.store(simd.select(simd.less(simd.splat(20.0), x), x, simd.mul(x, gate)), y);
    }
}

#[codelet]
fn mish_gradient_by_hand(simd: impl Simd, x: &[f32], seed: &[f32], gradient: &mut [f32]) {
    let inputs = x.chunks_exact(lanes(simd)).zip(seed.chunks_exact(lanes(simd)));
    for ((x, seed), gradient) in inputs.zip(gradient.chunks_exact_mut(lanes(simd))) {
        let x = simd.load(x);
        let one = simd.splat(1.0);
        let grown = math::exp(simd, x);
        let gate = math::tanh(simd, math::ln_1p(simd, grown));
        let inner = simd.mul(simd.sub(one, simd.mul(gate, gate)), simd.div(grown, simd.add(one, grown)));
        let slope = simd.select(simd.less(simd.splat(20.0), x), one, simd.mul_add(x, inner, gate));
        simd.store(simd.mul(slope, simd.load(seed)), gradient);
    }
}

#[inline(always)]
fn lanes<S: Simd>(_: S) -> usize {
    S::LANES
}

/// The sorted times of so many runs, after as many to warm up.
fn times(count: usize, mut run: impl FnMut() -> Result) -> Result<Vec<Duration>> {
    let mut time = |_| Ok(Instant::now()).and_then(|start| run().map(|()| start.elapsed()));
    let mut times = (0..2 * count).map(&mut time).collect::<Result<Vec<_>>>()?.split_off(count);
    times.sort();
    Ok(times)
}

fn median(times: Vec<Duration>) -> Duration {
    times[times.len() / 2]
}

fn codelet() -> Result {
    type Block = Tensor![f32; {ROWS}, {COLUMNS}];
    let measure = |apply: fn(Block) -> Block| -> Result<[Duration; 2]> {
        let graph = Graph::new();
        let [x, seed, y, gradient] =
            ["x", "seed", "y", "gradient"].map(|name| graph.variable(name, Init::uniform(4.0)));
        let (result, forward) = graph.fwd(|| apply(x));
        let (gradients, backward) = graph.bwd(result, seed, &x);
        let programs = [("forward", forward), ("backward", backward)].map(|(name, step)| graph.program(name, step));
        let ((), keep) = graph.fwd(|| {
            [(y, result), (gradient, gradients.of(x))]
                .into_iter()
                .for_each(|(kept, value): (Block, Block)| kept.assign(value))
        });
        graph.program("keep", keep);
        // The inputs never change, so the compiler would do the work once.
        let mut session = graph.compile_with(&Options::new().threads(1).without(Optimisation::Hoisting))?;
        let mut time = |program| times(2000, || session.run(program, ())).map(median);
        Ok([time(&programs[0])?, time(&programs[1])?])
    };
    let generated = measure(mish)?;
    let by_hand = measure(mish_by_hand::rows)?;
    for (pass, (ours, other)) in ["forward", "backward"].iter().zip(generated.into_iter().zip(by_hand)) {
        println!("mish {pass}: {ours:.1?}, {:.2} times the intrinsics' {other:.1?}", ours.div_duration_f64(other));
    }
    Ok(())
}

#[program]
fn tiny(net: &(Linear<16, 32>, Linear<32, 4>), x: Tensor![f32; 1, 16]) -> Tensor![f32; 1, 4] {
    net.1.forward(net.0.forward(x).relu())
}

#[program]
fn frame(
    gru: &Gru<42, 96>,
    state: &RecurrentState<Const<1>, Const<96>>,
    x: Tensor![f32; 1, 42],
) -> Tensor![f32; 1, 96] {
    gru.step(x, state)
}

fn small_runs() -> Result {
    let graph = Graph::new();
    let net = graph.module("net");
    let gru: Gru<42, 96> = graph.module("gru");
    let tiny = tiny(&graph, &net);
    let frame = frame(&graph, &gru, &gru.state(&graph, "stream"));
    let mut session = graph.compile()?;
    let report = |name: &str, times: Vec<Duration>| {
        println!(
            "{name}: median {:.2?}, 99.9th percentile {:.2?}",
            times[times.len() / 2],
            times[times.len() * 999 / 1000]
        );
    };
    report("16→32→4 network", times(200_000, || session.run(&tiny, [0.5; 16]).map(drop))?);
    report("GRU frame of 42→96", times(200_000, || session.run(&frame, [0.5; 42]).map(drop))?);
    Ok(())
}

type Block = (LayerNorm<64>, Linear<64, 64>);

#[program]
fn train(net: &Vec<Block>, adam: &Adam, x: Tensor![f32; Batch, 64]) -> Tensor![f32] {
    let y = net.iter().fold(x, |x, (norm, linear)| x + linear.forward(norm.forward(x)).gelu());
    let loss = y.mean_squared_error(x);
    adam.update(loss.backward(net));
    loss
}

type Training = Program<Tensor![f32; Batch, 64], Tensor![f32]>;

fn training(depth: usize, batch: usize) -> Result<(Compiled, Training)> {
    let graph = Graph::new();
    graph.bind(Batch(batch));
    let net = graph.add("net", (0..depth).map(|_| (LayerNorm::new(), Linear::new())).collect::<Vec<Block>>());
    let train = train(&graph, &net, &Adam::new(&graph, 1e-4));
    Ok((graph.build(&Options::new())?, train))
}

fn resident_kibibytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next()?.parse().ok())
}

fn growth() -> Result {
    let compile = |depth| times(3, || training(depth, 512).map(drop)).map(median);
    let shallow = compile(30)?;
    let deep = compile(300)?;
    println!("compiling 30 blocks: {shallow:.1?}; 300 blocks: {:.1} times that", deep.div_duration_f64(shallow));

    let memory = |batch| training(30, batch).map(|(compiled, _)| compiled.memory().tensor_bytes() as f64);
    let small = memory(512)?;
    let large = memory(5120)?;
    println!("tensors at batch 512: {:.1} MB; at 5120: {:.1} times that", small / 1e6, large / small);

    let (compiled, train) = training(2, 16)?;
    let x = [0.5; 16 * 64];
    let mut session = compiled.start()?;
    let mut after =
        |steps| (0..steps).try_for_each(|_| session.run(&train, &x).map(drop)).map(|()| resident_kibibytes());
    if let (Some(early), Some(late)) = (after(100)?, after(100_000)?) {
        println!("resident memory after 100 steps: {early} KiB; after 100,000 more: {late} KiB");
    }
    Ok(())
}

fn main() -> Result {
    codelet()?;
    small_runs()?;
    growth()
}
