//! The one shape that every error has over HTTP.

use axum::Extension;
use axum::response::{IntoResponse, Response};
use hyper::StatusCode;
use hyper::header::{CACHE_CONTROL, CONTENT_TYPE};
use tonic::{Code, Status};

fn kind(code: Code) -> (StatusCode, &'static str) {
    match code {
        Code::InvalidArgument => (StatusCode::BAD_REQUEST, "invalid"),
        Code::Unauthenticated => (StatusCode::UNAUTHORIZED, "unauthenticated"),
        Code::PermissionDenied => (StatusCode::FORBIDDEN, "forbidden"),
        Code::NotFound => (StatusCode::NOT_FOUND, "no_row"),
        Code::FailedPrecondition => (StatusCode::NOT_FOUND, "no_table"),
        Code::Unimplemented => (StatusCode::NOT_FOUND, "no_route"),
        Code::Aborted => (StatusCode::CONFLICT, "other_history"),
        Code::OutOfRange => (StatusCode::GONE, "beyond_horizon"),
        Code::ResourceExhausted => (StatusCode::TOO_MANY_REQUESTS, "limit"),
        _ => (StatusCode::SERVICE_UNAVAILABLE, "unavailable"),
    }
}

/// A JSON object with a `code` for programs and a `message` for people.
pub fn describe_error(status: &Status) -> String {
    serde_json::json!({ "code": kind(status.code()).1, "message": status.message() }).to_string()
}

pub fn error_response(status: &Status) -> Response {
    let headers = [(CONTENT_TYPE, "application/json"), (CACHE_CONTROL, "no-store")];
    let body = format!("{{\"error\":{}}}\n", describe_error(status));
    (kind(status.code()).0, headers, Extension(status.code()), body).into_response()
}
