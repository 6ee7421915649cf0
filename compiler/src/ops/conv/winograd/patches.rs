//! Which results and sources make a patch.

use crate::ops::conv::{Axis, Pass};

/// Along one axis, the results and the sources of a patch that exist.
pub(super) type Patch = ([Option<usize>; 2], [Option<usize>; 4]);

/// The patches along one axis.
pub(super) struct Patches {
    /// Those of a band cover consecutive results.
    pub(super) all: Vec<Patch>,
    pub(super) band: usize,
    pub(super) sizes: [usize; 2],
}

impl Patches {
    pub(super) fn new(axis: &Axis, pass: Pass) -> Option<Self> {
        let [first, sign, step] = axis.lattice().filter(|_| axis.kernel == 3)?;
        let (sizes, first, step) = match pass {
            Pass::Input => ([axis.input, axis.output], -sign * first, -sign * step),
            _ => ([axis.output, axis.input], first, step),
        };
        // Two results share a patch if the second's taps are the first's, moved on by one.
        let (band, partner) = (step.unsigned_abs(), step * sign);
        let within = |index: isize, size: usize| usize::try_from(index).ok().filter(|&index| index < size);
        let patch = |lower: usize| {
            let result = lower as isize - partner.min(0);
            (
                [0, 1].map(|next| within(result + next * partner, sizes[0])),
                [0, 1, 2, 3].map(|tap| within(first + sign * result + tap * step, sizes[1])),
            )
        };
        Some(Self {
            all: (0..sizes[0]).filter(|result| (result / band).is_multiple_of(2)).map(patch).collect(),
            band,
            sizes,
        })
    }
}
