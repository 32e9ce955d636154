//! The value of `--since`.

use std::time::SystemTime;

use chrono::DateTime;
use watchd_proto::faults::wall_clock;

/// A time with its zone, or how long ago. A bare number or a time with no zone could mean too much.
pub fn parse_since(text: &str) -> Result<SystemTime, String> {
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
}
