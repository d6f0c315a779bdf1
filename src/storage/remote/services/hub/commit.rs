//! Finding the commit that a revision means, and its files, with or without a network.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::api::Api;
use super::settings::{self, Downloads};
use crate::error::{Error, Kind, Result};
use crate::storage::cache::{self, Cache};
use crate::storage::remote::address;
use crate::storage::remote::reply::failure;
use crate::storage::remote::service::{check_listed, seconds_of};
use crate::storage::traffic;

/// A commit and its list of files. It is serialized into the cache.
#[derive(Serialize, Deserialize)]
pub(super) struct Commit {
    pub id: String,
    /// The commit's time, in seconds since 1970.
    pub modified: i64,
    pub files: BTreeMap<String, File>,
}

impl Commit {
    /// What tells this version of a file from any other.
    pub fn tag_of<'a>(&'a self, file: &'a File) -> &'a str {
        file.digest.as_ref().unwrap_or(&self.id)
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct File {
    pub size: u64,
    /// The content hash, by which `huggingface_hub` names its downloads. Some mirrors give none.
    pub digest: Option<String>,
    /// Whether it is stored outside Git, behind a redirect.
    pub is_large: bool,
}

pub(super) fn is_digest(text: &str) -> bool {
    [40, 64].contains(&text.len()) && text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

pub(super) struct Finder<'a> {
    pub api: &'a Api,
    pub cache: Option<&'a Cache>,
    pub downloads: Option<&'a Downloads>,
}

impl Finder<'_> {
    pub fn offline(&self) -> Result<Commit> {
        self.last_seen().ok_or_else(|| {
            Error::new(Kind::Os(libc::ENOENT), "it is not in the cache, and HF_HUB_OFFLINE is set")
                .with_hint("unset HF_HUB_OFFLINE to fetch it")
        })
    }

    /// Asks the Hub for the revision's commit. If the Hub is unreachable, uses the last one seen.
    pub fn online(&self) -> Result<Commit> {
        self.ask().or_else(|error| {
            let is_unreachable = self.api.client.retry_policy.has_given_up();
            let commit = is_unreachable.then(|| self.last_seen()).flatten().ok_or(error.clone())?;
            let id = &self.api.name.id;
            traffic::notice(&format!("using {id} as it was cached, at {}: {error}", commit.id));
            Ok(commit)
        })
    }

    pub fn ask(&self) -> Result<Commit> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Revision {
            sha: String,
            last_modified: Option<String>,
        }

        let revision = &self.api.name.revision;
        let address = self.api.address_of(&format!("revision/{}", address::encode(revision)))?;
        let (Revision { sha: id, last_modified }, _) = self.api.document(&address)?;
        if !is_digest(&id) {
            return Err(failure("the Hub named no commit for it").with_hint("check HF_ENDPOINT"));
        }
        let commit = if let Some(known) = self.recall(&id) {
            known
        } else {
            let time = last_modified.and_then(|text| humantime::parse_rfc3339_weak(&text).ok());
            let commit = Commit { files: self.files_of(&id)?, id, modified: seconds_of(time) };
            self.remember("files", &commit.id, &serde_json::json!(commit).to_string());
            commit
        };
        self.remember("commit", revision, &commit.id);
        Ok(commit)
    }

    fn files_of(&self, commit: &str) -> Result<BTreeMap<String, File>> {
        #[derive(Deserialize)]
        struct Listed {
            r#type: String,
            path: String,
            #[serde(default)]
            size: u64,
            oid: Option<String>,
            lfs: Option<LfsInfo>,
        }
        #[derive(Deserialize)]
        struct LfsInfo {
            oid: Option<String>,
        }

        let mut files = BTreeMap::new();
        let mut pages = 0;
        let mut next = Some(self.api.address_of(&format!("tree/{commit}?recursive=true"))?);
        while let Some(address) = next {
            let page: Vec<Listed>;
            (page, next) = self.api.document(&address)?;
            for Listed { path, size, oid, lfs, .. } in
                page.into_iter().filter(|it| it.r#type == "file")
            {
                let is_large = lfs.is_some();
                let digest = lfs.map_or(oid, |large| large.oid).filter(|oid| is_digest(oid));
                files.insert(path, File { size: size.min(i64::MAX as u64), digest, is_large });
            }
            pages += 1;
            check_listed(files.len(), pages)
                .map_err(|error| error.with_hint("fetch what you need with `hf download`"))?;
        }
        Ok(files)
    }

    fn key(&self, what: &str, of: &str) -> String {
        cache::key_of(&[&self.api.endpoint, &self.api.name.page(), what, of])
    }

    fn remember(&self, what: &str, of: &str, text: &str) {
        self.cache.inspect(|cache| cache.remember(&self.key(what, of), text));
    }

    fn recall(&self, commit: &str) -> Option<Commit> {
        serde_json::from_str(&self.cache?.recall(&self.key("files", commit))?.0).ok()
    }

    /// The revision's commit as last cached, by us or by `huggingface_hub`, whichever is newer.
    fn last_seen(&self) -> Option<Commit> {
        let revision = &self.api.name.revision;
        let ours = self.cache.and_then(|cache| cache.recall(&self.key("commit", revision)));
        let theirs = self.downloads.and_then(|downloads| downloads.commit_of(revision));
        let mut seen: Vec<_> = ours.into_iter().chain(theirs).collect();
        seen.sort_by_key(|(_, since)| std::cmp::Reverse(*since));
        let ids = [revision.clone()].into_iter().chain(seen.into_iter().map(|(id, _)| id));
        ids.filter(|id| is_digest(id))
            .find_map(|id| self.recall(&id).or_else(|| self.downloaded(id)))
    }

    /// Builds a commit from a `huggingface_hub` snapshot. It lists only the downloaded files.
    fn downloaded(&self, id: String) -> Option<Commit> {
        let snapshot = self.downloads?.snapshot(&id);
        let describe = |(key, path): (String, std::path::PathBuf)| {
            let blob = path.read_link().ok();
            let digest = blob.and_then(|blob| Some(blob.file_name()?.to_str()?.to_owned()));
            let digest = digest.filter(|digest| is_digest(digest));
            let is_large = digest.as_ref().is_some_and(|digest| digest.len() == 64);
            Some((key, File { size: path.metadata().ok()?.len(), digest, is_large }))
        };
        let modified = seconds_of(snapshot.metadata().ok()?.modified().ok());
        let files = settings::files_in(&snapshot).into_iter().filter_map(describe).collect();
        Some(Commit { id, modified, files })
    }
}
