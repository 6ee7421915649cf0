//! Which results and sources make a patch.

use std::ops::Range;

use tilewright_codelets::gemm::winograd::{Form, MAX_POINTS, Square};

use crate::ops::conv::{Axis, ConvShape, Pass};

/// The pixels that a pass writes, or those that it reads. For the weights' gradient, the results are those of the forward pass.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Results,
    Sources,
}

/// The patches along one axis. With a dilation, those of a *band* interleave and cover consecutive results.
struct Along {
    count: usize,
    band: usize,
    /// For each [`Side`], the size of the axis.
    sizes: [usize; 2],
    /// For each [`Side`], the pixels of a patch.
    points: [usize; 2],
    /// Result `r` meets the source `first + sign * r` at its first tap, and each further tap is `step` on from that.
    first: isize,
    sign: isize,
    step: isize,
    /// The axis, if the sources are its input, whose padding may repeat some of them.
    padded: Option<Axis>,
}

impl Along {
    fn new(axis: &Axis, pass: Pass, results: usize) -> Option<Self> {
        let [first, sign, step] = axis.lattice()?;
        let (first, step) = if pass == Pass::Input { (-sign * first, -sign * step) } else { (first, step) };
        let padded = (pass != Pass::Input).then_some(*axis);
        let band = step.unsigned_abs();
        let sizes = sizes(axis, pass);
        let band_results = band * results;
        let count = sizes[0] / band_results * band + (sizes[0] % band_results).min(band);
        Some(Self { count, band, sizes, points: [results, results + axis.kernel - 1], first, sign, step, padded })
    }

    /// For an axis that the layer does not have.
    fn single() -> Self {
        Self { count: 1, band: 1, sizes: [1; 2], points: [1; 2], first: 0, sign: 1, step: 1, padded: None }
    }

    /// The position of the first point of one side of a patch, and the step to the next.
    fn lattice(&self, patch: usize, side: Side) -> (isize, isize) {
        let results = self.points[Side::Results as usize];
        // Two results share a patch if the second's taps are the first's, moved on by one.
        let partner = self.step * self.sign;
        let lowest = patch / self.band * self.band * results + patch % self.band;
        let result = lowest as isize - (results as isize - 1) * partner.min(0);
        match side {
            Side::Results => (result, partner),
            Side::Sources => (self.first + self.sign * result, self.step),
        }
    }

    /// Whether one side of a patch meets neither padding nor an end.
    fn is_inside(&self, patch: usize, side: Side) -> bool {
        let (start, step) = self.lattice(patch, side);
        let last = start + (self.points[side as usize] as isize - 1) * step;
        start.min(last) >= 0 && start.max(last) < self.sizes[side as usize] as isize
    }

    /// The positions of one side of a patch, where they exist.
    fn positions(&self, patch: usize, side: Side) -> [Option<usize>; MAX_POINTS] {
        let (start, step) = self.lattice(patch, side);
        std::array::from_fn(|point| {
            let position = start + point as isize * step;
            match usize::try_from(position) {
                _ if point >= self.points[side as usize] => None,
                Ok(position) if position < self.sizes[side as usize] => Some(position),
                _ => self.padded.as_ref().filter(|_| side == Side::Sources)?.repeated(position),
            }
        })
    }
}

fn sizes(axis: &Axis, pass: Pass) -> [usize; 2] {
    if pass == Pass::Input { [axis.input, axis.output] } else { [axis.output, axis.input] }
}

/// All patches of a pass, numbered line by line. Along the first of three axes, the sum is direct.
pub(super) struct Patches {
    lines: Along,
    columns: Along,
    /// For each slice of the results along that axis, the slice of the sources that each layer of the kernel meets.
    slices: Vec<Vec<Option<usize>>>,
    source_slices: usize,
    batch: usize,
}

