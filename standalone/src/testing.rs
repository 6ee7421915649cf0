//! What the test and the example `bench` of a generated crate use.

use std::time::{Duration, Instant};

use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use tilewright_runtime::{Blob, Cpu, DType, Element, Isa, Result, Target, fail};

use crate::{Tensor, tensor};

/// Made-up data, which differ with `seed`. Floats are small, and all else is 1, which suits masks and indices.
pub fn made_up(dtype: DType, count: usize, seed: u32) -> Result<Blob> {
    let mut bytes = Blob::zeroed(count * dtype.bytes())?;
    let mut state = seed;
    for element in bytes.chunks_exact_mut(dtype.bytes()) {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        let value = (state >> 8) as f32 / (1 << 24) as f32 - 0.5;
        match dtype {
            DType::F32 => element.copy_from_slice(&value.to_le_bytes()),
            DType::F64 => element.copy_from_slice(&f64::from(value).to_le_bytes()),
            DType::F16 => element.copy_from_slice(&f16::from_f32(value).to_le_bytes()),
            DType::Bf16 => element.copy_from_slice(&bf16::from_f32(value).to_le_bytes()),
            _ => element[0] = 1,
        }
    }
    Ok(bytes)
}

/// The data for one input. They are on the heap, since they may not fit the stack.
pub struct Sample<T: Tensor>(Vec<T::Element>);

impl<T: Tensor> Sample<T> {
    /// The elements of [`made_up`].
    pub fn made_up(seed: u32) -> Result<Self> {
        Self::stored(&made_up(T::Element::DTYPE, T::ELEMENTS, seed)?)
    }

    /// The elements in `bytes`.
    pub fn stored(bytes: &[u8]) -> Result<Self> {
        Ok(Self(tensor::elements(&Blob::copy_of(bytes)?)?.to_vec()))
    }

    /// As a program takes it.
    pub fn get(&self) -> Result<&T> {
        crate::shaped(&self.0)
    }
}

/// Prints the median time of `run` as JSON, after 0.3 s of warming up. It runs for a second, and at least five times.
pub fn print_median(mut run: impl FnMut() -> Result) -> Result {
    let mut times = Vec::new();
    for (period, least_runs) in [(Duration::from_millis(300), 1), (Duration::from_secs(1), 5)] {
        times.clear();
        let start = Instant::now();
        while start.elapsed() < period || times.len() < least_runs {
            let before = Instant::now();
            run()?;
            times.push(before.elapsed());
        }
    }
    let middle = times.len() / 2;
    let (_, median, _) = times.select_nth_unstable(middle);
    println!("{{\"median_ms\": {}.{:06}}}", median.as_millis(), median.subsec_nanos() % 1_000_000);
    Ok(())
}

/// What sessions gave for the test's runs, on the machine that generated the crate.
#[derive(Debug, Serialize, Deserialize)]
pub struct Results {
    /// For each target of that machine, the bytes of every output in order.
    pub outputs: Vec<(Target, Vec<Vec<u8>>)>,
    /// How far a float on another target may be from the first one's, as a share of its tensor's largest.
    pub tolerance: f64,
}

/// Compares outputs with the stored ones, one after another.
pub struct Expected {
    isa: Isa,
    outputs: std::vec::IntoIter<Vec<u8>>,
    /// None where the bits must be the same.
    tolerance: Option<f64>,
}

impl Results {
    /// The bytes that [`Expected::new`] reads.
    pub fn encode(&self) -> Vec<u8> {
        postcard::to_allocvec(self).unwrap_or_default()
    }
}

impl Expected {
    /// For a model that runs with `isa`.
    pub fn new(bytes: &[u8], isa: Isa) -> Result<Self> {
        let Ok(Results { mut outputs, tolerance }) = postcard::from_bytes(bytes) else {
            fail!(File, "the stored results are damaged");
        };
        // The portable code fuses its multiply-adds only on some architectures, so it may be another's.
        let own = Cpu::new(isa)?.target();
        let is_same_architecture = outputs[0].0.isa != Isa::Portable && Cpu::new(outputs[0].0.isa).is_ok();
        let same =
            outputs.iter().position(|(target, _)| *target == own && (isa != Isa::Portable || is_same_architecture));
        let (_, outputs) = outputs.swap_remove(same.unwrap_or(0));
        Ok(Self { isa, outputs: outputs.into_iter(), tolerance: same.is_none().then_some(tolerance) })
    }

    /// Fails unless `output` is the next stored one.
    pub fn check<T: Tensor>(&mut self, name: &str, output: &T) -> Result {
        let dtype = T::Element::DTYPE;
        let got = tensor::bytes(output);
        let Some(stored) = self.outputs.next().filter(|stored| stored.len() == got.len()) else {
            fail!(File, "the stored results lack `{name}`");
        };
        let pairs = || got.chunks(dtype.bytes()).zip(stored.chunks(dtype.bytes()));
        let finite = pairs().filter_map(|(_, stored)| float(dtype, stored)).filter(|value| value.is_finite());
        let allowed = self.tolerance.unwrap_or(0.0) * finite.map(f64::abs).fold(0.0, f64::max);
        let differs = |(got, stored): (&[u8], &[u8])| match float(dtype, got).zip(float(dtype, stored)) {
            Some((got, stored)) => {
                !(got == stored || (got - stored).abs() <= allowed || got.is_nan() && stored.is_nan())
            }
            None => got != stored,
        };
        // Another rounding may tip a few classes or codes.
        let is_discrete = float(dtype, &got[..dtype.bytes()]).is_none();
        let excused = if is_discrete && self.tolerance.is_some() { T::ELEMENTS / 10 } else { 0 };
        let Some((position, _)) = pairs().enumerate().filter(|(_, pair)| differs(*pair)).nth(excused) else {
            return Ok(());
        };
        let stored = Blob::copy_of(&stored)?;
        let (got, stored) = (tensor::flat(output)[position], tensor::elements::<T::Element>(&stored)?[position]);
        fail!(Internal, "with {}, element {position} of `{name}` is {got:?}, but a session gave {stored:?}", self.isa)
    }
}

/// The value of an element, if it is a float of 16 bits or more.
fn float(dtype: DType, bytes: &[u8]) -> Option<f64> {
    match dtype {
        DType::F32 => Some(bytemuck::pod_read_unaligned::<f32>(bytes).into()),
        DType::F64 => Some(bytemuck::pod_read_unaligned(bytes)),
        DType::F16 => Some(bytemuck::pod_read_unaligned::<f16>(bytes).into()),
        DType::Bf16 => Some(bytemuck::pod_read_unaligned::<bf16>(bytes).into()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_another_target_has_a_tolerance() {
        let own = Cpu::all().next().unwrap().target();
        let check = |target: Target, value: f32| {
            let stored = bytemuck::cast_slice(&[4.0f32, f32::NAN, 1.0]).to_vec();
            let results = Results { outputs: vec![(target, vec![stored])], tolerance: 0.01 };
            Expected::new(&results.encode(), own.isa).unwrap().check("y", &[4.0, f32::NAN, value])
        };
        let other = Target { full_rate_bf16: !own.full_rate_bf16, ..own };
        assert!(check(own, 1.0).is_ok() && check(other, 1.03).is_ok());
        assert!(check(other, 1.05).unwrap_err().to_string().contains("element 2 of `y` is 1.05"));
        assert!(check(own, 1.03).is_err() || own.isa == Isa::Portable);
    }
}
