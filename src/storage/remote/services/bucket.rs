//! What the object stores have in common: signed requests, paged listings and errors in XML.

use std::ops::Range;

use http::Method;
use http::request::Parts;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, Kind, Result};
use crate::storage::remote::address;
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::reply::{Reply, failure};
use crate::storage::remote::retry::{Attempt, AttemptError};
use crate::storage::remote::service::{Listing, Service, check_listed};
use crate::storage::url::Url;

pub(in crate::storage::remote) struct Page {
    pub files: Listing,
    /// The continuation token for the next page.
    pub next: Option<String>,
}

/// One bucket of one cloud.
pub(in crate::storage::remote) trait Cloud:
    Send + Sync + Sized + 'static
{
    /// A hint that tells the user how to provide credentials.
    const LOG_IN: &str;
    /// Whether a source may have a signature as its query.
    const TAKES_QUERY: bool = false;

    /// Opens the bucket that the URL's host names.
    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self>;

    fn client(&self) -> &Client;

    /// The bucket's URL, with no trailing slash.
    fn address(&self) -> String;

    fn has_credentials(&self) -> bool;

    fn authorize(&self, request: &mut Parts) -> Attempt<()>;

    /// Drops the cached credentials, so that the next request reloads them.
    fn forget_credentials(&self);

    /// The bucket's assumed region, if requests must name one.
    fn region(&self) -> Option<String> {
        None
    }

    fn move_to(&self, _region: &str) {}

    fn page_query(prefix: &str, next: Option<&str>) -> String;

    fn parse_page(xml: &[u8]) -> Option<Page>;
}

pub(in crate::storage::remote) struct Bucket<C>(C);

impl<C: Cloud> Bucket<C> {
    pub fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self> {
        if url.login.is_some() || (url.query.is_some() && !C::TAKES_QUERY) {
            return Err(Error::invalid("it has a login or a query, which a bucket does not take")
                .with_hint(C::LOG_IN));
        }
        let is_allowed = |each: char| each.is_ascii_alphanumeric() || "-._$".contains(each);
        if url.host.trim_matches('.').is_empty() || !url.host.chars().all(is_allowed) {
            return Err(Error::invalid("it does not begin with the name of a bucket")
                .with_hint(format!("write {}://BUCKET/PATH", url.scheme)));
        }
        C::open(url, is_anonymous).map(Self)
    }

    /// Sends a GET request to the bucket's URL with `rest` appended.
    fn send(&self, rest: &str, range: Option<&Range<u64>>) -> Attempt<Reply> {
        let region = self.0.region();
        let address = address::parse(&(self.0.address() + rest))?;
        let request = client::request(Method::GET, address, range);
        let reply = self.0.client().send(request, &|request| self.0.authorize(request))?;
        if reply.status().is_success() || reply.status() == 416 {
            return Ok(reply);
        }
        Err(self.refusal(reply, region))
    }

    /// Turns an error reply into an error with a hint, and switches region if the reply names
    /// another. `asked` is the region that the request was made for.
    fn refusal(&self, reply: Reply, asked: Option<String>) -> AttemptError {
        #[derive(Default, Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct ErrorBody {
            code: String,
            region: Option<String>,
        }

