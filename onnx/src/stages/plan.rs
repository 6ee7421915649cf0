//! Finds the next stage of a body, by importing the steps that remain.
//!
//! A step that needs elements which this stage computes is left for a later one, with all that depends on it. The
//! stage then gives the host whatever the steps that are left read.

use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};
use tilewright_compiler::{self as compiler, Graph, Origin, SourceLocation, Value};
use tilewright_runtime::{BusyCore, Result};
use tilewright_session::Compiled;
use tilewright_session::serving::{Call, SharedProgram};

use super::Staged;
use super::array::{Array, View};
use super::host::Host;
use super::key::{self, Key, Seen, Steps};
use super::outline::{ABSENT, Body, MAIN, Outline, Slot, Source, Step};
use super::values::{Held, Values};
use crate::import::stage::{Decides, Refusal, StageImporter};
use crate::import::{Item, Settings};
use crate::order::Initializer;

/// A part of a body at given sizes: a program, and then some steps on the host.
pub struct Stage {
    pub key: Key,
    /// The slots whose contents planning has found out.
    pub known: Vec<(Slot, Held)>,
    pub program: Option<SharedProgram>,
    /// Where each input of the program comes from: a slot, and the position if that holds a sequence.
    pub uploads: Vec<(Slot, usize)>,
    pub downloads: Vec<Download>,
    pub host_steps: Vec<usize>,
    /// The steps that are done afterwards, unless that is all of them.
    pub done: Option<Steps>,
}

pub struct Download {
    pub target: Target,
    pub bits: Option<usize>,
}

#[derive(Clone, Copy)]
pub enum Target {
    Slot(Slot),
    /// The end of the sequence in this slot.
    Sequence(Slot),
    /// This output of the model, which no step reads any more.
    Output(usize),
}

impl Stage {
    /// About how much memory it takes, without the model's weights.
    pub fn bytes(&mut self) -> usize {
        let known = self.known.len() * (size_of::<(Slot, Held)>() + size_of::<Array>());
        size_of::<Self>() + self.key.bytes() + known + self.program.as_ref().map_or(0, SharedProgram::bytes)
    }
}

/// What becomes of a step in this stage.
enum Fate {
    Imported,
    OnHost,
    Deferred,
}

/// An input of the stage's graph.
struct Upload {
    value: Value,
    /// Its entry in [`Key::seen`], and its position there.
    seen: usize,
    part: usize,
}

pub struct Planner<'a> {
    staged: &'a Staged,
    outline: &'a Outline<'a>,
    values: &'a Values<'a>,
    importer: StageImporter<'a>,
    block: usize,
    /// What the slots stand for in the graph.
    items: FxHashMap<Slot, Item>,
    /// Those of them that this stage's steps compute.
    computed: FxHashSet<Slot>,
    seen: Vec<(Slot, Seen)>,
    uploads: Vec<Upload>,
    busy: BusyCore,
}

impl<'a> Planner<'a> {
    pub fn new(staged: &'a Staged, values: &'a Values<'a>, call: &Call<'_>) -> Result<Self> {
        let mut graph = Graph::default();
        graph.location = SourceLocation::named("the model");
        let block = graph.open_block()?;
        Ok(Self {
            staged,
            outline: staged.outline(),
            values,
            importer: StageImporter::new(
                staged.model(),
                graph,
                Settings::for_inference(staged.precision, &staged.options),
            ),
            block,
            items: FxHashMap::default(),
            computed: FxHashSet::default(),
            seen: Vec::new(),
            uploads: Vec::new(),
            busy: call.occupy_core(),
        })
    }

    /// Imports the steps of a body that are not `done`, as far as it can.
    pub fn import(&mut self, body: usize, done: &Steps) -> Result<Cut> {
        let Body { steps, results, .. } = self.outline.body(body)?;
        let mut cut = Cut { body, before: done.clone(), after: done.clone(), is_last: true, ..Cut::default() };
        let mut is_pending = vec![false; self.outline.sources.len()];
        let mut needed = Vec::new();
        for (index, step) in steps.iter().enumerate().filter(|&(index, _)| !done.contains(index)) {
            let fate = if step.reads().any(|slot| is_pending[slot]) { Fate::Deferred } else { self.attempt(step)? };
            match fate {
                Fate::Imported => {}
                Fate::OnHost => {
                    cut.host_steps.push(index);
                    needed.extend(&step.inputs);
                }
                Fate::Deferred => cut.is_last = false,
            }
            if !matches!(fate, Fate::Deferred) {
                cut.after.insert(index);
            }
            if !matches!(fate, Fate::Imported) {
                needed.extend(step.reads().filter(|slot| self.computed.contains(slot)));
                step.outputs.iter().for_each(|&slot| is_pending[slot] = true);
            }
        }
        needed.extend(results.iter().filter(|slot| cut.is_last || self.computed.contains(slot)));

        let mut is_listed = FxHashSet::default();
        for slot in needed.into_iter().filter(|&slot| is_listed.insert(slot)) {
            if self.computed.contains(&slot) || self.outline.sources[slot].is_fixed() {
                cut.exports.push((slot, self.item(slot)?));
            }
        }
        Ok(cut)
    }

