//! A repository of the Hugging Face Hub, at one commit.

mod api;
mod commit;
mod lfs;
mod name;
mod repository;
mod settings;

use std::collections::HashMap;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use http::{Method, Request, Uri};

use self::api::Api;
use self::commit::{Commit, File, Finder, is_digest};
pub(crate) use self::lfs::{LargeFile, Transfer};
use self::name::Name;
pub(crate) use self::repository::{Addition, Repository};
use self::settings::{Downloads, Token};
use crate::error::{Error, Kind, Result};
use crate::storage::cache::Cache;
use crate::storage::options::RemoteOptions;
use crate::storage::per_process::{PerProcess, lock};
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::reply::{Reply, failure};
use crate::storage::remote::retry::{Attempt, AttemptError};
use crate::storage::remote::service::{Listing, ObjectInfo, Service, Validator};
use crate::storage::remote::shared::Shared;
use crate::storage::remote::{address, ranges};
use crate::storage::url::Url;

const HOSTS: [&str; 3] = ["huggingface.co", "www.huggingface.co", "hf.co"];

pub(in crate::storage::remote) struct Hub {
    api: Api,
    commit: Commit,
    downloads: Option<Downloads>,
    is_offline: bool,
    /// Redirect targets by file key. The Hub is rate-limited, so each is reused until it expires.
    targets: PerProcess<Mutex<HashMap<String, Arc<Shared<RedirectTarget>>>>>,
}

/// Where a file's bytes are, after the Hub's redirects.
struct RedirectTarget {
    address: Uri,
    /// The first entity tag that this address returned. It comes from the storage backend, so no
    /// listing has it.
    tag: OnceLock<String>,
}

/// The path within the Hub, if `url` is one of its pages or files.
fn path_on_hub<'a>(url: &Url<'a>) -> Option<&'a str> {
    if HOSTS.contains(&&*url.host.to_ascii_lowercase()) {
        return Some(url.path);
    }
    let endpoint = settings::endpoint().ok()?;
    let whole = url.without_secrets();
    let rest = whole.strip_prefix(&endpoint)?.strip_prefix('/')?;
    // A mirror's host may serve other files too.
    url.path
        .get(url.path.len().checked_sub(rest.len())?..)
        .filter(|path| Name::of_page(path).is_ok())
}

pub(in crate::storage::remote) fn is_on_hub(url: &Url<'_>) -> bool {
    path_on_hub(url).is_some()
}

impl Hub {
    /// Opens the repository, and returns it with the key of the path that `url` names.
    pub fn open(
        url: &Url<'_>,
        options: &RemoteOptions,
        cache: Option<&Cache>,
    ) -> Result<(Self, String)> {
        let name = match path_on_hub(url).filter(|_| url.scheme != "hf") {
            Some(path) => Name::of_page(path)?,
            None => Name::of_source(&format!("{}/{}", url.host, url.path))?,
        };
        // A token in an address of the Hub itself is not for a mirror.
        let endpoint = settings::endpoint()?;
        let is_for_endpoint =
            url.scheme == "hf" || url.without_secrets().starts_with(&format!("{endpoint}/"));
        let token = match url.login.filter(|_| is_for_endpoint) {
            Some(login) => Some(Token::of_login(login)?),
            None if options.is_anonymous() => None,
            None => Token::find()?,
        };
        let key = name.path.clone();
        let downloads = Downloads::of(&name);
        let api = Api { client: Client::new(None)?, endpoint, name, token };
        let finder = Finder { api: &api, cache, downloads: downloads.as_ref() };
        let is_offline = settings::is_offline();
        let commit = if is_offline { finder.offline()? } else { finder.online()? };
        Ok((Self { api, commit, downloads, is_offline, targets: PerProcess::new() }, key))
    }

    /// The `hf://` URL of the repository, pinned to this commit.
    pub fn root(&self) -> String {
        format!("hf://{}@{}", self.api.name.page(), self.commit.id)
    }

    /// Fails if the Hub says that a reply is for another version than the one in the address.
    fn check_version(&self, reply: &Reply, file: &File) -> Result<()> {
        let digest = reply.tag("x-linked-etag").filter(|tag| is_digest(tag));
        let is_other = reply.header("x-repo-commit").is_some_and(|id| id != self.commit.id)
            || digest.zip(file.digest.as_deref()).is_some_and(|(now, then)| now != then);
        if is_other { Err(ranges::changed()) } else { Ok(()) }
    }

