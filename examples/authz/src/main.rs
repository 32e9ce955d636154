//! An authorization service. Its replicas share the tenants, and any of them takes any request:
//!
//! ```text
//! GET /tenants/7/check?user=ada&resource=ledger[&after=VERSION]  ->  {"allowed":true,"version":"..."}
//! POST /token                                                    ->  a VERSION that covers your commits
//! ```

mod access;

use std::time::Duration;

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::routing::{get, post};
use axum::{Json, Router};
use clap::Parser;
use serde::{Deserialize, Serialize};
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use watchd_sdk::{Error, Fresh, Version};

use crate::access::Access;

/// A revocation takes effect within this, or requests fail.
const STALENESS_MAX: Duration = Duration::from_secs(1);

#[derive(Parser)]
struct Flags {
    /// Any watchd node, or several with commas between them
    #[arg(long, env = "WATCHD_ENDPOINT", default_value = "127.0.0.1:7400")]
    endpoint: String,
    #[arg(long, env = "AUTHZ_LISTEN", default_value = "127.0.0.1:8080")]
    listen: String,
    /// Where the other replicas reach this one [default: the address it listens on]
    #[arg(long, env = "AUTHZ_ADVERTISE")]
    advertise: Option<String>,
}

#[derive(Deserialize)]
struct Question {
    user: String,
    resource: String,
    after: Option<String>,
}

#[derive(Serialize)]
struct Decision {
    allowed: bool,
    version: String,
    /// Absent if no replica had the tenant loaded.
    epoch: Option<u64>,
}

async fn check(
    State(access): State<Access>,
    Path(tenant): Path<i64>,
    Query(question): Query<Question>,
) -> Result<Json<Decision>, Error> {
    let mut answer = access::may_open(
        &access,
        tenant,
        &question.user,
        &question.resource,
        Fresh::Within(STALENESS_MAX),
    )
    .await?;
    // A token asks for more than the usual freshness, never for less.
    if let Some(token) = question.after {
        let token = token.parse::<Version>()?;
        answer = access::may_open(
            &access,
            tenant,
            &question.user,
            &question.resource,
            Fresh::AtLeast(token),
        )
        .await?;
    }
    Ok(Json(Decision {
        allowed: answer.value,
        version: answer.version.to_string(),
        epoch: answer.epoch.map(|epoch| epoch.0),
    }))
}

async fn ready(State(access): State<Access>) -> StatusCode {
    if access.is_ready() { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

fn tenant_of(request: &Parts) -> Option<String> {
    Some(request.uri.path().strip_prefix("/tenants/")?.split('/').next()?.to_owned())
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().init();
    let flags = Flags::parse();
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let listener = TcpListener::bind(&flags.listen).await?;
    let watchd = watchd_sdk::connect(&flags.endpoint).await?;
    let access = access::join(&watchd, flags.advertise.as_ref().unwrap_or(&flags.listen)).await?;

    let client = watchd.clone();
    let token = async move || watchd.barrier().await.map(|version| version.to_string());
    let app = Router::new()
        .route("/tenants/{tenant}/check", get(check))
        .route("/token", post(token))
        .route("/readyz", get(ready))
        .route("/metrics", get(async move || client.metrics()))
        .layer(access.forward_layer(tenant_of))
        .with_state(access.clone());

    // It serves until its tenants have new owners, and only then stops taking requests.
    let left = async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        if let Err(error) = access.leave().await {
            eprintln!("{error}");
        }
    };
    Ok(axum::serve(listener, app).with_graceful_shutdown(left).await?)
}
