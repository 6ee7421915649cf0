//! A slice codelet, placed on tiles by hand: heat spreads along a rod, of which each tile owns a piece.
//!
//! A tile needs its neighbours' end cells, so each step is an exchange phase and then a compute phase.

use tilewright::prelude::*;

const TILES: usize = 4;
const PIECE: usize = 4;
/// The cells at the two ends stay cold.
const CELLS: usize = TILES * PIECE + 2;

/// `around` is the old `piece` with one more cell on each side.
#[codelet]
fn diffuse(around: &[f32], piece: &mut [f32], rate: f32) {
    for (cell, [left, old, right]) in piece.iter_mut().zip(around.array_windows()) {
        *cell = old + rate * (left + right - 2.0 * old);
    }
}

fn main() -> Result<()> {
    let graph = Graph::new();
    let heat: [f32; CELLS] = std::array::from_fn(|cell| if cell == CELLS / 2 { 100.0 } else { 0.0 });
    let rod: Tensor![f32; {CELLS}] = graph.variable("rod", heat);

    let mut set = graph.compute_set("diffuse");
    for tile in 0..TILES {
        let start = 1 + tile * PIECE;
        let end = 1 + (tile + 1) * PIECE;
        set.add(tile, diffuse::vertex(rod.elements(start - 1..end + 1), rod.elements(start..end), 0.25));
    }
    let spread = set.into_step();
    let (total, sum) = graph.fwd(|| rod.sum_all());
    let program = graph.program("heat", sequence![repeat(20, spread), sum, download(total)]);

    let mut session = graph.compile_with(&Options::new().tiles(TILES))?;
    println!("{session}");
    session.run(&program, ())?;
    println!("rod {:.1?}", session.read(rod)?);
    println!("heat left {:.2} of 100", session.read(total)?);
    Ok(())
}
