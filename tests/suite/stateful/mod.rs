//! Random stateful programs must do what a plain interpreter does, on any number of threads.

mod case;
mod interpreter;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ops::Range;

use tilewright::Isa;
use tilewright::prelude::*;

use self::case::*;
use self::interpreter::{Observation, interpret};

dim!(Size);
type Square = Shape![Size, Size];
type Matrix = Tensor<f32, Square>;

/// A case as a graph.
struct Traced {
    graph: Graph,
    variables: Vec<Matrix>,
    inputs: Vec<Matrix>,
    results: Vec<Matrix>,
    counters: Vec<Tensor![f32]>,
    remote: RemoteBuffer<f32, Square>,
    blocks: Vec<Step>,
    /// Each with the tensors that it may download.
    programs: Vec<(Program, BTreeSet<Operand>)>,
}

const DIVISOR: f32 = MODULUS as f32;

#[codelet]
fn reduced(x: f32) -> f32 {
    x - (x / DIVISOR).floor() * DIVISOR
}

impl Traced {
    fn new(case: &Case) -> Self {
        let graph = Graph::new();
        graph.bind(Size(case.size));
        let mut traced = Self {
            variables: (0..VARIABLES).map(|index| graph.variable(&format!("v{index}"), Init::zeros())).collect(),
            inputs: (0..INPUTS).map(|index| graph.input(&format!("x{index}"))).collect(),
            results: Vec::new(),
            counters: (0..DEPTH).map(|index| graph.state(&format!("counter{index}"), Init::zeros())).collect(),
            remote: graph.remote_buffer("remote", ENTRIES, Init::zeros()),
            blocks: Vec::new(),
            programs: Vec::new(),
            graph,
        };
        for statements in &case.blocks {
            let (results, block) = traced.graph.fwd(|| traced.block(statements));
            traced.results = results;
            traced.blocks.push(block);
        }
        for (index, plan) in case.programs.iter().enumerate() {
            let mut downloads = BTreeSet::new();
            let step = traced.step(plan, &mut downloads);
            traced.programs.push((traced.graph.program(&format!("p{index}"), step), downloads));
        }
        traced
    }

    fn get(&self, operand: Operand, results: &[Matrix]) -> Matrix {
        match operand {
            Operand::Variable(variable) => self.variables[variable],
            Operand::Input(input) => self.inputs[input],
            Operand::Result(result) => results[result],
        }
    }

    /// Traces statements, and gives all results so far.
    fn block(&self, statements: &[Statement]) -> Vec<Matrix> {
        let mut results = self.results.clone();
        for &statement in statements {
            match statement {
                Statement::Compute { operation, .. } => results.push(self.operation(operation, &results)),
                Statement::Assign { variable, value } => self.variables[variable].assign(self.get(value, &results)),
                Statement::Store { entry, value } => self.remote.remote_store(entry, self.get(value, &results)),
            }
        }
        results
    }

    fn operation(&self, operation: Operation, results: &[Matrix]) -> Matrix {
        let get = |operand| self.get(operand, results);
        match operation {
            Operation::Copy(x) => get(x).detach(),
            Operation::Transpose(x) => get(x).transpose(),
            Operation::Combine(a, b) => reduced(get(a) + get(b) * 3.0 + 1.0),
            Operation::AddColumnSums(x) => reduced(get(x) + get(x).sum::<0>()),
            Operation::Matmul(a, b) => reduced(get(a).matmul(get(b))),
            Operation::Load { entry } => self.remote.remote_load(entry),
        }
    }

    /// It is made outside any step, and so is computed at each test.
    fn condition(&self, condition: Condition) -> Tensor![bool] {
        reduced(self.get(condition.operand, &self.results).sum_all()).less(condition.bound as f32)
    }

