//! The settings of the `huggingface_hub` client, and the files that it has downloaded.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use http::HeaderValue;

use super::name::Name;
use crate::error::{Context, Result};
use crate::storage::options::{cache_home, is_switched_on, path_variable, variable};
use crate::storage::remote::client::authorization;
use crate::storage::remote::credentials::unusable;
use crate::storage::remote::services::cloud;
use crate::text::shown;

pub(super) fn endpoint() -> Result<String> {
    let given = variable("HF_ENDPOINT");
    cloud::endpoint(given.as_deref().unwrap_or("https://huggingface.co"), "HF_ENDPOINT")
}

pub(super) fn is_offline() -> bool {
    is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE")
}

fn home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| Some(cache_home()?.join("huggingface")))
}

pub(super) struct Token {
    /// The `Authorization` header as it was when the source was opened.
    first: HeaderValue,
    /// Where it came from, if that was a file.
    file: Option<PathBuf>,
}

impl Token {
    /// A token that is never reloaded. `source` says where `text` came from, for errors.
    fn fixed(text: &str, source: &str) -> Result<Self> {
        Ok(Self { first: authorization("Bearer", text, source)?, file: None })
    }

    /// The token in an address, which may follow a user's name.
    pub fn of_login(login: &str) -> Result<Self> {
        Self::fixed(login.rsplit(':').next().unwrap_or(login), "its login")
    }

    pub fn find() -> Result<Option<Self>> {
        if is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Ok(None);
        }
        for name in ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"] {
            if let Some(text) = variable(name) {
                return Self::fixed(&text, name).map(Some);
            }
        }
        if variable("HF_OIDC_RESOURCE").is_some() && !is_offline() {
            return Err(unusable("HF_OIDC_RESOURCE is set, and safetfs cannot log in that way")
                .with_hint("set HF_TOKEN to what `hf auth token` prints, or give --anonymous"));
        }
        let file = path_variable("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
        let first = file.as_deref().map(token_in).transpose()?.flatten();
        Ok(first.map(|first| Self { first, file }))
    }

    /// The value of an `Authorization` header. The Hub's client replaces the file when a login is
    /// renewed, so it is read each time. While it is gone or half written, the first token stands.
    pub fn header(&self) -> HeaderValue {
        let latest = self.file.as_deref().and_then(|file| token_in(file).ok()?);
        latest.unwrap_or_else(|| self.first.clone())
    }

    /// `text` without the token.
    pub fn redact(&self, text: &str) -> String {
        let headers = [self.header(), self.first.clone()];
        let secrets = headers.iter().filter_map(|it| it.to_str().ok()?.strip_prefix("Bearer "));
        let secrets = secrets.filter(|secret| !secret.is_empty());
        secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "…"))
    }
}

fn token_in(file: &Path) -> Result<Option<HeaderValue>> {
    let bytes = match std::fs::read(file) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => return Ok(None),
        read => read.context("read", file)?,
    };
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    let token = Some(text.trim()).filter(|token| !token.is_empty());
    token.map(|token| authorization("Bearer", token, &shown(file))).transpose()
}

/// A repository's folder in the client's cache.
pub(super) struct Downloads(PathBuf);

impl Downloads {
    pub fn of(name: &Name) -> Option<Self> {
        let cache = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(home()?.join("hub")))?;
        Some(Self(cache.join(format!("{}--{}", name.kind, name.id.replace('/', "--")))))
    }

    /// The path of a downloaded blob. `digest` must be all hexadecimal digits.
    pub fn blob(&self, digest: &str) -> PathBuf {
        self.0.join("blobs").join(digest)
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.0.join("snapshots").join(commit)
    }

    /// The commit that the client last recorded for a branch or tag, and when it recorded it.
    pub fn commit_of(&self, revision: &str) -> Option<(String, SystemTime)> {
        let is_inside = revision.split('/').all(|part| !["", ".."].contains(&part));
        let file = is_inside.then(|| self.0.join("refs").join(revision))?;
        Some((
            std::fs::read_to_string(&file).ok()?.trim().to_owned(),
            file.metadata().ok()?.modified().ok()?,
        ))
    }
}

/// The files below `folder`, by their paths from it.
pub(super) fn files_in(folder: &Path) -> Vec<(String, PathBuf)> {
    let mut files = Vec::new();
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            let inner = files_in(&entry.path()).into_iter();
            files.extend(inner.map(|(rest, path)| (format!("{name}/{rest}"), path)));
        } else {
            files.push((name, entry.path()));
        }
    }
    files
}
