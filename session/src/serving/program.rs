//! One program with its weights, which any thread can run.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use tilewright_compiler::{self as compiler, BufferView, Contents, Initial, Role, Source, Type, Value};
use tilewright_runtime::{Blob, DType, Host, Result, fail};

use super::{Call, Input, Inputs, Output, Outputs, Runner};
use crate::link::{self, Linked, Place, Workspace};
use crate::session::check_room;
use crate::{Compiled, Port, Profile, listed};

/// A program whose weights are packed. It keeps no graph, and nothing in it changes.
pub struct SharedProgram {
    linked: Linked,
    index: usize,
    inputs: Vec<Transfer>,
    outputs: Vec<Transfer>,
    /// The variables that it assigns, and those that are mapped, whose halos it fills.
    /// They have the runner's slots, in this order.
    variables: Vec<Variable>,
    /// The name and the size of each variable whose memory the caller lends. Their slots come first.
    lent: Vec<(String, usize)>,
    profiled: Option<Profiled>,
}

/// The memory of [lent](Role::Lent) variables, by their names.
pub type LentMemory = BTreeMap<String, Blob>;

/// An input or an output of a [`SharedProgram`].
#[derive(Clone, Debug)]
pub struct Transfer {
    /// Its name.
    pub name: Arc<str>,
    /// Its element type and its shape.
    pub ty: Type,
    value: Value,
}

struct Variable {
    view: BufferView,
    placement: Option<Arc<compiler::Placement>>,
    first: Contents,
    /// The name of a random counter, from which a call's seed gives it other contents.
    seed_name: Option<String>,
}

/// What only a profile needs.
struct Profiled {
    code: Arc<compiler::Compiled>,
    /// Those that run, and those that were planned for.
    threads: [usize; 2],
    /// The program's name, how often it has run, and for how long.
    runs: Mutex<(String, u64, Duration)>,
}

impl SharedProgram {
    /// The program of this index, whose variables have their first contents in every run.
    pub fn new(compiled: &Compiled, index: usize, call: &mut Call<'_>) -> Result<Self> {
        let (graph, code, options) = (compiled.graph(), compiled.code(), compiled.options());
        check_self_contained(compiled, index)?;
        check_room(compiled)?;
        let seed = options.saved.seed.unwrap_or(0);
        let lent_leaves = Vec::from_iter(graph.variables(|role| role == Role::Lent));
        let lent =
            Vec::from_iter(lent_leaves.iter().map(|&leaf| (graph.name(leaf).to_string(), graph.ty(leaf).bytes())));
        let mut variables = Vec::new();
        let mut places = Vec::new();
        for source in &code.sources {
            places.push(match *source {
                Source::Leaf(leaf) if graph.values()[leaf.0].role == Role::Lent => {
                    Place::Own(lent_leaves.partition_point(|&other| other < leaf))
                }
                Source::Leaf(leaf) if code.programs[index].assigns.contains(&leaf) || graph.mapping(leaf).is_some() => {
                    let is_counter = graph.values()[leaf.0].role == Role::Random;
                    variables.extend(code.layout(leaf).zip(Some(link::first_contents(graph, leaf, seed)?)).map(
                        |(layout, first)| Variable {
                            view: layout.view.clone(),
                            placement: layout.placement.cloned(),
                            first,
                            seed_name: is_counter.then(|| link::seed_name(graph, leaf)),
                        },
                    ));
                    Place::Own(lent.len() + variables.len() - 1)
                }
                Source::Leaf(leaf) => Place::Shared(link::first_contents(graph, leaf, seed)?),
                _ => link::constant(graph, source, seed)?.map_or(Place::Missing, Place::Shared),
            });
        }
        let mut linked = Linked::new(code, &call.runner.engine, options.profile)?;
        // Packing touches little of an arena, so it need not wait for one of the predictor's.
        let Runner { engine, variables: own, .. } = call.runner;
        let mut workspace = Workspace { engine, arena: &mut Blob::default(), own };
        link::link(&mut linked, code, &[index], &|bound| places[bound].clone(), 0, &mut workspace)?;

        let transfer = |Port { name, value }| Transfer { name: name.into(), ty: graph.ty(value).clone(), value };
        let signature = compiled.signature(index);
        let threads = [call.runner.engine.threads(&linked.code), code.settings.machine.threads];
        Ok(Self {
            linked,
            index,
            inputs: signature.inputs.into_iter().map(transfer).collect(),
            outputs: signature.outputs.into_iter().map(transfer).collect(),
            variables,
            lent,
            profiled: options.profile.then(|| Profiled {
                code: code.clone(),
                threads,
                runs: (graph.programs()[index].0.clone(), 0, Duration::ZERO).into(),
            }),
        })
    }

