//! What each object store has to provide in order to be written.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{HeaderMap, Method};
use serde::{Deserialize, Serialize};

use super::bucket::Bucket;
use super::bucket_errors::{Access, hidden_error, refusal};
use super::cloud::Cloud;
use crate::error::{Error, Result};
use crate::storage::BlobRef;
use crate::storage::remote::payload::Payload;
use crate::storage::remote::reply::{TRY_LATER, failure};
use crate::storage::remote::retry::{Attempt, AttemptError};
use crate::storage::remote::service::Service;
use crate::storage::remote::{address, client};

/// An object whose parts are being sent. No reader sees it until it is completed.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Upload {
    pub key: String,
    /// The store's name for it, which is no secret.
    pub id: String,
}

pub(in crate::storage::remote) type Headers = Vec<(&'static str, String)>;

pub(in crate::storage::remote) trait Multipart: Service + Calls {
    /// The header in which an object keeps the name of the run that wrote it.
    fn writer_header(&self) -> &'static str;

    /// Begins an upload, which fails at once without the permission to write.
    fn begin(&self, key: &str, writer: &str) -> Result<String>;

    /// Sends the part `number`, counted from 0. Returns what [`Multipart::complete`] knows it by.
    fn send_part(&self, upload: &Upload, number: usize, payload: &Payload<'_>) -> Result<String>;

    /// Whether the server could copy this range of `source`.
    fn can_copy(&self, _source: &BlobRef, _range: &Range<u64>) -> bool {
        false
    }

    /// As [`Multipart::send_part`], with the bytes of another object. `payload` is empty.
    fn copy_part(
        &self,
        _upload: &Upload,
        _number: usize,
        _source: (&BlobRef, Range<u64>),
        _payload: &Payload<'_>,
    ) -> Result<String> {
        Err(Error::errno(libc::ENOTSUP))
    }

    /// Makes the object from its parts. `headers` has the writer, and any condition.
    fn complete(&self, upload: &Upload, parts: &[String], headers: Headers) -> Result<()>;

    /// Makes an object in one request.
    fn put(&self, key: &str, payload: &Payload<'_>, headers: Headers) -> Result<()>;

    fn abort(&self, upload: &Upload) -> Result<()>;

    /// The uploads whose keys begin with `prefix`, and that were neither completed nor aborted.
    fn unfinished(&self, prefix: &str) -> Result<Vec<Upload>>;
}

/// A request about an object, or about the bucket if `key` is empty.
pub(in crate::storage::remote) struct Call<'a> {
    pub method: Method,
    pub key: &'a str,
    pub query: String,
    pub headers: Headers,
    pub payload: Option<&'a Payload<'a>>,
}

impl<'a> Call<'a> {
    pub fn new(method: Method, key: &'a str, query: impl Into<String>) -> Self {
        Self { method, key, query: query.into(), headers: Vec::new(), payload: None }
    }

    pub fn sending(self, payload: &'a Payload<'a>, headers: Headers) -> Self {
        Self { payload: Some(payload), headers, ..self }
    }
}

pub(in crate::storage::remote) struct Answer {
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Answer {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }
}

pub(in crate::storage::remote) trait Calls {
    /// Makes a request until it succeeds, or the retries run out.
    fn call(&self, call: Call<'_>) -> Result<Answer>;
}

impl<C: Cloud> Calls for Bucket<C> {
    fn call(&self, call: Call<'_>) -> Result<Answer> {
        self.client().retry_policy.retry(|| attempt(&self.0, &call))
    }
}

fn attempt<C: Cloud>(cloud: &C, call: &Call<'_>) -> Attempt<Answer> {
    let region = cloud.region();
    let slash = if call.key.is_empty() { "" } else { "/" };
    let mark = if call.query.is_empty() { "" } else { "?" };
    let path = address::encode_path(call.key);
    let address = format!("{}{slash}{path}{mark}{}", cloud.address(), call.query);
    let mut request = client::request(call.method.clone(), address::parse(&address)?, None);
    for (name, value) in &call.headers {
        client::set_header(&mut request, name, value)?;
    }
    if let Some(payload) = call.payload.filter(|it| it.length > 0) {
        client::set_header(&mut request, "content-md5", &BASE64_STANDARD.encode(payload.md5))?;
    }
    let authorize = |request: &mut _| cloud.authorize(request);
    let reply = match call.payload {
        Some(payload) => cloud.client().upload(request, payload, &authorize)?,
        None => cloud.client().send(request, &authorize)?,
    };
    if call.method == Method::HEAD && reply.status() == 400 {
        // Only a reply with a body says why, as that the credentials have expired.
        let headers = vec![("range", "bytes=0-0".to_owned())];
        attempt(cloud, &Call { headers, ..Call::new(Method::GET, call.key, "") })?;
        return Err(AttemptError::Transient(
            failure(format!("{} answered 400", reply.origin())).with_hint(TRY_LATER),
        ));
    }
    if !reply.status().is_success() {
        return Err(refusal(cloud, reply, region, Access::Write));
    }
    let (origin, headers) = (reply.origin(), reply.response.headers().clone());
    let body = reply.into_bytes()?;
    let hidden = call.payload.and_then(|_| hidden_error(cloud, &origin, &body));
    hidden.map_or(Ok(Answer { headers, body }), Err)
}