    fn attempt(&mut self, step: &'a Step<'a>) -> Result<Fate> {
        let is_from_earlier =
            |slot: &Slot| *slot != ABSENT && !self.computed.contains(slot) && !self.outline.sources[*slot].is_fixed();
        if matches!(step.host, Some(Host::Sequence(_))) && step.inputs.first().is_some_and(is_from_earlier) {
            return Ok(Fate::OnHost);
        }
        let Err(Refusal { error, lacks_elements }) = self.apply(step)? else {
            self.computed.extend(&step.outputs);
            return Ok(Fate::Imported);
        };
        // In the next stage these are inputs, whose elements may decide.
        let may_succeed_later = lacks_elements && step.reads().any(|slot| self.is_computed_from_data(slot));
        match step.host {
            Some(Host::Operator(_)) if lacks_elements => Ok(Fate::OnHost),
            Some(Host::Control(_)) if step.holds_host_operator || !may_succeed_later => Ok(Fate::OnHost),
            _ if may_succeed_later => Ok(Fate::Deferred),
            _ => Err(self.outline.explain(step, error)),
        }
    }

    fn is_computed_from_data(&self, slot: Slot) -> bool {
        let is_data = |value: &Value| !self.importer.is_constant(*value);
        self.computed.contains(&slot)
            && match &self.items[&slot] {
                Item::Tensor(value) => is_data(value),
                Item::Sequence(values) => values.iter().any(is_data),
                Item::Absent => false,
            }
    }

    /// The outer error is about what the step reads.
    fn apply(&mut self, step: &'a Step<'a>) -> Result<Result<(), Refusal>> {
        let inputs = step.inputs.iter().map(|&slot| self.item(slot)).collect::<Result<_>>()?;
        let around = step.around.iter().map(|&(name, slot)| Ok((name, self.item(slot)?))).collect::<Result<_>>()?;
        let results =
            self.importer.node((step.node, step.operator), self.outline.context(step), step.location, inputs, around);
        Ok(results.map(|results| {
            let results = results.into_iter().chain(std::iter::repeat(Item::Absent));
            self.items.extend(step.outputs.iter().copied().zip(results));
        }))
    }

    /// What a slot stands for. It enters the graph when it is first read.
    fn item(&mut self, slot: Slot) -> Result<Item> {
        if let Some(item) = self.items.get(&slot) {
            return Ok(item.clone());
        }
        let item = match self.outline.sources[slot] {
            _ if slot == ABSENT => Item::Absent,
            Source::Run => self.take(slot, Decides::ThroughArithmetic)?,
            Source::Counter => self.take(slot, Decides::Itself)?,
            Source::Initializer { initializer, is_weight, is_input } => {
                match if is_input { self.take(slot, Decides::Always)? } else { Item::Absent } {
                    Item::Absent => Item::Tensor(self.initializer(initializer, is_weight)?),
                    given => given,
                }
            }
            Source::Fixed(step) => {
                self.import_fixed(step)?;
                self.items[&slot].clone()
            }
        };
        self.items.insert(slot, item.clone());
        Ok(item)
    }

    fn initializer(&mut self, initializer: Initializer<'_>, is_weight: bool) -> Result<Value> {
        match initializer {
            Initializer::Dense(tensor) if is_weight => {
                let (ty, contents) = self.staged.weights.of(tensor)?;
                self.importer.weight(&tensor.name, ty, contents)
            }
            _ => self.importer.initializer(initializer),
        }
    }

    /// Imports a fixed step after those that it needs. A chain of them may be too long for recursion.
    fn import_fixed(&mut self, last: usize) -> Result {
        let Outline { fixed, sources, .. } = self.outline;
        let mut pending = vec![last];
        while let Some(&index) = pending.last() {
            let step = &fixed[index];
            let missing = step.inputs.iter().find_map(|slot| match sources[*slot] {
                Source::Fixed(earlier) if !self.items.contains_key(slot) => Some(earlier),
                _ => None,
            });
            if let Some(earlier) = missing {
                pending.push(earlier);
            } else {
                self.apply(step)?.map_err(|refusal| self.outline.explain(step, refusal.error))?;
                pending.pop();
            }
        }
        Ok(())
    }

