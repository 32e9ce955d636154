//! The Kafka Connect type that Debezium's defaults give each of PostgreSQL's.

use serde_json::json;
use watchd_proto::pb::{Column, Kind};

const MICROSECOND_DIGITS: usize = 6;
const MILLISECOND_DIGITS: usize = 3;

/// Of a column, or of an array's elements.
#[derive(Clone, Copy)]
pub enum Type {
    /// JSON has it, and Connect knows it by this name.
    Plain(&'static str),
    Decimal {
        scale: i32,
        precision: Option<u32>,
    },
    VariableDecimal,
    Money,
    Date,
    Time {
        in_millis: bool,
    },
    Timestamp {
        in_millis: bool,
    },
    ZonedTimestamp {
        digits: usize,
    },
    ZonedTime,
    Interval,
    Bit,
    Bits {
        length: i32,
    },
    Point,
    Hstore,
    /// With the name of its meaning, after `io.debezium.data.`.
    Text(Option<&'static str>),
}

/// From a type as SQL spells it: its name without schema and modifiers, and those.
fn split(type_name: &str) -> (String, Vec<i32>) {
    let scalar = type_name.trim_end_matches("[]");
    let (before, rest) = scalar.split_once('(').unwrap_or((scalar, ")"));
    let (modifiers, after) = rest.split_once(')').unwrap_or_default();
    let name = [before.rsplit('.').next().unwrap_or(before), after].concat();
    (name, modifiers.split(',').filter_map(|number| number.parse().ok()).collect())
}

fn primitive(name: &str, is_optional: bool) -> String {
    format!(r#""type":"{name}","optional":{is_optional}"#)
}

pub fn field(members: &str, name: &str) -> String {
    format!(r#"{{{members},"field":{}}}"#, json!(name))
}

pub fn structure(fields: &[String], is_optional: bool, name: &str) -> String {
    format!(
        r#""type":"struct","fields":[{}],"optional":{is_optional},"name":{}"#,
        fields.join(","),
        json!(name)
    )
}

impl Type {
    /// A domain's name hides its modifiers, so it gets the widest type of its kind.
    pub fn of(column: &Column) -> Self {
        let (name, modifiers) = split(&column.type_name);
        let digits = modifiers.first().map_or(MICROSECOND_DIGITS, |digits| *digits as usize);
        let in_millis = digits <= MILLISECOND_DIGITS;
        match (column.kind(), &*name, &modifiers[..]) {
            (Kind::Bool, ..) => Self::Plain("boolean"),
            (Kind::Integer, "smallint", _) => Self::Plain("int16"),
            (Kind::Integer, "integer", _) => Self::Plain("int32"),
            (Kind::Integer, ..) => Self::Plain("int64"),
            (Kind::Float, "real", _) => Self::Plain("float"),
            (Kind::Float, ..) => Self::Plain("double"),
            (Kind::Bytea, ..) => Self::Plain("bytes"),
            (Kind::Numeric, _, [precision, scale]) => {
                Self::Decimal { scale: *scale, precision: Some(*precision as u32) }
            }
            (Kind::Numeric, ..) => Self::VariableDecimal,
            (Kind::Date, ..) => Self::Date,
            (Kind::Time, ..) => Self::Time { in_millis },
            (Kind::Timestamp, ..) => Self::Timestamp { in_millis },
            (Kind::Timestamptz, ..) => Self::ZonedTimestamp { digits },
            (Kind::Uuid, ..) => Self::Text(Some("Uuid")),
            (Kind::Json, ..) => Self::Text(Some("Json")),
            (_, "money", _) => Self::Money,
            (_, "time with time zone", _) => Self::ZonedTime,
            (_, name, _) if name == "interval" || name.starts_with("interval ") => Self::Interval,
            (_, "bit" | "bit varying", [1]) => Self::Bit,
            (_, "bit" | "bit varying", _) => {
                Self::Bits { length: modifiers.first().copied().unwrap_or(i32::MAX) }
            }
            (_, "point", _) => Self::Point,
            (_, "hstore", _) => Self::Hstore,
            (_, "xml", _) => Self::Text(Some("Xml")),
            (_, "ltree", _) => Self::Text(Some("Ltree")),
            _ => Self::Text(None),
        }
    }

    /// The members of its schema, in the order in which Connect writes them. A key's bytes choose its
    /// partition, so that order matters.
    pub fn schema(self, is_optional: bool) -> String {
        let named = |base: &str, name: &str| {
            format!(r#"{},"name":"{name}","version":1"#, primitive(base, is_optional))
        };
        let time = |base: &str, name: &str| named(base, &format!("io.debezium.time.{name}"));
        let required = |base: &str, name: &str| field(&primitive(base, false), name);
        let optional = |base: &str, name: &str| field(&primitive(base, true), name);
        let documented = |fields: &[String], name: &str, doc: &str| {
            format!(r#"{},"version":1,"doc":"{doc}""#, structure(fields, is_optional, name))
        };
        match self {
            Self::Plain(name) => primitive(name, is_optional),
            Self::Decimal { scale, precision } => {
                let precision =
                    precision.map(|it| format!(r#","connect.decimal.precision":"{it}""#));
                let decimal = named("bytes", "org.apache.kafka.connect.data.Decimal");
                format!(
                    r#"{decimal},"parameters":{{"scale":"{scale}"{}}}"#,
                    precision.unwrap_or_default()
                )
            }
            Self::Money => Self::Decimal { scale: 2, precision: None }.schema(is_optional),
            Self::VariableDecimal => documented(
                &[required("int32", "scale"), required("bytes", "value")],
                "io.debezium.data.VariableScaleDecimal",
                "Variable scaled decimal",
            ),
            Self::Date => time("int32", "Date"),
            Self::Time { in_millis: true } => time("int32", "Time"),
            Self::Time { in_millis: false } => time("int64", "MicroTime"),
            Self::Timestamp { in_millis: true } => time("int64", "Timestamp"),
            Self::Timestamp { in_millis: false } => time("int64", "MicroTimestamp"),
            Self::ZonedTimestamp { .. } => time("string", "ZonedTimestamp"),
            Self::ZonedTime => time("string", "ZonedTime"),
            Self::Interval => time("int64", "MicroDuration"),
            Self::Bit => primitive("boolean", is_optional),
            Self::Bits { length } => {
                format!(
                    r#"{},"parameters":{{"length":"{length}"}}"#,
                    named("bytes", "io.debezium.data.Bits")
                )
            }
            Self::Point => documented(
                &[
                    required("double", "x"),
                    required("double", "y"),
                    optional("bytes", "wkb"),
                    optional("int32", "srid"),
                ],
                "io.debezium.data.geometry.Point",
                "Geometry (POINT)",
            ),
            Self::Hstore => Self::Text(Some("Json")).schema(is_optional),
            Self::Text(Some(name)) => named("string", &format!("io.debezium.data.{name}")),
            Self::Text(None) => primitive("string", is_optional),
        }
    }
}
