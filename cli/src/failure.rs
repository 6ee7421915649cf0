//! Why a command stops, and with which status.

use std::{fmt, process::ExitCode};

use tilewright::ErrorKind;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Debug)]
pub struct Failure {
    status: u8,
    message: String,
}

impl Failure {
    pub fn failed(message: impl Into<String>) -> Self {
        Self { status: 1, message: message.into() }
    }

    pub fn bad_flags(message: impl Into<String>) -> Self {
        Self { status: 2, message: message.into() }
    }

    pub fn out_of_memory(message: impl Into<String>) -> Self {
        Self { status: 77, message: message.into() }
    }

    /// One with the same status.
    pub fn with_message(self, message: String) -> Self {
        Self { message, ..self }
    }

    pub fn report(&self) -> ExitCode {
        eprintln!("error: {self}");
        ExitCode::from(self.status)
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<tilewright::Error> for Failure {
    fn from(error: tilewright::Error) -> Self {
        match error.kind() {
            ErrorKind::Graph | ErrorKind::Options | ErrorKind::File => Self::bad_flags(error.to_string()),
            ErrorKind::OutOfMemory => Self::out_of_memory(error.to_string()),
            _ => Self::failed(error.to_string()),
        }
    }
}
