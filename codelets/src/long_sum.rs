//! When a sum is too long for one `f32` accumulator, and how it is then cut.
//!
//! Each addition rounds to the precision of the sum so far, so the error of one accumulator grows with the number of
//! its terms: to 2e-3 for 4,000,000 positive ones. A long sum is therefore cut into *spans*, which are each summed from
//! zero and then added up. Only a sum's length decides the spans, so its bits do not depend on tiles or threads.

/// The steps of one span. A step adds one term, or one pair of bf16, to each lane of an accumulator.
pub const SPAN_STEPS: usize = 512;

/// The most steps that a product sums in one piece. The layers of most networks stay below it, and pay nothing.
pub const MAX_UNCUT_STEPS: usize = 16 * SPAN_STEPS;

/// Whether a product's sums of so many steps are cut into spans.
pub const fn is_long(steps: usize) -> bool {
    steps > MAX_UNCUT_STEPS
}

/// How a product cuts its sums.
#[derive(Clone, Copy, Debug)]
pub struct Spans {
    /// The steps of each span but the last.
    pub steps: usize,
    /// Whether the total is an `f32`, so that another product can go on from it with the same bits. Otherwise it is
    /// an `f64`.
    pub is_resumable: bool,
}

impl Spans {
    /// For sums of so many steps, if those are long.
    pub fn of(steps: usize) -> Option<Self> {
        is_long(steps).then_some(Self { steps: SPAN_STEPS, is_resumable: false })
    }
}
