//! The data that the host passes for tensors.

use std::borrow::Cow;

use tilewright_compiler::{Type, Value};
use tilewright_runtime::{Result, fail};

/// The host's data for one tensor, of that tensor's element type.
pub trait Data {
    /// The elements in row-major order. They are copied only if they lie in another order.
    fn bytes(&self) -> Cow<'_, [u8]>;

    /// How many there are.
    fn extent(&self) -> Extent<'_>;
}

/// The data for several tensors, as a function that shows each in turn to a visitor. Unlike a slice, it can be made
/// from any nesting of tuples and arrays without allocating.
pub type DataList<'a> = &'a dyn Fn(&mut dyn FnMut(&dyn Data));

/// How much data there is.
#[derive(Clone, Copy, Debug)]
pub enum Extent<'a> {
    /// So many elements, without a shape.
    Flat(usize),
    /// An array of this shape.
    Shaped(&'a [usize]),
}

impl Extent<'_> {
    pub(super) fn fits(self, shape: &[usize]) -> bool {
        match self {
            Self::Flat(count) => count == shape.iter().product::<usize>(),
            Self::Shaped(given) => given == shape,
        }
    }

    /// Fails unless it fits `ty`. `name` gives the subject of the message.
    pub(super) fn check(self, name: impl FnOnce() -> String, ty: &Type) -> Result {
        match self {
            _ if self.fits(&ty.shape) => Ok(()),
            Self::Flat(given) => {
                let row: usize = ty.shape.iter().skip(1).product();
                let is_batch = row > 1 && given > 0 && given.is_multiple_of(row);
                let hint = if is_batch { "; `Graph::for_any_size` makes a program for any size of batch" } else { "" };
                fail!(Input, "{} is {ty}, which has {} elements, but {given} were given{hint}", name(), ty.elements())
            }
            Self::Shaped(given) => fail!(Input, "{} is {ty}, but the array's shape is {given:?}", name()),
        }
    }
}

/// Tensors, each paired with the data at its position.
#[derive(Clone, Copy)]
pub(super) struct Arguments<'a> {
    pub values: &'a [Value],
    pub data: DataList<'a>,
}

impl Arguments<'_> {
    pub fn for_each(self, mut work: impl FnMut(Value, &dyn Data)) {
        let mut values = self.values.iter();
        (self.data)(&mut |data| {
            if let Some(&value) = values.next() {
                work(value, data);
            }
        });
    }

    pub fn try_for_each(self, mut work: impl FnMut(Value, &dyn Data) -> Result) -> Result {
        let mut outcome = Ok(());
        self.for_each(|value, data| {
            if outcome.is_ok() {
                outcome = work(value, data);
            }
        });
        outcome
    }
}
