//! Serialising slice codelets. They are stored by name, with their scalar arguments, and must be linked into the reader.

use std::sync::{Mutex, PoisonError};

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error as _};

pub use crate::slice::Identity;
use crate::slice::SliceCodelet;

/// A slice codelet of this program, and how to make it from stored scalars.
#[derive(Clone, Copy)]
pub struct LinkedSlice(pub fn() -> Identity, pub fn(&[Vec<u8>]) -> Option<SliceCodelet>);
inventory::collect!(LinkedSlice);

/// The generic codelets that have been used. The linker cannot list those, so they register at run time.
static REGISTERED: Mutex<Vec<(Identity, LinkedSlice)>> = Mutex::new(Vec::new());

impl LinkedSlice {
    /// Registers the codelet, so that this process can load programs that use it.
    pub fn register(self) {
        let identity = self.0();
        let mut registered = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner);
        if registered.iter().all(|(other, _)| *other != identity) {
            registered.push((identity, self));
        }
    }
}

impl Serialize for SliceCodelet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let unstorable =
            || S::Error::custom(format!("the codelet `{}` takes a scalar that serde cannot write and read", self.name));
        (&self.identity, self.scalars.as_ref().ok_or_else(unstorable)?).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for SliceCodelet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (wanted, scalars) = <(Identity, Vec<Vec<u8>>)>::deserialize(deserializer)?;
        let mut found = REGISTERED.lock().unwrap_or_else(PoisonError::into_inner).clone();
        found.extend(inventory::iter::<LinkedSlice>().map(|linked| (linked.0(), *linked)));
        found.retain(|(identity, _)| identity.name == wanted.name && identity.signature == wanted.signature);
        if found.len() > 1 && found.iter().any(|(identity, _)| *identity == wanted) {
            found.retain(|(identity, _)| *identity == wanted);
        }
        let problem = match found[..] {
            [(_, linked)] => match linked.1(&scalars) {
                Some(codelet) => return Ok(codelet),
                None => "was saved with scalars of other types",
            },
            [] => "is not linked into this program; a generic one also needs a call of its `register()`",
            _ => "is defined more than once in this program",
        };
        Err(D::Error::custom(format!("the slice codelet `{}({})` {problem}", wanted.name, wanted.signature)))
    }
}

/// A scalar's type, on which method resolution finds [`Storable`] or else [`Unstorable`].
pub struct Scalar<T>(pub std::marker::PhantomData<T>);

/// The methods that are found for a scalar type that serde can serialise.
pub trait Storable<T> {
    /// Serialises the scalar.
    fn encode(&self, value: &T) -> Option<Vec<u8>>;
    /// Deserialises the scalar.
    fn decode(&self, bytes: &[u8]) -> Option<T>;
}

impl<T: Serialize + DeserializeOwned> Storable<T> for Scalar<T> {
    fn encode(&self, value: &T) -> Option<Vec<u8>> {
        postcard::to_allocvec(value).ok()
    }

    fn decode(&self, bytes: &[u8]) -> Option<T> {
        postcard::from_bytes(bytes).ok()
    }
}

/// The fallback for any other scalar type.
pub trait Unstorable<T> {
    /// Always `None`.
    fn encode(&self, _: &T) -> Option<Vec<u8>> {
        None
    }

    /// Always `None`.
    fn decode(&self, _: &[u8]) -> Option<T> {
        None
    }
}

impl<T> Unstorable<T> for &Scalar<T> {}

/// The bytes of each scalar, or `None` if any cannot be serialised.
pub fn all_stored<const N: usize>(scalars: [Option<Vec<u8>>; N]) -> Option<Vec<Vec<u8>>> {
    scalars.into_iter().collect()
}
