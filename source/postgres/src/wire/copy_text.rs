//! The text format of `COPY ... TO STDOUT`.

use memchr::{memchr, memchr_iter};
use watchd_proto::{Cell, Malformed};

/// Appends the cells of one line, given with its newline. An error leaves `row` as it was.
pub fn to_row(line: &[u8], row: &mut Vec<u8>) -> Result<(), Malformed> {
    let line = line.strip_suffix(b"\n").ok_or(Malformed("COPY line: no newline"))?;
    if memchr(b'\\', line).is_none() {
        fields(line).for_each(|field| Cell::Text(field).write(row));
        return Ok(());
    }
    let len_before = row.len();
    let mut text = Vec::new();
    fields(line)
        .try_for_each(|field| unescape(field, &mut text).map(|cell| cell.write(row)))
        .inspect_err(|_| row.truncate(len_before))
}

/// A tab inside a value is written as `\t`, so every raw tab ends a field.
fn fields(line: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut start = 0;
    memchr_iter(b'\t', line).chain([line.len()]).map(move |end| {
        let field = &line[start..end];
        start = end + 1;
        field
    })
}

/// Knows only the escapes that the server writes: it never uses the octal and hex ones.
fn unescape<'a>(mut field: &'a [u8], text: &'a mut Vec<u8>) -> Result<Cell<'a>, Malformed> {
    if field == b"\\N" {
        return Ok(Cell::Null);
    }
    text.clear();
    while let Some(backslash) = memchr(b'\\', field) {
        text.extend_from_slice(&field[..backslash]);
        text.push(match field.get(backslash + 1) {
            Some(b'\\') => b'\\',
            Some(b'b') => 0x08,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 0x0b,
            Some(b'f') => 0x0c,
            Some(b'r') => b'\r',
            _ => return Err(Malformed("COPY line: unknown escape")),
        });
        field = &field[backslash + 2..];
    }
    if text.is_empty() {
        return Ok(Cell::Text(field));
    }
    text.extend_from_slice(field);
    Ok(Cell::Text(text))
}
