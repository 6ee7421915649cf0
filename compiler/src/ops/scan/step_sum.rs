//! The gradient of weights that every step of a scan multiplies by: one product for each step, summed.
//!
//! A [long sum](long_sum) is cut into spans of whole steps, and a short one is a single span. The spans depend on the
//! whole scan, and a shard resumes what the last one left, so shards change no bit. Each takes up to three products:
//!
//! ```text
//! spans    |-------|-------|-------|-------|----|
//! a shard       |--|---------------|---|
//!               head    middle      tail
//! ```

use std::ops::Range;

use tilewright_codelets::expr::Binary;
use tilewright_codelets::long_sum;
use tilewright_runtime::{DType, Result};

use crate::graph::{Graph, Type, Value};
use crate::ops::matmul::{Matmul, Steps};

/// Shorter spans would cost time and code, and gain little.
const MIN_SPAN_TERMS: usize = 2048;

/// The sum of `leftᵀ · right` over the steps so far.
pub(super) struct StepSum {
    round: DType,
    /// The steps of the whole scan, and whether they come from the last to the first.
    steps: usize,
    is_backwards: bool,
    /// How many steps have been added.
    done: usize,
    /// The sum of the finished spans.
    finished: Option<Value>,
    /// The accumulator of a span that a shard has left unfinished.
    open: Option<Value>,
}

impl StepSum {
    pub fn new(round: DType, steps: usize, is_backwards: bool) -> Self {
        Self { round, steps, is_backwards, done: 0, finished: None, open: None }
    }

    /// Adds the steps of the next shard. Both sides are `[steps, rows, columns]`.
    pub fn add(&mut self, graph: &mut Graph, sides: [Value; 2]) -> Result {
        let count = graph.shape(sides[0])[0];
        let rows = graph.shape(sides[0])[1];
        let terms = self.steps * rows;
        let is_long = long_sum::is_long(terms);
        // The total is an `f32` too, so it is best to have as many spans as each has terms.
        let span = if is_long { terms.isqrt().max(MIN_SPAN_TERMS).div_ceil(rows) } else { self.steps.max(1) };
        let start = self.done;
        let end = self.done + count;
        let head_end = start.next_multiple_of(span).min(end);
        let middle_end = if end == self.steps { end } else { (end / span * span).max(head_end) };
        self.done = end;

        if head_end > start {
            let sum = self.product(graph, sides, 0..head_end - start, self.open, None)?;
            self.open = Some(sum);
            if head_end.is_multiple_of(span) || head_end == self.steps {
                self.open = None;
                self.finished = Some(self.finished.map_or(Ok(sum), |total| graph.binary(Binary::Add, total, sum))?);
            }
        }
        // A scan without steps still needs its zeros.
        if middle_end > head_end || self.steps == 0 {
            let middle = head_end - start..middle_end - start;
            self.finished = Some(self.product(graph, sides, middle, self.finished, is_long.then_some(span * rows))?);
        }
        if end > middle_end {
            self.open = Some(self.product(graph, sides, middle_end - start..count, None, None)?);
        }
        Ok(())
    }

    /// `earlier`, with some steps of a shard added. Those count in the order in which they are summed.
    fn product(
        &self,
        graph: &mut Graph,
        [left, right]: [Value; 2],
        steps: Range<usize>,
        earlier: Option<Value>,
        span_terms: Option<usize>,
    ) -> Result<Value> {
        let count = graph.shape(left)[0];
        let steps = if self.is_backwards { count - steps.end..count - steps.start } else { steps };
        let over_steps = Steps { terms: graph.shape(left)[1], is_backwards: self.is_backwards, span_terms };
        let ty = Type::new(DType::F32, &[graph.shape(left)[2], graph.shape(right)[2]]);
        let left = graph.slice(left, 0, steps.clone()).and_then(|left| graph.as_rows(left))?;
        let right = graph.slice(right, 0, steps).and_then(|right| graph.as_rows(right))?;
        let inputs: Vec<Value> = [graph.transpose(left)?, right].into_iter().chain(earlier).collect();
        graph.apply(Matmul { round: self.round, over_steps: Some(over_steps) }, &inputs, ty)
    }

    /// The sum, once every shard has been added.
    pub fn total(&self) -> Value {
        self.finished.expect("the last shard finishes a span")
    }
}
