//! Telling a URL from a path, and its secrets from the rest.

use std::borrow::Cow;
use std::path::Path;

/// What comes before `://`, if the path is a URL.
pub(crate) fn scheme_of(path: &Path) -> Option<&str> {
    let bytes = path.as_os_str().as_encoded_bytes();
    let text = bytes.utf8_chunks().next()?.valid();
    text.split_once("://").map(|(scheme, _)| scheme).filter(|scheme| {
        scheme.starts_with(|first: char| first.is_ascii_alphabetic())
            && scheme.chars().all(|each| each.is_ascii_alphanumeric() || "+-.".contains(each))
    })
}

/// A URL as it was typed, cut into its parts. Nothing is decoded.
pub(super) struct Url<'a> {
    pub scheme: String,
    /// `user:password`, which is a secret.
    pub login: Option<&'a str>,
    pub host: &'a str,
    /// The path, without its leading slash.
    pub path: &'a str,
    /// The query string, which is treated as a secret because it can hold a signature.
    pub query: Option<&'a str>,
}

impl<'a> Url<'a> {
    pub fn split(text: &'a str) -> Option<Self> {
        let (scheme, rest) = text.split_once("://")?;
        let scheme = scheme.to_ascii_lowercase();
        let (rest, query) = rest.split_once('?').map_or((rest, None), |(r, q)| (r, Some(q)));
        let authority = rest.split('/').next().unwrap_or(rest);
        // A password may have been left unescaped. In `hf://gpt2@main`, a revision follows the `@`.
        let has_password = !authority.starts_with('[')
            && authority.split_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_err());
        let login_end = match authority.rfind('@') {
            Some(at) if scheme != "hf" || has_password => Some(at),
            _ => rest.find('@').filter(|_| has_password),
        };
        let (login, rest) =
            login_end.map_or((None, rest), |at| (Some(&rest[..at]), &rest[at + 1..]));
        // In the name of an object, `#` is a character like any other.
        let before_fragment = |text: &'a str| {
            text.split_once('#').filter(|_| scheme.starts_with("http")).map(|it| it.0)
        };
        let (rest, query) = match before_fragment(rest) {
            Some(rest) => (rest, None),
            None => (rest, query.map(|query| before_fragment(query).unwrap_or(query))),
        };
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        Some(Self { scheme, login, host, path, query })
    }

    pub fn without_secrets(&self) -> String {
        let slash = if self.path.is_empty() { "" } else { "/" };
        format!("{}://{}{slash}{}", self.scheme, self.host, self.path)
    }
}

/// A SOURCE as it may be shown or stored: a URL loses its password and its query.
pub(crate) fn without_secrets(source: &Path) -> Cow<'_, Path> {
    let text = source.to_string_lossy();
    match scheme_of(source).and_then(|_| Url::split(&text)) {
        Some(url) => Cow::Owned(url.without_secrets().into()),
        None => Cow::Borrowed(source),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_left_out() {
        for (given, shown) in [
            ("https://me:p@ss@host:1/a/b?sig=1/2#top", "https://host:1/a/b"),
            ("HTTP://host?token=1", "http://host"),
            ("az://box/a#1?sig=2", "az://box/a#1"),
            ("s3://KEY:SE/CR#ET@box/a", "s3://box/a"),
            ("hf://me:token@org/name@v1", "hf://org/name@v1"),
            ("http://[::1]:80/a@b#c?d", "http://[::1]:80/a@b"),
            ("hf://gpt2@main", "hf://gpt2@main"),
            ("odd?/name@#", "odd?/name@#"),
        ] {
            assert_eq!(without_secrets(Path::new(given)).to_str(), Some(shown));
        }
    }
}
