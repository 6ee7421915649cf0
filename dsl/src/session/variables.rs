//! Reading and writing variables and the random state.

use std::borrow::Cow;

use tilewright_compiler::{Initial, Origin, Role, Value};
use tilewright_runtime::{Element, Result, fail, zeroed_vec};

use super::{Fetch, HostData, Session};
use crate::module::ParameterList;
use crate::shape::Shape;
use crate::{Module, Replica, Tensor};

/// Where each place that draws random numbers stands.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RandomState {
    seed: u64,
    counters: Vec<Vec<u8>>,
}

impl Session {
    /// Sets a variable, or gives an input the data that its later uploads take.
    ///
    /// [`Compiled::tensor`](crate::Compiled::tensor) finds either by name.
    pub fn write<T: Element, S: Shape>(&mut self, tensor: Tensor<T, S>, data: impl HostData<T>) -> Result {
        let (value, bytes) = (self.value(tensor.handle)?, &data.__bytes());
        self.check_extent(value, data.__extent())?;
        match self.compiled.graph.values()[value.0].origin {
            Origin::Input => self.written[value.0].fill(bytes),
            Origin::Variable(_) => self.check_writable(value).and_then(|()| self.store(value, bytes)),
            _ => fail!(
                Input,
                "{} cannot be written: only an input or a variable can",
                self.compiled.graph.describe(value)
            ),
        }
    }

    /// A variable as it is now, or another tensor as it was last downloaded.
    pub fn read<T: Element, S: Shape>(&mut self, tensor: Tensor<T, S>) -> Result<S::Host<'_, T>> {
        let value = self.value(tensor.handle)?;
        if self.compiled.graph.is_variable(value) {
            let mut staging = std::mem::take(&mut self.downloaded[value.0]);
            let filled = self.contents(value).and_then(|bytes| staging.fill(&bytes));
            self.downloaded[value.0] = staging;
            filled?;
        } else if !self.downloaded[value.0].is_filled {
            fail!(
                Input,
                "{} has not been downloaded: run a program that has `download` of it",
                self.compiled.graph.describe(value)
            );
        }
        Ok(Tensor::<T, S>::fetch(&mut || self.downloaded[value.0].bytes()))
    }

    /// Gives a variable, or each of a module's, its first contents again.
    pub fn reset(&mut self, variables: impl Module) -> Result {
        let mut list = ParameterList::default();
        list.add(&variables);
        let values = list.0.into_iter().chain(list.1).map(|handle| self.value(handle)).collect::<Result<_>>()?;
        self.reset_values(values)
    }

    /// Gives every variable its first contents again: weights, optimiser state, remote buffers and the random state.
    pub fn reset_all(&mut self) -> Result {
        self.reset_values(self.compiled.graph.variables(|_| true).collect())
    }

    fn reset_values(&mut self, values: Vec<Value>) -> Result {
        values.iter().try_for_each(|&value| self.check_writable(value))?;
        values.into_iter().try_for_each(|value| self.initialise(value))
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

    /// Starts all random draws again, from `seed`. Variables that are reset later start from it too.
    pub fn set_seed(&mut self, seed: u64) {
        self.seed = seed;
        for counter in self.counters() {
            let mut key = [0; size_of::<u64>()];
            Initial::Key.write(self.compiled.graph.dtype(counter), seed, &self.seed_name(counter), &mut key);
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

    fn counters(&self) -> Vec<Value> {
        self.compiled.graph.variables(|role| role == Role::Random).collect()
    }

    pub(super) fn check_writable(&self, value: Value) -> Result {
        let graph = &self.compiled.graph;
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
        let graph = self.compiled.graph.clone();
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
                let mut bytes = self.room_for(value)?;
                initial.write(graph.dtype(value), self.seed, &self.seed_name(value), &mut bytes);
                self.store(value, &bytes)
            }
        }
    }

    /// The name from which, together with the seed, a variable's random contents are drawn.
    pub(super) fn seed_name(&self, value: Value) -> String {
        self.compiled.graph.values()[value.0].name.clone().unwrap_or_else(|| value.0.to_string())
    }

    fn room_for(&self, value: Value) -> Result<Vec<u8>> {
        let graph = &self.compiled.graph;
        zeroed_vec(graph.ty(value).bytes())
            .map_err(|error| error.about(format_args!("a copy of {}", graph.describe(value))))
    }

    /// Copies row-major `bytes` into a leaf. Only a remote buffer in a file can fail.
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
        let Some(place) = &self.compiled.code.places[value.0] else { return };
        place.store(bytes, self.engine.buffer(place.buffer));
        self.note_change(value);
    }

    fn note_change(&mut self, value: Value) {
        self.version += 1;
        self.watches.assign(value);
        if let Some(links) = &mut self.links {
            links.has_new_weights |= self.compiled.graph.values()[value.0].role == Role::Weight;
        }
        self.missing.remove(&value);
    }

    /// A variable in row-major order.
    pub(crate) fn contents(&mut self, value: Value) -> Result<Cow<'_, [u8]>> {
        let Some(place) = self.compiled.code.places[value.0].as_ref().filter(|_| !self.missing.contains(&value)) else {
            fail!(Input, "{} has not been loaded or written", self.compiled.graph.describe(value));
        };
        let is_in_file = self.engine.is_in_file(place.buffer);
        if place.is_row_major() && !is_in_file {
            return Ok(Cow::Borrowed(self.engine.buffer(place.buffer)));
        }
        let mut bytes = self.room_for(value)?;
        if is_in_file {
            self.engine.read(place.buffer, 0, &mut bytes)?;
        } else {
            place.load(self.engine.buffer(place.buffer), &mut bytes);
        }
        Ok(bytes.into())
    }
}