    /// Follows the Hub's redirects to a file's storage URL. It sends no range, since the URL could
    /// then be signed for that range alone.
    fn resolve(&self, mut address: Uri, file: &File) -> Attempt<Uri> {
        // A repository that was renamed first redirects to its new name.
        for _ in 0..5 {
            let mut request = client::request(Method::HEAD, address.clone(), None);
            self.api.authorize(&mut request);
            let reply = self.api.client.send_once(Request::from_parts(request, ()))?;
            self.check_version(&reply, file)?;
            match reply.redirect()? {
                Some(next) if self.api.is_own(&next) && next.path().contains("/resolve/") => {
                    address = next;
                }
                Some(next) => return Ok(next),
                None if reply.status().is_success() => return Ok(address),
                None => return Err(self.api.refusal(reply)),
            }
        }
        Err(failure(format!("{} redirects in a circle", self.api.endpoint)).into())
    }

    fn target(&self, key: &str, file: &File) -> Attempt<RedirectTarget> {
        let address = address::parse(&self.url(key))?;
        let address = if file.is_large { self.resolve(address, file)? } else { address };
        Ok(RedirectTarget { address, tag: OnceLock::new() })
    }
}

impl Service for Hub {
    fn client(&self) -> &Client {
        &self.api.client
    }

    fn is_public(&self) -> bool {
        self.api.token.is_none()
    }

    fn url(&self, key: &str) -> String {
        self.api.file_address(&self.commit.id, key)
    }

    fn home(&self, key: &str) -> Option<PathBuf> {
        Some(format!("{}/{key}", self.api.name.branch()).into())
    }

    // A file that is known by its digest is cached once, for all commits and repositories.
    fn identity(&self, key: &str) -> String {
        let has_digest = self.commit.files.get(key).is_some_and(|file| file.digest.is_some());
        if has_digest { self.api.endpoint.clone() } else { self.url(key) }
    }

    fn get(&self, key: &str, range: &Range<u64>) -> Attempt<Reply> {
        if self.is_offline {
            return Err(failure("that part of it is not in the cache, and HF_HUB_OFFLINE is set")
                .with_hint("unset HF_HUB_OFFLINE to fetch it")
                .into());
        }
        let file = self.commit.files.get(key).ok_or(Error::errno(libc::ENOENT))?;
        let slot = lock(self.targets.get()).entry(key.to_owned()).or_default().clone();
        let (target, is_new) = slot.get(|_| true, |_| self.target(key, file))?;
        let reply =
            self.api.send(client::request(Method::GET, target.address.clone(), Some(range)))?;
        if reply.status().is_success() || reply.status() == 416 {
            self.check_version(&reply, file)?;
            let tag = reply.tag("etag").filter(|_| reply.status() == 206);
            if tag.is_some_and(|tag| target.tag.get_or_init(|| tag.to_owned()) != tag) {
                return Err(ranges::changed().into());
            }
            return Ok(reply);
        }
        let is_own = self.api.is_own(&reply.address);
        let refusal = if is_own { self.api.refusal(reply) } else { reply.refusal() };
        if is_own && is_new {
            return Err(refusal);
        }
        // The address has probably expired.
        Err(match refusal {
            AttemptError::Permanent(error) => {
                slot.forget(|known| Arc::ptr_eq(known, &target));
                AttemptError::Transient(
                    Error::new(Kind::Os(libc::EIO), error.to_string()).with_hint(
                        "the Hub keeps its files there: check that your network allows it",
                    ),
                )
            }
            passing => passing,
        })
    }

    fn list(&self, _: &str) -> Result<Listing> {
        let entry = |(key, file): (&String, &File)| {
            let tag = self.commit.tag_of(file);
            let size = file.size;
            let modified = self.commit.modified;
            (key.clone(), ObjectInfo::listed(size, modified, tag, Validator::Address))
        };
        Ok(self.commit.files.iter().map(entry).collect())
    }

    fn downloaded(&self, key: &str) -> Option<PathBuf> {
        let downloads = self.downloads.as_ref()?;
        let blob = self.commit.files.get(key)?.digest.as_ref().map(|digest| downloads.blob(digest));
        // Without symlinks, the client puts the file itself in the snapshot.
        let in_snapshot = || downloads.snapshot(&self.commit.id).join(key);
        Some(blob.filter(|blob| blob.exists()).unwrap_or_else(in_snapshot))
    }
}
