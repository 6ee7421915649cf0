//! Pooling.

use std::ops::Range;

use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::conv::Window;

use super::conv::{Sliding, auto_pad, convolve, per_axis};
use super::index::gather_elements;
use super::integer::dequantised_conv;
use super::prelude::*;
use super::product::summed_as;
use super::reduce::{extreme, p_norm};
use super::scatter::scatter;
use crate::import::quantised::Affine;

table! {
    n;
    "GlobalAveragePool" => global(n, |x, axes| x.mean(axes)),
    "GlobalMaxPool" => global(n, |x, axes| extreme(x, Reduction::Max, axes)),
    "GlobalLpPool" => global(n, |x, axes| p_norm(x.widened()?, n.count("p", Some(2))?, |powers| powers.sum(axes))),
    "MaxPool" => Pool::new(n)?.largest(n),
    "AveragePool" => Pool::new(n)?.mean(n.flag("count_include_pad", false)?),
    "LpPool" => lp_pool(n),
    "MaxUnpool" => unpool(n),
}

fn lp_pool<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let pool = Pool::new(n)?;
    let norms = p_norm(pool.x.float()?.widened()?, n.count("p", Some(2))?, |powers| pool.sums(powers))?;
    norms.cast(pool.x.dtype())
}

fn global<'a>(n: &Node<'a>, reduce: impl FnOnce(Tensor<'a>, &[usize]) -> Result<Tensor<'a>>) -> Result<Tensor<'a>> {
    let x = n.input(0)?.float()?.at_least(2)?;
    reduce(x, &Vec::from_iter(2..x.rank()))?.cast(x.dtype())
}

fn sliding(n: &Node<'_>, x: Tensor<'_>) -> Result<Vec<Sliding>> {
    n.ints("kernel_shape")?.ok_or_else(|| missing("kernel_shape"))?;
    Sliding::all(n, &x.at_least(3)?.shape()[2..], &per_axis(n, "kernel_shape", x.rank() - 2, 1)?)
}

struct Pool<'a> {
    x: Tensor<'a>,
    /// The spatial axes, each with its number of windows.
    axes: Vec<(Sliding, usize)>,
}

impl<'a> Pool<'a> {
    fn new(n: &Node<'a>) -> Result<Self> {
        let x = n.input(0)?.numeric()?;
        let rounds_up = n.flag("ceil_mode", false)? && auto_pad(n)? == "NOTSET";
        let counted = |axis: Sliding| {
            if !rounds_up {
                return Ok((axis, axis.room()? / axis.stride + 1));
            }
            let count = Sliding { size: axis.size + axis.stride - 1, ..axis }.room()? / axis.stride + 1;
            // The last window must start before the padding at the end.
            Ok((axis, count - usize::from(axis.source(count - 1, 0) >= axis.size as i64)))
        };
        let pool = Self { x, axes: sliding(n, x)?.into_iter().map(counted).collect::<Result<_>>()? };
        limits::check_shape(&pool.counts()).map(|()| pool)
    }

    fn counts(&self) -> Vec<usize> {
        self.axes.iter().map(|(_, count)| *count).collect()
    }

    fn kernel(&self) -> Vec<usize> {
        self.axes.iter().map(|(axis, _)| axis.kernel).collect()
    }

    /// The window of each axis, with enough padding at the end for the last position that `ceil_mode` adds.
    fn windows(&self) -> Vec<Window> {
        let window = |&(axis, count): &(Sliding, usize)| {
            let beyond = (axis.source(count.saturating_sub(1), axis.kernel - 1) + 1 - axis.size as i64).max(0) as usize;
            Sliding { pads: [axis.pads[0], beyond.max(axis.pads[1])], ..axis }.window()
        };
        self.axes.iter().map(window).collect()
    }

    fn trimmed(&self, pooled: Tensor<'a>) -> Result<Tensor<'a>> {
        (2..).zip(self.counts()).try_fold(pooled, |pooled, (axis, count)| pooled.slice(axis, 0..count))
    }

    fn sums(&self, x: Tensor<'a>) -> Result<Tensor<'a>> {
        let shape = [&[x.size(1), 1], &self.kernel()[..]].concat();
        if x.affine().is_some() {
            let ones = Affine::whole(x.importer.full(DType::I8, &shape, 1.0)?, x.importer.table(&[], |_| 1f32)?, None)?;
            if let Some(sums) = dequantised_conv([x, ones.floats(DType::F32)?], None, x.size(1), &self.windows())? {
                return self.trimmed(sums);
            }
        }
        let ones = x.importer.full(summed_as(x.dtype()), &shape, 1.0)?;
        self.trimmed(convolve(x, ones, x.size(1), &self.windows(), DType::F32, None)?)
    }

    fn mean(&self, counts_padding: bool) -> Result<Tensor<'a>> {
        // Taps beyond the padding count in ONNX's reference, and not in PyTorch, whose exporters write this case. That has
        // no dilations, so with them nothing says what is meant.
        let overhangs =
            self.windows().iter().zip(&self.axes).any(|(window, (axis, _))| window.input.padding != axis.pads);
        if counts_padding && overhangs && self.axes.iter().any(|(axis, _)| axis.dilation > 1) {
            fail!(
                Graph,
                "with dilations, `ceil_mode` and `count_include_pad`, runtimes disagree on the last window's divisor"
            );
        }
        let divisors = self.divisors(counts_padding)?;
        map([self.sums(self.x.float()?)?, divisors], self.x.dtype(), |[sum, count]| sum / count)
    }

    /// How many taps count in each window, as a scalar if all of them always do. Only the edges of an axis take a table.
    fn divisors(&self, counts_padding: bool) -> Result<Tensor<'a>> {
        let importer = self.x.importer;
        let bounds = |axis: Sliding| {
            let [before, after] = axis.pads.map(|padding| if counts_padding { padding as i64 } else { 0 });
            -before..axis.size as i64 + after
        };
        if self.axes.iter().all(|&(axis, count)| axis.windows_within(count, bounds(axis)).len() == count) {
            return importer.table(&[], |_| limits::product(&self.kernel()) as f32);
        }
        let mut divisors = importer.full(DType::F32, &[], 1.0)?;
        for (index, &(axis, count)) in (2..).zip(&self.axes) {
            let edge = |windows: Range<usize>| {
                let taps = |window: usize| axis.taps_within(windows.start + window, bounds(axis)).len() as f32;
                importer.table(&[windows.len()], taps)
            };
            let whole = axis.windows_within(count, bounds(axis));
            let middle = importer.full(DType::F32, &[whole.len()], axis.kernel as f64)?;
            let taps = importer.concat(&[edge(0..whole.start)?, middle, edge(whole.end..count)?], 0)?;
            divisors = divisors.zip(taps.along(index, self.x.rank())?, |product, taps| product * taps)?;
        }
        // The view keeps the product from being fused with the division, so that it is computed only once.
        divisors.unsqueeze(0)
    }

