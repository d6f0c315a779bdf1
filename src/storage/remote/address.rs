//! Parsing, encoding and resolving the URLs of requests.

use std::borrow::Cow;

use fluent_uri::UriRef;
use http::Uri;
use percent_encoding::{
    AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode,
};

use crate::error::{Error, Result};

const IN_A_NAME: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');
const IN_A_PATH: &AsciiSet = &IN_A_NAME.remove(b'/');
/// Characters that are illegal in a URL, but that people and servers put there anyway.
const ILLEGAL: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'\\')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');

/// Percent-encodes one path segment or query value.
pub(super) fn encode(name: &str) -> String {
    utf8_percent_encode(name, IN_A_NAME).to_string()
}

pub(super) fn encode_path(path: &str) -> String {
    utf8_percent_encode(path, IN_A_PATH).to_string()
}

pub(super) fn decode(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8_lossy()
}

/// Parses an HTTP or HTTPS URL. The error does not quote `text`, which may hold a signature.
pub(super) fn parse(text: &str) -> Result<Uri> {
    let address = utf8_percent_encode(text, ILLEGAL).to_string().parse::<Uri>().ok();
    let is_whole = |address: &Uri| {
        matches!(address.scheme_str(), Some("http" | "https"))
            && address.host().is_some_and(|host| !host.is_empty())
            && address.authority().is_some_and(|authority| {
                authority.port().is_some() || authority.as_str().ends_with(authority.host())
            })
    };
    address.filter(is_whole).ok_or_else(|| {
        Error::invalid("its server's address is not valid")
            .with_hint("an address looks like https://host/path, or http://host:9000 with a port")
    })
}

/// Resolves `link`, from a reply's header, against the request's URL `base`.
pub(super) fn follow(base: &Uri, link: &[u8]) -> Option<Uri> {
    let link = percent_encoding::percent_encode(link, ILLEGAL).to_string();
    if let Ok(absolute) = parse(&link) {
        // An absolute URL is not normalized, since a signature may cover its exact text.
        return Some(absolute);
    }
    let base = format!("{}{}", origin(base), base.path());
    let base = fluent_uri::Uri::parse(base.as_str()).ok()?;
    parse(UriRef::parse(link.as_str()).ok()?.resolve_against(&base).ok()?.as_str()).ok()
}

/// The scheme, host and port. Credentials go to one origin only, and an origin is safe to show.
pub(super) fn origin(address: &Uri) -> String {
    let scheme = address.scheme_str().unwrap_or("");
    let host = address.host().unwrap_or("");
    let usual_port = if scheme == "https" { 443 } else { 80 };
    let port = address.port_u16().filter(|&port| port != usual_port);
    let port = port.map_or(String::new(), |port| format!(":{port}"));
    format!("{scheme}://{}{port}", host.to_ascii_lowercase())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_are_followed_as_a_browser_would() {
        let base = parse("https://Host:443/a/b?signed").unwrap();
        for (link, expected) in [
            ("c?x=%2F", "https://host/a/c?x=%2F"),
            ("/c d", "https://host/c%20d"),
            ("//other:1/../é", "https://other:1/%C3%A9"),
            ("http://other/a/../b%7e?q=[1]", "http://other/a/../b%7e?q=[1]"),
        ] {
            assert_eq!(follow(&base, link.as_bytes()).unwrap().to_string(), expected);
        }
        assert!(follow(&base, b"file:///etc/passwd").is_none());
        assert!(parse("https://host:port/a").is_err());
    }
}
