//! What a session does together with those of the other replicas.

use tilewright_compiler::{Initial, Origin, Role, Value};
use tilewright_runtime::{Error, ErrorKind, Pattern, Result, fail};

use super::Session;
use crate::replica::Channel;
use crate::{Compiled, Replica};

/// The channels of a session that has other replicas to talk to.
pub(super) struct Links {
    /// For each program that has a collective: says, as a run starts, whether the host has changed a weight.
    starts: Vec<Option<Channel>>,
    /// For each collective of the executable.
    pub collectives: Vec<Channel>,
    /// If the session is data-parallel.
    pub root: Option<usize>,
    pub has_new_weights: bool,
}

impl Links {
    /// Connects the replicas if the session needs them. It fails unless all of them have compiled the same.
    pub fn new(compiled: &Compiled) -> Result<Option<Self>> {
        let executable = &compiled.code.executable;
        let root = compiled.options.saved.data_parallel.map(|own| own.root);
        let count = compiled.code.settings.replication.count;
        if let Some(root) = root.filter(|&root| root >= count) {
            fail!(Options, "the root is {root}, but there are {count} replicas");
        }
        if count == 1 || root.is_none() && executable.collectives.is_empty() {
            return Ok(None);
        }
        let replica = Replica::connect()?;
        let digest = digest(compiled, root)?;
        let start = Channel::new(Pattern::AllGather, blake3::OUT_LEN, "the start of a session")?;
        if let Some(other) =
            start.exchange(digest.as_bytes(), |all| all.chunks(blake3::OUT_LEN).position(|other| digest != *other))?
        {
            fail!(
                Replica,
                "replicas {} and {other} have compiled different graphs: the operations, shapes, constants, data-parallel \
                 settings and instruction set must be the same",
                replica.index()
            );
        }
        let channel = |pattern, bytes, what: String| {
            Channel::new(pattern, bytes, &format!("{what} of graph {}", &digest.to_hex()[..8]))
        };
        let programs = compiled.code.programs.iter().zip(compiled.graph.programs());
        let starts = programs.map(|(info, (name, _))| {
            executable
                .communicates(info.run)
                .then(|| channel(Pattern::AllGather, 1, format!("a run of `{name}`")))
                .transpose()
        });
        let collectives = executable.collectives.iter().enumerate();
        let collectives = collectives.map(|(index, own)| {
            channel(own.pattern, executable.buffers[own.from.0].bytes, format!("collective {index}"))
        });
        Ok(Some(Self {
            starts: starts.collect::<Result<_>>()?,
            collectives: collectives.collect::<Result<_>>()?,
            root,
            has_new_weights: false,
        }))
    }
}

/// The first contents of variables do not count, since the root's are broadcast.
fn digest(compiled: &Compiled, root: Option<usize>) -> Result<blake3::Hash> {
    let ((mut graph, contents), settings) = (compiled.graph.portable()?, &compiled.code.settings);
    graph
        .variables(|_| true)
        .collect::<Vec<_>>()
        .into_iter()
        .try_for_each(|variable| graph.set_initial(variable, Initial::Missing))?;
    let text = serde_json::to_vec(&(&graph, settings.replication, settings.machine.target, root));
    let mut hasher = blake3::Hasher::new();
    hasher.update(&text.map_err(|error| {
        Error::new(ErrorKind::Graph, format!("replicas cannot compare their graphs, since {error}"))
    })?);
    contents
        .iter()
        .filter(|(value, _)| matches!(graph.values()[value.0].origin, Origin::Constant(_)))
        .for_each(|(_, bytes)| _ = hasher.update(bytes));
    Ok(hasher.finalize())
}

impl Session {
    /// The root, if this is one of several data-parallel replicas.
    pub(super) fn root(&self) -> Option<usize> {
        self.links.as_ref()?.root
    }

    /// Gives the variables of these roles the root's contents, where it has any.
    pub(super) fn follow_root(&mut self, has_role: impl Fn(Role) -> bool) -> Result {
        let Some(root) = self.root() else { return Ok(()) };
        let (variables, mut own): (Vec<Value>, _) = (self.compiled.graph.variables(has_role).collect(), Vec::new());
        let is_root = Replica::current().index() == root;
        for &variable in variables.iter().filter(|_| is_root) {
            let contents = self.contents(variable).ok();
            own.push(u8::from(contents.is_some()));
            own.extend_from_slice(&contents.unwrap_or_default());
        }
        let all = Channel::broadcast(root, &own, "the broadcast of the weights")?;
        let mut rest = &all[..];
        for variable in variables.into_iter().filter(|_| !is_root) {
            if let Some(1) = rest.split_off_first()
                && let Some(bytes) = rest.split_off(..self.compiled.graph.ty(variable).bytes())
            {
                self.store(variable, bytes)?;
            }
        }
        self.links.iter_mut().for_each(|links| links.has_new_weights = false);
        Ok(())
    }

    /// Waits until all replicas start this program. If the host of any has changed a weight, all take the root's.
    pub(super) fn meet(&mut self, program: usize) -> Result {
        let Some((links, start)) = self.links.as_ref().and_then(|links| Some((links, links.starts[program].as_ref()?)))
        else {
            return Ok(());
        };
        match start.exchange(&[links.has_new_weights.into()], |all| all.contains(&1))? {
            true => self.follow_root(|role| role == Role::Weight),
            false => Ok(()),
        }
    }

    /// Passes on the error of a program that the other replicas are in too.
    pub(super) fn report(&self, program: usize, error: &Error) {
        if self.links.as_ref().is_some_and(|links| links.starts[program].is_some()) {
            Channel::report(error);
        }
    }
}
