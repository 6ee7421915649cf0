//! The product in each plane. Every sum takes its terms in order, however they are blocked.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Kernel, Operands, Result};

use super::{Form, filter};
use crate::gemm::{DenseProduct, Matrix, MicroKernel};

/// Where the rows of planes lie, in words.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Planes {
    /// From one row to the next: at least its elements, in whole vectors.
    pub row_pitch: usize,
    /// From one plane to the next.
    pub pitch: usize,
}

/// What the sources' planes are multiplied with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum RightSide {
    /// Weights as `[panels, planes, layers, channels, words]`.
    Planes {
        /// The columns of a panel.
        words: usize,
    },
    /// Weights as `[panels, layers, taps, channels, words]`. They are transformed on the way, into a fourth operand,
    /// which is cheaper than reading their planes from memory for a few patches.
    Taps {
        /// The columns of a panel.
        words: usize,
        /// The channels that are transformed at a time.
        block: usize,
    },
    /// The planes of the results' gradient. The sums run over the patches, and have a row for each layer and channel.
    Gradient {
        /// Where they lie.
        planes: Planes,
        /// Whether the sums go on from those of earlier patches.
        resumes: bool,
    },
}

/// Operands: the sources' planes with a row for each patch and layer, the right side, and the planes of sums.
#[derive(Debug, Serialize, Deserialize)]
pub struct PlaneProducts {
    /// The shape of a patch.
    pub form: Form,
    /// What multiplies the planes. It must take `f32`, which is what the transforms write.
    pub kernel: &'static MicroKernel,
    /// How many patches there are.
    pub patches: usize,
    /// The filter's size along a third axis.
    pub layers: usize,
    /// The sources' channels.
    pub channels: usize,
    /// The columns of the sums.
    pub columns: usize,
    /// Where the sources lie.
    pub sources: Planes,
    /// The second operand.
    pub right: RightSide,
    /// Where the sums lie.
    pub sums: Planes,
}

impl Kernel for PlaneProducts {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let a = operands.read(0);
        let b = operands.read(1);
        let sums = operands.write(2);
        match self.right {
            RightSide::Planes { words } => self.with_planes(cpu, a, b, sums, words),
            RightSide::Taps { words, block } => self.with_taps(cpu, operands, sums, words, block),
            RightSide::Gradient { planes, resumes } => self.with_gradient(cpu, a, b, sums, planes, resumes),
        }
        Ok(())
    }
}

/// Some words of `b` to prefetch, or none if they are beyond its end.
fn upcoming(b: &[f32], start: usize, length: usize) -> &[f32] {
    b.get(start..start + length).unwrap_or(&b[..0])
}

impl PlaneProducts {
    /// One layer of one plane of the sources, with a row for each patch.
    fn source<'a>(&self, a: &'a [f32], plane: usize, layer: usize) -> Matrix<'a> {
        let Planes { row_pitch, pitch } = self.sources;
        Matrix { words: &a[plane * pitch + layer * row_pitch..], row_step: self.layers * row_pitch, column_step: 1 }
    }

    /// How many runs of consecutive words a patch has in a plane, and their length. Layers without gaps are one run.
    fn runs(&self) -> (usize, usize) {
        let Self { layers, channels, .. } = *self;
        if self.sources.row_pitch == channels { (1, layers * channels) } else { (layers, channels) }
    }

    fn with_planes(&self, cpu: Cpu, a: &[f32], b: &[f32], sums: &mut [f32], words: usize) {
        let (runs, depth) = self.runs();
        let planes = self.form.planes();
        let panels = self.columns.div_ceil(words);
        let start = |panel, plane| (panel * planes + plane) * runs * depth * words;
        for plane in 0..planes {
            for panel in 0..panels {
                let next = if panel + 1 < panels { start(panel + 1, plane) } else { start(0, (plane + 1) % planes) };
                for run in 0..runs {
                    let offset = run * depth * words;
                    let product = DenseProduct {
                        a: self.source(a, plane, run),
                        b: &b[start(panel, plane) + offset..],
                        b_pitch: words,
                        sums: &mut sums[plane * self.sums.pitch + panel * words..],
                        sums_pitch: self.sums.row_pitch,
                        rows: self.patches,
                        steps: depth,
                        columns: words.min(self.columns - panel * words),
                        accumulates: run > 0,
                        upcoming: upcoming(b, next + offset, depth * words),
                    };
                    self.kernel.multiply(cpu, product);
                }
            }
        }
    }

    fn with_taps(&self, cpu: Cpu, operands: &Operands<'_>, sums: &mut [f32], words: usize, block: usize) {
        let Self { layers, channels, columns, .. } = *self;
        let a = operands.read::<f32>(0);
        let b = operands.read::<f32>(1);
        let scratch = operands.write::<f32>(3);
        let planes = self.form.planes();
        let taps = self.form.taps().iter().product::<usize>();
        let tap_pitch = channels * words;
        let pitch = Self::block_pitch(block, words);
        let blocks = channels.div_ceil(block);
        let panels = columns.div_ceil(words);
        // The panel, layer and first channel of a pass. All panels take a block of the sources while it is in the cache.
        let locate = |pass: usize| (pass % panels, pass / panels / blocks, pass / panels % blocks * block);
        let start = |pass: usize| {
            let (panel, layer, first) = locate(pass);
            (panel * layers + layer) * taps * tap_pitch + first * words
        };
        for pass in 0..panels * layers * blocks {
            let (panel, layer, first) = locate(pass);
            let steps = block.min(channels - first);
            let next = start(pass + 1);
            filter::transform(cpu, self.form, (&b[start(pass)..], tap_pitch), (scratch, pitch), steps * words);
            for plane in 0..planes {
                // Each plane prefetches a share of one tap of the next pass.
                let tap = plane % taps;
                let share = block * words / (planes - tap).div_ceil(taps);
                let source = self.source(a, plane, layer);
                let product = DenseProduct {
                    a: Matrix { words: &source.words[first..], ..source },
                    b: &scratch[plane * pitch..],
                    b_pitch: words,
                    sums: &mut sums[plane * self.sums.pitch + panel * words..],
                    sums_pitch: self.sums.row_pitch,
                    rows: self.patches,
                    steps,
                    columns: words.min(columns - panel * words),
                    accumulates: layer + first > 0,
                    upcoming: upcoming(b, next + tap * tap_pitch + plane / taps * share, share),
                };
                self.kernel.multiply(cpu, product);
            }
        }
    }

    fn with_gradient(&self, cpu: Cpu, a: &[f32], b: &[f32], sums: &mut [f32], seeds: Planes, resumes: bool) {
        let (runs, depth) = self.runs();
        for plane in 0..self.form.planes() {
            for run in 0..runs {
                let source = self.source(a, plane, run);
                let product = DenseProduct {
                    a: Matrix { row_step: 1, column_step: source.row_step, ..source },
                    b: &b[plane * seeds.pitch..],
                    b_pitch: seeds.row_pitch,
                    sums: &mut sums[plane * self.sums.pitch + run * depth * self.sums.row_pitch..],
                    sums_pitch: self.sums.row_pitch,
                    rows: depth,
                    steps: self.patches,
                    columns: self.columns,
                    accumulates: resumes,
                    upcoming: upcoming(b, (plane + 1) * seeds.pitch, seeds.pitch),
                };
                self.kernel.multiply(cpu, product);
            }
        }
    }

    /// From one plane to the next in the fourth operand. A spare line keeps them out of one cache set.
    pub fn block_pitch(block: usize, words: usize) -> usize {
        block * words + tilewright_runtime::simd::MAX_LANES
    }
}
