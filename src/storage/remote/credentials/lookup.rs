//! One attempt to get credentials, with the files, requests and commands that it may use.
//!
//! reqsign leaves all of those to its caller. Ours block, so its futures need no runtime.

use std::fmt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, FileRead, HttpSend, ProvideCredential, StaticEnv,
};

use super::command;
use super::crypto::Ring;
use crate::error::{Context as _, Result};
use crate::storage::per_process::lock;
use crate::storage::remote::client::Client;
use crate::storage::remote::reply::unusable;
use crate::storage::remote::retry::{Attempt, AttemptError};
use crate::text::{printable, shortened};

type SignerResult<T> = reqsign_core::Result<T>;

pub(super) fn attempt_error(cause: &reqsign_core::Error) -> AttemptError {
    let error = unusable(printable(&shortened(cause.to_string().trim(), 500)));
    if cause.is_retryable() {
        AttemptError::Transient(error)
    } else {
        AttemptError::Permanent(error)
    }
}

pub(super) fn for_signing() -> Context {
    Context::new().with_crypto(Ring)
}

/// The environment variables and working directory, captured when a source was opened.
#[derive(Clone)]
pub(super) struct Environment {
    pub client: Arc<Client>,
    variables: StaticEnv,
    folder: PathBuf,
}

impl Environment {
    pub fn capture(client: &Arc<Client>) -> Self {
        let all = std::env::vars_os().filter(|(_, value)| !value.is_empty());
        let envs = all.filter_map(|(name, value)| {
            Some((name.into_string().ok()?, value.into_string().ok()?))
        });
        Self {
            client: client.clone(),
            variables: StaticEnv { home_dir: std::env::home_dir(), envs: envs.collect() },
            folder: std::env::current_dir().unwrap_or_default(),
        }
    }

    pub fn lookup(&self) -> Lookup {
        Lookup { environment: self.clone(), stand_in: None, record: Arc::default() }
    }
}

#[derive(Clone)]
pub(in crate::storage::remote) struct Lookup {
    environment: Environment,
    /// A path, and the text that is read in place of any file there.
    stand_in: Option<(&'static str, String)>,
    record: Arc<Mutex<Record>>,
}

/// What a lookup's I/O has seen so far. It is kept here because reqsign drops most error causes,
/// and treats few failures as transient.
#[derive(Default)]
struct Record {
    has_answer: bool,
    /// The failure of the latest request, command or file read.
    failure: Option<AttemptError>,
}

impl Lookup {
    pub fn ask<P: ProvideCredential>(&self, provider: &P) -> Attempt<P::Credential> {
        let provided = pollster::block_on(provider.provide_credential(&self.context()));
        let fallback = match provided {
            Ok(Some(credential)) => return Ok(credential),
            Ok(None) => unusable("it is incomplete, or was refused").into(),
            Err(cause) => attempt_error(&cause),
        };
        Err(lock(&self.record).failure.take().unwrap_or(fallback))
    }

    pub fn context(&self) -> Context {
        for_signing()
            .with_env(self.environment.variables.clone())
            .with_file_read(self.clone())
            .with_command_execute(self.clone())
            .with_http_send(self.clone())
    }

    /// A copy of this lookup in which `variable` names a virtual file that holds `text`.
    pub fn with_file(&self, variable: &'static str, text: String) -> Self {
        let mut this = Self { stand_in: Some((variable, text)), ..self.clone() };
        this.environment.variables.envs.insert(variable.to_owned(), variable.to_owned());
        this
    }

    /// Runs a credential helper program. Fails if it cannot be started, or times out.
    pub fn run(&self, program: &str, arguments: &[&str]) -> Result<CommandOutput> {
        let Environment { client, folder, .. } = &self.environment;
        command::run(program, arguments, folder, client.retry_policy.for_command())
    }

    pub(super) fn has_answer(&self) -> bool {
        lock(&self.record).has_answer
    }

    fn recorded<T>(&self, attempt: Attempt<T>) -> SignerResult<T> {
        lock(&self.record).failure = attempt.as_ref().err().cloned();
        attempt.map_err(|_| reqsign_core::Error::unexpected("it failed"))
    }

    fn send(&self, request: &http::Request<Bytes>) -> Attempt<http::Response<Bytes>> {
        let sent = request.clone().map(|_| &**request.body());
        let reply = self.environment.client.send_for_credentials(sent)?;
        lock(&self.record).has_answer = true;
        let refusal = (!reply.status().is_success()).then(|| reply.refusal());
        if let Some(passing @ (AttemptError::Transient(_) | AttemptError::RetryAfter(..))) = refusal
        {
            return Err(passing);
        }
        let mut response = http::Response::new(());
        *response.status_mut() = reply.status();
        response.headers_mut().clone_from(reply.response.headers());
        let body = reply.into_bytes()?;
        match refusal {
            // Withhold a body that echoes a secret, since reqsign would quote it in its error.
            Some(refusal) if repeats_secret(&body, request) => Err(refusal),
            _ => Ok(response.map(|()| body.into())),
        }
    }
}

fn repeats_secret(body: &[u8], request: &http::Request<Bytes>) -> bool {
    let text = String::from_utf8_lossy(body);
    let secrets = ["authorization", "x-amz-security-token"].map(|name| request.headers().get(name));
    secrets.iter().flatten().filter_map(|value| value.to_str().ok()).any(|it| text.contains(it))
}

impl fmt::Debug for Lookup {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Lookup")
    }
}

impl FileRead for Lookup {
    async fn file_read(&self, path: &str) -> SignerResult<Vec<u8>> {
        if let Some((_, text)) = self.stand_in.as_ref().filter(|(name, _)| *name == path) {
            return Ok(text.clone().into_bytes());
        }
        let path = self.environment.folder.join(path);
        let read = std::fs::read(&path).context("read", &path);
        self.recorded(read.map_err(|error| unusable(error.to_string()).into()))
    }
}

impl CommandExecute for Lookup {
    async fn command_execute(
        &self,
        program: &str,
        arguments: &[&str],
    ) -> SignerResult<CommandOutput> {
        self.recorded(self.run(program, arguments).map_err(AttemptError::Permanent))
    }
}

impl HttpSend for Lookup {
    async fn http_send(
        &self,
        request: http::Request<Bytes>,
    ) -> SignerResult<http::Response<Bytes>> {
        self.recorded(self.send(&request))
    }
}
