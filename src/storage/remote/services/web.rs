//! A file on any web server, and the files beside it.

use std::ops::Range;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::request::Parts;
use http::{HeaderValue, Method};

use crate::error::{Error, Kind, Result};
use crate::storage::options::path_variable;
use crate::storage::remote::address;
use crate::storage::remote::client::{self, Client};
use crate::storage::remote::reply::Reply;
use crate::storage::remote::retry::{Attempt, AttemptError};
use crate::storage::remote::service::{Listing, Service};
use crate::storage::url::Url;

pub(in crate::storage::remote) struct Web {
    client: Client,
    /// The address up to its last slash.
    pub folder: String,
    /// The key of the file that was given.
    pub name: String,
    /// `name` as it was written in the URL, before decoding, since a signature may cover that.
    spelling: String,
    /// The query string with its `?`, or empty. It is sent for every file, since one token can be
    /// valid for a whole folder.
    query: String,
    login: Option<HeaderValue>,
}

impl Web {
    pub fn new(url: &Url<'_>) -> Result<Self> {
        let whole = url.without_secrets();
        address::parse(&whole)?;
        let parts = whole.rsplit_once('/').filter(|_| !url.path.is_empty());
        let (folder, spelling) =
            parts.filter(|(_, name)| !name.is_empty()).ok_or_else(unlistable)?;
        let name = Some(address::decode(spelling)).filter(|name| !name.contains('/'));
        let basic = |login: &str| {
            let colon = if login.contains(':') { "" } else { ":" };
            let login = format!("{}{colon}", address::decode(login));
            let encoded = BASE64_STANDARD.encode(login);
            client::authorization("Basic", &encoded, "its login")
        };
        Ok(Self {
            client: Client::new(path_variable("CURL_CA_BUNDLE"))?,
            folder: folder.to_owned(),
            name: name.map_or(spelling.to_owned(), Into::into),
            spelling: spelling.to_owned(),
            query: url.query.map_or(String::new(), |query| format!("?{query}")),
            login: url.login.map(basic).transpose()?,
        })
    }
}

fn unlistable() -> Error {
    Error::invalid("a web server's folders cannot be listed")
        .with_hint("give the address of a .safetensors file, or of an index beside its shards")
}

impl Service for Web {
    fn client(&self) -> &Client {
        &self.client
    }

    fn is_public(&self) -> bool {
        self.login.is_none() && self.query.is_empty()
    }

    fn url(&self, key: &str) -> String {
        let name = if key == self.name { self.spelling.clone() } else { address::encode_path(key) };
        format!("{}/{name}", self.folder)
    }

    // The query may be what chooses the file.
    fn identity(&self, key: &str) -> String {
        self.url(key) + &self.query
    }

    // A redirect is followed anew each time, since its target may expire.
    fn get(&self, key: &str, range: &Range<u64>) -> Attempt<Reply> {
        let address = address::parse(&self.identity(key))?;
        let authorize = |request: &mut Parts| {
            request.headers.extend(self.login.clone().map(|it| (http::header::AUTHORIZATION, it)));
            Ok(())
        };
        let reply =
            self.client.send(client::request(Method::GET, address, Some(range)), &authorize)?;
        if reply.status().is_success() || reply.status() == 416 {
            return Ok(reply);
        }
        Err(match reply.refusal() {
            AttemptError::Permanent(error) if error.kind == Kind::Os(libc::EACCES) => {
                error.with_hint(if self.query.is_empty() {
                    "give a signed address, or a login as in https://USER:PASSWORD@host/path"
                } else {
                    "if the address is signed, it may have expired or be for another file: get a new one"
                })
                .into()
            }
            other => other,
        })
    }

    fn can_list(&self) -> bool {
        false
    }

    fn list(&self, _: &str) -> Result<Listing> {
        Err(unlistable())
    }
}
