//! Copies that only move bytes, and so can be undone.

use serde::{Deserialize, Serialize};
use tilewright_runtime::{Cpu, Kernel, Operands, Result};

/// A box of elements, with its place in two buffers. All distances are in bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct BoxCopy {
    /// The bytes that follow one another in both.
    run: usize,
    source: usize,
    target: usize,
    /// From the outermost.
    axes: Vec<Axis>,
    /// The bits that are inverted in each byte on its way.
    flipped: u8,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Axis {
    size: usize,
    /// In the source and in the target.
    steps: [usize; 2],
}

impl BoxCopy {
    /// Each axis is its size, and then its stride in the source and in the target. All count elements of so many bytes.
    pub fn new(element: usize, [source, target]: [usize; 2], axes: impl IntoIterator<Item = [usize; 3]>) -> Self {
        let axis = |[size, source, target]: [usize; 3]| Axis { size, steps: [source * element, target * element] };
        let mut axes: Vec<Axis> = axes.into_iter().map(axis).filter(|axis| axis.size != 1).collect();
        axes.sort_by_key(|axis| std::cmp::Reverse(axis.steps[0]));
        let mut run = element;
        while let Some(inner) = axes.pop_if(|inner| inner.steps == [run, run]) {
            run *= inner.size;
        }
        Self { run, source: source * element, target: target * element, axes, flipped: 0 }
    }

    /// The same copy, which also makes each `u8` the `i8` that is 128 less.
    #[must_use]
    pub fn signed(self) -> Self {
        Self { flipped: 0x80, ..self }
    }

    /// The same copy, where its source and its target start so many bytes into their buffers.
    #[must_use]
    pub fn shifted(&self, [source, target]: [usize; 2]) -> Self {
        Self { source: self.source + source, target: self.target + target, ..self.clone() }
    }

    /// How many bytes it writes.
    pub fn bytes(&self) -> usize {
        self.run * self.axes.iter().map(|axis| axis.size).product::<usize>()
    }

    /// Whether it reads some bytes more than once.
    pub fn repeats(&self) -> bool {
        self.axes.iter().any(|axis| axis.steps[0] == 0)
    }

    /// Copies the elements from `source` to `target`.
    pub fn apply(&self, source: &[u8], target: &mut [u8]) {
        if self.bytes() > 0 {
            self.copy(&self.axes, 0, &source[self.source..], &mut target[self.target..]);
        }
    }

    /// Copies them from `target` back to `source`.
    pub fn undo(&self, source: &mut [u8], target: &[u8]) {
        if self.bytes() > 0 {
            self.copy(&self.axes, 1, &target[self.target..], &mut source[self.source..]);
        }
    }

    /// `side` is the index among an axis's steps of that in `from`.
    fn copy(&self, axes: &[Axis], side: usize, from: &[u8], to: &mut [u8]) {
        let Some((&Axis { size, steps }, inner)) = axes.split_first() else {
            return to[..self.run].iter_mut().zip(&from[..self.run]).for_each(|(to, from)| *to = from ^ self.flipped);
        };
        let steps = [steps[side], steps[1 - side]];
        match (inner, self.run) {
            ([], 1) => self.copy_short::<1>(size, steps, from, to),
            ([], 2) => self.copy_short::<2>(size, steps, from, to),
            ([], 4) => self.copy_short::<4>(size, steps, from, to),
            _ => (0..size).for_each(|at| self.copy(inner, side, &from[at * steps[0]..], &mut to[at * steps[1]..])),
        }
    }

    /// A transposition moves single elements, and a copy of a known length needs no loop.
    fn copy_short<const RUN: usize>(&self, size: usize, steps: [usize; 2], from: &[u8], to: &mut [u8]) {
        for at in 0..size {
            let element: [u8; RUN] = std::array::from_fn(|byte| from[at * steps[0]..][..RUN][byte] ^ self.flipped);
            to[at * steps[1]..][..RUN].copy_from_slice(&element);
        }
    }
}

/// Fills its second operand with zeros, and then with some boxes of its first.
#[derive(Debug, Serialize, Deserialize)]
pub struct CopyBoxes(pub Vec<BoxCopy>);

impl Kernel for CopyBoxes {
    fn run(&self, _: Cpu, operands: &Operands<'_>) -> Result {
        let target = operands.write::<u8>(1);
        if self.0.iter().map(BoxCopy::bytes).sum::<usize>() < target.len() {
            target.fill(0);
        }
        self.0.iter().for_each(|copy| copy.apply(operands.read(0), target));
        Ok(())
    }
}
