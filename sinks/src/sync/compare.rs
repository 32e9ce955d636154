//! When a value in the target counts as equal to the source's.

use std::borrow::Cow;

use watchd_proto::pb::{Column, Kind};

/// One spelling for the texts that SQL treats as equal in a column of the source's type: `1.5` and
/// `1.50`, or `a` and its padded form. Other values are equal only if their texts are.
pub fn canonical<'a>(column: &Column, text: &'a str) -> Cow<'a, str> {
    match column.kind() {
        // An object's name shows its schema only if the search path lacks that.
        _ if column.type_name.starts_with("reg") => text.replace("public.", "").into(),
        _ if column.array => text.into(),
        // As SQLite stores them.
        Kind::Bool if text == "1" => "t".into(),
        Kind::Bool if text == "0" => "f".into(),
        Kind::Integer | Kind::Numeric if text.contains('.') && !text.contains('e') => {
            text.trim_end_matches('0').trim_end_matches('.').into()
        }
        // Adding zero turns -0 into 0.
        Kind::Float => {
            text.parse().map_or(text.into(), |real: f64| (real + 0.0).to_string().into())
        }
        Kind::PaddedText => text.trim_end_matches(' ').into(),
        _ => text.into(),
    }
}

pub fn is_same(column: &Column, sent: Option<&str>, stored: Option<&str>) -> bool {
    let spelled = |text| canonical(column, text);
    sent == stored || sent.map(spelled) == stored.map(spelled)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_other_spellings_of_one_value_are_the_same() {
        for (kind, sent, stored, expected) in [
            (Kind::Numeric, "1.5", "1.500", true),
            (Kind::Integer, "100", "100.00", true),
            (Kind::Integer, "100", "1", false),
            (Kind::Numeric, "1.5e+10", "1.5e+1", false),
            (Kind::Numeric, "1.2345", "1.23", false),
            (Kind::Float, "1e+20", "100000000000000000000", true),
            (Kind::Float, "Infinity", "inf", true),
            (Kind::Float, "0.123456789012", "0.12345679", false),
            (Kind::PaddedText, "a ", "a   ", true),
            (Kind::Unspecified, "a ", "a", false),
            (Kind::Unspecified, "007", "7", false),
            (Kind::Bool, "t", "1", true),
            (Kind::Bool, "t", "0", false),
        ] {
            let column = Column { kind: kind.into(), ..Column::default() };
            assert_eq!(is_same(&column, Some(sent), Some(stored)), expected, "{sent} {stored}");
            assert!(!is_same(&column, Some(sent), None));
        }
    }
}
