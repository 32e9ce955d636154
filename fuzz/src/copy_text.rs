//! The input is a line of `COPY`'s text format. It also serves as values to write in that format.

use watchd_postgres::wire::copy_text::to_row;
use watchd_proto::{Cell, Cells};

pub fn check(input: &[u8]) {
    let mut row = Vec::new();
    match to_row(input, &mut row) {
        Ok(()) => {
            let cells = cells_of(&row);
            assert_eq!(cells.len(), input.split(|byte| *byte == b'\t').count());
            assert_round_trip(&cells);
        }
        Err(_) => assert!(row.is_empty(), "a refused line left cells in the row"),
    }
    // No value of PostgreSQL's has a NUL, so it can part the values.
    assert_round_trip(&Vec::from_iter(input.split(|byte| *byte == 0).map(Cell::Text)));
}

fn cells_of(row: &[u8]) -> Vec<Cell<'_>> {
    Cells(row).collect::<Result<_, _>>().expect("the row is well formed")
}

fn assert_round_trip(cells: &[Cell<'_>]) {
    let mut line = Vec::from_iter(cells.iter().map(escape)).join(&b'\t');
    line.push(b'\n');
    let mut row = Vec::new();
    to_row(&line, &mut row).expect("PostgreSQL could have written the line");
    assert_eq!(cells_of(&row), cells);
}

/// As PostgreSQL writes a field.
fn escape(cell: &Cell<'_>) -> Vec<u8> {
    let text = match cell {
        Cell::Null => return br"\N".to_vec(),
        Cell::Unchanged => panic!("COPY leaves no value out"),
        Cell::Text(text) => *text,
    };
    let mut field = Vec::new();
    for &byte in text {
        match byte {
            b'\\' => field.extend(br"\\"),
            8..=13 => field.extend([b'\\', b"btnvfr"[usize::from(byte) - 8]]),
            _ => field.push(byte),
        }
    }
    field
}
