//! Heat spreads over a plate that is mapped to tiles. Each step exchanges the halos of the parts, and nothing else.

#[path = "common/image.rs"]
mod image;

use std::error::Error;
use std::num::NonZeroUsize;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use clap::Parser;
use rayon::prelude::*;
use tilewright::prelude::*;
use tilewright::tile::{self, View, ViewMut};
use tilewright::{Isa, Mapping, testing};

type Outcome<T = ()> = std::result::Result<T, Box<dyn Error>>;
type Plate = Tensor<f32, AnyShape>;

const RATE: f32 = 0.2;

/// Simulates a square plate whose edges keep their temperature, and writes a picture of it.
#[derive(Parser)]
struct Arguments {
    /// The cells along each side
    #[arg(long, default_value_t = 1024, value_parser = clap::value_parser!(u32).range(3..=32_768))]
    size: u32,
    /// The steps to take
    #[arg(long, default_value_t = 200)]
    steps: usize,
    /// The rows of parts [default: one for each tile]
    #[arg(long)]
    part_rows: Option<NonZeroUsize>,
    /// The columns of parts
    #[arg(long, default_value = "1")]
    part_columns: NonZeroUsize,
    /// Where the picture goes
    #[arg(long, default_value = "heat.png")]
    output: PathBuf,
    /// Write no picture, and time the steps beside a loop over rows with rayon
    #[arg(long)]
    bench: bool,
}

/// The three old rows have one more cell on each side than `new`.
#[inline(always)]
fn diffuse_row([above, row, below]: [&[f32]; 3], new: &mut [f32]) {
    let neighbours = above[1..].iter().zip(&below[1..]).zip(row.array_windows());
    for (cell, ((up, down), [left, old, right])) in new.iter_mut().zip(neighbours) {
        *cell = old + RATE * ((up + down) + (left + right) - 4.0 * old);
    }
}

/// `old` is the block of `new` with one more cell on each side.
#[codelet]
fn diffuse(old: View<f32>, mut new: ViewMut<f32>) {
    for (row, cells) in new.iter_mut().enumerate() {
        diffuse_row([old.row(row), old.row(row + 1), old.row(row + 2)], cells);
    }
}

/// A warm plate with hot discs, and one hot edge.
fn first_heat(size: usize) -> Vec<f32> {
    let is_hot = |y: f32, x: f32| {
        y == 0.0
            || [(0.3, 0.3, 0.12), (0.62, 0.7, 0.2), (0.8, 0.2, 0.02)]
                .iter()
                .any(|(cy, cx, r)| (y - cy).hypot(x - cx) < *r)
    };
    let fraction = |position: usize| position as f32 / size as f32;
    (0..size * size).map(|at| if is_hot(fraction(at / size), fraction(at % size)) { 1.0 } else { 0.1 }).collect()
}

/// The program, and the plate that holds its result. Two plates take turns, so that no step copies what it overwrites.
fn simulation(graph: &Graph, heat: &[f32], size: usize, parts: [usize; 2], steps: usize) -> (Program, Plate) {
    let plates = ["even", "odd"].map(|name| graph.variable_with_shape(name, &[size, size], heat));
    plates.iter().for_each(|&plate| graph.map_to_tiles(plate, Mapping::blocks(parts)));

    // A grid point updates the cells of one part that are not on the plate's edge.
    let inner = |index: usize, count: usize| {
        let Range { start, end } = tile::chunk(index, count, size);
        start.clamp(1, size - 1)..end.clamp(1, size - 1)
    };
    let own = |[row, column]: [usize; 2]| (inner(row, parts[0]), inner(column, parts[1]));
    let with_halo = |point| {
        let (rows, columns) = own(point);
        (rows.start - 1..rows.end + 1, columns.start - 1..columns.end + 1)
    };
    let step = |from: usize| diffuse::update(parts, plates[from].blocks(with_halo), plates[1 - from].blocks(own));
    let pair = graph.update(|| (0..2).for_each(step));
    let last = graph.update(|| (0..steps % 2).for_each(step));
    (graph.program("heat", sequence![repeat(steps / 2, pair), last]), plates[steps % 2])
}

/// The same steps as one would write them by hand. The result is in the first plate.
fn by_hand(isa: Isa, plates: &mut [Vec<f32>; 2], size: usize, steps: usize) -> Result {
    for _ in 0..steps {
        let [old, new] = plates;
        new[size..size * (size - 1)].par_chunks_mut(size).enumerate().try_for_each(|(row, cells)| {
            let rows = [0, 1, 2].map(|offset| &old[(row + offset) * size..][..size]);
            testing::compiled_for(
                isa,
                #[inline(always)]
                || diffuse_row(rows, &mut cells[1..size - 1]),
            )
        })?;
        plates.swap(0, 1);
    }
    Ok(())
}

fn bench(session: &mut Session, program: &Program, result: Plate, heat: &[f32], arguments: &Arguments) -> Outcome {
    const ROUNDS: usize = 15;
    let isa = session.compiled().isa();
    let mut plates = [heat.to_vec(), heat.to_vec()];
    let [mut ours, mut theirs] = [Duration::MAX; 2];
    for _ in 0..ROUNDS {
        session.reset_all()?;
        let start = Instant::now();
        session.run(program, ())?;
        ours = ours.min(start.elapsed());

        plates.iter_mut().for_each(|plate| plate.copy_from_slice(heat));
        let start = Instant::now();
        by_hand(isa, &mut plates, arguments.size as usize, arguments.steps)?;
        theirs = theirs.min(start.elapsed());
    }
    if session.read(result)? != plates[0] {
        return Err("the two results differ".into());
    }
    println!("on {isa}: tiles {ours:.2?}, rayon {theirs:.2?}");
    println!("time over hand-written {:.2}", ours.div_duration_f64(theirs));
    Ok(())
}

/// From black through red and yellow to white.
fn write_picture(path: &Path, heat: &[f32], size: u32) -> Outcome {
    let colour = |heat: &f32| [0.0, 1.0, 2.0].map(|start| (255.0 * (3.0 * heat - start).clamp(0.0, 1.0)) as u8);
    image::write(path, [size as usize; 2], &Vec::from_iter(heat.iter().flat_map(colour)))
}

fn run(arguments: &Arguments) -> Outcome {
    let size = arguments.size as usize;
    let rows = arguments.part_rows.map_or_else(|| Options::new().tile_count(), |rows| Ok(rows.get()))?;
    let heat = first_heat(size);
    let graph = Graph::new();
    let (program, result) = simulation(&graph, &heat, size, [rows, arguments.part_columns.get()], arguments.steps);
    let mut session = graph.compile()?;
    println!("{session}");
    if arguments.bench {
        return bench(&mut session, &program, result, &heat, arguments);
    }
    session.run(&program, ())?;
    write_picture(&arguments.output, session.read(result)?, arguments.size)?;
    println!("wrote {}", arguments.output.display());
    Ok(())
}

fn main() -> std::process::ExitCode {
    let outcome = run(&Arguments::parse()).inspect_err(|error| eprintln!("error: {error}"));
    outcome.map_or(std::process::ExitCode::FAILURE, |()| std::process::ExitCode::SUCCESS)
}
