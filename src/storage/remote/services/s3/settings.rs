//! The settings of the `aws` command: its variables, and the profiles in its two files.

use std::collections::HashMap;
use std::fs::File;
use std::path::PathBuf;

use crate::error::{Error, Kind, Result};
use crate::storage::options::variable;
use crate::storage::remote::services::ini::{self, Section};
use crate::text::{nearest, quoted};

#[derive(Clone)]
pub(super) struct Files {
    config: Option<PathBuf>,
    credentials: Option<PathBuf>,
}

impl Files {
    fn from_environment() -> Self {
        Self {
            config: file_of("AWS_CONFIG_FILE", "~/.aws/config"),
            credentials: file_of("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
        }
    }

    /// Leaves out the files that cannot be opened, as happens under `sudo` or in a container.
    fn readable(self) -> Self {
        let if_readable = |file: Option<PathBuf>| file.filter(|it| File::open(it).is_ok());
        Self { config: if_readable(self.config), credentials: if_readable(self.credentials) }
    }

    pub fn read(&self) -> Result<Sections> {
        let mut all = Sections::default();
        for (title, section) in ini::read(self.config.as_deref())? {
            let words = shell_words::split(&title).unwrap_or_default();
            let (group, name) = match &words[..] {
                [name] if title == "default" => (&mut all.profiles, name),
                [kind, name] if kind == "profile" => (&mut all.profiles, name),
                [kind, name] if kind == "sso-session" => (&mut all.sso_sessions, name),
                [kind, name] if kind == "services" => (&mut all.services, name),
                _ => continue,
            };
            group.insert(name.clone(), section);
        }
        all.credentials = ini::read(self.credentials.as_deref())?;
        for (name, section) in &all.credentials {
            all.profiles.entry(name.clone()).or_default().extend(section.clone());
        }
        Ok(all)
    }
}

/// The file that a variable names, with `~` and `$NAME` expanded. An empty variable means none.
pub(super) fn file_of(variable: &str, default: &str) -> Option<PathBuf> {
    let text = std::env::var(variable).unwrap_or_else(|_| default.to_owned());
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    let expanded =
        shellexpand::full_with_context_no_errors(&text, home, |it| std::env::var(it).ok());
    std::path::absolute(&*expanded).ok()
}

/// What the files hold, by name.
#[derive(Default)]
pub(super) struct Sections {
    /// The profiles of both files, merged. The credentials file takes precedence.
    pub profiles: HashMap<String, Section>,
    /// The sections of the credentials file alone.
    pub credentials: ini::Sections,
    pub sso_sessions: HashMap<String, Section>,
    services: HashMap<String, Section>,
}

impl Sections {
    /// Looks up a profile. `named_by` is the setting that named it, for the error.
    pub fn profile(&self, name: &str, named_by: &str) -> Result<&Section> {
        self.profiles.get(name).ok_or_else(|| {
            let message =
                format!("{named_by} names the profile {}, which does not exist", quoted(name));
            Error::new(Kind::Os(libc::EACCES), message)
                .with_hint("`aws configure list-profiles` shows those that do")
                .with_nearest(&nearest(name, self.profiles.keys().map(String::as_str)))
        })
    }
}

pub(super) struct Settings {
    pub files: Files,
    pub sections: Sections,
    /// The name of the profile in use.
    pub name: String,
    /// Whether an environment variable selected the profile.
    pub is_chosen: bool,
    pub profile: Section,
}

impl Settings {
    pub fn load(is_anonymous: bool) -> Result<Self> {
        let mut files = Files::from_environment();
        // Skip unreadable files only when they cannot affect which identity is used.
        if is_anonymous || variable("AWS_ACCESS_KEY_ID").is_some() {
            files = files.readable();
        }
        let sections = files.read()?;
        let mut choosers = ["AWS_DEFAULT_PROFILE", "AWS_PROFILE"].into_iter();
        let chosen = choosers.find_map(|chooser| Some((std::env::var(chooser).ok()?, chooser)));
        let profile = match &chosen {
            Some((name, chooser)) => sections.profile(name, chooser)?.clone(),
            None => sections.profiles.get("default").cloned().unwrap_or_default(),
        };
        let is_chosen = chosen.is_some();
        let name = chosen.map_or("default".to_owned(), |(name, _)| name);
        Ok(Self { files, sections, name, is_chosen, profile })
    }

    /// The variable `AWS_KEY`, or else the profile's `key`.
    pub fn get(&self, key: &str) -> Option<String> {
        variable(&format!("AWS_{}", key.to_uppercase())).or_else(|| self.of_profile(key))
    }

    pub fn of_profile(&self, key: &str) -> Option<String> {
        self.profile.get(key).filter(|value| !value.is_empty()).cloned()
    }

    pub fn region(&self) -> Option<String> {
        variable("AWS_REGION")
            .or_else(|| variable("AWS_DEFAULT_REGION"))
            .or_else(|| self.of_profile("region"))
    }

    pub fn addressing_style(&self) -> Option<String> {
        nested(&self.profile, "s3", "addressing_style")
            .or_else(|| self.of_profile("addressing_style"))
    }

    /// The address of a service, if that is not Amazon's own.
    pub fn endpoint(&self, service: &str) -> Option<String> {
        let ignores = self.get("ignore_configured_endpoint_urls");
        if ignores.is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            return None;
        }
        let services = self.profile.get("services").and_then(|it| self.sections.services.get(it));
        variable(&format!("AWS_ENDPOINT_URL_{}", service.to_uppercase()))
            .or_else(|| variable("AWS_ENDPOINT_URL"))
            .or_else(|| nested(services?, service, "endpoint_url"))
            .or_else(|| self.of_profile("endpoint_url"))
    }
}

/// A setting that is indented below `group =`.
fn nested(section: &Section, group: &str, key: &str) -> Option<String> {
    let mut pairs = section.get(group)?.lines().filter_map(|line| line.split_once('='));
    let (_, value) = pairs.rfind(|(name, _)| name.trim() == key)?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The domain of Amazon's own services in a region.
pub(super) fn domain(region: &str) -> &'static str {
    if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" }
}
