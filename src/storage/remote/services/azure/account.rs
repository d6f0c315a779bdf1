//! The settings of the `az` command: which storage account, and whose credentials it gets.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use reqsign_azure_storage::{
    AzureCliCredentialProvider, AzurePipelinesCredentialProvider,
    ClientCertificateCredentialProvider, ClientSecretCredentialProvider, Credential,
    EnvCredentialProvider, ImdsCredentialProvider, WorkloadIdentityCredentialProvider,
};
use reqsign_core::ProvideCredential;

use super::LOG_IN;
use crate::error::{Context, Result};
use crate::storage::options::{path_variable, variable};
use crate::storage::remote::client::Client;
use crate::storage::remote::credentials::{Credentials, Lookup, Source, unusable};
use crate::storage::remote::services::ini;

type Chosen = Box<dyn Source<Credential>>;

fn settings_file(name: &str) -> Option<PathBuf> {
    let default = || Some(std::env::home_dir()?.join(".azure"));
    Some(path_variable("AZURE_CONFIG_DIR").or_else(default)?.join(name))
}

/// A storage account, and any secret of it that was given.
pub(super) struct Account {
    pub name: Option<String>,
    key: Option<String>,
    signature: Option<String>,
    pub endpoint: Option<String>,
}

impl Account {
    pub fn from_settings() -> Result<Self> {
        let config = ini::read(settings_file("config").as_deref())?;
        let setting = |name: &str| {
            let in_file = || config.get("storage")?.get(name).filter(|it| !it.is_empty()).cloned();
            variable(&format!("AZURE_STORAGE_{}", name.to_uppercase())).or_else(in_file)
        };
        Ok(match setting("connection_string") {
            Some(text) => Self::from_connection_string(&text),
            None => Self {
                name: setting("account").or_else(|| setting("account_name")),
                key: setting("key").or_else(|| setting("account_key")),
                signature: setting("sas_token"),
                endpoint: setting("service_endpoint"),
            },
        })
    }

    fn from_connection_string(text: &str) -> Self {
        let pairs = text.split(';').filter_map(|pair| pair.split_once('='));
        let fields: HashMap<_, _> =
            pairs.map(|(name, value)| (name.trim().to_lowercase(), value.trim())).collect();
        let field = |name| fields.get(name).map(|&value| value.to_owned());
        let of_suffix = || {
            let scheme = fields.get("defaultendpointsprotocol").unwrap_or(&"https");
            let name = fields.get("accountname")?;
            let suffix = fields.get("endpointsuffix")?;
            Some(format!("{scheme}://{name}.blob.{suffix}"))
        };
        Self {
            name: field("accountname"),
            key: field("accountkey"),
            signature: field("sharedaccesssignature"),
            endpoint: field("blobendpoint").or_else(of_suffix),
        }
    }

    /// Chooses the account's credentials. `signature` is a SAS token from the source's URL, which
    /// takes precedence over any other secret.
    pub fn credentials(
        &self,
        client: &Arc<Client>,
        signature: Option<&str>,
    ) -> Result<Option<Credentials<Credential>>> {
        let given = match (signature, &self.name, &self.key, &self.signature) {
            (None, Some(name), Some(key), _) => Credential::with_shared_key(name, key),
            (Some(token), ..) => Credential::with_sas_token(token),
            (.., Some(token)) => Credential::with_sas_token(token.trim_matches('?')),
            (None, None, Some(_), None) => {
                return Err(unusable("the storage account has a key but no name").with_hint(
                    "set AZURE_STORAGE_ACCOUNT, or AccountName in the connection string",
                ));
            }
            (None, _, None, None) => return identity(client),
        };
        let source = move |_: &Lookup| Ok(given.clone());
        Credentials::configured(client, "the storage account", LOG_IN, source).map(Some)
    }
}

