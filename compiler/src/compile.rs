//! The pipeline from a graph to an executable.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tilewright_codelets::expr::Expr;
use tilewright_runtime::{DefaultFloatMode, Executable, Result, Stopwatch, fail};

use crate::Machine;
use crate::backend::{Assembled, Hoisted, Source, Units, assemble};
use crate::graph::{Graph, Value};
use crate::lower::{self, BufferView, Layout, Lowering, Placements};
use crate::memory::Memory;
use crate::ops::replica::Replication;
use crate::ops::sparse::MapRows;
use crate::passes::simplify::Fired;
use crate::passes::{self, State};
use crate::plan::{Plan, Planned};
use crate::use_analysis::ProgramInfo;

/// The stages of a compilation, in order: the passes over the graph, and the two that make an executable of it.
pub const PASSES: [&str; passes::PASSES.len() + 2] = {
    let mut names = ["schedule and allocate"; passes::PASSES.len() + 2];
    let mut index = 0;
    while index < passes::PASSES.len() {
        names[index] = passes::PASSES[index].name;
        index += 1;
    }
    names[index] = "lower";
    names
};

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
    /// The rules of the simplify pass, such as computing a repeated operation once, folding a batch norm into weights,
    /// putting together the pieces of an attention, and updating only some rows of a variable. Without it, results may round differently.
    Rewrites,
}

/// All that decides an executable, beside the graph.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Settings {
    /// The CPU, the tiles and the threads.
    pub machine: Machine,
    /// The memory that a tile may take.
    pub bytes_per_tile: Option<usize>,
    /// What is switched off.
    pub skipped: Vec<Optimisation>,
    /// The replicas that it runs on.
    pub replication: Replication,
    /// Whether to leave out the texts that only listings and profiles show, which makes a plan smaller.
    pub is_terse: bool,
    /// Whether the results of every operation are searched for NaN.
    pub finds_nan: bool,
}

/// Called when a stage ends, with its index in [`PASSES`] and its duration.
pub type Observer<'a> = &'a mut dyn FnMut(usize, Duration);

/// An executable, and what a session needs to know of it.
#[derive(Debug, Serialize, Deserialize)]
pub struct Compiled {
    /// Its stream numbers are the indices of values.
    pub executable: Arc<Executable>,
    /// For each program of the graph. They are the executable's first.
    pub programs: Vec<ProgramInfo>,
    /// For each leaf that has memory, where that is.
    pub views: Vec<Option<BufferView>>,
    /// The parts of each mapped variable.
    placements: Placements,
    /// What each of the executable's bound buffers holds.
    pub sources: Vec<Source>,
    /// The tasks that compute some of those from others, each after those whose results it reads.
    pub hoisted: Vec<Hoisted>,
    /// How often each rule of the simplify pass has fired.
    pub fired: Fired,
    /// The variables of which a run assigns only some rows.
    pub updated_by_rows: Vec<Value>,
    /// One for each pass of a convolution.
    pub plans: Vec<PlanUse>,
    /// The memory that a session needs.
    pub memory: Memory,
    /// What it was compiled with.
    pub settings: Settings,
}

impl Compiled {
    /// How a leaf lies in its memory, if it has any.
    pub fn layout(&self, leaf: Value) -> Option<Layout<'_>> {
        Some(Layout { view: self.views[leaf.0].as_ref()?, placement: self.placements.get(&leaf) })
    }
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

/// No plan needs less scratch memory than this, so the search for a smaller one ends here.
const LEAST_SCRATCH_BYTES: usize = 256;
/// More shards than this save little memory, and each one enlarges the executable.
const MAX_AUTOMATIC_SHARDS: usize = 64;

/// Compiles every program of `graph`. To fit `bytes_per_tile`, it splits work serially ever more.
pub fn compile(graph: &Graph, settings: &Settings, observer: Observer<'_>) -> Result<Compiled> {
    compile_with_layouts(graph, settings, &[], observer)
}

