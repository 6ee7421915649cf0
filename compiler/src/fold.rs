//! Constant folding. Small tensors are [evaluated](crate::evaluate) directly. For all others, part of the graph is
//! compiled and run like any other.

use half::{bf16, f16};
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use crate::ops::replica::Replication;
use std::collections::BTreeSet;
use std::sync::Arc;

use tilewright_runtime::{
    Binding, Blob, DType, Engine, Host, Isa, Result, Run, Stop, Target, Verified, fail, zeroed_vec,
};

use crate::evaluate::{self, evaluate};
use crate::{Contents, Graph, Initial, Machine, Optimisation, Origin, Settings, Source, Step, Type, Value, compile};

/// No tensor on the way to a folded one may have more.
const MAX_ELEMENTS: usize = 1 << 24;
/// The most bytes of intermediate results that direct evaluation holds. The compiler lets them share memory.
const MAX_HELD_BYTES: usize = 1 << 22;
/// Intermediate integers up to this size are remembered, since shapes are computed from one another.
const REMEMBERED_BYTES: usize = 256;

/// What is known of the constants of one graph, which may grow.
#[derive(Debug, Default)]
pub struct Folder {
    /// How many of the graph's nodes have been looked at.
    visited: usize,
    /// Their results that are computed from constants alone.
    computed: FxHashSet<Value>,
    folded: FxHashMap<Value, Contents>,
}

impl Folder {
    /// Whether `value` is computed from constants alone.
    pub fn is_constant(&mut self, graph: &Graph, value: Value) -> bool {
        let is_known = |computed: &FxHashSet<Value>, value: Value| match &graph.values()[value.0].origin {
            Origin::Constant(initial) => !matches!(initial, Initial::Replica),
            _ => computed.contains(&value),
        };
        for node in &graph.nodes[self.visited..] {
            let is_pure = !node.has_effect() && !node.op.communicates();
            if is_pure && node.inputs.iter().all(|&input| is_known(&self.computed, input)) {
                self.computed.extend(&node.outputs);
            }
        }
        self.visited = graph.nodes.len();
        is_known(&self.computed, value)
    }

    /// The elements of `value`, if it is a constant and computing it does not fail.
    pub(crate) fn try_fold(&mut self, graph: &Graph, value: Value) -> Option<Contents> {
        self.is_constant(graph, value).then(|| self.fold(graph, value).ok())?
    }

    /// The one element of `value`, if it is a constant float of 16 or 32 bits.
    pub(crate) fn number(&mut self, graph: &Graph, value: Value) -> Option<f64> {
        let read: fn(&[u8]) -> Option<f64> = match graph.dtype(value) {
            _ if graph.ty(value).elements() != 1 => return None,
            DType::F32 => |bytes| Some(f32::from_ne_bytes(bytes.try_into().ok()?).into()),
            DType::F16 => |bytes| Some(f16::from_ne_bytes(bytes.try_into().ok()?).into()),
            DType::Bf16 => |bytes| Some(bf16::from_ne_bytes(bytes.try_into().ok()?).into()),
            _ => return None,
        };
        read(&self.try_fold(graph, value)?)
    }

    /// The leaves that keep `value` from being a constant.
    pub fn unknowns(&self, graph: &Graph, value: Value) -> BTreeSet<Value> {
        let nodes = graph.ancestors(&[value], |value| self.folded.contains_key(&value));
        let values = nodes.into_iter().flat_map(|node| graph.nodes[node].inputs.iter().copied()).chain([value]);
        values
            .filter(|value| !matches!(graph.values()[value.0].origin, Origin::Node(_) | Origin::Constant(_)))
            .collect()
    }

    /// As [`Graph::fix`].
    pub fn fix(&mut self, graph: &mut Graph, leaf: Value, contents: Contents) -> Result {
        self.visited = 0;
        graph.fix(leaf, contents)
    }

    /// The elements of `value`, if they are at hand.
    pub fn peek<'a>(&'a self, graph: &'a Graph, value: Value) -> Option<&'a Contents> {
        match &graph.values()[value.0].origin {
            Origin::Constant(Initial::Bytes(contents)) => Some(contents),
            _ => self.folded.get(&value),
        }
    }

    /// The elements of a value that [is constant](Self::is_constant).
    pub fn fold(&mut self, graph: &Graph, value: Value) -> Result<Contents> {
        if let Some(contents) = self.peek(graph, value) {
            return Ok(contents.clone());
        }
        let contents = match self.fold_directly(graph, value) {
            Some(contents) => contents,
            None => self.fold_by_kernels(graph, value)?,
        };
        self.folded.insert(value, contents.clone());
        Ok(contents)
    }

