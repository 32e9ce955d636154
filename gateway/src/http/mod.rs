//! The HTTP API, which `openapi.yaml` describes.

mod body;
mod query;
mod shard;

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::Body;
use axum::extract::{Extension, State};
use axum::http::header::{ACCEPT, CACHE_CONTROL, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, Version as Protocol};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use tonic::{Code, Status};
use watchd_net::server::{Grant, error_response};
use watchd_sdk::{Cursor, Fresh, KeyValues, Lookup, Version};

use self::body::Framing;
use self::query::Query;
use crate::arguments::{parse_fresh, parse_key, parse_since, parse_until};
use crate::following::{End, Start};
use crate::lines::write_row;
use crate::reads::{CALLER_HEADER, Reads, Scanned, status_of};
use crate::report::{Report, fetch};

const JSON: &str = "application/json";
const LAST_EVENT_ID: &str = "last-event-id";
const VERSION_HEADER: HeaderName = HeaderName::from_static("watchd-version");
const MISSING_INDEX_HEADER: HeaderName = HeaderName::from_static("watchd-missing-index");
const BUFFERING_HEADER: HeaderName = HeaderName::from_static("x-accel-buffering");
/// Short, so that a dashboard soon shows that no coordinator leads.
const STATUS_TIMEOUT: Duration = Duration::from_secs(2);
/// Holds 1,024 of the longest names, with every byte percent-encoded, and a cursor over them.
const FORM_BYTES_MAX: usize = 1 << 20;
const FORM_TIMEOUT: Duration = Duration::from_secs(30);

struct Refusal(Status);

impl From<Status> for Refusal {
    fn from(status: Status) -> Self {
        Self(status)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        error_response(&self.0)
    }
}

type Answer = Result<Response, Refusal>;
type Caller = Extension<Arc<Grant>>;

pub fn routes(reads: Reads) -> Router {
    let description = async || answer("application/yaml", include_str!("openapi.yaml"));
    Router::new()
        .route("/v1/watch", get(watch).post(watch))
        .route("/v1/scan", get(scan))
        .route("/v1/get", get(get_row))
        .route("/v1/get-many", get(get_rows).post(get_rows))
        .route("/v1/barrier", get(barrier))
        .route("/v1/status", get(status))
        .route("/v1/openapi.yaml", get(description))
        .with_state(reads)
}

/// Nothing on the way may keep it, or hold it back.
pub fn answer(content_type: &'static str, body: impl Into<Body>) -> Response {
    let mut response = Response::new(body.into());
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    headers.insert(CACHE_CONTROL, const { HeaderValue::from_static("no-store") });
    headers.insert(X_CONTENT_TYPE_OPTIONS, const { HeaderValue::from_static("nosniff") });
    headers.insert(BUFFERING_HEADER, const { HeaderValue::from_static("no") });
    response
}

fn at(version: Version, response: Response) -> Response {
    ([(VERSION_HEADER, version.to_string())], response).into_response()
}

fn caller(headers: &HeaderMap) -> Option<&[u8]> {
    headers.get(CALLER_HEADER).map(HeaderValue::as_bytes)
}

/// In HTTP/1.0 a body ends with its connection, so one that was cut short would look whole.
fn check_end_is_marked(protocol: Protocol) -> Result<(), Status> {
    let advice = "this needs HTTP/1.1 or later. Behind nginx, set proxy_http_version 1.1";
    (protocol >= Protocol::HTTP_11).then_some(()).ok_or_else(|| Status::invalid_argument(advice))
}

fn start(query: &Query, headers: &HeaderMap) -> Result<Start, Status> {
    let resumed = headers.get(LAST_EVENT_ID).filter(|id| !id.is_empty()).map(|id| {
        let cursor = String::from_utf8_lossy(id.as_bytes()).parse::<Cursor>();
        cursor.map_err(|bad| Status::invalid_argument(format!("Last-Event-ID: {bad}")))
    });
    match (
        resumed.transpose()?,
        query.optional("after", str::parse)?,
        query.optional("since", parse_since)?,
    ) {
        (_, Some(_), Some(_)) => Err(Status::invalid_argument("give after or since, not both")),
        (Some(cursor), ..) | (None, Some(cursor), None) => Ok(Start::After(cursor)),
        (None, None, Some(time)) => Ok(Start::Since(time)),
        (None, None, None) => Ok(Start::Snapshot),
    }
}

/// A URL holds at most 64 KiB, which is too little for many long names.
async fn read_form(body: Body) -> Result<String, Status> {
    let read = tokio::time::timeout(FORM_TIMEOUT, axum::body::to_bytes(body, FORM_BYTES_MAX)).await;
    let form = read.ok().and_then(|bytes| String::from_utf8(bytes.ok()?.into()).ok());
    form.ok_or_else(|| {
        Status::invalid_argument(format!(
            "the body must be a URL-encoded form of at most {} MiB, sent within {FORM_TIMEOUT:?}",
            FORM_BYTES_MAX >> 20
        ))
    })
}

