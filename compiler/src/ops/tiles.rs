//! A user's tile codelet, called at each point of a grid.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use tilewright_codelets::reduce::Reduction;
use tilewright_codelets::tile::TileCodelet;
use tilewright_runtime::{BufferId, DType, Error, ErrorKind, Result, fail};

use super::Operator;
use crate::Machine;
use crate::gradient::Backward;
use crate::graph::{Area, Graph, Node, Type, Value};
use crate::lower::{Access, BufferView, Exchange, Lowering, PartRead, Placements, row_major};
use crate::passes::layout::Layouts;

/// Each point is a vertex, and planning many more would be slow. A codelet can loop over its block instead.
pub const MAX_GRID_POINTS: usize = 1 << 16;

/// The tensor behind one of a codelet's views.
#[derive(Clone, Debug)]
pub enum Viewed {
    /// An input, or a variable that is written.
    Tensor(Value),
    /// A new result of this shape.
    Result(Vec<usize>),
}

impl Viewed {
    /// The tensor's sizes.
    pub fn shape<'a>(&'a self, graph: &'a Graph) -> &'a [usize] {
        match self {
            Self::Tensor(value) => graph.shape(*value),
            Self::Result(shape) => shape,
        }
    }
}

/// Its node's inputs are the tensors that the codelet reads, in order. It has either results or variables to write.
#[derive(Debug, Serialize, Deserialize)]
pub(super) struct Tiles {
    codelet: TileCodelet,
    grid: Vec<usize>,
    /// For each view, the block of each grid point in row-major order.
    blocks: Vec<Arc<[Area]>>,
    /// For each view that is written, the position of its tensor among the node's results or variables.
    targets: Vec<usize>,
}

/// The grid point at a row-major position.
pub fn grid_point(grid: &[usize], mut position: usize) -> Vec<usize> {
    let mut point = vec![0; grid.len()];
    for (index, size) in point.iter_mut().zip(grid).rev() {
        *index = position % size;
        position /= size;
    }
    point
}

impl Graph {
    /// Calls `codelet` at each point of `grid`. Each of its views has a tensor, and a block of that for each point.
    pub fn call_tiles(
        &mut self,
        codelet: TileCodelet,
        grid: &[usize],
        views: Vec<(Viewed, Arc<[Area]>)>,
    ) -> Result<Vec<Value>> {
        let parameters = codelet.views();
        let (mut inputs, mut outputs, mut writes, mut targets) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        // For each tensor that is written, the views that write it.
        let mut writers: Vec<Vec<usize>> = Vec::new();
        for (index, ((viewed, blocks), parameter)) in views.iter().zip(&parameters).enumerate() {
            let shape = viewed.shape(self);
            crate::graph::check_size(&Type::new(parameter.dtype, shape))?;
            check_blocks(parameter.name, shape, grid, blocks)?;
            let target = match *viewed {
                Viewed::Tensor(input) if !parameter.writes => {
                    inputs.push(input);
                    continue;
                }
                Viewed::Tensor(variable) => writes.iter().position(|&other| other == variable).unwrap_or_else(|| {
                    writes.push(variable);
                    writes.len() - 1
                }),
                Viewed::Result(_) => {
                    outputs.push(Type::new(parameter.dtype, shape));
                    outputs.len() - 1
                }
            };
            targets.push(target);
            writers.resize(writers.len().max(target + 1), Vec::new());
            writers[target].push(index);
        }
        for writers in writers {
            let blocks = Vec::from_iter(writers.iter().flat_map(|&view| views[view].1.iter().cloned()));
            if let Some(pair) = Area::overlap(&blocks) {
                let points = blocks.len() / writers.len();
                let [first, second] = pair.map(|index| {
                    let (point, name) = (grid_point(grid, index % points), parameters[writers[index / points]].name);
                    format!("grid point {point:?} writes {:?} of `{name}`", blocks[index])
                });
                fail!(Graph, "{first}, and {second}: blocks that are written must not overlap");
            }
        }
        let blocks = views.into_iter().map(|(_, blocks)| blocks).collect();
        self.add(Arc::new(Tiles { codelet, grid: grid.into(), blocks, targets }), &inputs, outputs, &writes)
    }
}

fn check_blocks(name: &str, shape: &[usize], grid: &[usize], blocks: &[Area]) -> Result {
    let whole = BufferView::dense(BufferId(0), DType::U8, shape, &row_major(shape.len()));
    for (position, block) in blocks.iter().enumerate() {
        let problem = if block.0.len() != shape.len() {
            "needs an index or a range for each axis"
        } else if !block.fits(shape) {
            "is not within it"
        } else if whole.area(block).matrix().is_none() {
            "is no matrix, since its rows are not evenly spaced: take one position of an outer axis, or all of an inner one"
        } else {
            continue;
        };
        let point = grid_point(grid, position);
        fail!(Graph, "`{name}` is {shape:?}, and the block {block:?} of grid point {point:?} {problem}");
    }
    Ok(())
}

