use bytes::BufMut;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use watchd_postgres::wire::pgoutput::{self, Message, Tuple, parse};
use watchd_proto::Cell;

use crate::support::seeded;

#[derive(Clone, Debug, PartialEq)]
enum Value {
    Null,
    Unchanged,
    Text(Vec<u8>),
}

#[derive(Clone, Debug, PartialEq)]
struct Change {
    relation: u32,
    /// With whether it is the full row.
    old: Option<(bool, Vec<Value>)>,
    new: Option<Vec<Value>>,
}

fn row() -> impl Strategy<Value = Vec<Value>> {
    let text = vec(any::<u8>(), 0..12).prop_map(Value::Text);
    vec(prop_oneof![Just(Value::Null), Just(Value::Unchanged), text], 0..5)
}

fn change() -> impl Strategy<Value = Change> {
    (any::<u32>(), proptest::option::of((any::<bool>(), row())), proptest::option::of(row()))
        .prop_map(|(relation, old, new)| Change { relation, old, new })
        .prop_filter("a change has a row", |change| change.old.is_some() || change.new.is_some())
}

fn encode(change: &Change) -> Vec<u8> {
    let mut out = vec![match (&change.old, &change.new) {
        (None, _) if change.relation.is_multiple_of(2) => b'I',
        (_, None) => b'D',
        _ => b'U',
    }];
    out.put_u32(change.relation);
    let old = change.old.iter().map(|(full, row)| (if *full { b'O' } else { b'K' }, row));
    for (kind, row) in old.chain(change.new.iter().map(|row| (b'N', row))) {
        out.put_u8(kind);
        out.put_u16(row.len() as u16);
        for value in row {
            match value {
                Value::Null => out.put_u8(b'n'),
                Value::Unchanged => out.put_u8(b'u'),
                Value::Text(text) => {
                    out.put_u8(b't');
                    out.put_u32(text.len() as u32);
                    out.put_slice(text);
                }
            }
        }
    }
    out
}

fn values(tuple: Tuple<'_>) -> Vec<Value> {
    assert_eq!(tuple.cells().count(), tuple.len());
    let value = |cell| match cell {
        Cell::Null => Value::Null,
        Cell::Unchanged => Value::Unchanged,
        Cell::Text(text) => Value::Text(text.to_vec()),
    };
    tuple.cells().map(value).collect()
}

fn decode(bytes: &[u8]) -> Option<Change> {
    let Message::Change(pgoutput::Change { relation, old, new, .. }) = parse(bytes).ok()? else {
        return None;
    };
    Some(Change {
        relation,
        old: old.map(|old| (old.full, values(old.tuple))),
        new: new.map(values),
    })
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn changes_round_trip(change in change()) {
        prop_assert_eq!(decode(&encode(&change)), Some(change));
    }

    #[test]
    fn a_message_of_the_wrong_length_is_refused(change in change()) {
        let mut bytes = encode(&change);
        prop_assert!((0..bytes.len()).all(|len| parse(&bytes[..len]).is_err()));
        bytes.push(b'n');
        prop_assert!(parse(&bytes).is_err());
    }

    #[test]
    fn a_corrupt_change_never_panics(change in change(), at: Index, byte: u8) {
        let mut bytes = encode(&change);
        *at.get_mut(&mut bytes) = byte;
        decode(&bytes);
    }

    #[test]
    fn noise_never_panics(
        kind in select(&b"BCRIUDTMYO?"[..]),
        body in vec(select(&[0, 0, 1, 0x7f, 0xff, b'N', b't'][..]), 0..40),
    ) {
        decode(&[vec![kind], body].concat());
    }
}
