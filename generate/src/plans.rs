//! Compiles a graph for each target that a crate may meet.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use tilewright_codelets::expr::Expr;
use tilewright_compiler::{self as compiler, Machine, Role, Settings, Value};
use tilewright_runtime::{ByteProduct, Isa, Result, Target, fail};
use tilewright_session::Compiled;
use tilewright_standalone::__private::{Description, Output, Program, Source, Task, encode};
use tilewright_standalone::Variable;

use crate::Files;
use crate::interface::Interface;
use crate::needs::Needs;
use crate::weights::Weights;

/// Rust's linkers cannot place much more in one program on every platform.
const MAX_WEIGHT_BYTES: usize = 1 << 30;

pub struct Plans {
    /// Each comes before those of its instruction set that assume less.
    pub plans: Vec<Plan>,
    /// The bodies of the codelets that all of them call.
    pub codelets: Vec<Expr>,
    pub needs: Needs,
    weights: Weights,
}

pub struct Plan {
    pub target: Target,
    bytes: Vec<u8>,
}

impl Plan {
    pub fn file_name(&self) -> String {
        let Target { isa, bf16_pairs, full_rate_bf16, bytes } = self.target;
        let bf16 = match (bf16_pairs, full_rate_bf16) {
            (false, _) => "",
            (true, false) => "-slow-bf16",
            (true, true) => "-bf16",
        };
        let bytes = if bytes == Target::baseline(isa).bytes { String::new() } else { format!("-{bytes:?}") };
        format!("{isa}{bf16}{bytes}.plan").to_lowercase()
    }
}

impl Plans {
    pub const WEIGHTS_FILE: &str = "weights.bin";

    pub fn new(compiled: &Compiled, interface: &Interface) -> Result<Self> {
        let codelets = RefCell::new(Vec::new());
        let mut needs = Needs::of_graph(compiled.graph())?;
        let mut weights = Weights::default();
        let mut plans = Vec::new();
        for isa in Isa::ALL {
            let mut plan = |target: Target, needs: &mut Needs| {
                let own = compiled.settings();
                let settings = Settings { machine: Machine { target, ..own.machine }, is_terse: true, ..own.clone() };
                let mut code = compiler::compile_for_printing(compiled.graph(), &settings, &codelets)?;
                if !code.executable.collectives.is_empty() {
                    fail!(Graph, "the graph talks to other replicas, which a generated crate cannot do");
                }
                needs.add(&code.executable)?;
                let description = describe(compiled, &code, interface, &mut weights)?;
                let executable = Arc::make_mut(&mut code.executable);
                executable.buffers.iter_mut().for_each(|buffer| buffer.name.clear());
                match encode(executable, &description) {
                    Some(bytes) => Ok(Plan { target, bytes }),
                    None => fail!(Internal, "the plan for {isa} cannot be stored"),
                }
            };
            // The baseline shows which extensions could matter.
            let baseline = plan(Target::baseline(isa), &mut needs)?;
            for target in extended(isa, &needs) {
                plans.push(plan(target, &mut needs)?);
            }
            plans.push(baseline);
            if weights.bytes.len() > MAX_WEIGHT_BYTES {
                let bytes = weights.bytes.len();
                fail!(OutOfMemory, "the weights have {bytes} bytes, but a crate can embed only {MAX_WEIGHT_BYTES}");
            }
        }
        Ok(Self { plans, codelets: codelets.into_inner(), needs, weights })
    }

    /// The files that the source embeds.
    pub fn into_files(self, folder: &str) -> Files {
        let plans = self.plans.into_iter().map(|plan| (plan.file_name(), plan.bytes));
        let all = plans.chain([(Self::WEIGHTS_FILE.into(), self.weights.bytes)]);
        all.map(|(name, bytes)| (format!("{folder}/{name}"), bytes)).collect()
    }
}

/// The targets beyond the baseline of `isa` that would change a plan, the best first.
fn extended(isa: Isa, needs: &Needs) -> Vec<Target> {
    let may_have_pairs = needs.has_bf16() && matches!(isa, Isa::Avx512 | Isa::Neon);
    let pairs =
        [(true, true), (true, false), (false, false)].into_iter().filter(|&(pairs, _)| may_have_pairs || !pairs);
    let products = ByteProduct::of(isa);
    let products = if needs.multiplies_bytes() { products } else { &products[..1] };
    let targets = pairs.flat_map(|(bf16_pairs, full_rate_bf16)| {
        products.iter().rev().map(move |&bytes| Target { isa, bf16_pairs, full_rate_bf16, bytes })
    });
    targets.filter(|&target| target != Target::baseline(isa)).collect()
}

/// Describes what the programs depend on, and adds its contents to `weights`.
fn describe(
    compiled: &Compiled,
    code: &compiler::Compiled,
    interface: &Interface,
    weights: &mut Weights,
) -> Result<Description> {
    let graph = compiled.graph();
    let uses = (0..code.programs.len()).flat_map(|program| code.executable.bound_uses(program));
    let mut used = BTreeSet::from_iter(uses.map(|used| used.index));
    let mut tasks = Vec::new();
    for task in code.hoisted.iter().rev() {
        if task.writes.iter().any(|result| used.contains(result)) {
            used.extend(&task.reads);
            tasks.push(Task { program: task.program, reads: task.reads.clone(), writes: task.writes.clone() });
        }
    }
    tasks.reverse();

    let mut sources = vec![Source::Unused; code.sources.len()];
    for (position, task) in tasks.iter().enumerate() {
        task.writes.iter().for_each(|&result| sources[result] = Source::Task(position));
    }
    let mut buffers = HashMap::new();
    let mut variables = Vec::new();
    for buffer in used {
        let Some(contents) = compiled.first_contents(&code.sources[buffer])? else { continue };
        sources[buffer] = weights.add(code, buffer, &contents)?;
        let compiler::Source::Leaf(leaf) = code.sources[buffer] else { continue };
        buffers.insert(leaf, buffer);
        let info = &graph.values()[leaf.0];
        if let Some(layout) = code.layout(leaf).filter(|_| graph.is_variable(leaf) && info.role != Role::Argument) {
            variables.push(Variable::new(graph.name(leaf), info.ty.dtype, &info.ty.shape, buffer, layout.boxes()));
        }
    }

    let is_needed = |value: &&Value| code.programs.iter().any(|program| program.needs.contains(value));
    let programs = interface.programs.iter().zip(&code.programs).map(|(ports, info)| Program {
        inputs: ports.inputs.iter().map(|port| port.value.0).collect(),
        outputs: ports.outputs.iter().map(|port| Output { stream: port.value.0, bytes: port.ty.bytes() }).collect(),
        assigns: info.assigns.iter().filter_map(|variable| buffers.get(variable).copied()).collect(),
        needs: info.needs.iter().map(|&value| (value.0, graph.describe(value))).collect(),
        leaves: info.leaves.iter().filter(is_needed).map(|value| value.0).collect(),
    });
    Ok(Description { sources, tasks, programs: programs.collect(), variables })
}
