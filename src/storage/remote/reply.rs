//! A server's reply, and what its failures mean.

use std::io::Read;
use std::time::{Duration, SystemTime};

use http::{Response, StatusCode, Uri};
use ureq::Body;

use super::retry::{Attempt, AttemptError};
use super::{address, pace};
use crate::error::{Error, Kind};

/// The size limit for a body that is read whole, such as a page of a listing.
const LARGEST_DOCUMENT: u64 = 64 << 20;
pub(super) const TRY_LATER: &str =
    "try again later; SAFETFS_PATIENCE sets how many seconds to keep trying";

/// An error for credentials that cannot be had.
pub(super) fn unusable(message: impl Into<String>) -> Error {
    Error::new(Kind::Os(libc::EACCES), message)
}

pub(super) fn failure(message: impl Into<String>) -> Error {
    Error::new(Kind::Os(libc::EIO), message)
}

/// The error for an output that is no longer as it was found.
pub(crate) fn overtaken() -> Error {
    Error::new(Kind::Os(libc::ESTALE), "something else has changed it meanwhile")
        .with_hint("see what is there now, and run the command again if it should still be written")
}

pub(super) struct Reply {
    /// Where it came from, after any redirects. It may be signed, so only its origin is shown.
    pub address: Uri,
    pub response: Response<Body>,
}

impl Reply {
    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    pub fn origin(&self) -> String {
        address::origin(&self.address)
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.response.headers().get(name)?.to_str().ok().map(str::trim)
    }

    /// The entity tag in the header `name`, without its quotes, as in listings.
    pub fn tag(&self, name: &str) -> Option<&str> {
        self.header(name).map(bare_tag).filter(|tag| !tag.is_empty())
    }

    pub fn is_page(&self) -> bool {
        self.header("content-type").is_some_and(|kind| kind.starts_with("text/html"))
    }

    /// The error for an HTML page that came in place of what was requested.
    pub fn unexpected_page(&self) -> Error {
        failure(format!("{} sent a web page, such as a login page", self.origin())).with_hint(
            "give the address of the file itself, and check whether it or your network needs a login",
        )
    }

    /// Where it redirects to, if it does.
    pub fn redirect(&self) -> Attempt<Option<Uri>> {
        let is_redirect = [301, 302, 303, 307, 308].contains(&self.status().as_u16());
        let Some(link) = self.response.headers().get("location").filter(|_| is_redirect) else {
            return Ok(None);
        };
        let origin = self.origin();
        let next = address::follow(&self.address, link.as_bytes()).ok_or_else(|| {
            failure(format!("{origin} redirects to an address that is not valid"))
                .with_hint("check the address")
        })?;
        if self.address.scheme_str() == Some("https") && next.scheme_str() != Some("https") {
            let message = format!("{origin} redirects to {}, without TLS", address::origin(&next));
            return Err(failure(message).with_hint("ask its owner to redirect to https").into());
        }
        Ok(Some(next))
    }

    pub fn into_bytes(self) -> Attempt<Vec<u8>> {
        let origin = self.origin();
        let mut bytes = Vec::new();
        let mut body = self.response.into_body().into_reader().take(LARGEST_DOCUMENT + 1);
        body.read_to_end(&mut bytes).map_err(|cause| broken(&origin, cause.into()))?;
        if bytes.len() as u64 > LARGEST_DOCUMENT {
            return Err(failure(format!("{origin} sent a document of over 64 MiB")).into());
        }
        Ok(bytes)
    }

    /// Maps an HTTP error status to a generic error. The body is never shown, since it can echo the
    /// request's signature.
    pub fn refusal(&self) -> AttemptError {
        let status = self.status();
        let message = format!("{} answered {status}", self.origin());
        let error = |code| Error::new(Kind::Os(code), message.clone());
        match (status.as_u16(), self.delay()) {
            (404 | 410, _) => error(libc::ENOENT).with_hint("check the address").into(),
            (401 | 403, _) => error(libc::EACCES).into(),
            (407, _) => {
                error(libc::EACCES).with_hint("check the login in your proxy's address").into()
            }
            (429 | 503, Some(delay)) => {
                let message = format!("{message}, and asks for a wait of {} s", delay.as_secs());
                AttemptError::RetryAfter(failure(message).with_hint(TRY_LATER), delay)
            }
            (408 | 429 | 500 | 502..=504 | 520..=524, _) => {
                AttemptError::Transient(error(libc::EIO).with_hint(TRY_LATER))
            }
            _ => error(libc::EIO).with_hint("check the address").into(),
        }
    }

    /// The wait that the server asks for. `Retry-After` has seconds or a date, and `RateLimit`
    /// looks like `"api";r=0;t=55`.
    fn delay(&self) -> Option<Duration> {
        let seconds = |text: &str| text.trim().parse().ok().map(Duration::from_secs);
        let until =
            |text| httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
        let after =
            self.header("retry-after").and_then(|text| seconds(text).or_else(|| until(text)));
        after.or_else(|| {
            let limit = self.header("ratelimit").filter(|_| self.status() == 429)?;
            limit.split([';', ',']).find_map(|part| seconds(part.trim().strip_prefix("t=")?))
        })
    }
}

pub(super) fn bare_tag(tag: &str) -> &str {
    tag.trim_start_matches("W/").trim_matches('"')
}

/// The error for a request that got no reply, or only part of one. Some of ureq's messages contain
/// the whole URL, so they are not passed on.
pub(super) fn broken(origin: &str, cause: ureq::Error) -> AttemptError {
    const NETWORK: &str = "check the address, your network and any proxy (HTTPS_PROXY, NO_PROXY)";
    let tls = match &cause {
        ureq::Error::Rustls(error) => Some(error),
        ureq::Error::Io(error) => error.get_ref().and_then(|inner| inner.downcast_ref()),
        _ => None,
    };
    match tls {
        Some(rustls::Error::InvalidCertificate(why)) => {
            return failure(format!("the certificate of {origin} is not trusted: {why}"))
                .with_hint("if you trust its issuer, set SSL_CERT_FILE to the issuer's certificate")
                .into();
        }
        Some(rustls::Error::InvalidMessage(rustls::InvalidMessage::InvalidContentType)) => {
            let error = failure(format!("{origin} does not speak TLS"));
            return error.with_hint("check the port, or use http://").into();
        }
        _ => {}
    }
    let message = match cause {
        ureq::Error::Timeout(pace::TOO_SLOW) => {
            let error = failure(format!("{origin} sends too slowly"));
            return AttemptError::Transient(error.with_hint(
                "check your network and the server; on a very slow link, raise SAFETFS_PATIENCE",
            ));
        }
        ureq::Error::Timeout(_) => format!("{origin} has stopped answering"),
        ureq::Error::HostNotFound => format!("the host of {origin} was not found"),
        ureq::Error::Io(cause) if cause.kind() == std::io::ErrorKind::UnexpectedEof => {
            format!("{origin} hung up before the end of its reply")
        }
        ureq::Error::Io(cause) => format!("the connection to {origin} failed: {cause}"),
        ureq::Error::Rustls(cause) => format!("the connection to {origin} failed: {cause}"),
        ureq::Error::ConnectProxyFailed(why) => format!("the proxy did not reach {origin}: {why}"),
        ureq::Error::Protocol(_) => format!("{origin} sent something other than HTTP"),
        _ => format!("the connection to {origin} failed"),
    };
    AttemptError::Transient(failure(message).with_hint(NETWORK))
}