/// As [`compile`], where some variables are in memory already, and keep their layouts.
pub fn compile_with_layouts(
    graph: &Graph,
    settings: &Settings,
    layouts: &[(Value, Layout<'_>)],
    observer: Observer<'_>,
) -> Result<Compiled> {
    compile_within_limit(graph, settings, Given { layouts, printed: None }, observer)
}

/// As [`compile`], for a generated crate. Expressions become calls of codelets, whose bodies are added to `printed`.
/// Only that crate can run the result.
pub fn compile_for_printing(graph: &Graph, settings: &Settings, printed: &RefCell<Vec<Expr>>) -> Result<Compiled> {
    compile_within_limit(graph, settings, Given { layouts: &[], printed: Some(printed) }, &mut |_, _| {})
}

/// What a compilation shares with others.
#[derive(Clone, Copy)]
struct Given<'a> {
    layouts: &'a [(Value, Layout<'a>)],
    printed: Option<&'a RefCell<Vec<Expr>>>,
}

fn compile_within_limit(
    graph: &Graph,
    settings: &Settings,
    given: Given<'_>,
    observer: Observer<'_>,
) -> Result<Compiled> {
    let _mode = DefaultFloatMode::enter();
    let limit = settings.bytes_per_tile.unwrap_or(usize::MAX);
    let mut attempt = settings.clone();
    let mut smallest = None::<Memory>;
    loop {
        let compiled = compile_once(graph, &attempt, given, observer)?;
        if compiled.memory.bytes_per_tile() <= limit {
            return Ok(Compiled { settings: settings.clone(), ..compiled });
        }
        let machine = &mut attempt.machine;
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

/// The graph as text, as it is after the pass of this name.
pub fn graph_after(graph: &Graph, settings: &Settings, pass: &str) -> Result<String> {
    let Some(last) = passes::PASSES.iter().position(|own| own.name == pass) else {
        let names = PASSES[..passes::PASSES.len()].join(", ");
        fail!(Options, "there is no pass `{}` over the graph; there are {names}", pass.escape_debug());
    };
    let _mode = DefaultFloatMode::enter();
    let mut state = State::new(graph);
    passes::PASSES[..=last].iter().try_for_each(|pass| (pass.run)(&mut state, settings))?;
    Ok(state.to_string())
}

fn compile_once(
    traced: &Graph,
    settings: &Settings,
    Given { layouts: fixed, printed }: Given<'_>,
    observer: Observer<'_>,
) -> Result<Compiled> {
    let mut stage = 0;
    let mut start = Stopwatch::start();
    let mut end_stage = || {
        observer(stage, start.elapsed());
        stage += 1;
        start = Stopwatch::start();
    };

    let mut state = State::new(traced);
    for pass in &passes::PASSES {
        (pass.run)(&mut state, settings)?;
        end_stage();
    }

    let mut layouts = std::mem::take(&mut state.layouts);
    fixed.iter().for_each(|(variable, layout)| layouts[variable.0] = Some(layout.view.order()));
    let placements = lower::place(&state.graph, &state.blocks, &settings.machine, fixed)?;
    let mut lowering = Lowering::new(&state.graph, settings, &state.blocks, layouts, placements);
    lowering.printed = printed;
    let units = Units::lower(&mut lowering, &state)?;
    end_stage();

    let programs = std::mem::take(&mut state.programs);
    let Assembled { executable, sources, hoisted, planned_sets } = assemble(&lowering, units, traced.values().len());
    let compiled = Compiled {
        programs,
        views: leaf_views(&lowering, traced.values().len()),
        sources,
        hoisted,
        fired: state.graph.fired.clone(),
        updated_by_rows: state
            .blocks
            .nodes
            .iter()
            .flatten()
            .filter(|node| node.op::<MapRows>().is_some())
            .flat_map(|node| node.writes.clone())
            .collect(),
        plans: plan_uses(&lowering, &executable, &planned_sets),
        memory: Memory::of(&executable, &lowering.placements),
        placements: lowering.placements.clone(),
        executable: executable.into(),
        settings: settings.clone(),
    };
    end_stage();
    Ok(compiled)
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

/// For each of the first `count` values, its memory if it is a leaf.
fn leaf_views(lowering: &Lowering<'_>, count: usize) -> Vec<Option<BufferView>> {
    let view =
        |index: usize| lowering.views[index].as_ref().filter(|_| lowering.graph.producer(Value(index)).is_none());
    (0..count).map(|index| view(index).cloned()).collect()
}
