//! Requests to the Hub itself, and what its refusals mean.

use http::request::Parts;
use http::{HeaderValue, Method, Uri};
use serde::de::DeserializeOwned;

use super::name::Name;
use crate::error::{Error, Kind, Result, quoted};
use crate::storage::remote::address;
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::reply::{Reply, failure};
use crate::storage::remote::retry::{Attempt, Setback};

const LOG_IN: &str = "run `hf auth login`, or set HF_TOKEN";

/// One repository of one Hub.
pub(super) struct Api {
    pub client: Client,
    pub endpoint: String,
    pub name: Name,
    pub token: Option<HeaderValue>,
}

impl Api {
    pub fn is_own(&self, address: &Uri) -> bool {
        address::parse(&self.endpoint)
            .is_ok_and(|own| address::origin(&own) == address::origin(address))
    }

    /// Adds the token, if the request is to the Hub's own origin.
    pub fn authorize(&self, request: &mut Parts) {
        let token = self.token.clone().filter(|_| self.is_own(&request.uri));
        request.headers.extend(token.map(|token| (http::header::AUTHORIZATION, token)));
    }

    /// Follows redirects, and gives any reply.
    pub fn send(&self, request: Parts) -> Attempt<Reply> {
        self.client.send(request, &|request| {
            self.authorize(request);
            Ok(())
        })
    }

    /// The address of `rest` within the repository's part of the interface.
    pub fn address_of(&self, rest: &str) -> Result<Uri> {
        let Name { kind, id, .. } = &self.name;
        address::parse(&format!("{}/api/{kind}/{id}/{rest}", self.endpoint))
    }

    /// A JSON document, and the address of its next page.
    pub fn document<T: DeserializeOwned>(&self, address: &Uri) -> Result<(T, Option<Uri>)> {
        self.client.patience.persist(|| {
            let reply = self.send(client::request(Method::GET, address.clone(), None))?;
            if !reply.status().is_success() {
                return Err(self.refusal(&reply));
            }
            let unreadable = if reply.is_page() {
                reply.unexpected_page()
            } else {
                failure(format!("{} did not answer as the Hub does", reply.origin()))
                    .with_hint("check HF_ENDPOINT")
            };
            let next =
                next_link(&reply).map(|link| address::follow(&reply.address, link.as_bytes()));
            let next = next.map(|next| next.ok_or_else(|| unreadable.clone())).transpose()?;
            Ok((serde_json::from_slice(&reply.into_bytes()?).map_err(|_| unreadable)?, next))
        })
    }

    pub fn refusal(&self, reply: &Reply) -> Setback {
        let (id, has_token) = (&self.name.id, self.token.is_some());
        let page = format!("{}/{}", self.endpoint, self.name.page());
        let error = |code, message: String| Error::new(Kind::Os(code), message);
        let code = reply.header("x-error-code").unwrap_or_default();
        Setback::Lasting(match (code, reply.status().as_u16()) {
            ("GatedRepo", _) => {
                let then = if has_token { "with the account of your token" } else { LOG_IN };
                error(libc::EACCES, format!("the repository {id} is gated"))
                    .with_hint(format!("ask for access at {page}, {then}"))
            }
            ("RevisionNotFound", _) => {
                error(libc::ENOENT, format!("{id} has no revision {}", quoted(&self.name.revision)))
                    .with_hint(format!("its branches and tags are at {page}"))
            }
            ("", 401) if has_token => {
                error(libc::EACCES, format!("{} refused your token", reply.origin()))
                    .with_hint(format!("{LOG_IN}; for a public repository, --anonymous sends none"))
            }
            ("RepoNotFound", _) | ("", 401) => {
                let then = if has_token { "check that your token may read it" } else { LOG_IN };
                error(libc::ENOENT, format!("the repository {id} does not exist, or is private"))
                    .with_hint(format!("check its name; if it is private, {then}"))
            }
            _ => match reply.refusal() {
                Setback::Lasting(error) if error.kind == Kind::Os(libc::EACCES) => {
                    error.with_hint(format!("check at {page} that you may read it, and {LOG_IN}"))
                }
                Setback::Postponed(error, wait) if !has_token => {
                    let hint = format!("the Hub allows more requests with a token: {LOG_IN}");
                    return Setback::Postponed(error.with_hint(hint), wait);
                }
                other => return other,
            },
        })
    }
}

/// From a header such as `Link: <address>; rel="next"`.
fn next_link(reply: &Reply) -> Option<&str> {
    let headers = reply.response.headers().get_all("link").iter();
    let links = headers.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split('<'));
    let mut links = links.filter_map(|link| link.split_once('>'));
    links.find(|(_, rest)| rest.replace('"', "").contains("rel=next")).map(|(link, _)| link)
}