    /// What it uploads.
    pub fn inputs(&self) -> &[Transfer] {
        &self.inputs
    }

    /// What it downloads.
    pub fn outputs(&self) -> &[Transfer] {
        &self.outputs
    }

    /// About how much memory it takes, without the model's weights.
    pub fn bytes(&self) -> usize {
        self.linked.bytes()
    }

    /// Enlarges the arena that the next run is likeliest to get.
    pub(super) fn make_room(&self, call: &mut Call<'_>) -> Result {
        self.with_workspace(call, |workspace| self.linked.make_room(workspace))
    }

    /// Waits for an arena, and does `work` in it.
    fn with_workspace<R>(&self, call: &mut Call<'_>, work: impl FnOnce(&mut Workspace<'_>) -> Result<R>) -> Result<R> {
        let Runner { engine, variables: own, .. } = call.runner;
        let code = &self.linked.code;
        call.arenas.lend(engine.arena_bytes(code), engine.threads(code), call.stop, |arena| {
            work(&mut Workspace { engine, arena, own })
        })
    }

    /// Runs it. `input` gives the bytes of the input at a position, and `output` takes those of each output.
    pub fn run<'a>(
        &self,
        call: &mut Call<'_>,
        input: &dyn Fn(usize) -> &'a [u8],
        output: &mut dyn FnMut(usize, &[u8]) -> Result,
    ) -> Result {
        let slots = &mut call.runner.variables.blobs;
        slots.resize_with(slots.len().max(self.lent.len() + self.variables.len()), Blob::default);
        let slots = &mut slots[self.lent.len()..];
        for (Variable { view, placement, first, seed_name }, memory) in self.variables.iter().zip(slots) {
            let layout = compiler::Layout { view, placement: placement.as_ref() };
            if memory.len() < layout.bytes() {
                *memory = Blob::zeroed(layout.bytes())?;
            }
            match seed_name {
                Some(name) if call.is_reseeded => {
                    Initial::Key.write(DType::I64, call.seed, name, &mut memory[..first.len()])
                }
                _ => layout.store(&first.bytes()?, memory),
            }
        }
        let mut host = CallHost { program: self, input, output };
        let stop = call.stop;
        let timed = self.with_workspace(call, |workspace| {
            let timed = self.profiled.as_ref().map(|profiled| (profiled, Instant::now()));
            self.linked.run(self.index, workspace, stop, &mut host).map(|()| timed)
        })?;
        if let Some((profiled, start)) = timed {
            let (_, runs, time) = &mut *profiled.runs.lock().unwrap_or_else(PoisonError::into_inner);
            *runs += 1;
            *time += start.elapsed();
        }
        Ok(())
    }

    /// As [`run`](Self::run), with `memory` for its lent variables. One that is not there at its size starts as zeros.
    pub fn run_on<'a>(
        &self,
        memory: &mut LentMemory,
        call: &mut Call<'_>,
        input: &dyn Fn(usize) -> &'a [u8],
        output: &mut dyn FnMut(usize, &[u8]) -> Result,
    ) -> Result {
        let is_absent = |(name, bytes): &&(String, usize)| memory.get(name).is_none_or(|blob| blob.len() != *bytes);
        let (names, sizes): (Vec<String>, Vec<usize>) = self.lent.iter().filter(is_absent).cloned().unzip();
        memory.extend(names.into_iter().zip(Blob::side_by_side(&sizes)?));
        let mut swap = |call: &mut Call<'_>| {
            let slots = &mut call.runner.variables.blobs;
            slots.resize_with(slots.len().max(self.lent.len()), Blob::default);
            for ((name, _), slot) in self.lent.iter().zip(slots) {
                if let Some(blob) = memory.get_mut(name) {
                    std::mem::swap(blob, slot);
                }
            }
        };
        swap(call);
        let outcome = self.run(call, input, output);
        swap(call);
        outcome
    }

    /// Runs it on inputs that have its own names and types.
    pub fn answer(&self, inputs: &Inputs<'_>, call: &mut Call<'_>) -> Result<Outputs> {
        let given = |name: &str| inputs.all().iter().find(|input| input.name == name);
        let names = || listed(self.inputs.iter().map(|input| &*input.name));
        if let Some(extra) = inputs.all().iter().find(|input| self.inputs.iter().all(|own| &*own.name != input.name)) {
            fail!(Input, "there is no input `{}`, only {}", extra.name.escape_debug(), names());
        }
        for Transfer { name, ty, .. } in &self.inputs {
            match given(name) {
                None => fail!(Input, "the input `{name}` is missing: the program takes {}", names()),
                Some(Input { ty: other, .. }) if other != ty => {
                    fail!(Input, "the input `{name}` must be {ty}, but is {other}")
                }
                Some(_) => {}
            }
        }
        let mut outputs: Vec<Output> = Vec::with_capacity(self.outputs.len());
        let input = |position: usize| given(&self.inputs[position].name).map_or(&[][..], |input| input.bytes);
        self.run(call, &input, &mut |position, bytes| {
            let Transfer { name, ty, .. } = &self.outputs[position];
            // A program may download a tensor again, and the last counts.
            outputs.retain(|earlier| earlier.name() != &**name);
            Output::new(name.clone(), ty.clone(), bytes).map(|output| outputs.push(output))
        })?;
        Ok(Outputs::new(outputs))
    }

    /// Where its time has gone, if it was compiled for that.
    pub fn profile(&self) -> Option<Profile> {
        let Profiled { code, threads, runs } = self.profiled.as_ref()?;
        let runs = runs.lock().unwrap_or_else(PoisonError::into_inner).clone();
        Some(Profile::new(code.clone(), self.linked.clocks.as_ref()?.timings(), *threads, &[runs]))
    }
}

