//! Checks the server's certificate as libpq does.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::Error::InvalidCertificate;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::verify_server_name;
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, ServerName, SignatureVerificationAlgorithm,
    UnixTime,
};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, OtherError, RootCertStore, SignatureScheme};
use webpki::{
    CertRevocationList, EndEntityCert, ExpirationPolicy, KeyUsage, OwnedCertRevocationList,
    RevocationOptionsBuilder,
};

use super::x509::{self, Certificate, OnOriginals, RevocationList, Rewritten};
use super::{PostgresError, Roots, TlsConfig, read_pem, unusable};

#[derive(Debug)]
pub struct Trust {
    anchors: RootCertStore,
    /// If there is any, each authority in a chain must have one.
    lists: Vec<CertRevocationList<'static>>,
    rewritten_lists: Vec<Rewritten>,
}

impl Trust {
    pub fn load(roots: &Roots, config: &TlsConfig) -> Result<Self, PostgresError> {
        let certificates = match roots {
            Roots::System => rustls_native_certs::load_native_certs().certs,
            Roots::File(path) => read_pem("sslrootcert", "certificate", path)?,
        };
        let mut anchors = RootCertStore::empty();
        anchors.add_parsable_certificates(certificates);

        let mut paths = Vec::from_iter(config.crl_file.clone());
        paths.extend(config.crl_dir.as_deref().map(lists_in).transpose()?.unwrap_or_default());
        let mut read = Vec::new();
        for path in &paths {
            for der in read_pem::<CertificateRevocationListDer>("sslcrl", "revocation list", path)?
            {
                let list = RevocationList::parse(&der);
                read.push((list.ok_or_else(|| unusable("sslcrl", path, "it is malformed"))?, path));
            }
        }
        // Of an authority's lists, the first is used.
        read.sort_by_key(|(list, _)| Reverse(list.issued_at().to_vec()));
        let mut lists = Vec::new();
        let mut rewritten_lists = Vec::new();
        for (list, path) in read {
            let (der, rewritten) = list.as_version_2();
            let list = OwnedCertRevocationList::from_der(&der);
            lists.push(list.map_err(|error| unusable("sslcrl", path, error))?.into());
            rewritten_lists.push(rewritten);
        }
        Ok(Self { anchors, lists, rewritten_lists })
    }

    /// Returns whether the chain's authorities may certify any name.
    fn check_chain(
        &self,
        server: &Certificate,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
        algorithms: &WebPkiSupportedAlgorithms,
    ) -> Result<bool, webpki::Error> {
        let (der, rewritten) = server.as_version_3();
        let rewritten = &[&self.rewritten_lists[..], &[rewritten]].concat();
        let algorithms =
            algorithms.all.iter().map(|&algorithm| OnOriginals { algorithm, rewritten });
        let algorithms = Vec::from_iter(algorithms);
        let algorithms: Vec<&dyn SignatureVerificationAlgorithm> =
            algorithms.iter().map(|algorithm| algorithm as _).collect();
        let lists = Vec::from_iter(&self.lists);
        let revocation = RevocationOptionsBuilder::new(&lists).ok();
        let revocation =
            revocation.map(|lists| lists.with_expiration_policy(ExpirationPolicy::Enforce).build());
        let parsed = EndEntityCert::try_from(&der)?;
        let anchors = &self.anchors.roots;
        let usage = KeyUsage::server_auth();
        let path = parsed.verify_for_usage(
            &algorithms,
            anchors,
            intermediates,
            now,
            usage,
            revocation,
            None,
        )?;
        let mut authorities =
            path.intermediate_certificates().map(|it| Certificate::parse(&it.der()));
        Ok(path.anchor().name_constraints.is_none()
            && authorities.all(|it| it.is_some_and(|it| it.is_unconstrained())))
    }
}

/// The files that `openssl rehash` names for revocation lists, such as `1a2b3c4d.r0`.
fn lists_in(dir: &Path) -> Result<Vec<PathBuf>, PostgresError> {
    let entries = std::fs::read_dir(dir).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let entries = entries.map_err(|error| unusable("sslcrldir", dir, error))?;
    let number = |path: &Path| path.extension()?.to_str()?.strip_prefix('r')?.parse::<u32>().ok();
    let paths = entries.iter().map(|entry| entry.path()).filter(|path| number(path).is_some());
    match Vec::from_iter(paths) {
        paths if paths.is_empty() => {
            Err(unusable("sslcrldir", dir, "no revocation list in it: run `openssl rehash` on it"))
        }
        paths => Ok(paths),
    }
}

fn refusal(error: webpki::Error) -> CertificateError {
    match error {
        webpki::Error::CertExpired { time, not_after } => {
            CertificateError::ExpiredContext { time, not_after }
        }
        webpki::Error::UnknownIssuer => CertificateError::UnknownIssuer,
        webpki::Error::InvalidSignatureForPublicKey => CertificateError::BadSignature,
        webpki::Error::CertRevoked => CertificateError::Revoked,
        webpki::Error::UnknownRevocationStatus => CertificateError::UnknownRevocationStatus,
        webpki::Error::CrlExpired { .. } => CertificateError::ExpiredRevocationList,
        webpki::Error::UnsupportedSignatureAlgorithmContext(_)
        | webpki::Error::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => {
            CertificateError::ApplicationVerificationFailure
        }
        other => CertificateError::Other(OtherError(Arc::new(other))),
    }
}

/// libpq's older rules: the common name counts unless a subjectAltName is of the host's kind, and
/// an IP address may be written as a DNS name.
fn has_name_as_text(server: &Certificate, host: &ServerName<'_>) -> bool {
    let Some(alt_names) = server.alt_names() else { return false };
    let is_address = matches!(host, ServerName::IpAddress(_));
    let own_kind = if is_address { x509::IP_ADDRESS_TAG } else { x509::DNS_NAME_TAG };
    let common_name =
        server.common_name().filter(|_| alt_names.iter().all(|(tag, _)| *tag != own_kind));
    let dns_names = alt_names.into_iter().filter(|(tag, _)| *tag == x509::DNS_NAME_TAG);
    let host = host.to_str();
    let parent =
        host.split_once('.').filter(|_| !is_address).map(|(_, parent)| format!("*.{parent}"));
    dns_names.map(|(_, name)| name).chain(common_name).any(|name| {
        parent
            .as_deref()
            .into_iter()
            .chain([&*host])
            .any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
    })
}

fn parse(certificate: &CertificateDer<'_>) -> Result<Certificate, rustls::Error> {
    Certificate::parse(certificate).ok_or(InvalidCertificate(CertificateError::BadEncoding))
}

/// rustls checks the chain and the name together. `sslmode` asks for neither, the first, or both.
#[derive(Debug)]
pub struct Verifier {
    pub trust: Option<Trust>,
    pub check_name: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        server: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        let Some(trust) = &self.trust else { return Ok(ServerCertVerified::assertion()) };
        let server = parse(server)?;
        let is_unconstrained =
            trust.check_chain(&server, intermediates, now, &self.algorithms).map_err(refusal)?;
        // webpki checks an authority's name constraints only against subjectAltNames of the same kind.
        if self.check_name && !(is_unconstrained && has_name_as_text(&server, name)) {
            verify_server_name(&ParsedCertificate::try_from(&server.as_version_3().0)?, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let certificate = parse(certificate)?.without_extensions();
        verify_tls12_signature(message, &certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        let certificate = parse(certificate)?.without_extensions();
        verify_tls13_signature(message, &certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
