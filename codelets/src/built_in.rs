//! The built-in tile codelets, for element types that are known only at run time.
//!
//! These functions are not generic, so that the kernels are compiled in this crate, which is optimised in every build.

use tilewright_runtime::{DType, with_float, with_stored};

use crate::attention::{forward, gradient};
use crate::index::Indices;
use crate::linked::Linked;
use crate::reduce::{self, Items, Reduction};
use crate::resample::{self, Lines, PaddedAxes};
use crate::rows::Windows;
use crate::strip::with_integer;
use crate::tile::TileCodelet;
use crate::{attention, ctc, cumulative, max_pool, norm, rotary, softmax};

/// As [`with_float`], for the types that hold the index of a window's winning tap.
macro_rules! with_winner {
    ($dtype:expr, |$W:ident| $body:expr) => {
        with_stored!(@match $dtype, $W, $body, U8 => u8, F32 => f32)
    };
}

/// As [`with_float`], for the types that have an order.
macro_rules! with_ordered {
    ($dtype:expr, |$T:ident| $body:expr) => {
        with_stored!(@match $dtype, $T, $body, F32 => f32, F16 => half::f16, Bf16 => half::bf16, I32 => i32, U32 => u32,
            I64 => i64, U8 | Bool => u8, I8 => i8, I16 => i16, U16 => u16, U64 => u64, F64 => f64)
    };
}

/// Views: the logits and the results.
pub fn softmax(dtype: DType, logarithm: bool) -> TileCodelet {
    with_float!(dtype, |T| softmax::softmax::<T>::__codelet(logarithm))
}

/// Views: the logits, the labels, the losses, the maxima and the logarithms of the sums.
pub fn cross_entropy(dtype: DType, labels: Indices) -> TileCodelet {
    with_float!(dtype, |T| softmax::cross_entropy::<T>::__codelet(labels))
}

/// Views: the rows, the weights, the biases, the results, the means and the factors.
pub fn norm(dtype: DType, centres: bool, epsilon: f32) -> TileCodelet {
    with_float!(dtype, |T| norm::norm::<T>::__codelet(centres, epsilon))
}

/// Views: the rows, the weights, the results' gradient, the means, the factors and the rows' gradient.
pub fn norm_gradient(dtype: DType, centres: bool) -> TileCodelet {
    with_float!(dtype, |T| norm::norm_gradient::<T>::__codelet(centres))
}

/// Views: the pixels, their maxima and the winning taps.
pub fn max_pool(dtype: DType, winner: DType, windows: Windows) -> TileCodelet {
    with_float!(dtype, |T| with_winner!(winner, |W| max_pool::max_pool::<T, W>::__codelet(windows)))
}

/// Views: pixels of `u8`, and their maxima.
pub fn max_pool_codes(windows: Windows) -> TileCodelet {
    max_pool::max_pool_codes::__codelet(windows)
}

/// Views: the maxima's gradient, the winning taps and the pixels' gradient.
pub fn max_pool_gradient(dtype: DType, winner: DType, windows: Windows) -> TileCodelet {
    with_float!(dtype, |T| with_winner!(winner, |W| max_pool::max_pool_gradient::<T, W>::__codelet(windows)))
}

/// Views: the rows of `items`, and a row of `f32` or of 64-bit numbers for each. With `is_innermost`, the reduced
/// axis is the last in memory, and the elements of floats are given as one row.
pub fn reduce(dtype: DType, reduction: Reduction, items: Items, is_innermost: bool) -> TileCodelet {
    match (dtype.is_wide(), is_innermost) {
        (true, _) => with_integer!(dtype, |T| reduce::reduce_wide::<T>::__codelet(reduction, items, dtype)),
        (false, true) => with_float!(dtype, |T| reduce::reduce_runs::<T>::__codelet(reduction, items)),
        (false, false) => with_float!(dtype, |T| reduce::reduce_columns::<T>::__codelet(reduction, items)),
    }
}

/// Views: the rows of `items` of two tensors, a row of centres for each, and the two sums with a row for each item.
pub fn channel_sums(dtype: DType, items: Items) -> TileCodelet {
    with_float!(dtype, |T| norm::channel_sums::<T>::__codelet(items))
}

/// Views: a row for each outer index, and a row of positions for each.
pub fn arg_extreme(dtype: DType, smallest: bool) -> TileCodelet {
    with_ordered!(dtype, |T| reduce::arg_extreme::<T>::__codelet(smallest))
}

/// As [`arg_extreme`], for floats of 16 or 32 bits along the innermost axis.
pub fn arg_extreme_of_rows(dtype: DType, smallest: bool) -> TileCodelet {
    with_float!(dtype, |T| reduce::arg_extreme_of_rows::<T>::__codelet(smallest))
}

/// Views: the queries, the keys, the values, the three of [`attention::Masks`], the live lengths, the result and the
/// partial results. The keys and the values hold `cached`.
pub fn attention(dtype: DType, cached: DType, settings: attention::Settings, share: attention::Share) -> TileCodelet {
    with_float!(dtype, |T| with_float!(cached, |C| forward::attention::<T, C>::__codelet(settings, share)))
}

/// Views: the partial results of an [`attention()`] that is split over its keys, the live lengths, and the result.
pub fn join_chunks(dtype: DType, settings: attention::Settings, share: attention::Share) -> TileCodelet {
    with_float!(dtype, |T| forward::join_chunks::<T>::__codelet(settings, share))
}

/// Views: the inputs of [`attention()`], the result's gradient, and the gradients of the queries, keys and values.
pub fn attention_gradient(dtype: DType, settings: attention::Settings) -> TileCodelet {
    with_float!(dtype, |T| gradient::attention_gradient::<T>::__codelet(settings))
}

