//! Why a command stops, and with which status.

use std::process::ExitCode;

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

    pub fn report(&self) -> ExitCode {
        eprintln!("error: {}", self.message);
        ExitCode::from(self.status)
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
