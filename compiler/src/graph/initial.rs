//! The first contents of variables and constants. They are made only once the memory is known to exist.

use std::f32::consts::TAU;

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use tilewright_codelets::random::mix;
use tilewright_runtime::{Blob, DType, DefaultFloatMode, Result, fail};

use super::{Contents, Type};

/// The first contents of a tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Initial {
    /// Zeros.
    Zeros,
    /// One float in every element.
    Fill(#[serde(with = "bits")] f32),
    /// Floats drawn evenly from between `-bound` and `bound`.
    Uniform {
        /// The largest magnitude.
        #[serde(with = "bits")]
        bound: f32,
    },
    /// Floats drawn from a normal distribution around zero.
    Normal {
        /// Its standard deviation.
        #[serde(with = "bits")]
        deviation: f32,
    },
    /// One `i64` that only the seed and the name decide.
    Key,
    /// These elements, in row-major order.
    Bytes(Contents),
    /// The index of the process among its replicas, as one `u32`. The session sets it.
    Replica,
    /// None: the host must give some before a program runs.
    Missing,
    /// Floats drawn evenly from between two bounds.
    Between {
        /// The lower bound.
        #[serde(with = "bits")]
        low: f32,
        /// The upper bound.
        #[serde(with = "bits")]
        high: f32,
    },
    /// Floats drawn from a normal distribution, of which only those within `reach` of the mean are kept.
    Truncated {
        /// Its mean.
        #[serde(with = "bits")]
        mean: f32,
        /// Its standard deviation.
        #[serde(with = "bits")]
        deviation: f32,
        /// Above zero, and perhaps infinite.
        #[serde(with = "bits")]
        reach: f32,
    },
    /// A random matrix whose rows, or its columns if those are fewer, are orthogonal and have the length `gain`.
    Orthogonal {
        /// The number of rows.
        rows: usize,
        /// The number of columns.
        columns: usize,
        /// The length.
        #[serde(with = "bits")]
        gain: f32,
    },
}

impl Initial {
    pub(super) fn check(&self, ty: &Type) -> Result {
        match self {
            Self::Bytes(bytes) if ty.dtype == DType::Bool && bytes.bytes()?.iter().any(|&byte| byte > 1) => {
                fail!(Graph, "a bool must be 0 or 1")
            }
            Self::Key if ty.bytes() != size_of::<u64>() => fail!(Graph, "a key has 8 bytes, but this tensor is {ty}"),
            Self::Bytes(bytes) if bytes.len() != ty.bytes() => {
                let given = bytes.len() / ty.dtype.bytes();
                fail!(Graph, "the shape {:?} has {} elements, but {given} were given", ty.shape, ty.elements());
            }
            Self::Replica if *ty != Type::new(DType::U32, &[]) => {
                fail!(Graph, "a replica's index is one u32, not {ty}")
            }
            Self::Truncated { deviation, reach, .. } if !(*deviation >= 0.0 && *reach > 0.0) => {
                fail!(
                    Graph,
                    "the deviation is {deviation} and the bound {reach}, but they must be at least 0 and above 0"
                )
            }
            Self::Orthogonal { rows, columns, .. } if rows.checked_mul(*columns) != Some(ty.elements()) => {
                fail!(Graph, "an orthogonal matrix of {rows} by {columns} cannot be {ty}")
            }
            Self::Zeros | Self::Key | Self::Bytes(_) | Self::Missing | Self::Replica => Ok(()),
            _ if ty.dtype.is_float() && !ty.dtype.is_wide() => Ok(()),
            _ => fail!(Graph, "only floats can be initialised as {self:?}, and this tensor holds {}", ty.dtype),
        }
    }

    /// The elements of a tensor of this type, as [`write`](Self::write) gives them.
    pub fn contents(&self, ty: &Type, seed: u64, name: &str) -> Result<Contents> {
        if let Self::Bytes(given) = self {
            return Ok(given.clone());
        }
        let mut bytes = Blob::zeroed(ty.bytes())?;
        self.write(ty.dtype, seed, name, &mut bytes);
        Ok(bytes.into())
    }

    /// Writes the elements in row-major order. Random ones depend only on the seed, the name and the position.
    pub fn write(&self, dtype: DType, seed: u64, name: &str, bytes: &mut [u8]) {
        self.write_part(dtype, seed, name, 0, bytes);
    }

