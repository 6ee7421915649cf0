//! Reading and writing variables and the random state.
//!
//! A weight that no program assigns is *shared*: sessions with equal weights have one packed copy. Loading or resetting
//! keeps it so. Writing makes it the session's own, since what is written once may be written before every run.

use std::ops::Deref;
use std::sync::Arc;

use tilewright_compiler::{Contents, Initial, Layout, Origin, Role, Value};
use tilewright_runtime::{Blob, Result, fail};

use super::{Data, Session};
use crate::link::{self, Place};

/// The seed, and how far each operation that draws random numbers has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RandomState {
    seed: u64,
    counters: Vec<Vec<u8>>,
}

/// The elements of a variable or a constant, in row-major order.
pub enum Elements<'a> {
    /// In the session's memory.
    Borrowed(&'a [u8]),
    /// In shared memory, or in a copy.
    Counted(Arc<Blob>),
}

impl Deref for Elements<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Counted(blob) => blob,
        }
    }
}

impl Session {
    /// Gives every variable its place and its first contents.
    pub(super) fn place_variables(&mut self) -> Result {
        let compiled = self.plan.compiled.clone();
        let graph = compiled.graph();
        let mut is_assigned = vec![false; graph.values().len()];
        self.plan.assigns.iter().flatten().for_each(|variable| is_assigned[variable.0] = true);
        let is_own = |variable: &Value| match graph.values()[variable.0].role {
            Role::Remote => false,
            role => role != Role::Weight || is_assigned[variable.0] || graph.mapping(*variable).is_some(),
        };
        let own: Vec<Value> = graph.variables(|_| true).filter(is_own).collect();
        let bytes = |&variable: &Value| compiled.code().layout(variable).map_or(0, Layout::bytes);
        let blobs = Blob::side_by_side(&Vec::from_iter(own.iter().map(bytes)))?;
        own.into_iter().zip(blobs).for_each(|(variable, blob)| self.make_own(variable, blob));

        for variable in graph.variables(|_| true) {
            let info = &graph.values()[variable.0];
            let keeps_file = info.role == Role::Remote && self.place_remote(variable)?;
            let is_new = !matches!(self.common.places[variable.0], Place::Missing);
            // New memory is zero already.
            if !(keeps_file || is_new && matches!(info.origin, Origin::Variable(Initial::Zeros))) {
                self.initialise(variable)?;
            } else if compiled.code().updated_by_rows.contains(&variable) {
                // The system provides each page at its first write, which would slow down thousands of steps.
                self.common.own.blobs[variable.0].fill(0);
            }
        }
        Ok(())
    }

    pub(super) fn make_own(&mut self, variable: Value, memory: Blob) {
        self.common.own.blobs[variable.0] = memory;
        self.common.places[variable.0] = Place::Own(variable.0);
        self.has_moved = true;
    }

    fn share(&mut self, variable: Value, contents: &Contents) {
        self.common.own.blobs[variable.0] = Blob::default();
        self.common.places[variable.0] = Place::Shared(contents.shared());
        self.has_moved = true;
    }

    fn is_shared(&self, variable: Value) -> bool {
        matches!(self.common.places[variable.0], Place::Missing | Place::Shared(_))
    }

    /// Sets a variable, or gives an input the data that its later uploads take.
    pub fn write(&mut self, value: Value, data: &dyn Data) -> Result {
        let graph = self.plan.compiled.graph();
        data.extent().check(|| graph.describe(value), graph.ty(value))?;
        match graph.values()[value.0].origin {
            Origin::Input => self.copies.uploads[value.0].fill(&data.bytes()),
            Origin::Variable(_) => {
                self.check_writable(value)?;
                if self.is_shared(value) {
                    self.make_own(value, self.zeroed_copy(value)?);
                }
                self.store(value, &data.bytes())?;
                self.relink()
            }
            _ => fail!(Input, "{} cannot be written: only an input or a variable can", graph.describe(value)),
        }
    }

    /// Sets several variables to row-major bytes of their types. If one may not be written, none is.
    pub fn write_all(&mut self, contents: Vec<(Value, Contents)>) -> Result {
        contents.iter().try_for_each(|(variable, _)| self.check_writable(*variable))?;
        let outcome = contents.into_iter().try_for_each(|(variable, contents)| self.replace(variable, contents));
        self.relink().and(outcome)
    }

