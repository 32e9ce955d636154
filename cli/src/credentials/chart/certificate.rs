//! The chart's authority, which is made once, and the members' certificate, which is renewed.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, bail, ensure};
use rcgen::{CertificateParams, DnType, DnValue, Issuer, KeyIdMethod, KeyPair};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use serde::Deserialize;
use serde_json::json;
use watchd_net::server::digest;
use watchd_proto::faults::wall_clock;
use yasna::models::ObjectIdentifier;

use super::kubernetes::{Contents, Secrets, Stored};
use crate::credentials::certificate::{describe_authority, describe_member};

const KIND: &str = "kubernetes.io/tls";
/// A digest of all that the certificate was made from.
const INPUTS: &str = "watchd/inputs";
/// In seconds since 1970.
const RENEW_AFTER: &str = "watchd/renew-after";
/// The DER of a subject key identifier of 20 bytes, up to those bytes.
const KEY_ID_START: &[u8] = &[0x06, 0x03, 0x55, 0x1d, 0x0e, 0x04, 0x16, 0x04, 0x14];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CertificateSpec {
    hosts: Vec<String>,
    days: u16,
}

/// As PEM.
struct Pair {
    certificate: String,
    key: String,
}

impl Pair {
    fn of(secret: &Stored) -> Option<Self> {
        let certificate = secret.value("tls.crt")?.into();
        Some(Self { certificate, key: secret.value("tls.key")?.into() })
    }

    fn data(&self) -> Vec<(&'static str, String)> {
        vec![("tls.crt", self.certificate.clone()), ("tls.key", self.key.clone())]
    }
}

impl CertificateSpec {
    pub async fn write(self, secrets: &Secrets, release: &str) -> anyhow::Result<()> {
        let stored = secrets.get(format!("{release}-tls")).await?;
        let stored_authority = secrets.get(format!("{release}-ca")).await?;
        let authority = match Pair::of(&stored_authority) {
            Some(authority) => authority,
            None if stored.exists() => bail!(
                "the Secret {release}-ca is gone, and a new CA would lock every client out. \
                 Restore it, or delete {release}-tls too if that is what you want"
            ),
            None => new_authority(release)?,
        };
        let contents = Contents { kind: KIND, data: authority.data(), annotations: Vec::new() };
        secrets.put(&stored_authority, contents).await?;

        let inputs = json!([self.hosts, self.days, authority.certificate]).to_string();
        let inputs = hex::encode(digest(&inputs));
        let now = wall_clock().duration_since(UNIX_EPOCH)?.as_secs();
        let renew_after = stored.annotation(RENEW_AFTER).and_then(|at| at.parse::<u64>().ok());
        let renew_after =
            renew_after.filter(|at| now < *at && stored.annotation(INPUTS) == Some(&inputs));
        let (member, renew_after) = match Pair::of(&stored).zip(renew_after) {
            Some(kept) => kept,
            None => {
                let valid_for = Duration::from_secs(u64::from(self.days) * 86_400);
                let issuer = issuer(release, &authority).with_context(|| {
                    format!("cannot use the Secret {}", stored_authority.name())
                })?;
                let key = KeyPair::generate()?;
                let params = describe_member(release, self.hosts, valid_for)?;
                let certificate = params.signed_by(&key, &issuer)?.pem();
                (Pair { certificate, key: key.serialize_pem() }, now + valid_for.as_secs() / 2)
            }
        };
        let data = [member.data(), vec![("ca.crt", authority.certificate)]].concat();
        let annotations = vec![(INPUTS, inputs), (RENEW_AFTER, renew_after.to_string())];
        secrets.put(&stored, Contents { kind: KIND, data, annotations }).await
    }
}

/// Its name is encoded as Helm does it, since a certificate must repeat its issuer's byte for byte.
fn authority_params(release: &str) -> anyhow::Result<CertificateParams> {
    let name = format!("{release} CA");
    let mut params = describe_authority(&name)?;
    params.distinguished_name.push(DnType::CommonName, DnValue::PrintableString(name.try_into()?));
    Ok(params)
}

fn new_authority(release: &str) -> anyhow::Result<Pair> {
    let key = KeyPair::generate()?;
    let certificate = authority_params(release)?.self_signed(&key)?.pem();
    Ok(Pair { certificate, key: key.serialize_pem() })
}

/// From an authority that this command made, or Helm.
fn issuer(release: &str, authority: &Pair) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let der = CertificateDer::from_pem_slice(authority.certificate.as_bytes())?;
    let find = |part: &[u8]| der.windows(part.len()).position(|window| window == part);
    let key = match PrivateKeyDer::from_pem_slice(authority.key.as_bytes())? {
        PrivateKeyDer::Sec1(key) => KeyPair::try_from(p256_as_pkcs8(key.secret_sec1_der()))?,
        key => KeyPair::try_from(&key)?,
    };
    let is_ours = find(format!("{release} CA").as_bytes()).and(find(key.public_key_raw()));
    ensure!(
        is_ours.is_some(),
        "the chart did not make it. For a CA of your own, set tls.issuerRef"
    );
    let key_id = find(KEY_ID_START).and_then(|at| der[at + KEY_ID_START.len()..].get(..20));
    let mut params = authority_params(release)?;
    params.key_identifier_method =
        KeyIdMethod::PreSpecified(key_id.context("it has no key identifier")?.into());
    Ok(Issuer::new(params, key))
}

/// Helm writes keys as SEC 1, and ring reads only PKCS #8.
fn p256_as_pkcs8(sec1: &[u8]) -> Vec<u8> {
    const EC_PUBLIC_KEY: &[u64] = &[1, 2, 840, 10045, 2, 1];
    const P256: &[u64] = &[1, 2, 840, 10045, 3, 1, 7];
    yasna::construct_der(|der| {
        der.write_sequence(|key| {
            key.next().write_u8(0);
            key.next().write_sequence(|algorithm| {
                algorithm.next().write_oid(&ObjectIdentifier::from_slice(EC_PUBLIC_KEY));
                algorithm.next().write_oid(&ObjectIdentifier::from_slice(P256));
            });
            key.next().write_bytes(sec1);
        });
    })
}
