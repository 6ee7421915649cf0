//! The pipeline from a graph to an executable.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use tilewright_runtime::{DefaultFloatMode, Executable, Result, fail};

use crate::Machine;
use crate::backend::{Units, assemble};
use crate::graph::{Graph, Value};
use crate::lower::{Lowering, Planned, Strided};
use crate::memory::{Memory, check_sizes};
use crate::ops::replica::{Replication, expand_collectives};
use crate::ops::{conv::Plan, scan::expand_scans};
use crate::passes::prune::{Blocks, prune};
use crate::passes::{defer::defer_assignments, fuse::fuse, layout};
use crate::survey::{ProgramInfo, survey};

/// The passes, in order.
pub const PASSES: [&str; 6] = ["prune", "expand", "layouts", "fuse", "lower", "schedule and allocate"];

/// Something that the compiler does only for speed or memory, and that can be switched off to find a fault.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Optimisation {
    /// Choosing the order of each tensor's axes. Without it, sums over several axes may round differently.
    Layouts,
    /// Merging element operations with each other and with products.
    Fusion,
    /// Doing work on what does not change, such as packing weights, ahead of the runs or of a loop.
    Hoisting,
    /// Dropping the barriers between operations that need none.
    BarrierRemoval,
    /// Giving the same memory to the tensors of a step whose lives do not overlap.
    MemoryReuse,
    /// Replacing the pieces of a norm, an activation or attention in an ONNX model by the one operation. A `Network` is
    /// imported before there are options, so it has `without_rewrites`.
    Rewrites,
}

/// All that decides an executable, beside the graph.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// What it is for.
    pub machine: Machine,
    /// The memory that a tile may take.
    pub bytes_per_tile: Option<usize>,
    /// What is switched off.
    pub skipped: Vec<Optimisation>,
    /// The replicas that it runs on.
    pub replication: Replication,
}

/// Is told each pass's index in [`PASSES`] as that ends, and its time.
pub type Observer<'a> = &'a mut dyn FnMut(usize, Duration);

/// An executable, and what a session needs to know of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Compiled {
    /// Its stream numbers are the indices of values.
    pub executable: Arc<Executable>,
    /// For each program of the graph.
    pub programs: Vec<ProgramInfo>,
    /// For each leaf that has memory, where that is.
    pub places: Vec<Option<Strided>>,
    /// One for each pass of a convolution.
    pub plans: Vec<PlanUse>,
    /// What it takes.
    pub memory: Memory,
    /// What it was compiled with.
    pub settings: Settings,
}

/// A plan, and what became of it in the executable.
#[derive(Debug, Serialize, Deserialize)]
pub struct PlanUse {
    /// The plan.
    pub plan: Arc<Plan>,
    /// The compute set.
    pub set: usize,
    /// The scratch memory that the allocator gave it on a tile.
    pub tile_bytes: usize,
    /// The size of its packed weights or partial sums.
    pub shared_bytes: usize,
}

/// Below this, no plan gets smaller.
const LEAST_SCRATCH_BYTES: usize = 256;
/// More than this save too little to be worth their code.
const MAX_AUTOMATIC_SHARDS: usize = 64;

/// Compiles every program of `graph`. To fit `bytes_per_tile`, it splits work serially ever more.
pub fn compile(graph: &Graph, settings: &Settings, observer: Observer<'_>) -> Result<Compiled> {
    let _mode = DefaultFloatMode::enter();
    let (mut machine, limit, mut smallest) =
        (settings.machine, settings.bytes_per_tile.unwrap_or(usize::MAX), None::<Memory>);
    loop {
        let compiled = compile_for(graph, machine, settings, observer)?;
        if compiled.memory.bytes_per_tile() <= limit {
            return Ok(compiled);
        }
        if machine.shards < MAX_AUTOMATIC_SHARDS && graph.has_scans() {
            machine.shards *= 2;
        } else {
            machine.scratch_bytes = limit.saturating_sub(compiled.memory.share()).min(machine.scratch_bytes / 2);
        }
        let memory = smallest
            .filter(|smallest| smallest.bytes_per_tile() < compiled.memory.bytes_per_tile())
            .unwrap_or(compiled.memory);
        if machine.scratch_bytes < LEAST_SCRATCH_BYTES {
            fail!(OutOfMemory, "the limit is {limit} bytes for each tile, but {memory}");
        }
        smallest = Some(memory);
    }
}

