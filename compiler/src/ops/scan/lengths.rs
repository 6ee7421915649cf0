//! Sequences that end before the last step.

use crate::ops::Primitive;
use serde::{Deserialize, Serialize};
use tilewright_codelets::index;
use tilewright_runtime::{DType, Result, SetKind, fail};

use crate::graph::{Graph, Node, Type, Value};
use crate::lower::{Lowering, read, write};
use crate::ops::{Operator, index::IndexCheck};

/// Gives, for each step and row, whether the step is within the row's length.
#[derive(Debug, Serialize, Deserialize)]
pub struct LiveSteps(IndexCheck);

impl Graph {
    pub(super) fn live_steps(&mut self, lengths: Value, steps: usize) -> Result<Value> {
        let check = self.index_check("scan", lengths, "steps")?;
        let &[rows] = self.shape(lengths) else {
            fail!(Graph, "there must be one length for each row, but the lengths are {:?}", self.shape(lengths));
        };
        self.apply(LiveSteps(check), &[lengths], Type::new(DType::Bool, &[steps, rows]))
    }

    /// What the body gets in place of padding: each row's first step, or zeros if it has none. Real data is the
    /// least likely to upset an operation that [`Padding`](super::Padding) cannot mask.
    pub(super) fn stand_in(&mut self, live: Value, sequence: Value) -> Result<Value> {
        let [live, first] = [live, sequence].map(|all| {
            let shape = self.shape(all)[1..].to_vec();
            let first = self.slice(all, 0, 0..1)?;
            self.reshape(first, &shape)
        });
        let first = self.detach(first?)?;
        self.where_live(Some(live?), first, None)
    }

    /// Shapes the vector `live` so that it broadcasts along `axis` of a tensor of this rank.
    pub(super) fn live_along(&mut self, live: Value, rank: usize, axis: usize) -> Result<Value> {
        self.unsqueeze(live, &(1..rank - axis).collect::<Vec<_>>())
    }

    /// `value` in the rows that are live, and elsewhere `otherwise` or zeros.
    pub(super) fn where_live(&mut self, live: Option<Value>, value: Value, otherwise: Option<Value>) -> Result<Value> {
        let Some(live) = live else { return Ok(value) };
        let Type { dtype, shape } = self.ty(value).clone();
        if !shape.starts_with(self.shape(live)) {
            let rows = self.shape(live)[0];
            fail!(
                Graph,
                "there are lengths for {rows} rows, but a state, or a step of a sequence or an output, is {shape:?}"
            );
        }
        let live = self.live_along(live, shape.len(), 0)?;
        let otherwise = otherwise.map_or_else(|| self.zeros(dtype, &[]), Ok)?;
        self.select(live, value, otherwise)
    }
}

impl Operator for LiveSteps {
    fn name(&self) -> String {
        "lengths".into()
    }

    fn primitive(&self) -> Option<Primitive<'_>> {
        Some(Primitive::LiveSteps)
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let lengths = lowering.dense_row_major(node.inputs[0]);
        let live = lowering.output_row_major(node.outputs[0]);
        let mut task = lowering.task(self.name(), SetKind::Compute).fallible();
        task.add(
            0,
            index::LiveSteps(self.0.indices(live.shape[0], 0)),
            vec![read(lengths.whole()), write(live.whole())],
        );
        lowering.push(task);
        Ok(())
    }
}
