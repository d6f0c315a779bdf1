//! Sending requests: connections, proxies, certificates and redirects.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use http::request::Parts;
use http::{HeaderValue, Method, Request, Uri};
use ureq::tls::{Certificate, RootCerts, TlsConfig};
use ureq::unversioned::resolver::DefaultResolver;
use ureq::{Agent, AsSendBody, Proxy, SendBody};

use super::payload::Payload;
use super::proxies::Proxies;
use super::reply::{Reply, broken, failure};
use super::retry::{Attempt, RetryPolicy};
use super::{address, pace};
use crate::error::{Error, Result};
use crate::storage::options::path_variable;
use crate::storage::per_process::{PerProcess, lock};
use crate::storage::traffic;
use crate::text::shown;

const MAX_REDIRECTS: usize = 10;
const IDLE_CONNECTIONS: usize = 64;
/// The connect timeout for a cloud's metadata service, which does not answer outside that cloud.
const METADATA_TIMEOUT: Duration = Duration::from_secs(1);

/// Adds a service's credentials to a request.
pub(super) type Authorize<'a> = &'a dyn Fn(&mut Parts) -> Attempt<()>;

/// The connections of one source.
pub(super) struct Client {
    pub retry_policy: RetryPolicy,
    /// Files that are trusted in place of the system's certificates, if there are any.
    certificates: Vec<PathBuf>,
    proxies: Proxies,
    agents: PerProcess<Mutex<HashMap<Route, Agent>>>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Route {
    is_secure: bool,
    is_direct: bool,
    is_upload: bool,
}

impl Client {
    /// Creates a client. `certificates` is the CA bundle that the service's own tools would trust.
    pub fn new(certificates: Option<PathBuf>) -> Result<Self> {
        // Without a bundle, the system's certificate loader reads `SSL_CERT_FILE` itself.
        let also = certificates.as_ref().and_then(|_| path_variable("SSL_CERT_FILE"));
        Ok(Self {
            retry_policy: RetryPolicy::from_environment()?,
            certificates: certificates.into_iter().chain(also).collect(),
            proxies: Proxies::from_environment()?,
            agents: PerProcess::new(),
        })
    }

    /// Sends a request and follows redirects. Credentials go only to the first request's origin.
    pub fn send(&self, mut request: Parts, authorize: Authorize<'_>) -> Attempt<Reply> {
        let home = address::origin(&request.uri);
        for _ in 0..=MAX_REDIRECTS {
            let mut hop = request.clone();
            if address::origin(&hop.uri) == home {
                authorize(&mut hop)?;
            }
            let reply = self.send_once(Request::from_parts(hop, ()))?;
            let Some(next) = reply.redirect()? else { return Ok(reply) };
            // Reading it to its end lets the connection be used again.
            let _ = reply.into_bytes();
            request.uri = next;
        }
        Err(failure(format!("{home} redirects in a circle"))
            .with_hint("it may need a login: give an address that `curl -L` can fetch")
            .into())
    }

    /// Sends a request with a body. It follows no redirect.
    pub fn upload(
        &self,
        mut request: Parts,
        payload: &Payload<'_>,
        authorize: Authorize<'_>,
    ) -> Attempt<Reply> {
        let mut body = payload.reader()?;
        request.headers.insert("content-length", payload.length.into());
        authorize(&mut request)?;
        // A server that refuses a long body may just hang up. Asked first, it says why.
        if body.get_ref().is_retry && payload.length > 1 << 20 {
            set_header(&mut request, "expect", "100-continue")?;
        }
        traffic::count_upload();
        let reply = self.run(Request::from_parts(request, SendBody::from_reader(&mut body)), true);
        body.into_inner().failure.map_or(reply, |error| Err(error.into()))
    }

    pub fn send_once(&self, request: Request<impl AsSendBody>) -> Attempt<Reply> {
        self.run(request, false)
    }

    fn run(&self, request: Request<impl AsSendBody>, is_upload: bool) -> Attempt<Reply> {
        let address = request.uri().clone();
        let proxy = self.proxies.for_address(&address);
        let response = self.agent(&address, proxy, is_upload)?.run(request).map_err(|why| {
            broken(&address::origin(&address), why).map(|error| match proxy {
                Some(proxy) => error.during(format_args!(
                    "through the proxy {}:{}",
                    proxy.host(),
                    proxy.port()
                )),
                None => error,
            })
        })?;
        self.retry_policy.note_answer();
        Ok(Reply { address, response })
    }

