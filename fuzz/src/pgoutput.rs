//! The input is one message of the `pgoutput` plugin.

use watchd_postgres::wire::pgoutput::{
    Change, Message, Old, Tuple, parse, parse_streamed, without_large_rows,
};
use watchd_proto::{Cell, Op};

pub fn check(input: &[u8]) {
    if let Some(emptied) = without_large_rows(input, true, 0) {
        let count = |message| match parse_streamed(message) {
            Ok((xid, Message::Change(it))) => (xid, it.relation, it.op, it.ordinals()),
            other => panic!("{other:?} is no change"),
        };
        assert_eq!(count(&emptied), count(input));
    }
    let Ok(message) = parse(input) else { return };
    if message == Message::Ignored {
        return;
    }
    assert!(parse(&input[..input.len() - 1]).is_err(), "a message that is cut short was read");
    assert!(parse(&[input, &[0]].concat()).is_err(), "a byte after the end was accepted");
    if let Some(encoded) = encode_change(&message) {
        assert_eq!(encoded, input);
    }
}

/// As PostgreSQL writes a change of a row. The parser drops fields of the other messages.
fn encode_change(message: &Message<'_>) -> Option<Vec<u8>> {
    let Message::Change(Change { op, relation, old, new }) = *message else { return None };
    let kind = match op {
        Op::Insert => b'I',
        Op::Update => b'U',
        _ => b'D',
    };
    let mut out = vec![kind];
    out.extend(relation.to_be_bytes());
    if let Some(Old { full, tuple }) = old {
        encode_tuple(if full { b'O' } else { b'K' }, tuple, &mut out);
    }
    if let Some(tuple) = new {
        encode_tuple(b'N', tuple, &mut out);
    }
    Some(out)
}

fn encode_tuple(kind: u8, tuple: Tuple<'_>, out: &mut Vec<u8>) {
    out.push(kind);
    out.extend((tuple.len() as u16).to_be_bytes());
    for cell in tuple.cells() {
        match cell {
            Cell::Null => out.push(b'n'),
            Cell::Unchanged => out.push(b'u'),
            Cell::Text(text) => {
                out.push(b't');
                out.extend((text.len() as u32).to_be_bytes());
                out.extend(text);
            }
        }
    }
}