fn compile_for(traced: &Graph, machine: Machine, settings: &Settings, observer: Observer<'_>) -> Result<Compiled> {
    let (skipped, mut pass, mut start) = (&settings.skipped[..], 0, Instant::now());
    let mut end_pass = || {
        observer(pass, start.elapsed());
        (pass, start) = (pass + 1, Instant::now());
    };

    let blocks = live_nodes(traced)?;
    let mut programs = survey_programs(traced, &blocks);
    end_pass();
    let (graph, blocks) = expand(traced, blocks, &machine, settings.replication)?;
    end_pass();
    let orders = layout::choose(&graph, &blocks, skipped);
    end_pass();
    let blocks = fuse(&graph, blocks, skipped);
    end_pass();
    let mut lowering = Lowering::new(&graph, machine, &blocks, orders, skipped);
    let units = Units::lower(&mut lowering, &blocks, &programs)?;
    end_pass();
    let (executable, planned_sets) = assemble(&lowering, units, &mut programs);
    let plans = plan_uses(&lowering, &executable, &planned_sets);
    let places = leaf_places(&lowering, traced.values().len());
    end_pass();

    let memory = Memory::of(&executable);
    Ok(Compiled { executable: executable.into(), programs, places, plans, memory, settings: settings.clone() })
}

fn live_nodes(graph: &Graph) -> Result<Blocks> {
    let mut blocks = prune(graph)?;
    blocks.nodes.iter_mut().for_each(|nodes| defer_assignments(graph, nodes));
    check_sizes(graph, &blocks).map(|()| blocks)
}

fn survey_programs(graph: &Graph, blocks: &Blocks) -> Vec<ProgramInfo> {
    let mut programs: Vec<ProgramInfo> =
        graph.programs.iter().map(|(_, body)| survey(graph, &blocks.nodes, body)).collect();
    let needed: FxHashSet<Value> = programs.iter().flat_map(|info| &info.needs).copied().collect();
    programs.iter_mut().for_each(|info| info.leaves.retain(|value| needed.contains(value)));
    programs
}

/// Replaces scans and collectives by what carries them out.
fn expand<'a>(
    graph: &'a Graph,
    mut blocks: Blocks,
    machine: &Machine,
    replication: Replication,
) -> Result<(Cow<'a, Graph>, Blocks)> {
    let mut graph = Cow::Borrowed(graph);
    if let Some(expanded) = expand_scans(&graph, &blocks.live, machine)? {
        (blocks, graph) = (live_nodes(&expanded)?, Cow::Owned(expanded));
    }
    if let Some(expanded) = expand_collectives(&graph, &blocks.live, replication)? {
        (blocks, graph) = (live_nodes(&expanded)?, Cow::Owned(expanded));
    }
    Ok((graph, blocks))
}

fn plan_uses(lowering: &Lowering<'_>, executable: &Executable, sets: &FxHashMap<usize, usize>) -> Vec<PlanUse> {
    let used = |(index, Planned { plan, scratch, shared }): (usize, &Planned)| PlanUse {
        plan: plan.clone(),
        set: sets[&index],
        tile_bytes: scratch.iter().map(|buffer| executable.buffers[buffer.0].bytes).sum(),
        shared_bytes: shared.map_or(0, |buffer| lowering.storage[buffer.0].bytes),
    };
    lowering.plans.iter().enumerate().map(used).collect()
}

/// For each of the first `count` values, its place if it is a leaf.
fn leaf_places(lowering: &Lowering<'_>, count: usize) -> Vec<Option<Strided>> {
    let place =
        |index: usize| lowering.places[index].as_ref().filter(|_| lowering.graph.producer(Value(index)).is_none());
    (0..count).map(|index| place(index).cloned()).collect()
}
