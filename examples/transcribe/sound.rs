//! Reads a WAV file as one channel at the model's rate.

use std::path::Path;

use hound::{SampleFormat, WavReader};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler};

use crate::common::Outcome;
use crate::model::SAMPLE_RATE;

pub fn read(path: &Path) -> Outcome<Vec<f32>> {
    decode(path).map_err(|error| format!("cannot read {} as a WAV file: {error}", path.display()).into())
}

fn decode(path: &Path) -> Outcome<Vec<f32>> {
    let mut reader = WavReader::open(path)?;
    let format = reader.spec();
    if !(1_000..=768_000).contains(&format.sample_rate) {
        return Err(
            format!("it has {} samples in a second, but must have from 1,000 to 768,000", format.sample_rate).into()
        );
    }
    let full_scale = 2f32.powi(i32::from(format.bits_per_sample) - 1);
    let samples: Box<dyn Iterator<Item = hound::Result<f32>>> = match format.sample_format {
        SampleFormat::Float => Box::new(reader.samples()),
        SampleFormat::Int => Box::new(reader.samples::<i32>().map(|sample| Ok(sample? as f32 / full_scale))),
    };
    // A file that was written to a pipe claims more samples than it has.
    let samples = samples.take_while(|sample| !matches!(sample, Err(hound::Error::IoError(_))));
    let samples = samples.collect::<Result<Vec<f32>, _>>()?;
    let channels = usize::from(format.channels);
    let mono = Vec::from_iter(samples.chunks_exact(channels).map(|frame| frame.iter().sum::<f32>() / channels as f32));
    if mono.is_empty() || mono.iter().any(|sample| !sample.is_finite()) {
        return Err("it has no samples, or one that is not finite".into());
    }
    if format.sample_rate as usize == SAMPLE_RATE {
        return Ok(mono);
    }
    let mut resampler = Fft::<f32>::new(format.sample_rate as usize, SAMPLE_RATE, 1024, 1, FixedSync::Input)?;
    Ok(resampler.process_all(&InterleavedSlice::new(&mono, 1, mono.len())?, mono.len(), None)?.take_data())
}
