//! The one error type of the library.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{any::Any, fmt, sync::Arc};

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
    /// A file is damaged, is from a later release, or does not fit the graph.
    File,
    /// A callback of a stream or a host function failed or panicked.
    Callback,
    /// Another replica has failed or ended, or does something else.
    Replica,
    /// The compiler produced something that the verifier rejects. This is a bug in Tilewright.
    Internal,
    /// A run was cancelled, or passed its deadline.
    Cancelled,
}

/// An error whose message names the cause and the values.
///
/// The error of a callback or of the operating system is its [source](std::error::Error::source).
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    /// Whether the message says where in the user's source the error comes from.
    names_location: bool,
    source: Option<Arc<dyn std::error::Error + Send + Sync>>,
}

impl Error {
    /// An error of the given kind.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), names_location: false, source: None }
    }

    /// The error of a callback, which stays available as the [source](std::error::Error::source).
    #[doc(hidden)]
    pub fn callback(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        let error = error.into();
        let described = Self::new(ErrorKind::Callback, error.to_string());
        Self { source: Some(error.into()), ..described }
    }

    /// An error for a panic that was caught in `what`.
    #[doc(hidden)]
    pub fn of_panic(kind: ErrorKind, what: impl fmt::Display, panic: Box<dyn Any + Send>) -> Self {
        let text = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        let error = Self::new(kind, format!("{what}: {}", text.unwrap_or("no message")));
        // Dropping a payload may panic too, and a thread must not leave a phase that way.
        catch_unwind(AssertUnwindSafe(|| drop(panic))).unwrap_or_else(std::mem::forget);
        error
    }

    /// The same error, after the thing that it is about.
    #[doc(hidden)]
    pub fn about(self, subject: impl fmt::Display) -> Self {
        Self { message: format!("{subject}: {}", self.message), ..self }
    }

    /// An error whose message names its source location, so that the engine adds none.
    #[doc(hidden)]
    pub fn naming_location(kind: ErrorKind, message: String) -> Self {
        Self { names_location: true, ..Self::new(kind, message) }
    }

    /// The same error, with the source location that it comes from, unless it names one already.
    pub(crate) fn located(self, location: &str) -> Self {
        if self.names_location {
            return self;
        }
        Self { message: format!("{}, at {location}", self.message), names_location: true, ..self }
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

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_deref().map(|source| source as _)
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        let described = Self::new(ErrorKind::Io, error.to_string());
        Self { source: Some(Arc::new(error)), ..described }
    }
}

/// Returns early with an [`Error`] of the named kind and a formatted message.
#[macro_export]
macro_rules! fail {
    ($kind:ident, $($message:tt)+) => {
        return Err($crate::Error::new($crate::ErrorKind::$kind, format!($($message)+)))
    };
}
