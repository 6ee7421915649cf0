//! The steps of linking. Bound buffers are numbered after their inputs, so each step is one pass over them.

use std::sync::{Arc, Mutex, PoisonError};

use tilewright_compiler::{self as compiler, BufferView, Contents, Hoisted, Key, Move, Source};
use tilewright_runtime::{Binding, Blob, Result, Run, Stop, fail};

use super::{Linked, Links, Place, Workspace};

/// Transformed weights are at most so many times as large as the weights. A larger result has grown with a size.
const MAX_GROWTH: usize = 4;

/// Threads that start at the same time would otherwise each pack the same weights.
static COMPUTING: Mutex<()> = Mutex::new(());

/// What is known of a bound buffer.
#[derive(Clone, Default)]
struct Node {
    key: Key,
    /// For a shared result, it is `Missing` until that has been found or computed.
    place: Place,
    /// Whether it is a variable in own memory, or is computed from one.
    is_own: bool,
    /// Whether it stays bound, for a program or for a task with own results.
    stays: bool,
    /// The bytes of the model's weights that it comes from.
    weight_bytes: usize,
}

struct Linker<'a> {
    compiled: &'a compiler::Compiled,
    nodes: Vec<Node>,
}

/// Links some of the graph's programs, in place of those that were. `place` says where the bound buffer of an index
/// is, if no task computes it. Results are shared only among executables with the same `salt`.
pub(crate) fn link(
    linked: &mut Linked,
    compiled: &compiler::Compiled,
    programs: &[usize],
    place: &dyn Fn(usize) -> Place,
    salt: u64,
    workspace: &mut Workspace<'_>,
) -> Result {
    let mut linker = Linker { compiled, nodes: vec![Node::default(); compiled.sources.len()] };
    linker.identify(place, salt);
    let mut refreshes = vec![None; compiled.programs.len()];
    for &program in programs {
        refreshes[program] = Some(linker.own_tasks(linked.code.bound_indices(program)));
    }
    if !linker.find_shared().is_empty() {
        let _alone = COMPUTING.lock().unwrap_or_else(PoisonError::into_inner);
        let lacking = linker.find_shared();
        linker.compute_shared(linked, &lacking, workspace)?;
    }
    linked.links = Links { refreshes, ..linker.bind(workspace)? };
    workspace.own.free_unused();
    linked.make_room(workspace)
}

fn hash(parts: &[&[u8]]) -> Key {
    parts.iter().fold(&mut blake3::Hasher::new(), |hasher, part| hasher.update(part)).finalize().into()
}

impl<'a> Linker<'a> {
    fn bytes(&self, index: usize) -> usize {
        self.compiled.executable.bound[index].bytes
    }

