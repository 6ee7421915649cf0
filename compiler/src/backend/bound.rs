//! The buffers that lie outside an executable's arena, so that executables can share them: variables, constants, and
//! the results of hoisted tasks.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tilewright_codelets::registry::KernelWriter;
use tilewright_runtime::{Bound, BufferId, Executable, Region, Space, Step};

use crate::graph::{Initial, Key, Move, Origin, Role, Value};
use crate::lower::{BufferView, Life, Lowering, Task};

/// What a bound buffer holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Source {
    /// A variable or a constant of the graph.
    Leaf(Value),
    /// A constant that the compiler has added.
    Added(BufferView, Initial),
    /// A result of the [`Hoisted`] task at this position.
    Hoisted(usize),
}

/// A task that reads only bound buffers, and so need run only when one of those has changed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Hoisted {
    /// The executable's program that runs it.
    pub program: usize,
    /// A hash of what it does. Two tasks with one key give the same results for the same inputs, in any executable.
    pub key: Key,
    /// The bound buffers that it reads. Each is a leaf, or a result of an earlier task.
    pub reads: Vec<usize>,
    /// Those that it writes.
    pub writes: Vec<usize>,
    /// The inputs that it copies whole, each with where it goes.
    copies: Vec<(usize, Move)>,
}

impl Hoisted {
    /// Where the elements of an input go, if all of them reach the task's one result unchanged.
    pub fn moves(&self, input: usize, executable: &Executable) -> Option<Vec<Move>> {
        let copy = self.copies.iter().find(|(source, _)| *source == input);
        let mut moves = Vec::from_iter(copy.map(|(_, copy)| copy.clone()));
        let Step::Phases(phases) = &executable.programs[self.program].body else { return None };
        let tiles = executable.phases[phases.clone()].iter().flat_map(|phase| &phase.tiles);
        for vertex in tiles.flat_map(|work| &work.vertices) {
            if let [source, target] = &vertex.operands[..] {
                let spaces = [source, target].map(|operand| executable.buffers[operand.region.buffer.0].space);
                // A product stages its operands with the same kernel, but in scratch memory.
                if spaces == [input, self.writes[0]].map(Space::Bound) {
                    moves.extend(Move::of_kernel(&*vertex.kernel, [source.region.offset, target.region.offset]));
                }
            }
        }
        (self.writes.len() == 1 && Move::cover(&moves, executable.bound[input].bytes)).then_some(moves)
    }
}

/// The bound buffers of one executable.
#[derive(Default)]
pub struct BoundBuffers {
    /// The index of each buffer that is bound. Equal results of hoisted tasks have one index.
    pub indices: FxHashMap<BufferId, usize>,
    pub bound: Vec<Bound>,
    pub sources: Vec<Source>,
    pub hoisted: Vec<Hoisted>,
    /// The position of each hoisted task, by its key and its inputs.
    known: FxHashMap<(Key, Vec<usize>), usize>,
}

impl BoundBuffers {
    /// Starts with the variables and the constants. The graph had `traced` values before the passes.
    pub fn new(lowering: &Lowering<'_>, traced: usize) -> Self {
        let mut buffers = Self::default();
        for (index, (info, view)) in lowering.graph.values().iter().zip(&lowering.views).enumerate() {
            if let (Origin::Variable(initial) | Origin::Constant(initial), Some(view)) = (&info.origin, view) {
                let source = if index < traced {
                    Source::Leaf(Value(index))
                } else {
                    Source::Added(view.clone(), initial.clone())
                };
                buffers.bind(
                    view.buffer,
                    Bound { bytes: lowering.storage[view.buffer.0].bytes, is_remote: info.role == Role::Remote },
                    source,
                );
            }
        }
        buffers
    }

    fn bind(&mut self, buffer: BufferId, bound: Bound, source: Source) -> usize {
        self.indices.insert(buffer, self.bound.len());
        self.bound.push(bound);
        self.sources.push(source);
        self.bound.len() - 1
    }

    /// Binds the results of a hoisted task, which becomes the executable's `program`. Returns false if an earlier task
    /// gives the same results, as in two programs that use one weight.
    pub fn add(&mut self, task: &Task, program: usize, lowering: &Lowering<'_>) -> bool {
        let mut buffers = Vec::new();
        for (_, operand) in task.operands() {
            if !buffers.contains(&(operand.region.buffer, operand.writes)) {
                buffers.push((operand.region.buffer, operand.writes));
            }
        }
        let key = key(task, &buffers, lowering);
        buffers.retain(|(buffer, _)| lowering.storage[buffer.0].life != Life::Scratch);
        let outputs = buffers.iter().filter(|(_, writes)| *writes).map(|&(buffer, _)| buffer);
        let inputs = buffers.iter().filter(|(_, writes)| !writes);
        let reads: Vec<usize> = inputs.map(|(buffer, _)| self.indices[buffer]).collect();

        let position = self.hoisted.len();
        let first = *self.known.entry((key, reads.clone())).or_insert(position);
        // A convolution's plan is reported with a compute set of its own.
        if first != position && task.plans.is_empty() {
            self.indices.extend(outputs.zip(self.hoisted[first].writes.iter().copied()));
            return false;
        }
        let bound = |buffer: BufferId| Bound { bytes: lowering.storage[buffer.0].bytes, is_remote: false };
        let writes = outputs.map(|buffer| self.bind(buffer, bound(buffer), Source::Hoisted(position))).collect();
        let copies = task.copies.iter().map(|(source, copy)| (self.indices[source], copy.clone())).collect();
        self.hoisted.push(Hoisted { program, key, reads, writes, copies });
        true
    }
}

/// Hashes the vertices of a task, with each buffer named by its position in `buffers`. Tiles change no result.
fn key(task: &Task, buffers: &[(BufferId, bool)], lowering: &Lowering<'_>) -> Key {
    let sizes = Vec::from_iter(buffers.iter().map(|(buffer, _)| lowering.storage[buffer.0].bytes));
    let text = postcard::to_allocvec(&(lowering.machine.target, sizes)).and_then(|text| {
        task.vertices.iter().try_fold(text, |text, (_, vertex)| {
            let mut operands = vertex.operands.clone();
            for operand in &mut operands {
                let position = buffers.iter().take_while(|(buffer, _)| *buffer != operand.region.buffer).count();
                operand.region = Region { buffer: BufferId(position), ..operand.region };
            }
            postcard::to_extend(&(KernelWriter(&*vertex.kernel), operands), text)
        })
    });
    // A kernel that cannot be written equals no other. An executable that has one is never stored.
    static UNWRITTEN: AtomicU64 = AtomicU64::new(0);
    blake3::hash(&text.unwrap_or_else(|_| UNWRITTEN.fetch_add(1, Relaxed).to_le_bytes().into())).into()
}
