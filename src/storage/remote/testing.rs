//! A remote store whose server is a map in memory, for tests of everything above a service.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::client::Client;
use super::reply::Reply;
use super::retry::Attempt;
use super::service::{Listing, ObjectInfo, Service, Validator};
use super::store::RemoteStore;
use crate::error::{Error, Result};
use crate::format::names;
use crate::storage::cache::Cache;
use crate::storage::per_process::lock;
use crate::storage::{Location, RemoteOptions};

pub(crate) struct Server {
    client: Client,
    files: Mutex<BTreeMap<String, (Vec<u8>, String)>>,
    requests: Mutex<Vec<Range<u64>>>,
}

impl Server {
    pub fn new() -> Arc<Self> {
        let (files, requests) = Default::default();
        Arc::new(Self { client: Client::new(None).unwrap(), files, requests })
    }

    pub fn put(&self, key: &str, bytes: &[u8]) {
        lock(&self.files).insert(key.to_owned(), (bytes.to_vec(), names::digest(bytes)));
    }

    /// The ranges that were asked for since the last call.
    pub fn requests(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut lock(&self.requests))
    }

    /// The root of a store on this server, cached in the folder `cache` if one is given.
    pub fn root(self: &Arc<Self>, cache: Option<&std::path::Path>) -> Location {
        let (cache, cache_size) = (cache.map(Into::into), Some(cache.map_or(0, |_| 1 << 31)));
        let cache = Cache::open(&RemoteOptions { cache, cache_size, anonymous: true }).unwrap();
        let store = RemoteStore::new("test://server".into(), self.clone(), cache.map(Arc::new));
        Location { store: Arc::new(store), path: "test://server".into() }
    }
}

impl Service for Server {
    fn client(&self) -> &Client {
        &self.client
    }

    fn is_public(&self) -> bool {
        true
    }

    fn url(&self, key: &str) -> String {
        format!("http://server/{key}")
    }

    fn get(&self, key: &str, range: &Range<u64>) -> Attempt<Reply> {
        lock(&self.requests).push(range.clone());
        let files = lock(&self.files);
        let (bytes, tag) = files.get(key).ok_or(Error::errno(libc::ENOENT))?;
        let size = bytes.len();
        let response = http::Response::builder().header("etag", tag);
        let start = (range.start as usize).min(size);
        let end = (range.end as usize).min(size);
        let response = if start < end {
            response
                .status(206)
                .header("content-range", format!("bytes {start}-{}/{size}", end - 1))
        } else {
            response.status(416).header("content-range", format!("bytes */{size}"))
        };
        let response = response.body(ureq::Body::builder().data(&bytes[start..end])).unwrap();
        Ok(Reply { address: "http://server".parse().unwrap(), response })
    }

    fn list(&self, prefix: &str) -> Result<Listing> {
        let files = lock(&self.files);
        let below = files.iter().filter(|(key, _)| key.starts_with(prefix));
        let entry = |(key, (bytes, tag)): (&String, &(Vec<u8>, String))| {
            let size = bytes.len() as u64;
            (key.clone(), ObjectInfo::listed(size, 0, tag, Validator::ETag))
        };
        Ok(below.map(entry).collect())
    }
}
