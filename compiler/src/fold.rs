//! Constant folding: part of a graph is compiled and run like any other.

use half::{bf16, f16};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::ops::replica::Replication;
use std::collections::BTreeSet;

use tilewright_runtime::{DType, Engine, Host, Isa, Result, Target, fail, zeroed_vec};

use crate::{Contents, Graph, Initial, Machine, Optimisation, Origin, Settings, Step, Value, compile};

/// No tensor on the way to a folded one may have more.
const MAX_ELEMENTS: usize = 1 << 24;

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
        let contents = Contents::from(run(&part)?);
        self.folded.insert(value, contents.clone());
        Ok(contents)
    }
}

/// Runs a graph's one program on the portable code, so that a shape is the same on every CPU of one architecture.
/// Between architectures, floats may differ: aarch64 fuses multiply-add, and plain x86 does not.
fn run(graph: &Graph) -> Result<Vec<u8>> {
    let machine = Machine::new(Target::baseline(Isa::Portable), 1, 1, false);
    // Rules fold constants, so they would come back here.
    let code = compile(
        graph,
        &Settings {
            machine,
            bytes_per_tile: None,
            skipped: vec![Optimisation::Rewrites],
            replication: Replication::ALONE,
        },
        &mut |_, _| {},
    )?;
    let mut engine = Engine::new(code.executable.clone(), 1, false, |_| None)?;
    let mut result = Download(Vec::new());
    for (info, view) in graph.values().iter().zip(&code.views) {
        if let (Origin::Constant(initial), Some(view)) = (&info.origin, view) {
            let mut bytes = zeroed_vec(info.ty.bytes())?;
            initial.write(info.ty.dtype, 0, "", &mut bytes);
            view.store(&bytes, engine.buffer(view.buffer));
        }
    }
    engine.run(code.programs[0].prepare, &mut result)?;
    engine.run(code.programs[0].run, &mut result).map(|()| result.0)
}

struct Download(Vec<u8>);

impl Host for Download {
    fn upload(&mut self, _: usize, _: &mut [u8]) -> Result {
        fail!(Internal, "a constant has an upload");
    }

    fn download(&mut self, _: usize, bytes: &[u8]) -> Result {
        self.0 = zeroed_vec(bytes.len())?;
        self.0.copy_from_slice(bytes);
        Ok(())
    }

    fn call(&mut self, _: usize) -> Result {
        fail!(Internal, "a constant calls the host");
    }
}
