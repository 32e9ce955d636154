use std::fmt::Debug;

use chrono::{DateTime, Datelike};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::temporal::{DATES, TIMES, TIMESTAMPS, Temporal};
use super::*;
use crate::KeyRange;
use crate::pb::Kind;

fn key(kind: Kind, text: &str) -> Key {
    KeyCodec::of_kinds(&[kind]).whole(&[text]).unwrap()
}

fn canonical(kind: Kind, text: &str) -> String {
    KeyCodec::of_kinds(&[kind]).describe(&key(kind, text).0).unwrap().remove(0)
}

/// Each value is a naive twin that Rust orders as SQL would, and its text.
fn assert_ordered_alike<T: Ord + Debug>(kind: Kind, a: (T, String), b: (T, String)) {
    let key_a = key(kind, &a.1);
    let key_b = key(kind, &b.1);
    assert_eq!(key_a.cmp(&key_b), a.0.cmp(&b.0), "{a:?} and {b:?}");
    assert_eq!(key_a.0.starts_with(&key_b.0), a.0 == b.0, "{a:?} and {b:?}");
    assert_eq!(key(kind, &canonical(kind, &a.1)), key_a);
}

fn any_kind() -> impl Strategy<Value = Kind> {
    (0..=12).prop_map(|kind| Kind::try_from(kind).unwrap())
}

fn decimal() -> impl Strategy<Value = (i128, String)> {
    (prop_oneof![-120..120_i64, any::<i64>()], 0..8_u32).prop_map(|(units, scale)| {
        let magnitude = units.unsigned_abs();
        let one = 10_u64.pow(scale);
        let sign = if units < 0 { "-" } else { "" };
        let width = scale as usize;
        let text = format!("{sign}{}.{:0width$}", magnitude / one, magnitude % one);
        (i128::from(units) * 10_i128.pow(8 - scale), text)
    })
}

fn instant() -> impl Strategy<Value = DateTime<chrono::Utc>> {
    (-200_000_000_000_000_000..8_000_000_000_000_000_000_i64)
        .prop_map(|micros| DateTime::from_timestamp_micros(micros).unwrap())
}

fn dated(at: DateTime<chrono::Utc>, time: &str) -> String {
    let (common_era, year) = at.year_ce();
    format!(
        "{year:04}-{:02}-{:02}{time}{}",
        at.month(),
        at.day(),
        ["", " BC"][!common_era as usize]
    )
}