async fn watch(
    State(reads): State<Reads>,
    Extension(grant): Caller,
    protocol: Protocol,
    method: Method,
    uri: Uri,
    headers: HeaderMap,
    form: Body,
) -> Answer {
    check_end_is_marked(protocol)?;
    let form = if method == Method::POST { read_form(form).await? } else { String::new() };
    let query = Query::with_form(
        &uri,
        &form,
        &[
            "table",
            "from",
            "to",
            "prefix",
            "where",
            "where-null",
            "columns",
            "text",
            "patch",
            "old",
            "shard",
            "after",
            "since",
            "until",
            "timeout",
        ],
    )?;
    let names_events = |accepted: &HeaderValue| {
        accepted.to_str().is_ok_and(|accepted| accepted.contains(Framing::Events.content_type()))
    };
    let framing = if headers.get_all(ACCEPT).iter().any(names_events) {
        Framing::Events
    } else {
        Framing::Lines
    };
    let start = start(&query, &headers)?;
    let timeout = query.timeout()?;
    let end = query.optional("until", parse_until)?.map(|until| End { until, timeout });
    let text = query.flag("text")?;
    let may_pass = |status: &Status| match status.code() {
        Code::Unavailable => true,
        // The table was there when the watch began, and may come back.
        Code::FailedPrecondition => headers.contains_key(LAST_EVENT_ID),
        _ => false,
    };
    let reads = reads.with_timeout(timeout).on_behalf_of(caller(&headers));
    let selected = (query.selections()?, query.scope()?.prefix_columns());
    let body = match reads.watch(grant, selected, start, end).await {
        Ok(signals) => body::of_signals(signals, framing, text),
        // An EventSource tries again after a broken stream, and never after a refusal.
        Err(status) if framing == Framing::Events && may_pass(&status) => {
            Body::from_stream(framing.failure(status))
        }
        Err(status) => return Err(status.into()),
    };
    Ok(answer(framing.content_type(), body))
}

fn fresh(query: &Query) -> Result<Fresh, Status> {
    Ok(query.optional("fresh", parse_fresh)?.unwrap_or(Fresh::Linearizable))
}

const SCAN_PARAMETERS: &[&str] = &[
    "table",
    "from",
    "to",
    "prefix",
    "where",
    "where-null",
    "columns",
    "text",
    "fresh",
    "timeout",
];

async fn scan(
    State(reads): State<Reads>,
    Extension(grant): Caller,
    protocol: Protocol,
    uri: Uri,
) -> Answer {
    check_end_is_marked(protocol)?;
    let query = Query::of(&uri, SCAN_PARAMETERS)?;
    let reads = reads.with_timeout(query.timeout()?);
    let text = query.flag("text")?;
    let Scanned { version, missing_index, rows } =
        reads.scan(&grant, query.selection()?, fresh(&query)?).await?;
    let mut response = answer(Framing::Lines.content_type(), body::of_rows(rows, text));
    if let Some(column) = missing_index {
        const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_');
        let column = utf8_percent_encode(&column, ENCODED).to_string();
        response = ([(MISSING_INDEX_HEADER, column)], response).into_response();
    }
    Ok(at(version, response))
}

const GET_PARAMETERS: &[&str] =
    &["table", "key", "where", "where-null", "columns", "text", "fresh", "timeout"];

async fn look_up(
    reads: &Reads,
    grant: &Grant,
    query: &Query<'_>,
    keys: &[KeyValues],
) -> Result<Lookup, Status> {
    reads.with_timeout(query.timeout()?).get(grant, &query.selection()?, keys, fresh(query)?).await
}

async fn get_row(State(reads): State<Reads>, Extension(grant): Caller, uri: Uri) -> Answer {
    let query = Query::of(&uri, GET_PARAMETERS)?;
    let text = query.flag("text")?;
    let key = query.required("key", parse_key)?.into();
    let Lookup { version, rows, .. } = look_up(&reads, &grant, &query, &[key]).await?;
    let Some(row) = &rows[0] else {
        let absent = Status::not_found(format!("there is no such row at version {version}"));
        return Ok(at(version, error_response(&absent)));
    };
    let mut json = Vec::with_capacity(2 * row.cells().len());
    write_row(row, text, &mut json);
    json.push(b'\n');
    Ok(at(version, answer(JSON, json)))
}

async fn get_rows(
    State(reads): State<Reads>,
    Extension(grant): Caller,
    method: Method,
    uri: Uri,
    form: Body,
) -> Answer {
    let form = if method == Method::POST { read_form(form).await? } else { String::new() };
    let query = Query::with_form(&uri, &form, GET_PARAMETERS)?;
    let text = query.flag("text")?;
    let Lookup { version, rows, .. } = look_up(&reads, &grant, &query, &query.keys()?).await?;
    let mut json = format!(r#"{{"version":"{version}","rows":["#).into_bytes();
    for row in &rows {
        match row {
            Some(row) => write_row(row, text, &mut json),
            None => json.extend_from_slice(b"null"),
        }
        json.push(b',');
    }
    json.pop();
    json.extend_from_slice(b"]}\n");
    Ok(at(version, answer(JSON, json)))
}

async fn barrier(State(reads): State<Reads>, uri: Uri, headers: HeaderMap) -> Answer {
    let reads = reads.with_timeout(Query::of(&uri, &["timeout"])?.timeout()?);
    let version = reads.on_behalf_of(caller(&headers)).client.barrier().await.map_err(status_of)?;
    Ok(at(version, answer(JSON, format!("{{\"version\":\"{version}\"}}\n"))))
}

async fn status(State(reads): State<Reads>, Extension(grant): Caller, uri: Uri) -> Answer {
    Query::of(&uri, &[])?;
    let mut status = fetch(&reads.client, STATUS_TIMEOUT).await.map_err(status_of)?;
    if !grant.reads_all() {
        status.hide_sink_errors();
    }
    let report =
        Report::new(status).map_err(|malformed| Status::unavailable(malformed.to_string()))?;
    let json =
        serde_json::to_string(&report).map_err(|error| Status::internal(error.to_string()))?;
    Ok(answer(JSON, json + "\n"))
}
