//! Random numbers. Each place that draws some has a counter of its own, which starts from the seed.

use serde::{Deserialize, Serialize};

use tilewright_codelets::random;
use tilewright_runtime::{DType, Result, SetKind, fail};

use super::Operator;
use crate::graph::{Graph, Initial, Node, Role, Type, Value};
use crate::lower::{Lowering, read, write};

/// Takes the counter, and perhaps the replica's index.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Uniform;

impl Graph {
    /// `f32` numbers from 0 to below 1, which are new each time the open step runs.
    ///
    /// Each replica draws its own, unless they are `shared`.
    pub fn uniform(&mut self, shape: &[usize], shared: bool) -> Result<Value> {
        if self.current_block().is_none() {
            fail!(Graph, "random numbers can be drawn only in a step or a `#[program]`");
        }
        if let Some(scan) = self.scans.pop() {
            let all = self.uniform(&[&[scan.steps], shape].concat(), shared);
            self.scans.push(scan);
            return self.step_of(all?);
        }
        let name = format!("{}.counter", self.unused_name("random", "counter"));
        let counter = self.variable(&name, Type::new(DType::I64, &[]), Initial::Key, Role::Random)?;
        let keys = if shared { vec![counter] } else { vec![counter, self.replica_index()?] };
        let numbers = self.apply(Uniform, &keys, Type::new(DType::F32, shape))?;
        self.increment(counter).map(|()| numbers)
    }

    /// Adds one to an `i64` variable.
    pub fn increment(&mut self, counter: Value) -> Result {
        self.update(&[counter], &[counter], |builder, counter| vec![builder.successor(counter[0])])
    }
}

impl Operator for Uniform {
    fn name(&self) -> String {
        "random".into()
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let keys: Vec<_> = node.inputs.iter().map(|&key| read(lowering.view_of(key).whole())).collect();
        let order = lowering.preferred_order(node.outputs[0], &[]);
        let output = lowering.output(node.outputs[0], &order);
        let mut task = lowering.task(self.name(), SetKind::Compute);
        for (tile, elements) in lowering.machine.partition(&output.permuted(&order).shape, output.elements()) {
            task.add(
                tile,
                random::Uniform { first: elements.start, has_replica: keys.len() > 1 },
                [&[write(output.rows(&elements, 1))], &keys[..]].concat(),
            );
        }
        lowering.push(task);
        Ok(())
    }
}
