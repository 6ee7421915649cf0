//! Reading and writing variables and the random state.

use std::borrow::Cow;

use tilewright_compiler::{Initial, Origin, Role, Value};
use tilewright_runtime::{Result, fail, zeroed_vec};

use super::{Data, Session};
use crate::Replica;

/// The seed, and how far each operation that draws random numbers has come.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RandomState {
    seed: u64,
    counters: Vec<Vec<u8>>,
}

impl Session {
    /// Sets a variable, or gives an input the data that its later uploads take.
    pub fn write(&mut self, value: Value, data: &dyn Data) -> Result {
        let graph = self.compiled.graph();
        data.extent().check(|| graph.describe(value), graph.ty(value))?;
        match graph.values()[value.0].origin {
            Origin::Input => self.copies.uploads[value.0].fill(&data.bytes()),
            Origin::Variable(_) => {
                self.check_writable(value)?;
                self.store(value, &data.bytes())
            }
            _ => fail!(Input, "{} cannot be written: only an input or a variable can", graph.describe(value)),
        }
    }

    /// Sets several variables to row-major bytes of their types. If one may not be written, none is.
    pub fn write_all(&mut self, contents: Vec<(Value, Cow<'_, [u8]>)>) -> Result {
        contents.iter().try_for_each(|(variable, _)| self.check_writable(*variable))?;
        contents.into_iter().try_for_each(|(variable, bytes)| self.store(variable, &bytes))
    }

    /// A variable as it is now, or another tensor as it was last downloaded. The bytes are aligned for its elements,
    /// and stay available as [`downloaded`](Self::downloaded).
    pub fn read(&mut self, value: Value) -> Result<&[u8]> {
        if self.compiled.graph().is_variable(value) {
            // `contents` borrows the whole session, so the copy is taken out while it is filled.
            let mut copy = std::mem::take(&mut self.copies.downloads[value.0]);
            let outcome = self.contents(value).and_then(|bytes| copy.fill(&bytes));
            self.copies.downloads[value.0] = copy;
            outcome?;
        } else if !self.copies.downloads[value.0].is_filled {
            let tensor = self.compiled.graph().describe(value);
            fail!(Input, "{tensor} has not been downloaded: run a program that has `download` of it");
        }
        Ok(self.downloaded(value))
    }

    /// Gives variables their first contents again. If one may not be written, none is.
    pub fn reset(&mut self, variables: &[Value]) -> Result {
        variables.iter().try_for_each(|&variable| self.check_writable(variable))?;
        variables.iter().try_for_each(|&variable| self.initialise(variable))
    }

    /// Gives every variable its first contents again.
    pub fn reset_all(&mut self) -> Result {
        let variables: Vec<Value> = self.compiled.graph().variables(|_| true).collect();
        self.reset(&variables)
    }

    /// Makes the weights constant for the rest of the session. Writing, loading or resetting them is then an error, and
    /// so is running a program that assigns them.
    ///
    /// The session lets go of their first contents, so [`compiled`](Self::compiled) is then
    /// [without weights](crate::Compiled::without_weights).
    pub fn make_weights_constant(&mut self) {
        self.compiled = self.compiled.clone().without_weights();
        self.has_constant_weights = true;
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
            Initial::Key.write(self.compiled.graph().dtype(counter), seed, &self.seed_name(counter), &mut key);
            self.store_on_tiles(counter, &key);
        }
    }

    /// The random state, from which [`set_random_state`](Self::set_random_state) repeats the draws that follow.
    pub fn random_state(&mut self) -> Result<RandomState> {
        let counters = self
            .counters()
            .into_iter()
            .map(|counter| self.contents(counter).map(Cow::into_owned))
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
        self.compiled.graph().variables(|role| role == Role::Random).collect()
    }

    pub(super) fn check_writable(&self, value: Value) -> Result {
        let graph = self.compiled.graph();
        if !graph.is_variable(value) {
            fail!(Input, "{} is not a variable", graph.describe(value));
        }
        if self.has_constant_weights && graph.values()[value.0].role == Role::Weight {
            fail!(Input, "{} cannot change, since this session's weights are constant", graph.describe(value));
        }
        Ok(())
    }

    /// Gives a variable or a constant its first contents.
    pub(super) fn initialise(&mut self, value: Value) -> Result {
        let graph = self.compiled.graph().clone();
        let (Origin::Variable(initial) | Origin::Constant(initial)) = &graph.values()[value.0].origin else {
            return Ok(());
        };
        match initial {
            Initial::Missing => {
                self.missing.insert(value);
                Ok(())
            }
            Initial::Bytes(bytes) => self.store(value, bytes),
            Initial::Replica => self.store(value, &(Replica::current_index() as u32).to_ne_bytes()),
            _ if self.remote_buffer(value).is_some() => self.initialise_remote(value, initial),
            _ => {
                let mut bytes = self.zeroed_copy(value)?;
                initial.write(graph.dtype(value), self.seed, &self.seed_name(value), &mut bytes);
                self.store(value, &bytes)
            }
        }
    }

    /// The name from which, together with the seed, a variable's random contents are drawn.
    pub(super) fn seed_name(&self, value: Value) -> String {
        self.compiled.graph().values()[value.0].name.clone().unwrap_or_else(|| value.0.to_string())
    }

    fn zeroed_copy(&self, value: Value) -> Result<Vec<u8>> {
        let graph = self.compiled.graph();
        zeroed_vec(graph.ty(value).bytes())
            .map_err(|error| error.about(format_args!("a copy of {}", graph.describe(value))))
    }

    /// Copies row-major `bytes` into a variable or a constant. Only a remote buffer in a file can fail.
    pub(super) fn store(&mut self, value: Value, bytes: &[u8]) -> Result {
        match self.remote_buffer(value) {
            Some(buffer) => {
                self.engine.write(buffer, 0, bytes)?;
                self.note_change(value);
            }
            None => self.store_on_tiles(value, bytes),
        }
        Ok(())
    }

    fn store_on_tiles(&mut self, value: Value, bytes: &[u8]) {
        let Some(view) = &self.compiled.code().views[value.0] else { return };
        view.store(bytes, self.engine.buffer(view.buffer));
        self.note_change(value);
    }

    fn note_change(&mut self, value: Value) {
        self.version += 1;
        self.stale_inputs.note_write(value);
        if let Some(links) = &mut self.links {
            links.has_new_weights |= self.compiled.graph().values()[value.0].role == Role::Weight;
        }
        self.missing.remove(&value);
    }

    /// The present elements of a variable or a constant, in row-major order. Unlike [`read`](Self::read), it keeps no copy.
    pub fn contents(&mut self, value: Value) -> Result<Cow<'_, [u8]>> {
        let Some(view) = self.compiled.code().views[value.0].as_ref().filter(|_| !self.missing.contains(&value)) else {
            fail!(Input, "{} has not been loaded or written", self.compiled.graph().describe(value));
        };
        let is_in_file = self.engine.is_in_file(view.buffer);
        if view.is_row_major() && !is_in_file {
            return Ok(Cow::Borrowed(self.engine.buffer(view.buffer)));
        }
        let mut bytes = self.zeroed_copy(value)?;
        if is_in_file {
            self.engine.read(view.buffer, 0, &mut bytes)?;
        } else {
            view.load(self.engine.buffer(view.buffer), &mut bytes);
        }
        Ok(bytes.into())
    }
}