/// Views: the heads side by side, the cosines, the sines and the result.
pub fn rotary(dtype: DType, width: usize, direction: f32) -> TileCodelet {
    with_float!(dtype, |T| rotary::rotary::<T>::__codelet(width, direction))
}

/// Views: the terms and the sums, as `f32` or `i64`, with a row for each outer index.
pub fn cumulative_sum(dtype: DType, inner: usize, is_reversed: bool) -> TileCodelet {
    with_stored!(@match dtype, T, cumulative::cumulative_sum::<T>::__codelet(inner, is_reversed), F32 => f32, I64 => i64)
}

/// Views: the source's elements as one row, and the resulting pixels.
pub fn resample(dtype: DType, terms: Lines) -> TileCodelet {
    with_float!(dtype, |T| resample::resample::<T>::__codelet(terms))
}

/// View: a row for each padded image.
pub fn fold_padding(dtype: DType, axes: PaddedAxes) -> TileCodelet {
    with_float!(dtype, |T| resample::fold_padding::<T>::__codelet(axes))
}

/// Views: the log-probabilities, the labels, the counts of steps and of labels, the losses and the gradient.
pub fn ctc(settings: ctc::Settings) -> TileCodelet {
    ctc::ctc::__codelet(settings)
}

/// A built-in codelet, for all its element types.
#[derive(Clone, Copy)]
pub struct Family {
    /// Its name in [`families`].
    pub name: &'static str,
    members: fn() -> Vec<Linked<TileCodelet>>,
}

impl Family {
    /// The one that `codelet` belongs to, unless that is a user's.
    pub fn of(codelet: &TileCodelet) -> Option<Self> {
        let identity = codelet.identity();
        let named = families::ALL.iter().find(|family| family.name == codelet.name());
        named.filter(|family| (family.members)().iter().any(|member| member.0() == identity)).copied()
    }

    /// Lets executables that use it be read.
    pub fn register(&self) {
        (self.members)().into_iter().for_each(Linked::register);
    }
}

/// Each is a static of its own, so that a generated crate links only those that it names.
#[allow(non_upper_case_globals)]
pub mod families {
    use DType::*;

    use super::*;

    const FLOATS: [DType; 3] = [F32, F16, Bf16];
    const WIDE: [DType; 9] = [F64, I8, I16, I32, I64, U8, U16, U32, U64];

    fn each<T>(dtypes: &[DType], member: impl Fn(DType) -> T) -> Vec<T> {
        dtypes.iter().copied().filter(|dtype| dtype.has_kernels()).map(member).collect()
    }

    macro_rules! floats {
        (|$T:ident| $member:expr) => {
            each(&FLOATS, |dtype| with_float!(dtype, |$T| $member))
        };
    }

    macro_rules! winners {
        (|$W:ident| $member:expr) => {
            each(&[U8, F32], |dtype| with_winner!(dtype, |$W| $member))
        };
    }

    macro_rules! families {
        ($($name:ident: $members:expr;)*) => {
            $(
                #[doc = concat!("The codelet `", stringify!($name), "`.")]
                pub static $name: Family = Family { name: stringify!($name), members: members::$name };
            )*

            /// Functions that are not generic, so that the kernels are compiled in this crate.
            mod members {
                use super::*;

                $(#[inline(never)]
                pub fn $name() -> Vec<Linked<TileCodelet>> {
                    $members
                })*
            }

            pub(crate) static ALL: &[Family] = &[$($name),*];
        };
    }

    families! {
        arg_extreme: each(&[&FLOATS[..], &WIDE].concat(), |dtype| with_ordered!(dtype, |T| reduce::arg_extreme::<T>::__LINKED));
        arg_extreme_of_rows: floats!(|T| reduce::arg_extreme_of_rows::<T>::__LINKED);
        attention: floats!(|T| floats!(|C| forward::attention::<T, C>::__LINKED)).concat();
        attention_gradient: floats!(|T| gradient::attention_gradient::<T>::__LINKED);
        channel_sums: floats!(|T| crate::norm::channel_sums::<T>::__LINKED);
        cross_entropy: floats!(|T| crate::softmax::cross_entropy::<T>::__LINKED);
        ctc: vec![crate::ctc::ctc::__LINKED];
        cumulative_sum: vec![cumulative::cumulative_sum::<f32>::__LINKED, cumulative::cumulative_sum::<i64>::__LINKED];
        fold_padding: floats!(|T| crate::resample::fold_padding::<T>::__LINKED);
        join_chunks: floats!(|T| forward::join_chunks::<T>::__LINKED);
        max_pool: floats!(|T| winners!(|W| crate::max_pool::max_pool::<T, W>::__LINKED)).concat();
        max_pool_codes: vec![crate::max_pool::max_pool_codes::__LINKED];
        max_pool_gradient: floats!(|T| winners!(|W| crate::max_pool::max_pool_gradient::<T, W>::__LINKED)).concat();
        norm: floats!(|T| crate::norm::norm::<T>::__LINKED);
        norm_gradient: floats!(|T| crate::norm::norm_gradient::<T>::__LINKED);
        reduce_columns: floats!(|T| reduce::reduce_columns::<T>::__LINKED);
        reduce_runs: floats!(|T| reduce::reduce_runs::<T>::__LINKED);
        reduce_wide: each(&WIDE, |dtype| with_integer!(dtype, |T| reduce::reduce_wide::<T>::__LINKED));
        resample: floats!(|T| crate::resample::resample::<T>::__LINKED);
        rotary: floats!(|T| crate::rotary::rotary::<T>::__LINKED);
        softmax: floats!(|T| crate::softmax::softmax::<T>::__LINKED);
    }
}
