//! S3's listings, `ListObjectsV2`, which Google's storage gives too.

use serde::Deserialize;

use super::cloud::{Page, parse_xml};
use crate::storage::remote::address;
use crate::storage::remote::reply::bare_tag;
use crate::storage::remote::service::{ObjectInfo, Validator, seconds_of};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Objects {
    is_truncated: bool,
    #[serde(default)]
    contents: Vec<Object>,
    next_continuation_token: Option<String>,
    encoding_type: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Object {
    key: String,
    size: u64,
    #[serde(default)]
    e_tag: String,
    #[serde(default)]
    last_modified: String,
}

/// The query string for one page. It asks for URL-encoded keys, since XML cannot hold every
/// character.
pub(super) fn query(prefix: &str, next: Option<&str>) -> String {
    let next = next.map(|next| format!("continuation-token={}&", address::encode(next)));
    let next = next.unwrap_or_default();
    let prefix = address::encode(prefix);
    format!("{next}encoding-type=url&list-type=2&prefix={prefix}")
}

pub(super) fn parse(xml: &[u8]) -> Option<Page> {
    let objects: Objects = parse_xml(xml)?;
    let is_encoded = objects.encoding_type.as_deref() == Some("url");
    let file = |Object { key, size, e_tag, last_modified }| {
        let key = if is_encoded { address::decode(&key.replace('+', " ")).into() } else { key };
        let modified = seconds_of(humantime::parse_rfc3339_weak(&last_modified).ok());
        (key, ObjectInfo::listed(size, modified, bare_tag(&e_tag), Validator::ETag))
    };
    // A listing that is cut short with no way to go on would silently lack files.
    let next = if objects.is_truncated { Some(objects.next_continuation_token?) } else { None };
    Some(Page { files: objects.contents.into_iter().map(file).collect(), next })
}
