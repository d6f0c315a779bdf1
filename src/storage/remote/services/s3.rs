//! Amazon's S3, and the stores that speak its protocol. Settings are those of the `aws` command.

use std::sync::{Arc, Mutex};

use http::request::Parts;
use reqsign_aws_v4::{Credential, DefaultCredentialProvider, Profile, RequestSigner, SharedConfig};

use super::bucket::{self, Cloud, Page};
use super::object_list;
use crate::error::{Error, Kind, Result, printable, quoted};
use crate::storage::options::{path_variable, variable};
use crate::storage::per_process::{PerProcess, lock};
use crate::storage::remote::client::Client;
use crate::storage::remote::retry::Attempt;
use crate::storage::remote::signing::{self, Credentials};
use crate::storage::url::Url;

pub(in crate::storage::remote) struct S3 {
    client: Arc<Client>,
    bucket: String,
    /// The bucket's address there. `None` for Amazon's own.
    endpoint: Option<String>,
    configured_region: String,
    /// The one that the server has named, if that is another.
    true_region: PerProcess<Mutex<Option<String>>>,
    credentials: Option<Credentials<Credential>>,
}

impl S3 {
    fn present_region(&self) -> String {
        lock(self.true_region.get()).clone().unwrap_or_else(|| self.configured_region.clone())
    }
}

impl Cloud for S3 {
    const LOG_IN: &str = "run `aws configure` or `aws sso login`, and check AWS_PROFILE";

    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self> {
        let profile = pollster::block_on(SharedConfig::new().load(&signing::context(None)));
        let profile = profile.map_err(|cause| {
            Error::invalid(format!("your AWS settings: {}", printable(&cause.to_string())))
                .with_hint("repair ~/.aws/config or ~/.aws/credentials")
        })?;
        let certificates =
            path_variable("AWS_CA_BUNDLE").or_else(|| profile.get("ca_bundle").map(Into::into));
        let client = Arc::new(Client::new(certificates)?);
        let endpoint =
            endpoint_of(&profile).map(|text| bucket::endpoint(&text, "the AWS endpoint"));
        let endpoint =
            endpoint.transpose()?.map(|endpoint| match profile.get("addressing_style") {
                Some("virtual") => endpoint.replacen("://", &format!("://{}.", url.host), 1),
                _ => format!("{endpoint}/{}", url.host),
            });
        let credentials = if is_anonymous { None } else { credentials_of(&profile, &client)? };
        let configured_region = profile.region().unwrap_or("us-east-1").to_owned();
        let (bucket, true_region) = (url.host.to_owned(), PerProcess::new());
        Ok(Self { client, bucket, endpoint, configured_region, true_region, credentials })
    }

    fn client(&self) -> &Client {
        &self.client
    }

    fn address(&self) -> String {
        self.endpoint
            .clone()
            .unwrap_or_else(|| amazon_address(&self.bucket, &self.present_region()))
    }

    fn has_credentials(&self) -> bool {
        self.credentials.is_some()
    }

    fn authorize(&self, request: &mut Parts) -> Attempt<()> {
        let signer = RequestSigner::new("s3", &self.present_region());
        self.credentials.iter().try_for_each(|credentials| credentials.sign(&signer, request))
    }

    fn forget_credentials(&self) {
        self.credentials.iter().for_each(Credentials::forget);
    }

    fn region(&self) -> Option<String> {
        Some(self.present_region())
    }

    fn move_to(&self, region: &str) {
        *lock(self.true_region.get()) = Some(region.to_owned());
    }

    fn page_query(prefix: &str, next: Option<&str>) -> String {
        object_list::query(prefix, next)
    }

    fn parse_page(xml: &[u8]) -> Option<Page> {
        object_list::parse(xml)
    }
}

fn amazon_address(bucket: &str, region: &str) -> String {
    let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
    // Amazon's certificate covers only a name that is one label of a host.
    if bucket.chars().all(|each| each.is_ascii_lowercase() || each.is_ascii_digit() || each == '-')
    {
        format!("https://{bucket}.s3.{region}.{domain}")
    } else {
        format!("https://s3.{region}.{domain}/{bucket}")
    }
}

fn endpoint_of(profile: &Profile) -> Option<String> {
    let of_services = || {
        let default = || Some(std::env::home_dir()?.join(".aws/config"));
        let file = path_variable("AWS_CONFIG_FILE").or_else(default)?;
        let settings = ini::Ini::load_from_file_noescape(file).ok()?;
        let section = settings.section(Some(format!("services {}", profile.get("services")?)))?;
        // Each service is a key with no value, followed by its own settings.
        let rest = section.iter().skip_while(|(key, _)| *key != "s3").skip(1);
        let mut own = rest.take_while(|(_, value)| !value.is_empty());
        own.find(|(key, _)| *key == "endpoint_url").map(|(_, value)| value.to_owned())
    };
    variable("AWS_ENDPOINT_URL_S3")
        .or_else(|| variable("AWS_ENDPOINT_URL"))
        .or_else(of_services)
        .or_else(|| profile.endpoint_url().map(str::to_owned))
}

/// reqsign passes over a `credential_process` that fails. The machine's own role must not stand
/// in for it.
fn credentials_of(
    profile: &Profile,
    client: &Arc<Client>,
) -> Result<Option<Credentials<Credential>>> {
    let is_chosen = variable("AWS_PROFILE").is_some();
    let has_own = profile.get("credential_process").is_some();
    let provider = DefaultCredentialProvider::builder();
    let provider = if has_own { provider.no_imds() } else { provider };
    match Credentials::find(client, provider.build(), S3::LOG_IN)? {
        None if is_chosen || has_own => {
            let cure =
                if has_own { "run its credential_process yourself to see why" } else { S3::LOG_IN };
            let message =
                format!("the AWS profile {} gives no credentials", quoted(profile.name()));
            Err(Error::new(Kind::Os(libc::EACCES), message).with_hint(cure))
        }
        found => Ok(found),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazon_has_two_forms_of_address() {
        assert_eq!(amazon_address("a-1", "eu-west-1"), "https://a-1.s3.eu-west-1.amazonaws.com");
        assert_eq!(
            amazon_address("a.b", "cn-north-1"),
            "https://s3.cn-north-1.amazonaws.com.cn/a.b"
        );
    }
}
