//! Measures what a server pays for each new input size: the time to plan it, and the memory that the plan keeps.
//!
//! Each size is planned once, by a predictor that has packed its weights already, and then it is run. So planning starts with
//! cold caches, as it does in a server.
//!
//! `cargo bench --bench planning -- MODEL.onnx ids=1xN,mask=1xN --from 6 --to 128`

use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::Parser;
use tilewright::onnx::Model;
use tilewright::prelude::*;
use tilewright::{DType, Inputs};

#[derive(Parser)]
struct Arguments {
    /// An ONNX file.
    model: PathBuf,
    /// The shape of each input, as `input=2xN,other=2`. The inputs must hold `f32` or `i64`, and get ones.
    shapes: String,
    /// The first size for `N`.
    #[arg(long, default_value_t = 6)]
    from: usize,
    /// The last.
    #[arg(long, default_value_t = 128)]
    to: usize,
    /// From one to the next.
    #[arg(long, default_value_t = 1)]
    step: usize,
    /// The threads that the plans are for.
    #[arg(long, default_value_t = 2)]
    threads: usize,
    /// Cargo passes this.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Inputs by name, each with its shape when `N` is `size`.
fn parse_shapes(text: &str, size: usize) -> Option<Vec<(&str, Vec<usize>)>> {
    let parse_size = |text: &str| if text == "N" { Some(size) } else { text.parse().ok() };
    let parse_input = |input| {
        let (name, shape) = str::split_once(input, '=')?;
        Some((name, shape.split_terminator('x').map(parse_size).collect::<Option<_>>()?))
    };
    text.split(',').map(parse_input).collect()
}

/// The process's memory that no file backs. Only Linux tells.
fn resident_kilobytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    status.lines().find_map(|line| line.strip_prefix("RssAnon:"))?.split_whitespace().next()?.parse().ok()
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let Arguments { model, shapes, from, to, step, threads, .. } = Arguments::parse();
    let model = Model::open(model)?;
    let predictor = model.inference().predictor(&Options::new().threads(threads))?;
    let is_float =
        |name: &str| model.inputs().iter().any(|port| port.name() == name && port.dtype().ok() == Some(DType::F32));
    let plan_and_run = |size: usize| -> Result<Duration, Box<dyn std::error::Error>> {
        let shapes = parse_shapes(&shapes, size).ok_or("write the shapes as `input=2xN,other=2`")?;
        let start = Instant::now();
        predictor.warm(&Vec::from_iter(shapes.iter().map(|(name, shape)| (*name, &shape[..]))))?;
        let time = start.elapsed();
        let largest = shapes.iter().map(|(_, shape)| shape.iter().product()).max().unwrap_or(0);
        let (floats, integers) = (vec![1f32; largest], vec![1i64; largest]);
        let mut inputs = Inputs::new();
        for (name, shape) in &shapes {
            let count = shape.iter().product();
            inputs = match is_float(name) {
                true => inputs.with(name, shape, &floats[..count]),
                false => inputs.with(name, shape, &integers[..count]),
            };
        }
        predictor.run(&inputs)?;
        Ok(time)
    };

    println!("the first size, with packing: {:.2?}", plan_and_run(to)?);
    let before = resident_kilobytes();
    let mut times = (from..to).step_by(step).map(plan_and_run).collect::<Result<Vec<_>, _>>()?;
    times.sort();
    let (Some(least), Some(most)) = (times.first(), times.last()) else { return Err("there is no other size".into()) };
    println!(
        "{} other sizes: {:.2?} at the median, from {least:.2?} to {most:.2?}",
        times.len(),
        times[times.len() / 2]
    );
    if let Some((before, after)) = before.zip(resident_kilobytes()) {
        println!(
            "{} plans, of {} KB each",
            predictor.plan_count(),
            after.saturating_sub(before) / predictor.plan_count()
        );
    }
    Ok(())
}
