//! The certificate by which we log in.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use pkcs8::{EncryptedPrivateKeyInfoRef, SecretDocument};
use rustls::SignatureScheme;
use rustls::client::ResolvesClientCert;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::x509::Certificate;
use super::{PostgresError, read_pem, unusable};

#[derive(Clone, PartialEq, Eq)]
pub struct IdentityFiles {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// Of the key, if that is encrypted.
    pub password: Option<String>,
}

#[derive(Debug)]
pub struct Identity {
    key: Arc<CertifiedKey>,
    was_requested: AtomicBool,
}

impl IdentityFiles {
    /// rustls's own loader takes only X.509 v3.
    pub fn load(&self, provider: &CryptoProvider) -> Result<Identity, PostgresError> {
        let chain: Vec<CertificateDer> = read_pem("sslcert", "certificate", &self.certificate)?;
        let key = provider.key_provider.load_private_key(self.read_key()?);
        let key = key.map_err(|error| unusable("sslkey", &self.key, error))?;
        let fits = |own: Certificate| key.public_key().is_none_or(|it| *it == *own.public_key());
        if !Certificate::parse(&chain[0]).is_some_and(fits) {
            return Err(unusable("sslcert", &self.certificate, "it must fit sslkey"));
        }
        Ok(Identity { key: CertifiedKey::new(chain, key).into(), was_requested: false.into() })
    }

    fn read_key(&self) -> Result<PrivateKeyDer<'static>, PostgresError> {
        let bytes =
            std::fs::read(&self.key).map_err(|error| unusable("sslkey", &self.key, error))?;
        let text = super::without_bom(&bytes);
        let key = match encrypted_pem(text) {
            Some(pem) => Some(self.decrypt(pem)?),
            None => {
                PrivateKeyDer::from_pem_slice(text).ok().or_else(|| bytes.clone().try_into().ok())
            }
        };
        let advice =
            "it must be a DER or PEM key. If it is encrypted, convert it by `openssl pkcs8 -topk8`";
        key.ok_or_else(|| unusable("sslkey", &self.key, advice))
    }

    fn decrypt(&self, pem: &str) -> Result<PrivateKeyDer<'static>, PostgresError> {
        let decrypt = |password: &String| {
            let (_, document) = SecretDocument::from_pem(pem).ok()?;
            EncryptedPrivateKeyInfoRef::try_from(document.as_bytes()).ok()?.decrypt(password).ok()
        };
        let key = self.password.as_ref().and_then(decrypt).ok_or_else(|| {
            unusable("sslkey", &self.key, "it is encrypted: set sslpassword to its password")
        })?;
        Ok(PrivateKeyDer::Pkcs8(key.as_bytes().to_vec().into()))
    }
}

/// The file may contain the certificate too.
fn encrypted_pem(bytes: &[u8]) -> Option<&str> {
    const END: &str = "-----END ENCRYPTED PRIVATE KEY-----";
    let text = str::from_utf8(bytes).ok()?;
    text.get(text.find("-----BEGIN ENCRYPTED PRIVATE KEY-----")?..text.find(END)? + END.len())
}

impl Identity {
    pub fn was_requested(&self) -> bool {
        self.was_requested.load(Ordering::Relaxed)
    }
}

impl ResolvesClientCert for Identity {
    fn resolve(&self, _: &[&[u8]], _: &[SignatureScheme]) -> Option<Arc<CertifiedKey>> {
        self.was_requested.store(true, Ordering::Relaxed);
        Some(self.key.clone())
    }

    fn has_certs(&self) -> bool {
        true
    }
}
