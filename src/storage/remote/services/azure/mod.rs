//! Azure's blob storage. Settings are those of the `az` command, and a bucket is a container.

mod account;
mod multipart;

use std::sync::Arc;

use http::HeaderValue;
use http::request::Parts;
use reqsign_azure_storage::{Credential, RequestSigner};
use serde::Deserialize;

use self::account::Account;
use super::cloud::{self, Cloud, Page, parse_xml};
use crate::error::{Error, Result};
use crate::storage::options::path_variable;
use crate::storage::remote::address;
use crate::storage::remote::client::Client;
use crate::storage::remote::credentials::Credentials;
use crate::storage::remote::reply::bare_tag;
use crate::storage::remote::retry::Attempt;
use crate::storage::remote::service::{ObjectInfo, Validator, seconds_of};
use crate::storage::url::Url;

const LOG_IN: &str = "run `az login`, or set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or \
    AZURE_STORAGE_CONNECTION_STRING";
const PROTOCOL_VERSION: &str = "2023-11-03";

pub(in crate::storage::remote) struct Azure {
    client: Arc<Client>,
    address: String,
    credentials: Option<Credentials<Credential>>,
}

impl Cloud for Azure {
    const LOG_IN: &str = LOG_IN;
    const TAKES_QUERY: bool = true;

    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self> {
        let account = Account::from_settings()?;
        let of_name = || Some(format!("https://{}.blob.core.windows.net", account.name.as_ref()?));
        let endpoint = account.endpoint.clone().or_else(of_name).ok_or_else(|| {
            Error::invalid("no storage account is set")
                .with_hint("set AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_CONNECTION_STRING")
        })?;
        let address = format!("{}/{}", cloud::endpoint(&endpoint, "the Azure account")?, url.host);
        let client = Arc::new(Client::new(path_variable("REQUESTS_CA_BUNDLE"))?);
        let sends_none = is_anonymous && url.query.is_none();
        let credentials =
            if sends_none { None } else { account.credentials(&client, url.query)? };
        Ok(Self { client, address, credentials })
    }

    fn client(&self) -> &Client {
        &self.client
    }

    fn address(&self) -> String {
        self.address.clone()
    }

    fn has_credentials(&self) -> bool {
        self.credentials.is_some()
    }

    fn authorize(&self, request: &mut Parts) -> Attempt<()> {
        request.headers.insert("x-ms-version", HeaderValue::from_static(PROTOCOL_VERSION));
        let signer = RequestSigner::new();
        self.credentials.iter().try_for_each(|credentials| credentials.sign(&signer, request))
    }

    fn forget_credentials(&self) {
        self.credentials.iter().for_each(Credentials::forget);
    }

    fn page_query(prefix: &str, next: Option<&str>) -> String {
        let mut query = "restype=container&comp=list&include=metadata".to_owned();
        for (name, value) in [("prefix", prefix), ("marker", next.unwrap_or_default())] {
            if !value.is_empty() {
                query = format!("{query}&{name}={}", address::encode(value));
            }
        }
        query
    }

    fn parse_page(xml: &[u8]) -> Option<Page> {
        let Enumeration { blobs, next_marker } = parse_xml(xml)?;
        let file = |Blob { name, properties, .. }| {
            let Properties { size, tag, date, .. } = properties;
            let modified = seconds_of(httpdate::parse_http_date(&date).ok());
            (name, ObjectInfo::listed(size, modified, bare_tag(&tag), Validator::ETag))
        };
        let files = blobs.all.into_iter().filter(|blob| !blob.is_directory());
        Some(Page { files: files.map(file).collect(), next: next_marker })
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Enumeration {
    blobs: Blobs,
    next_marker: Option<String>,
}

#[derive(Deserialize)]
struct Blobs {
    #[serde(default, rename = "Blob")]
    all: Vec<Blob>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Blob {
    name: String,
    properties: Properties,
    #[serde(default)]
    metadata: Metadata,
}

impl Blob {
    /// Whether this empty blob stands for a directory. An account with a hierarchical namespace
    /// says so in the resource type. Elsewhere, the tool that made it sets a metadata key.
    fn is_directory(&self) -> bool {
        let is_marked = self.metadata.is_folder.eq_ignore_ascii_case("true");
        self.properties.size == 0 && (is_marked || self.properties.kind == "directory")
    }
}

#[derive(Default, Deserialize)]
struct Metadata {
    #[serde(default, rename = "hdi_isfolder", alias = "Hdi_isfolder")]
    is_folder: String,
}

#[derive(Deserialize)]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Etag")]
    tag: String,
    #[serde(rename = "Last-Modified")]
    date: String,
    #[serde(default, rename = "ResourceType")]
    kind: String,
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A unit test, because the Azurite emulator has no hierarchical namespace.
    #[test]
    fn a_directory_is_no_file() {
        let blob = |kind| {
            format!(
                "<Blob><Name>{kind}</Name><Properties><Last-Modified/><Etag>1</Etag>\
                 <ResourceType>{kind}</ResourceType><Content-Length>0</Content-Length>\
                 </Properties><Metadata/></Blob>"
            )
        };
        let blobs = ["directory", "file"].map(blob).concat();
        let xml = format!("<EnumerationResults><Blobs>{blobs}</Blobs></EnumerationResults>");
        let page = Azure::parse_page(xml.as_bytes()).unwrap();
        assert_eq!(page.files.iter().map(|(key, _)| key).collect::<Vec<_>>(), ["file"]);
    }
}
