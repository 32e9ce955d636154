//! Certificates, and who counts as a member.
//!
//! An authority may be shared with other clusters and other software. So a member's certificate
//! also names its cluster, in a DNS name that can never be a host's, and members accept only peers
//! that have the same one. Clients check the host that they dial, as any TLS client does.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use rustls::client::danger::ServerCertVerifier;
use rustls::client::{WebPkiServerVerifier, verify_server_cert_signed_by_trust_anchor};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::WebPkiClientVerifier;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig};

use super::{MINOR_VERSIONS, client_builder, provider, server_builder};
use crate::reload::{Files, Reloading};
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
    pub authorities: Authorities,
    pub client: Arc<ClientConfig>,
    pub member: Option<MemberIdentity>,
}

#[cfg_attr(not(feature = "server"), allow(dead_code))]
pub struct MemberIdentity {
    /// It ends in [`MEMBER_SUFFIX`].
    pub name: ServerName<'static>,
    pub server: Arc<ServerConfig>,
    pub expires: UnixTime,
    key: Arc<CertifiedKey>,
}

/// The trusted certificate authorities: one at least.
pub struct Authorities {
    roots: Arc<RootCertStore>,
    servers: Arc<WebPkiServerVerifier>,
    clients: Arc<dyn ClientCertVerifier>,
}

impl TlsFiles {
    pub(crate) fn load(self) -> Result<Arc<Reloading<Tls>>, BadFile> {
        let member = self.member.into_iter().flat_map(<[PathBuf; 2]>::from);
        Reloading::new([self.authority].into_iter().chain(member).collect(), make, salvage)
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

impl Authorities {
    fn new(roots: RootCertStore) -> Option<Self> {
        let roots = Arc::new(roots);
        let servers = WebPkiServerVerifier::builder_with_provider(roots.clone(), provider());
        let clients = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider());
        let clients = clients.allow_unauthenticated().build().ok()?;
        Some(Self { roots, servers: servers.build().ok()?, clients })
    }

    fn parse(certificates: Vec<CertificateDer<'_>>) -> Option<Self> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates);
        Self::new(roots)
    }

    /// Whether the chain is current and leads to one of them, for a server or for a client.
    pub fn check(&self, chain: &[CertificateDer<'_>]) -> Result<(), rustls::Error> {
        let (leaf, rest) = chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        let now = UnixTime::now();
        let algorithms = provider().signature_verification_algorithms.all;
        let parsed = leaf.try_into()?;
        verify_server_cert_signed_by_trust_anchor(&parsed, &self.roots, rest, now, algorithms)
            .or_else(|_| self.clients.verify_client_cert(leaf, rest, now).map(drop))
    }

    /// The authority that `chain` comes from.
    fn issuer_of(&self, chain: &[CertificateDer<'_>]) -> Option<Self> {
        let roots = self.roots.roots.iter().cloned();
        let mut each = roots.filter_map(|root| Self::new(RootCertStore::from_iter([root])));
        each.find(|authority| authority.check(chain).is_ok())
    }
}

impl Tls {
    fn new(authorities: Authorities, member: Option<MemberIdentity>) -> Self {
        let client =
            client_builder(MINOR_VERSIONS).with_webpki_verifier(authorities.servers.clone());
        let mut client = match &member {
            Some(member) => client
                .with_client_cert_resolver(Arc::new(SingleCertAndKey::from(member.key.clone()))),
            None => client.with_no_client_auth(),
        };
        client.alpn_protocols = vec![b"h2".to_vec()];
        Self { authorities, client: Arc::new(client), member }
    }
}

impl MemberIdentity {
    fn new(
        authorities: &Authorities,
        name: ServerName<'static>,
        key: Arc<CertifiedKey>,
        expires: UnixTime,
    ) -> Self {
        let mut server = server_builder()
            .with_client_cert_verifier(authorities.clients.clone())
            .with_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone())));
        server.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
        Self { name, server: Arc::new(server), expires, key }
    }
}

fn make(files: &[TextFile], before: Option<&Tls>) -> Result<Tls, BadFile> {
    let authority = &files[0];
    let authorities = Authorities::parse(certificates(authority)?)
        .ok_or_else(|| authority.problem("has no usable certificate"))?;
    let [_, certificate, key_file] = files else { return Ok(Tls::new(authorities, None)) };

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
        let new = name.to_str();
        let old = before.name.to_str();
        return Err(certificate.problem(format!("it names {new}, but this is a member of {old}")));
    }

    // What every peer would find wrong is said once, here.
    let Authorities { servers, clients, .. } = &authorities;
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

    let key = CertifiedKey::from_der(chain, key, &provider()).map_err(|error| {
        key_file.problem(format!("is no usable key for {}: {error}", certificate.path.display()))
    })?;
    let member = MemberIdentity::new(&authorities, name, Arc::new(key), expires);
    Ok(Tls::new(authorities, Some(member)))
}

/// A member keeps its certificate, and trusts the authorities that their file still has. If that
/// has none, it trusts only its own, without which there is no cluster.
fn salvage(files: &Files, before: &Tls) -> Option<Tls> {
    let text = files[0].as_ref().map_or("", |file| &file.text);
    let intact = CertificateDer::pem_slice_iter(text.as_bytes()).flatten().collect();
    let own = || before.authorities.issuer_of(&before.member.as_ref()?.key.cert);
    let authorities = Authorities::parse(intact).or_else(own)?;
    let member = before.member.as_ref().map(|member| {
        MemberIdentity::new(&authorities, member.name.clone(), member.key.clone(), member.expires)
    });
    Some(Tls::new(authorities, member))
}