    /// As [`write`](Self::write), for as many elements from position `first` on as `bytes` holds.
    pub fn write_part(&self, dtype: DType, seed: u64, name: &str, first: usize, bytes: &mut [u8]) {
        let _mode = DefaultFloatMode::enter();
        let key = name.bytes().fold(mix(seed), |key, byte| mix(key ^ u64::from(byte)));
        let matrix = match *self {
            Self::Orthogonal { rows, columns, .. } => orthogonal(key, rows, columns),
            _ => Vec::new(),
        };
        let element = |position| match *self {
            Self::Fill(value) => value,
            Self::Uniform { bound } => (2.0 * draw(key, position)[0] - 1.0) * bound,
            Self::Between { low, high } => low + draw(key, position)[0] * (high - low),
            Self::Normal { deviation } => normal(key, position) * deviation,
            Self::Truncated { mean, deviation, reach } => {
                mean + truncated(key, position, reach / deviation) * deviation
            }
            Self::Orthogonal { gain, .. } => matrix[position] * gain,
            _ => 0.0,
        };
        match self {
            Self::Zeros | Self::Missing | Self::Replica => bytes.fill(0),
            Self::Key => bytes.copy_from_slice(&key.to_ne_bytes()),
            Self::Bytes(given) => bytes.copy_from_slice(&given[first * dtype.bytes()..][..bytes.len()]),
            _ => {
                for (position, target) in (first..).zip(bytes.chunks_exact_mut(dtype.bytes())) {
                    match dtype {
                        DType::F16 => target.copy_from_slice(&f16::from_f32(element(position)).to_ne_bytes()),
                        DType::Bf16 => target.copy_from_slice(&bf16::from_f32(element(position)).to_ne_bytes()),
                        _ => target.copy_from_slice(&element(position).to_ne_bytes()),
                    }
                }
            }
        }
    }
}

/// Two numbers drawn evenly from between 0 and 1.
fn draw(key: u64, position: usize) -> [f32; 2] {
    let bits = mix(key ^ mix(position as u64));
    // Odd multiples of 2^-24 are exact, and neither 0 nor 1.
    [bits as u32, (bits >> 32) as u32].map(|half| (half >> 8 | 1) as f32 / (1 << 24) as f32)
}

fn normal(key: u64, position: usize) -> f32 {
    let [radius, angle] = draw(key, position);
    (-2.0 * radius.ln()).sqrt() * (TAU * angle).cos()
}

/// A standard normal number within `reach` of zero, by rejection. Either way, most attempts are accepted.
fn truncated(key: u64, position: usize, reach: f32) -> f32 {
    let attempt = |key: u64| {
        if reach >= 1.0 {
            return Some(normal(key, position)).filter(|number| number.abs() <= reach);
        }
        let [place, chance] = draw(key, position);
        Some((2.0 * place - 1.0) * reach).filter(|number| chance < (-0.5 * number * number).exp())
    };
    (0..64).find_map(|count| attempt(key.wrapping_add(count))).unwrap_or(0.0)
}

/// Gram and Schmidt's method on normal vectors, which makes every orthogonal matrix equally likely.
fn orthogonal(key: u64, rows: usize, columns: usize) -> Vec<f32> {
    let length = rows.max(columns);
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut basis: Vec<Vec<f64>> = Vec::new();
    for index in 0..rows.min(columns) {
        let mut vector = Vec::from_iter((0..length).map(|at| f64::from(normal(key, index * length + at))));
        for other in &basis {
            let overlap = dot(&vector, other);
            vector.iter_mut().zip(other).for_each(|(own, other)| *own -= overlap * other);
        }
        let norm = dot(&vector, &vector).sqrt();
        basis.push(vector.into_iter().map(|element| element / norm).collect());
    }
    let element = |row: usize, column: usize| if rows <= columns { basis[row][column] } else { basis[column][row] };
    (0..rows * columns).map(|position| element(position / columns, position % columns) as f32).collect()
}

/// A float as its bits, since JSON has no infinity or NaN.
mod bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f32, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(value.to_bits())
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<f32, D::Error> {
        u32::deserialize(deserializer).map(f32::from_bits)
    }
}
