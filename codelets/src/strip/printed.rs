//! What the codelets of a generated crate are written in, and how its programs find them.

use std::cell::Cell;

use serde::{Deserialize, Serialize};
use tilewright_runtime::simd::{Simd, Stored, math};
use tilewright_runtime::{Cpu, DType, Result, fail};

pub use super::integer::apply;
use super::integer::{of_float, to_float};
use super::{IntegerRegister, Registers};
use crate::expr::ops::{Grid, binary_table, comparison_table, round_at_random, unary_table};

/// A codelet of a generated crate.
pub type Codelet = fn(&mut Call<'_, '_>) -> Result;

thread_local! {
    /// The codelets of the crate whose plan this thread is reading. Serde has no other way to pass them down.
    static CODELETS: Cell<&'static [Codelet]> = const { Cell::new(&[]) };
}

/// Runs `read`, in which the programs that are deserialised call `codelets`.
pub fn linking<R>(codelets: &'static [Codelet], read: impl FnOnce() -> R) -> R {
    let outer = CODELETS.replace(codelets);
    let result = read();
    CODELETS.set(outer);
    result
}

/// One of a crate's codelets. It is stored as its index among them.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "usize", into = "usize")]
pub(super) struct Printed {
    index: usize,
    code: Option<Codelet>,
}

impl Printed {
    pub fn unlinked(index: usize) -> Self {
        Self { index, code: None }
    }

    #[inline]
    pub fn run(self, call: &mut Call<'_, '_>) -> Result {
        let Some(code) = self.code else { fail!(Internal, "the printed codelet {} is not linked", self.index) };
        code(call)
    }
}

impl From<usize> for Printed {
    fn from(index: usize) -> Self {
        Self { index, code: CODELETS.get().get(index).copied() }
    }
}

impl From<Printed> for usize {
    fn from(printed: Printed) -> Self {
        printed.index
    }
}

/// The registers on which a codelet works, for one strip.
pub struct Call<'a, 'b> {
    /// The instructions to run with.
    pub cpu: Cpu,
    pub(super) registers: &'a mut Registers<'b>,
    pub(super) integers: &'a mut [IntegerRegister],
    pub(super) arguments: &'a [usize],
    pub(super) results: &'a [usize],
}

/// What a register holds.
#[derive(Clone, Copy)]
#[allow(missing_docs)]
pub enum Kind {
    Float,
    Integer,
}

/// The elements of a register, as [`apply`] takes and gives them.
#[derive(Clone, Copy)]
enum Elements<'a> {
    Floats(&'a [Cell<f32>]),
    Integers(&'a [Cell<i64>]),
}

impl Call<'_, '_> {
    /// Sets each vector of the results to `body` of those of the arguments.
    #[inline(always)]
    pub fn on_vectors<S: Simd, const I: usize, const O: usize>(
        &mut self,
        simd: S,
        body: impl Fn([S::Vector; I]) -> [S::Vector; O],
    ) {
        self.registers.map(simd, self.arguments, self.results, body);
    }

    /// The same for each element, where the arguments and the results have these kinds.
    #[inline(always)]
    pub fn on_elements<const I: usize, const O: usize>(
        &mut self,
        (arguments, results): ([Kind; I], [Kind; O]),
        body: impl Fn([i64; I]) -> Result<[i64; O]>,
    ) -> Result {
        let length = self.registers.length();
        let floats = Cell::from_mut(self.registers.own()).as_slice_of_cells();
        let integers = Cell::from_mut(&mut *self.integers).as_slice_of_cells();
        let elements = |kind: Kind, register: usize| match kind {
            Kind::Float => Elements::Floats(&floats[register].as_array_of_cells()[..length]),
            Kind::Integer => Elements::Integers(&integers[register].as_array_of_cells()[..length]),
        };
        let sources: [_; I] = std::array::from_fn(|index| elements(arguments[index], self.arguments[index]));
        let targets: [_; O] = std::array::from_fn(|index| elements(results[index], self.results[index]));
        for at in 0..length {
            let values = body(sources.map(|source| match source {
                Elements::Floats(floats) => of_float(floats[at].get()),
                Elements::Integers(integers) => integers[at].get(),
            }))?;
            for (target, value) in targets.into_iter().zip(values) {
                match target {
                    Elements::Floats(floats) => floats[at].set(to_float(value)),
                    Elements::Integers(integers) => integers[at].set(value),
                }
            }
        }
        Ok(())
    }
}

/// The operations on floats, with the interpreter's meaning. A truth value is 0 or 1.
#[derive(Clone, Copy)]
pub struct Vectors<S>(pub S);

macro_rules! unary {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        #[inline(always)]
        pub fn $method(self, a: S::Vector) -> S::Vector {
            $code(self.0, a)
        }
    )*};
}

macro_rules! binary {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        #[inline(always)]
        pub fn $method(self, a: S::Vector, b: S::Vector) -> S::Vector {
            $code(self.0, a, b)
        }
    )*};
}

macro_rules! comparison {
    ($($method:ident $variant:ident $code:expr),*) => {$(
        #[inline(always)]
        pub fn $method(self, a: S::Vector, b: S::Vector) -> S::Vector {
            self.0.select($code(self.0, a, b), self.0.splat(1.0), self.0.splat(0.0))
        }
    )*};
}

#[allow(missing_docs)]
impl<S: Simd> Vectors<S> {
    unary_table!(unary);
    binary_table!(binary);
    comparison_table!(comparison);

    #[inline(always)]
    pub fn constant(self, value: f32) -> S::Vector {
        self.0.splat(value)
    }

    #[inline(always)]
    pub fn mul_add(self, a: S::Vector, b: S::Vector, c: S::Vector) -> S::Vector {
        self.0.mul_add(a, b, c)
    }

    #[inline(always)]
    pub fn select(self, test: S::Vector, a: S::Vector, b: S::Vector) -> S::Vector {
        self.0.select(self.0.equal(test, self.0.splat(0.0)), b, a)
    }

    #[inline(always)]
    pub fn round_to<T: Stored>(self, a: S::Vector) -> S::Vector {
        T::round(self.0, a)
    }

    #[inline(always)]
    pub fn round_at_random(self, dtype: DType, a: S::Vector, chance: S::Vector) -> S::Vector {
        round_at_random(self.0, a, chance, Grid::of(dtype))
    }
}
