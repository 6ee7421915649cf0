//! Reading and writing variables, remote buffers and the random state.

use tilewright_compiler::Value;
use tilewright_runtime::{Element, Result};

use super::data::Untyped;
use super::{Fetch, HostData, Session};
use crate::layers::module::ParameterList;
use crate::shape::Shape;
use crate::{Module, RandomState, RemoteBuffer, Snapshot, Tensor};

impl Session {
    /// Sets a variable, or gives an input the data that its later uploads take.
    ///
    /// [`Compiled::tensor`](crate::Compiled::tensor) finds either by name.
    pub fn write<T: Element, S: Shape>(&mut self, tensor: Tensor<T, S>, data: impl HostData<T>) -> Result {
        self.untyped.write(self.compiled.value(tensor.handle)?, &Untyped::new(&data))
    }

    /// A variable as it is now, or another tensor as it was last downloaded.
    pub fn read<T: Element, S: Shape>(&mut self, tensor: Tensor<T, S>) -> Result<S::Host<'_, T>> {
        let bytes = self.untyped.read(self.compiled.value(tensor.handle)?)?;
        Ok(Tensor::<T, S>::fetch(&mut || bytes))
    }

    /// Gives a variable, or each of a module's, its first contents again.
    pub fn reset(&mut self, variables: impl Module) -> Result {
        let variables = self.values(ParameterList::of(variables))?;
        self.untyped.reset(&variables)
    }

    fn values(&self, list: ParameterList) -> Result<Vec<Value>> {
        list.all.into_iter().map(|handle| self.compiled.value(handle)).collect()
    }

    /// Keeps in memory what [`save_weights`](Self::save_weights) would write, for [`restore`](Self::restore).
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.untyped.snapshot_weights()
    }

    /// As [`snapshot`](Self::snapshot), for a variable or for those of a module.
    pub fn snapshot_of(&self, variables: impl Module) -> Result<Snapshot> {
        self.untyped.snapshot_variables(&self.values(ParameterList::of(variables))?)
    }

    /// Returns to a snapshot. It may come from any session whose variables have the same names and shapes.
    pub fn restore(&mut self, snapshot: &Snapshot) -> Result {
        self.untyped.restore_snapshot(snapshot)
    }

    /// Gives every variable its first contents again: weights, optimiser state, remote buffers and the random state.
    pub fn reset_all(&mut self) -> Result {
        self.untyped.reset_all()
    }

    /// Makes the weights constant for the rest of the session. Writing, loading or resetting them is then an error, and
    /// so is running a program that assigns them.
    ///
    /// The session lets go of their first contents, so [`compiled`](Self::compiled) is then
    /// [without weights](crate::Compiled::without_weights).
    pub fn make_weights_constant(&mut self) {
        self.untyped.make_weights_constant();
        self.compiled.untyped = self.untyped.compiled().clone();
    }

    /// An entry of a remote buffer.
    pub fn read_entry<T: Element, S: Shape>(
        &mut self,
        buffer: RemoteBuffer<T, S>,
        index: usize,
    ) -> Result<S::Host<'_, T>> {
        let bytes = self.untyped.read_entry(self.compiled.value(buffer.handle)?, index)?;
        Ok(Tensor::<T, S>::fetch(&mut || bytes))
    }

    /// Replaces an entry of a remote buffer.
    pub fn write_entry<T: Element, S: Shape>(
        &mut self,
        buffer: RemoteBuffer<T, S>,
        index: usize,
        data: impl HostData<T>,
    ) -> Result {
        self.untyped.write_entry(self.compiled.value(buffer.handle)?, index, &Untyped::new(&data))
    }
}

/// Random numbers.
impl Session {
    /// The seed of all random numbers.
    pub fn seed(&self) -> u64 {
        self.untyped.seed()
    }

    /// Starts all random draws again, from `seed`. Variables that are reset later start from it too.
    pub fn set_seed(&mut self, seed: u64) {
        self.untyped.set_seed(seed);
    }

    /// The random state, from which [`set_random_state`](Self::set_random_state) repeats the draws that follow.
    pub fn random_state(&mut self) -> Result<RandomState> {
        self.untyped.random_state()
    }

    /// Sets the random state to one from a session of the same graph.
    pub fn set_random_state(&mut self, state: &RandomState) -> Result {
        self.untyped.set_random_state(state)
    }
}
