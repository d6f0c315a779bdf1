//! The crate's error type: a message, and a hint at the fix where there is one.

use std::fmt;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::text::{NameList, shown};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The category of an error, which decides a mount's errno, the exit code and the Python exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// The operating system refused, with this errno.
    Os(i32),
    /// The input is invalid.
    Invalid,
    /// No such tensor, or path of the tree.
    NotFound,
    /// A slice or a view that the tensor cannot give.
    BadSlice,
    /// The command line is wrong.
    Usage,
    /// Host or device memory ran out.
    OutOfMemory,
    /// A signal asked for the work to stop.
    Interrupted,
}

/// An error. It displays as its cause, and [`Error::hint`] suggests a fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(crate) kind: Kind,
    message: String,
    hint: Option<String>,
    /// Whether the message only spells out an errno.
    is_bare: bool,
}

impl Error {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None, is_bare: false }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(Kind::NotFound, message)
    }

    pub(crate) fn bad_slice(message: impl Into<String>) -> Self {
        Self::new(Kind::BadSlice, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Kind::Usage, message)
    }

    /// For a file of a checkpoint that is no longer the one that was opened.
    pub(crate) fn replaced(file: impl fmt::Display) -> Self {
        Self::new(Kind::Os(libc::ESTALE), format!("{file} was replaced after it was opened"))
            .with_hint("something else has changed the checkpoint: open it again")
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(Kind::Interrupted, "interrupted")
    }

    /// An error with the errno `code` and its standard message, for a refusal that is ours.
    pub(crate) fn errno(code: i32) -> Self {
        let message = describe(&io::Error::from_raw_os_error(code));
        Self { is_bare: true, ..Self::new(Kind::Os(code), message) }
    }

    /// An I/O error, worded `cannot {action} {path}: {cause}`, with the usual hint for that cause.
    pub(crate) fn io(action: &str, path: &Path, cause: &io::Error) -> Self {
        let code = cause.raw_os_error().unwrap_or(libc::EIO);
        let hint = match code {
            libc::ENOENT if path.is_symlink() => Some("it is a symlink whose target is missing"),
            libc::ENOENT => Some("check the path"),
            libc::EACCES => Some("check its permissions, and those of the folders above it"),
            libc::ENOSPC | libc::EDQUOT => Some("free some space on that file system"),
            libc::EMFILE => Some("raise the hard limit on open files (`ulimit -Hn`)"),
            libc::ENOTCONN => Some("a mount there has died: clear it with `safetfs unmount`"),
            _ => None,
        };
        let message = format!("cannot {action} {}: {}", shown(path), describe(cause));
        Self { hint: hint.map(str::to_owned), ..Self::new(Kind::Os(code), message) }
    }

    pub(crate) fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Adds a "did you mean" hint. `names` come from [`nearest`](crate::text::nearest).
    pub(crate) fn with_nearest(self, names: &NameList) -> Self {
        if names.is_empty() { self } else { self.with_hint(format!("did you mean {names}?")) }
    }

    /// Appends another hint.
    pub(crate) fn and_hint(self, more: &str) -> Self {
        let hint =
            self.hint.as_ref().map_or(more.to_owned(), |hint| format!("{hint}\nhint: {more}"));
        self.with_hint(hint)
    }

    /// Says what was being attempted, before the cause.
    pub(crate) fn during(mut self, attempt: impl fmt::Display) -> Self {
        self.message = format!("{attempt}: {}", self.message);
        self
    }

    /// Fails with all of `mistakes` as one error, unless there are none.
    pub(crate) fn all(mut mistakes: Vec<Self>) -> Result<()> {
        let mut seen = std::collections::HashSet::new();
        mistakes.retain(|each| seen.insert(each.report()));
        if mistakes.len() < 2 {
            return mistakes.pop().map_or(Ok(()), Err);
        }
        let lines = mistakes.iter().map(|each| each.report().replace('\n', "\n    "));
        let lines: Vec<_> = lines.collect();
        Err(Self::invalid(format!("there are {} mistakes:\n  {}", lines.len(), lines.join("\n  "))))
    }

    /// Whether the error says more than its errno, and so is worth logging.
    pub(crate) fn has_explanation(&self) -> bool {
        !self.is_bare || self.hint.is_some()
    }

    /// What to do about it, when that is known.
    #[must_use]
    pub fn hint(&self) -> Option<&str> {
        self.hint.as_deref()
    }

    /// The operating system's error number, when the failure was its own.
    #[must_use]
    pub fn raw_os_error(&self) -> Option<i32> {
        match self.kind {
            Kind::Os(code) => Some(code),
            _ => None,
        }
    }

    /// The message, then any hint on a `hint:` line.
    pub(crate) fn report(&self) -> String {
        match &self.hint {
            Some(hint) => format!("{}\nhint: {hint}", self.message),
            None => self.message.clone(),
        }
    }
}

/// What is wrong with some input, said without naming it: "is empty". Parsers return these, since
/// they do not know where their bytes came from.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{description}")]
pub(crate) struct Defect {
    description: String,
    pub hint: Option<String>,
}

impl Defect {
    pub fn new(description: impl Into<String>) -> Self {
        Self { description: description.into(), hint: None }
    }

    pub fn with_hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Converts to an [`Error`] whose message starts with `subject`, the input's name.
    pub fn about(self, subject: impl fmt::Display) -> Error {
        Error { hint: self.hint, ..Error::invalid(format!("{subject} {}", self.description)) }
    }
}

/// Why some input could not be read and parsed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Unusable {
    #[error(transparent)]
    Defect(#[from] Defect),
    /// An error that already names its subject.
    #[error(transparent)]
    Failed(#[from] Error),
}

impl Unusable {
    pub fn about(self, subject: impl fmt::Display) -> Error {
        match self {
            Self::Defect(defect) => defect.about(subject),
            Self::Failed(error) => error,
        }
    }

    pub fn hint(&self) -> Option<&str> {
        match self {
            Self::Defect(defect) => defect.hint.as_deref(),
            Self::Failed(error) => error.hint(),
        }
    }
}

/// The serializable form of an [`Error`], sent from a daemon to a command. It keeps serialization
/// out of the public API.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: Kind,
    message: String,
    hint: Option<String>,
}

impl From<Error> for Failure {
    fn from(Error { kind, message, hint, .. }: Error) -> Self {
        Self { kind, message, hint }
    }
}

impl Failure {
    pub fn into_error(self) -> Error {
        Error { hint: self.hint, ..Error::new(self.kind, self.message) }
    }
}

/// Turns a panic into an error of this work alone. The panic hook has already logged it.
pub(crate) fn catching_panics<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| {
        Err(Error::invalid("internal error")
            .with_hint("this is a bug: please report it, with the log"))
    })
}

fn describe(cause: &io::Error) -> String {
    let text = cause.to_string();
    text.split(" (os error").next().unwrap_or_default().to_owned()
}

/// Names the action and the path of a failed system call.
pub(crate) trait Context<T> {
    fn context(self, action: &str, path: &Path) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::io(action, path, &cause.into()))
    }
}
