//! Choosing whose credentials S3 gets, in botocore's order.

use std::sync::Arc;

use reqsign_aws_v4::{
    AssumeRoleWithWebIdentityCredentialProvider, Credential, ECSCredentialProvider,
    IMDSv2CredentialProvider,
};

use super::LOG_IN;
use super::settings::{Settings, file_of};
use super::sources::{self, Role, Sts};
use crate::error::{Error, Result};
use crate::storage::options::{is_switched_on, path_variable, variable};
use crate::storage::remote::client::Client;
use crate::storage::remote::credentials::{Credentials, Lookup, Source, unusable};
use crate::storage::remote::services::ini::{self, Section};
use crate::text::{quoted, shown};

type Chosen = Box<dyn Source<Credential>>;

/// Finds the AWS credentials. `None` if none are configured and the machine has no role.
pub(super) fn find(
    settings: &Settings,
    client: &Arc<Client>,
) -> Result<Option<Credentials<Credential>>> {
    let configured =
        |name: &str, cure, source| Credentials::configured(client, name, cure, source).map(Some);
    let profile = format!("the AWS profile {}", quoted(&settings.name));
    let in_profile = |error: Error| error.during(&profile);
    if let Some(source) = of_variables()? {
        return configured("AWS_ACCESS_KEY_ID", LOG_IN, source);
    }
    if !assumes_role(&settings.profile)
        && let Some(source) = web_identity(settings, |key| settings.get(key))?
    {
        let cure = "check its token file (AWS_WEB_IDENTITY_TOKEN_FILE) and its role (AWS_ROLE_ARN)";
        return configured("the web identity", cure, source);
    }
    if let Some(source) = of_profile(settings, &settings.name, &[]).map_err(in_profile)? {
        return configured(&profile, LOG_IN, source);
    }
    check_no_legacy_keys()?;
    if let Some(source) = of_container() {
        return configured("the container's role", "check the AWS_CONTAINER_ variables", source);
    }
    let found = match of_machine(settings) {
        Some(source) => Credentials::of_machine(client, source)?,
        None => None,
    };
    if found.is_none() && settings.is_chosen {
        return Err(unusable(format!("{profile} gives no credentials")).with_hint(LOG_IN));
    }
    Ok(found)
}

fn of_variables() -> Result<Option<Chosen>> {
    if variable("AWS_ACCESS_KEY_ID").is_none() {
        return Ok(None);
    }
    let keys = sources::keys(|key| variable(&key.to_uppercase())).ok_or_else(|| {
        unusable("AWS_ACCESS_KEY_ID is set, but AWS_SECRET_ACCESS_KEY is not")
            .with_hint("set both or neither")
    })?;
    Ok(Some(Box::new(move |_: &Lookup| Ok(keys.clone()))))
}

/// Fails if a legacy boto file has keys. botocore would prefer them to the container's or machine's
/// role, so ignoring them would change the identity.
fn check_no_legacy_keys() -> Result<()> {
    let mut files =
        vec![file_of("BOTO_CONFIG", "/etc/boto.cfg"), file_of("BOTO_CONFIG", "~/.boto")];
    files.retain(|file| {
        let sections = ini::read(file.as_deref()).unwrap_or_default();
        sections.get("Credentials").is_some_and(|it| it.contains_key("aws_access_key_id"))
    });
    files.push(file_of("AWS_CREDENTIAL_FILE", ""));
    let Some(file) = files.into_iter().flatten().next() else { return Ok(()) };
    Err(unusable(format!("{} has AWS keys in a form that safetfs does not read", shown(&file)))
        .with_hint("put them in ~/.aws/credentials with `aws configure`, or give --anonymous"))
}

fn assumes_role(profile: &Section) -> bool {
    profile.contains_key("role_arn") && !profile.contains_key("web_identity_token_file")
}

