//! The ways in which an AWS profile gets credentials.

use std::fmt::Write as _;

use reqsign_aws_v4::{
    AssumeRoleCredentialProvider, Credential, RequestSigner, SSOCredentialProvider,
    StaticCredentialProvider,
};
use reqsign_core::Signer;
use serde::Deserialize;

use super::settings::{self, Files, Sections, Settings};
use crate::error::Result;
use crate::storage::per_process::PerProcess;
use crate::storage::remote::credentials::{Lookup, Source, or_hint, unusable};
use crate::storage::remote::retry::Attempt;
use crate::storage::remote::services::ini::Section;
use crate::text::quoted;

/// The name of a role's session, unless the profile gives one.
pub(super) const SESSION: &str = "safetfs";

/// Reads static keys through `setting`. `None` if the key id or the secret key is missing.
pub(super) fn keys(setting: impl Fn(&str) -> Option<String>) -> Option<Credential> {
    let setting = |key| setting(key).filter(|value| !value.is_empty());
    Some(Credential {
        access_key_id: setting("aws_access_key_id")?,
        secret_access_key: setting("aws_secret_access_key")?,
        session_token: setting("aws_security_token").or_else(|| setting("aws_session_token")),
        expires_in: None,
    })
}

/// A profile's keys. They are read anew each time, since some tools renew them in the file.
pub(super) fn keys_in(files: Files, name: String) -> impl Source<Credential> {
    move |_: &Lookup| {
        let all = files.read()?;
        // A key of one file does not go with a token of the other.
        let own = all.credentials.get(&name).filter(|it| it.contains_key("aws_access_key_id"));
        let section = own.or(all.profiles.get(&name));
        let found = keys(|key| section?.get(key).cloned());
        Ok(found.ok_or_else(|| unusable("it lacks aws_access_key_id or aws_secret_access_key"))?)
    }
}

pub(super) fn process(command: &str) -> Result<impl Source<Credential> + use<>> {
    const CURE: &str = "run its credential_process yourself to see why";
    let words = shell_words::split(command).unwrap_or_default();
    let (program, arguments) = words.split_first().ok_or_else(|| {
        unusable("its credential_process is empty, or has a quote that is not closed")
            .with_hint("repair it in ~/.aws/config or ~/.aws/credentials")
    })?;
    let program = program.clone();
    let arguments = arguments.to_vec();
    Ok(move |lookup: &Lookup| {
        let arguments: Vec<_> = arguments.iter().map(String::as_str).collect();
        printed_by(lookup, &program, &arguments, CURE)
    })
}

/// Gets the credentials of `aws login` from the `aws` command. Their tokens are bound to a key and
/// replaced on each use, so only that command should renew them.
pub(super) fn console_login(profile: String) -> impl Source<Credential> {
    const CURE: &str = "run `aws login` again, and keep version 2 of the aws command on PATH";
    move |lookup: &Lookup| {
        let words =
            ["configure", "export-credentials", "--profile", &profile, "--format", "process"];
        printed_by(lookup, "aws", &words, CURE)
    }
}

/// Runs a program and parses the credentials that it prints. Errors never quote its output, which
/// may hold a secret.
fn printed_by(
    lookup: &Lookup,
    program: &str,
    arguments: &[&str],
    cure: &str,
) -> Attempt<Credential> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct ProcessCredentials {
        version: u32,
        access_key_id: String,
        secret_access_key: String,
        session_token: Option<String>,
        expiration: Option<String>,
    }

    let failed = |fault: String| unusable(format!("{} {fault}", quoted(program))).with_hint(cure);
    let output = lookup.run(program, arguments).map_err(|error| or_hint(error, cure))?;
    if !output.success() {
        return Err(failed(format!("failed with status {}", output.status)).into());
    }
    let printed = serde_json::from_slice::<ProcessCredentials>(&output.stdout).ok();
    let printed = printed.filter(|printed| printed.version == 1);
    let printed =
        printed.ok_or_else(|| failed("did not print keys as JSON of version 1".into()))?;
    Ok(Credential {
        access_key_id: printed.access_key_id,
        secret_access_key: printed.secret_access_key,
        session_token: printed.session_token.filter(|token| !token.is_empty()),
        expires_in: printed.expiration.and_then(|text| text.parse().ok()),
    })
}

/// A profile's SSO credentials. reqsign reads these settings only from a file, and misparses some
/// files, so it is given a minimal generated one.
pub(super) fn single_sign_on(profile: &Section, all: &Sections) -> impl Source<Credential> + use<> {
    let mut config = String::new();
    let mut add = |title: &str, section: &Section| {
        let _ = writeln!(config, "[{title}]");
        for (key, value) in section.iter().filter(|(key, _)| key.starts_with("sso_")) {
            let _ = writeln!(config, "{key} = {}", value.replace('\n', " "));
        }
    };
    add("default", profile);
    let session = profile.get("sso_session").and_then(|name| all.sso_sessions.get_key_value(name));
    if let Some((name, section)) = session {
        add(&format!("sso-session {name}"), section);
    }
    // The provider caches its refreshed token behind a lock, so each process needs its own.
    let provider = PerProcess::<SSOCredentialProvider>::new();
    move |lookup: &Lookup| {
        let provider = provider.get().clone().with_profile("default");
        lookup.with_file("AWS_CONFIG_FILE", config.clone()).ask(&provider)
    }
}

/// The AWS Security Token Service, which grants roles.
pub(super) struct Sts {
    region: Option<String>,
    pub endpoint: String,
}

impl Sts {
    pub fn of(settings: &Settings) -> Self {
        let region = settings.region();
        let endpoint = settings.endpoint("sts").unwrap_or_else(|| match &region {
            Some(region) => format!("https://sts.{region}.{}", settings::domain(region)),
            None => "https://sts.amazonaws.com".to_owned(),
        });
        Self { region, endpoint }
    }
}

pub(super) struct Role {
    profile: Section,
    sts: Sts,
}

impl Role {
    pub fn of(profile: &Section, sts: Sts) -> Self {
        Self { profile: profile.clone(), sts }
    }

    pub fn assume(&self, lookup: &Lookup, source: &Credential) -> Attempt<Credential> {
        let setting = |key| self.profile.get(key).cloned();
        let region = self.sts.region.as_deref().unwrap_or("us-east-1");
        let mut keys =
            StaticCredentialProvider::new(&source.access_key_id, &source.secret_access_key);
        if let Some(token) = &source.session_token {
            keys = keys.with_session_token(token);
        }
        let signer = Signer::new(lookup.context(), keys, RequestSigner::new("sts", region));
        let mut provider =
            AssumeRoleCredentialProvider::new(setting("role_arn").unwrap_or_default(), signer)
                .with_role_session_name(setting("role_session_name").unwrap_or(SESSION.into()))
                .with_region(region.to_owned())
                .with_sts_endpoint(&self.sts.endpoint);
        if let Some(id) = setting("external_id") {
            provider = provider.with_external_id(id);
        }
        if let Some(seconds) = setting("duration_seconds").and_then(|text| text.parse().ok()) {
            provider = provider.with_duration_seconds(seconds);
        }
        lookup.ask(&provider)
    }
}
