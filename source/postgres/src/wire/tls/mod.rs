//! libpq's `ssl*` parameters on rustls.

mod identity;
mod verify;
mod x509;

use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::Error::{AlertReceived, InvalidCertificate, PeerIncompatible};
use rustls::pki_types::ServerName;
use rustls::pki_types::pem::PemObject;
use rustls::{CertificateError, ClientConfig};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use watchd_net::tls::{MINOR_VERSIONS, client_builder, provider};

use self::identity::{Identity, IdentityFiles};
use self::verify::{Trust, Verifier};
use super::PostgresError;
use super::conninfo::invalid;
use super::parameters::{Env, ResolvedParameters, describe};

const ALPN: &[u8] = b"postgresql";
/// By the number after the dot.
const VERSIONS: &[(&str, u8)] = &[("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];

pub(super) const CERTIFICATE_UNUSED: &str = "sslcertmode=require, but this login would use no \
    certificate: that takes sslcert and sslkey, and TLS with ssl_ca_file on the server";

/// From weakest to strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum SslMode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

const MODES: &[(&str, SslMode)] = &[
    ("disable", SslMode::Disable),
    ("allow", SslMode::Allow),
    ("prefer", SslMode::Prefer),
    ("require", SslMode::Require),
    ("verify-ca", SslMode::VerifyCa),
    ("verify-full", SslMode::VerifyFull),
];

#[derive(Clone, Copy, PartialEq, Eq)]
enum CertMode {
    Disable,
    Allow,
    Require,
}

const CERT_MODES: &[(&str, CertMode)] =
    &[("disable", CertMode::Disable), ("allow", CertMode::Allow), ("require", CertMode::Require)];

#[derive(Clone, PartialEq, Eq)]
enum Roots {
    System,
    File(PathBuf),
}

/// Keeps paths, and reads the files at each connection, so renewed certificates need no restart.
#[derive(Clone, PartialEq, Eq)]
pub(super) struct TlsConfig {
    pub mode: SslMode,
    /// Whether the handshake begins at once, without asking the server first.
    pub direct: bool,
    /// Whether the server must ask for our certificate.
    pub needs_identity: bool,
    /// If present, the server's chain is checked in every mode.
    roots: Option<Roots>,
    crl_file: Option<PathBuf>,
    crl_dir: Option<PathBuf>,
    identity: Option<IdentityFiles>,
    sends_name: bool,
    versions: RangeInclusive<u8>,
}

impl TlsConfig {
    pub fn new(given: &ResolvedParameters, env: Env<'_>) -> Result<Self, PostgresError> {
        let named = |name: &str| given.text(name).map(PathBuf::from);
        let in_home = |file: &str| {
            Some(Path::new(&env("HOME")?).join(".postgresql").join(file)).filter(|it| it.exists())
        };
        let roots = named("sslrootcert").or_else(|| in_home("root.crt"));
        let roots =
            roots.map(|it| if it == Path::new("system") { Roots::System } else { Roots::File(it) });
        let system_roots = roots == Some(Roots::System);
        let default_mode = if system_roots { SslMode::VerifyFull } else { SslMode::Prefer };
        let mode = given.choice("sslmode", MODES)?.unwrap_or(default_mode);
        // Anyone can get a public authority's certificate for some name.
        if system_roots && mode != SslMode::VerifyFull {
            return Err(invalid("`sslrootcert=system` needs `sslmode=verify-full`"));
        }

        let crl_dir = named("sslcrldir");
        if named("sslcrl").or(crl_dir.clone()).is_some()
            && roots.is_none()
            && mode != SslMode::Disable
        {
            let [file, dir] = ["sslcrl", "sslcrldir"].map(describe);
            return Err(invalid(format!("{file} and {dir} check nothing without `sslrootcert`")));
        }
        let crl_file =
            named("sslcrl").or_else(|| in_home("root.crl").filter(|_| crl_dir.is_none()));

        let cert_mode = given.choice("sslcertmode", CERT_MODES)?.unwrap_or(CertMode::Allow);
        let certificate = named("sslcert").or_else(|| in_home("postgresql.crt"));
        let identity = match certificate.filter(|_| cert_mode != CertMode::Disable) {
            Some(certificate) => {
                let key = named("sslkey").or_else(|| in_home("postgresql.key"));
                let key = key.ok_or_else(|| invalid("`sslcert` needs `sslkey`"))?;
                Some(IdentityFiles { certificate, key, password: given.text("sslpassword") })
            }
            None => None,
        };

        let direct = given.choice("sslnegotiation", &[("postgres", false), ("direct", true)])?;
        if direct == Some(true) && mode < SslMode::Require {
            return Err(invalid("`sslnegotiation=direct` needs `sslmode=require` or stronger"));
        }
        let oldest = given.choice("ssl_min_protocol_version", VERSIONS)?.unwrap_or(0);
        let oldest = oldest.max(*MINOR_VERSIONS.start());
        let newest = given.choice("ssl_max_protocol_version", VERSIONS)?;
        let versions = oldest..=newest.unwrap_or(*MINOR_VERSIONS.end());
        if versions.is_empty() {
            let newest = describe("ssl_max_protocol_version");
            return Err(invalid(format!("{newest} must be TLSv1.{oldest} or later")));
        }
        Ok(Self {
            mode,
            direct: direct.unwrap_or(false),
            needs_identity: cert_mode == CertMode::Require,
            roots,
            crl_file,
            crl_dir,
            identity,
            sends_name: given.text("sslsni").is_none_or(|flag| flag.starts_with('1')),
            versions,
        })
    }

    pub async fn handshake(
        &self,
        host: &str,
        tcp: TcpStream,
    ) -> Result<TlsStream<TcpStream>, PostgresError> {
        let name = match ServerName::try_from(host.to_owned()) {
            Ok(name) => name,
            // Beside `hostaddr`, the host may be any text.
            Err(_) if self.mode < SslMode::VerifyFull => tcp.peer_addr()?.ip().into(),
            Err(_) => {
                let problem =
                    format!("sslmode=verify-full needs a DNS name or an IP address, not {host}");
                return Err(PostgresError::misconfigured(problem));
            }
        };
        let (config, identity) = self.client_config()?;
        let tls = TlsConnector::from(Arc::new(config)).connect(name, tcp).await?;
        if self.direct && tls.get_ref().1.alpn_protocol() != Some(ALPN) {
            return Err(PostgresError::misconfigured(
                "the server took TLS, but did not say that it is PostgreSQL: \
                 check the host and port, or remove sslnegotiation=direct",
            ));
        }
        if self.needs_identity && !identity.is_some_and(|identity| identity.was_requested()) {
            return Err(PostgresError::misconfigured(CERTIFICATE_UNUSED));
        }
        Ok(tls)
    }

    fn client_config(&self) -> Result<(ClientConfig, Option<Arc<Identity>>), PostgresError> {
        if self.roots.is_none() && self.mode >= SslMode::VerifyCa {
            return Err(PostgresError::misconfigured(
                "this sslmode checks PostgreSQL's certificate: set sslrootcert to the PEM file of \
                 its authority, or to `system` for a public one",
            ));
        }
        let provider = provider();
        let verifier = Verifier {
            trust: self.roots.as_ref().map(|roots| Trust::load(roots, self)).transpose()?,
            check_name: self.mode == SslMode::VerifyFull,
            algorithms: provider.signature_verification_algorithms,
        };
        let identity = self.identity.as_ref().map(|files| files.load(&provider).map(Arc::new));
        let identity = identity.transpose()?;
        let builder = client_builder(self.versions.clone())
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match &identity {
            Some(identity) => builder.with_client_cert_resolver(identity.clone()),
            None => builder.with_no_client_auth(),
        };
        config.enable_sni = self.sends_name;
        config.alpn_protocols = vec![ALPN.into()];
        Ok((config, identity))
    }
}

/// The PEM objects in a file: at least one.
fn read_pem<T: PemObject>(
    parameter: &str,
    what: &str,
    path: &Path,
) -> Result<Vec<T>, PostgresError> {
    let bytes = std::fs::read(path).map_err(|error| unusable(parameter, path, error))?;
    match T::pem_slice_iter(without_bom(&bytes)).collect::<Result<Vec<_>, _>>() {
        Ok(found) if found.is_empty() => {
            Err(unusable(parameter, path, format!("no PEM {what} in it")))
        }
        Ok(found) => Ok(found),
        Err(error) => Err(unusable(parameter, path, error)),
    }
}

fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

fn unusable(parameter: &str, path: &Path, why: impl Display) -> PostgresError {
    PostgresError::misconfigured(format!("cannot use {parameter} {}: {why}", path.display()))
}

/// The cause and the fix, if one side refused the other's TLS.
pub(super) fn explain(error: &io::Error) -> Option<PostgresError> {
    let error = error.get_ref()?.downcast_ref::<rustls::Error>()?;
    let fix = match error {
        InvalidCertificate(
            CertificateError::NotValidForName | CertificateError::NotValidForNameContext { .. },
        ) => {
            "connect by one of the certificate's subjectAltNames, or by its common name if it has \
             none, or use sslmode=verify-ca"
        }
        InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "set sslrootcert to the authority that signed the server's certificate"
        }
        InvalidCertificate(
            CertificateError::UnknownRevocationStatus | CertificateError::ExpiredRevocationList,
        ) => {
            "put a current list from each authority in sslcrl, sslcrldir or ~/.postgresql/root.crl"
        }
        InvalidCertificate(CertificateError::ApplicationVerificationFailure) => {
            "have the server's certificate signed with RSA (not PSS), with Ed25519, or with ECDSA \
             and SHA-256 or SHA-384"
        }
        InvalidCertificate(_) => "give the server a new certificate",
        AlertReceived(_) | PeerIncompatible(_) => {
            "check that the server trusts sslcert, if one is set, and offers TLS 1.2 or later, \
             within ssl_min_protocol_version and ssl_max_protocol_version. Its key and \
             ssl_ecdh_curve must be neither P-521 nor RSA-PSS"
        }
        _ => return None,
    };
    Some(PostgresError::misconfigured(format!("TLS with PostgreSQL failed: {error}; {fix}")))
}