fn composite() -> impl Strategy<Value = Vec<String>> {
    ("[ab\0\u{1}]{0,2}", "[ab\0]{0,2}", -11..11_i8, -1..2_i8)
        .prop_map(|(a, b, c, d)| vec![a, b, c.to_string(), d.to_string()])
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(1000)
    })]

    #[test]
    fn integers_and_uuids_sort_as_numbers(a: i128, b: i128, shift in 64..128_u32) {
        let integer = |n: i128| (n >> shift, (n >> shift).to_string());
        assert_ordered_alike(Kind::Integer, integer(a), integer(b));
        let uuid = |n: i128| (n as u128, format!("{n:032X}"));
        assert_ordered_alike(Kind::Uuid, uuid(a), uuid(b));
    }

    #[test]
    fn numerics_sort_as_numbers(a in decimal(), b in decimal()) {
        assert_ordered_alike(Kind::Numeric, a, b);
    }

    #[test]
    fn text_sorts_by_bytes(a in "[aB_ é\0\u{1}]{0,3}", b in "[aB_ é\0\u{1}]{0,3}") {
        let padded = |text: &str| (text.trim_end_matches(' ').to_owned(), text.to_owned());
        assert_ordered_alike(Kind::PaddedText, padded(&a), padded(&b));
        assert_ordered_alike(Kind::Unspecified, (a.clone(), a), (b.clone(), b));
    }

    #[test]
    fn bytea_sorts_by_bytes(a in vec(-1..2_i8, 0..4), b in vec(-1..2_i8, 0..4)) {
        let bytea = |signed: Vec<i8>| {
            let bytes: Vec<u8> = signed.into_iter().map(i8::cast_unsigned).collect();
            (bytes.clone(), format!("\\x{}", hex::encode(bytes)))
        };
        assert_ordered_alike(Kind::Bytea, bytea(a), bytea(b));
    }

    #[test]
    fn dates_and_times_sort_as_chrono_does(a in instant(), b in instant()) {
        let date = |at: DateTime<_>| (at.date_naive(), dated(at, ""));
        assert_ordered_alike(Kind::Date, date(a), date(b));
        prop_assert_eq!(canonical(Kind::Date, &date(a).1), date(a).1);
        let time = |at: DateTime<_>| (at.time(), at.time().to_string());
        assert_ordered_alike(Kind::Time, time(a), time(b));
        for (kind, zone) in [(Kind::Timestamp, ""), (Kind::Timestamptz, "+00")] {
            let stamp = |at: DateTime<_>| (at, dated(at, &format!(" {}{zone}", at.time())));
            assert_ordered_alike(kind, stamp(a), stamp(b));
        }
    }

    #[test]
    fn every_date_and_time_in_range_round_trips(day in DATES, time in TIMES, at in TIMESTAMPS) {
        use Temporal::*;
        for (temporal, value) in [(Date, day), (Time, time), (Timestamp, at), (Timestamptz, at)] {
            prop_assert_eq!(temporal.parse(&temporal.format(value).unwrap()), Some(value));
        }
    }

    #[test]
    fn composite_keys_keep_their_columns_apart(a in composite(), b in composite(), n in 0..=4_usize) {
        let kinds = [Kind::Unspecified, Kind::Unspecified, Kind::Numeric, Kind::Integer];
        let codec = KeyCodec::of_kinds(&kinds);
        let key_a = codec.whole(&a).unwrap();
let key_b = codec.whole(&b).unwrap();
        let twin = |v: &[String]| (v[..2].to_vec(), v[2].parse::<i8>().ok(), v[3].parse::<i8>().ok());
        prop_assert_eq!(key_a.cmp(&key_b), twin(&a).cmp(&twin(&b)));

        let prefix = codec.prefix(&a[..n]).unwrap();
        prop_assert_eq!(&codec.truncate(&key_a.0, n).unwrap(), &prefix);
        prop_assert_eq!(codec.describe(&prefix.0).unwrap(), &a[..n]);
        prop_assert_eq!(KeyRange::prefixed(prefix).contains(&key_b.0), a[..n] == b[..n]);
    }

    #[test]
    fn no_input_panics(
        kinds in vec(any_kind(), 1..3),
        bytes in vec(prop_oneof![0..7_u8, Just(0x80), Just(b'1'), any::<u8>()], 0..24),
        text in "(2024-01-01[ T])?(12:00)?[-+0-9:.eZ é]{0,10}( BC)?",
    ) {
        let codec = KeyCodec::of_kinds(&kinds);
        let _ = (codec.describe(&bytes), codec.truncate(&bytes, 2), codec.prefix(&[text]));
        let mut key = Vec::new();
        prop_assert_eq!(codec.push(0, &bytes, &mut key).is_err(), key.is_empty());
    }
}

#[test]
fn extreme_values_ascend_and_keep_their_text() {
    let huge = "9".repeat(131_072);
    let tiny = format!("0.{}1", "0".repeat(16_382));
    let round = format!("1{}", "0".repeat(131_071));
    let numerics =
        ["-Infinity", "-10", "-1.01", "-1", "0", &tiny, &round, &huge, "Infinity", "NaN"];
    let dates = ["4714-11-24 BC", "0001-12-31 BC", "0001-01-01", "5874897-12-31", "infinity"];
    let stamps = ["-infinity", "4714-11-24 00:00:00+00 BC", "294276-12-31 23:59:59.999999+00"];
    let cases: [(Kind, &[&str]); 7] = [
        (Kind::Bool, &["f", "t"]),
        (Kind::Integer, &["-9223372036854775808", "0", "9223372036854775807"]),
        (Kind::Float, &["-1.5", "10", "1e+20", "5e-324", "Infinity", "NaN"]),
        (Kind::Numeric, &numerics),
        (Kind::Date, &dates),
        (Kind::Time, &["00:00:00", "00:00:00.00001", "23:59:59.999999", "24:00:00"]),
        (Kind::Timestamptz, &stamps),
    ];
    for (kind, ascending) in cases {
        assert!(ascending.is_sorted_by(|a, b| key(kind, a) < key(kind, b)), "{kind:?}");
        ascending.iter().for_each(|text| assert_eq!(canonical(kind, text), *text));
    }
}

