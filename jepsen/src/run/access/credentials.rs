//! A secured cluster's certificates and tokens, made with the product's own commands.

use std::path::{Path, PathBuf};

use anyhow::ensure;
use watchd_sdk::Options;

use crate::history::access::Token;
use crate::run::child;
use crate::run::workload::TABLES;

/// Every member listens on this host, so they share one certificate.
const HOST: &str = "127.0.0.1";
/// The resource that `--monitor` grants.
pub(super) const METRICS: &str = "metrics";

/// Somebody with a token.
#[derive(Clone)]
pub struct TokenOwner {
    pub(super) token: Token,
    pub(super) secret: String,
    /// Its text in the tokens file.
    pub(super) entry: String,
}

#[derive(Clone)]
pub struct Credentials {
    pub(super) dir: PathBuf,
    /// It trusts the cluster's authority alone.
    pub http: reqwest::Client,
    /// Of the watches and views, which read every table.
    pub(super) consumer: TokenOwner,
    /// It may read only the last table.
    pub(super) neighbour: TokenOwner,
}

/// What it prints.
async fn watchd_in(dir: &Path, arguments: &[&str]) -> anyhow::Result<String> {
    let output = child::watchd(arguments)?.current_dir(dir).output().await?;
    ensure!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    Ok(String::from_utf8(output.stdout)?.trim().to_owned())
}

pub(super) async fn issue_certificate(dir: &Path) -> anyhow::Result<()> {
    watchd_in(dir, &["certificate", "issue", "--dir", ".", HOST]).await.map(drop)
}

/// Its entry goes in a file of its own, which no member reads.
pub(super) async fn issue_token(
    dir: &Path,
    name: &str,
    grants: &[&str],
) -> anyhow::Result<TokenOwner> {
    let file = format!("{name}.toml");
    let mut arguments = vec!["token", "add", name, "--tokens", &file];
    for grant in grants {
        match *grant {
            METRICS => arguments.push("--monitor"),
            table => arguments.extend(["--read", table]),
        }
    }
    let secret = watchd_in(dir, &arguments).await?;
    let grants = grants.iter().map(ToString::to_string).collect();
    let token = Token { name: name.into(), grants, revoked: None };
    Ok(TokenOwner { token, secret, entry: std::fs::read_to_string(dir.join(file))? })
}

impl Credentials {
    pub async fn create(root: &Path) -> anyhow::Result<Self> {
        let dir = root.join("credentials");
        std::fs::create_dir(&dir)?;
        issue_certificate(&dir).await?;
        // It fails only if the process has a provider already.
        #[allow(deprecated, reason = "the members use ring too")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let authority = reqwest::Certificate::from_pem(&std::fs::read(dir.join("ca.crt"))?)?;
        let credentials = Self {
            http: reqwest::Client::builder().no_proxy().tls_certs_only([authority]).build()?,
            consumer: issue_token(&dir, "consumer", &TABLES).await?,
            neighbour: issue_token(&dir, "neighbour", &TABLES[TABLES.len() - 1..]).await?,
            dir,
        };
        credentials.write_tokens("")?;
        Ok(credentials)
    }

    /// Those that are never revoked.
    pub fn lasting_tokens(&self) -> [Token; 2] {
        [self.consumer.token.clone(), self.neighbour.token.clone()]
    }

    pub fn tokens_file(&self) -> PathBuf {
        self.dir.join("tokens.toml")
    }

    /// Replaces the members' file in one step, by the lasting tokens and then `more`.
    pub(super) fn write_tokens(&self, more: &str) -> anyhow::Result<()> {
        let draft = self.dir.join("tokens.new");
        std::fs::write(&draft, [&self.consumer.entry, &self.neighbour.entry, more].join("\n"))?;
        Ok(std::fs::rename(draft, self.tokens_file())?)
    }

    /// The authority, the members' certificate, and its key.
    fn tls_files(&self) -> [PathBuf; 3] {
        ["ca.crt".into(), format!("{HOST}.crt"), format!("{HOST}.key")]
            .map(|name| self.dir.join(name))
    }

    /// For a member, and for the operator's commands.
    pub fn tls_flags(&self) -> Vec<String> {
        let flags = ["--tls-ca", "--tls-cert", "--tls-key"].into_iter().zip(self.tls_files());
        flags.map(|(flag, path)| format!("{flag}={}", path.display())).collect()
    }

    /// These need no token, so they work whatever is done to the tokens file.
    pub fn member_options(&self) -> Options {
        let [authority, certificate, key] = self.tls_files();
        Options::default().tls_ca(authority).as_member(certificate, key)
    }

    pub fn consumer_options(&self) -> Options {
        self.options_of(&self.consumer)
    }

    pub(super) fn options_of(&self, owner: &TokenOwner) -> Options {
        let [authority, ..] = self.tls_files();
        Options::default().tls_ca(authority).token(&owner.secret)
    }
}
