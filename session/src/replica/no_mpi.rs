//! The transport of a build without the feature `mpi`, in which replicas cannot connect.

use tilewright_runtime::{Error, ErrorKind, Result};

use super::{Replica, channel::Channel, launch::Launch};

pub fn connect(launch: &Launch) -> Result<Replica> {
    let problem = "without the feature `mpi` this program can only be 1 replica";
    Err(Error::new(ErrorKind::Replica, launch.refusal(problem, "build it with that feature")))
}

pub struct Waiting;

impl Waiting {
    pub fn new() -> Self {
        Self
    }
}

/// No channel is made before `connect` has succeeded.
pub fn submit(channel: Channel) {
    channel.complete(|transfer| {
        let message = format!("{} needs MPI for its {:?}", transfer.purpose, transfer.pattern);
        Err(Error::new(ErrorKind::Internal, message))
    });
}

pub fn report(_: &Error) {}
