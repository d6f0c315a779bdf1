//! Which proxy a request goes through, by the variables that curl reads.
//!
//! ureq can read them too, but takes any for either scheme, and knows few forms of `NO_PROXY`.

use std::net::IpAddr;

use http::Uri;
use ureq::Proxy;

use crate::error::{Error, Result};
use crate::storage::options::variable;

pub(super) struct Proxies {
    /// The proxies for `http` and `https`, in that order.
    by_scheme: [Option<Proxy>; 2],
    exemptions: String,
}

/// The value and name of the first of these variables that is set, in lower or upper case.
fn first_of(names: &[&str]) -> Option<(String, String)> {
    let mut names = names.iter().flat_map(|name| [(*name).to_owned(), name.to_uppercase()]);
    names.find_map(|name| Some((variable(&name)?, name)))
}

impl Proxies {
    pub fn from_environment() -> Result<Self> {
        let parse = |(address, name): (String, String)| {
            Proxy::new(&address).map_err(|_| {
                Error::invalid(format!("{name} is not the address of a proxy"))
                    .with_hint("it should look like http://host:3128")
            })
        };
        let of = |name| first_of(&[name, "all_proxy"]).map(parse).transpose();
        let exemptions = first_of(&["no_proxy"]).unwrap_or_default().0.to_lowercase();
        Ok(Self { by_scheme: [of("http_proxy")?, of("https_proxy")?], exemptions })
    }

    pub fn for_address(&self, address: &Uri) -> Option<&Proxy> {
        let is_secure = address.scheme_str() == Some("https");
        let host = address.host()?.trim_matches(['[', ']']).to_lowercase();
        let port = address.port_u16().unwrap_or(if is_secure { 443 } else { 80 });
        let is_exempt = self.exemptions.split([',', ' ']).any(|entry| covers(entry, &host, port));
        self.by_scheme[usize::from(is_secure)].as_ref().filter(|_| !is_exempt)
    }
}

/// Whether a `NO_PROXY` entry matches the host. An entry is `*`, a domain or an address with or
/// without a port, or a network like `10.0.0.0/8`.
fn covers(entry: &str, host: &str, port: u16) -> bool {
    if let Some((network, bits)) = entry.split_once('/') {
        let leading = |ip| match ip {
            IpAddr::V4(ip) => u128::from(ip.to_bits()) << 96,
            IpAddr::V6(ip) => ip.to_bits(),
        };
        let (Ok(network), Ok(host), Ok(bits)) = (network.parse(), host.parse(), bits.parse())
        else {
            return false;
        };
        let is_alike = IpAddr::is_ipv4(&network) == IpAddr::is_ipv4(&host);
        return is_alike && (leading(network) ^ leading(host)).leading_zeros() >= bits;
    }
    let name = entry.strip_suffix(&format!(":{port}")).unwrap_or(entry);
    let name = name.trim_start_matches(['*', '.']).trim_matches(['[', ']']);
    let rest = host.strip_suffix(name).filter(|_| !name.is_empty());
    entry == "*" || rest.is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exemptions() {
        for entry in ["*", "corp.com", ".corp.com", "*.corp.com", "s3.corp.com:443"] {
            assert!(covers(entry, "s3.corp.com", 443), "{entry}");
        }
        for entry in ["", "orp.com", "s3.corp.com:80", "10.0.0.0/8", "s3"] {
            assert!(!covers(entry, "s3.corp.com", 443), "{entry}");
        }
        assert!(covers("10.0.0.0/8", "10.9.8.7", 80) && !covers("10.0.0.0/16", "10.9.8.7", 80));
        assert!(covers("[::1]", "::1", 80) && covers("fd00::/8", "fd12::1", 80));
    }
}
