//! Whether a caller shares a version of the protocol with this release.

use std::ops::RangeInclusive;

use axum::response::Response;
use hyper::header::HeaderValue;
use tonic::Status;

use crate::{PROTOCOL_HEADER, PROTOCOLS};

/// What a caller speaks that does not say, as curl and generated clients do not.
const UNSTATED: &str = "1-1";

fn parse(versions: &str) -> Option<RangeInclusive<u32>> {
    let (oldest, newest) = versions.split_once('-')?;
    Some(oldest.parse().ok()?..=newest.parse().ok()?).filter(|versions| !versions.is_empty())
}

pub fn check(stated: Option<&HeaderValue>) -> Result<(), Status> {
    compare(stated.map_or(UNSTATED, |stated| stated.to_str().unwrap_or_default()), PROTOCOLS)
}

pub fn add_own_header(mut answer: Response) -> Response {
    answer.headers_mut().insert(PROTOCOL_HEADER, HeaderValue::from_static(PROTOCOLS));
    answer
}

fn compare(caller: &str, own: &str) -> Result<(), Status> {
    let (Some(theirs), Some(ours)) = (parse(caller), parse(own)) else {
        let rule = format!("{PROTOCOL_HEADER} takes OLDEST-NEWEST, such as {own}");
        return Err(Status::invalid_argument(rule));
    };
    let outdated = if theirs.start() > ours.end() {
        "this member"
    } else if theirs.end() < ours.start() {
        "the caller"
    } else {
        return Ok(());
    };
    // Midway through an upgrade another member may do, and soon this one.
    Err(Status::unavailable(format!(
        "the caller speaks protocols {caller}, and this member (watchd {}) speaks {own}: upgrade {outdated}",
        env!("CARGO_PKG_VERSION")
    )))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_shared_version_is_enough_and_a_refusal_names_who_is_behind() {
        for (caller, own) in [("1-1", "1-1"), ("1-2", "2-3"), ("3-9", "2-3"), ("2-2", "1-3")] {
            assert!(compare(caller, own).is_ok(), "{caller} {own}");
        }
        for (caller, advice) in [
            ("1-1", "upgrade the caller"),
            ("4-5", "upgrade this member"),
            ("3-2", "such as 2-3"),
            ("2", "such as 2-3"),
        ] {
            assert!(compare(caller, "2-3").unwrap_err().message().ends_with(advice), "{caller}");
        }
    }
}