    /// Whether every window has an element that is not padding.
    fn meets_data(&self) -> bool {
        self.axes.iter().all(|(axis, _)| axis.dilation == 1 || axis.pads == [0, 0])
    }

    fn largest(&self, n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
        let x = self.x;
        let kernel = self.kernel();
        let windows = self.windows();
        let has_kernel = (is_common_float(x.dtype()) || x.dtype() == DType::U8 && self.meets_data())
            && windows
                .iter()
                .zip(&kernel)
                .all(|(window, size)| window.input.padding.iter().all(|padding| padding < size));
        if has_kernel && !n.gives(1) {
            return Ok(vec![self.trimmed(x.then(|graph, x| graph.max_pool(x, &kernel, &windows))?)?]);
        }
        let last = x.rank();
        let all = self.unfolded(x)?;
        let winners = all.then(|graph, all| graph.arg_extreme(all, last, false))?.cast(DType::I64)?;
        let maxima = gather_elements(all, last, winners.unsqueeze(last)?)?.at(last, 0)?;
        Ok(vec![maxima, self.positions(winners, n.flag("storage_order", false)?)?])
    }

    /// Gathers the elements of each window along a new last axis.
    fn unfolded(&self, mut x: Tensor<'a>) -> Result<Tensor<'a>> {
        let rank = x.rank();
        for (index, &(axis, count)) in (2..).zip(&self.axes) {
            let data = 0..axis.size as i64;
            let whole = axis.windows_within(count, data.clone());
            let mut edges = (0..whole.start).chain(whole.end..count);
            if edges.any(|window| axis.taps_within(window, data.clone()).is_empty()) {
                fail!(Graph, "with the padding {:?}, a window along axis {index} meets no element", axis.pads);
            }
            let sources = sources(axis, x.importer.iota(count, 1)?, x.importer.iota(axis.kernel, 0)?)?;
            x = x.gather(index, sources)?.move_axis(index + 1, x.rank())?;
        }
        x.merge(rank..x.rank())
    }

    /// The position in the whole input of the tap that `winners` names in each window.
    fn positions(&self, winners: Tensor<'a>, is_column_major: bool) -> Result<Tensor<'a>> {
        let importer = self.x.importer;
        let shape = self.x.shape();
        let kernel = self.kernel();
        let rank = self.axes.len();
        let images = importer.iota(shape[0], rank + 1)?;
        let mut positions =
            images.zip(importer.iota(shape[1], rank)?, |image, channel| image * shape[1] as f64 + channel)?;
        let mut order = Vec::from_iter(0..rank);
        if is_column_major {
            order.reverse();
        }
        for index in order {
            let (axis, count) = self.axes[index];
            let inner_taps = limits::product(&kernel[index + 1..]) as f64;
            let taps = winners.map(|winner| (winner / inner_taps).remainder(axis.kernel as f64))?;
            let sources = sources(axis, importer.iota(count, rank - 1 - index)?, taps)?;
            positions = positions.zip(sources, |position, source| position * axis.size as f64 + source)?;
        }
        Ok(positions)
    }
}

/// The position along an axis that each tap of each window meets. In place of padding, its first element repeats.
fn sources<'a>(axis: Sliding, windows: Tensor<'a>, taps: Tensor<'a>) -> Result<Tensor<'a>> {
    windows.zip(taps, |window, tap| {
        let start = window * axis.stride as f64 - axis.pads[0] as f64;
        let first = start.lt(0.0).select(start.modulo(axis.dilation as f64), start);
        let source = start + tap * axis.dilation as f64;
        (source.ge(0.0) & source.lt(axis.size as f64)).select(source, first)
    })
}

fn unpool<'a>(n: &Node<'a>) -> Result<Tensor<'a>> {
    let x = n.input(0)?;
    let size = |axis: Sliding| {
        (axis.size.saturating_sub(1) * axis.stride + axis.kernel).saturating_sub(axis.pads[0] + axis.pads[1])
    };
    let own: Vec<usize> = sliding(n, x)?.into_iter().map(size).collect();
    let shape = match n.optional(2)? {
        Some(shape) => limits::sizes(&shape.shaped(&[x.rank()])?.integers()?)?,
        None => [&x.shape()[..2], &own].concat(),
    };
    scatter(n.importer.full(x.dtype(), &shape, 0.0)?, x.rank(), n.input(1)?.integer()?, x, "none")
}