    /// The layout of a leaf, unless that is row-major.
    fn layout(&self, index: usize) -> Option<&'a BufferView> {
        let view = match &self.compiled.sources[index] {
            Source::Leaf(leaf) => self.compiled.views[leaf.0].as_ref(),
            Source::Added(view, _) => Some(view),
            Source::Hoisted(_) => None,
        };
        view.filter(|view| view.elements() > 0 && !view.is_row_major())
    }

    /// Gives every buffer its key, and every leaf its place.
    fn identify(&mut self, place: &dyn Fn(usize) -> Place, salt: u64) {
        for (index, source) in self.compiled.sources.iter().enumerate() {
            self.nodes[index] = match source {
                Source::Hoisted(task) => self.result(&self.compiled.hoisted[*task], index, salt),
                _ => self.leaf(index, place(index)),
            };
        }
    }

    fn leaf(&self, index: usize, place: Place) -> Node {
        let weight_bytes = self.bytes(index);
        match place {
            Place::Shared(contents) => {
                // Whoever holds a model's weights has put them into the store.
                let weight_bytes = Contents::find(&contents.key()).map_or(0, |_| weight_bytes);
                let key = self.layout(index).map_or(contents.key(), |view| {
                    let sizes = [&[view.dtype.bytes()], &view.shape[..], &view.strides].concat();
                    hash(&[b"layout", &contents.key(), bytemuck::cast_slice(&sizes)])
                });
                Node { key, place: Place::Shared(contents.shared()), weight_bytes, ..Node::default() }
            }
            Place::Own(slot) => {
                Node { key: hash(&[b"slot", &slot.to_le_bytes()]), place, is_own: true, weight_bytes, stays: false }
            }
            Place::Missing | Place::File(_) => Node { place, ..Node::default() },
        }
    }

    fn result(&self, task: &Hoisted, index: usize, salt: u64) -> Node {
        let inputs = task.reads.iter().map(|&input| &self.nodes[input]);
        let keys: Vec<Key> = inputs.clone().map(|input| input.key).collect();
        let position = index - task.writes[0];
        Node {
            key: hash(&[b"task", &salt.to_le_bytes(), &task.key, &position.to_le_bytes(), keys.as_flattened()]),
            is_own: inputs.clone().any(|input| input.is_own),
            weight_bytes: inputs.map(|input| input.weight_bytes).fold(0, usize::saturating_add),
            ..Node::default()
        }
    }

    /// Marks what a program `uses` as staying, and gives the tasks with own results that it needs, in order.
    fn own_tasks(&mut self, uses: impl Iterator<Item = usize>) -> Vec<usize> {
        let mut tasks = std::collections::BTreeSet::new();
        let mut pending: Vec<usize> = uses.collect();
        while let Some(index) = pending.pop() {
            self.nodes[index].stays = true;
            if let Source::Hoisted(task) = self.compiled.sources[index]
                && self.nodes[index].is_own
                && tasks.insert(task)
            {
                let Hoisted { reads, writes, .. } = &self.compiled.hoisted[task];
                pending.extend(reads.iter().chain(writes));
            }
        }
        tasks.into_iter().collect()
    }

    /// Looks for the shared results that are needed, and gives the tasks that must run for the others, in order.
    fn find_shared(&mut self) -> Vec<&'a Hoisted> {
        let mut is_needed: Vec<bool> = self.nodes.iter().map(|node| node.stays).collect();
        let mut lacking = Vec::new();
        for task in self.compiled.hoisted.iter().rev() {
            let mut lacks = false;
            for &index in task.writes.iter().filter(|&&index| is_needed[index]) {
                let node = &mut self.nodes[index];
                match Contents::find(&node.key) {
                    Some(contents) => node.place = Place::Shared(contents),
                    None => lacks |= !node.is_own,
                }
            }
            if lacks {
                task.reads.iter().for_each(|&input| is_needed[input] = true);
                lacking.push(task);
            }
        }
        lacking.reverse();
        lacking
    }

    /// The contents of a shared buffer, in the executable's layout.
    fn contents(&mut self, index: usize) -> Result<Contents> {
        let node = &self.nodes[index];
        let Place::Shared(contents) = &node.place else { fail!(Internal, "bound buffer {index} has no contents") };
        let Some(view) = self.layout(index).filter(|_| contents.key() != node.key) else { return Ok(contents.clone()) };
        let laid_out = match Contents::find(&node.key) {
            Some(laid_out) => laid_out,
            None => {
                let mut blob = Blob::zeroed(contents.len())?;
                view.store(&contents.bytes()?, &mut blob);
                let laid_out = Contents::computed(node.key, blob);
                contents.move_into(&laid_out, vec![Move::between(&view.as_row_major(), view)]);
                laid_out
            }
        };
        self.nodes[index].place = Place::Shared(laid_out.clone());
        Ok(laid_out)
    }

    /// Runs `tasks`, and puts their results into the store. Each input is let go of after its last reader.
    fn compute_shared(&mut self, linked: &Linked, tasks: &[&Hoisted], workspace: &mut Workspace<'_>) -> Result {
        let written = tasks.iter().flat_map(|task| &task.writes).copied();
        let staying = written.filter(|&index| self.nodes[index].stays).map(|index| self.bytes(index));
        let mut staying = Blob::side_by_side(&Vec::from_iter(staying))?.into_iter();
        let mut readers = vec![0; self.nodes.len()];
        tasks.iter().flat_map(|task| &task.reads).for_each(|&input| readers[input] += 1);
        let mut bindings = vec![Binding::Absent; self.nodes.len()];
        linked.make_room(workspace)?;

        for task in tasks {
            let inputs: Vec<Contents> = task.reads.iter().map(|&input| self.contents(input)).collect::<Result<_>>()?;
            for (&index, input) in task.reads.iter().zip(&inputs) {
                bindings[index] = Binding::Shared(input.bytes()?);
            }
            let mut results = Vec::new();
            for &index in &task.writes {
                bindings[index] = Binding::Own(results.len());
                let reserved = if self.nodes[index].stays { staying.next() } else { None };
                results.push(reserved.map_or_else(|| Blob::zeroed(self.bytes(index)), Ok)?);
            }
            let Linked { code, clocks, .. } = linked;
            let (arena, own, clocks) = (&mut *workspace.arena, &mut results[..], clocks.as_ref());
            let run = Run { code, arena, bindings: &bindings, own, clocks, stop: Stop::default() };
            workspace.engine.run(run, task.program, &mut ())?;

            let computed = |(&index, blob): (&usize, Blob)| Contents::computed(self.nodes[index].key, blob);
            let results: Vec<Contents> = task.writes.iter().zip(results).map(computed).collect();
            for (&index, input) in task.reads.iter().zip(inputs) {
                // A weight that a program reads as it is would come back at once.
                if !self.nodes[index].stays
                    && let Some(moves) = task.moves(index, &self.compiled.executable)
                {
                    input.move_into(&results[0], moves);
                }
                readers[index] -= 1;
                if readers[index] == 0 && !self.nodes[index].stays {
                    self.nodes[index].place = Place::Missing;
                }
                bindings[index] = Binding::Absent;
            }
            for (&index, result) in task.writes.iter().zip(results) {
                self.nodes[index].place = Place::Shared(result);
            }
        }
        Ok(())
    }

    /// The bindings of all that stays.
    fn bind(mut self, workspace: &mut Workspace<'_>) -> Result<Links> {
        let staying = Vec::from_iter((0..self.nodes.len()).filter(|&index| self.nodes[index].stays));
        let is_result = |index: usize| matches!(self.compiled.sources[index], Source::Hoisted(_));
        let own = Vec::from_iter(staying.iter().copied().filter(|&index| self.nodes[index].is_own && is_result(index)));
        let leases = workspace
            .own
            .lease(&Vec::from_iter(own.iter().map(|&index| (self.nodes[index].key, self.bytes(index)))))?;
        own.into_iter().zip(&leases).for_each(|(index, slot)| self.nodes[index].place = Place::Own(**slot));

        let mut links =
            Links { bindings: vec![Binding::Absent; self.nodes.len()], _leases: leases, ..Links::default() };
        for index in staying {
            links.bindings[index] = match self.nodes[index].place.clone() {
                Place::Missing => Binding::Absent,
                Place::Own(slot) => Binding::Own(slot),
                Place::File(file) => Binding::File(file),
                Place::Shared(_) => {
                    let contents = self.contents(index)?;
                    let bytes: Arc<Blob> = contents.bytes()?;
                    links._contents.push(contents);
                    Binding::Shared(bytes)
                }
            };
            if self.bytes(index) / MAX_GROWTH > self.nodes[index].weight_bytes {
                links.sized_bytes += self.bytes(index);
            }
        }
        Ok(links)
    }
}
