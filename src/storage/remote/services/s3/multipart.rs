//! S3's multipart uploads.

use std::fmt::Write;
use std::ops::Range;

use http::Method;
use quick_xml::escape::partial_escape;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::S3;
use crate::error::{Error, Result};
use crate::storage::BlobRef;
use crate::storage::remote::address::{encode, encode_path};
use crate::storage::remote::payload::Payload;
use crate::storage::remote::reply::failure;
use crate::storage::remote::service::check_listed;
use crate::storage::remote::services::bucket::Bucket;
use crate::storage::remote::services::cloud::parse_xml;
use crate::storage::remote::services::multipart::{
    Answer, Call, Calls, Headers, Multipart, Upload,
};

/// S3 copies an object of this size only as a whole.
const LARGEST_WITHOUT_RANGES: u64 = 5 << 20;

impl Multipart for Bucket<S3> {
    fn writer_header(&self) -> &'static str {
        "x-amz-meta-safetfs"
    }

    fn begin(&self, key: &str, writer: &str) -> Result<String> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Begun {
            upload_id: String,
        }

        let headers = vec![(self.writer_header(), writer.to_owned())];
        let answer = self
            .call(Call::new(Method::POST, key, "uploads=").sending(&Payload::of(&[])?, headers))?;
        Ok(parsed::<Begun>(&answer)?.upload_id)
    }

    fn send_part(&self, upload: &Upload, number: usize, payload: &Payload<'_>) -> Result<String> {
        let answer = self.call(part_call(upload, number).sending(payload, Vec::new()))?;
        answer.header("etag").map(str::to_owned).ok_or_else(unreadable)
    }

    fn can_copy(&self, source: &BlobRef, range: &Range<u64>) -> bool {
        let size = source.version().size;
        object_name(source).is_some() && (size > LARGEST_WITHOUT_RANGES || *range == (0..size))
    }

    fn copy_part(
        &self,
        upload: &Upload,
        number: usize,
        (source, range): (&BlobRef, Range<u64>),
        payload: &Payload<'_>,
    ) -> Result<String> {
        #[derive(Deserialize)]
        struct Copied {
            #[serde(rename = "ETag")]
            tag: String,
        }

        let version = source.version();
        let tag = version.sample.as_deref().unwrap_or_default();
        let mut headers = vec![
            ("x-amz-copy-source", encode_path(object_name(source).unwrap_or_default())),
            ("x-amz-copy-source-if-match", format!("\"{tag}\"")),
        ];
        if range != (0..version.size) {
            let bytes = format!("bytes={}-{}", range.start, range.end - 1);
            headers.push(("x-amz-copy-source-range", bytes));
        }
        let answer = self.call(part_call(upload, number).sending(payload, headers))?;
        Ok(parsed::<Copied>(&answer)?.tag)
    }

    fn complete(&self, upload: &Upload, parts: &[String], mut headers: Headers) -> Result<()> {
        let mut xml = "<CompleteMultipartUpload>".to_owned();
        for (tag, number) in parts.iter().zip(1..) {
            let tag = partial_escape(tag);
            let _ = write!(xml, "<Part><PartNumber>{number}</PartNumber><ETag>{tag}</ETag></Part>");
        }
        xml += "</CompleteMultipartUpload>";
        // The upload has had its writer from the beginning.
        headers.retain(|(name, _)| *name != self.writer_header());
        let call = Call::new(Method::POST, &upload.key, id_query(upload));
        self.call(call.sending(&Payload::of(xml.as_bytes())?, headers)).map(drop)
    }

    fn put(&self, key: &str, payload: &Payload<'_>, headers: Headers) -> Result<()> {
        self.call(Call::new(Method::PUT, key, "").sending(payload, headers)).map(drop)
    }

    fn abort(&self, upload: &Upload) -> Result<()> {
        self.call(Call::new(Method::DELETE, &upload.key, id_query(upload))).map(drop)
    }

    fn unfinished(&self, prefix: &str) -> Result<Vec<Upload>> {
        #[derive(Default, Deserialize)]
        #[serde(default, rename_all = "PascalCase")]
        struct Page {
            is_truncated: bool,
            next_key_marker: String,
            next_upload_id_marker: String,
            upload: Vec<Listed>,
        }
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Listed {
            key: String,
            upload_id: String,
        }

        let mut uploads = Vec::new();
        let mut markers = String::new();
        for pages in 1.. {
            let query = format!("{markers}prefix={}&uploads=", encode(prefix));
            let page: Page = parsed(&self.call(Call::new(Method::GET, "", query))?)?;
            uploads
                .extend(page.upload.into_iter().map(|it| Upload { key: it.key, id: it.upload_id }));
            check_listed(uploads.len(), pages)?;
            if !page.is_truncated {
                break;
            }
            let [key, id] =
                [page.next_key_marker, page.next_upload_id_marker].map(|it| encode(&it));
            markers = format!("key-marker={key}&upload-id-marker={id}&");
        }
        Ok(uploads)
    }
}

/// `BUCKET/KEY`, if the blob is in S3.
fn object_name(blob: &BlobRef) -> Option<&str> {
    blob.location().path.to_str()?.strip_prefix("s3://")
}

fn id_query(upload: &Upload) -> String {
    format!("uploadId={}", encode(&upload.id))
}

fn part_call(upload: &Upload, number: usize) -> Call<'_> {
    Call::new(Method::PUT, &upload.key, format!("partNumber={}&{}", number + 1, id_query(upload)))
}

fn parsed<T: DeserializeOwned>(answer: &Answer) -> Result<T> {
    parse_xml(&answer.body).ok_or_else(unreadable)
}

fn unreadable() -> Error {
    failure("the server did not answer as S3 does").with_hint("check the endpoint")
}
