//! Triangular filters that are evenly spaced in pitch.

use tilewright_runtime::{DType, Float, fail};

use super::constant;
use crate::Tensor;
use crate::shape::{Const, Dim};

/// Slaney's scale is linear up to this frequency, and logarithmic above it.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;
/// Above the knee, 27 mels multiply the frequency by 6.4.
const MELS_PER_FACTOR: f64 = 27.0;
const FACTOR: f64 = 6.4;

/// Sums a spectrum into `BANDS` overlapping bands on the mel scale.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct MelFilters<const BANDS: usize> {
    sample_rate: f32,
    range: [f32; 2],
    is_slaney: bool,
}

impl<const BANDS: usize> MelFilters<BANDS> {
    /// As torchaudio's: from 0 to half of the sample rate on HTK's scale, each with a peak of 1.
    pub fn new(sample_rate: f32) -> Self {
        Self { sample_rate, range: [0.0, sample_rate / 2.0], is_slaney: false }
    }

    /// Sets the lowest and the highest frequency, in hertz.
    pub fn range(self, lowest: f32, highest: f32) -> Self {
        Self { range: [lowest, highest], ..self }
    }

    /// As librosa's and Whisper's: on Slaney's scale, each with an area of 1.
    pub fn slaney(self) -> Self {
        Self { is_slaney: true, ..self }
    }

    /// The bands of `[batch, frequencies, frames]`, whose frequencies go evenly from 0 to half of the sample rate.
    #[track_caller]
    pub fn apply<T: Float, B: Dim, F: Dim>(
        &self,
        spectrum: Tensor<T, (B, impl Dim, F)>,
    ) -> Tensor<f32, (B, Const<BANDS>, F)> {
        Tensor::build("mel filters", &[spectrum.handle], |graph, x| {
            let Self { sample_rate, range: [lowest, highest], .. } = *self;
            let frequencies = graph.shape(x[0])[1];
            if !(0.0 <= lowest && lowest < highest && highest <= sample_rate / 2.0 && sample_rate.is_finite()) {
                fail!(
                    Graph,
                    "the bands go from {lowest} to {highest} Hz, but must rise within half of the rate {sample_rate}"
                );
            }
            if frequencies < 2 {
                fail!(Graph, "the spectrum {:?} must have at least 2 frequencies", graph.shape(x[0]));
            }
            let spacing = f64::from(sample_rate) / 2.0 / (frequencies - 1) as f64;
            let weight = |position: usize| self.weight(position % BANDS, (position / BANDS) as f64 * spacing);
            let filters = constant(graph, &[frequencies, BANDS], weight)?;
            let frames = graph.transpose(x[0])?;
            let bands = graph.matmul(frames, filters, DType::F32, DType::F32)?;
            graph.transpose(bands)
        })
    }

    fn weight(&self, band: usize, hertz: f64) -> f64 {
        let [lowest, highest] = self.range.map(|hertz| self.mels(hertz.into()));
        let corner = |index: usize| self.hertz(lowest + (highest - lowest) * index as f64 / (BANDS + 1) as f64);
        let [start, peak, end] = [band, band + 1, band + 2].map(corner);
        let height = if self.is_slaney { 2.0 / (end - start) } else { 1.0 };
        height * ((hertz - start) / (peak - start)).min((end - hertz) / (end - peak)).max(0.0)
    }

    /// HTK's scale is left without its constant factor, which even spacing cancels.
    fn mels(&self, hertz: f64) -> f64 {
        match self.is_slaney {
            false => (hertz / 700.0).ln_1p(),
            true if hertz < KNEE_HERTZ => hertz / KNEE_HERTZ * KNEE_MELS,
            true => KNEE_MELS + (hertz / KNEE_HERTZ).log(FACTOR) * MELS_PER_FACTOR,
        }
    }

    fn hertz(&self, mels: f64) -> f64 {
        match self.is_slaney {
            false => 700.0 * mels.exp_m1(),
            true if mels < KNEE_MELS => mels / KNEE_MELS * KNEE_HERTZ,
            true => KNEE_HERTZ * FACTOR.powf((mels - KNEE_MELS) / MELS_PER_FACTOR),
        }
    }
}
