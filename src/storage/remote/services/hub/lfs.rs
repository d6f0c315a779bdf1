//! Uploading a large file to the Hub's storage, by Git LFS with the Hub's extension for parts.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use http::{Method, Uri};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{Api, LFS_JSON};
use crate::error::{Error, Kind, Result};
use crate::storage::remote::payload::Payload;
use crate::storage::remote::reply::{Reply, failure};
use crate::storage::remote::retry::AttemptError;
use crate::storage::remote::{address, client};
use crate::text::{printable, shortened};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct LargeFile {
    /// Its SHA-256, in hexadecimal digits.
    pub oid: String,
    pub size: u64,
}

/// Where the parts of one file go. The addresses are signed, and so are secrets.
pub(crate) struct Transfer {
    file: LargeFile,
    pub part_size: u64,
    parts: Vec<Uri>,
    completion: Option<Uri>,
    verification: Option<Uri>,
    has_md5_tags: AtomicBool,
}

#[derive(Deserialize)]
struct Batch {
    objects: [Object; 1],
}

#[derive(Deserialize)]
struct Object {
    actions: Option<Actions>,
    error: Option<Value>,
}

#[derive(Deserialize)]
struct Actions {
    upload: Action,
    verify: Option<Action>,
}

#[derive(Deserialize)]
struct Action {
    href: String,
    #[serde(default)]
    header: HashMap<String, Value>,
}

impl Transfer {
    pub(super) fn begin(api: &Api, file: &LargeFile) -> Result<Option<Self>> {
        let request = json!({
            "operation": "upload",
            "transfers": ["basic", "multipart"],
            "objects": [file],
            "hash_algo": "sha256",
            "ref": {"name": api.name.revision},
        });
        let address = format!("{}/{}.git/info/lfs/objects/batch", api.endpoint, api.name.page());
        let reply =
            api.post(&address::parse(&address)?, LFS_JSON, request.to_string().as_bytes())?;
        let Batch { objects: [Object { actions, error }] } =
            serde_json::from_slice(&reply).map_err(|_| api.unreadable())?;
        if let Some(error) = error {
            let words = printable(&shortened(error["message"].as_str().unwrap_or_default(), 500));
            return Err(Error::invalid(format!("the Hub refuses it: {words}")).with_hint(
                "check your account's storage limit, or give a smaller --max-shard-size",
            ));
        }
        actions.map(|actions| Self::of(api, file, &actions)).transpose()
    }

    fn of(api: &Api, file: &LargeFile, Actions { upload, verify }: &Actions) -> Result<Self> {
        let target = checked(api, &upload.href)?;
        let verification = verify.as_ref().map(|it| checked(api, &it.href)).transpose()?;
        let (file, has_md5_tags) = (file.clone(), AtomicBool::new(false));
        let Some(size) = upload.header.get("chunk_size") else {
            let part_size = file.size;
            return Ok(Self {
                file,
                part_size,
                parts: vec![target],
                completion: None,
                verification,
                has_md5_tags,
            });
        };
        let size = size.as_u64().or_else(|| size.as_str()?.parse().ok()).filter(|size| *size > 0);
        let part_size = size.ok_or_else(|| api.unreadable())?;
        let numbered = upload
            .header
            .iter()
            .filter_map(|(name, it)| Some((name.parse::<u64>().ok()?, it.as_str()?)));
        let mut numbered: Vec<_> = numbered.collect();
        numbered.sort_unstable();
        if numbered.len() as u64 != file.size.div_ceil(part_size) {
            return Err(api.unreadable());
        }
        let parts = numbered.iter().map(|(_, text)| checked(api, text)).collect::<Result<_>>()?;
        Ok(Self { file, part_size, parts, completion: Some(target), verification, has_md5_tags })
    }

    /// Whether an error means that the addresses have expired, so that a new transfer may work.
    pub fn has_expired(error: &Error) -> bool {
        error.kind == Kind::Os(libc::ETIMEDOUT)
    }

