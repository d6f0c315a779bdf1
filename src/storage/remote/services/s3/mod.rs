//! Amazon's S3, and the stores that speak its protocol. Settings are those of the `aws` command.

mod identity;
mod multipart;
mod settings;
mod sources;

use std::net::IpAddr;
use std::sync::{Arc, Mutex};

use http::request::Parts;
use reqsign_aws_v4::{Credential, RequestSigner};

use self::settings::Settings;
use super::cloud::{self, Cloud, Page};
use super::object_list;
use crate::error::Result;
use crate::storage::options::path_variable;
use crate::storage::per_process::{PerProcess, lock};
use crate::storage::remote::address;
use crate::storage::remote::client::Client;
use crate::storage::remote::credentials::Credentials;
use crate::storage::remote::retry::Attempt;
use crate::storage::url::Url;

const LOG_IN: &str = "run `aws configure` or `aws sso login`, and check AWS_PROFILE";

pub(in crate::storage::remote) struct S3 {
    client: Arc<Client>,
    bucket: String,
    /// A custom endpoint, or `None` for Amazon's own.
    endpoint: Option<String>,
    /// Whether the bucket's name should be a part of the host, and not of the path.
    prefers_host: bool,
    configured_region: String,
    /// The region that the server has named, which overrides the configured one.
    true_region: PerProcess<Mutex<Option<String>>>,
    credentials: Option<Credentials<Credential>>,
}

impl S3 {
    fn present_region(&self) -> String {
        lock(self.true_region.get()).clone().unwrap_or_else(|| self.configured_region.clone())
    }
}

impl Cloud for S3 {
    const LOG_IN: &str = LOG_IN;

    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self> {
        let settings = Settings::load(is_anonymous)?;
        let of_profile = || settings.of_profile("ca_bundle").map(Into::into);
        let client = Arc::new(Client::new(path_variable("AWS_CA_BUNDLE").or_else(of_profile))?);
        let endpoint = settings.endpoint("s3");
        let endpoint =
            endpoint.map(|text| cloud::endpoint(&text, "the AWS endpoint")).transpose()?;
        let prefers_host = match settings.addressing_style().as_deref() {
            Some("virtual") => true,
            Some("path") => false,
            _ => endpoint.is_none(),
        };
        Ok(Self {
            credentials: if is_anonymous { None } else { identity::find(&settings, &client)? },
            client,
            bucket: url.host.to_owned(),
            endpoint,
            prefers_host,
            configured_region: settings.region().unwrap_or("us-east-1".into()),
            true_region: PerProcess::new(),
        })
    }

    fn client(&self) -> &Client {
        &self.client
    }

    fn address(&self) -> String {
        let endpoint = self.endpoint.clone();
        let endpoint = endpoint.unwrap_or_else(|| amazon_endpoint(&self.present_region()));
        if self.prefers_host && can_be_in_host(&self.bucket, &endpoint) {
            endpoint.replacen("://", &format!("://{}.", self.bucket), 1)
        } else {
            format!("{endpoint}/{}", self.bucket)
        }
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

fn amazon_endpoint(region: &str) -> String {
    format!("https://s3.{region}.{}", settings::domain(region))
}

fn can_be_in_host(bucket: &str, endpoint: &str) -> bool {
    // A wildcard certificate covers only one DNS label, so dots need plain HTTP.
    let allows_dots = endpoint.starts_with("http://");
    let is_allowed =
        |each| matches!(each, 'a'..='z' | '0'..='9' | '-') || (each == '.' && allows_dots);
    let is_numeric = |host: &str| host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    bucket.chars().all(is_allowed)
        && address::parse(endpoint).is_ok_and(|it| !it.host().is_some_and(is_numeric))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amazon_has_two_domains() {
        assert_eq!(amazon_endpoint("eu-west-1"), "https://s3.eu-west-1.amazonaws.com");
        assert_eq!(amazon_endpoint("cn-north-1"), "https://s3.cn-north-1.amazonaws.com.cn");
    }
}
