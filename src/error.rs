//! The one error type: a cause, and a cure where there is one.

use std::fmt::Write as _;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use serde::{Deserialize, Serialize};

/// The result of anything in this crate.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What callers branch on: the errno of a mount, an exit code, a Python exception.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Kind {
    /// The operating system refused, with this errno.
    Os(i32),
    /// The input is not what it has to be.
    Invalid,
    /// No such tensor, slice or path of the tree.
    NotFound,
    /// The command line is wrong.
    Usage,
    /// Host or device memory ran out.
    OutOfMemory,
    /// A signal asked for the work to stop.
    Interrupted,
}

/// A failure. It prints as the cause; [`Error::hint`] has the cure.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub(crate) kind: Kind,
    message: String,
    hint: Option<String>,
}

impl Error {
    pub(crate) fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), hint: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(Kind::Invalid, message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(Kind::NotFound, message)
    }

    pub(crate) fn usage(message: impl Into<String>) -> Self {
        Self::new(Kind::Usage, message)
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(Kind::Interrupted, "interrupted")
    }

    /// What the operating system would say, for a refusal that is ours.
    pub(crate) fn errno(code: i32) -> Self {
        Self::new(Kind::Os(code), describe(&io::Error::from_raw_os_error(code)))
    }

    /// `cannot {action} {path}: {cause}`, with the usual cure for that cause.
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
        Self { kind: Kind::Os(code), message, hint: hint.map(str::to_owned) }
    }

    pub(crate) fn with_hint(mut self, hint: impl Into<String>) -> Self {
        self.hint = Some(hint.into());
        self
    }

    /// Adds a second thing to do.
    pub(crate) fn and_hint(self, more: &str) -> Self {
        let hint =
            self.hint.as_ref().map_or(more.to_owned(), |hint| format!("{hint}\nhint: {more}"));
        self.with_hint(hint)
    }

    /// Puts a subject before a message that is a predicate, such as "is empty". Parsers write
    /// those, since they do not know where their bytes came from. An [`Error::io`] has its own.
    pub(crate) fn about(mut self, subject: impl std::fmt::Display) -> Self {
        if !matches!(self.kind, Kind::Os(_)) {
            self.message = format!("{subject} {}", self.message);
        }
        self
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

    /// The cause, then the cure on a `hint:` line.
    pub(crate) fn report(&self) -> String {
        match &self.hint {
            Some(hint) => format!("{}\nhint: {hint}", self.message),
            None => self.message.clone(),
        }
    }
}

/// An [`Error`] on its way from a daemon to a command. This keeps its form out of the public API.
#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    kind: Kind,
    message: String,
    hint: Option<String>,
}

impl From<Error> for Failure {
    fn from(Error { kind, message, hint }: Error) -> Self {
        Self { kind, message, hint }
    }
}

impl Failure {
    pub fn into_error(self) -> Error {
        Error { kind: self.kind, message: self.message, hint: self.hint }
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

/// `text` with control characters escaped, so that a checkpoint cannot drive a terminal.
pub(crate) fn printable(text: &str) -> String {
    let mut out = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            out.extend(character.escape_default());
        } else {
            out.push(character);
        }
    }
    out
}

/// A name from the input, for a message.
pub(crate) fn quoted(name: &str) -> String {
    match name.char_indices().nth(300) {
        Some((cut, _)) => format!("\"{}…\"", printable(&name[..cut])),
        None => format!("\"{}\"", printable(name)),
    }
}

/// A path, for a message.
pub(crate) fn shown(path: &Path) -> String {
    printable(&path.to_string_lossy())
}

/// The first few names, quoted, and how many more there are.
pub(crate) fn some_of<S: AsRef<str>>(names: &[S]) -> String {
    const SHOWN: usize = 5;
    let first: Vec<_> = names.iter().take(SHOWN).map(|name| quoted(name.as_ref())).collect();
    let mut text = first.join(", ");
    if names.len() > SHOWN {
        let _ = write!(text, " and {} more", names.len() - SHOWN);
    }
    text
}

/// "1 tensor", "2 tensors".
pub(crate) fn counted(count: impl std::fmt::Display, noun: &str) -> String {
    let count = count.to_string();
    format!("{count} {noun}{}", if count == "1" { "" } else { "s" })
}
