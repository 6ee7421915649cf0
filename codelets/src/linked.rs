//! Serialising slice and tile codelets. They are stored by name, with their scalar arguments, and must be linked into
//! the reader.

use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::Error as _};

use crate::built_in::Family;
pub use crate::slice::Identity;
use crate::slice::SliceCodelet;
use crate::tile::TileCodelet;

/// A codelet of this program, and how to make it from stored scalars.
pub struct Linked<C>(pub fn() -> Identity, pub fn(&[Vec<u8>]) -> Option<C>);

impl<C> Clone for Linked<C> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<C> Copy for Linked<C> {}

/// The generic codelets that have been used. The linker cannot list those, so they register at run time.
type Registered<C> = Vec<(Identity, Linked<C>)>;

/// A kind of codelet that is stored by name.
pub trait Named: Sized + 'static {
    /// What messages call the kind.
    const KIND: &'static str;

    /// Those of this kind that have registered.
    fn registered() -> MutexGuard<'static, Registered<Self>>;

    /// Those that the linker has listed.
    fn listed() -> Registered<Self>;
}

macro_rules! kinds {
    ($($codelet:ty: $kind:literal),*) => {$(
        #[cfg(feature = "dynamic")]
        inventory::collect!(Linked<$codelet>);

        impl Named for $codelet {
            const KIND: &'static str = $kind;

            fn registered() -> MutexGuard<'static, Registered<Self>> {
                static REGISTERED: Mutex<Registered<$codelet>> = Mutex::new(Vec::new());
                REGISTERED.lock().unwrap_or_else(PoisonError::into_inner)
            }

            fn listed() -> Registered<Self> {
                #[cfg(feature = "dynamic")]
                return inventory::iter::<Linked<Self>>().map(|linked| (linked.0(), *linked)).collect();
                #[cfg(not(feature = "dynamic"))]
                Vec::new()
            }
        }
    )*};
}
kinds!(SliceCodelet: "slice", TileCodelet: "tile");

impl<C: Named> Linked<C> {
    /// Registers the codelet, so that this process can load programs that use it.
    pub fn register(self) {
        let identity = self.0();
        let mut registered = C::registered();
        let lacks = |known: &Registered<C>| known.iter().all(|(other, _)| *other != identity);
        if lacks(&registered) && lacks(&C::listed()) {
            registered.push((identity, self));
        }
    }
}

fn write<S: Serializer>(identity: &Identity, scalars: Option<&Vec<Vec<u8>>>, serializer: S) -> Result<S::Ok, S::Error> {
    let name = &identity.name;
    let unstorable =
        || S::Error::custom(format!("the codelet `{name}` takes a scalar that serde cannot write and read"));
    (identity, scalars.ok_or_else(unstorable)?).serialize(serializer)
}

fn read<'de, C: Named, D: Deserializer<'de>>(deserializer: D) -> Result<C, D::Error> {
    let (wanted, scalars) = <(Identity, Vec<Vec<u8>>)>::deserialize(deserializer)?;
    let is_wanted = |identity: &Identity| identity.name == wanted.name && identity.signature == wanted.signature;
    let mut found = Vec::from_iter(C::registered().iter().filter(|(identity, _)| is_wanted(identity)).cloned());
    found.extend(C::listed().into_iter().filter(|(identity, _)| is_wanted(identity)));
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
    Err(D::Error::custom(format!("the {} codelet `{}({})` {problem}", C::KIND, wanted.name, wanted.signature)))
}

impl Serialize for SliceCodelet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write(&self.identity, self.scalars.as_ref(), serializer)
    }
}

impl<'de> Deserialize<'de> for SliceCodelet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        read(deserializer)
    }
}

impl Serialize for TileCodelet {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        write(&self.identity(), self.scalars().as_ref(), serializer)
    }
}

impl<'de> Deserialize<'de> for TileCodelet {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        static BUILT_IN: Once = Once::new();
        if const { cfg!(feature = "dynamic") } {
            BUILT_IN.call_once(|| crate::built_in::families::ALL.iter().for_each(Family::register));
        }
        read(deserializer)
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
