//! Rounding as the manual describes it.

use safetensors::{Dtype, tensor::TensorView};
use tilewright::Quantisation;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Width {
    Eight,
    Four,
    Rotated,
}

pub const WIDTHS: [Width; 3] = [Width::Eight, Width::Four, Width::Rotated];

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, &value| if value.abs() > f32::abs(largest) { value } else { largest })
}

fn in_steps(values: &[f32], scale: f32, [least, most]: [f32; 2]) -> Vec<f32> {
    values.iter().map(|value| (value / scale).round_ties_even().clamp(least, most) * scale).collect()
}

/// Each whole block of 64 times the orthonormal Hadamard matrix.
fn rotated(row: &[f32]) -> Vec<f32> {
    let element = |at: usize| match row.get(at / 64 * 64..at / 64 * 64 + 64) {
        Some(block) => {
            let signed = |(own, &x): (usize, &f32)| {
                if (own & at).count_ones().is_multiple_of(2) { f64::from(x) } else { -f64::from(x) }
            };
            (block.iter().enumerate().map(signed).sum::<f64>() / 8.0) as f32
        }
        None => row[at],
    };
    (0..row.len()).map(element).collect()
}

impl Width {
    pub fn quantisation(self) -> Quantisation {
        match self {
            Self::Eight => Quantisation::int8(),
            Self::Four => Quantisation::int4(),
            Self::Rotated => Quantisation::int8_rotated(),
        }
    }

    /// The name of its product in a printed program.
    pub fn product(self) -> &'static str {
        if self == Self::Four { "int4 matmul" } else { "int8 matmul" }
    }

    /// What rows of weights become.
    pub fn weights(self, weights: &[f32], terms: usize) -> Vec<f32> {
        let of_row = |row: &[f32]| match self {
            Self::Eight => in_steps(row, largest(row).abs() / 127.0, [-127.0, 127.0]),
            Self::Four => row.chunks(32).flat_map(|own| in_steps(own, largest(own) / -8.0, [-8.0, 7.0])).collect(),
            Self::Rotated => {
                let row = rotated(row);
                let pairs = Vec::from_iter(row.chunks_exact(2).map(|pair| pair[0] + pair[1]));
                rotated(&in_steps(&row, largest(&row).abs().max(largest(&pairs).abs()) / 127.0, [-127.0, 127.0]))
            }
        };
        weights.chunks(terms).flat_map(of_row).collect()
    }

    /// What the rows that they multiply become.
    pub fn inputs(self, inputs: &[f32], terms: usize) -> Vec<f32> {
        let of_row = |row: &[f32]| match self {
            Self::Eight => {
                let least = row.iter().copied().fold(0.0, f32::min);
                let scale = (row.iter().copied().fold(0.0, f32::max) - least) / 255.0;
                let zero = (-least / scale).round_ties_even();
                in_steps(row, scale, [-zero, 255.0 - zero])
            }
            Self::Four => row.chunks(32).flat_map(|own| Self::Eight.weights(own, own.len())).collect(),
            Self::Rotated => rotated(&Self::Eight.inputs(&rotated(row), terms)),
        };
        inputs.chunks(terms).flat_map(of_row).collect()
    }
}

/// `x` times the transposed `weights`.
pub fn linear(x: &[f32], weights: &[f32], terms: usize) -> Vec<f64> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum::<f64>();
    x.chunks(terms).flat_map(|row| weights.chunks(terms).map(move |own| dot(row, own))).collect()
}

pub fn weights_file(tensors: &[(&str, &[usize], &[f32])]) -> Vec<u8> {
    let bytes =
        Vec::from_iter(tensors.iter().map(|(.., data)| Vec::from_iter(data.iter().flat_map(|x| x.to_le_bytes()))));
    let views = tensors
        .iter()
        .zip(&bytes)
        .map(|(&(name, shape, _), bytes)| (name, TensorView::new(Dtype::F32, shape.into(), bytes).unwrap()));
    safetensors::serialize(views, None).unwrap()
}
