//! The values that flags and HTTP parameters share.

use std::time::{Duration, SystemTime};

use chrono::DateTime;
use serde_json::value::RawValue;
use watchd_proto::faults::wall_clock;
use watchd_sdk::{BadLogPosition, BadVersion, Fresh, Selection, Version};

/// `500ms`, `30s` or `2h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    const LONGEST: Duration = Duration::from_secs(100 * 365 * 86_400);
    let text = text.trim();
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    duration
        .map(|duration| duration.min(LONGEST))
        .ok_or_else(|| "expected a duration, such as 500ms, 30s or 2h".into())
}

/// One value, or a JSON array of values.
pub fn parse_key(text: &str) -> Result<Vec<String>, String> {
    // Anything that is not a JSON array is a value, so a text key may start with a bracket.
    let array = text.trim_start().starts_with('[').then(|| serde_json::from_str(text));
    let Some(Ok::<Vec<&RawValue>, _>(values)) = array else {
        return Ok(vec![text.to_owned()]);
    };
    let value = |value: &&RawValue| match serde_json::from_str::<Option<String>>(value.get()) {
        Ok(Some(text)) => Ok(text),
        Ok(None) => Err("no key column is ever null".to_owned()),
        // As it was typed, so that a number keeps all of its digits.
        Err(_) => Ok(value.get().to_owned()),
    };
    values.iter().map(value).collect()
}

/// What a watch asks for beyond the plain stream.
#[derive(Clone, Copy)]
pub struct Extras {
    pub patch: bool,
    pub old: bool,
}

impl Extras {
    pub fn add_to(self, selection: Selection) -> Selection {
        let selection = if self.patch { selection.patch() } else { selection };
        if self.old { selection.old() } else { selection }
    }
}

#[derive(Clone, Copy)]
pub enum Until {
    Now,
    Version(Version),
}

pub fn parse_until(text: &str) -> Result<Until, String> {
    match text.trim() {
        "now" => Ok(Until::Now),
        _ => text
            .parse()
            .map(Until::Version)
            .map_err(|error: BadVersion| format!("{error}, or say `now`")),
    }
}

/// A duration needs its unit here: whoever writes 500 may mean milliseconds.
pub(crate) fn parse_fresh(text: &str) -> Result<Fresh, String> {
    let text = text.trim();
    let within = || humantime::parse_duration(text).ok().map(Fresh::Within);
    match text {
        "linearizable" => Ok(Fresh::Linearizable),
        "any" => Ok(Fresh::Any),
        _ if text.contains('/') => {
            text.parse().map(Fresh::Written).map_err(|bad: BadLogPosition| bad.to_string())
        }
        _ => (text.parse().ok().map(Fresh::AtLeast).or_else(within)).ok_or_else(|| {
            "expected linearizable, any, a duration such as 2s, a version or a log position".into()
        }),
    }
}

/// A time with its zone, or how long ago. A bare number or a time with no zone could mean too much.
pub fn parse_since(text: &str) -> Result<SystemTime, String> {
    let text = text.trim();
    if let Ok(ago) = humantime::parse_duration(text) {
        return Ok(wall_clock()
            .checked_sub(ago)
            .unwrap_or(SystemTime::UNIX_EPOCH)
            .max(SystemTime::UNIX_EPOCH));
    }
    // The second is as PostgreSQL prints it.
    let time = DateTime::parse_from_rfc3339(text)
        .or_else(|_| DateTime::parse_from_str(text, "%Y-%m-%d %H:%M:%S%.f%#z"));
    let expected = "expected a duration such as 90s or 2h, or a time with its zone such as 2026-01-31T09:30:00Z";
    time.map(|time| SystemTime::from(time).max(SystemTime::UNIX_EPOCH)).map_err(|_| expected.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_needs_its_zone_and_a_duration_its_unit() {
        let utc = humantime::parse_rfc3339("2026-01-31T09:30:00.5Z").unwrap();
        for text in ["2026-01-31T10:30:00.5+01:00", "2026-01-31 04:30:00.5-05"] {
            assert_eq!(parse_since(text), Ok(utc), "{text}");
        }
        for text in ["2026-01-31 09:30:00", "2026-01-31", "1769851800", ""] {
            assert!(parse_since(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_key_is_a_value_or_an_array_whose_numbers_keep_their_digits() {
        assert_eq!(parse_key("[x").unwrap(), ["[x"]);
        assert_eq!(
            parse_key(r#"[12345678901234567890.10, "a\"b", true]"#).unwrap(),
            ["12345678901234567890.10", "a\"b", "true"]
        );
        assert!(parse_key("[null]").is_err());
    }
}
