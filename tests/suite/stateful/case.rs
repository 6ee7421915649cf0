//! Random stateful programs, as plain data. Every tensor is a square matrix of small whole numbers, so results are exact.

use crate::reference::Random;

pub const VARIABLES: usize = 3;
pub const INPUTS: usize = 2;
pub const ENTRIES: usize = 2;
/// How deeply steps nest. A `while` loop has the counter of its depth.
pub const DEPTH: usize = 3;
/// Sums and products are reduced to the range from 0 to below this.
pub const MODULUS: i32 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Operand {
    Variable(usize),
    Input(usize),
    /// What an earlier statement has computed, in this block or another. They are numbered through all blocks.
    Result(usize),
}

#[derive(Clone, Copy, Debug)]
pub enum Operation {
    Copy(Operand),
    Transpose(Operand),
    /// `a + 3b + 1`.
    Combine(Operand, Operand),
    /// Each element plus the sum of its column, which needs the rows of all tiles.
    AddColumnSums(Operand),
    Matmul(Operand, Operand),
    Load {
        entry: usize,
    },
}

#[derive(Clone, Copy, Debug)]
pub enum Statement {
    Compute { result: usize, operation: Operation },
    Assign { variable: usize, value: Operand },
    Store { entry: usize, value: Operand },
}

/// Whether the sum of the elements, reduced by the modulus, is below a bound.
#[derive(Clone, Copy, Debug)]
pub struct Condition {
    pub operand: Operand,
    pub bound: i32,
}

#[derive(Clone, Debug)]
pub enum Plan {
    Block(usize),
    Upload(usize),
    Download(Operand),
    /// An earlier program.
    Call(usize),
    Sequence(Vec<Plan>),
    Repeat(usize, Box<Plan>),
    If(Condition, Box<Plan>, Box<Plan>),
    /// Runs while the condition holds and the counter, which rises before each body, is below the limit.
    While {
        condition: Condition,
        counter: usize,
        limit: usize,
        body: Box<Plan>,
    },
}

/// What the host does with a session.
#[derive(Clone, Debug)]
pub enum Action {
    Run(usize),
    WriteVariable(usize, Vec<i32>),
    WriteInput(usize, Vec<i32>),
    WriteEntry(usize, Vec<i32>),
}

pub struct Case {
    /// The rows and the columns of each matrix.
    pub size: usize,
    pub results: usize,
    pub blocks: Vec<Vec<Statement>>,
    /// The first gives every input and every result a value, so that the others may use any.
    pub programs: Vec<Plan>,
    pub actions: Vec<Action>,
}

impl Case {
    pub fn new(seed: u64, size: usize, has_products: bool) -> Self {
        let mut draw = Generator { random: Random(seed), size, has_products, results: 0 };
        let blocks: Vec<Vec<Statement>> = (0..4).map(|_| draw.block()).collect();
        let setup = (0..INPUTS).map(Plan::Upload).chain((0..blocks.len()).map(Plan::Block));
        let mut programs = vec![Plan::Sequence(setup.collect())];
        for _ in 0..3 {
            let steps = (0..3).map(|_| draw.plan(1, blocks.len(), programs.len()));
            programs.push(Plan::Sequence(steps.collect()));
        }
        let mut actions: Vec<Action> = (0..INPUTS).map(|input| Action::WriteInput(input, draw.matrix())).collect();
        actions.extend((0..VARIABLES).map(|variable| Action::WriteVariable(variable, draw.matrix())));
        actions.push(Action::Run(0));
        actions.extend((0..8).map(|_| draw.action(programs.len())));
        Self { size, results: draw.results, blocks, programs, actions }
    }
}

struct Generator {
    random: Random,
    size: usize,
    has_products: bool,
    /// How many results there are so far.
    results: usize,
}

impl Generator {
    fn below(&mut self, limit: usize) -> usize {
        self.random.below(limit)
    }

    fn matrix(&mut self) -> Vec<i32> {
        (0..self.size * self.size).map(|_| self.below(MODULUS as usize) as i32).collect()
    }

    fn operand(&mut self) -> Operand {
        match self.below(6) {
            0 => Operand::Input(self.below(INPUTS)),
            1 if self.results > 0 => Operand::Result(self.below(self.results)),
            2 | 3 if self.results > 0 => Operand::Result(self.results - 1),
            _ => Operand::Variable(self.below(VARIABLES)),
        }
    }

    fn operation(&mut self) -> Operation {
        match self.below(8) {
            0 => Operation::Copy(self.operand()),
            1 | 2 => Operation::Transpose(self.operand()),
            3 => Operation::AddColumnSums(self.operand()),
            4 => Operation::Load { entry: self.below(ENTRIES) },
            5 if self.has_products => Operation::Matmul(self.operand(), self.operand()),
            _ => Operation::Combine(self.operand(), self.operand()),
        }
    }

    fn block(&mut self) -> Vec<Statement> {
        (0..1 + self.below(6)).map(|_| self.statement()).collect()
    }

    fn statement(&mut self) -> Statement {
        match self.below(10) {
            0 => Statement::Store { entry: self.below(ENTRIES), value: self.operand() },
            1..=3 => Statement::Assign { variable: self.below(VARIABLES), value: self.operand() },
            _ => {
                let statement = Statement::Compute { result: self.results, operation: self.operation() };
                self.results += 1;
                statement
            }
        }
    }

    fn condition(&mut self) -> Condition {
        Condition { operand: self.operand(), bound: 6 + self.below(9) as i32 }
    }

    fn plan(&mut self, depth: usize, blocks: usize, programs: usize) -> Plan {
        let inner = |draw: &mut Self| Box::new(draw.plan(depth + 1, blocks, programs));
        match self.below(if depth < DEPTH { 14 } else { 6 }) {
            0 => Plan::Upload(self.below(INPUTS)),
            1 | 2 => Plan::Download(self.operand()),
            3..=5 => Plan::Block(self.below(blocks)),
            // A call inside a loop could reset that loop's counter for ever.
            6 if depth == 1 => Plan::Call(self.below(programs)),
            6..=8 => Plan::Sequence((0..self.below(4)).map(|_| *inner(self)).collect()),
            9 | 10 => Plan::Repeat(self.below(4), inner(self)),
            11 | 12 => Plan::If(self.condition(), inner(self), inner(self)),
            _ => {
                Plan::While { condition: self.condition(), counter: depth, limit: 1 + self.below(3), body: inner(self) }
            }
        }
    }

    fn action(&mut self, programs: usize) -> Action {
        match self.below(9) {
            0 | 1 => Action::WriteVariable(self.below(VARIABLES), self.matrix()),
            2 => Action::WriteInput(self.below(INPUTS), self.matrix()),
            3 => Action::WriteEntry(self.below(ENTRIES), self.matrix()),
            _ => Action::Run(1 + self.below(programs - 1)),
        }
    }
}
