//! What each object store has to provide in order to be read.

use http::request::Parts;
use serde::de::DeserializeOwned;

use crate::error::Result;
use crate::storage::remote::address;
use crate::storage::remote::client::Client;
use crate::storage::remote::retry::Attempt;
use crate::storage::remote::service::Listing;
use crate::storage::url::Url;

pub(in crate::storage::remote) struct Page {
    pub files: Listing,
    /// The continuation token for the next page.
    pub next: Option<String>,
}

/// One bucket of one cloud.
pub(in crate::storage::remote) trait Cloud:
    Send + Sync + Sized + 'static
{
    /// A hint that tells the user how to provide credentials.
    const LOG_IN: &str;
    /// Whether a source may have a signature as its query.
    const TAKES_QUERY: bool = false;

    /// Opens the bucket that the URL's host names.
    fn open(url: &Url<'_>, is_anonymous: bool) -> Result<Self>;

    fn client(&self) -> &Client;

    /// The bucket's URL, with no trailing slash.
    fn address(&self) -> String;

    fn has_credentials(&self) -> bool;

    fn authorize(&self, request: &mut Parts) -> Attempt<()>;

    /// Drops the cached credentials, so that the next request reloads them.
    fn forget_credentials(&self);

    /// The bucket's assumed region, if requests must name one.
    fn region(&self) -> Option<String> {
        None
    }

    fn move_to(&self, _region: &str) {}

    fn page_query(prefix: &str, next: Option<&str>) -> String;

    fn parse_page(xml: &[u8]) -> Option<Page>;
}

pub(super) fn parse_xml<T: DeserializeOwned>(xml: &[u8]) -> Option<T> {
    quick_xml::de::from_reader(xml).ok()
}

/// The address that a setting gives, with no slash at its end. `name` says which setting it is.
pub(super) fn endpoint(text: &str, name: &str) -> Result<String> {
    let address = address::parse(text).map_err(|error| error.during(name))?;
    Ok(address::origin(&address) + address.path().trim_end_matches('/'))
}
