//! Programs that are traced and compiled again for each size of their data.
//!
//! Such a program is in the session's graph at its first size, and that one lends its tensors to all the others: their
//! variables are found by name, and what they transfer by position. So the host sees one program, whatever size ran.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tilewright_compiler::{Graph, Value};
use tilewright_runtime::{Error, ErrorKind, Executable, Result, Step, fail};

use super::plan::Plan;
use super::{DataList, Session, staging};
use crate::{Compiled, Program};

/// The sizes of a program's dimensions, and zeros after those.
pub type DimSizes = [usize; 6];

/// A program for any size.
pub trait Resizable {
    /// The sizes at which it is in the session's graph.
    fn first_sizes(&self) -> DimSizes;

    /// The sizes to run it at, for this data. It must not allocate, unless it fails.
    fn sizes(&self, data: DataList<'_>) -> Result<DimSizes>;

    /// A graph whose only program is this one, at these sizes.
    fn trace(&self, sizes: DimSizes) -> Result<Graph>;
}

pub(super) struct SizedPlan {
    /// The position of the program in the session's graph.
    pub program: usize,
    sizes: DimSizes,
    pub renaming: Renaming,
    /// The cache hands out shared references, but only its session ever takes this lock.
    plan: Mutex<Plan>,
}

impl SizedPlan {
    pub fn lock(&self) -> MutexGuard<'_, Plan> {
        self.plan.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// What the transfers of a plan stand for in the session's own executable. An empty one changes nothing.
#[derive(Default)]
pub(super) struct Renaming {
    /// Each as the plan's value, and the session's.
    values: Vec<[Value; 2]>,
    collectives: Vec<[usize; 2]>,
}

impl Renaming {
    pub fn in_session(&self, value: Value) -> Value {
        self.values.iter().find(|[own, _]| *own == value).map_or(value, |[_, other]| *other)
    }

    pub fn in_plan(&self, value: Value) -> Value {
        self.values.iter().find(|[_, other]| *other == value).map_or(value, |[own, _]| *own)
    }

    pub fn collective(&self, index: usize) -> usize {
        self.collectives.iter().find(|[own, _]| *own == index).map_or(index, |[_, other]| *other)
    }

    /// Pairs the transfers of `sized` with those of the session's `program`, or says how the two differ.
    fn new(sized: &Compiled, first: &Compiled, program: usize) -> Result<Self, &'static str> {
        let [own, other] = [transfers(sized, 0), transfers(first, program)];
        let kinds = |compiled: &Compiled, values: &[Vec<Value>]| {
            Vec::from_iter(
                values.iter().map(|list| Vec::from_iter(list.iter().map(|&value| compiled.graph().dtype(value)))),
            )
        };
        let functions =
            |compiled: &Compiled, index| Vec::from_iter(compiled.host_calls(index).map(|call| call.name.clone()));
        if kinds(sized, &own) != kinds(first, &other) || functions(sized, 0) != functions(first, program) {
            return Err("it uploads, downloads or calls other things than at its first size");
        }
        let values = own.concat().into_iter().zip(other.concat()).map(<[Value; 2]>::from).collect();

        let executables = [sized, first].map(|compiled| &*compiled.code().executable);
        let [own, other] = [collectives(executables[0], 0), collectives(executables[1], program)];
        let describe = |executable: &Executable, indices: &[usize]| {
            let collectives = indices.iter().map(|&index| executable.collectives[index]);
            Vec::from_iter(collectives.map(|own| (own.pattern, executable.buffers[own.from.0].bytes)))
        };
        if describe(executables[0], &own) != describe(executables[1], &other) {
            return Err("what it exchanges with other replicas depends on its sizes");
        }
        Ok(Self { values, collectives: own.into_iter().zip(other).map(<[usize; 2]>::from).collect() })
    }
}

/// A program's inputs, its outputs, and the arguments and the results of each of its host functions.
fn transfers(compiled: &Compiled, program: usize) -> Vec<Vec<Value>> {
    let signature = compiled.signature(program);
    let ports = [signature.inputs, signature.outputs].map(|ports| ports.iter().map(|port| port.value).collect());
    let calls = compiled.host_calls(program).flat_map(|call| [call.arguments.clone(), call.results.clone()]);
    ports.into_iter().chain(calls).collect()
}

/// The collectives that a program starts, in order.
fn collectives(executable: &Executable, program: usize) -> Vec<usize> {
    let mut indices = Vec::new();
    executable.programs[program].body.visit(&mut |step| {
        if let &Step::Start(index) = step {
            indices.push(index);
        }
    });
    indices
}

impl Session {
    /// Plans a program whose sizes need no data, unless that has been done. A run at them then allocates nothing.
    pub fn warm(&mut self, program: &Program, resizable: &dyn Resizable) -> Result {
        self.check_known(program)?;
        self.plan_for(program, resizable, resizable.sizes(&|_| {})?).map(drop)
    }

    /// How many plans for other sizes than the first ones it keeps now.
    pub fn plan_count(&self) -> usize {
        self.sized.plans().len()
    }

    /// `None` if these are the sizes at which the program is in the session's own executable.
    pub(super) fn plan_for(
        &mut self,
        program: &Program,
        resizable: &dyn Resizable,
        sizes: DimSizes,
    ) -> Result<Option<Arc<SizedPlan>>> {
        if sizes == resizable.first_sizes() {
            return Ok(None);
        }
        let program = program.index();
        if let Some(known) = self.sized.find(|plan| (plan.program, plan.sizes) == (program, sizes)) {
            return Ok(Some(known));
        }
        let (plan, renaming) = self.make_plan(program, resizable.trace(sizes)?)?;
        let bytes = plan.linked.bytes() + plan.compiled.graph().description_bytes();
        Ok(Some(self.sized.insert(SizedPlan { program, sizes, renaming, plan: plan.into() }, bytes)))
    }

    fn make_plan(&mut self, program: usize, graph: Graph) -> Result<(Plan, Renaming)> {
        let first = &self.plan.compiled;
        let name = &first.graph().programs()[program].0;
        let refusal = |cause: &str| Error::new(ErrorKind::Graph, format!("`{name}` cannot change its size: {cause}"));
        let pairs = first.pair_variables(&graph)?;
        let mut variables = vec![None; graph.values().len()];
        pairs.iter().for_each(|&[own, known]| variables[own.0] = Some(known));
        let compiled = first.at_another_size(graph, &pairs)?.without_weights();
        let info = &compiled.code().programs[0];
        if let Some(&value) = info.needs.first() {
            return Err(refusal(&format!("it needs {} from an earlier run", compiled.graph().describe(value))));
        }
        let renaming = Renaming::new(&compiled, first, program).map_err(refusal)?;
        staging::check_room(&compiled)?;
        let mut plan = Plan::new(compiled, &self.common.engine, |variable| match variables[variable.0] {
            Some(known) => Ok(known),
            None => fail!(Internal, "tensor {} is not a variable", variable.0),
        })?;
        let assigned = &first.code().programs[program].assigns;
        if let Some(&other) = plan.assigns[0].iter().find(|variable| !assigned.contains(variable)) {
            let other = first.graph().describe(other);
            return Err(refusal(&format!("it then assigns {other}, which it does not at its first size")));
        }
        self.copies.reserve(&plan.compiled, &renaming)?;
        if self.missing.is_empty() {
            plan.link(&mut self.common, &mut self.sized_arena)?;
        }
        Ok((plan, renaming))
    }
}
