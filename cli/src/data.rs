//! Generated operands, and the check of results against an `f64` reference.

use std::{collections::BTreeMap, fmt, ops::Range};

use clap::ValueEnum;
use tilewright::Float;

use crate::failure::{Failure, Outcome};

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum FloatType {
    #[value(aliases = ["float32", "f32"])]
    Float,
    #[value(aliases = ["float16", "f16"])]
    Half,
    #[value(alias = "bf16")]
    Bfloat16,
}

impl fmt::Display for FloatType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// A tensor on the host, in row-major order.
pub struct Array {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
}

/// Operands and results, by name.
pub type Tensors = BTreeMap<&'static str, Array>;

/// The bits of every element, for comparing runs.
pub fn bits(tensors: &Tensors) -> Vec<u32> {
    tensors.values().flat_map(|array| &array.values).map(|value| value.to_bits()).collect()
}

/// Refuses tensors of so many elements if the machine cannot hold them, with the copies that a run makes.
pub fn check_host_memory(elements: &[f64], runs: bool) -> Outcome {
    const BYTES_OF_COPIES: f64 = 40.0;
    let installed = tilewright::machine_memory().map(|bytes| bytes as f64);
    let needed = elements.iter().sum::<f64>() * if runs { BYTES_OF_COPIES } else { 2.0 };
    match installed.filter(|&installed| needed > installed) {
        Some(installed) => Err(Failure::out_of_memory(format!(
            "tensors of {elements:.0?} elements need about {needed:.0} bytes, but this machine has {installed}"
        ))),
        None => Ok(()),
    }
}

/// Runs `$body` with `$T` standing for a [`FloatType`].
macro_rules! with_float {
    ($kind:expr, |$T:ident| $body:expr) => {
        match $kind {
            $crate::data::FloatType::Float => {
                type $T = f32;
                $body
            }
            $crate::data::FloatType::Half => {
                type $T = tilewright::f16;
                $body
            }
            $crate::data::FloatType::Bfloat16 => {
                type $T = tilewright::bf16;
                $body
            }
        }
    };
}
pub(crate) use with_float;

impl FloatType {
    /// Fails if a finite value would round to infinity. The error completes "the input …".
    pub fn check_range(self, values: impl IntoIterator<Item = f64>) -> Result<(), String> {
        fn check<T: Float>(mut values: impl Iterator<Item = f64>) -> Result<(), String> {
            match values.find(|&value| value.is_finite() && T::from_f32(value as f32).to_f32().is_infinite()) {
                Some(value) => Err(format!("holds {value:e}, which is too big for {}", T::DTYPE)),
                None => Ok(()),
            }
        }
        with_float!(self, |T| check::<T>(values.into_iter()))
    }
}

/// A xorshift generator with a fixed seed, so that every run sees the same operands.
pub struct Random(u64);

impl Random {
    pub fn new() -> Self {
        Self(0x2545_F491_4F6C_DD1D)
    }

    pub fn uniform(&mut self, count: usize, range: Range<f32>) -> Vec<f32> {
        let mut draw = || {
            self.0 ^= self.0 << 13;
            self.0 ^= self.0 >> 7;
            self.0 ^= self.0 << 17;
            range.start + (range.end - range.start) * (self.0 >> 40) as f32 / (1 << 24) as f32
        };
        (0..count).map(|_| draw()).collect()
    }
}

pub fn narrowed<T: Float>(values: &[f32]) -> Vec<T> {
    values.iter().map(|&value| T::from_f32(value)).collect()
}

pub fn widened<T: Float>(values: &[T]) -> Vec<f32> {
    values.iter().map(|value| value.to_f32()).collect()
}

/// An exact sum, with what bounds its error in lower precision.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sum {
    pub value: f64,
    /// The sum of the terms' magnitudes.
    pub magnitude: f64,
}

impl Sum {
    pub fn add(&mut self, a: f32, b: f32) {
        let term = f64::from(a) * f64::from(b);
        self.value += term;
        self.magnitude += term.abs();
    }

    pub fn allowed_error(self, kind: FloatType) -> f64 {
        let (relative, absolute) = self.allowed_errors(kind);
        relative * self.value.abs() + absolute
    }

    /// The relative error of one rounding to `kind`, and what accumulating terms of random sign in `f32` loses.
    pub fn allowed_errors(self, kind: FloatType) -> (f64, f64) {
        let (epsilon, least_normal) = match kind {
            FloatType::Float => (-23, -126),
            FloatType::Half => (-10, -14),
            FloatType::Bfloat16 => (-7, -126),
        };
        (2f64.powi(epsilon), 2f64.powi(epsilon + least_normal) + 2f64.powi(-18) * self.magnitude)
    }
}

pub fn validate(name: &str, results: &[f32], expected: &[Sum], allowed_error: impl Fn(Sum) -> f64) -> Outcome {
    let is_right = |position: &usize| {
        let result = f64::from(results[*position]);
        let sum = expected[*position];
        // Operands from a file may hold infinities and NaN.
        (result - sum.value).abs() <= allowed_error(sum) || !result.is_finite() && !sum.value.is_finite()
    };
    let mut wrong = (0..expected.len()).filter(|position| !is_right(position));
    let Some(first) = wrong.next() else { return Ok(()) };
    Err(Failure::failed(format!(
        "validation failed: element {first} of {name} is {}, but should be {} ± {:.2e}; {} of {} are wrong",
        results[first],
        expected[first].value,
        allowed_error(expected[first]),
        wrong.count() + 1,
        expected.len()
    )))
}
