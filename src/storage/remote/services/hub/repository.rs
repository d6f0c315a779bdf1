//! A branch of the Hub as something to commit to.

use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Method, Uri};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::api::{Api, LOG_IN};
use super::commit::{Commit, Finder};
use super::lfs::{LargeFile, Transfer};
use super::name::Name;
use super::settings::{self, Token};
use crate::error::{Error, Kind, Result};
use crate::storage::per_process::unique_name;
use crate::storage::remote::address;
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::payload::Payload;
use crate::storage::remote::reply::{overtaken, unusable};
use crate::storage::remote::retry::RetryPolicy;
use crate::storage::remote::service::Stored;
use crate::storage::url::Url;

const JSON: &str = "application/json";
/// How many files the Hub is asked about at a time.
const BATCH: usize = 256;

pub(crate) struct Repository {
    api: Api,
    /// The branch's commit when it was first seen, or `None` if there was no repository.
    seen: OnceLock<Option<Commit>>,
    /// The first commit of a repository that this run has made.
    created: OnceLock<Commit>,
}

/// A file of a commit.
#[derive(Serialize, Deserialize)]
pub(crate) enum Addition {
    /// One that Git itself stores, in Base64.
    Regular(String),
    /// One that has been uploaded.
    Large(LargeFile),
}

impl Addition {
    pub fn regular(bytes: &[u8]) -> Self {
        Self::Regular(BASE64_STANDARD.encode(bytes))
    }
}

impl Repository {
    pub(in crate::storage::remote) fn open(url: &Url<'_>) -> Result<Self> {
        if settings::is_offline() {
            return Err(Error::usage("HF_HUB_OFFLINE is set").with_hint("unset it to upload"));
        }
        let name = Name::of_source(&format!("{}/{}", url.host, url.path))?;
        if !name.id.contains('/') {
            return Err(Error::usage("it names no owner").with_hint("write hf://ORG/NAME"));
        }
        let token = url.login.map_or_else(Token::find, |it| Token::of_login(it).map(Some))?;
        let token = token.ok_or_else(|| unusable("that needs a token").with_hint(LOG_IN))?;
        let api = Api {
            client: Client::new(None)?,
            endpoint: settings::endpoint()?,
            name,
            token: Some(token),
        };
        Ok(Self { api, seen: OnceLock::new(), created: OnceLock::new() })
    }

    pub(in crate::storage::remote) fn root_and_path(&self) -> (String, String) {
        (self.api.name.branch(), self.api.name.path.clone())
    }

    pub fn retries(&self) -> &RetryPolicy {
        &self.api.client.retry_policy
    }

    fn latest(&self) -> Result<Commit> {
        Finder { api: &self.api, cache: None, downloads: None }.ask()
    }

    fn seen(&self) -> Result<Option<&Commit>> {
        if let Some(seen) = self.seen.get() {
            return Ok(seen.as_ref());
        }
        let found = match self.latest() {
            Err(error)
                if error.kind == Kind::Os(libc::ENOENT) && self.api.name.revision == "main" =>
            {
                None
            }
            Err(error) if error.kind == Kind::Os(libc::ENOENT) => {
                return Err(
                    error.and_hint("safetfs makes no branch: `hf repos branch create` does")
                );
            }
            found => Some(found?),
        };
        Ok(self.seen.get_or_init(|| found).as_ref())
    }

    pub(in crate::storage::remote) fn files(
        &self,
    ) -> Result<impl Iterator<Item = (String, Stored)>> {
        Ok(self.seen()?.into_iter().flat_map(|commit| {
            commit.files.iter().map(|(key, file)| {
                (key.clone(), Stored { size: file.size, tag: commit.tag_of(file).to_owned() })
            })
        }))
    }

    pub(in crate::storage::remote) fn read(&self, key: &str) -> Result<Vec<u8>> {
        let commit = self.seen()?.ok_or(Error::errno(libc::ENOENT))?;
        let address = address::parse(&self.api.file_address(&commit.id, key))?;
        self.api.client.retry_policy.retry(|| {
            let reply = self.api.send(client::request(Method::GET, address.clone(), None))?;
            if reply.status().is_success() {
                reply.into_bytes()
            } else {
                Err(self.api.refusal(reply))
            }
        })
    }

    /// Makes the repository, as a private one, unless it was there.
    pub fn create_if_missing(&self) -> Result<()> {
        if self.seen()?.is_some() {
            return Ok(());
        }
        let Name { kind, id, .. } = &self.api.name;
        let (organization, name) = id.split_once('/').unwrap_or_default();
        let kind = kind.trim_end_matches('s');
        let request = json!({
            "name": name, "organization": organization, "type": kind, "visibility": "private",
        });
        let address = address::parse(&format!("{}/api/repos/create", self.api.endpoint))?;
        match self.api.post(&address, JSON, request.to_string().as_bytes()) {
            Err(error) if error.kind != Kind::Os(libc::EEXIST) => return Err(error),
            _ => {}
        }
        let first = self.latest()?;
        if first.files.keys().any(|key| key != ".gitattributes") {
            return Err(overtaken());
        }
        let (about, _): (Value, _) = self.api.document(&self.address_on_branch("revision")?)?;
        if about["private"] != true {
            return Err(Error::invalid(
                "the new repository is public, though a private one was asked for",
            )
            .with_hint(
                "make it private on the Hub; the same command then uploads to it as it is",
            ));
        }
        self.created.get_or_init(|| first);
        Ok(())
    }