    /// Sends a request that fetches credentials. A plain HTTP one is for this machine's metadata
    /// service, so it bypasses any proxy and has a short connect timeout.
    pub fn send_for_credentials(&self, request: Request<&[u8]>) -> Attempt<Reply> {
        let address = request.uri().clone();
        if is_secure(&address) {
            return self.send_once(request);
        }
        let agent = self.agent(&address, None, false)?;
        let request = agent.configure_request(request).timeout_connect(Some(METADATA_TIMEOUT));
        let response = agent.run(request.build());
        let response = response.map_err(|why| broken(&address::origin(&address), why))?;
        Ok(Reply { address, response })
    }

    fn agent(&self, address: &Uri, proxy: Option<&Proxy>, is_upload: bool) -> Result<Agent> {
        let route = Route { is_secure: is_secure(address), is_direct: proxy.is_none(), is_upload };
        Ok(match lock(self.agents.get()).entry(route) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => new.insert(self.new_agent(route, proxy.cloned())?).clone(),
        })
    }

    fn new_agent(&self, route: Route, proxy: Option<Proxy>) -> Result<Agent> {
        let roots = if route.is_secure || proxy.is_some() { self.roots()? } else { Vec::new() };
        #[allow(deprecated, reason = "aws-lc adds post-quantum key exchange, but is slow to build")]
        let provider = rustls::crypto::ring::default_provider();
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Arc::new(provider))
            .root_certs(RootCerts::new_with_certs(&roots));
        let stall = Some(self.retry_policy.stall());
        let policy = &self.retry_policy;
        let silence = if route.is_upload { policy.stall_of_upload() } else { policy.stall() };
        let config = Agent::config_builder()
            .user_agent(concat!("safetfs/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(proxy)
            .tls_config(tls.build())
            .max_idle_connections(IDLE_CONNECTIONS)
            .max_idle_connections_per_host(IDLE_CONNECTIONS)
            .output_buffer_size(32 << 10)
            .timeout_resolve(stall)
            .timeout_connect(stall)
            .timeout_per_read(Some(silence))
            .timeout_per_write(Some(silence));
        let connector = pace::connector(silence);
        Ok(Agent::with_parts(config.build(), connector, DefaultResolver::default()))
    }

    fn roots(&self) -> Result<Vec<Certificate<'static>>> {
        let of_file = |file: &PathBuf| rustls_native_certs::load_certs_from_paths(Some(file), None);
        let found: Vec<_> = match &self.certificates[..] {
            [] => rustls_native_certs::load_native_certs().certs,
            files => files.iter().flat_map(|file| of_file(file).certs).collect(),
        };
        if found.is_empty() {
            let place = self.certificates.first().map_or("this system".into(), |file| shown(file));
            return Err(failure(format!("no certificates to trust were found in {place}"))
                .with_hint("install ca-certificates, or set SSL_CERT_FILE to a PEM file"));
        }
        Ok(found.iter().map(|each| Certificate::from_der(each).to_owned()).collect())
    }
}

fn is_secure(address: &Uri) -> bool {
    address.scheme_str() == Some("https")
}

/// Builds a request that forbids compression, since some servers ignore a range if they may
/// compress.
pub(super) fn request(method: Method, address: Uri, range: Option<&std::ops::Range<u64>>) -> Parts {
    let (mut parts, ()) = Request::new(()).into_parts();
    (parts.method, parts.uri) = (method, address);
    parts.headers.insert("accept-encoding", HeaderValue::from_static("identity"));
    let range = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
    parts.headers.extend(range.and_then(|text| Some((http::header::RANGE, text.parse().ok()?))));
    parts
}

pub(super) fn set_header(request: &mut Parts, name: &'static str, value: &str) -> Result<()> {
    let value = value.parse().map_err(|_| failure(format!("its {name} cannot be sent")))?;
    request.headers.insert(name, value);
    Ok(())
}

/// The value of an `Authorization` header. `source` says where `secret` came from.
pub(super) fn authorization(scheme: &str, secret: &str, source: &str) -> Result<HeaderValue> {
    let value = HeaderValue::from_str(&format!("{scheme} {secret}")).ok();
    let mut value = value.filter(|_| secret.is_ascii()).ok_or_else(|| {
        Error::invalid(format!("{source} has characters that no token has"))
            .with_hint("it should hold the token alone, on one line")
    })?;
    value.set_sensitive(true);
    Ok(value)
}
