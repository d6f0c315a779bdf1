//! Sources and outputs on the Hub, on web servers and in object stores.
//!
//! A *service* knows one protocol, and makes single attempts. Everything else is shared: checking
//! replies, trying again, the threads, and the cache.

mod address;
mod bucket_writer;
mod client;
mod credentials;
mod destination;
mod download;
mod fetcher;
mod file;
mod object;
mod pace;
mod payload;
mod proxies;
mod ranges;
mod reply;
mod retry;
mod service;
mod services;
mod shared;
mod store;
#[cfg(test)]
pub(crate) mod testing;

use std::path::Path;
use std::sync::Arc;

pub(crate) use self::bucket_writer::BucketWriter;
pub(crate) use self::destination::{Destination, Writable};
pub(crate) use self::payload::Payload;
pub(crate) use self::reply::overtaken;
pub(crate) use self::service::{StoredFiles, UPLOAD_MARKER};
use self::services::bucket::Bucket;
use self::services::cloud::Cloud;
pub(crate) use self::services::hub::{Addition, LargeFile, Repository, Transfer};
pub(crate) use self::services::multipart::Upload;
use self::services::{azure, gcs, hub, s3, web};
use self::store::RemoteStore;
pub(crate) use self::store::prefix_of;
use super::cache::Cache;
use super::options::RemoteOptions;
use super::store::Location;
use super::url::Url;
use crate::error::{Error, Result};
use crate::text::shown;

fn naming<'a>(url: &'a Url<'_>) -> impl Fn(Error) -> Error + 'a {
    |error| error.during(format_args!("cannot open {}", shown(Path::new(&url.without_secrets()))))
}

fn cache_for(options: &RemoteOptions) -> Result<Option<Arc<Cache>>> {
    Ok(Cache::open(options)?.map(Arc::new))
}

pub(super) fn locate_on_hub(url: &Url<'_>, options: &RemoteOptions) -> Result<Location> {
    let cache = cache_for(options)?;
    let (hub, key) = hub::Hub::open(url, options, cache.as_deref()).map_err(naming(url))?;
    RemoteStore::new(hub.root(), Arc::new(hub), cache).locate(&key, true)
}

pub(super) fn locate_on_web(url: &Url<'_>, options: &RemoteOptions) -> Result<Location> {
    if hub::is_on_hub(url) {
        return locate_on_hub(url, options);
    }
    let web = web::Web::new(url).map_err(naming(url))?;
    let root = web.folder.clone();
    let key = web.name.clone();
    RemoteStore::new(root, Arc::new(web), cache_for(options)?).locate(&key, false)
}

pub(super) fn locate_in_s3(url: &Url<'_>, options: &RemoteOptions) -> Result<Location> {
    locate_in_bucket::<s3::S3>(url, options)
}

pub(super) fn locate_in_gcs(url: &Url<'_>, options: &RemoteOptions) -> Result<Location> {
    locate_in_bucket::<gcs::Gcs>(url, options)
}

pub(super) fn locate_in_azure(url: &Url<'_>, options: &RemoteOptions) -> Result<Location> {
    locate_in_bucket::<azure::Azure>(url, options)
}

fn locate_in_bucket<C: Cloud>(url: &Url<'_>, options: &RemoteOptions) -> Result<Location> {
    let (root, cache) = (format!("{}://{}", url.scheme, url.host), cache_for(options)?);
    let bucket = Bucket::<C>::open(url, options.is_anonymous()).map_err(naming(url))?;
    RemoteStore::new(root, Arc::new(bucket), cache).locate(url.path, false)
}
