//! Products with narrow weights beside the limits of the machine: its integer peak, and the bandwidth of its memory.

use std::hint::black_box;
use std::time::{Duration, Instant};

use tilewright::prelude::*;
use tilewright::{Quantisation, shape::AnyDim};
use tilewright_runtime::Cpu;
#[cfg(target_arch = "x86_64")]
use tilewright_runtime::simd::{Avx512Vnni, AvxVnni};
use tilewright_runtime::simd::{Bytes, Dot, prefetch};

const ROUNDS: usize = 25;
const TERMS: usize = 4096;
const THREADS: usize = 2;

fn seconds(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64()
}

/// The best rates of `ours` and of `limit`, which take turns. Each gives how much it has done.
fn best_rates(mut ours: impl FnMut() -> f64, limit: impl Fn(usize) -> f64 + Sync) -> [f64; 2] {
    let mut best = [0f64; 2];
    for _ in 0..ROUNDS {
        let mut done = 0.0;
        let time = seconds(|| done = ours());
        best[0] = best[0].max(done / time);
        // Our workers spin for a while after a run.
        std::thread::sleep(Duration::from_millis(20));
        let time = seconds(|| {
            std::thread::scope(|scope| {
                let limit = &limit;
                let threads = Vec::from_iter((0..THREADS).map(|thread| scope.spawn(move || limit(thread))));
                done = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
            })
        });
        best[1] = best[1].max(done / time);
    }
    best.map(|rate| rate / 1e9)
}

/// Multiplies bytes that stay in registers, by the fastest instruction even if it saturates. It gives the operations.
fn multiply<D: Dot>(dot: D) -> f64 {
    const STEPS: usize = 20_000_000;
    const CHAINS: usize = 10;
    let simd = dot.simd();
    dot.enable_dot(
        #[inline(always)]
        || {
            let weights = simd.splat(black_box(1.0));
            let mut sums: [_; CHAINS] = std::array::from_fn(|chain| simd.splat(black_box(chain as f32)));
            for _ in 0..STEPS {
                for sum in &mut sums {
                    *sum = simd.settled(dot.dot_bytes(*sum, weights, *sum));
                }
            }
            black_box(sums.into_iter().fold(weights, |all, sum| simd.bits_xor(all, sum)));
        },
    );
    (STEPS * CHAINS * D::Simd::LANES * 8) as f64
}

fn peak(cpu: Cpu) -> f64 {
    match cpu {
        #[cfg(target_arch = "x86_64")]
        Cpu::Avx512(simd, _) => Avx512Vnni::detect(simd).map_or_else(|| multiply(simd), multiply),
        #[cfg(target_arch = "x86_64")]
        Cpu::Avx2(simd) => AvxVnni::detect(simd).map_or_else(|| multiply(simd), multiply),
        Cpu::Neon(simd) | Cpu::Simd128(simd) | Cpu::Portable(simd) => multiply(simd),
    }
}

/// A linear layer whose weights come from `init`. The result runs it on so many rows.
fn layer<const OUTPUTS: usize>(quantisation: Quantisation, init: Init<f32>, rows: usize) -> Result<impl FnMut()> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let floats = Graph::new();
    floats.initialise(floats.module::<Linear<TERMS, OUTPUTS>>("layer").weight(), init);
    floats.compile()?.save_weights(file.path())?;

    let graph = Graph::new();
    graph.quantise("layer", quantisation);
    let layer: Linear<TERMS, OUTPUTS> = graph.module("layer");
    let x = graph.variable_with_shape::<f32>("x", &[rows, TERMS], Init::normal(1.0));
    let y = graph.variable_with_shape::<f32>("y", &[rows, OUTPUTS], Init::zeros());
    let ((), step) = graph.fwd(|| {
        y.assign(layer.forward(x.fit::<(AnyDim, Const<TERMS>)>()).fit());
        // Otherwise the product would be computed only once.
        x.assign(x);
    });
    let program = graph.program("main", step);
    let mut session = graph.compile_with(&Options::new().threads(THREADS))?;
    session.load_matching_weights(file.path())?;
    Ok(move || session.run(&program, ()).unwrap())
}

fn main() -> Result {
    const ROWS: usize = 1024;
    let cpu = Cpu::all().next().unwrap();
    for (name, init) in [("normal", Init::normal(1.0)), ("uniform", Init::between(-1.0, 1.0))] {
        let mut run = layer::<TERMS>(Quantisation::int8(), init, ROWS)?;
        let [ours, peak] = best_rates(|| (run(), 2.0 * (ROWS * TERMS * TERMS) as f64).1, |_| peak(cpu));
        println!("{ROWS} rows, {name} int8 weights: {ours:.0} GOP/s, {:.0}% of {peak:.0}", 100.0 * ours / peak);
    }

    const OUTPUTS: usize = 25_600;
    const BYTES: usize = TERMS * OUTPUTS;
    const LINE_WORDS: usize = 8;
    // One stream of reads cannot keep enough of them in flight.
    const STREAMS: usize = 4;
    const PASSES: usize = 10;
    let memory = vec![1u64; BYTES / 8];
    let read = |thread: usize| {
        let own = black_box(memory.chunks(memory.len() / THREADS).nth(thread).unwrap());
        let lines = own.as_chunks::<LINE_WORDS>().0;
        let length = lines.len() / STREAMS;
        let mut all = [0; LINE_WORDS];
        for index in (0..PASSES).flat_map(|_| 0..length) {
            for line in (0..STREAMS).map(|stream| &lines[stream * length + index]) {
                prefetch(line.as_ptr().wrapping_add(32 * LINE_WORDS));
                all = std::array::from_fn(|word| all[word] ^ line[word]);
            }
        }
        black_box(all);
        (PASSES * size_of_val(own)) as f64
    };
    let mut bytes = layer::<OUTPUTS>(Quantisation::int8(), Init::normal(1.0), 1)?;
    // Each 32 nibbles have four bytes of scale.
    let mut nibbles = layer::<{ OUTPUTS * 8 / 5 }>(Quantisation::int4(), Init::normal(1.0), 1)?;
    for (name, run) in [("int8", &mut bytes as &mut dyn FnMut()), ("int4", &mut nibbles)] {
        let [ours, bandwidth] = best_rates(|| (run(), BYTES as f64).1, read);
        let share = 100.0 * ours / bandwidth;
        println!("1 row, {} MB of {name} weights: {ours:.1} GB/s, {share:.0}% of {bandwidth:.1}", BYTES / 1_000_000);
    }
    Ok(())
}
