use futures::TryStreamExt;
use proptest::collection::vec;
use proptest::prelude::*;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::{copy_text, quote_ident, quote_literal};
use watchd_proto::{Cell, Cells};

use crate::support::{config_for, seeded};

fn tricky_bytes() -> impl Strategy<Value = Vec<u8>> {
    vec(prop_oneof![proptest::sample::select(&b"\\\t\n\rNn."[..]), any::<u8>()], 0..8)
}

fn escaped(value: Option<&[u8]>) -> Vec<u8> {
    let Some(text) = value else { return b"\\N".to_vec() };
    let escape = |&byte| match byte {
        b'\\' => vec![b'\\', b'\\'],
        8..=13 => vec![b'\\', b"btnvfr"[usize::from(byte) - 8]],
        _ => vec![byte],
    };
    text.iter().flat_map(escape).collect()
}

fn cells(row: &[u8]) -> Vec<Cell<'_>> {
    Cells(row).map(Result::unwrap).collect()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn lines_round_trip(values in vec(proptest::option::of(tricky_bytes()), 1..5)) {
        let fields: Vec<_> = values.iter().map(|value| escaped(value.as_deref())).collect();
        let mut row = Vec::new();
        copy_text::to_row(&[fields.join(&b'\t'), vec![b'\n']].concat(), &mut row).unwrap();
        let expected = values.iter().map(|value| value.as_deref().map_or(Cell::Null, Cell::Text));
        prop_assert_eq!(cells(&row), expected.collect::<Vec<_>>());
    }

    #[test]
    fn a_bad_line_appends_nothing(mut line in tricky_bytes(), terminated: bool) {
        line.extend(terminated.then_some(b'\n'));
        let mut row = vec![0];
        let outcome = copy_text::to_row(&line, &mut row);
        prop_assert_eq!(outcome.is_err(), row == [0]);
    }
}

#[tokio::test]
async fn what_the_server_escapes_comes_back() {
    let server = ScratchPostgres::start(&[]).await.unwrap();
    let client = config_for(&server, "").sql().await.unwrap();
    let text: String = ('\u{1}'..='\u{100}').collect();
    let copy = format!(
        r"COPY (SELECT {} AS {}, NULL, '', '\N', '\.') TO STDOUT",
        quote_literal(&text),
        quote_ident("a \"name\"")
    );
    let lines: Vec<_> = client.copy_out(&copy).await.unwrap().try_collect().await.unwrap();
    let mut row = Vec::new();
    copy_text::to_row(&lines.concat(), &mut row).unwrap();
    let text = Cell::Text(text.as_bytes());
    assert_eq!(
        cells(&row),
        [text, Cell::Null, Cell::Text(b""), Cell::Text(br"\N"), Cell::Text(br"\.")]
    );
}