    /// Fails if the Hub would refuse a commit with this `README.md`.
    pub fn check_card(&self, text: &str) -> Result<()> {
        let request =
            json!({"content": text, "repoType": self.api.name.kind.trim_end_matches('s')});
        let address = address::parse(&format!("{}/api/validate-yaml", self.api.endpoint))?;
        match self.api.post(&address, JSON, request.to_string().as_bytes()) {
            Err(error) if error.kind == Kind::Invalid => Err(error.during("README.md")),
            // A mirror may lack this check. The commit has the last word.
            _ => Ok(()),
        }
    }

    fn address_on_branch(&self, action: &str) -> Result<Uri> {
        self.api.address_of(&format!("{action}/{}", address::encode(&self.api.name.revision)))
    }

    /// Which files the Hub stores outside Git, given each one's key, size and first 512 bytes. It
    /// fails without the permission to write.
    pub fn are_large(&self, files: &[(&str, u64, Vec<u8>)]) -> Result<Vec<bool>> {
        let address = self.address_on_branch("preupload")?;
        let mut are_large = Vec::new();
        for batch in files.chunks(BATCH) {
            let asked = batch.iter().map(|(key, size, sample)| {
                json!({"path": key, "size": size, "sample": BASE64_STANDARD.encode(sample)})
            });
            let request = json!({"files": asked.collect::<Vec<_>>()}).to_string();
            let reply = self.api.post(&address, JSON, request.as_bytes())?;
            let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
            for (key, size, _) in batch {
                let mut answers = reply["files"].as_array().into_iter().flatten();
                let answer =
                    answers.find(|it| it["path"] == *key).ok_or_else(|| self.api.unreadable())?;
                are_large.push(*size > 0 && answer["uploadMode"] == "lfs");
            }
        }
        Ok(are_large)
    }

    /// Asks where to send a file. `None` if the Hub has it already.
    pub fn transfer(&self, file: &LargeFile) -> Result<Option<Transfer>> {
        Transfer::begin(&self.api, file)
    }

    pub fn send_part(
        &self,
        transfer: &Transfer,
        number: usize,
        payload: &Payload<'_>,
    ) -> Result<String> {
        transfer.send_part(&self.api, number, payload)
    }

    pub fn finish(&self, transfer: &Transfer, parts: &[String]) -> Result<()> {
        transfer.finish(&self.api, parts)
    }

    /// Makes one commit, unless the branch has moved since it was first seen.
    pub fn commit(&self, added: &[(&str, Addition)], removed: &[String]) -> Result<()> {
        let parent = self.seen()?.or(self.created.get()).ok_or(Error::errno(libc::ENOENT))?;
        let name = unique_name();
        let header = json!({
            "summary": "Upload with safetfs",
            "description": format!("Upload {name}"),
            "parentCommit": parent.id,
        });
        let additions = added.iter().map(|(path, file)| match file {
            Addition::Regular(content) => {
                ("file", json!({"path": path, "content": content, "encoding": "base64"}))
            }
            Addition::Large(LargeFile { oid, size }) => {
                ("lfsFile", json!({"path": path, "algo": "sha256", "oid": oid, "size": size}))
            }
        });
        let removals = removed.iter().map(|path| ("deletedFile", json!({"path": path})));
        let lines = [("header", header)].into_iter().chain(additions).chain(removals);
        let body: String = lines
            .map(|(key, value)| json!({"key": key, "value": value}).to_string() + "\n")
            .collect();
        let reply = self.api.post(
            &self.address_on_branch("commit")?,
            "application/x-ndjson",
            body.as_bytes(),
        );
        let committed = reply.and_then(|reply| {
            let reply: Value = serde_json::from_slice(&reply).unwrap_or_default();
            reply["commitOid"].as_str().map(drop).ok_or_else(|| self.api.unreadable())
        });
        // If a reply was lost, our own commit is what has moved the branch.
        committed.or_else(|error| match self.has_commit_named(&name) {
            Ok(true) => Ok(()),
            Err(_) if error.kind == Kind::Os(libc::EIO) => Err(error
                .and_hint("the Hub may have made the commit all the same: look at its history")),
            _ => Err(error),
        })
    }

    fn has_commit_named(&self, name: &str) -> Result<bool> {
        let (latest, _): (Vec<Value>, _) =
            self.api.document(&self.address_on_branch("commits")?)?;
        Ok(latest.iter().any(|it| it["message"].as_str().is_some_and(|text| text.contains(name))))
    }
}
