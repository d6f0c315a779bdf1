//! Digests and signatures for reqsign.

use reqsign_core::Result as Outcome;
use reqsign_core::crypto::CryptoProvider;
use ring::{digest, hmac, signature};
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;

/// reqsign's cryptography, implemented with ring, which TLS needs anyway.
#[derive(Debug)]
pub(super) struct Ring;

fn sized<const N: usize>(bytes: impl AsRef<[u8]>) -> Outcome<[u8; N]> {
    bytes.as_ref().try_into().map_err(|_| reqsign_core::Error::unexpected("a digest's size is off"))
}

impl CryptoProvider for Ring {
    fn sha1(&self, input: &[u8]) -> Outcome<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Outcome<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Outcome<[u8; 20]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key), input))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Outcome<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }

    fn rsa_pkcs1v15_sha256_sign(&self, pem: &[u8], message: &[u8]) -> Outcome<Vec<u8>> {
        let unusable = || reqsign_core::Error::credential_invalid("the private key is not valid");
        let key = match PrivateKeyDer::from_pem_slice(pem).map_err(|_| unusable())? {
            PrivateKeyDer::Pkcs1(key) => signature::RsaKeyPair::from_der(key.secret_pkcs1_der()),
            other => signature::RsaKeyPair::from_pkcs8(other.secret_der()),
        };
        let key = key.map_err(|_| unusable())?;
        let random = ring::rand::SystemRandom::new();
        let mut signed = vec![0; key.public().modulus_len()];
        key.sign(&signature::RSA_PKCS1_SHA256, &random, message, &mut signed)
            .map_err(|_| unusable())?;
        Ok(signed)
    }
}
