//! All that Raft stores or sends is a format byte, then JSON.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(super) const FORMAT: u8 = 1;

pub(super) fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![FORMAT];
    serde_json::to_writer(&mut bytes, value)?;
    Ok(bytes)
}

pub(super) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    let problem = match bytes {
        [FORMAT, json @ ..] => return Ok(serde_json::from_slice(json)?),
        [newer, ..] if *newer > FORMAT => format!(
            "a newer watchd wrote this data in format {newer}, and this one reads only format \
             {FORMAT}: upgrade this coordinator"
        ),
        _ => "the data has no format byte".to_owned(),
    };
    Err(io::Error::new(io::ErrorKind::InvalidData, problem))
}
