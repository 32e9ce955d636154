//! Reading and writing Secrets, with a Role that names each of them.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use reqwest::header::CONTENT_TYPE;
use reqwest::{Certificate, Client, RequestBuilder, StatusCode};
use serde::Deserialize;
use serde_json::json;
use watchd_net::TextFile;

const CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Without these, Helm and Argo CD delete a Secret that an older chart had among its manifests.
const KEEP: [(&str, &str); 3] = [
    ("helm.sh/resource-policy", "keep"),
    ("argocd.argoproj.io/sync-options", "Prune=false"),
    ("argocd.argoproj.io/compare-options", "IgnoreExtraneous"),
];

type Strings = BTreeMap<String, String>;

pub struct Secrets {
    client: Client,
    /// Of the namespace's Secrets.
    url: String,
    token: String,
    labels: Strings,
}

/// A Secret as it was read. It is empty if there was none.
#[derive(Default, Deserialize)]
pub struct Stored {
    metadata: Metadata,
    /// Decoded.
    #[serde(default)]
    data: Strings,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: Option<String>,
    #[serde(default)]
    annotations: Strings,
}

pub struct Contents {
    pub kind: &'static str,
    pub data: Vec<(&'static str, String)>,
    pub annotations: Vec<(&'static str, String)>,
}

impl Contents {
    pub fn opaque(key: &'static str, value: String) -> Self {
        Self { kind: "Opaque", data: vec![(key, value)], annotations: Vec::new() }
    }
}

impl Stored {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    pub fn exists(&self) -> bool {
        self.metadata.resource_version.is_some()
    }

    pub fn value(&self, key: &str) -> Option<&str> {
        self.data.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.metadata.annotations.get(key).map(String::as_str)
    }
}

impl Secrets {
    /// As a pod does. `labels` go on every Secret that is written.
    pub fn connect(service_account: &Path, labels: Strings) -> anyhow::Result<Self> {
        let variable = |name| {
            std::env::var(name).with_context(|| format!("{name} is not set: run this in a pod"))
        };
        let host = variable("KUBERNETES_SERVICE_HOST")?;
        let host = if host.contains(':') { format!("[{host}]") } else { host };
        let port = variable("KUBERNETES_SERVICE_PORT")?;
        let read = |name| TextFile::read(&service_account.join(name)).map(|file| file.text);
        let namespace = read("namespace")?;
        watchd_net::tls::install_default_provider();
        let client = Client::builder()
            .tls_certs_only(Certificate::from_pem_bundle(read("ca.crt")?.as_bytes())?)
            .no_proxy()
            .timeout(CALL_TIMEOUT)
            .build()?;
        let url = format!("https://{host}:{port}/api/v1/namespaces/{}/secrets", namespace.trim());
        Ok(Self { client, url, token: read("token")?.trim().to_owned(), labels })
    }

    pub async fn get(&self, name: String) -> anyhow::Result<Stored> {
        let failed = || format!("cannot read the Secret {name}");
        let request = self.client.get(format!("{}/{name}", self.url));
        let Some(body) = self.send(request).await.with_context(failed)? else {
            return Ok(Stored {
                metadata: Metadata { name, ..Metadata::default() },
                ..Stored::default()
            });
        };
        let mut stored: Stored = serde_json::from_str(&body).with_context(failed)?;
        for value in stored.data.values_mut() {
            *value = String::from_utf8_lossy(&STANDARD.decode(&value).with_context(failed)?).into();
        }
        Ok(stored)
    }

    /// Fails if the Secret is no longer as in `stored`, so that two Jobs cannot undo each other.
    pub async fn put(&self, stored: &Stored, contents: Contents) -> anyhow::Result<()> {
        let Metadata { name, resource_version, .. } = &stored.metadata;
        let is_same = contents.data.iter().all(|(key, value)| stored.value(key) == Some(value));
        let data = contents.data.iter().map(|(key, value)| (key, STANDARD.encode(value)));
        let annotations = contents.annotations.iter().map(|(key, value)| (*key, value.as_str()));
        let secret = json!({
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {
                "name": name,
                "resourceVersion": resource_version,
                "labels": self.labels,
                "annotations": BTreeMap::from_iter(annotations.chain(KEEP)),
            },
            "type": contents.kind,
            "data": BTreeMap::from_iter(data),
        });
        // A server-side apply, because a Role cannot limit a POST to certain names. To create, it
        // goes by a name of its own, which conflicts with whoever was first.
        let manager = match stored.exists() {
            true => "watchd&force=true".to_owned(),
            false => format!("watchd-{:x}", rand::random::<u64>()),
        };
        let request = self.client.patch(format!("{}/{name}?fieldManager={manager}", self.url));
        let request = request.header(CONTENT_TYPE, "application/apply-patch+yaml");
        let answer = self.send(request.body(secret.to_string())).await;
        answer
            .and_then(|body| body.context("its namespace is gone"))
            .with_context(|| format!("cannot write the Secret {name}"))?;
        eprintln!("{} the Secret {name}", if is_same { "kept" } else { "wrote" });
        Ok(())
    }

    /// `None` for 404.
    async fn send(&self, request: RequestBuilder) -> anyhow::Result<Option<String>> {
        let response = request.bearer_auth(&self.token).send().await?;
        let status = response.status();
        let body = response.text().await?;
        if status == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        ensure!(status.is_success(), "Kubernetes answered {status}: {}", body.trim());
        Ok(Some(body))
    }
}