/// One view of the codelet, in a node.
struct Argument<'a> {
    tensor: Value,
    writes: bool,
    blocks: &'a Arc<[Area]>,
}

impl Tiles {
    fn arguments(&self, node: &Node) -> Vec<Argument<'_>> {
        let written = if node.writes.is_empty() { &node.outputs[..] } else { &node.writes };
        let mut inputs = node.inputs.iter().copied();
        let mut targets = self.targets.iter().map(|&target| written[target]);
        let views = self.codelet.views().into_iter().zip(&self.blocks);
        let argument = |(view, blocks): (tilewright_codelets::slice::SliceParameter, _)| {
            Some(Argument {
                tensor: if view.writes { targets.next()? } else { inputs.next()? },
                writes: view.writes,
                blocks,
            })
        };
        views.filter_map(argument).collect()
    }

    /// The tile of each grid point: that of the part which it writes, or else of one that it reads, or else in turn.
    fn tiles(arguments: &[Argument<'_>], placements: &Placements, machine: &Machine) -> Vec<usize> {
        let mut mapped = Vec::from_iter(arguments.iter().filter_map(|own| Some((own, placements.get(&own.tensor)?))));
        mapped.sort_by_cached_key(|(argument, _)| !argument.writes);
        let points = arguments[0].blocks.len();
        let tile = |point: usize| {
            let mut owners = mapped.iter().filter_map(|(argument, placement)| {
                placement.nearest(&argument.blocks[point], None).map(|part| placement.parts[part].tile)
            });
            owners.next().unwrap_or(machine.tile(point, points))
        };
        (0..points).map(tile).collect()
    }

    /// The memory of an argument that is not mapped, in which each of its blocks is a matrix.
    fn whole_view(argument: &Argument<'_>, node: &Node, lowering: &mut Lowering<'_>) -> BufferView {
        let Argument { tensor, writes, blocks } = *argument;
        let order = row_major(lowering.graph.shape(tensor).len());
        if writes && node.writes.is_empty() {
            let result = lowering.output(tensor, &order);
            if blocks.iter().map(Area::elements).sum::<usize>() < result.elements() {
                lowering.clear_first(&result);
            }
            return result;
        }
        let view = lowering.view_of(tensor).clone();
        if !writes && node.writes.iter().any(|&variable| lowering.view_of(variable).buffer == view.buffer) {
            lowering.copy_because(&view, &order, view.dtype, "a codelet reads a variable that it also writes")
        } else if writes || blocks.iter().all(|block| view.area(block).matrix().is_some()) {
            view
        } else {
            lowering.dense(tensor, &order)
        }
    }
}

impl Operator for Tiles {
    fn name(&self) -> String {
        self.codelet.name().into()
    }

    fn is_fallible(&self) -> bool {
        true
    }

    fn prefer(&self, node: &Node, layouts: &mut Layouts<'_>) {
        node.writes.iter().for_each(|&target| layouts.require(target, row_major(layouts.shape(target).len())));
    }

