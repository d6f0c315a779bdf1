//! What the object stores have in common: signed requests and paged listings.

use std::ops::Range;

use http::Method;

use super::bucket_errors::{Access, refusal};
use super::cloud::{Cloud, Page};
use crate::error::{Error, Result};
use crate::storage::remote::address;
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::reply::{Reply, failure};
use crate::storage::remote::retry::Attempt;
use crate::storage::remote::service::{Listing, Service, check_listed};
use crate::storage::url::Url;

pub(in crate::storage::remote) struct Bucket<C>(pub(super) C);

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
        Err(refusal(&self.0, reply, region, Access::Read))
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