    /// Makes inputs of what the host has in a slot.
    fn take(&mut self, slot: Slot, decides: Decides) -> Result<Item> {
        let values = self.values;
        let (item, seen) = match (&values.slots[slot], values.view(slot)) {
            (Held::Known(_), Some(view)) => {
                let mut seen = key::Tensor::like(view);
                seen.bytes = Some(view.bytes.into());
                (Item::Tensor(self.constant(view)?), Seen::Known(seen))
            }
            (_, Some(view)) => (Item::Tensor(self.input(slot, 0, view, decides)?), Seen::Data(key::Tensor::like(view))),
            (Held::Sequence(parts), _) => {
                let inputs =
                    parts.iter().enumerate().map(|(part, array)| self.input(slot, part, array.view(), decides));
                let seen = parts.iter().map(|array| key::Tensor::like(array.view())).collect();
                (Item::Sequence(inputs.collect::<Result<_>>()?), Seen::Sequence(seen))
            }
            _ => (Item::Absent, Seen::Absent),
        };
        self.seen.push((slot, seen));
        Ok(item)
    }

    fn constant(&self, view: View<'_>) -> Result<Value> {
        self.importer.constant(view.ty(), view.bytes).inspect(|&value| self.importer.set_bits(value, view.bits))
    }

    fn input(&mut self, slot: Slot, part: usize, view: View<'_>, decides: Decides) -> Result<Value> {
        if view.bytes.is_empty() {
            return self.constant(view);
        }
        let value = self.importer.input(self.outline.names[slot], view.ty(), view.bytes, decides)?;
        self.importer.set_bits(value, view.bits);
        self.uploads.push(Upload { value, seen: self.seen.len(), part });
        Ok(value)
    }

    /// Whether the elements of any input have decided something.
    pub fn has_used_elements(&self) -> bool {
        self.uploads.iter().any(|upload| self.importer.is_constant(upload.value))
    }

    /// Compiles what has been imported.
    pub fn compile(mut self, cut: Cut, call: &mut Call<'_>) -> Result<Stage> {
        let mut known = Vec::new();
        let mut downloads = Vec::new();
        let mut downloaded = Vec::new();
        for (slot, item) in &cut.exports {
            let mut download = |target, value| {
                downloads.push(Download { target, bits: self.importer.bits(value) });
                downloaded.push((value, self.outline.names[*slot]));
            };
            match item {
                Item::Absent => known.push((*slot, Held::Absent)),
                Item::Sequence(parts) => {
                    known.push((*slot, Held::Sequence(Vec::new())));
                    parts.iter().for_each(|&part| download(Target::Sequence(*slot), part));
                }
                &Item::Tensor(value) => match self.importer.known(value) {
                    Some(contents) => {
                        let (ty, bits) = (self.importer.ty(value), self.importer.bits(value));
                        known.push((*slot, Held::Known(Arc::new(Array { ty, bits, bytes: contents.to_vec() }))));
                    }
                    None => download(self.target(&cut, *slot)?, value),
                },
            }
        }

        let mut graph = self.importer.finish();
        let mut steps = Vec::new();
        let mut uploads = Vec::new();
        for Upload { value, seen, part } in self.uploads {
            let (slot, seen) = &mut self.seen[seen];
            if matches!(graph.values()[value.0].origin, Origin::Input) {
                steps.push(compiler::Step::Upload(value));
                uploads.push((*slot, part));
            } else {
                seen.tensors()[part].bytes = Some(self.values.bytes(*slot, part).into());
            }
        }
        steps.push(compiler::Step::Block(self.block));
        for (value, name) in downloaded {
            let value = graph.named(value, name)?;
            steps.push(compiler::Step::Download(value, value));
        }
        graph.close_block();
        let mut program = None;
        if !downloads.is_empty() {
            graph.add_program("main", compiler::Step::Sequence(steps))?;
            let compiled = Compiled::new(graph, self.staged.options.clone())?;
            // Packing runs on the workers.
            drop(self.busy);
            program = Some(SharedProgram::new(&compiled, 0, call)?);
        }
        let key = Key { body: cut.body, done: cut.before, seen: self.seen };
        let done = (!cut.is_last).then_some(cut.after);
        Ok(Stage { key, known, program, uploads, downloads, host_steps: cut.host_steps, done })
    }

    /// An output of the model goes straight to the caller if it can, which saves a copy.
    fn target(&self, cut: &Cut, slot: Slot) -> Result<Target> {
        let results = &self.outline.body(MAIN)?.results;
        let mut positions = (0..results.len()).filter(|&position| results[position] == slot);
        Ok(match (positions.next(), positions.next()) {
            (Some(only), None) if cut.body == MAIN && cut.is_last && cut.host_steps.is_empty() => Target::Output(only),
            _ => Target::Slot(slot),
        })
    }
}

/// Where a stage ends.
#[derive(Default)]
pub struct Cut {
    body: usize,
    /// The steps that are done before the stage, and after it.
    before: Steps,
    after: Steps,
    is_last: bool,
    host_steps: Vec<usize>,
    /// What the host gets.
    exports: Vec<(Slot, Item)>,
}
