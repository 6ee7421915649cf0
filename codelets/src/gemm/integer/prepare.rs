//! The kernels that run before an integer product: on its packed weights, and on its pixels.

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::Simd;
use tilewright_runtime::{Cpu, Kernel, Operands, Result, with_simd};

use crate::rows::Run;

/// Lists the steps of each panel with those first on which `pmaddubsw` cannot saturate, whatever the other operand.
///
/// Operands: the panels, and for each of them the count of such steps and then the list, as `u32`.
#[derive(Debug, Serialize, Deserialize)]
pub struct OrderSteps {
    /// In a panel.
    pub steps: usize,
    /// The words in a step.
    pub panel_width: usize,
}

impl Kernel for OrderSteps {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        // 255 × 128 fits an `i16`. Weights of opposite signs are safe, and also pass this test.
        const LARGEST_SUM: i16 = 128;
        let step_pairs = 2 * self.panel_width;
        let panels = operands.read::<[i8; 2]>(0).chunks_exact(self.steps * step_pairs);
        for (panel, order) in panels.zip(operands.write::<u32>(1).chunks_exact_mut(1 + self.steps)) {
            let (count, list) = order.split_at_mut(1);
            let mut safe = 0;
            let mut risky = list.len();
            with_simd!(cpu, |simd| {
                for (step, pairs) in (0..).zip(panel.chunks_exact(step_pairs)) {
                    let largest = pairs.iter().map(|&[a, b]| (i16::from(a) + i16::from(b)).abs()).fold(0, i16::max);
                    if largest <= LARGEST_SUM {
                        list[safe] = step;
                        safe += 1;
                    } else {
                        risky -= 1;
                        list[risky] = step;
                    }
                }
                list[safe..].reverse();
                count[0] = safe as u32;
            });
        }
        Ok(())
    }
}

/// Gives 128 times the sum of each column's weights, which a product loses by taking 128 from each byte of A.
///
/// Operands: the panels, and a step of `i32` for each of them.
#[derive(Debug, Serialize, Deserialize)]
pub struct SumColumns {
    /// In a panel.
    pub steps: usize,
    /// The words in a step.
    pub panel_width: usize,
}

impl Kernel for SumColumns {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let panels = operands.read::<[i8; 4]>(0).chunks_exact(self.steps * self.panel_width);
        for (panel, sums) in panels.zip(operands.write::<i32>(1).chunks_exact_mut(self.panel_width)) {
            sums.fill(0);
            for step in panel.chunks_exact(self.panel_width) {
                for (sum, word) in sums.iter_mut().zip(step) {
                    *sum = sum.wrapping_add(128 * word.iter().map(|&weight| i32::from(weight)).sum::<i32>());
                }
            }
        }
        Ok(())
    }
}

/// Copies pixels of bytes to their places among the padding, which gets the zero point.
///
/// Operands: the pixels, the zero point and the padded pixels.
#[derive(Debug, Serialize, Deserialize)]
pub struct PadPixels {
    /// The bytes of a pixel.
    pub channels: usize,
    /// The source and the place of each pixel, in rising order of place.
    pub pixels: Vec<Run>,
}

impl Kernel for PadPixels {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let source = operands.read::<u8>(0);
        let zero = operands.read::<u8>(1)[0];
        let target = operands.write::<u8>(2);
        let mut end = 0;
        let mut copy = |(from, to): (isize, usize), count: usize| {
            let start = to * self.channels;
            let bytes = count * self.channels;
            target[end..start].fill(zero);
            target[start..][..bytes].copy_from_slice(&source[from as usize * self.channels..][..bytes]);
            end = start + bytes;
        };
        for run in &self.pixels {
            match (run.source_step, run.row_step) {
                (1, 1) => copy((run.source, run.row), run.count),
                _ => run.rows().for_each(|pixel| copy(pixel, 1)),
            }
        }
        target[end..].fill(zero);
        Ok(())
    }
}

/// Makes the words of a depthwise convolution: each channel of a pixel, and of the pixel under the next tap, as two
/// `i16`.
///
/// Operands: pixels of bytes, and the words. Each has a vector to spare at its end.
#[derive(Debug, Serialize, Deserialize)]
pub struct PairTaps {
    /// In a pixel.
    pub channels: usize,
    /// How many pixels get words.
    pub pixels: usize,
    /// From one of those to the next.
    pub step: usize,
    /// From one tap to the next.
    pub distance: usize,
}

impl Kernel for PairTaps {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> Result {
        let bytes = operands.read(0);
        let words = operands.write(1);
        with_simd!(cpu, |simd| self.pair(simd, bytes, words));
        Ok(())
    }
}

impl PairTaps {
    #[inline(always)]
    fn pair<S: Simd>(&self, simd: S, bytes: &[u8], words: &mut [f32]) {
        let (runs, length) =
            if self.step == 1 { (1, self.pixels * self.channels) } else { (self.pixels, self.channels) };
        // Whole vectors are stored, and the next run overwrites the overhang.
        let whole = length.next_multiple_of(S::LANES);
        for run in 0..runs {
            let start = run * self.step * self.channels;
            let own = bytes[start..][..whole].chunks_exact(S::LANES);
            let next = bytes[start + self.distance * self.channels..][..whole].chunks_exact(S::LANES);
            for ((own, next), words) in own.zip(next).zip(words[run * length..][..whole].chunks_exact_mut(S::LANES)) {
                simd.store(simd.bits_or(simd.load_u8(own), simd.shift_left(simd.load_u8(next), 16)), words);
            }
        }
    }
}
