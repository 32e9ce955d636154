//! The encoding of one key column.

use uuid::Uuid;

use super::temporal::Temporal;
use super::{escaped, numeric};
use crate::pb;
use crate::value::{parse_bool, parse_bytea};

const SIGN_BIT: u64 = 1 << 63;

#[derive(Clone, Copy)]
pub(super) enum Encoding {
    Bool,
    Integer,
    Float,
    Numeric,
    Uuid,
    Bytea,
    Temporal(Temporal),
    PaddedText,
    Text,
}

impl pb::Column {
    /// How it is encoded. An array is encoded as text, whatever it holds.
    pub fn key_kind(&self) -> pb::Kind {
        if self.array { pb::Kind::Unspecified } else { self.kind() }
    }
}

impl Encoding {
    pub fn of(column: &pb::Column) -> Self {
        Self::of_kind(column.key_kind())
    }

    pub fn of_kind(kind: pb::Kind) -> Self {
        match kind {
            pb::Kind::Bool => Self::Bool,
            pb::Kind::Integer => Self::Integer,
            pb::Kind::Float => Self::Float,
            pb::Kind::Numeric => Self::Numeric,
            pb::Kind::Uuid => Self::Uuid,
            pb::Kind::Bytea => Self::Bytea,
            pb::Kind::Date => Self::Temporal(Temporal::Date),
            pb::Kind::Time => Self::Temporal(Temporal::Time),
            pb::Kind::Timestamp => Self::Temporal(Temporal::Timestamp),
            pb::Kind::Timestamptz => Self::Temporal(Temporal::Timestamptz),
            pb::Kind::PaddedText => Self::PaddedText,
            pb::Kind::Json | pb::Kind::Unspecified => Self::Text,
        }
    }

    /// Appends `text` to `key`, or nothing at all if it is not a value of this kind.
    pub fn write(self, text: &str, key: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::Bool => key.push(parse_bool(text)?.into()),
            Self::Integer => write_integer(text.parse().ok()?, key),
            Self::Float => escaped::write(canonical_float(text)?.as_bytes(), key),
            Self::Numeric => numeric::Numeric::parse(text)?.write(key),
            Self::Uuid => key.extend_from_slice(Uuid::try_parse(text).ok()?.as_bytes()),
            Self::Bytea => escaped::write(&parse_bytea(text)?, key),
            Self::Temporal(temporal) => write_integer(temporal.parse(text)?, key),
            Self::PaddedText => escaped::write(text.trim_end_matches(' ').as_bytes(), key),
            Self::Text => escaped::write(text.as_bytes(), key),
        }
        Some(())
    }

    /// How many bytes the column at the start of `key` takes, if it is all there.
    pub fn length(self, key: &[u8]) -> Option<usize> {
        let length = match self {
            Self::Bool => 1,
            Self::Integer | Self::Temporal(_) => 8,
            Self::Uuid => 16,
            Self::Numeric => numeric::length(key)?,
            Self::Bytea | Self::Float | Self::PaddedText | Self::Text => escaped::length(key)?,
        };
        (length <= key.len()).then_some(length)
    }

    /// The text of exactly one encoded column.
    pub fn read(self, encoded: &[u8]) -> Option<String> {
        match self {
            Self::Bool => ["f", "t"].get(usize::from(*encoded.first()?)).map(|&text| text.into()),
            Self::Integer => Some(read_integer(encoded)?.to_string()),
            Self::Numeric => Some(numeric::Numeric::read(encoded)?.to_string()),
            Self::Uuid => Some(Uuid::from_slice(encoded).ok()?.to_string()),
            Self::Bytea => Some(format!("\\x{}", hex::encode(escaped::read(encoded)))),
            Self::Temporal(temporal) => temporal.format(read_integer(encoded)?),
            Self::Float | Self::PaddedText | Self::Text => {
                String::from_utf8(escaped::read(encoded)).ok()
            }
        }
    }

    pub fn expected(self) -> &'static str {
        match self {
            Self::Bool => "true or false",
            Self::Integer => "a whole number that fits in 64 bits, such as 42",
            Self::Float => "a number as PostgreSQL prints it, such as 1.5 or 1e+20",
            Self::Numeric => "a number within numeric's range, such as 12.5 or 1e3",
            Self::Uuid => "32 hex digits, such as a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
            Self::Bytea => "\\x and pairs of hex digits, such as \\x00ff",
            Self::Temporal(Temporal::Date) => "a date such as 2024-01-31",
            Self::Temporal(Temporal::Time) => "a time such as 13:45:00",
            Self::Temporal(Temporal::Timestamp) => {
                "a timestamp with no time zone, such as 2024-01-31 13:45:00"
            }
            Self::Temporal(Temporal::Timestamptz) => "a timestamp such as 2024-01-31T13:45:00Z",
            Self::PaddedText | Self::Text => "UTF-8 text",
        }
    }
}

fn write_integer(value: i64, key: &mut Vec<u8>) {
    key.extend_from_slice(&(value.cast_unsigned() ^ SIGN_BIT).to_be_bytes());
}

fn read_integer(encoded: &[u8]) -> Option<i64> {
    Some((u64::from_be_bytes(encoded.try_into().ok()?) ^ SIGN_BIT).cast_signed())
}

/// Floats are keyed by their text, so spellings that SQL treats as equal are made one.
fn canonical_float(text: &str) -> Option<&str> {
    let value: f64 = text.parse().ok()?;
    let has_exponent = text.contains(['e', 'E']);
    Some(match value {
        0.0 => "0",
        _ if value.is_nan() => "NaN",
        _ if value.is_infinite() && text.contains(|c: char| c.is_ascii_digit()) => return None,
        f64::INFINITY => "Infinity",
        f64::NEG_INFINITY => "-Infinity",
        _ if text.contains('.') && !has_exponent => {
            text.trim_end_matches('0').trim_end_matches('.')
        }
        _ => text,
    })
}

/// For a float column: the value as PostgreSQL prints it, which is how rows have it.
///
/// The digits stay as they are given. Rust and PostgreSQL can print the last of 17 differently.
pub(super) fn printed_float(column: &pb::Column, text: &str) -> Option<String> {
    if column.key_kind() != pb::Kind::Float {
        return None;
    }
    let value = text.parse::<f64>().ok().filter(|it| it.is_finite() && *it != 0.0)?;
    let (mantissa, power) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let mantissa = mantissa.trim_start_matches(['+', '-']);
    let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let all = [whole, fraction].concat();
    let digits = all.trim_start_matches('0');
    let exponent =
        power.parse::<isize>().ok()? + digits.len() as isize - fraction.len() as isize - 1;
    let digits = digits.trim_end_matches('0');
    let with_point = |digits: &str, at: usize| match digits.split_at_checked(at) {
        Some((whole, fraction)) if !fraction.is_empty() => format!("{whole}.{fraction}"),
        _ => format!("{digits:0<at$}"),
    };
    let unsigned = match (exponent, &*column.type_name) {
        (-4..0, _) => with_point(&("0".repeat(exponent.unsigned_abs()) + digits), 1),
        (0..6, _) | (6..15, "double precision") => with_point(digits, exponent as usize + 1),
        // A domain, which may be over either type.
        (6..15, name) if name != "real" => return None,
        _ => format!("{}e{exponent:+03}", with_point(digits, 1)),
    };
    Some(if value < 0.0 { format!("-{unsigned}") } else { unsigned })
}