/// Fails if a program needs what only a session has.
pub(super) fn check_self_contained(compiled: &Compiled, index: usize) -> Result {
    let (graph, code) = (compiled.graph(), compiled.code());
    let info = &code.programs[index];
    let obstacle = if let Some(&value) = info.needs.first() {
        format!("needs {} from an earlier run", graph.describe(value))
    } else if let Some(call) = info.calls.values().next() {
        format!("calls the host function `{}`", call.name)
    } else if code.executable.communicates(index) {
        "talks to other replicas".into()
    } else if let Some((name, _)) = compiled.options().remote_files.first() {
        format!("keeps `{name}` in a file")
    } else if let Some(stale) = info.misused_input() {
        format!("takes a gradient after it has changed {}", graph.describe(stale))
    } else {
        return Ok(());
    };
    fail!(Input, "`{}` {obstacle}, so a predictor cannot run it", graph.programs()[index].0)
}

struct CallHost<'p, 'a> {
    program: &'p SharedProgram,
    input: &'p dyn Fn(usize) -> &'a [u8],
    output: &'p mut dyn FnMut(usize, &[u8]) -> Result,
}

fn position(transfers: &[Transfer], stream: usize) -> Result<usize> {
    match transfers.iter().position(|transfer| transfer.value.0 == stream) {
        Some(position) => Ok(position),
        None => fail!(Internal, "stream {stream} is not in the program's signature"),
    }
}

impl Host for CallHost<'_, '_> {
    fn upload(&mut self, stream: usize, bytes: &mut [u8]) -> Result {
        let given = (self.input)(position(&self.program.inputs, stream)?);
        if given.len() != bytes.len() {
            fail!(Internal, "stream {stream} takes {} bytes, but was given {}", bytes.len(), given.len());
        }
        bytes.copy_from_slice(given);
        Ok(())
    }

    fn download(&mut self, stream: usize, bytes: &[u8]) -> Result {
        (self.output)(position(&self.program.outputs, stream)?, bytes)
    }
}