    /// The elements of `value`, if every node on the way to it is small and can be evaluated.
    fn fold_directly(&mut self, graph: &Graph, value: Value) -> Option<Contents> {
        let is_small = |&value: &Value| graph.ty(value).elements() <= evaluate::MAX_ELEMENTS;
        let mut held = FxHashMap::<Value, Contents>::default();
        let mut held_bytes = 0;
        for index in graph.ancestors(&[value], |value| self.folded.contains_key(&value)) {
            let node = &graph.nodes[index];
            if held_bytes > MAX_HELD_BYTES || !node.inputs.iter().chain(&node.outputs).all(is_small) {
                return None;
            }
            let known = |input: &Value| self.peek(graph, *input).or_else(|| held.get(input)).cloned();
            let inputs: SmallVec<[Contents; 4]> = node.inputs.iter().map(known).collect::<Option<_>>()?;
            for (&output, contents) in node.outputs.iter().zip(evaluate(graph, node, &inputs)?) {
                // A float that is at hand becomes a literal in the maps that read it, so only those that were asked for are.
                if contents.len() <= REMEMBERED_BYTES && !graph.dtype(output).is_float() {
                    self.folded.insert(output, contents);
                } else {
                    held_bytes += contents.len();
                    held.insert(output, contents);
                }
            }
        }
        self.peek(graph, value).or_else(|| held.get(&value)).cloned()
    }

    fn fold_by_kernels(&self, graph: &Graph, value: Value) -> Result<Contents> {
        let mut part = Graph::default();
        let mut copies = FxHashMap::default();
        let block = part.open_block()?;
        let copy = |part: &mut Graph, copies: &FxHashMap<Value, Value>, value: Value| {
            let origin = match (copies.get(&value), self.peek(graph, value), &graph.values()[value.0].origin) {
                (Some(&copy), ..) => return Ok(copy),
                (_, Some(contents), _) => Origin::Constant(Initial::Bytes(contents.clone())),
                (.., origin @ Origin::Constant(Initial::Zeros | Initial::Fill(_))) => origin.clone(),
                _ => fail!(Graph, "{} is not known before the program runs", graph.describe(value)),
            };
            part.leaf(None, graph.ty(value).clone(), origin)
        };
        for index in graph.ancestors(&[value], |value| self.folded.contains_key(&value)) {
            let node = &graph.nodes[index];
            if let Some(ty) =
                node.outputs.iter().map(|&output| graph.ty(output)).find(|ty| ty.elements() > MAX_ELEMENTS)
            {
                fail!(
                    OutOfMemory,
                    "a shape or a setting depends on {ty}, and the limit for that is {MAX_ELEMENTS} elements"
                );
            }
            let inputs: Vec<Value> =
                node.inputs.iter().map(|&input| copy(&mut part, &copies, input)).collect::<Result<_>>()?;
            copies.extend(node.outputs.iter().copied().zip(part.import(graph, node, &inputs)?));
        }
        let result = copy(&mut part, &copies, value)?;
        let result = part.named(result, "")?;
        part.close_block();
        part.add_program("fold", Step::Sequence(vec![Step::Block(block), Step::Download(result, result)]))?;
        run(&part).map(Contents::from)
    }
}

/// Runs a graph's one program on the portable code, so that a shape is the same on every CPU of one architecture.
/// Between architectures, floats may differ: aarch64 fuses multiply-add, and plain x86 does not.
fn run(graph: &Graph) -> Result<Vec<u8>> {
    let machine = Machine::new(Target::baseline(Isa::Portable), 1, 1, false);
    // Rules fold constants, so they would come back here.
    let skipped = vec![Optimisation::Rewrites];
    let mut result = Download(Vec::new());
    run_once(
        graph,
        &Settings {
            machine,
            bytes_per_tile: None,
            skipped,
            replication: Replication::ALONE,
            is_terse: true,
            finds_nan: false,
        },
        &mut result,
    )?;
    Ok(result.0)
}

/// Compiles a graph whose leaves all have their contents, and runs its first program without a session.
pub fn run_once(graph: &Graph, settings: &Settings, host: &mut dyn Host) -> Result {
    let compiled = compile(graph, settings, &mut |_, _| {})?;
    let code = Arc::new(Verified::new(compiled.executable.clone())?);
    let mut own = Blob::side_by_side(&Vec::from_iter(compiled.executable.bound.iter().map(|bound| bound.bytes)))?;
    for (source, memory) in compiled.sources.iter().zip(&mut own) {
        let (view, initial) = match source {
            Source::Leaf(leaf) => match (&compiled.views[leaf.0], &graph.values()[leaf.0].origin) {
                (Some(view), Origin::Variable(initial) | Origin::Constant(initial)) => (view, initial),
                _ => continue,
            },
            Source::Added(view, initial) => (view, initial),
            Source::Hoisted(_) => continue,
        };
        view.store(&initial.contents(&Type::new(view.dtype, &view.shape), 0, "")?.bytes()?, memory);
    }
    let bindings = Vec::from_iter((0..own.len()).map(Binding::Own));
    let mut engine = Engine::new(1, settings.machine.tiles)?;
    let mut arena = Blob::zeroed(engine.arena_bytes(&code))?;
    for program in compiled.hoisted.iter().map(|task| task.program).chain([0]) {
        let run = Run {
            code: &code,
            arena: &mut arena,
            bindings: &bindings,
            own: &mut own,
            clocks: None,
            stop: Stop::default(),
        };
        engine.run(run, program, host)?;
    }
    Ok(())
}

struct Download(Vec<u8>);

impl Host for Download {
    fn download(&mut self, _: usize, bytes: &[u8]) -> Result {
        self.0 = zeroed_vec(bytes.len())?;
        self.0.copy_from_slice(bytes);
        Ok(())
    }
}

#[cfg(test)]
mod tests;
