//! `watchd certificate issue`.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use watchd_net::{MEMBER_SUFFIX, TextFile, member_name};
use watchd_proto::faults::wall_clock;

use crate::client::parse_duration;

const AUTHORITY_VALIDITY: Duration = Duration::from_secs(20 * 365 * 86_400);
/// For machines whose clocks are behind this one's.
const BACKDATING: Duration = Duration::from_secs(3600);

#[derive(Args)]
pub struct Certificate {
    /// The names or IP addresses by which clients reach the member. The first names the files
    #[arg(required = true, value_name = "HOST")]
    hosts: Vec<String>,
    /// Where the files go. The authority there, ca.crt and ca.key, is made if there is none
    #[arg(long, env = "WATCHD_CERTIFICATE_DIR", value_name = "DIR")]
    dir: PathBuf,
    /// Members accept only peers whose certificates name the same cluster [default: that of the certificates in DIR, or watchd]
    #[arg(long, env = "WATCHD_CLUSTER", value_name = "NAME")]
    cluster: Option<String>,
    /// When it expires
    #[arg(long, env = "WATCHD_VALID_FOR", value_name = "DURATION", default_value = "365d", value_parser = parse_duration)]
    valid_for: Duration,
}

fn described(
    name: &str,
    hosts: Vec<String>,
    valid_for: Duration,
) -> anyhow::Result<CertificateParams> {
    let mut params = CertificateParams::new(hosts)?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (wall_clock() - BACKDATING).into();
    params.not_after = (wall_clock() + valid_for).into();
    Ok(params)
}

pub fn describe_authority(name: &str) -> anyhow::Result<CertificateParams> {
    let mut params = described(name, Vec::new(), AUTHORITY_VALIDITY)?;
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    Ok(params)
}

pub fn describe_member(
    name: &str,
    hosts: Vec<String>,
    valid_for: Duration,
) -> anyhow::Result<CertificateParams> {
    let mut params = described(name, hosts, valid_for)?;
    params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
    params.extended_key_usages =
        vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
    params.use_authority_key_identifier_extension = true;
    Ok(params)
}

/// Whole or not at all, since a running member may be reading it.
pub fn replace(path: &Path, text: &str, mode: u32) -> anyhow::Result<()> {
    let write = || {
        let directory = path.parent().filter(|parent| *parent != Path::new(""));
        let mut draft = tempfile::NamedTempFile::new_in(directory.unwrap_or(Path::new(".")))?;
        draft.write_all(text.as_bytes())?;
        draft.as_file().set_permissions(fs::Permissions::from_mode(mode))?;
        draft.as_file().sync_all()?;
        draft.persist(path).map_err(|failure| failure.error)
    };
    write().map(drop).with_context(|| format!("cannot write {}", path.display()))
}

impl Certificate {
    pub fn run(self) -> anyhow::Result<()> {
        let Self { mut hosts, dir, cluster, valid_for } = self;
        let member =
            cluster.map_or_else(|| member_name_in(&dir), |name| Ok(name + MEMBER_SUFFIX))?;
        ensure!(
            ServerName::try_from(member.as_str()).is_ok(),
            "--cluster takes letters, digits and hyphens"
        );
        for host in &hosts {
            ensure!(
                ServerName::try_from(host.trim_start_matches("*.")).is_ok()
                    && !host.ends_with(MEMBER_SUFFIX),
                "{host:?} is not a host's name or IP address: leave out any scheme and port"
            );
        }
        let stem = hosts[0].trim_start_matches("*.").to_owned();
        ensure!(stem != "ca", "its files would replace the authority's: name another host first");
        fs::create_dir_all(&dir).with_context(|| format!("cannot create {}", dir.display()))?;
        let authority = authority(&dir)?;

        hosts.push(member);
        let params = describe_member(&stem, hosts, valid_for)?;
        let key = KeyPair::generate()?;
        let [certificate_path, key_path, authority_path] =
            [format!("{stem}.crt"), format!("{stem}.key"), "ca.crt".into()]
                .map(|name| dir.join(name));
        replace(&key_path, &key.serialize_pem(), 0o600)?;
        replace(&certificate_path, &params.signed_by(&key, &authority)?.pem(), 0o644)?;
        let [certificate, key, authority] =
            [&certificate_path, &key_path, &authority_path].map(|path| path.display());
        Ok(writeln!(
            std::io::stdout(),
            "--tls-cert {certificate} --tls-key {key} --tls-ca {authority}"
        )?)
    }
}

/// So that a renewal stays in its cluster.
fn member_name_in(dir: &Path) -> anyhow::Result<String> {
    let paths = fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    let certificates = paths.filter(|path| path.extension().is_some_and(|kind| kind == "crt"));
    let name =
        |path| Some(member_name(&CertificateDer::from_pem_file(path).ok()?)?.to_str().into_owned());
    let mut names: BTreeSet<String> = certificates.filter_map(name).collect();
    ensure!(
        names.len() <= 1,
        "{} has certificates of several clusters: give --cluster",
        dir.display()
    );
    Ok(names.pop_first().unwrap_or_else(|| format!("watchd{MEMBER_SUFFIX}")))
}

fn authority(dir: &Path) -> anyhow::Result<Issuer<'static, KeyPair>> {
    let certificate_path = dir.join("ca.crt");
    let key_path = dir.join("ca.key");
    let key = match certificate_path.exists() || key_path.exists() {
        true => KeyPair::from_pem(&TextFile::read(&key_path)?.text).context("cannot use ca.key")?,
        false => KeyPair::generate()?,
    };
    // Named after its key, so that the key alone is enough to issue more.
    let digest = watchd_net::server::digest(&key.public_key_pem());
    let name = format!("watchd authority {}", hex::encode(&digest[..8]));
    let params = describe_authority(&name)?;
    if !key_path.exists() {
        replace(&key_path, &key.serialize_pem(), 0o600)?;
    }
    if !certificate_path.exists() {
        replace(&certificate_path, &params.self_signed(&key)?.pem(), 0o644)?;
    }
    ensure!(
        contains_name(&TextFile::read(&certificate_path)?, &name),
        "{} was not made by this command, from this ca.key: issue certificates where it was made, \
         or choose another --dir",
        certificate_path.display()
    );
    Ok(Issuer::new(params, key))
}

fn contains_name(certificates: &TextFile, name: &str) -> bool {
    let mut all = CertificateDer::pem_slice_iter(certificates.text.as_bytes()).flatten();
    all.any(|der| der.windows(name.len()).any(|part| part == name.as_bytes()))
}
