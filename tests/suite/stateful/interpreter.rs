//! What a case should do, by the plainest reading: one statement after another, each on whole copies.

use super::case::*;

type Matrix = Vec<i32>;

/// What the host can see after a run.
#[derive(Clone, Default, PartialEq)]
pub struct Observation {
    pub downloads: Vec<Matrix>,
    pub variables: Vec<Matrix>,
    pub entries: Vec<Matrix>,
}

/// One observation for each run among the case's actions.
pub fn interpret(case: &Case) -> Vec<Observation> {
    let zeros = |count: usize| vec![vec![0; case.size * case.size]; count];
    let mut state = State {
        case,
        written: zeros(INPUTS),
        inputs: zeros(INPUTS),
        results: zeros(case.results),
        visible: Observation { downloads: Vec::new(), variables: zeros(VARIABLES), entries: zeros(ENTRIES) },
    };
    let mut observations = Vec::new();
    for action in &case.actions {
        match action.clone() {
            Action::WriteVariable(variable, matrix) => state.visible.variables[variable] = matrix,
            Action::WriteInput(input, matrix) => state.written[input] = matrix,
            Action::WriteEntry(entry, matrix) => state.visible.entries[entry] = matrix,
            Action::Run(program) => {
                state.visible.downloads.clear();
                state.run(&case.programs[program]);
                observations.push(state.visible.clone());
            }
        }
    }
    observations
}

struct State<'a> {
    case: &'a Case,
    /// What the next upload of each input takes.
    written: Vec<Matrix>,
    inputs: Vec<Matrix>,
    results: Vec<Matrix>,
    visible: Observation,
}

impl State<'_> {
    fn run(&mut self, plan: &Plan) {
        match plan {
            Plan::Block(block) => self.case.blocks[*block].iter().for_each(|&statement| self.execute(statement)),
            Plan::Upload(input) => self.inputs[*input] = self.written[*input].clone(),
            Plan::Download(operand) => self.visible.downloads.push(self.get(*operand)),
            Plan::Call(program) => self.run(&self.case.programs[*program]),
            Plan::Sequence(plans) => plans.iter().for_each(|plan| self.run(plan)),
            Plan::Repeat(count, body) => (0..*count).for_each(|_| self.run(body)),
            Plan::If(condition, then, otherwise) => self.run(if self.holds(*condition) { then } else { otherwise }),
            Plan::While { condition, limit, body, .. } => {
                for _ in 0..*limit {
                    if !self.holds(*condition) {
                        break;
                    }
                    self.run(body);
                }
            }
        }
    }

    fn execute(&mut self, statement: Statement) {
        match statement {
            Statement::Compute { result, operation } => self.results[result] = self.compute(operation),
            Statement::Assign { variable, value } => self.visible.variables[variable] = self.get(value),
            Statement::Store { entry, value } => self.visible.entries[entry] = self.get(value),
        }
    }

    fn get(&self, operand: Operand) -> Matrix {
        match operand {
            Operand::Variable(variable) => self.visible.variables[variable].clone(),
            Operand::Input(input) => self.inputs[input].clone(),
            Operand::Result(result) => self.results[result].clone(),
        }
    }

    fn holds(&self, condition: Condition) -> bool {
        self.get(condition.operand).iter().sum::<i32>() % MODULUS < condition.bound
    }

    fn compute(&self, operation: Operation) -> Matrix {
        let size = self.case.size;
        let matrix = |element: &dyn Fn(usize, usize) -> i32| -> Matrix {
            (0..size * size).map(|at| element(at / size, at % size) % MODULUS).collect()
        };
        match operation {
            Operation::Copy(x) => self.get(x),
            Operation::Load { entry } => self.visible.entries[entry].clone(),
            Operation::Transpose(x) => {
                let x = self.get(x);
                matrix(&|row, column| x[column * size + row])
            }
            Operation::Combine(a, b) => {
                let [a, b] = [a, b].map(|operand| self.get(operand));
                matrix(&|row, column| a[row * size + column] + 3 * b[row * size + column] + 1)
            }
            Operation::AddColumnSums(x) => {
                let x = self.get(x);
                let sums: Vec<i32> = (0..size).map(|column| x[column..].iter().step_by(size).sum()).collect();
                matrix(&|row, column| x[row * size + column] + sums[column])
            }
            Operation::Matmul(a, b) => {
                let [a, b] = [a, b].map(|operand| self.get(operand));
                matrix(&|row, column| (0..size).map(|term| a[row * size + term] * b[term * size + column]).sum())
            }
        }
    }
}
