//! What parameter groups and recomputation cost in the training step of a transformer of 12 blocks, and how long that
//! takes to compile for many threads.

use std::time::Instant;

use tilewright::optimisers::Group;
use tilewright::prelude::*;
use tilewright::{Parameters, recompute};

const ROUNDS: usize = 40;

#[derive(Module)]
struct Block {
    norm1: LayerNorm<128>,
    attention: MultiHeadAttention<128, 4>,
    norm2: LayerNorm<128>,
    up: Linear<128, 512>,
    down: Linear<512, 128>,
}

#[derive(Module)]
struct Net {
    embed: Embedding<65, 128>,
    blocks: [Block; 12],
    head: Linear<128, 65>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Variant {
    Plain,
    Groups,
    Recomputed,
}

#[program]
fn train(net: &Net, adam: &AdamW, variant: Variant, symbols: Tensor![u32; 16, 128]) -> Tensor![f32] {
    let mut x = net.embed.forward(symbols);
    for block in &net.blocks {
        let forward = || {
            let x = x + block.attention.forward(block.norm1.forward(x), &Attention::new().causal());
            x + block.down.forward(block.up.forward(block.norm2.forward(x)).gelu())
        };
        x = if variant == Variant::Recomputed { recompute(forward) } else { forward() };
    }
    let loss = net.head.forward(x).cross_entropy(symbols.roll::<1>(-1));
    adam.update(loss.backward(net).clip_norm(1.0));
    loss
}

/// Prints the shortest of a few times. Each has a graph of its own, so none finds a plan in a cache.
fn time_compiling(threads: usize) -> Result {
    let mut times = Vec::new();
    for _ in 0..5 {
        let graph = Graph::new();
        train(&graph, &graph.module("net"), &AdamW::new(&graph, 1e-4), Variant::Plain);
        let start = Instant::now();
        let _compiled = graph.build(&Options::new().threads(threads))?;
        times.push(start.elapsed());
    }
    times.sort();
    println!("compiling for {threads} threads: {:.1?}", times[0]);
    Ok(())
}

fn main() -> Result {
    [2, 16, 64].into_iter().try_for_each(time_compiling)?;
    let mut runs = Vec::new();
    for variant in [Variant::Plain, Variant::Groups, Variant::Recomputed] {
        let graph = Graph::new();
        let net: Net = graph.module("net");
        let mut adam = AdamW::new(&graph, 1e-4);
        if variant == Variant::Groups {
            let vectors = Parameters::of(&net.blocks).filter(|_, shape| shape.len() < 2);
            adam = adam.group(Group::new(vectors).weight_decay(0.0)).group(Group::new(&net.head).learning_rate(3e-4));
        }
        let program = train(&graph, &net, &adam, variant);
        runs.push((variant, graph.compile()?, program, Vec::new(), 0.0));
    }
    // The variants take turns, so that all meet the same load of the machine.
    let symbols = Vec::from_iter((0..16 * 128).map(|position| position * position % 65));
    for _ in 0..ROUNDS {
        for (_, session, program, times, loss) in &mut runs {
            let start = Instant::now();
            *loss = session.run(program, &symbols)?;
            times.push(start.elapsed());
        }
    }
    for (variant, session, _, mut times, loss) in runs {
        times.sort();
        let megabytes = session.compiled().memory().tensor_bytes() as f64 / 1e6;
        println!("{variant:?}: {:.1?} for a step, {megabytes:.0} MB, last loss {loss}", times[ROUNDS / 2]);
    }
    Ok(())
}
