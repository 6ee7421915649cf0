//! One program for several sizes of its data.

use std::{fmt, slice};

use tilewright_runtime::fail;
use tilewright_session::{self as untyped, Resizable};

use crate::{Graph, Program};

pub(super) mod sealed {
    pub trait Sealed {}
}

/// What a session can run: a [`Program`], [`Programs`], or an [`AnySize`](crate::AnySize).
#[diagnostic::on_unimplemented(
    message = "a session cannot run `{Self}`",
    note = "call the `#[program]` function with the graph before compiling, and pass a reference to its result"
)]
pub trait Runnable<In, Out>: sealed::Sealed {
    #[doc(hidden)]
    fn __programs(&self) -> &[Program<In, Out>];

    #[doc(hidden)]
    fn __untyped(&self) -> &[untyped::Program];

    #[doc(hidden)]
    fn __resizable(&self) -> Option<&dyn Resizable> {
        None
    }

    #[doc(hidden)]
    fn __owned_resizable(&self) -> Option<Box<dyn Resizable + Send + Sync>>
    where
        Self: 'static,
    {
        None
    }
}

/// Programs that differ in their sizes, from [`Graph::for_sizes`]. A run takes the one that its data fits.
pub struct Programs<In, Out>(Candidates<In, Out>);

struct Candidates<In, Out> {
    typed: Vec<Program<In, Out>>,
    /// The same programs, as the slice that a run chooses from.
    untyped: Vec<untyped::Program>,
}

impl Graph {
    /// Calls `build` once for each distinct size, such as those of all batches. The programs share all variables.
    ///
    /// ```
    /// # use tilewright::prelude::*;
    /// dim!(Batch);
    ///
    /// #[program]
    /// fn average(batch: Batch, x: Tensor![f32; Batch]) -> Tensor![f32] {
    ///     x.mean_all()
    /// }
    ///
    /// let (graph, data) = (Graph::new(), [1.0, 2.0, 3.0, 4.0, 5.0]);
    /// let average = graph.for_sizes(data.chunks(2).map(<[_]>::len), |rows| average(&graph, Batch(rows)));
    /// let mut session = graph.compile()?;
    /// let means: Result<Vec<f32>> = data.chunks(2).map(|batch| session.run(&average, batch)).collect();
    /// assert_eq!(means?, [1.5, 3.5, 5.0]);
    /// # Ok::<(), tilewright::Error>(())
    /// ```
    #[track_caller]
    pub fn for_sizes<Size: PartialEq, In, Out>(
        &self,
        sizes: impl IntoIterator<Item = Size>,
        build: impl FnMut(Size) -> Program<In, Out>,
    ) -> Programs<In, Out> {
        let mut distinct = Vec::new();
        for size in sizes {
            if !distinct.contains(&size) {
                distinct.push(size);
            }
        }
        if distinct.is_empty() {
            self.id.record::<()>("for_sizes", &[], |_, _| fail!(Graph, "there are no sizes"));
        }
        let typed: Vec<Program<In, Out>> = distinct.into_iter().map(build).collect();
        let untyped = typed.iter().map(|program| program.untyped.clone()).collect();
        Programs(Candidates { typed, untyped })
    }
}

impl<In, Out> Programs<In, Out> {
    /// The programs, in the order in which their sizes first appeared.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Program<In, Out>> {
        self.0.typed.iter()
    }
}

impl<In, Out> Clone for Programs<In, Out> {
    fn clone(&self) -> Self {
        Self(Candidates { typed: self.0.typed.clone(), untyped: self.0.untyped.clone() })
    }
}

impl<In, Out> fmt::Debug for Programs<In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(&self.0.typed).finish()
    }
}

impl<In, Out> sealed::Sealed for Program<In, Out> {}

impl<In, Out> Runnable<In, Out> for Program<In, Out> {
    fn __programs(&self) -> &[Self] {
        slice::from_ref(self)
    }

    fn __untyped(&self) -> &[untyped::Program] {
        slice::from_ref(&self.untyped)
    }
}

impl<In, Out> sealed::Sealed for Programs<In, Out> {}

impl<In, Out> Runnable<In, Out> for Programs<In, Out> {
    fn __programs(&self) -> &[Program<In, Out>] {
        &self.0.typed
    }

    fn __untyped(&self) -> &[untyped::Program] {
        &self.0.untyped
    }
}

impl<P: sealed::Sealed> sealed::Sealed for &P {}

#[diagnostic::do_not_recommend]
impl<In, Out, P: Runnable<In, Out>> Runnable<In, Out> for &P {
    fn __programs(&self) -> &[Program<In, Out>] {
        P::__programs(self)
    }

    fn __untyped(&self) -> &[untyped::Program] {
        P::__untyped(self)
    }

    fn __resizable(&self) -> Option<&dyn Resizable> {
        P::__resizable(self)
    }

    fn __owned_resizable(&self) -> Option<Box<dyn Resizable + Send + Sync>>
    where
        Self: 'static,
    {
        P::__owned_resizable(self)
    }
}
