//! Which inputs of a stage may become constants, to decide a shape or a setting.
//!
//! A plan is cached under the elements of such inputs, and what follows from them is computed while planning. So they
//! must be few, and the work on them slight. Any other need for elements ends the stage, and the needed tensor is
//! then itself an input of the next.

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_compiler::{Contents, Graph, Origin, Value};
use tilewright_runtime::Result;

use super::{Importer, Tensor};

/// The most elements of a tensor in arithmetic that may decide. It is enough for shapes and pads.
const SMALL: usize = 8;

/// When an input may decide.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Decides {
    /// Only if it is itself the needed tensor. A loop's counter would otherwise ask for a plan in each step.
    Itself,
    /// Also through small arithmetic on integers and bools.
    ThroughArithmetic,
    /// Through any work, as the initializer does that it replaces.
    Always,
}

#[derive(Default)]
pub(super) struct Deciding {
    pub inputs: FxHashMap<Value, (Decides, Contents)>,
    /// The first value that the present node has made. A node with graphs has none, since those may hold any work.
    pub node_start: Option<usize>,
}

impl Deciding {
    /// The inputs that `needed` is computed from, if they may decide it.
    fn behind(&self, importer: &Importer, graph: &Graph, needed: Value) -> Option<Vec<Value>> {
        let mut folder = importer.folder.borrow_mut();
        let mut seen = FxHashSet::default();
        let mut pending = vec![needed];
        let mut inputs = Vec::new();
        let mut is_itself = self.node_start.is_some();
        let mut is_arithmetic = true;
        let mut is_fixed = true;
        while let Some(value) = pending.pop().filter(|_| is_itself || is_arithmetic || is_fixed) {
            if !seen.insert(value) || folder.is_constant(graph, value) {
                continue;
            }
            let ty = graph.ty(value);
            let is_own = self.node_start.is_some_and(|start| value.0 >= start);
            // An operator may cast the integers that it needs to floats.
            is_arithmetic &= ty.elements() <= SMALL && (is_own || !ty.dtype.is_float());
            if matches!(graph.values()[value.0].origin, Origin::Node(_)) {
                is_itself &= is_own;
                pending.extend(graph.operands(value));
            } else if importer.settings.offered.contains_key(&value) {
                is_itself = false;
                is_arithmetic = false;
            } else {
                let (decides, _) = self.inputs.get(&value)?;
                // A matrix of few integers is more likely a short text than a list of sizes.
                is_arithmetic &= *decides != Decides::Itself && ty.shape.len() <= 1;
                is_fixed &= *decides == Decides::Always;
                inputs.push(value);
            }
        }
        (is_itself || is_arithmetic || is_fixed).then_some(inputs)
    }
}

impl Importer {
    /// Whether this imports a stage of a predictor.
    pub fn is_stage(&self) -> bool {
        self.deciding.is_some()
    }
}

impl Tensor<'_> {
    /// Makes constants of the stage's inputs that this tensor is computed from, if they may decide it.
    pub(super) fn fix_deciding_inputs(self) -> Result {
        let Some(deciding) = self.importer.deciding.as_ref().filter(|_| !self.is_constant()) else { return Ok(()) };
        let graph = &mut *self.importer.graph.borrow_mut();
        for input in deciding.behind(self.importer, graph, self.value).unwrap_or_default() {
            self.importer.folder.borrow_mut().fix(graph, input, deciding.inputs[&input].1.clone())?;
        }
        Ok(())
    }
}
