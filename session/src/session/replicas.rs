//! What a session does together with those of the other replicas.

use tilewright_compiler::{Initial, Origin, Role, Value};
use tilewright_runtime::{Error, ErrorKind, Pattern, Result, fail};

use super::Session;
use crate::replica::Channel;
use crate::{Compiled, Replica};

/// The channels of a session that has other replicas to talk to.
pub(super) struct Links {
    /// For each program that has a collective, the channel on which the replicas meet at the start of a run. Each
    /// sends whether its host has changed a weight.
    starts: Vec<Option<Channel>>,
    /// For each collective of the executable.
    pub collectives: Vec<Channel>,
    /// The replica whose weights the others take, if the session is data-parallel.
    root: Option<usize>,
    /// Whether the host has written a weight since the root's were last broadcast.
    pub has_new_weights: bool,
}

impl Links {
    /// Connects the replicas if the session needs them. It fails unless all of them have compiled the same.
    pub fn new(compiled: &Compiled) -> Result<Option<Self>> {
        let executable = &compiled.code().executable;
        let root = compiled.options().saved.data_parallel.map(|settings| settings.root);
        let count = compiled.code().settings.replication.count;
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
        let starts = compiled.graph().programs().iter().enumerate().map(|(index, (name, _))| {
            executable
                .communicates(index)
                .then(|| channel(Pattern::AllGather, 1, format!("a run of `{name}`")))
                .transpose()
        });
        let collectives = executable.collectives.iter().enumerate();
        let collectives = collectives.map(|(index, collective)| {
            channel(collective.pattern, executable.buffers[collective.from.0].bytes, format!("collective {index}"))
        });
        Ok(Some(Self {
            starts: starts.collect::<Result<_>>()?,
            collectives: collectives.collect::<Result<_>>()?,
            root,
            has_new_weights: false,
        }))
    }
}

/// A hash of all that must be the same on every replica. The first contents of variables do not count, since the
/// root's are broadcast.
fn digest(compiled: &Compiled, root: Option<usize>) -> Result<blake3::Hash> {
    let (mut graph, contents) = compiled.graph().portable()?;
    let variables: Vec<Value> = graph.variables(|_| true).collect();
    for variable in variables {
        graph.set_initial(variable, Initial::Missing)?;
    }
    let settings = &compiled.code().settings;
    // Replicas need the same instructions, but not the same speed for them.
    let target = (settings.machine.target.isa, settings.machine.target.bf16_pairs);
    let text = serde_json::to_vec(&(&graph, settings.replication, target, root)).map_err(|error| {
        Error::new(ErrorKind::Graph, format!("replicas cannot compare their graphs, since {error}"))
    })?;
    let mut hasher = blake3::Hasher::new();
    hasher.update(&text);
    for (value, bytes) in &contents {
        if matches!(graph.values()[value.0].origin, Origin::Constant(_)) {
            hasher.update(&bytes.key());
        }
    }
    Ok(hasher.finalize())
}

impl Session {
    /// The root, if this is one of several data-parallel replicas.
    pub(crate) fn root(&self) -> Option<usize> {
        self.links.as_ref()?.root
    }

    /// Gives the variables of these roles the root's contents, where it has any.
    pub(super) fn copy_from_root(&mut self, has_role: impl Fn(Role) -> bool) -> Result {
        let Some(root) = self.root() else { return Ok(()) };
        let variables: Vec<Value> = self.plan.compiled.graph().variables(has_role).collect();
        let is_root = Replica::current().index() == root;
        // For each variable, the message has a byte that says whether it has contents, and then those.
        let mut message = Vec::new();
        if is_root {
            for &variable in &variables {
                let contents = self.contents(variable).ok();
                message.push(u8::from(contents.is_some()));
                message.extend_from_slice(contents.as_deref().unwrap_or_default());
            }
        }
        let message = Channel::broadcast(root, &message, "the broadcast of the weights")?;
        if !is_root {
            let mut rest = &message[..];
            for variable in variables {
                if let Some(1) = rest.split_off_first()
                    && let Some(bytes) = rest.split_off(..self.plan.compiled.graph().ty(variable).bytes())
                {
                    self.replace(variable, bytes.into())?;
                }
            }
        }
        if let Some(links) = &mut self.links {
            links.has_new_weights = false;
        }
        self.relink()
    }

    /// Waits until all replicas start this program. If the host of any has changed a weight, all take the root's.
    pub(super) fn meet_replicas(&mut self, program: usize) -> Result {
        if let Some(links) = &self.links
            && let Some(start) = &links.starts[program]
            && start.exchange(&[links.has_new_weights.into()], |all| all.contains(&1))?
        {
            self.copy_from_root(|role| role == Role::Weight)?;
        }
        Ok(())
    }

    /// Passes on the error of a program that the other replicas are in too.
    pub(super) fn tell_replicas(&self, program: usize, error: &Error) {
        if self.links.as_ref().is_some_and(|links| links.starts[program].is_some()) {
            Channel::report(error);
        }
    }
}
