//! A cloud's credentials, as reqsign finds them and signs with them.
//!
//! reqsign leaves files, requests, commands and cryptography to its caller. Ours all block, so its
//! futures need no runtime.

use std::path::PathBuf;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use reqsign_core::crypto::CryptoProvider;
use reqsign_core::{
    CommandExecute, CommandOutput, Context, FileRead, HttpSend, ProvideCredential,
    ProvideCredentialDyn, SignRequest, SigningCredential, StaticEnv,
};
use ring::{digest, hmac, signature};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

use super::client::Client;
use super::retry::{Attempt, Setback};
use super::shared::Shared;
use crate::error::{Error, Kind, Result, printable};
use crate::storage::per_process::PerProcess;

type Outcome<T> = reqsign_core::Result<T>;

/// The environment and the working folder are those of this moment, for good.
pub(super) fn context(client: Option<&Arc<Client>>) -> Context {
    let variables = std::env::vars_os().filter(|(_, value)| !value.is_empty());
    let envs = variables
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)));
    let machine = Machine { folder: std::env::current_dir().unwrap_or_default() };
    let context = Context::new()
        .with_env(StaticEnv { home_dir: std::env::home_dir(), envs: envs.collect() })
        .with_file_read(machine.clone())
        .with_command_execute(machine)
        .with_crypto(Ring);
    match client {
        Some(client) => context.with_http_send(Network(client.clone())),
        None => context,
    }
}

pub(super) struct Credentials<K> {
    context: Context,
    provider: Box<dyn ProvideCredentialDyn<Credential = K>>,
    /// What to do if they are missing or refused.
    cure: &'static str,
    current: PerProcess<Shared<K>>,
}

impl<K: SigningCredential> Credentials<K> {
    /// `None` if `provider` has none.
    pub fn find(
        client: &Arc<Client>,
        provider: impl ProvideCredential<Credential = K>,
        cure: &'static str,
    ) -> Result<Option<Self>> {
        let (context, provider) = (context(Some(client)), Box::new(provider));
        let this = Self { context, provider, cure, current: PerProcess::new() };
        let Some(found) = client.patience.persist(|| this.load())? else { return Ok(None) };
        let _ = this.current.get().get(|_| false, || Ok(found));
        Ok(Some(this))
    }

    fn load(&self) -> Attempt<Option<K>> {
        let loaded = pollster::block_on(self.provider.provide_credential_dyn(&self.context));
        loaded.map_err(|cause| self.setback(&cause))
    }

    /// Renews them first if they are about to expire.
    pub fn sign(
        &self,
        signer: &impl SignRequest<Credential = K>,
        request: &mut Parts,
    ) -> Attempt<()> {
        let gone =
            || Error::new(Kind::Os(libc::EACCES), "your credentials are gone").with_hint(self.cure);
        let (credential, _) =
            self.current.get().get(K::is_valid, || Ok(self.load()?.ok_or_else(gone)?))?;
        let signed = signer.sign_request(&self.context, request, Some(&*credential), None);
        pollster::block_on(signed).map_err(|cause| self.setback(&cause))
    }

    /// For when the server says that they have expired. Their file may have newer ones by now.
    pub fn forget(&self) {
        self.current.get().forget(|_| true);
    }

    fn setback(&self, cause: &reqsign_core::Error) -> Setback {
        let message = format!("your credentials cannot be used: {}", printable(&cause.to_string()));
        let error = Error::new(Kind::Os(libc::EACCES), message).with_hint(self.cure);
        if cause.is_retryable() { Setback::Passing(error) } else { Setback::Lasting(error) }
    }
}

#[derive(Clone, Debug)]
struct Machine {
    folder: PathBuf,
}

impl FileRead for Machine {
    async fn file_read(&self, path: &str) -> Outcome<Vec<u8>> {
        std::fs::read(self.folder.join(path)).map_err(|cause| {
            reqsign_core::Error::unexpected(format!("cannot read {path}: {cause}"))
                .with_source(cause)
        })
    }
}

impl CommandExecute for Machine {
    async fn command_execute(&self, program: &str, arguments: &[&str]) -> Outcome<CommandOutput> {
        let done =
            std::process::Command::new(program).args(arguments).output().map_err(|cause| {
                reqsign_core::Error::command_unavailable(format!("cannot run {program}: {cause}"))
            })?;
        let status = done.status.code().unwrap_or(-1);
        Ok(CommandOutput { status, stdout: done.stdout, stderr: done.stderr })
    }
}

struct Network(Arc<Client>);

impl std::fmt::Debug for Network {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Network")
    }
}

impl HttpSend for Network {
    async fn http_send(&self, request: http::Request<Bytes>) -> Outcome<http::Response<Bytes>> {
        let (request, body) = request.into_parts();
        let send = || {
            let reply = self.0.send_for_credentials(http::Request::from_parts(request, &*body))?;
            let mut response = http::Response::new(());
            *response.status_mut() = reply.status();
            response.headers_mut().clone_from(reply.response.headers());
            reply.into_bytes().map(|bytes| response.map(|()| bytes.into()))
        };
        send().map_err(|setback| match setback {
            Setback::Lasting(error) => reqsign_core::Error::unexpected(error.to_string()),
            Setback::Passing(error) | Setback::Postponed(error, _) => {
                reqsign_core::Error::unexpected(error.to_string()).set_retryable(true)
            }
        })
    }
}

/// The library that TLS needs anyway.
#[derive(Debug)]
struct Ring;

fn sized<const N: usize>(bytes: impl AsRef<[u8]>) -> Outcome<[u8; N]> {
    bytes.as_ref().try_into().map_err(|_| reqsign_core::Error::unexpected("a digest's size is off"))
}

impl CryptoProvider for Ring {
    fn sha1(&self, input: &[u8]) -> Outcome<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Outcome<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Outcome<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Outcome<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Outcome<Vec<u8>> {
        let unusable = || reqsign_core::Error::credential_invalid("the private key is not valid");
        let key = match PrivateKeyDer::from_pem_slice(pem).map_err(|_| unusable())? {
            PrivateKeyDer::Pkcs1(key) => signature::RsaKeyPair::from_der(key.secret_pkcs1_der()),
            other => signature::RsaKeyPair::from_pkcs8(other.secret_der()),
        };
        let key = key.map_err(|_| unusable())?;
        let (random, mut signed) =
            (ring::rand::SystemRandom::new(), vec![0; key.public().modulus_len()]);
        key.sign(&signature::RSA_PKCS1_SHA256, &random, message, &mut signed)
            .map_err(|_| unusable())?;
        Ok(signed)
    }
}
