//! A cloud's credentials: getting them, renewing them and signing with them.
//!
//! A service chooses one source of credentials, from the settings alone, when it is opened.
//! Whatever then goes wrong with that source is an error. reqsign's own chains are not used,
//! because they go on to the next identity after any failure.

mod command;
mod crypto;
mod lookup;

use std::sync::Arc;
use std::time::{Duration, Instant};

use http::request::Parts;
use reqsign_core::time::Timestamp;
use reqsign_core::{SignRequest, SigningCredential};

use self::lookup::Environment;
pub(super) use self::lookup::Lookup;
use super::client::Client;
pub(super) use super::reply::unusable;
use super::retry::{Attempt, AttemptError};
use super::shared::Shared;
use crate::error::{Error, Result};
use crate::storage::per_process::PerProcess;

/// How long before they expire credentials are renewed.
const RENEWAL_WINDOW: Duration = Duration::from_mins(2);
/// Credentials with less time left than this are too old to send.
const LAST_MOMENT: Duration = Duration::from_secs(15);

/// Gives `error` a hint, unless it has a better one.
pub(super) fn or_hint(error: Error, hint: &str) -> Error {
    if error.hint().is_some() { error } else { error.with_hint(hint) }
}

/// One way to get credentials.
pub(super) trait Source<K>: Fn(&Lookup) -> Attempt<K> + Send + Sync + 'static {}

impl<K, F: Fn(&Lookup) -> Attempt<K> + Send + Sync + 'static> Source<K> for F {}

pub(super) struct Credentials<K> {
    environment: Environment,
    source: Box<dyn Source<K>>,
    /// What errors call the source.
    name: String,
    /// The hint to show if the source fails.
    cure: &'static str,
    current: PerProcess<Shared<Held<K>>>,
}

struct Held<K> {
    credential: K,
    /// When the source was last asked, with or without success.
    asked: Instant,
}

impl<K: SigningCredential> Credentials<K> {
    /// Loads credentials from a source that the user has configured.
    pub fn configured(
        client: &Arc<Client>,
        name: impl Into<String>,
        cure: &'static str,
        source: impl Source<K>,
    ) -> Result<Self> {
        let this = Self::new(client, name.into(), cure, source);
        let credential = client.retry_policy.retry(|| this.load(&this.environment.lookup()))?;
        Ok(this.holding(credential))
    }

    /// Loads credentials from the machine's metadata service. `None` if nothing answers, as outside
    /// that cloud, or if the machine has no identity.
    pub fn of_machine(client: &Arc<Client>, source: impl Source<K>) -> Result<Option<Self>> {
        let this = Self::new(client, "this machine's identity".into(), "try again later", source);
        let mut has_answered = false;
        let found = client.retry_policy.retry(|| {
            let lookup = this.environment.lookup();
            let loaded = this.load(&lookup);
            has_answered |= lookup.has_answer();
            match loaded {
                Ok(credential) => Ok(Some(credential)),
                Err(AttemptError::Permanent(_)) => Ok(None),
                Err(passing) if has_answered => Err(passing),
                Err(_) => Ok(None),
            }
        })?;
        Ok(found.map(|credential| this.holding(credential)))
    }

    fn new(client: &Arc<Client>, name: String, cure: &'static str, source: impl Source<K>) -> Self {
        let environment = Environment::capture(client);
        Self { environment, source: Box::new(source), name, cure, current: PerProcess::new() }
    }

    fn holding(self, credential: K) -> Self {
        let held = Held { credential, asked: Instant::now() };
        let _ = self.current.get().get(|_| false, |_| Ok(held));
        self
    }

    fn load(&self, lookup: &Lookup) -> Attempt<K> {
        (self.source)(lookup).map_err(|failure| failure.map(|error| self.explained(error)))
    }

    fn explained(&self, error: Error) -> Error {
        or_hint(error, self.cure)
            .during(format_args!("{} gives no credentials", self.name))
            .and_hint("a public bucket needs none, with --anonymous")
    }

    /// Signs `request`, first renewing the credentials if they are about to expire.
    pub fn sign(
        &self,
        signer: &impl SignRequest<Credential = K>,
        request: &mut Parts,
    ) -> Attempt<()> {
        let (held, _) =
            self.current.get().get(|held| self.is_fresh(held), |old| self.renew(old))?;
        let context = lookup::for_signing();
        let signed = signer.sign_request(&context, request, Some(&held.credential), None);
        pollster::block_on(signed)
            .map_err(|cause| lookup::attempt_error(&cause).map(|error| self.explained(error)))
    }

    /// Whether `held` can be used without renewal. A source that was asked recently is not asked
    /// again until the last moment, in case it is failing or has nothing newer.
    fn is_fresh(&self, held: &Held<K>) -> bool {
        let is_resting = held.asked.elapsed() < self.environment.client.retry_policy.stall();
        held.lasts(if is_resting { LAST_MOMENT } else { RENEWAL_WINDOW })
    }

    /// Loads new credentials. On failure it keeps the old ones, if they are still valid.
    fn renew(&self, old: Option<&Held<K>>) -> Attempt<Held<K>> {
        let credential = self.load(&self.environment.lookup()).or_else(|failure| {
            let old = old.filter(|old| old.lasts(LAST_MOMENT));
            old.map(|old| old.credential.clone()).ok_or(failure)
        })?;
        Ok(Held { credential, asked: Instant::now() })
    }

    /// Drops the cached credentials after the server rejects them, so the next request reloads
    /// them.
    pub fn forget(&self) {
        self.current.get().forget(|_| true);
    }
}

impl<K: SigningCredential> Held<K> {
    fn lasts(&self, time: Duration) -> bool {
        self.credential.is_valid_at(Timestamp::now().saturating_add(time))
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use reqsign_aws_v4::ECSCredentialProvider;

    use super::*;

    /// Whether a machine has an identity, if a service on loopback gives these statuses in turn.
    fn has_identity(statuses: &'static [u16]) -> bool {
        const KEYS: &str = r#"{"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c",
            "Expiration": "2201-01-01T00:00:00Z"}"#;
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for status in statuses {
                let (mut stream, _) = listener.accept().unwrap();
                BufReader::new(&stream).lines().find(|line| line.as_ref().unwrap().is_empty());
                write!(stream, "HTTP/1.1 {status} x\r\nConnection: close\r\n\r\n{KEYS}").unwrap();
            }
        });
        let provider = ECSCredentialProvider::new().with_endpoint(address);
        let client = Arc::new(Client::new(None).unwrap());
        let source = move |lookup: &Lookup| lookup.ask(&provider);
        Credentials::of_machine(&client, source).unwrap().is_some()
    }

    #[test]
    fn a_machine_is_asked_again_only_if_it_stumbles() {
        assert!(has_identity(&[500, 200]));
        assert!(!has_identity(&[404, 200]));
        assert!(!has_identity(&[]));
    }
}
