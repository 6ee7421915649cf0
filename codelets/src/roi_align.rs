//! Pooling of boxes by bilinear sampling, and its gradient, with channels last.
//!
//! A box is cut into bins, and each bin is sampled on a grid. A sample lies between two pixels along each axis, so a bin
//! has a list of weighted rows and one of weighted columns:
//!
//! ```text
//! for each box, and each of its bins
//!     for each block of channels
//!         for each row, and each column      weight = the row's × the column's
//!             sum or maximum of weight × pixel
//! ```

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Error, ErrorKind, Kernel, Operands, Result, with_simd};

use crate::index::Indices;

// The indices of the operands.
const SCRATCH: usize = 0;
const SOURCE: usize = 1;
const BOXES: usize = 2;
const IMAGES: usize = 3;
const TARGET: usize = 4;

/// The vectors of channels that share one walk over a bin's pixels.
const VECTORS: usize = 8;

/// How boxes are sampled.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// The rows and the columns of bins in a box.
    pub bins: [usize; 2],
    /// The samples along each axis of a bin. With 0, it is the bin's size in pixels, rounded up.
    pub samples: usize,
    /// What turns a box's coordinates into pixels.
    pub scale: f32,
    /// Whether a pixel's centre is at 0.5. If not it is at 0, and a box is at least one pixel in size.
    pub is_half_pixel: bool,
    /// Whether a bin gives the largest of its weighted pixels, and not the mean of its samples.
    pub takes_maximum: bool,
}

/// Operands: scratch, all images, some boxes as `[left, top, right, bottom]`, the image of each, and their bins.
///
/// For the gradient: scratch, that of all bins, all boxes, the image of each, and some channels of the images' gradient.
#[derive(Debug, Serialize, Deserialize)]
pub struct RoiAlign {
    /// How boxes are sampled.
    pub sampling: Sampling,
    /// Which image each box lies in.
    pub images: Indices,
    /// The height and the width of an image: at least 1.
    pub field: [usize; 2],
    /// The elements in a pixel.
    pub channels: usize,
    /// For the gradient of a mean, the channels that this vertex computes.
    pub gradient_channels: Option<std::ops::Range<usize>>,
}

/// A row or a column of the image, and the bits of its weight.
type Tap = [u32; 2];

/// A box along one axis.
#[derive(Clone, Copy)]
struct Extent {
    start: f32,
    bin_size: f32,
    /// The samples in a bin. It is a float, because a box may be of any size.
    samples: f32,
    pixels: usize,
}

/// What the samples of one bin meet along one axis.
#[derive(Clone, Copy)]
struct Line<'a> {
    taps: &'a [Tap],
    /// Whether some samples lie outside the image, and so are zero.
    overhangs: bool,
}

impl Sampling {
    /// The most samples of a bin that are looked at along an axis. Those that adapt to the box are over half a pixel apart.
    fn most_samples(&self, pixels: usize) -> usize {
        if self.samples > 0 { self.samples } else { 2 * pixels + 8 }
    }

    fn extent(&self, [low, high]: [f32; 2], bins: usize, pixels: usize) -> Extent {
        let shift = if self.is_half_pixel { 0.5 } else { 0.0 };
        let start = low * self.scale - shift;
        let size = high * self.scale - shift - start;
        let bin_size = if self.is_half_pixel { size } else { size.max(1.0) } / bins as f32;
        let samples = if self.samples > 0 { self.samples as f32 } else { bin_size.ceil().max(0.0) };
        Extent { start, bin_size, samples, pixels }
    }

    /// Lists a bin's taps in `room`. For a mean, each pixel is listed once, and the weights include the division.
    #[inline(always)]
    fn line<'a>(&self, extent: Extent, bin: usize, room: &'a mut [Tap]) -> Line<'a> {
        let Extent { start, bin_size, samples, pixels } = extent;
        let start = start + bin as f32 * bin_size;
        // Skipping the samples before the image keeps the work bounded, however large the box is.
        let first = if self.samples > 0 { 0.0 } else { ((-1.0 - start) * (samples / bin_size) - 2.0).floor().max(0.0) };
        let mut count = 0;
        let mut inside = 0;
        for step in 0..((samples - first) as usize).min(self.most_samples(pixels)) {
            let position = start + (first + step as f32 + 0.5) * bin_size / samples;
            if !(-1.0..=pixels as f32).contains(&position) {
                continue;
            }
            inside += 1;
            let low = (position as usize).min(pixels - 1);
            let high = (low + 1).min(pixels - 1);
            let fraction = if low == high { 0.0 } else { position.max(0.0) - low as f32 };
            for (pixel, weight) in [(low as u32, 1.0 - fraction), (high as u32, fraction)] {
                let weight = if self.takes_maximum { weight } else { weight / samples };
                match room[..count].iter_mut().rev().take(2).find(|tap| tap[0] == pixel && !self.takes_maximum) {
                    Some(tap) => tap[1] = (f32::from_bits(tap[1]) + weight).to_bits(),
                    None => {
                        room[count] = [pixel, weight.to_bits()];
                        count += 1;
                    }
                }
            }
        }
        Line { taps: &room[..count], overhangs: inside == 0 || (inside as f32) < samples }
    }
}

/// The pixels that one bin reads.
#[derive(Clone, Copy)]
struct Bin<'a> {
    /// Its position among the bins of the vertex.
    index: usize,
    /// The position of its image's first pixel among all pixels.
    origin: usize,
    rows: Line<'a>,
    columns: Line<'a>,
}