#[test]
fn obvious_spellings_name_the_same_key() {
    for (kind, typed, printed) in [
        (Kind::Bool, "TRUE", "t"),
        (Kind::Uuid, "A0EEBC999C0B4EF8BB6D6BB9BD380A11", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
        (Kind::Numeric, "1e3", "1000"),
        (Kind::Numeric, "-0.00", "0"),
        (Kind::Numeric, "+01.50", "1.5"),
        (Kind::Float, "-0", "0"),
        (Kind::Float, "10.0", "10"),
        (Kind::PaddedText, " a  ", " a"),
        (Kind::Time, "9:30", "09:30:00"),
        (Kind::Timestamp, "2024-02-29", "2024-02-29 00:00:00"),
        (Kind::Timestamptz, "2024-01-01T00:00:00.500000000Z", "2024-01-01 00:00:00.5+00"),
        (Kind::Timestamptz, "2024-01-01T00:00:00+05:30", "2023-12-31 18:30:00+00"),
        (Kind::Timestamptz, "2024-01-01 00:00 -0800", "2024-01-01 08:00:00+00"),
    ] {
        assert_eq!(canonical(kind, typed), printed);
    }
}

#[test]
fn anything_else_is_refused() {
    let refused: [(Kind, &[&str]); 8] = [
        (Kind::Integer, &["", "1.0", "9223372036854775808"]),
        (Kind::Float, &["one", "1e999"]),
        (Kind::Numeric, &["", ".", "1e", "1.2.3", "--1", "1e999999999", "1e-999999999"]),
        (Kind::Bytea, &["00", "\\x0"]),
        (Kind::Date, &["2023-02-29", "0000-01-01", "24-01-01", "5874898-01-01", "4714-11-23 BC"]),
        (Kind::Time, &["24:00:01", "12:60", "12:00:00.0000001", "infinity"]),
        (Kind::Timestamp, &["2024-01-01T00:00:00Z", "294277-01-01", "9999999-01-01"]),
        (Kind::Timestamptz, &["2024-01-01 00:00+16", "2024-01-01 00:00Zulu"]),
    ];
    for (kind, texts) in refused {
        for text in texts {
            assert!(KeyCodec::of_kinds(&[kind]).whole(&[text]).is_err(), "{kind:?} {text}");
        }
    }
}

#[test]
fn errors_say_what_the_key_is() {
    let column = |name: &str, type_name: &str, array| pb::Column {
        name: name.into(),
        type_name: type_name.into(),
        kind: Kind::Integer.into(),
        array,
        loose: false,
    };
    let columns = vec![column("path", "integer[]", true), column("id", "bigint", false)];
    let with_key =
        |key| KeyCodec::new(&pb::Schema { columns: columns.clone(), key, ..Default::default() });
    assert!(with_key(vec![]).is_err() && with_key(vec![2]).is_err());

    let codec = with_key(vec![1, 0]).unwrap();
    assert!(codec.whole(&["1", "{1,2}"]).is_ok());
    assert!(codec.prefix(&["1", "{}", "3"]).is_err());
    let message = codec.prefix(&["x"]).unwrap_err().to_string();
    assert!(message.starts_with(r#""x" does not fit key column "id" (bigint): expected a whole"#));
    let message = codec.whole(&["1"]).unwrap_err().to_string();
    assert!(message.contains("(id bigint, path integer[])") && message.contains("JSON array"));
}

#[test]
fn a_condition_and_a_key_find_a_float_by_any_spelling() {
    for (type_name, typed, printed) in [
        ("double precision", "1e20", "1e+20"),
        ("double precision", "1.5E3", "1500"),
        ("double precision", "1e6", "1000000"),
        ("double precision", "-.000012", "-1.2e-05"),
        ("real", "1000000", "1e+06"),
        ("real", "+00.10", "0.1"),
        ("real", "12e-5", "0.00012"),
        ("double precision", "1000000000000000.0", "1e+15"),
        ("double precision", "9.999999999999999e+22", "9.999999999999999e+22"),
    ] {
        let kind = pb::Kind::Float;
        let column =
            pb::Column { type_name: type_name.into(), kind: kind.into(), ..Default::default() };
        let codec = KeyCodec { columns: [column.clone()].into() };
        let mut stored = Vec::new();
        codec.push(0, printed.as_bytes(), &mut stored).unwrap();
        let stored = Ok(Key::from(stored));
        assert_eq!(
            [column.encode(typed), codec.whole(&[typed])],
            [stored.clone(), stored],
            "{typed}"
        );
    }
}