impl Patches {
    pub(super) fn new(shape: &ConvShape, pass: Pass, form: Form) -> Option<Self> {
        let (depth, lines, columns) = match &shape.axes[..] {
            [lines] => (None, lines, None),
            [lines, columns] => (None, lines, Some(columns)),
            [depth, lines, columns] => (Some(depth), lines, Some(columns)),
            _ => return None,
        };
        let is_small = [Pass::Forward, Pass::Input]
            .iter()
            .all(|&pass| shape.batch.saturating_mul(shape.pixels(pass)) < Square::MISSING as usize);
        if !is_small || [lines.kernel, columns.map_or(1, |axis| axis.kernel)] != form.taps() {
            return None;
        }
        let [slice_count, source_slices] = depth.map_or([1; 2], |axis| sizes(axis, pass));
        let mut slices = vec![depth.map_or(vec![Some(0)], |axis| vec![None; axis.kernel]); slice_count];
        for (axis, output) in depth.iter().flat_map(|axis| (0..axis.output).map(move |output| (axis, output))) {
            for (layer, input) in axis.taps(output) {
                let [result, source] = if pass == Pass::Input { [input, output] } else { [output, input] };
                slices[result][layer] = Some(source);
            }
        }
        Some(Self {
            lines: Along::new(lines, pass, form.results()[0])?,
            columns: columns.map_or(Some(Along::single()), |axis| Along::new(axis, pass, form.results()[1]))?,
            slices,
            source_slices,
            batch: shape.batch,
        })
    }

    pub(super) fn count(&self) -> usize {
        self.bands()[0] * self.lines.count * self.columns.count
    }

    /// The kernel's size along the first of three axes.
    pub(super) fn layers(&self) -> usize {
        self.slices.first().map_or(1, Vec::len)
    }

    /// The slices of all images, and the bands of each. No two bands' results interleave.
    pub(super) fn bands(&self) -> [usize; 2] {
        [self.batch * self.slices.len(), self.lines.count.div_ceil(self.lines.band)]
    }

    pub(super) fn of_bands(&self, bands: &Range<usize>) -> Range<usize> {
        let Self { lines, columns, .. } = self;
        let each = self.bands()[1];
        let start = |band: usize| (band / each * lines.count + band % each * lines.band) * columns.count;
        start(bands.start)..start(bands.end)
    }

    /// What runs of patches have in common whose squares are the same. A run that meets the first or last line has none.
    pub(super) fn pattern(&self, patches: &Range<usize>) -> Option<[usize; 2]> {
        let Self { lines, columns, .. } = self;
        let [first, last] = [patches.start, patches.end - 1].map(|patch| patch / columns.count);
        let is_whole = |line: usize, side: Side| lines.is_inside(line % lines.count, side);
        let is_inside =
            [first, last].iter().all(|&line| is_whole(line, Side::Sources) && is_whole(line, Side::Results));
        let phase = first % lines.count % lines.band * columns.count + patches.start % columns.count;
        (is_inside && self.slices.len() == 1 && self.layers() == 1 && first / lines.count == last / lines.count)
            .then_some([phase, patches.len()])
    }

    /// The squares of one side of some patches, and the range of pixels that they cover. They count from its start.
    /// Sources have a square for each layer.
    pub(super) fn squares(&self, patches: &Range<usize>, side: Side) -> (Vec<Square>, Range<usize>) {
        let Self { lines, columns, .. } = self;
        let mut squares = Vec::with_capacity(patches.len() * if side == Side::Sources { self.layers() } else { 1 });
        let height = lines.sizes[side as usize];
        let width = columns.sizes[side as usize];
        let stored = |index: Option<usize>| index.map_or(Square::MISSING, |index| index as u32);
        for patch in patches.clone() {
            let line = patch / columns.count;
            let slice = line / lines.count;
            let own_lines = lines.positions(line % lines.count, side);
            let own_columns = columns.positions(patch % columns.count, side);
            let square = |slice: Option<usize>| Square {
                lines: own_lines
                    .map(|line| stored(slice.zip(line).map(|(slice, line)| (slice * height + line) * width))),
                columns: own_columns.map(stored),
            };
            let first = slice / self.slices.len() * self.source_slices;
            let sources = &self.slices[slice % self.slices.len()];
            match side {
                Side::Results => squares.push(square(Some(slice))),
                Side::Sources => {
                    squares.extend(sources.iter().map(|source| square(source.map(|source| first + source))))
                }
            }
        }
        let starts = || squares.iter().flat_map(|square| square.lines).filter(|&line| line != Square::MISSING);
        let Some((first, last)) = starts().min().zip(starts().max()) else { return (squares, 0..0) };
        let present = squares.iter_mut().flat_map(|square| &mut square.lines).filter(|line| **line != Square::MISSING);
        present.for_each(|line| *line -= first);
        (squares, first as usize..last as usize + width)
    }
}
