//! A picture as the network was evaluated on: its shorter side scaled to 235, the middle 224×224, and normalised.

#[path = "image.rs"]
mod image;

use std::{error::Error, path::Path};

const SCALED: usize = 235;
const SIDE: usize = 224;
const MEANS: [f32; 3] = [0.485, 0.456, 0.406];
const DEVIATIONS: [f32; 3] = [0.229, 0.224, 0.225];

/// The first source and the weights for each of the middle `SIDE` results, when `from` pixels are scaled to `to`.
/// The weights are fractions of 2²², as in Pillow, whose rounding the network's published results include.
fn bicubic(from: usize, to: usize) -> Vec<(usize, Vec<i64>)> {
    let scale = from as f64 / to as f64;
    let start = ((to - SIDE) as f64 / 2.0).round_ties_even() as usize;
    let cubic = |x: f64| match x.abs() {
        x @ ..1.0 => (1.5 * x - 2.5) * x * x + 1.0,
        x @ ..2.0 => ((2.5 - 0.5 * x) * x - 4.0) * x + 2.0,
        _ => 0.0,
    };
    let taps = |result: usize| {
        let centre = (result as f64 + 0.5) * scale;
        let spread = scale.max(1.0);
        let sources = (centre - 2.0 * spread + 0.5) as usize..from.min((centre + 2.0 * spread + 0.5) as usize);
        let weights: Vec<f64> = sources.clone().map(|source| cubic((source as f64 + 0.5 - centre) / spread)).collect();
        let total: f64 = weights.iter().sum();
        (sources.start, weights.iter().map(|weight| (weight / total * f64::from(1 << 22)).round() as i64).collect())
    };
    (start..start + SIDE).map(taps).collect()
}

fn blend((first, weights): &(usize, Vec<i64>), source: impl Fn(usize) -> u8) -> u8 {
    let sum: i64 = weights.iter().zip(*first..).map(|(weight, at)| weight * i64::from(source(at))).sum();
    ((sum + (1 << 21)) >> 22).clamp(0, 255) as u8
}

/// Gives `[3, 224, 224]`.
pub fn read(path: &Path) -> Result<Vec<f32>, Box<dyn Error>> {
    let ([height, width], pixels) = image::read(path)?;
    let [rows, columns] = [height, width].map(|size| bicubic(size, size * SCALED / height.min(width)));
    let mut planes = Vec::new();
    for channel in 0..3 {
        let across =
            |at: usize| blend(&columns[at % SIDE], |column| pixels[(at / SIDE * width + column) * 3 + channel]);
        let narrow: Vec<u8> = (0..height * SIDE).map(across).collect();
        let down = |at: usize| blend(&rows[at / SIDE], |row| narrow[row * SIDE + at % SIDE]);
        planes.extend((0..SIDE * SIDE).map(|at| (f32::from(down(at)) / 255.0 - MEANS[channel]) / DEVIATIONS[channel]));
    }
    Ok(planes)
}