/// Finds a user's or machine's identity, for an account with no key or SAS token.
fn identity(client: &Arc<Client>) -> Result<Option<Credentials<Credential>>> {
    let file = settings_file("azureProfile.json").filter(|file| file.is_file());
    let profile = file.map(|file| std::fs::read(&file).context("read", &file)).transpose()?;
    let is_logged_in = profile.is_some_and(|profile| shows_login(&profile));
    match choose(|name| variable(name).is_some(), is_logged_in) {
        Some((name, cure, source)) => Credentials::configured(client, name, cure, source).map(Some),
        None => Credentials::of_machine(client, asking(ImdsCredentialProvider::new())),
    }
}

/// The first configured credential source, as its name, a hint for failures, and the source.
fn choose(
    is_set: impl Fn(&str) -> bool,
    is_logged_in: bool,
) -> Option<(&'static str, &'static str, Chosen)> {
    const PRINCIPAL: &str = "check it, AZURE_TENANT_ID and AZURE_CLIENT_ID";
    let first_set = |names: &[&'static str]| names.iter().copied().find(|name| is_set(name));
    if let Some(name) = first_set(&["AZBLOB_ACCOUNT_KEY", "AZURE_STORAGE_BEARER_TOKEN"]) {
        return Some((name, LOG_IN, asking(EnvCredentialProvider::new())));
    }
    if is_logged_in {
        let cure = "run `az login` again, or `az logout` to use another identity";
        return Some(("the login of `az`", cure, asking(AzureCliCredentialProvider::new())));
    }
    let principals: [(&[_], _); 5] = [
        (&["AZURE_CLIENT_CERTIFICATE_PATH"], asking(ClientCertificateCredentialProvider::new())),
        (&["AZURE_CLIENT_SECRET"], asking(ClientSecretCredentialProvider::new())),
        (
            &["AZURE_SERVICE_CONNECTION_ID", "ARM_OIDC_AZURE_SERVICE_CONNECTION_ID"],
            asking(AzurePipelinesCredentialProvider::new()),
        ),
        (&["AZURE_FEDERATED_TOKEN_FILE"], asking(WorkloadIdentityCredentialProvider::new())),
        // These choose one of the machine's identities.
        (
            &["AZURE_OBJECT_ID", "AZURE_CLIENT_ID", "AZURE_MSI_RESOURCE_ID", "AZURE_MSI_RES_ID"],
            asking(ImdsCredentialProvider::new()),
        ),
    ];
    principals.into_iter().find_map(|(names, source)| Some((first_set(names)?, PRINCIPAL, source)))
}

fn asking(provider: impl ProvideCredential<Credential = Credential>) -> Chosen {
    Box::new(move |lookup: &Lookup| lookup.ask(&provider))
}

/// Whether `azureProfile.json` shows a login. `az logout` leaves the file with no subscriptions. A
/// damaged file counts as a login, so that `az` reports the damage.
fn shows_login(profile: &[u8]) -> bool {
    let (text, ..) = encoding_rs::UTF_8.decode(profile);
    let profile = serde_json::from_str::<serde_json::Value>(&text);
    profile.map_or(!text.is_empty(), |profile| profile["subscriptions"].get(0).is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_is_chosen_even_if_it_is_incomplete() {
        let chosen = |set: &[&str], is_logged_in| {
            choose(|name| set.contains(&name), is_logged_in).map(|(name, ..)| name)
        };
        for name in ["AZURE_CLIENT_SECRET", "AZURE_FEDERATED_TOKEN_FILE", "AZURE_CLIENT_ID"] {
            assert_eq!(chosen(&[name], false), Some(name));
            assert_eq!(chosen(&[name, "AZURE_CLIENT_ID"], false), Some(name));
            assert_eq!(chosen(&[name], true), Some("the login of `az`"));
        }
        assert_eq!(chosen(&["AZURE_TENANT_ID"], false), None);
    }

    #[test]
    fn a_login_has_a_subscription() {
        assert!(shows_login("\u{feff}{\"subscriptions\": [{}]}".as_bytes()));
        assert!(!shows_login("\u{feff}{\"subscriptions\": []}".as_bytes()));
        assert!(!shows_login(b"{\"installationId\": \"1\"}"));
    }
}