    /// A variable as it is now, or another tensor as it was last downloaded. The bytes are aligned for its elements,
    /// and stay available as [`downloaded`](Self::downloaded).
    pub fn read(&mut self, value: Value) -> Result<&[u8]> {
        if self.plan.compiled.graph().is_variable(value) {
            // `contents` borrows the whole session, so the copy is taken out while it is filled.
            let mut copy = std::mem::take(&mut self.copies.downloads[value.0]);
            let outcome = self.contents(value).and_then(|bytes| copy.fill(&bytes));
            self.copies.downloads[value.0] = copy;
            outcome?;
        } else if !self.copies.downloads[value.0].is_filled {
            let tensor = self.plan.compiled.graph().describe(value);
            fail!(Input, "{tensor} has not been downloaded: run a program that has `download` of it");
        }
        Ok(self.downloaded(value))
    }

    /// Gives variables their first contents again. If one may not be written, none is.
    pub fn reset(&mut self, variables: &[Value]) -> Result {
        variables.iter().try_for_each(|&variable| self.check_writable(variable))?;
        let outcome = variables.iter().try_for_each(|&variable| self.initialise(variable));
        self.relink().and(outcome)
    }

    /// Gives every variable its first contents again.
    pub fn reset_all(&mut self) -> Result {
        let variables: Vec<Value> = self.plan.compiled.graph().variables(|_| true).collect();
        self.reset(&variables)
    }

    /// Makes the weights constant for the rest of the session. Writing, loading or resetting them is then an error, and
    /// so is running a program that assigns them.
    ///
    /// The session lets go of their first contents, so [`compiled`](Self::compiled) is then
    /// [without weights](crate::Compiled::without_weights).
    pub fn make_weights_constant(&mut self) {
        self.plan.compiled = self.plan.compiled.clone().without_weights();
        self.has_constant_weights = true;
        let graph = self.plan.compiled.graph().clone();
        for weight in graph.variables(|role| role == Role::Weight) {
            // Sharing only saves memory, so a weight stays as it is if there is no room for its copy.
            if !self.is_shared(weight)
                && graph.mapping(weight).is_none()
                && let Ok(contents) = self.snapshot_of(weight)
            {
                self.share(weight, &contents);
            }
        }
        // If this fails, the next run tries again and reports that.
        let _ = self.relink();
    }

    /// The seed of all random numbers.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// Takes the seed of a checkpoint, whose counters have been restored as variables.
    pub(crate) fn restore_seed(&mut self, seed: u64) {
        self.seed = seed;
    }

