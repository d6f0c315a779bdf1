//! Requests to the Hub itself, and what its refusals mean.

use http::request::Parts;
use http::{Method, Uri};
use serde::de::DeserializeOwned;

use super::name::Name;
use super::settings::Token;
use crate::error::{Error, Kind, Result};
use crate::storage::remote::address;
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::payload::Payload;
use crate::storage::remote::reply::{Reply, TRY_LATER, failure, overtaken};
use crate::storage::remote::retry::{Attempt, AttemptError};
use crate::text::{printable, quoted, shortened};

pub(super) const LOG_IN: &str = "run `hf auth login`, or set HF_TOKEN";

pub(super) const LFS_JSON: &str = "application/vnd.git-lfs+json";

/// One repository of one Hub.
pub(super) struct Api {
    pub client: Client,
    pub endpoint: String,
    pub name: Name,
    pub token: Option<Token>,
}

impl Api {
    pub fn is_own(&self, address: &Uri) -> bool {
        address::parse(&self.endpoint)
            .is_ok_and(|own| address::origin(&own) == address::origin(address))
    }

    /// Adds the token, if the request is to the Hub's own origin.
    pub fn authorize(&self, request: &mut Parts) {
        let token = self.token.as_ref().filter(|_| self.is_own(&request.uri));
        request.headers.extend(token.map(|token| (http::header::AUTHORIZATION, token.header())));
    }

    /// Sends a request and follows redirects. Returns the reply whatever its status.
    pub fn send(&self, request: Parts) -> Attempt<Reply> {
        self.client.send(request, &|request| {
            self.authorize(request);
            Ok(())
        })
    }

    /// The URL of `rest` under the repository's API path.
    pub fn address_of(&self, rest: &str) -> Result<Uri> {
        let Name { kind, id, .. } = &self.name;
        address::parse(&format!("{}/api/{kind}/{id}/{rest}", self.endpoint))
    }

    pub fn file_address(&self, commit: &str, key: &str) -> String {
        let path = address::encode_path(key);
        format!("{}/{}/resolve/{commit}/{path}", self.endpoint, self.name.page())
    }

    /// Posts a document of the media type `kind`, and returns the reply's body.
    pub fn post(&self, address: &Uri, kind: &str, body: &[u8]) -> Result<Vec<u8>> {
        let payload = Payload::of(body)?;
        self.client.retry_policy.retry(|| {
            let mut request = client::request(Method::POST, address.clone(), None);
            client::set_header(&mut request, "content-type", kind)?;
            if kind == LFS_JSON {
                client::set_header(&mut request, "accept", kind)?;
            }
            self.authorize(&mut request);
            let reply = self.client.upload(request, &payload, &|_| Ok(()))?;
            if reply.status().is_success() {
                return reply.into_bytes();
            }
            let meaning = self.meaning_of_write(&reply);
            Err(self.explained(meaning, reply))
        })
    }

    fn meaning_of_write(&self, reply: &Reply) -> AttemptError {
        let message = format!("{} answered {}", reply.origin(), reply.status());
        match reply.status().as_u16() {
            300..400 => failure(message)
                .with_hint("if the repository was renamed, give its new name")
                .into(),
            400 | 413 | 422 => {
                Error::invalid(message).with_hint("correct what the Hub names").into()
            }
            401 | 403 => Error::new(Kind::Os(libc::EACCES), message)
                .with_hint(format!("use a token that may write to {}: {LOG_IN}", self.name.id))
                .into(),
            409 if reply.address.path().ends_with("/create") => {
                Error::new(Kind::Os(libc::EEXIST), message).into()
            }
            409 => AttemptError::Transient(failure(message).with_hint(TRY_LATER)),
            412 => overtaken().into(),
            _ => self.meaning(reply),
        }
    }

    /// Fetches a JSON document, and returns it with the URL of its next page.
    pub fn document<T: DeserializeOwned>(&self, address: &Uri) -> Result<(T, Option<Uri>)> {
        self.client.retry_policy.retry(|| {
            let reply = self.send(client::request(Method::GET, address.clone(), None))?;
            if !reply.status().is_success() {
                return Err(self.refusal(reply));
            }
            let unreadable =
                if reply.is_page() { reply.unexpected_page() } else { self.unreadable() };
            let next =
                next_link(&reply).map(|link| address::follow(&reply.address, link.as_bytes()));
            let next = next.map(|next| next.ok_or_else(|| unreadable.clone())).transpose()?;
            Ok((serde_json::from_slice(&reply.into_bytes()?).map_err(|_| unreadable)?, next))
        })
    }

