//! `watchd chart-secrets`: the Helm chart's Job, which makes the cluster's credentials once.
//!
//! It may be stopped anywhere and run again. A Secret is written before any that is made from it.

mod certificate;
mod kubernetes;

use std::collections::BTreeMap;
use std::path::PathBuf;

use clap::Args;
use serde::Deserialize;
use toml::Table;
use watchd_net::TextFile;
use watchd_net::server::{Tokens, digest};

use self::certificate::CertificateSpec;
use self::kubernetes::{Contents, Secrets};
use super::token::new_secret;

const TOKENS_KEY: &str = "tokens.toml";

#[derive(Args)]
pub struct ChartSecrets {
    /// What to make, as the chart writes it
    #[arg(value_name = "FILE")]
    spec: PathBuf,
    /// Has the service account's token, ca.crt and namespace
    #[arg(
        long,
        env = "WATCHD_SERVICE_ACCOUNT_DIR",
        value_name = "DIR",
        default_value = "/var/run/secrets/kubernetes.io/serviceaccount"
    )]
    service_account_dir: PathBuf,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Spec {
    /// How the name of each Secret begins.
    name: String,
    labels: BTreeMap<String, String>,
    certificate: Option<CertificateSpec>,
    /// The entries of the tokens file, by name. One with no `sha256` gets a secret.
    tokens: Option<BTreeMap<String, Table>>,
}

impl ChartSecrets {
    pub async fn run(self) -> anyhow::Result<()> {
        let file = TextFile::read(&self.spec)?;
        let spec: Spec = serde_json::from_str(&file.text).map_err(|error| file.problem(error))?;
        let secrets = Secrets::connect(&self.service_account_dir, spec.labels)?;
        // First, so that no trouble with the certificate holds up a revocation.
        if let Some(entries) = spec.tokens {
            write_tokens(&secrets, &spec.name, entries).await?;
        }
        if let Some(certificate) = spec.certificate {
            certificate.write(&secrets, &spec.name).await?;
        }
        Ok(())
    }
}

async fn write_tokens(
    secrets: &Secrets,
    release: &str,
    entries: BTreeMap<String, Table>,
) -> anyhow::Result<()> {
    let file = secrets.get(format!("{release}-tokens")).await?;
    let in_force = file.value(TOKENS_KEY);
    let hash = |secret: &str| hex::encode(digest(secret));
    let mut text = String::from("# Written by the chart's Job, from auth.tokens.\n");
    let mut writes = Vec::new();
    for (name, mut entry) in entries {
        if !entry.contains_key("sha256") {
            let stored = secrets.get(format!("{release}-token-{name}")).await?;
            // A secret that was revoked stays so, even if its token is declared again.
            let is_valid = |secret: &&str| {
                !secret.is_empty() && in_force.is_none_or(|file| file.contains(&hash(secret)))
            };
            let kept = stored.value("token").map(str::trim).filter(is_valid);
            let secret = kept.map_or_else(new_secret, str::to_owned);
            entry.insert("sha256".into(), hash(&secret).into());
            writes.push((stored, Contents::opaque("token", secret)));
        }
        entry.insert("name".into(), name.into());
        text += "\n[[token]]\n";
        text.extend(entry.iter().map(|(key, value)| format!("{key} = {value}\n")));
    }
    Tokens::parse(&TextFile { path: "auth.tokens".into(), text: text.clone() })?;
    writes.push((file, Contents::opaque(TOKENS_KEY, text)));
    for (stored, contents) in writes {
        secrets.put(&stored, contents).await?;
    }
    Ok(())
}