    fn step(&self, plan: &Plan, downloads: &mut BTreeSet<Operand>) -> Step {
        match plan {
            Plan::Block(block) => self.blocks[*block].clone(),
            Plan::Upload(input) => upload(self.inputs[*input]),
            Plan::Download(operand) => {
                downloads.insert(*operand);
                download(self.get(*operand, &self.results))
            }
            Plan::Call(program) => {
                downloads.extend(&self.programs[*program].1);
                call(&self.programs[*program].0)
            }
            Plan::Sequence(plans) => Step::sequence(plans.iter().map(|plan| self.step(plan, downloads))),
            Plan::Repeat(0, body) => repeat(0, self.step(body, &mut BTreeSet::new())),
            Plan::Repeat(count, body) => repeat(*count, self.step(body, downloads)),
            Plan::If(condition, then, otherwise) => {
                if_else(self.condition(*condition), self.step(then, downloads), self.step(otherwise, downloads))
            }
            Plan::While { condition, counter, limit, body } => {
                let counter = self.counters[*counter];
                let start = self.graph.update(|| counter.assign(Tensor::zeros()));
                let count = self.graph.update(|| counter.assign(counter + 1.0));
                let goes_on = self.condition(*condition) & counter.less(*limit as f32);
                sequence![start, while_loop(goes_on, sequence![count, self.step(body, downloads)])]
            }
        }
    }

    fn run(&self, session: &mut Session, program: usize) -> Result<Observation> {
        let (program, downloaded) = &self.programs[program];
        let downloads = RefCell::new(Vec::new());
        let mut streams = Streams::new();
        for &operand in downloaded {
            streams = streams.output_with(self.get(operand, &self.results), |matrix| {
                downloads.borrow_mut().push(whole(matrix));
                Ok(())
            });
        }
        session.run_with(program, (), &mut streams)?;
        Ok(Observation {
            downloads: downloads.take(),
            variables: self
                .variables
                .iter()
                .map(|&variable| session.read(variable).map(whole))
                .collect::<Result<_>>()?,
            entries: (0..ENTRIES)
                .map(|entry| session.read_entry(self.remote, entry).map(whole))
                .collect::<Result<_>>()?,
        })
    }

    /// One observation for each run among the actions.
    fn perform(&self, actions: &[Action], options: &Options) -> Result<Vec<Observation>> {
        let floats = |matrix: &[i32]| -> Vec<f32> { matrix.iter().map(|&element| element as f32).collect() };
        let mut session = self.graph.compile_with(options)?;
        let mut observations = Vec::new();
        for action in actions {
            match action {
                Action::WriteVariable(variable, matrix) => session.write(self.variables[*variable], floats(matrix))?,
                Action::WriteInput(input, matrix) => session.write(self.inputs[*input], floats(matrix))?,
                Action::WriteEntry(entry, matrix) => session.write_entry(self.remote, *entry, floats(matrix))?,
                Action::Run(program) => observations.push(self.run(&mut session, *program)?),
            }
        }
        Ok(observations)
    }
}

/// An element that is no whole number becomes one that the interpreter never gives.
fn whole(matrix: &[f32]) -> Vec<i32> {
    matrix.iter().map(|&element| if element as i32 as f32 == element { element as i32 } else { -1 }).collect()
}

fn check(seeds: Range<u64>, size: usize, has_products: bool) {
    let isas: Vec<Isa> = Isa::available().collect();
    for seed in seeds {
        let case = Case::new(seed, size, has_products);
        let expected = interpret(&case);
        let traced = Traced::new(&case);
        for (threads, &isa) in [1, 2, 5].into_iter().zip(isas.iter().cycle().skip(seed as usize)) {
            let what = || format!("seed {seed}, {threads} threads, {isa}: {:?}\n{:?}", case.blocks, case.programs);
            let outcome = traced.perform(&case.actions, &Options::new().threads(threads).isa(isa));
            let observed = outcome.unwrap_or_else(|error| panic!("{error}, with {}", what()));
            let first_wrong = observed.iter().zip(&expected).position(|(observed, expected)| observed != expected);
            assert_eq!(first_wrong, None, "a run differs with {}", what());
        }
    }
}

#[test]
fn small_matrices() {
    check(0..10, 1, true);
    check(10..80, 5, true);
}

#[test]
fn products_on_several_tiles() {
    check(100..106, 83, true);
}

#[test]
fn element_operations_on_several_tiles() {
    check(200..206, 211, false);
}