    /// The derivative runs on the same grid, and each gradient has the blocks of its tensor.
    fn gradient(&self, backward: &mut Backward<'_>) -> Result<Vec<Option<Value>>> {
        let node = backward.node;
        let name = self.codelet.name();
        let Some(derivative) = self.codelet.derivative() else {
            fail!(
                Graph,
                "the codelet `{name}` at {} has no derivative: name one with `#[codelet(derivative = …)]`, or \
                 `.detach()` its inputs",
                node.location
            );
        };
        let (results, inputs): (Vec<_>, Vec<_>) =
            self.arguments(node).into_iter().partition(|argument| argument.writes);
        let mut reads = Vec::new();
        for (index, input) in inputs.iter().enumerate() {
            reads.push((backward.input(index)?, input.blocks.clone()));
        }
        let graph = &mut *backward.graph;
        let mut seeds = Vec::new();
        for (result, &seed) in results.iter().zip(&backward.seeds) {
            let Type { dtype, shape } = graph.ty(result.tensor).clone();
            if dtype.is_float() {
                let seed = match seed {
                    Some(seed) => graph.cast(seed, dtype)?,
                    None => graph.zeros(dtype, &shape)?,
                };
                seeds.push((seed, result.blocks.clone()));
            }
        }
        let views = derivative.views();
        let dtypes =
            |writes: bool| Vec::from_iter(views.iter().filter(|view| view.writes == writes).map(|view| view.dtype));
        let has = [dtypes(false), dtypes(true)];
        if has[0].len() == reads.len() + results.len() + seeds.len() {
            reads.extend(results.iter().map(|result| (result.tensor, result.blocks.clone())));
        }
        reads.extend(seeds);
        let floats = Vec::from_iter(inputs.iter().filter(|input| graph.dtype(input.tensor).is_float()));
        let needed = [
            Vec::from_iter(reads.iter().map(|(value, _)| graph.dtype(*value))),
            Vec::from_iter(floats.iter().map(|input| graph.dtype(input.tensor))),
        ];
        if needed != has {
            fail!(
                Graph,
                "the derivative of `{name}` must read its inputs, perhaps its results, and its float results' gradients, \
                 {:?}, and write its float inputs' gradients, {:?}; but `{}` reads {:?} and writes {:?}",
                needed[0],
                needed[1],
                derivative.name(),
                has[0],
                has[1]
            );
        }
        if derivative.rank().is_some_and(|rank| rank != self.grid.len()) {
            let (other, grid) = (derivative.name(), &self.grid);
            fail!(Graph, "`{other}` runs on the grid of `{name}`, {grid:?}, so it must take a `Point<{}>`", grid.len());
        }

        // Blocks that overlap write their gradients to different layers, which are then summed.
        let mut is_layered = Vec::new();
        let mut writes = floats.iter().map(|input| {
            let shape = graph.shape(input.tensor);
            let layers = Area::layers(input.blocks);
            let count = layers.iter().max().map_or(1, |last| last + 1);
            is_layered.push(count > 1);
            if count == 1 {
                return (Viewed::Result(shape.into()), input.blocks.clone());
            }
            let blocks = input.blocks.iter().zip(layers).map(|(block, layer)| block.under(layer..layer + 1));
            (Viewed::Result([&[count], shape].concat()), blocks.collect())
        });
        let mut reads = reads.into_iter().map(|(value, blocks)| (Viewed::Tensor(value), blocks));
        let views = views.iter().filter_map(|view| if view.writes { writes.next() } else { reads.next() }).collect();
        let mut parts = graph.call_tiles(derivative, &self.grid, views)?.into_iter().zip(is_layered);
        let mut gradients = Vec::new();
        for (input, &is_wanted) in inputs.iter().zip(&backward.wanted) {
            let part = if graph.dtype(input.tensor).is_float() { parts.next() } else { None };
            gradients.push(match part.filter(|_| is_wanted) {
                Some((layers, true)) => Some(graph.reduce(Reduction::Sum, layers, &[0])?),
                part => part.map(|(gradient, _)| gradient),
            });
        }
        Ok(gradients)
    }

    fn works_on_parts(&self) -> bool {
        true
    }

    fn part_reads(&self, node: &Node, _: &Graph, placements: &Placements, machine: &Machine) -> Vec<PartRead> {
        let arguments = self.arguments(node);
        let tiles = Self::tiles(&arguments, placements, machine);
        let mut reads = Vec::new();
        for Argument { tensor, blocks, .. } in
            arguments.iter().filter(|own| !own.writes && placements.contains_key(&own.tensor))
        {
            reads.extend(blocks.iter().zip(&tiles).map(|(area, &tile)| PartRead {
                variable: *tensor,
                tile,
                area: area.clone(),
            }));
        }
        reads
    }

    fn lower(&self, node: &Node, lowering: &mut Lowering<'_>) -> Result {
        let arguments = self.arguments(node);
        let whole_view =
            |own: &Argument<'_>| (!lowering.is_mapped(own.tensor)).then(|| Self::whole_view(own, node, lowering));
        let wholes = Vec::from_iter(arguments.iter().map(whole_view));
        let mut exchange = Exchange::new(lowering, node);
        let mut calls = lowering.tile_calls(self.name());
        for (position, tile) in Self::tiles(&arguments, &lowering.placements, &lowering.machine).into_iter().enumerate()
        {
            let mut matrices = Vec::new();
            for (&Argument { tensor: variable, writes, blocks }, whole) in arguments.iter().zip(&wholes) {
                let view = match whole {
                    Some(whole) => whole.area(&blocks[position]),
                    None => exchange.block(lowering, Access { variable, tile, writes }, &blocks[position]),
                };
                let Some(matrix) = view.matrix() else {
                    let (name, variable) = (self.name(), lowering.graph.describe(variable));
                    fail!(Graph, "`{name}` at {} needs {variable} in row-major order", node.location);
                };
                matrices.push(matrix);
            }
            let point = grid_point(&self.grid, position);
            // This evaluates the user's sizes of scratch memory.
            let add = || {
                calls.add_with(tile, &self.codelet, &matrices, |vertex| {
                    vertex.point = point.as_slice().into();
                    vertex.keeps_results = !node.writes.is_empty();
                });
            };
            catch_unwind(AssertUnwindSafe(add)).map_err(|panic| {
                let what =
                    format!("a `#[size]` of `{}` at {} panicked at grid point {point:?}", self.name(), node.location);
                Error::of_panic(ErrorKind::Codelet, what, panic)
            })?;
        }
        exchange.around(lowering, calls.task.fallible());
        Ok(())
    }
}
