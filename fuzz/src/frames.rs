//! The input's first byte is the size of a piece, less one. The rest is a batch of frames.

use bytes::Bytes;
use watchd_proto::{Assembler, Batch, BatchBuilder, Cells, Frame, Header, Malformed, pb};

pub fn check(input: &[u8]) {
    let Some((&piece_size, bytes)) = input.split_first() else { return };
    let parsed = Batch::parse(Bytes::copy_from_slice(bytes));
    assert_eq!(assemble(bytes, usize::from(piece_size) + 1), parsed);
    let Ok(batch) = parsed else { return };
    let frames = contents(&batch);

    let mut rebuilt = BatchBuilder::default();
    for &(header, key, cells) in &frames {
        rebuilt.push(header, key, cells);
        assert!(Cells(cells).skip_while(Result::is_ok).count() <= 1, "cells follow an error");
    }
    assert_eq!(rebuilt.size(), bytes.len());
    assert_eq!(contents(&rebuilt.finish()), frames);

    let keyed = batch.filter(|frame| !frame.is_table_wide());
    let expected = batch.frames().filter(|frame| !frame.is_table_wide()).map(fields);
    assert_eq!(contents(&keyed), Vec::from_iter(expected));

    let mut rest = batch.clone();
    let mut joined = BatchBuilder::default();
    if let Some((middle, ..)) = frames.get(frames.len() / 2) {
        joined.append(&rest.split_through(middle.position));
    }
    while let Some(first) = rest.pop_front() {
        assert_eq!(contents(&first).len(), 1);
        joined.append(&first);
    }
    assert_eq!(joined.finish(), batch);
}

fn assemble(bytes: &[u8], piece_size: usize) -> Result<Batch, Malformed> {
    let mut assembler = Assembler::default();
    let mut pieces = bytes.chunks(piece_size);
    let last = pieces.next_back().unwrap_or_default();
    let mut push =
        |data, more| assembler.push(pb::Frames { data: Bytes::copy_from_slice(data), more });
    for piece in pieces {
        assert_eq!(push(piece, true), Ok(Batch::default()));
    }
    push(last, false)
}

type Fields<'a> = (Header, &'a [u8], &'a [u8]);

fn fields(frame: Frame<'_>) -> Fields<'_> {
    (frame.header(), frame.key(), frame.cells())
}

/// Also checks that the batch is well formed, and knows its last frame.
fn contents(batch: &Batch) -> Vec<Fields<'_>> {
    assert_eq!(Batch::parse(batch.bytes().clone()).as_ref(), Ok(batch));
    let frames = Vec::from_iter(batch.frames().map(fields));
    assert_eq!(batch.last().map(fields).as_ref(), frames.last());
    frames
}
