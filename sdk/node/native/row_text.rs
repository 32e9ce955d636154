//! A row as text for `src/row_text.ts`. `JSON.parse` builds an object several times as fast as
//! Node's native interface does.
//!
//! The text is an array: the row, and then the name and the conversion of each column whose values
//! JSON cannot hold.

use watchd_binding::{Column, Kind, Row, Typed};

use crate::json::quote_long_numbers;

/// Any other integer is a `bigint`, whatever its value, so that a column has one type.
const NUMBER_TYPES: [&str; 3] = ["smallint", "integer", "oid"];
const ALWAYS_FITS: &str = "a vector takes any bytes";

pub fn text_of(row: &Row) -> String {
    let mut json = Vec::with_capacity(256);
    let mut conversions = Vec::new();
    json.extend(b"[{");
    for (index, (column, value)) in row.typed().enumerate() {
        json.extend((index > 0).then_some(b','));
        write_string(&mut json, &column.name);
        json.push(b':');
        conversions.extend(write_cell(&mut json, column, value).map(|how| (&column.name, how)));
    }
    json.push(b'}');
    for text in conversions.into_iter().flat_map(|(name, how)| [name.as_str(), how]) {
        json.push(b',');
        write_string(&mut json, text);
    }
    json.push(b']');
    String::from_utf8(json).expect("only text was written")
}

fn write_string(json: &mut Vec<u8>, text: &str) {
    serde_json::to_writer(json, text).expect(ALWAYS_FITS);
}

/// Returns the conversion that the value needs.
fn write_cell(json: &mut Vec<u8>, column: &Column, value: Typed<'_>) -> Option<&'static str> {
    let mut conversion = None;
    match value {
        Typed::Null => json.extend(b"null"),
        Typed::Bool(value) => serde_json::to_writer(json, &value).expect(ALWAYS_FITS),
        Typed::Integer(value)
            if NUMBER_TYPES.contains(&column.type_name.trim_end_matches("[]")) =>
        {
            serde_json::to_writer(json, &value).expect(ALWAYS_FITS)
        }
        Typed::Integer(value) => {
            // As a number where that is exact, since V8 is slow to intern a short string.
            match value.unsigned_abs() < 1 << 53 {
                true => serde_json::to_writer(json, &value).expect(ALWAYS_FITS),
                false => write_string(json, &value.to_string()),
            }
            conversion = Some("bigint");
        }
        Typed::Float(value) if value.is_finite() => {
            serde_json::to_writer(json, &value).expect(ALWAYS_FITS)
        }
        Typed::Float(value) => {
            write_string(json, &value.to_string().replace("inf", "Infinity"));
            conversion = Some("number");
        }
        Typed::Bytes(bytes) => {
            write_string(json, &hex::encode(bytes));
            conversion = Some("bytes");
        }
        Typed::Text(Kind::Json, text) => json.extend(quote_long_numbers(&text).as_bytes()),
        Typed::Text(_, text) => write_string(json, &text),
        Typed::Array(items) => {
            json.push(b'[');
            for (index, item) in items.into_iter().enumerate() {
                json.extend((index > 0).then_some(b','));
                conversion = write_cell(json, column, item).or(conversion);
            }
            json.push(b']');
        }
    }
    conversion
}
