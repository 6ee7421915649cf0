//! The short-time Fourier transform.

use std::f64::consts::TAU;

use tilewright_codelets::expr::Binary;
use tilewright_compiler::ops::conv::PaddingMode;
use tilewright_compiler::{Graph, Value};
use tilewright_runtime::{DType, Float, Result, fail};

use super::constant;
use super::fft::real_fft;
use crate::Tensor;
use crate::shape::{AnyDim, AnyShape, Dim};

/// The spectra of overlapping frames of `[batch, samples]`, as `torch.stft` gives them: `[batch, frequencies, frames]`.
///
/// There are `size / 2 + 1` frequencies. The transform is an FFT, which is fastest if `size` has only small factors.
#[derive(Clone, Debug)]
#[must_use]
pub struct Stft {
    size: usize,
    hop: usize,
    window: Option<Vec<f32>>,
    is_centred: bool,
}

impl Stft {
    /// Frames of `size` samples that start `hop` apart, under a periodic Hann window. The signal is reflected at its
    /// ends, so that frame `t` is centred on sample `t × hop`.
    pub fn new(size: usize, hop: usize) -> Self {
        Self { size, hop, window: None, is_centred: true }
    }

    /// Sets the window. A shorter one than the frames lies in their middle.
    pub fn window(self, window: &[f32]) -> Self {
        Self { window: Some(window.to_vec()), ..self }
    }

    /// Starts frame `t` at sample `t × hop`, with no padding.
    pub fn uncentred(self) -> Self {
        Self { is_centred: false, ..self }
    }

    /// How many frames a signal of so many samples has.
    pub fn frames(&self, samples: usize) -> usize {
        let room = samples.saturating_add(2 * self.padding()).checked_sub(self.size);
        room.and_then(|room| room.checked_div(self.hop)).map_or(0, |hops| hops + 1)
    }

    /// The real and the imaginary parts.
    #[track_caller]
    pub fn transform<T: Float, B: Dim>(
        &self,
        signal: Tensor<T, (B, impl Dim)>,
    ) -> [Tensor<f32, (B, AnyDim, AnyDim)>; 2] {
        let both = Tensor::<f32, AnyShape>::build("stft", &[signal.handle], |graph, x| self.spectra(graph, x[0]));
        [both.at::<0>(0).retyped(), both.at::<0>(1).retyped()]
    }

    /// The squared magnitudes.
    #[track_caller]
    pub fn power<T: Float, B: Dim>(&self, signal: Tensor<T, (B, impl Dim)>) -> Tensor<f32, (B, AnyDim, AnyDim)> {
        let [real, imaginary] = self.transform(signal);
        real.square() + imaginary.square()
    }

    fn padding(&self) -> usize {
        if self.is_centred { self.size / 2 } else { 0 }
    }

    fn weight(&self, position: usize) -> f64 {
        match &self.window {
            None if self.size == 1 => 1.0,
            None => 0.5 - 0.5 * (TAU * position as f64 / self.size as f64).cos(),
            Some(window) => {
                let own = position.checked_sub((self.size - window.len()) / 2).and_then(|own| window.get(own));
                own.map_or(0.0, |&weight| weight.into())
            }
        }
    }

    /// `[2, batch, frequencies, frames]`.
    fn spectra(&self, graph: &mut Graph, signal: Value) -> Result<Value> {
        let &Self { size, hop, .. } = self;
        let (batch, samples) = (graph.shape(signal)[0], graph.shape(signal)[1]);
        let window_size = self.window.as_ref().map_or(size, Vec::len);
        if size == 0 || hop == 0 || window_size > size {
            fail!(
                Graph,
                "the size {size} and the hop {hop} must be at least 1, and the window of {window_size} must fit"
            );
        }
        let count = self.frames(samples);
        if count == 0 || samples <= self.padding() {
            fail!(Graph, "{samples} samples are too few for frames of {size}: pad the signal");
        }
        let window = constant(graph, &[size], |position| self.weight(position))?;
        let padded = graph.pad_with(signal, 1, [self.padding(); 2], PaddingMode::Reflect)?;
        let frames = self.cut_into_frames(graph, padded, count)?;
        let weighted = graph.binary(Binary::Mul, frames, window)?;
        let rows = graph.reshape(weighted, &[batch * count, size])?;
        let columns = graph.transpose(rows)?;
        let spectra = real_fft(graph, columns)?;
        let spectra = graph.reshape(spectra, &[2, size / 2 + 1, batch, count])?;
        graph.move_axis(spectra, 2, 1)
    }

    /// `[batch, count, size]`. With the signal in rows of one hop, a frame is some consecutive rows side by side.
    fn cut_into_frames(&self, graph: &mut Graph, signal: Value, count: usize) -> Result<Value> {
        let (batch, samples) = (graph.shape(signal)[0], graph.shape(signal)[1]);
        // A longer hop than the signal leaves one frame, as this does.
        let hop = self.hop.min(samples);
        let pieces = self.size.div_ceil(hop);
        let needed = (count + pieces - 1) * hop;
        let kept = graph.slice(signal, 1, 0..needed.min(samples))?;
        let whole = graph.pad(kept, 1, [0, needed.saturating_sub(samples)])?;
        let whole = graph.cast(whole, DType::F32)?;
        let rows = graph.reshape(whole, &[batch, count + pieces - 1, hop])?;
        let piece = |piece: usize| {
            let own = graph.slice(rows, 1, piece..piece + count)?;
            graph.slice(own, 2, 0..hop.min(self.size - piece * hop))
        };
        let pieces = (0..pieces).map(piece).collect::<Result<Vec<_>>>()?;
        graph.concat(&pieces, 2)
    }
}
