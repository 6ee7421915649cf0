//! One program for any size of its data.
//!
//! The graph gets the program at its first sizes. For other sizes the user's function runs again, on a copy of the
//! graph as it was before that. The copy has the same id, so the handles that the function has captured still work.

mod solver;

use std::marker::PhantomData;
use std::sync::{Arc, Mutex};
use std::{fmt, slice};

use tilewright_compiler as compiler;
use tilewright_runtime::{Error, ErrorKind, Result, fail};
use tilewright_session::{self as untyped, DataList, DimSizes, Resizable};

use self::solver::Solver;
use super::sizes::sealed;
use crate::shape::NamedDims;
use crate::shape::dim::Term;
use crate::tensor::handle::{GraphId, State, lock};
use crate::{Graph, Program, Runnable, Tensors};

/// A program for any sizes of the dimensions `D`, from [`Graph::for_any_size`]. Clones are cheap.
pub struct AnySize<'a, D, In, Out> {
    first: Arc<Program<In, Out>>,
    sizing: Sizing<'a>,
    dims: PhantomData<fn(D)>,
}

/// The untyped part of an [`AnySize`].
#[derive(Clone)]
struct Sizing<'a> {
    template: Arc<Template<'a>>,
    largest: DimSizes,
    /// The sizes of every run, if the data does not decide them.
    chosen: Option<DimSizes>,
}

/// Adds the program at some sizes to a graph, and gives its position there.
type Build<'a> = Box<dyn Fn(&Graph, DimSizes) -> usize + Send + Sync + 'a>;

struct Template<'a> {
    name: String,
    graph: GraphId,
    /// The graph before the program was added.
    before: State,
    build: Build<'a>,
    dims: &'static [Term],
    first: DimSizes,
    solver: Solver,
}

impl Graph {
    /// Adds a program that runs at any sizes of a `dim!`, or of a tuple of up to six.
    ///
    /// `build` is called now with the `first` sizes, and again when a session meets others. It must use the same
    /// variables at every size. A run finds its sizes from its data, or else takes them from [`AnySize::at`].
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
    /// let graph = Graph::new();
    /// let average = graph.for_any_size(Batch(1), average);
    /// let mut session = graph.compile()?;
    /// assert_eq!(session.run(&average, [1.0, 2.0])?, 1.5);
    /// assert_eq!(session.run(&average, [1.0, 2.0, 6.0])?, 3.0);
    /// # Ok::<(), tilewright::Error>(())
    /// ```
    #[track_caller]
    pub fn for_any_size<'a, D: NamedDims, In: Tensors, Out>(
        &self,
        first: D,
        build: impl Fn(&Graph, D) -> Program<In, Out> + Send + Sync + 'a,
    ) -> AnySize<'a, D, In, Out> {
        let before = self.id.with(|state| state.clone()).unwrap_or_default();
        let program = build(self, first);
        let solver = self.id.record("for_any_size", &[], |state, _| {
            if program.graph != self.id || program.untyped.index() < before.graph.programs().len() {
                fail!(Graph, "its function must add a new program to the graph that it is given");
            }
            Ok(Solver::new(D::__TERMS, &In::declared(), &state.graph, program.untyped.inputs()))
        });
        let template = Template {
            name: program.untyped.name().into(),
            graph: self.id,
            before,
            build: Box::new(move |graph, sizes| build(graph, D::__with_sizes(sizes)).untyped.index()),
            dims: D::__TERMS,
            first: first.__sizes(),
            solver: solver.unwrap_or_default(),
        };
        let sizing = Sizing { template: template.into(), largest: [usize::MAX; _], chosen: None };
        AnySize { first: program.into(), sizing, dims: PhantomData }
    }
}

impl<D: NamedDims, In, Out> AnySize<'_, D, In, Out> {
    /// The same program, which runs at these sizes. It allocates nothing.
    ///
    /// It is needed where the data leaves the sizes open, as one slice does for a tensor of two such dimensions.
    #[must_use]
    pub fn at(&self, sizes: D) -> Self {
        let mut program = self.clone();
        program.sizing.chosen = Some(sizes.__sizes());
        program
    }

    /// The same program, which refuses larger sizes than these before it plans anything.
    #[must_use]
    pub fn up_to(mut self, largest: D) -> Self {
        self.sizing.largest = largest.__sizes();
        self
    }

    /// The program at its first sizes. Its inputs and outputs stand for those of every size, as in
    /// [`Streams`](crate::Streams). A saved program has this one alone.
    pub fn first(&self) -> &Program<In, Out> {
        &self.first
    }
}

impl Template<'_> {
    /// As in `Batch(3), Time(20)`.
    fn describe(&self, sizes: DimSizes) -> String {
        Vec::from_iter(self.dims.iter().zip(sizes).map(|(dim, size)| format!("{}({size})", dim.name()))).join(", ")
    }
}

impl Resizable for Sizing<'_> {
    fn first_sizes(&self) -> DimSizes {
        self.template.first
    }

    fn sizes(&self, data: DataList<'_>) -> Result<DimSizes> {
        let Template { name, dims, solver, .. } = &*self.template;
        let sizes = match self.chosen {
            Some(sizes) => sizes,
            None => {
                solver.solve(dims, data).map_err(|cause| Error::new(ErrorKind::Input, format!("`{name}` {cause}")))?
            }
        };
        if sizes.iter().zip(&self.largest).any(|(size, largest)| size > largest) {
            let [sizes, largest] = [sizes, self.largest].map(|sizes| self.template.describe(sizes));
            fail!(Input, "`{name}` was given {sizes}, but runs only up to {largest}");
        }
        Ok(sizes)
    }

    fn trace(&self, sizes: DimSizes) -> Result<compiler::Graph> {
        let template = &*self.template;
        let copy = Arc::new(Mutex::new(template.before.clone()));
        let program =
            template.graph.with_stand_in(&copy, || (template.build)(&Graph::stand_in(template.graph, &copy), sizes));
        let State { mut graph, error, .. } = std::mem::take(&mut *lock(&copy));
        error
            .map_or_else(|| graph.keep_only_program(program), Err)
            .map_err(|error| error.about(format_args!("`{}` at {}", template.name, template.describe(sizes))))?;
        Ok(graph)
    }
}

impl<D, In, Out> Clone for AnySize<'_, D, In, Out> {
    fn clone(&self) -> Self {
        Self { first: self.first.clone(), sizing: self.sizing.clone(), dims: PhantomData }
    }
}

impl<D, In, Out> fmt::Debug for AnySize<'_, D, In, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AnySize").field(&self.sizing.template.name).finish()
    }
}

impl<D, In, Out> sealed::Sealed for AnySize<'_, D, In, Out> {}

impl<D, In, Out> Runnable<In, Out> for AnySize<'_, D, In, Out> {
    fn __programs(&self) -> &[Program<In, Out>] {
        slice::from_ref(&self.first)
    }

    fn __untyped(&self) -> &[untyped::Program] {
        slice::from_ref(&self.first.untyped)
    }

    fn __resizable(&self) -> Option<&dyn Resizable> {
        Some(&self.sizing)
    }

    fn __owned_resizable(&self) -> Option<Box<dyn Resizable + Send + Sync>>
    where
        Self: 'static,
    {
        Some(Box::new(self.sizing.clone()))
    }
}
