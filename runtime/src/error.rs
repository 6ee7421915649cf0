//! The one error type of the library.

use std::fmt;

/// The result of anything that can fail in Tilewright.
pub type Result<T = (), E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The graph is wrong: a shape, an element type, a missing derivative or a misplaced step.
    Graph,
    /// An option or an environment variable has a value that cannot be used.
    Options,
    /// Data or a handle given to a session does not fit the program.
    Input,
    /// A codelet panicked.
    Codelet,
    /// The program does not fit the tiles' or the machine's memory.
    OutOfMemory,
    /// The operating system refused a file or a thread.
    Io,
    /// The compiler produced something that the verifier rejects. This is a bug in Tilewright.
    Internal,
}

/// An error whose message names the cause and the values.
#[derive(Clone, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into() }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

// `main` and `unwrap` print errors through `Debug`, and a person reads them there.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for Error {}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::new(ErrorKind::Io, error.to_string())
    }
}

/// Returns early with an [`Error`] of the named kind and a formatted message.
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
