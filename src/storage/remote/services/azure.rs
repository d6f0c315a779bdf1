//! Azure's blob storage. Settings are those of the `az` command, and a bucket is a container.

use std::collections::HashMap;
use std::sync::Arc;

use http::HeaderValue;
use http::request::Parts;
use reqsign_azure_storage::{
    Credential, DefaultCredentialProvider, RequestSigner, StaticCredentialProvider,
};
use serde::Deserialize;

use super::bucket::{self, Cloud, Page, parse_xml};
use crate::error::{Error, Result};
use crate::storage::options::{path_variable, variable};
use crate::storage::remote::address;
use crate::storage::remote::client::Client;
use crate::storage::remote::reply::bare_tag;
use crate::storage::remote::retry::Attempt;
use crate::storage::remote::service::{Entry, Proof, seconds_of};
use crate::storage::remote::signing::Credentials;
use crate::storage::url::Url;

const PROTOCOL_VERSION: &str = "2023-11-03";

pub(in crate::storage::remote) struct Azure {
    client: Arc<Client>,
    address: String,
    credentials: Option<Credentials<Credential>>,
}

/// A storage account, and any secret of it that was given.
struct Account {
    name: Option<String>,
    key: Option<String>,
    signature: Option<String>,
    endpoint: Option<String>,
}

impl Account {
    fn from_settings() -> Self {
        let default = || Some(std::env::home_dir()?.join(".azure"));
        let file = path_variable("AZURE_CONFIG_DIR").or_else(default).map(|at| at.join("config"));
        let config = file.and_then(|file| ini::Ini::load_from_file_noescape(file).ok());
        let setting = |name: &str| {
            let in_file = || Some(config.as_ref()?.get_from(Some("storage"), name)?.to_owned());
            variable(&format!("AZURE_STORAGE_{}", name.to_uppercase())).or_else(in_file)
        };
        match setting("connection_string") {
            Some(text) => Self::from_connection_string(&text),
            None => Self {
                name: setting("account").or_else(|| setting("account_name")),
                key: setting("key").or_else(|| setting("account_key")),
                signature: setting("sas_token"),
                endpoint: setting("service_endpoint"),
            },
        }
    }

    fn from_connection_string(text: &str) -> Self {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        let fields: HashMap<_, _> =
            pairs.map(|(name, value)| (name.trim().to_lowercase(), value.trim())).collect();
        let field = |name| fields.get(name).map(|&value| value.to_owned());
        let of_suffix = || {
            let scheme = fields.get("defaultendpointsprotocol").unwrap_or(&"https");
            let (name, suffix) = (fields.get("accountname")?, fields.get("endpointsuffix")?);
            Some(format!("{scheme}://{name}.blob.{suffix}"))
        };
        Self {
            name: field("accountname"),
            key: field("accountkey"),
            signature: field("sharedaccesssignature"),
            endpoint: field("blobendpoint").or_else(of_suffix),
        }
    }

    /// `signature` is that of the source itself, which comes before any other secret.
    fn credentials(
        &self,
        client: &Arc<Client>,
        signature: Option<&str>,
    ) -> Result<Option<Credentials<Credential>>> {
        let given = match (signature, self.name.as_ref().zip(self.key.as_ref()), &self.signature) {
            (None, Some((name, key)), _) => StaticCredentialProvider::new_shared_key(name, key),
            (Some(token), _, _) => StaticCredentialProvider::new_sas_token(token),
            (_, _, Some(token)) => StaticCredentialProvider::new_sas_token(token.trim_matches('?')),
            (None, None, None) => {
                return Credentials::find(client, DefaultCredentialProvider::new(), Azure::LOG_IN);
            }
        };
        Credentials::find(client, given, Azure::LOG_IN)
    }
}

impl Cloud for Azure {
    const LOG_IN: &str = "run `az login`, or set AZURE_STORAGE_KEY, AZURE_STORAGE_SAS_TOKEN or \
        AZURE_STORAGE_CONNECTION_STRING";
    const TAKES_QUERY: bool = true;

    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self> {
        let account = Account::from_settings();
        let of_name = || Some(format!("https://{}.blob.core.windows.net", account.name.as_ref()?));
        let endpoint = account.endpoint.clone().or_else(of_name).ok_or_else(|| {
            Error::invalid("no storage account is set")
                .with_hint("set AZURE_STORAGE_ACCOUNT, or AZURE_STORAGE_CONNECTION_STRING")
        })?;
        let address = format!("{}/{}", bucket::endpoint(&endpoint, "the Azure account")?, url.host);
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
        let mut query = "restype=container&comp=list".to_owned();
        for (name, value) in [("prefix", prefix), ("marker", next.unwrap_or_default())] {
            if !value.is_empty() {
                query = format!("{query}&{name}={}", address::encode(value));
            }
        }
        query
    }

    fn parse_page(xml: &[u8]) -> Option<Page> {
        let Enumeration { blobs, next_marker } = parse_xml(xml)?;
        let file = |Blob { name, properties }| {
            let Properties { size, tag, date } = properties;
            let modified = seconds_of(httpdate::parse_http_date(&date).ok());
            (name, Entry::listed(size, modified, bare_tag(&tag), Proof::ETag))
        };
        Some(Page { files: blobs.all.into_iter().map(file).collect(), next: next_marker })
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
}

#[derive(Deserialize)]
struct Properties {
    #[serde(rename = "Content-Length")]
    size: u64,
    #[serde(rename = "Etag")]
    tag: String,
    #[serde(rename = "Last-Modified")]
    date: String,
}