    pub fn unreadable(&self) -> Error {
        failure(format!("{} did not answer as the Hub does", self.endpoint))
            .with_hint("check HF_ENDPOINT")
    }

    /// Turns an error reply into an error that includes the Hub's own message.
    pub fn refusal(&self, reply: Reply) -> AttemptError {
        self.explained(self.meaning(&reply), reply)
    }

    fn explained(&self, meaning: AttemptError, reply: Reply) -> AttemptError {
        let Some(words) = self.explanation(reply) else { return meaning };
        meaning.map(|error| {
            let explained = Error::new(error.kind, format!("{error} (the Hub says: {words})"));
            error.hint().into_iter().fold(explained, Error::with_hint)
        })
    }

    /// The Hub's error message, from a header or a JSON body, with secrets redacted. Any other body
    /// is ignored, since it could be a whole web page.
    fn explanation(&self, reply: Reply) -> Option<String> {
        // Another server's message could echo a signature that we cannot redact.
        if !self.is_own(&reply.address) {
            return None;
        }
        let query = reply.address.query().filter(|query| !query.is_empty()).map(str::to_owned);
        let mut text = if let Some(header) = reply.response.headers().get("x-error-message") {
            String::from_utf8_lossy(header.as_bytes()).into_owned()
        } else {
            let body: serde_json::Value = serde_json::from_slice(&reply.into_bytes().ok()?).ok()?;
            let places = ["/error", "/error/0", "/errors/0/message", "/message"];
            places.iter().find_map(|place| body.pointer(place)?.as_str())?.to_owned()
        };
        if let Some(query) = query {
            text = text.replace(&query, "…");
        }
        if let Some(token) = &self.token {
            text = token.redact(&text);
        }
        Some(printable(&shortened(text.trim(), 500))).filter(|text| !text.is_empty())
    }

    fn meaning(&self, reply: &Reply) -> AttemptError {
        let id = &self.name.id;
        let has_token = self.token.is_some();
        let page = format!("{}/{}", self.endpoint, self.name.page());
        let error = |code, message: String| Error::new(Kind::Os(code), message);
        let code = reply.header("x-error-code").unwrap_or_default();
        AttemptError::Permanent(match (code, reply.status().as_u16()) {
            ("GatedRepo", _) => {
                let then = if has_token { "with the account of your token" } else { LOG_IN };
                error(libc::EACCES, format!("the repository {id} is gated"))
                    .with_hint(format!("ask for access at {page}, {then}"))
            }
            ("RevisionNotFound", _) => {
                error(libc::ENOENT, format!("{id} has no revision {}", quoted(&self.name.revision)))
                    .with_hint(format!("its branches and tags are at {page}"))
            }
            ("EgressLimitReached", _) | (_, 402) => {
                error(libc::EACCES, format!("{} answered {}", reply.origin(), reply.status()))
                    .with_hint("your account's limit is reached: wait, or raise it on the Hub")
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
                AttemptError::Permanent(error) if error.kind == Kind::Os(libc::EACCES) => {
                    let then = if has_token { "that your token may too" } else { LOG_IN };
                    error.with_hint(format!("check at {page} that you may read it, and {then}"))
                }
                AttemptError::RetryAfter(error, wait) if !has_token => {
                    let hint = format!("the Hub allows more requests with a token: {LOG_IN}");
                    return AttemptError::RetryAfter(error.with_hint(hint), wait);
                }
                other => return other,
            },
        })
    }
}

/// The next page's URL, from a header such as `Link: <address>; rel="next"`.
fn next_link(reply: &Reply) -> Option<&str> {
    let headers = reply.response.headers().get_all("link").iter();
    let links = headers.filter_map(|value| value.to_str().ok()).flat_map(|value| value.split('<'));
    let mut links = links.filter_map(|link| link.split_once('>'));
    links.find(|(_, rest)| rest.replace('"', "").contains("rel=next")).map(|(link, _)| link)
}
