//! Bounds-checked reads of the protocol's big-endian fields.

use watchd_proto::Malformed;

#[derive(Clone, Copy)]
pub(super) struct FieldReader<'a> {
    pub rest: &'a [u8],
}

const TRUNCATED: Malformed = Malformed("message from PostgreSQL: it ends early");

impl<'a> FieldReader<'a> {
    pub fn new(rest: &'a [u8]) -> Self {
        Self { rest }
    }

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Malformed> {
        self.rest.split_off(..len).ok_or(TRUNCATED)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.rest.split_first_chunk().ok_or(TRUNCATED)?;
        self.rest = rest;
        Ok(*head)
    }

    pub fn u8(&mut self) -> Result<u8, Malformed> {
        self.array().map(u8::from_be_bytes)
    }

    pub fn u16(&mut self) -> Result<u16, Malformed> {
        self.array().map(u16::from_be_bytes)
    }

    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_be_bytes)
    }

    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_be_bytes)
    }

    /// A 32-bit length, then that many bytes.
    pub fn counted(&mut self) -> Result<&'a [u8], Malformed> {
        let len = self.u32()?;
        self.bytes(len as usize)
    }

    /// Bytes up to a NUL, which is consumed.
    pub fn terminated(&mut self) -> Result<&'a [u8], Malformed> {
        let text = self.bytes(memchr::memchr(0, self.rest).ok_or(TRUNCATED)?)?;
        self.u8()?;
        Ok(text)
    }
}
