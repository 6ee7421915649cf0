//! The programs of a compiled graph as a predictor.

use std::borrow::Cow;
use std::sync::Arc;

use tilewright_compiler::{Initial, Origin, Type};
use tilewright_runtime::{Result, fail};

use super::program::check_self_contained;
use super::{Call, Inputs, Outputs, PlanCache, Predictor, Servable, SharedProgram};
use crate::{Compiled, Data, DimSizes, Extent, Port, Program, Resizable, Session, listed};

/// The names of a request's inputs, with their shapes.
type Shapes<'a> = &'a dyn Fn(&str) -> Option<&'a [usize]>;

struct Programs {
    /// Its variables' first contents are those of every call.
    compiled: Compiled,
    /// Programs of fixed sizes that differ in those. With `resizable` there is one.
    candidates: Vec<Candidate>,
    resizable: Option<Box<dyn Resizable + Send + Sync>>,
    plans: PlanCache<(Choice, SharedProgram)>,
}

struct Candidate {
    index: usize,
    inputs: Vec<(String, Type)>,
}

/// Which program answers a request.
#[derive(Clone, Copy, PartialEq)]
enum Choice {
    /// By its index in the graph.
    Compiled(usize),
    Resized(DimSizes),
}

impl Compiled {
    /// The program of this name, for any number of threads. Each call starts from the variables' first contents.
    pub fn predictor(&self, program: &str) -> Result<Predictor> {
        self.clone().into_predictor(&[self.find_program(program)?], None)
    }

    fn into_predictor(
        self,
        programs: &[usize],
        resizable: Option<Box<dyn Resizable + Send + Sync>>,
    ) -> Result<Predictor> {
        let typed = |Port { name, value }| (name, self.graph().ty(value).clone());
        let candidate =
            |&index: &usize| Candidate { index, inputs: self.signature(index).inputs.into_iter().map(typed).collect() };
        let candidates: Vec<Candidate> = programs.iter().map(candidate).collect();
        let options = self.options().clone().tiles(self.tiles());
        let model = Programs { plans: PlanCache::new(&options), compiled: self, candidates, resizable };
        super::predictor(model, &options)
    }
}

impl Session {
    /// Some programs that differ in their sizes, or one that is `resizable`, for any number of threads. Each call starts
    /// from the variables as they are now.
    pub fn predictor(
        &self,
        programs: &[Program],
        resizable: Option<Box<dyn Resizable + Send + Sync>>,
    ) -> Result<Predictor> {
        for program in programs {
            self.check_known(program)?;
            check_self_contained(self.compiled(), program.index())?;
        }
        let mut compiled = self.compiled().clone();
        compiled.set_seed(self.seed());
        for variable in self.compiled().graph().variables(|_| true) {
            compiled.set_initial(variable, Initial::Bytes(self.snapshot_of(variable)?.shared()))?;
        }
        compiled.into_predictor(&Vec::from_iter(programs.iter().map(Program::index)), resizable)
    }
}

/// A shape, as the data from which a program's sizes are found.
struct ShapeOnly<'a>(&'a [usize]);

impl Data for ShapeOnly<'_> {
    fn bytes(&self) -> Cow<'_, [u8]> {
        Cow::default()
    }

    fn extent(&self) -> Extent<'_> {
        Extent::Shaped(self.0)
    }
}

impl Programs {
    fn choose(&self, shapes: Shapes<'_>) -> Result<Choice> {
        let Some(first) = self.candidates.first() else { fail!(Input, "there is no program to run") };
        if let Some((name, _)) = first.inputs.iter().find(|(name, _)| shapes(name).is_none()) {
            let names = listed(first.inputs.iter().map(|(name, _)| name.as_str()));
            fail!(Input, "the input `{name}` is missing: the program takes {names}");
        }
        if let Some(resizable) = &self.resizable {
            let given = first.inputs.iter().filter_map(|(name, _)| shapes(name));
            let sizes = resizable.sizes(&|visit| given.clone().for_each(|shape| visit(&ShapeOnly(shape))))?;
            return Ok(if sizes == resizable.first_sizes() {
                Choice::Compiled(first.index)
            } else {
                Choice::Resized(sizes)
            });
        }
        let fits = |candidate: &&Candidate| candidate.inputs.iter().all(|(name, ty)| shapes(name) == Some(&ty.shape));
        match self.candidates.iter().find(fits) {
            Some(candidate) => Ok(Choice::Compiled(candidate.index)),
            None => {
                let given =
                    first.inputs.iter().map(|(name, _)| format!("{:?} for `{name}`", shapes(name).unwrap_or(&[])));
                let known =
                    self.candidates.iter().map(|own| Vec::from_iter(own.inputs.iter().map(|(_, ty)| &ty.shape)));
                let known = Vec::from_iter(known.map(|shapes| format!("{shapes:?}"))).join(" or ");
                fail!(
                    Input,
                    "the program takes the shapes {known}, but was given {}",
                    Vec::from_iter(given).join(" and ")
                )
            }
        }
    }

    fn plan(&self, choice: Choice, call: &mut Call<'_>) -> Result<Arc<(Choice, SharedProgram)>> {
        if let Some(known) = self.plans.find(|(own, _)| *own == choice) {
            return Ok(known);
        }
        let program = match (choice, &self.resizable) {
            (Choice::Compiled(index), _) => SharedProgram::new(&self.compiled, index, call)?,
            (Choice::Resized(sizes), Some(resizable)) => {
                SharedProgram::new(&self.compile(&**resizable, sizes, call)?, 0, call)?
            }
            (Choice::Resized(_), None) => fail!(Internal, "a program of fixed sizes was resized"),
        };
        let bytes = program.bytes();
        Ok(self.plans.insert((choice, program), bytes))
    }

    fn compile(&self, resizable: &dyn Resizable, sizes: DimSizes, call: &Call<'_>) -> Result<Compiled> {
        let _busy = call.occupy_core();
        let mut graph = resizable.trace(sizes)?;
        let first = self.compiled.graph();
        let variables = self.compiled.pair_variables(&graph)?;
        for &[own, known] in &variables {
            if let Origin::Variable(initial) = &first.values()[known.0].origin {
                graph.set_initial(own, initial.clone())?;
            }
        }
        self.compiled.at_another_size(graph, &variables)
    }
}

impl Servable for Programs {
    fn prepare(&self, call: &mut Call<'_>) -> Result {
        self.candidates.first().map_or(Ok(()), |first| self.plan(Choice::Compiled(first.index), call).map(drop))
    }

    fn run(&self, inputs: &Inputs<'_>, call: &mut Call<'_>) -> Result<Outputs> {
        let shapes = |name: &str| inputs.all().iter().find(|input| input.name == name).map(|input| &input.ty.shape[..]);
        self.plan(self.choose(&shapes)?, call)?.1.answer(inputs, call)
    }

    fn warm(&self, shapes: &[(&str, &[usize])], call: &mut Call<'_>) -> Result {
        let given = |name: &str| shapes.iter().find(|(own, _)| *own == name).map(|&(_, shape)| shape);
        let plan = self.plan(self.choose(&given)?, call)?;
        for &(name, shape) in shapes {
            if !plan.1.inputs().iter().any(|input| &*input.name == name && input.ty.shape == shape) {
                fail!(Input, "the program has no input `{}` of the shape {shape:?}", name.escape_debug());
            }
        }
        Ok(())
    }

    fn programs(&self, visit: &mut dyn FnMut(&SharedProgram)) {
        self.plans.plans().iter().for_each(|plan| visit(&plan.1));
    }
}
