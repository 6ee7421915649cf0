//! Every kernel, so that an executable can be written and read. The encoding may change with any build.

use std::{any::Any, fmt, sync::Arc};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize, Serializer, ser::Error as _};
use tilewright_runtime::{Cpu, Kernel, Operands};

use crate::gemm::{self, integer, narrow, pack, winograd};
use crate::{index, map, quantise, random, slice, sparse, tile};

/// Defines `$writer`, which serialises a `dyn $trait` as one of the listed types, and `$reader`, which reads that.
/// Only those types have the trait `$marker`.
#[macro_export]
macro_rules! stored_as_one_of {
    ($writer:ident, $reader:ident, $marker:ident, $trait:ident: $($name:ident $type:ty,)*) => {
        /// A type that can be written and read.
        #[diagnostic::on_unimplemented(message = "`{Self}` cannot be stored", note = "list it in `stored_as_one_of!`")]
        pub trait $marker {}
        $(impl $marker for $type {})*

        /// Serialises the trait object that it wraps.
        pub struct $writer<'a>(pub &'a dyn $trait);

        impl Serialize for $writer<'_> {
            fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
                #[derive(Serialize)]
                enum Known<'a> { $($name(&'a $type)),* }
                $(if let Some(known) = (self.0 as &dyn Any).downcast_ref() { return Known::$name(known).serialize(serializer); })*
                Err(S::Error::custom(format!("{:?} cannot be stored", self.0)))
            }
        }

        #[derive(Deserialize)]
        #[allow(clippy::large_enum_variant)]
        enum Known { $($name($type)),* }

        /// A deserialised trait object.
        #[derive(Deserialize)]
        #[serde(from = "Known")]
        pub struct $reader(pub Arc<dyn $trait>);

        impl From<Known> for $reader {
            fn from(known: Known) -> Self {
                match known { $(Known::$name(known) => Self(Arc::new(known))),* }
            }
        }
    };
}

/// Reads one type of kernel. Unlike [`KernelReader`], it links the code of no other.
#[derive(Clone, Copy)]
pub struct Reader {
    /// Its name in [`readers`].
    pub name: &'static str,
    /// Takes the kernel from the start of some bytes.
    pub read: fn(&mut &[u8]) -> postcard::Result<Arc<dyn Kernel>>,
}

fn read<K: Kernel + DeserializeOwned>(bytes: &mut &[u8]) -> postcard::Result<Arc<dyn Kernel>> {
    let (kernel, rest) = postcard::take_from_bytes::<K>(bytes)?;
    *bytes = rest;
    Ok(Arc::new(Undescribed(kernel)))
}

/// A kernel without the code that prints its parameters, which nothing in a generated crate would call.
struct Undescribed<K>(K);

impl<K> fmt::Debug for Undescribed<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Kernel")
    }
}

impl<K: Kernel> Kernel for Undescribed<K> {
    fn run(&self, cpu: Cpu, operands: &Operands<'_>) -> tilewright_runtime::Result {
        self.0.run(cpu, operands)
    }
}

macro_rules! kernels {
    ($($name:ident $type:ty,)*) => {
        stored_as_one_of!(KernelWriter, KernelReader, StoredKernel, Kernel: $($name $type,)*);

        /// A [`Reader`] for each type of kernel.
        #[allow(non_upper_case_globals, missing_docs)]
        pub mod readers {
            use super::*;

            $(pub const $name: Reader = Reader { name: stringify!($name), read: read::<$type> };)*
        }

        /// The name of the [`Reader`] for `kernel`, and the bytes that that takes.
        #[inline]
        pub fn for_reader(kernel: &dyn Kernel) -> Option<(&'static str, Vec<u8>)> {
            $(if let Some(known) = (kernel as &dyn Any).downcast_ref::<$type>() {
                return Some((stringify!($name), postcard::to_allocvec(known).ok()?));
            })*
            None
        }
    };
}

kernels! {
    Append crate::attention::cache::Append,
    Concat index::Concat,
    Convert pack::Convert,
    CopyAt index::CopyAt,
    CopyBoxes crate::boxes::CopyBoxes,
    CopyRows index::CopyRows,
    Entry index::Entry,
    FilterGradientTransform winograd::FilterGradientTransform,
    FilterTransform winograd::FilterTransform,
    FindNan crate::nan::FindNan,
    FindRanges quantise::FindRanges,
    Gather index::Gather,
    Gemm gemm::Gemm,
    InputTransform winograd::InputTransform,
    IntegerProduct integer::IntegerProduct,
    ListRows sparse::ListRows,
    LiveSteps index::LiveSteps,
    LookUp quantise::LookUp,
    Map map::Map,
    MapRows sparse::MapRows,
    NarrowRows narrow::NarrowRows,
    OrderSteps integer::OrderSteps,
    OutputTransform winograd::OutputTransform,
    Pack pack::Pack,
    PadPixels integer::PadPixels,
    PairTaps integer::PairTaps,
    PlaneProducts winograd::PlaneProducts,
    Rank crate::rank::Rank,
    ReduceRows sparse::ReduceRows,
    Refusal crate::refusal::Refusal,
    Reorder crate::attention::cache::Reorder,
    RoiAlign crate::roi_align::RoiAlign,
    RoundChunks quantise::RoundChunks,
    RoundRows quantise::RoundRows,
    RoundWeights quantise::RoundWeights,
    RowProduct gemm::RowProduct,
    Scatter index::Scatter,
    ScatterSum index::ScatterSum,
    Sliding gemm::sliding::Sliding,
    SlidingWeights gemm::sliding::SlidingWeights,
    Slice slice::SliceVertex,
    SumColumns integer::SumColumns,
    SumRows sparse::SumRows,
    Tile tile::TileVertex,
    Uniform random::Uniform,
    WideProduct gemm::wide::WideProduct,
    WidenPanels narrow::WidenPanels,
    WidenRows quantise::WidenRows,
}
