//! Google Cloud Storage, through its XML interface. Credentials are the application's defaults.

use std::sync::Arc;

use http::request::Parts;
use reqsign_google::{
    Credential, FileCredentialProvider, RequestSigner, ServiceAccountTokenCredentialProvider,
    TokenCredentialProvider, VmMetadataCredentialProvider,
};

use super::cloud::{self, Cloud, Page};
use super::object_list;
use crate::error::Result;
use crate::storage::options::{is_switched_on, path_variable, variable};
use crate::storage::remote::client::Client;
use crate::storage::remote::credentials::{Credentials, Lookup};
use crate::storage::remote::retry::Attempt;
use crate::storage::url::Url;
use crate::text::shown;

pub(in crate::storage::remote) struct Gcs {
    client: Arc<Client>,
    address: String,
    credentials: Option<Credentials<Credential>>,
}

impl Cloud for Gcs {
    const LOG_IN: &str =
        "run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS";

    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self> {
        let client = Arc::new(Client::new(path_variable("CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE"))?);
        let emulator = variable("STORAGE_EMULATOR_HOST");
        let endpoint = match (&emulator, variable("CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")) {
            (Some(host), _) => {
                let scheme = if host.contains("://") { "" } else { "http://" };
                cloud::endpoint(&format!("{scheme}{host}"), "STORAGE_EMULATOR_HOST")?
            }
            (None, Some(text)) => {
                let text = text.trim_end_matches('/').trim_end_matches("/storage/v1");
                cloud::endpoint(text, "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE")?
            }
            (None, None) => "https://storage.googleapis.com".to_owned(),
        };
        let credentials = if is_anonymous || emulator.is_some() { None } else { find(&client)? };
        Ok(Self { client, address: format!("{endpoint}/{}", url.host), credentials })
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
        let signer = RequestSigner::new("storage");
        self.credentials.iter().try_for_each(|credentials| credentials.sign(&signer, request))
    }

    fn forget_credentials(&self) {
        self.credentials.iter().for_each(Credentials::forget);
    }

    fn page_query(prefix: &str, next: Option<&str>) -> String {
        object_list::query(prefix, next)
    }

    fn parse_page(xml: &[u8]) -> Option<Page> {
        object_list::parse(xml)
    }
}

/// Finds the application default credentials. Only the first configured kind is tried, so that a
/// fault in it is reported.
fn find(client: &Arc<Client>) -> Result<Option<Credentials<Credential>>> {
    if let Some(token) = variable("CLOUDSDK_AUTH_ACCESS_TOKEN") {
        let source = move |lookup: &Lookup| lookup.ask(&TokenCredentialProvider::new(&token));
        return Credentials::configured(client, "CLOUDSDK_AUTH_ACCESS_TOKEN", Gcs::LOG_IN, source)
            .map(Some);
    }
    let of_gcloud = || {
        let default = || Some(std::env::home_dir()?.join(".config/gcloud"));
        let folder = path_variable("CLOUDSDK_CONFIG").or_else(default)?;
        Some(folder.join("application_default_credentials.json")).filter(|file| file.exists())
    };
    if let Some(file) = path_variable("GOOGLE_APPLICATION_CREDENTIALS").or_else(of_gcloud) {
        let provider = FileCredentialProvider::new(file.to_string_lossy());
        let source = move |lookup: &Lookup| as_token(lookup, lookup.ask(&provider)?);
        return Credentials::configured(client, shown(&file), Gcs::LOG_IN, source).map(Some);
    }
    if is_switched_on("NO_GCE_CHECK") {
        return Ok(None);
    }
    Credentials::of_machine(client, |lookup: &Lookup| {
        lookup.ask(&VmMetadataCredentialProvider::new())
    })
}

/// Exchanges a service account's key for a token, which is then renewed like any other.
fn as_token(lookup: &Lookup, credential: Credential) -> Attempt<Credential> {
    match credential.service_account {
        Some(account) => lookup.ask(&ServiceAccountTokenCredentialProvider::new(account)),
        None => Ok(credential),
    }
}
