//! Pooling.

use tilewright_codelets::reduce::Reduction;
use tilewright_compiler::ops::conv::Window;

use super::conv::{Sliding, auto_pad, convolve, per_axis};
use super::index::gather_elements;
use super::prelude::*;
use super::reduce::{extreme, p_norm};
use super::scatter::scatter;

table! {
    n;
    "GlobalAveragePool" => global(n, |x, axes| x.mean(axes)),
    "GlobalMaxPool" => global(n, |x, axes| extreme(x, Reduction::Max, axes)),
    "GlobalLpPool" => global(n, |x, axes| p_norm(x.widened()?, n.count("p", Some(2))?, |powers| powers.sum(axes))),
    "MaxPool" => Pool::new(n)?.largest(n),
    "AveragePool" => Pool::new(n)?.mean(n.flag("count_include_pad", false)?),
    "LpPool" => Pool::new(n).and_then(|pool| p_norm(pool.x.float()?.widened()?, n.count("p", Some(2))?, |powers| pool.sums(powers))?.cast(pool.x.dtype())),
    "MaxUnpool" => unpool(n),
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
    /// Each with its number of windows.
    axes: Vec<(Sliding, usize)>,
}

impl<'a> Pool<'a> {
    fn new(n: &Node<'a>) -> Result<Self> {
        let (x, rounds_up) = (n.input(0)?.numeric()?, n.flag("ceil_mode", false)? && auto_pad(n)? == "NOTSET");
        let counted = |axis: Sliding| {
            if !rounds_up {
                return Ok((axis, axis.room()? / axis.stride + 1));
            }
            let count = Sliding { size: axis.size + axis.stride - 1, ..axis }.room()? / axis.stride + 1;
            // The last window must start before the padding at the end.
            Ok((axis, count - usize::from(axis.source(count - 1, 0) >= axis.size as i64)))
        };
        let pool = Self { x, axes: sliding(n, x)?.into_iter().map(counted).collect::<Result<_>>()? };
        limits::table(&pool.counts()).map(|_| pool)
    }

    fn counts(&self) -> Vec<usize> {
        self.axes.iter().map(|(_, count)| *count).collect()
    }

    fn kernel(&self) -> Vec<usize> {
        self.axes.iter().map(|(axis, _)| axis.kernel).collect()
    }

    /// They are padded at the end as far as the last window reaches.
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
        let ones = x.importer.full(DType::F32, &[&[x.size(1), 1], &self.kernel()[..]].concat(), 1.0)?;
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
        let taps = |&(axis, count): &(Sliding, usize)| {
            let [before, after] = axis.pads.map(|padding| if counts_padding { padding as i64 } else { 0 });
            let inside = |window| {
                (0..axis.kernel)
                    .filter(|&tap| (-before..axis.size as i64 + after).contains(&axis.source(window, tap)))
                    .count()
            };
            Vec::from_iter((0..count).map(inside))
        };
        let taps: Vec<Vec<usize>> = self.axes.iter().map(taps).collect();
        let is_even = taps.iter().all(|taps| !taps.is_empty() && taps.iter().all(|count| *count == taps[0]));
        let divisors = self.x.importer.table(&if is_even { Vec::new() } else { self.counts() }, |pixel| {
            taps.iter()
                .rfold((pixel, 1.0), |(rest, total), taps| (rest / taps.len(), total * taps[rest % taps.len()] as f32))
                .1
        })?;
        map([self.sums(self.x)?, divisors], self.x.dtype(), |[sum, count]| sum / count)
    }

    fn largest(&self, n: &Node<'a>) -> Result<Vec<Tensor<'a>>> {
        let (x, kernel, windows) = (self.x, self.kernel(), self.windows());
        let has_kernel = is_common_float(x.dtype())
            && windows
                .iter()
                .zip(&kernel)
                .all(|(window, size)| window.input.padding.iter().all(|padding| padding < size));
        if has_kernel && !n.gives(1) {
            return Ok(vec![self.trimmed(x.then(|graph, x| graph.max_pool(x, &kernel, &windows))?)?]);
        }
        let (all, last) = (self.unfolded(x)?, x.rank());
        let winners = all.then(|graph, all| graph.arg_extreme(all, last, false))?.unsqueeze(last)?;
        let (mut shape, mut order) = (x.shape(), Vec::from_iter(0..last));
        if n.flag("storage_order", false)? {
            shape[2..].reverse();
            order[2..].reverse();
        }
        let positions = self.unfolded(x.importer.table(&shape, |position| position as i64)?.permute(&order)?)?;
        [all, positions].into_iter().map(|all| gather_elements(all, last, winners)?.at(last, 0)).collect()
    }

    /// With the elements of each window along a last axis. In place of padding, the window's first element repeats.
    fn unfolded(&self, mut x: Tensor<'a>) -> Result<Tensor<'a>> {
        let rank = x.rank();
        for (index, &(axis, count)) in (2..).zip(&self.axes) {
            let inside =
                |window, tap| usize::try_from(axis.source(window, tap)).ok().filter(|&source| source < axis.size);
            let Some(firsts) = (0..count)
                .map(|window| (0..axis.kernel).find_map(|tap| inside(window, tap)))
                .collect::<Option<Vec<_>>>()
            else {
                fail!(Graph, "with the padding {:?}, a window along axis {index} meets no element", axis.pads);
            };
            let source = |position: usize| {
                inside(position / axis.kernel, position % axis.kernel).unwrap_or(firsts[position / axis.kernel])
            };
            x = x
                .take(index, count * axis.kernel, source)?
                .regroup(index..index + 1, &[count, axis.kernel])?
                .move_axis(index + 1, x.rank())?;
        }
        x.merge(rank..x.rank())
    }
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
