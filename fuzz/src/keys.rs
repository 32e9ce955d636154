//! The input's first byte picks a kind of column. The rest serves as an encoded key, and as two
//! values with a newline between them.

use std::cmp::Ordering;

use watchd_proto::pb::Kind;
use watchd_proto::{Key, KeyCodec};

pub fn check(input: &[u8]) {
    let Some((&kind, rest)) = input.split_first() else { return };
    let Ok(kind) = Kind::try_from(i32::from(kind)) else { return };
    let codec = KeyCodec::of_kinds(&[kind, kind]);
    check_encoded(&codec, kind, rest);
    if let Some((left, right)) = str::from_utf8(rest).ok().and_then(|text| text.split_once('\n')) {
        check_values(&codec, kind, [left, right]);
    }
}

fn check_encoded(codec: &KeyCodec, kind: Kind, key: &[u8]) {
    if let Ok(first) = codec.truncate(key, 1) {
        assert!(key.starts_with(&first.0));
    }
    let Ok(values) = codec.describe(key) else { return };
    // These two are stored as text, which decoding does not check for its canonical form.
    if !matches!(kind, Kind::Float | Kind::PaddedText) {
        assert_eq!(codec.prefix(&values), Ok(Key::from(key.to_vec())), "{values:?}");
    }
}

fn check_values(codec: &KeyCodec, kind: Kind, values: [&str; 2]) {
    let [Ok(left), Ok(right)] = values.map(|value| codec.prefix(&[value])) else { return };
    let whole = codec.whole(&values).expect("each value fits");
    assert_eq!(codec.truncate(&whole.0, 1).as_ref(), Ok(&left));
    let canonical = codec.describe(&whole.0).expect("an encoded key can be decoded");
    assert_eq!(codec.whole(&canonical), Ok(whole));

    assert_eq!(left.0.starts_with(&right.0), left == right, "one key is a prefix of the other");
    if let Some(order) = naive_order(kind, values, [&canonical[0], &canonical[1]]) {
        assert_eq!(left.cmp(&right), order, "{values:?}");
    }
}

/// How SQL orders two values, where that can be told without the codec's arithmetic.
fn naive_order(kind: Kind, given: [&str; 2], canonical: [&str; 2]) -> Option<Ordering> {
    fn compare<T: PartialOrd>([left, right]: [T; 2]) -> Option<Ordering> {
        left.partial_cmp(&right)
    }
    let sorts_as_text = |date: &&str| date.find('-') == Some(4) && !date.ends_with("BC");
    match kind {
        Kind::Integer => compare(given.map(|text| text.parse::<i128>().ok())),
        // Rounding can make two numbers equal, but cannot swap them.
        Kind::Numeric => {
            compare([given[0].parse::<f64>().ok()?, given[1].parse().ok()?]).filter(|it| it.is_ne())
        }
        // Floats are keyed by their text, in no numeric order.
        Kind::Float => None,
        Kind::Unspecified | Kind::Json => compare(given),
        Kind::PaddedText => compare(given.map(|text| text.trim_end_matches(' '))),
        Kind::Bytea => compare(given.map(str::to_ascii_lowercase)),
        Kind::Bool | Kind::Uuid | Kind::Time => compare(canonical),
        Kind::Date | Kind::Timestamp | Kind::Timestamptz => {
            compare(canonical).filter(|_| canonical.iter().all(sorts_as_text))
        }
    }
}
