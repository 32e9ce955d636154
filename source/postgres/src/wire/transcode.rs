//! Rewrites pgoutput's messages from the database's encoding to UTF-8.
//!
//! A value or a name that cannot be converted comes out as bytes that are not UTF-8, as it would
//! from a SQL_ASCII database. The decoder then gives up on that table alone.

use bytes::Bytes;
use watchd_proto::Malformed;

use super::Charset;
use super::fields::FieldReader;
use super::pgoutput::change_header_bytes;

/// Converts the rows and the names of relations. Nothing else has text that we read.
pub(super) fn to_utf8(
    charset: &Charset,
    message: Bytes,
    is_streamed: bool,
) -> Result<Bytes, Malformed> {
    let rewrite = match message.first() {
        Some(b'I' | b'U' | b'D') => Transcoder::change,
        Some(b'R') => Transcoder::relation,
        _ => return Ok(message),
    };
    let out = Vec::with_capacity(message.len());
    let mut transcoder = Transcoder { charset, input: FieldReader::new(&message), out };
    transcoder.copy(change_header_bytes(is_streamed))?;
    rewrite(&mut transcoder)?;
    // The parser judges whatever is left.
    transcoder.copy(transcoder.input.rest.len())?;
    Ok(transcoder.out.into())
}

const TYPE_AND_MODIFIER_BYTES: usize = 8;

struct Transcoder<'a> {
    charset: &'a Charset,
    input: FieldReader<'a>,
    out: Vec<u8>,
}

impl<'a> Transcoder<'a> {
    fn change(&mut self) -> Result<(), Malformed> {
        while !self.input.rest.is_empty() {
            let _old_or_new = self.copy(1)?;
            for _ in 0..self.count()? {
                if self.copy(1)? == b"t" {
                    self.value()?;
                }
            }
        }
        Ok(())
    }

    fn relation(&mut self) -> Result<(), Malformed> {
        self.name()?; // The schema's.
        self.name()?; // The table's.
        let _replica_identity = self.copy(1)?;
        for _ in 0..self.count()? {
            let _flags = self.copy(1)?;
            self.name()?;
            self.copy(TYPE_AND_MODIFIER_BYTES)?;
        }
        Ok(())
    }

    fn copy(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        let bytes = self.input.bytes(len)?;
        self.out.extend_from_slice(bytes);
        Ok(bytes)
    }

    fn count(&mut self) -> Result<u16, Malformed> {
        FieldReader::new(self.copy(size_of::<u16>())?).u16()
    }

    fn name(&mut self) -> Result<(), Malformed> {
        self.charset.append(self.input.terminated()?, &mut self.out);
        self.out.push(0);
        Ok(())
    }

    fn value(&mut self) -> Result<(), Malformed> {
        let len_at = self.out.len();
        self.out.extend(0u32.to_be_bytes());
        let text_at = self.out.len();
        self.charset.append(self.input.counted()?, &mut self.out);
        let len = u32::try_from(self.out.len() - text_at)
            .map_err(|_| Malformed("pgoutput row: a value is too long"))?;
        self.out[len_at..text_at].copy_from_slice(&len.to_be_bytes());
        Ok(())
    }
}