        let status = reply.status();
        let named = reply.header("x-amz-bucket-region").map(str::to_owned);
        let AttemptError::Permanent(error) = reply.refusal() else { return reply.refusal() };
        let error_body = reply.into_bytes().ok().and_then(|xml| parse_xml::<ErrorBody>(&xml));
        let ErrorBody { code, region } = error_body.unwrap_or_default();
        let is_word = |text: &String| {
            text.len() < 60 && text.chars().all(|each| each.is_ascii_alphanumeric() || each == '-')
        };
        let code = Some(code).filter(is_word).unwrap_or_default();
        let region =
            named.or(region).filter(is_word).filter(|_| [301, 400].contains(&status.as_u16()));
        let moved = region.zip(asked).filter(|(region, asked)| region != asked);
        let has_learnt = moved.inspect(|(region, _)| self.0.move_to(region)).is_some();
        let message = if code.is_empty() { error.to_string() } else { format!("{error} ({code})") };
        let denied = Error::new(Kind::Os(libc::EACCES), &message);
        match &*code {
            _ if has_learnt => {
                AttemptError::Transient(failure(message).with_hint("set AWS_REGION"))
            }
            "RequestTimeout" => AttemptError::Transient(failure(message).with_hint("try again")),
            "AuthorizationHeaderMalformed" | "PermanentRedirect" => {
                failure(message).with_hint("set AWS_REGION to the bucket's region").into()
            }
            "InvalidAccessKeyId"
            | "SignatureDoesNotMatch"
            | "InvalidToken"
            | "AuthenticationFailed" => {
                self.0.forget_credentials();
                denied
                    .with_hint(format!("your credentials are wrong or out of date: {}", C::LOG_IN))
                    .into()
            }
            "ExpiredToken" | "TokenRefreshRequired" => {
                self.0.forget_credentials();
                AttemptError::Transient(
                    denied.with_hint(format!("they have expired: {}", C::LOG_IN)),
                )
            }
            "RequestTimeTooSkewed" => denied.with_hint("set this machine's clock").into(),
            "InvalidObjectState" | "BlobArchived" => {
                failure(message).with_hint("it is archived: restore it first").into()
            }
            "NoSuchBucket" | "ContainerNotFound" => Error::new(Kind::Os(libc::ENOENT), message)
                .with_hint("check the bucket's name, and the endpoint")
                .into(),
            _ if error.kind == Kind::Os(libc::EACCES) && self.0.has_credentials() => {
                self.0.forget_credentials();
                let hint = "check the path, and that your credentials may read and list it";
                denied.with_hint(hint).and_hint("a public bucket may need --anonymous").into()
            }
            _ if status.is_client_error() && status != 404 && !self.0.has_credentials() => {
                denied.with_hint(format!("no credentials were sent: {}", C::LOG_IN)).into()
            }
            _ => Error::new(error.kind, message).with_hint("check the path").into(),
        }
    }

    fn page(&self, prefix: &str, next: Option<&str>) -> Attempt<Page> {
        let reply = self.send(&format!("?{}", C::page_query(prefix, next)), None)?;
        let unreadable = if reply.is_page() {
            reply.unexpected_page()
        } else {
            failure(format!("{} sent a listing that cannot be read", reply.origin()))
                .with_hint("check the endpoint, or give the checkpoint's file or index")
        };
        Ok(C::parse_page(&reply.into_bytes()?).ok_or(unreadable)?)
    }
}

impl<C: Cloud> Service for Bucket<C> {
    fn client(&self) -> &Client {
        self.0.client()
    }

    fn is_public(&self) -> bool {
        !self.0.has_credentials()
    }

    fn url(&self, key: &str) -> String {
        format!("{}/{}", self.0.address(), address::encode_path(key))
    }

    fn get(&self, key: &str, range: &Range<u64>) -> Attempt<Reply> {
        self.send(&format!("/{}", address::encode_path(key)), Some(range))
    }

    fn list(&self, prefix: &str) -> Result<Listing> {
        let mut files = Vec::new();
        let mut next = None;
        for pages in 1.. {
            let page = self.client().retry_policy.retry(|| self.page(prefix, next.as_deref()))?;
            files.extend(page.files);
            check_listed(files.len(), pages)?;
            next = page.next.filter(|next| !next.is_empty());
            if next.is_none() {
                break;
            }
        }
        Ok(files)
    }
}

pub(super) fn parse_xml<T: DeserializeOwned>(xml: &[u8]) -> Option<T> {
    quick_xml::de::from_reader(xml).ok()
}

/// The address that a setting gives, with no slash at its end. `name` says which setting it is.
pub(super) fn endpoint(text: &str, name: &str) -> Result<String> {
    let address = address::parse(text).map_err(|error| error.during(name))?;
    Ok(address::origin(&address) + address.path().trim_end_matches('/'))
}
