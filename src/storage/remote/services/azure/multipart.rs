//! Azure's block blobs. Blocks belong to a blob's name, and a list of them makes the blob.

use std::fmt::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::Method;

use super::Azure;
use crate::error::Result;
use crate::storage::per_process::unique_name;
use crate::storage::remote::address::encode;
use crate::storage::remote::payload::Payload;
use crate::storage::remote::services::bucket::Bucket;
use crate::storage::remote::services::multipart::{Call, Calls, Headers, Multipart, Upload};

impl Multipart for Bucket<Azure> {
    fn writer_header(&self) -> &'static str {
        "x-ms-meta-safetfs"
    }

    // There is nothing to begin. A block that no list will name shows that we may write.
    fn begin(&self, key: &str, _: &str) -> Result<String> {
        self.send_part(&Upload { key: key.to_owned(), id: String::new() }, 0, &Payload::of(&[0])?)
    }

    // Each block has a name of its own, so that two writers never overwrite each other's.
    fn send_part(&self, upload: &Upload, _: usize, payload: &Payload<'_>) -> Result<String> {
        let id = BASE64_STANDARD.encode(unique_name());
        let query = format!("blockid={}&comp=block", encode(&id));
        self.call(Call::new(Method::PUT, &upload.key, query).sending(payload, Vec::new()))?;
        Ok(id)
    }

    fn complete(&self, upload: &Upload, parts: &[String], headers: Headers) -> Result<()> {
        let mut xml = "<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>".to_owned();
        for id in parts {
            let _ = write!(xml, "<Latest>{id}</Latest>");
        }
        xml += "</BlockList>";
        let call = Call::new(Method::PUT, &upload.key, "comp=blocklist");
        self.call(call.sending(&Payload::of(xml.as_bytes())?, headers)).map(drop)
    }

    fn put(&self, key: &str, payload: &Payload<'_>, mut headers: Headers) -> Result<()> {
        headers.push(("x-ms-blob-type", "BlockBlob".to_owned()));
        self.call(Call::new(Method::PUT, key, "").sending(payload, headers)).map(drop)
    }

    // Blocks cannot be removed. Azure drops them when the blob is next written, or after a week.
    fn abort(&self, _: &Upload) -> Result<()> {
        Ok(())
    }

    fn unfinished(&self, _: &str) -> Result<Vec<Upload>> {
        Ok(Vec::new())
    }
}
