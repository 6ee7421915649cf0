//! The cells and directions of recurrent layers, as types.

use tilewright_compiler::nn::recurrent::Kind;

use crate::shape::{Dim, Times};

mod sealed {
    pub trait Sealed {}
}

/// What a recurrent layer computes in a step: [`GruCell`], [`LstmCell`] or [`RnnCell`].
pub trait Cell: sealed::Sealed {
    #[doc(hidden)]
    const KIND: Kind;
}

/// The order in which a recurrent layer takes the steps: [`Forward`], [`Reverse`] or [`Bidirectional`].
pub trait Direction: sealed::Sealed {
    /// The features of the output, for `H` hidden units.
    type Width<H: Dim>: Dim;

    /// Whether each pass is reversed.
    #[doc(hidden)]
    const PASSES: &[bool];
}

macro_rules! markers {
    ($($(#[$doc:meta])* $name:ident: $trait:ident { $($item:item)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $name {}
        impl sealed::Sealed for $name {}
        impl $trait for $name { $($item)* }
    )*};
}

markers! {
    /// `h = u h + (1 - u) f(x W + b + r (h U + e))`, with a reset gate `r` and an update gate `u`.
    GruCell: Cell { const KIND: Kind = Kind::Gru { resets_after: true }; }
    /// `c = forget c + input candidate` and `h = output f(c)`.
    LstmCell: Cell { const KIND: Kind = Kind::Lstm { couples_gates: false }; }
    /// `h = f(x W + b + h U + e)`.
    RnnCell: Cell { const KIND: Kind = Kind::Plain; }
    /// From the first step to the last.
    Forward: Direction { type Width<H: Dim> = H; const PASSES: &[bool] = &[false]; }
    /// From each row's last step to the first.
    Reverse: Direction { type Width<H: Dim> = H; const PASSES: &[bool] = &[true]; }
    /// Both ways, each with its own weights. The outputs lie side by side.
    Bidirectional: Direction { type Width<H: Dim> = Times<2, H>; const PASSES: &[bool] = &[false, true]; }
}

/// A gate of a GRU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Gate {
    /// It scales the state on its way to the candidate.
    Reset,
    /// It mixes the state and the candidate.
    Update,
    /// The new contents.
    Candidate,
}