/// The credential source of the profile `name`. `roles` is the chain of profiles that led here
/// through `source_profile`. If there are any, the caller has checked that `name` exists.
fn of_profile(settings: &Settings, name: &str, roles: &[&str]) -> Result<Option<Chosen>> {
    let Some(profile) = settings.sections.profiles.get(name) else { return Ok(None) };
    let has = |key| profile.contains_key(key);
    // A profile with keys may be the source of its own role.
    let lends_keys = !roles.is_empty() && has("aws_access_key_id");
    if assumes_role(profile) && !lends_keys {
        return role(settings, name, profile, roles).map(Some);
    }
    if let Some(source) = web_identity(settings, |key| profile.get(key).cloned())? {
        return Ok(Some(source));
    }
    let keys = || Box::new(sources::keys_in(settings.files.clone(), name.to_owned()));
    let own = settings.sections.credentials.get(name);
    Ok(Some(if has("sso_account_id") || has("sso_role_name") {
        Box::new(sources::single_sign_on(profile, &settings.sections))
    } else if own.is_some_and(|section| section.contains_key("aws_access_key_id")) {
        keys()
    } else if has("login_session") {
        Box::new(sources::console_login(name.to_owned()))
    } else if let Some(command) = profile.get("credential_process") {
        Box::new(sources::process(command)?)
    } else if has("aws_access_key_id") {
        keys()
    } else {
        return Ok(None);
    }))
}

fn role(settings: &Settings, name: &str, profile: &Section, roles: &[&str]) -> Result<Chosen> {
    let faulty = |fault: String| unusable(fault).with_hint("repair the role in ~/.aws/config");
    if roles.contains(&name) {
        return Err(faulty(format!("source_profile leads back to {}", quoted(name))));
    }
    if profile.contains_key("mfa_serial") {
        return Err(unusable("its role has an mfa_serial, and safetfs cannot ask for a code")
            .with_hint("first run: eval \"$(aws configure export-credentials --format env)\""));
    }
    let (lender, source) = match (profile.get("source_profile"), profile.get("credential_source")) {
        (Some(lender), None) => {
            settings.sections.profile(lender, "source_profile")?;
            (lender, of_profile(settings, lender, &[roles, &[name]].concat())?)
        }
        (None, Some(lender)) => match &*lender.to_lowercase() {
            "environment" => (lender, of_variables()?),
            "ecscontainer" => (lender, of_container()),
            "ec2instancemetadata" => (lender, of_machine(settings)),
            _ => (lender, None),
        },
        _ => return Err(faulty("a role needs either source_profile or credential_source".into())),
    };
    let source = source.ok_or_else(|| {
        faulty(format!("{}, the source of its role, has no credentials", quoted(lender)))
    })?;
    let role = Role::of(profile, Sts::of(settings));
    Ok(Box::new(move |lookup: &Lookup| role.assume(lookup, &source(lookup)?)))
}

fn web_identity(
    settings: &Settings,
    setting: impl Fn(&str) -> Option<String>,
) -> Result<Option<Chosen>> {
    let file = setting("web_identity_token_file").filter(|file| !file.is_empty());
    let Some(file) = file else { return Ok(None) };
    let role = setting("role_arn").ok_or_else(|| {
        unusable("a web identity has a token file but no role")
            .with_hint("set AWS_ROLE_ARN, or role_arn in the profile")
    })?;
    let provider = AssumeRoleWithWebIdentityCredentialProvider::with_config(role, file.into())
        .with_role_session_name(setting("role_session_name").unwrap_or(sources::SESSION.into()))
        .with_sts_endpoint(Sts::of(settings).endpoint);
    Ok(Some(Box::new(move |lookup: &Lookup| lookup.ask(&provider))))
}

fn of_container() -> Option<Chosen> {
    let mut provider = match variable("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI") {
        Some(path) => ECSCredentialProvider::new().with_relative_uri(path),
        None => ECSCredentialProvider::new()
            .with_endpoint(variable("AWS_CONTAINER_CREDENTIALS_FULL_URI")?),
    };
    if let Some(file) = path_variable("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE") {
        provider = provider.with_auth_token_file(file.to_string_lossy());
    }
    Some(Box::new(move |lookup: &Lookup| lookup.ask(&provider)))
}

fn of_machine(settings: &Settings) -> Option<Chosen> {
    if is_switched_on("AWS_EC2_METADATA_DISABLED") {
        return None;
    }
    let endpoint = settings.get("ec2_metadata_service_endpoint");
    // Build a provider each time: it has a lock, which a forked child must not inherit.
    Some(Box::new(move |lookup: &Lookup| {
        let provider = IMDSv2CredentialProvider::new();
        lookup.ask(&match &endpoint {
            Some(endpoint) => provider.with_endpoint(endpoint.trim_end_matches('/')),
            None => provider,
        })
    }))
}
