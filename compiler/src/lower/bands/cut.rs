//! Which rows of each layer a band has, and what bands save.

use std::ops::Range;

use crate::Machine;
use crate::graph::Node;
use crate::machine::{blocks, evenly};
use crate::plan::parallel_cycles;

/// How an operation can be taken in bands. Its rows are those of its result, which lie one after another in memory.
pub(crate) struct Banding {
    pub rows: usize,
    /// A band should have a multiple of so many, such as a line of a picture.
    pub unit: usize,
    /// The cycles of all rows on one core.
    pub cycles: f64,
    /// What every band reads again.
    pub weight_bytes: usize,
    /// The run of rows of its first input that some rows need.
    pub reads: Reads,
}

type Reads = Box<dyn Fn(&Range<usize>) -> Range<usize>>;

/// An operation of a chain.
pub struct Link<'a> {
    pub node: &'a Node,
    pub banding: Banding,
    pub row_bytes: usize,
}

/// How a chain is cut.
#[derive(Clone, Copy)]
pub struct Cut {
    parts: usize,
    /// The most units of the last result in a band.
    band_units: usize,
    /// The cycles that it saves.
    pub gain: f64,
}

/// The rows of one operation in one band.
#[derive(Clone, Default)]
pub struct Rows {
    /// Those that the next operation reads, and which the scratch memory holds.
    pub needed: Range<usize>,
    /// The last of those, which the band before has not left behind.
    pub new: Range<usize>,
}

/// Each band's tile, and the rows of each link in it.
pub fn bands(chain: &[Link<'_>], cut: Cut, machine: &Machine) -> Vec<(usize, Vec<Rows>)> {
    let Banding { rows, unit, .. } = chain[chain.len() - 1].banding;
    let mut bands = Vec::new();
    for (part, units) in evenly(0..rows.div_ceil(unit), cut.parts).enumerate() {
        let mut held = vec![Rows::default(); chain.len()];
        for units in blocks(units, cut.band_units) {
            held = next_band(chain, units.start * unit..rows.min(units.end * unit), &held);
            bands.push((machine.tile(part, cut.parts), held.clone()));
        }
    }
    bands
}

/// The rows of each link for some `results` of the last, where the band before has left `held` behind.
fn next_band(chain: &[Link<'_>], results: Range<usize>, held: &[Rows]) -> Vec<Rows> {
    let mut band = vec![Rows::default(); chain.len()];
    let mut needed = results;
    for (index, link) in chain.iter().enumerate().rev() {
        let earlier = &held[index].needed;
        let start = if earlier.contains(&needed.start) { earlier.end.min(needed.end) } else { needed.start };
        let new = start..needed.end;
        let sources = if new.is_empty() || index == 0 { 0..0 } else { (link.banding.reads)(&new) };
        band[index] = Rows { needed: std::mem::replace(&mut needed, sources), new };
    }
    band
}

/// The best way to take `chain` in bands, if its weights and a band fit the cache.
pub fn cut(chain: &[Link<'_>], machine: &Machine) -> Option<Cut> {
    let (last, between) = chain.split_last()?;
    let Banding { rows, unit, .. } = last.banding;
    let units = rows.div_ceil(unit);
    // A first band from the middle of a picture, as most are.
    let sample = |count: usize| {
        let start = (units - count) / 3;
        next_band(chain, start * unit..rows.min((start + count) * unit), &vec![Rows::default(); chain.len()])
    };
    let weights: usize = chain.iter().map(|link| link.banding.weight_bytes).sum();
    let bytes =
        |band: &[Rows]| between.iter().zip(band).map(|(link, own)| own.needed.len() * link.row_bytes).sum::<usize>();
    let least = sample(1);
    let room = (machine.l2_bytes / 2).checked_sub(weights + bytes(&least))?;
    let all_bytes: usize = between.iter().map(|link| link.banding.rows * link.row_bytes).sum();
    let band_units = 1 + room / all_bytes.div_ceil(units);

    let cycles: f64 = chain.iter().map(|link| link.banding.cycles).sum();
    // What a part's first unit costs beyond its share is computed twice.
    let own_cycles =
        |(link, own): (&Link<'_>, &Rows)| link.banding.cycles * own.new.len() as f64 / link.banding.rows as f64;
    let repeated = (chain.iter().zip(&least).map(own_cycles).sum::<f64>() - cycles / units as f64).max(0.0);
    // Without bands, each tensor between two links is written to a far cache or to memory, and read from there.
    let traffic = 2.0 * all_bytes as f64 / machine.bandwidth(usize::MAX);
    let apart = parallel_cycles(machine, (cycles + traffic) / machine.tiles as f64, machine.tiles);
    let most = units.min(machine.tiles);
    let counts = (0..).map(|power| machine.threads << power).take_while(|&parts| parts < most).chain([most]);
    let with_parts = |parts: usize| {
        let part = cycles * units.div_ceil(parts) as f64 / units as f64 + repeated;
        Cut { parts, band_units, gain: apart - parallel_cycles(machine, part, parts) }
    };
    counts.map(with_parts).max_by(|a, b| a.gain.total_cmp(&b.gain))
}
