//! The layer in `f64`, straight from its definition.

use tilewright::plan::Pass;

use super::layer::{Axis, Layer, Side};
use crate::data::Sum;

impl Side {
    /// The elements that are kept, each with its place after the transform.
    fn placed(self) -> impl Iterator<Item = (usize, usize)> {
        let kept = self.truncation[0]..self.size - self.truncation[1];
        let span = if kept.is_empty() { 0 } else { (kept.len() - 1) * self.dilation + 1 };
        let start = self.padding[usize::from(self.flip)];
        kept.enumerate().map(move |(rank, element)| {
            (element, start + if self.flip { span - 1 - rank * self.dilation } else { rank * self.dilation })
        })
    }
}

impl Axis {
    /// For each output position, the pairs of input and kernel elements whose products it sums.
    fn products(&self) -> Vec<Vec<[usize; 2]>> {
        let mut products = vec![Vec::new(); self.output];
        let strided = &mut products[self.padding[0]..self.output - self.padding[1]];
        for (input, input_place) in self.input.placed() {
            for (tap, tap_place) in self.kernel.placed() {
                let kept = input_place
                    .checked_sub(tap_place + self.truncation[0])
                    .filter(|place| place.is_multiple_of(self.stride));
                kept.and_then(|place| strided.get_mut(place / self.stride))
                    .into_iter()
                    .for_each(|sum| sum.push([input, tap]));
            }
        }
        products
    }
}

impl Layer {
    /// The multiplications and additions of all passes. As is usual, those with padding count.
    pub fn operations(&self) -> f64 {
        let taps =
            |axis: &Axis| (axis.output.min(axis.input.size.saturating_mul(axis.stride)) * axis.kernel.size) as f64;
        let counts = [2, self.passes.len(), self.batch, self.groups, self.input_channels, self.output_channels];
        counts.iter().map(|&count| count as f64).chain(self.axes.iter().map(taps)).product()
    }

    /// The result of `pass`, without any bias. `operands` are the input, the weights and the output's gradient.
    pub fn reference(&self, pass: Pass, operands: [&[f32]; 3]) -> Vec<Sum> {
        let [result, first, second] = match pass {
            Pass::Input => [0, 1, 2],
            Pass::Weights => [1, 0, 2],
            _ => [2, 0, 1],
        };
        let mut sums = vec![Sum::default(); self.shapes[result].iter().product()];
        if self.shapes.iter().any(|shape| shape.contains(&0)) {
            return sums;
        }
        let products: Vec<_> = self.axes.iter().map(Axis::products).collect();
        let fields = self.shapes.each_ref().map(|shape| shape[2..].iter().product::<usize>());
        for pixel in 0..fields[2] {
            let mut pairs = vec![[0, 0]];
            let mut inner = fields[2];
            for (axis, products) in self.axes.iter().zip(&products) {
                inner /= axis.output;
                let own = &products[pixel / inner % axis.output];
                pairs = pairs
                    .iter()
                    .flat_map(|[x, w]| {
                        own.iter().map(move |[i, k]| [x * axis.input.size + i, w * axis.kernel.size + k])
                    })
                    .collect();
            }
            for output in 0..self.batch * self.groups * self.output_channels {
                let group = output / self.output_channels;
                let filter = output % (self.groups * self.output_channels);
                for channel in 0..self.input_channels {
                    let [x, w] = [group * self.input_channels + channel, filter * self.input_channels + channel];
                    for pair in &pairs {
                        let at = [x * fields[0] + pair[0], w * fields[1] + pair[1], output * fields[2] + pixel];
                        sums[at[result]].add(operands[first][at[first]], operands[second][at[second]]);
                    }
                }
            }
        }
        sums
    }

    /// The channel of an element of the output.
    pub fn channel(&self, position: usize) -> usize {
        position / self.shapes[2][2..].iter().product::<usize>() % self.shapes[2][1]
    }
}
