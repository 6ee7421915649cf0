//! Attention with a sliding window, written outside the library as a tile codelet. The kernel is in `kernel.rs`.

mod kernel;

use std::num::NonZeroUsize;
use std::time::Duration;

use clap::Parser;
use kernel::attend;
use tilewright::prelude::*;
use tilewright::testing::{self, Case};
use tilewright::tile;

type Any = Tensor<f32, AnyShape>;

/// Checks the codelet and its gradient against the built-in attention, or times the two.
#[derive(Parser)]
struct Arguments {
    /// Time the forward and the backward pass
    #[arg(long)]
    bench: bool,
    /// The heads to time
    #[arg(long, default_value = "8")]
    heads: NonZeroUsize,
    /// The positions to time
    #[arg(long, default_value = "1024")]
    positions: NonZeroUsize,
    /// The width of a head to time
    #[arg(long, default_value = "64")]
    width: NonZeroUsize,
    /// How many keys a query sees [default: all up to its own]
    #[arg(long)]
    window: Option<NonZeroUsize>,
}

/// Each of the three is `[heads, positions, width]`.
fn window_attention(qkv: [Tensor<f32, AnyShape>; 3], window: usize) -> Tensor<f32, AnyShape> {
    let head = |[head]: [usize; 1]| (head, .., ..);
    let heads = qkv[0].shape().first().copied().unwrap_or(0);
    let [queries, keys, values] = qkv.map(|x| x.blocks(head));
    attend::call([heads], queries, keys, values, tile::result_like(qkv[2]).blocks(head), window)
}

fn built_in(attention: Attention, qkv: [Any; 3]) -> Any {
    let [queries, keys, values] = qkv.map(|x| x.reshape_to(&[&[1], &x.shape()[..]].concat()));
    attention.apply_any(queries, keys, values).reshape_to(&qkv[2].shape())
}

fn check(window: usize) -> Result {
    testing::check(|case| {
        let (positions, width) = (case.size(), case.size());
        let qkv = [(); 3].map(|()| case.input(&[2, positions, width]));
        let is_seen = |query: usize, key: usize| key <= query && query - key < window;
        let mask = case.data(&[positions, positions], |at| is_seen(at / positions, at % positions));
        case.expect(built_in(Attention::new().mask(mask), qkv));
        window_attention(qkv, window)
    })
}

fn bench(arguments: &Arguments) -> Result {
    const ROUNDS: usize = 5;
    const NARROW_WINDOW: usize = 128;
    let shape = [arguments.heads, arguments.positions, arguments.width].map(NonZeroUsize::get);
    let window = arguments.window.map_or(shape[1], NonZeroUsize::get);
    let inputs = |case: &Case| [(); 3].map(|()| case.input(&shape));
    let subjects: [&dyn Fn(&Case) -> Any; 3] = [
        &|case| built_in(Attention::new().causal(), inputs(case)),
        &|case| window_attention(inputs(case), window),
        &|case| window_attention(inputs(case), NARROW_WINDOW),
    ];
    // They take turns, so that a disturbance of the machine does not favour one.
    let mut best = [Duration::MAX; 3];
    for _ in 0..ROUNDS {
        for (best, subject) in best.iter_mut().zip(subjects) {
            *best = testing::time(&Options::new(), subject)?.total().min(*best);
        }
    }
    let [built_in, ours, narrow] = best;
    println!("built-in attention: {built_in:.2?}");
    println!("codelet, window {window}: {ours:.2?}");
    println!("codelet, window {NARROW_WINDOW}: {narrow:.2?}, {:.2} times faster", ours.div_duration_f64(narrow));
    println!("time over built-in {:.2}", ours.div_duration_f64(built_in));
    Ok(())
}

fn main() -> Result {
    let arguments = Arguments::parse();
    if arguments.bench {
        return bench(&arguments);
    }
    for window in arguments.window.map_or(vec![1, 20, usize::MAX], |window| vec![window.get()]) {
        check(window)?;
    }
    println!("the codelet matches the built-in attention, and its gradient matches finite differences");
    Ok(())
}
