//! Certificates, and who counts as a member.
//!
//! An authority may be shared with other clusters and other software. So a member's certificate
//! also names its cluster, in a DNS name that can never be a host's, and members accept only peers
//! that have the same one. Clients check the host that they dial, as any TLS client does.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use crate::reload::Reloading;
use crate::{BadFile, TextFile};

/// What follows the cluster's name in a member's certificate.
pub const MEMBER_SUFFIX: &str = ".watchd-member.invalid";
/// Seconds since 1970, after every date that a certificate can hold.
const END_OF_TIME: Duration = Duration::from_secs(1 << 40);

/// PEM files.
#[derive(Clone, Debug)]
pub struct TlsFiles {
    pub authority: PathBuf,
    /// A member's certificate, and its key.
    pub member: Option<(PathBuf, PathBuf)>,
}

pub struct Tls {
    pub client: Arc<ClientConfig>,
    pub member: Option<Membership>,
}

#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub struct Membership {
    /// It ends in [`MEMBER_SUFFIX`].
    pub name: ServerName<'static>,
    pub server: Arc<ServerConfig>,
    pub expires: UnixTime,
}

impl TlsFiles {
    pub(crate) fn load(self) -> Result<Arc<Reloading<Tls>>, BadFile> {
        let member = self.member.into_iter().flat_map(<[PathBuf; 2]>::from);
        Reloading::new([self.authority].into_iter().chain(member).collect(), make)
    }
}

/// The name by which a certificate claims to be a member's, if it has just one.
pub fn member_name(certificate: &CertificateDer<'_>) -> Option<ServerName<'static>> {
    let parsed = webpki::EndEntityCert::try_from(certificate).ok()?;
    let mut names = parsed.valid_dns_names().filter(|name| name.ends_with(MEMBER_SUFFIX));
    let name = names.next().filter(|_| names.next().is_none())?;
    name.to_owned().try_into().ok()
}

fn certificates(file: &TextFile) -> Result<Vec<CertificateDer<'static>>, BadFile> {
    let all = CertificateDer::pem_slice_iter(file.text.as_bytes()).collect::<Result<Vec<_>, _>>();
    all.ok().filter(|all| !all.is_empty()).ok_or_else(|| file.problem("has no PEM certificate"))
}

fn make(files: &[TextFile], before: Option<&Tls>) -> Result<Tls, BadFile> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    let (authority, provider) = (&files[0], Arc::new(rustls::crypto::ring::default_provider()));
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates(authority)?);
    let servers =
        WebPkiServerVerifier::builder_with_provider(roots.clone().into(), provider.clone())
            .build()
            .map_err(|_| authority.problem("has no usable certificate"))?;
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_safe_default_protocol_versions()
        .expect("ring has them")
        .with_webpki_verifier(servers.clone());
    let over_http2 = |mut client: ClientConfig| {
        client.alpn_protocols = vec![b"h2".to_vec()];
        Arc::new(client)
    };
    let [_, certificate, key_file] = files else {
        return Ok(Tls { client: over_http2(client.with_no_client_auth()), member: None });
    };

    let chain = certificates(certificate)?;
    let key = PrivateKeyDer::from_pem_slice(key_file.text.as_bytes())
        .map_err(|_| key_file.problem("has no unencrypted PEM private key"))?;
    let name = member_name(&chain[0]).ok_or_else(|| {
        certificate.problem(format!(
            "a member's certificate needs exactly one DNS name CLUSTER{MEMBER_SUFFIX}. \
             `watchd certificate issue` makes such a certificate"
        ))
    })?;
    if let Some(before) =
        before.and_then(|before| before.member.as_ref()).filter(|before| before.name != name)
    {
        let (new, old) = (name.to_str(), before.name.to_str());
        return Err(certificate.problem(format!("it names {new}, but this is a member of {old}")));
    }
    let clients = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
        .allow_unauthenticated()
        .build()
        .expect("the same roots served above");

    // What every peer would find wrong is said once, here.
    let as_server = |at| servers.verify_server_cert(&chain[0], &chain[1..], &name, &[], at);
    let as_client = |at| clients.verify_client_cert(&chain[0], &chain[1..], at);
    as_server(UnixTime::now()).and(as_client(UnixTime::now())).map_err(|error| {
        certificate.problem(format!(
            "{error}. It must be current, come from an authority in {}, and be good for both \
             server and client authentication",
            authority.path.display()
        ))
    })?;
    // Each refusal names a certificate of the chain that expires earlier still.
    let mut expires = UnixTime::since_unix_epoch(END_OF_TIME);
    while let Err(rustls::Error::InvalidCertificate(CertificateError::ExpiredContext {
        not_after,
        ..
    })) = as_server(expires)
    {
        expires = not_after;
    }

    let mismatch = |error| {
        key_file.problem(format!("is no usable key for {}: {error}", certificate.path.display()))
    };
    let client = client.with_client_auth_cert(chain.clone(), key.clone_key()).map_err(mismatch)?;
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring has them")
        .with_client_cert_verifier(clients)
        .with_single_cert(chain, key)
        .map_err(mismatch)?;
    server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    let member = Membership { name, server: Arc::new(server), expires };
    Ok(Tls { client: over_http2(client), member: Some(member) })
}