/// Runs `$body` for each bin of each box. A closure would not be compiled for the caller's instruction set.
macro_rules! each_bin {
    ($kernel:ident, $operands:ident, |$bin:ident| $body:block) => {
        let Self { sampling, field: [height, width], .. } = *$kernel;
        let scratch = $operands.write::<Tap>(SCRATCH);
        let (row_room, column_room) = scratch.split_at_mut(2 * sampling.most_samples(height));
        let mut index = 0;
        for (position, &corners) in $operands.read::<[f32; 4]>(BOXES).iter().enumerate() {
            let origin = $kernel.images.get($operands.read(IMAGES), position)? * height * width;
            let [down, across] = $kernel.extents(corners, position)?;
            for row in 0..sampling.bins[0] {
                let rows = sampling.line(down, row, row_room);
                for column in 0..sampling.bins[1] {
                    let $bin = Bin { index, origin, rows, columns: sampling.line(across, column, column_room) };
                    $body
                    index += 1;
                }
            }
        }
    };
}

impl Kernel for RoiAlign {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        match &self.gradient_channels {
            Some(channels) => with_simd!(cpu, |simd| self.gradient(simd, operands, channels.start, channels.len())),
            None => with_simd!(cpu, |simd| self.forward(simd, operands)),
        }
    }
}

#[allow(clippy::needless_range_loop)] // Plain counted loops are what unrolls into registers.
impl RoiAlign {
    /// The size of the scratch operand.
    pub fn scratch_bytes(&self) -> usize {
        self.field.iter().map(|&pixels| 2 * self.sampling.most_samples(pixels) * size_of::<Tap>()).sum()
    }

    fn extents(&self, corners: [f32; 4], position: usize) -> Result<[Extent; 2]> {
        let Self { sampling, field, images, .. } = self;
        let [left, top, right, bottom] = corners;
        if corners.iter().any(|corner| !corner.is_finite()) {
            let position = images.first + position;
            let message = format!("{}: box {position} is {corners:?}, but must be finite", images.location);
            return Err(Error::naming_location(ErrorKind::Input, message));
        }
        Ok([
            sampling.extent([top, bottom], sampling.bins[0], field[0]),
            sampling.extent([left, right], sampling.bins[1], field[1]),
        ])
    }

    #[inline(always)]
    fn forward<S: Simd>(&self, simd: S, operands: &Operands<'_>) -> Result {
        let source = operands.read::<f32>(SOURCE);
        let target = operands.write::<f32>(TARGET);
        each_bin!(self, operands, |bin| {
            let target = &mut target[bin.index * self.channels..][..self.channels];
            let mut first = 0;
            while first + VECTORS * S::LANES <= self.channels {
                self.pool::<S, VECTORS>(simd, bin, &source[first..], &mut target[first..][..VECTORS * S::LANES]);
                first += VECTORS * S::LANES;
            }
            for part in target[first..].chunks_mut(S::LANES) {
                self.pool::<S, 1>(simd, bin, &source[first..], part);
                first += S::LANES;
            }
        });
        Ok(())
    }

    /// Computes as many channels of a bin as `target` has, in `V` vectors. `source` starts at the first of those.
    #[inline(always)]
    fn pool<S: Simd, const V: usize>(&self, simd: S, bin: Bin<'_>, source: &[f32], target: &mut [f32]) {
        let takes_maximum = self.sampling.takes_maximum;
        let has_zeros = bin.rows.overhangs || bin.columns.overhangs;
        let mut totals = [simd.splat(if takes_maximum && !has_zeros { f32::NEG_INFINITY } else { 0.0 }); V];
        for &row in bin.rows.taps {
            for &column in bin.columns.taps {
                let (pixel, weight) = self.pixel(bin, row, column);
                let values = &source[pixel * self.channels..][..target.len()];
                let weight = simd.splat(weight);
                for vector in 0..V {
                    let value = simd.load(&values[vector * S::LANES..]);
                    let total = totals[vector];
                    totals[vector] = if takes_maximum {
                        let term = simd.mul(value, weight);
                        let wins = simd.both(simd.not(simd.less_equal(term, total)), simd.equal(total, total));
                        simd.select(wins, term, total)
                    } else {
                        simd.mul_add(value, weight, total)
                    };
                }
            }
        }
        for vector in 0..V {
            simd.store(totals[vector], &mut target[vector * S::LANES..]);
        }
    }

    /// The position among all pixels at which a row and a column meet, and its weight.
    #[inline(always)]
    fn pixel(&self, bin: Bin<'_>, row: Tap, column: Tap) -> (usize, f32) {
        let position = bin.origin + row[0] as usize * self.field[1] + column[0] as usize;
        (position, f32::from_bits(row[1]) * f32::from_bits(column[1]))
    }

    #[inline(always)]
    fn gradient<S: Simd>(&self, simd: S, operands: &Operands<'_>, first: usize, count: usize) -> Result {
        let seeds = operands.read::<f32>(SOURCE);
        let mut target = operands.output(TARGET);
        for pixel in 0..self.images.limit * self.field[0] * self.field[1] {
            target.row::<f32>(pixel).fill(0.0);
        }
        each_bin!(self, operands, |bin| {
            let seeds = &seeds[bin.index * self.channels + first..][..count];
            for &row in bin.rows.taps {
                for &column in bin.columns.taps {
                    let (pixel, weight) = self.pixel(bin, row, column);
                    let weight = simd.splat(weight);
                    for (sums, seeds) in target.row::<f32>(pixel).chunks_mut(S::LANES).zip(seeds.chunks(S::LANES)) {
                        simd.store(simd.mul_add(simd.load(seeds), weight, simd.load(sums)), sums);
                    }
                }
            }
        });
        Ok(())
    }
}