    /// Starts all random draws again, from `seed`. Variables that are reset later start from it too.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
        for counter in self.counters() {
            let mut key = [0; size_of::<u64>()];
            Initial::Key.write(
                self.plan.compiled.graph().dtype(counter),
                seed,
                &link::seed_name(self.plan.compiled.graph(), counter),
                &mut key,
            );
            self.store_on_tiles(counter, &key);
        }
    }

    /// The random state, from which [`set_random_state`](Self::set_random_state) repeats the draws that follow.
    pub fn random_state(&mut self) -> Result<RandomState> {
        let counters = self
            .counters()
            .into_iter()
            .map(|counter| self.contents(counter).map(|bytes| bytes.to_vec()))
            .collect::<Result<_>>()?;
        Ok(RandomState { seed: self.seed, counters })
    }

    /// Sets the random state to one from a session of the same graph.
    pub fn set_random_state(&mut self, state: &RandomState) -> Result {
        let counters = self.counters();
        if counters.len() != state.counters.len() {
            fail!(
                Input,
                "the graph draws random numbers in {} places, but the state has {}",
                counters.len(),
                state.counters.len()
            );
        }
        self.seed = state.seed;
        counters.into_iter().zip(&state.counters).try_for_each(|(counter, bytes)| self.store(counter, bytes))
    }

    /// The variable of each operation that draws random numbers.
    fn counters(&self) -> Vec<Value> {
        self.plan.compiled.graph().variables(|role| role == Role::Random).collect()
    }

    pub(super) fn check_writable(&self, value: Value) -> Result {
        let graph = self.plan.compiled.graph();
        if !graph.is_variable(value) {
            fail!(Input, "{} is not a variable", graph.describe(value));
        }
        if self.has_constant_weights && graph.values()[value.0].role == Role::Weight {
            fail!(Input, "{} cannot change, since this session's weights are constant", graph.describe(value));
        }
        Ok(())
    }

    /// Gives a variable its first contents.
    fn initialise(&mut self, variable: Value) -> Result {
        let graph = self.plan.compiled.graph().clone();
        match &graph.values()[variable.0].origin {
            Origin::Variable(Initial::Missing) => {
                self.missing.insert(variable);
                Ok(())
            }
            Origin::Variable(initial) if self.is_remote(variable) && !matches!(initial, Initial::Bytes(_)) => {
                self.initialise_remote(variable, initial)
            }
            _ => self.replace(variable, link::first_contents(&graph, variable, self.seed)?),
        }
    }

    fn zeroed_copy(&self, value: Value) -> Result<Blob> {
        let graph = self.plan.compiled.graph();
        Blob::zeroed(graph.ty(value).bytes())
            .map_err(|error| error.about(format_args!("a copy of {}", graph.describe(value))))
    }

    /// Gives a variable other contents, and leaves it shared if it is. The caller links the plans again.
    pub(super) fn replace(&mut self, variable: Value, contents: Contents) -> Result {
        if !self.is_shared(variable) {
            return self.store(variable, &contents.bytes()?);
        }
        self.share(variable, &contents);
        self.note_change(variable);
        Ok(())
    }

    /// Copies row-major `bytes` into a variable that is not shared. Only a remote buffer in a file can fail.
    fn store(&mut self, variable: Value, bytes: &[u8]) -> Result {
        if self.is_remote(variable) {
            self.write_remote(variable, 0, bytes)?;
            self.note_change(variable);
        } else {
            self.store_on_tiles(variable, bytes);
        }
        Ok(())
    }

    fn store_on_tiles(&mut self, variable: Value, bytes: &[u8]) {
        let Some(layout) = self.plan.compiled.code().layout(variable) else { return };
        layout.store(bytes, &mut self.common.own.blobs[variable.0]);
        self.note_change(variable);
    }

    fn note_change(&mut self, value: Value) {
        self.common.own.note_change(value.0);
        self.stale_inputs.note_write(value);
        if let Some(links) = &mut self.links {
            links.has_new_weights |= self.plan.compiled.graph().values()[value.0].role == Role::Weight;
        }
        // Nothing is linked while a weight is missing.
        self.has_moved |= self.missing.remove(&value);
    }

    /// The present elements of a variable or a constant, in row-major order. Unlike [`read`](Self::read), it keeps no copy.
    pub fn contents(&self, value: Value) -> Result<Elements<'_>> {
        let compiled = &self.plan.compiled;
        if self.missing.contains(&value) {
            fail!(Input, "{} has not been loaded or written", compiled.graph().describe(value));
        }
        let copy = match (&self.common.places[value.0], compiled.code().layout(value)) {
            (Place::Shared(contents), _) => return contents.bytes().map(Elements::Counted),
            (&Place::Own(slot), Some(layout)) if layout.is_row_major() => {
                return Ok(Elements::Borrowed(&self.common.own.blobs[slot]));
            }
            (&Place::Own(slot), Some(layout)) => {
                let mut copy = self.zeroed_copy(value)?;
                layout.load(&self.common.own.blobs[slot], &mut copy);
                copy
            }
            (Place::File(file), _) => {
                let mut copy = self.zeroed_copy(value)?;
                file.read(0, &mut copy)?;
                copy
            }
            _ => {
                let constant =
                    link::first_contents(compiled.graph(), value, compiled.options().saved.seed.unwrap_or(0))?;
                return constant.bytes().map(Elements::Counted);
            }
        };
        Ok(Elements::Counted(copy.into()))
    }

    /// The present elements of a variable, which later changes leave as they are. A shared weight is not copied.
    pub fn snapshot_of(&self, variable: Value) -> Result<Contents> {
        match &self.common.places[variable.0] {
            Place::Shared(contents) if !self.missing.contains(&variable) => Ok(contents.clone()),
            _ => Ok(Blob::copy_of(&self.contents(variable)?)?.into()),
        }
    }
}
