//! `tilewright matmul`.

use std::num::NonZeroUsize;

use clap::Args;
use tilewright::prelude::*;

use crate::bench;
use crate::data::{FloatType, Random, Sum, check_host_memory, narrowed, validate, widened, with_float};
use crate::failure::Outcome;
use crate::runtime::RuntimeFlags;

#[derive(Args, Debug)]
#[command(after_help = "Example: tilewright matmul --m 128 --k 384 --n 1536 --data-type bfloat16")]
pub struct Flags {
    /// Rows of the left side
    #[arg(long)]
    m: usize,
    /// Columns of the left side, and rows of the right
    #[arg(long)]
    k: usize,
    /// Columns of the right side
    #[arg(long)]
    n: usize,
    /// The type of the operands and the result
    #[arg(long, value_enum, default_value_t = FloatType::Float)]
    data_type: FloatType,
    /// Tiles [default: 8 for each thread]
    #[arg(long)]
    tiles: Option<NonZeroUsize>,
    #[command(flatten)]
    runtime: RuntimeFlags,
}

pub fn run(flags: &Flags) -> Outcome {
    with_float!(flags.data_type, |T| multiply::<T>(flags))
}

fn multiply<T: Float>(flags: &Flags) -> Outcome {
    let &Flags { m, k, n, .. } = flags;
    check_host_memory(&[[m, k], [k, n], [m, n]].map(|[rows, columns]| rows as f64 * columns as f64), true)?;
    let graph = Graph::new();
    let left = graph.input_with_shape::<T>("left", &[m, k]);
    let right = graph.variable_with_shape::<T>("right", &[k, n], Init::zeros());
    let (product, fwd) = graph.fwd(|| left.matmul(right));
    let [load, compute, fetch] = [("upload", upload(left)), ("fwd", fwd), ("download", download(product))]
        .map(|(name, step)| graph.program(name, step));
    let mut session = graph.compile_with(&flags.runtime.options(flags.tiles.map(usize::from)))?;

    let mut random = Random::new();
    let a = narrowed::<T>(&random.uniform(m * k, -2.0..2.0));
    let b = narrowed::<T>(&random.uniform(k * n, -1.0..1.0));
    session.write(left, &a)?;
    session.write(right, &b)?;
    session.run(&load, ())?;
    let time = flags.runtime.bench.then(|| bench::median(|| session.run(&compute, ()))).transpose()?;
    if time.is_none() {
        session.run(&compute, ())?;
        session.run(&fetch, ())?;
    }
    flags.runtime.report_profile(&session)?;
    if let Some(time) = time {
        bench::report(time, 2.0 * m as f64 * k as f64 * n as f64);
        return Ok(());
    }

    let a = widened(&a);
    let b = widened(&b);
    let mut expected = vec![Sum::default(); m * n];
    for (position, &a) in a.iter().enumerate() {
        let sums = &mut expected[position / k * n..][..n];
        let row = &b[position % k * n..][..n];
        sums.iter_mut().zip(row).for_each(|(sum, &b)| sum.add(a, b));
    }
    validate("the product", &widened(session.read(product)?), &expected, |sum| sum.allowed_error(flags.data_type))?;
    say!("validation passed: all {} elements match the f64 reference", expected.len());
    Ok(())
}