    pub(super) fn send_part(
        &self,
        api: &Api,
        number: usize,
        payload: &Payload<'_>,
    ) -> Result<String> {
        let mut tags = Vec::new();
        api.client.retry_policy.retry(|| {
            let mut request = client::request(Method::PUT, self.parts[number].clone(), None);
            api.authorize(&mut request);
            let reply = api.client.upload(request, payload, &|_| Ok(()))?;
            let message = format!("{} answered {}", reply.origin(), reply.status());
            match reply.status().as_u16() {
                200..300 => {
                    let tag = reply.header("etag").unwrap_or_default().to_owned();
                    let matches = matches_md5(&reply, payload);
                    self.has_md5_tags.fetch_or(matches == Some(true), Relaxed);
                    // Where no tag has matched and this one keeps coming, it only looks like an MD5.
                    tags.push(tag.clone());
                    let is_own_kind = !self.has_md5_tags.load(Relaxed)
                        && tags.len() > 2
                        && tags.iter().all(|it| *it == tag);
                    let is_damaged = matches == Some(false) && !is_own_kind;
                    if is_damaged {
                        return Err(damaged(format!(
                            "{} stored other bytes than were sent",
                            reply.origin()
                        )));
                    }
                    reply.into_bytes().map(|_| tag)
                }
                401 | 403 => Err(expired(message)),
                400 => {
                    let has_expired =
                        String::from_utf8_lossy(&reply.into_bytes()?).contains("Expired");
                    Err(if has_expired { expired(message) } else { damaged(message) })
                }
                _ => Err(reply.refusal()),
            }
        })
    }

    pub(super) fn finish(&self, api: &Api, tags: &[String]) -> Result<()> {
        if let Some(address) = &self.completion {
            let parts = tags
                .iter()
                .zip(1..)
                .map(|(tag, number)| json!({"partNumber": number, "etag": tag}));
            let request = json!({"oid": self.file.oid, "parts": parts.collect::<Vec<_>>()});
            let completed = api.post(address, LFS_JSON, request.to_string().as_bytes());
            // If a reply was lost, the retry is refused although the file is there.
            if completed.is_err() && !matches!(Self::begin(api, &self.file), Ok(None)) {
                return completed.map(drop);
            }
        }
        if let Some(address) = &self.verification {
            api.post(address, LFS_JSON, json!(self.file).to_string().as_bytes())?;
        }
        Ok(())
    }
}

/// Whether the reply's tag is the MD5 of what was sent, if it is an MD5 at all. The address is not
/// signed for a `Content-MD5` header, so the store cannot be asked to compare them.
fn matches_md5(reply: &Reply, payload: &Payload<'_>) -> Option<bool> {
    let is_keyed = reply.header("x-amz-server-side-encryption").is_some_and(|it| it != "AES256");
    let digest = hex::decode(reply.tag("etag")?).ok()?;
    (!is_keyed && digest.len() == payload.md5.len()).then(|| digest == payload.md5)
}

fn expired(message: String) -> AttemptError {
    let hint = "the Hub keeps its files there: check that your network allows it";
    Error::new(Kind::Os(libc::ETIMEDOUT), message).with_hint(hint).into()
}

fn damaged(message: String) -> AttemptError {
    let hint = "the data may be damaged on its way: check your network and any proxy";
    AttemptError::Transient(failure(message).with_hint(hint))
}

/// Parses an address that the Hub gave. A mirror passes on those of the Hub itself.
fn checked(api: &Api, text: &str) -> Result<Uri> {
    let own =
        text.strip_prefix("https://huggingface.co/").map(|it| format!("{}/{it}", api.endpoint));
    let address = address::parse(own.as_deref().unwrap_or(text))?;
    if api.endpoint.starts_with("https:") && address.scheme_str() != Some("https") {
        return Err(failure(format!(
            "the Hub asks for it at {}, without TLS",
            address::origin(&address)
        ))
        .with_hint("ask the owner of HF_ENDPOINT for addresses with https"));
    }
    Ok(address)
}
