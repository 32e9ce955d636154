//! A message as NATS takes it.

use async_nats::HeaderMap;
use bytes::Bytes;

use crate::relay::message::{Message, header_value};

/// With `--id-column`, it tells a repeat from another insert with the same value.
pub const DEFAULT_ID_HEADER: &str = "Watchd-Insert";
/// Well within the server's limit for a line of its protocol.
const SUBJECT_BYTES_MAX: usize = 1024;

pub struct Envelope {
    pub subject: String,
    pub headers: HeaderMap,
    pub payload: Bytes,
    /// As the server's `max_payload` counts it.
    pub bytes: usize,
}

/// A row must not reach the server's own API, or anybody's replies.
fn check_subject(subject: Option<&str>) -> Result<&str, String> {
    let subject = subject.ok_or("its subject is NULL")?;
    let is_token = |token: &str| !["", "*", ">"].contains(&token);
    let is_plain = subject.len() <= SUBJECT_BYTES_MAX
        && subject.split('.').all(is_token)
        && !subject.contains(|c: char| c.is_whitespace() || c.is_control())
        && !subject.starts_with('$')
        && !subject.starts_with("_INBOX.");
    is_plain.then_some(subject).ok_or_else(|| {
        format!(
            "{:?} is no subject to publish on: that is words with dots between them, with no white \
             space, no wildcard and no leading $ or _INBOX, in at most {SUBJECT_BYTES_MAX} bytes",
            &subject[..subject.floor_char_boundary(80)]
        )
    })
}

impl Envelope {
    /// The server would close the connection over one that is larger than `max_payload`.
    pub fn new(message: &Message<'_>, id: &str, max_payload: usize) -> Result<Self, String> {
        let subject = check_subject(message.contents.subject)?.to_owned();
        let payload = message.payload().unwrap_or_default();
        let mut headers = HeaderMap::new();
        let mut bytes = payload.len() + "NATS/1.0\r\n\r\n".len();
        for (name, value) in [
            ("Nats-Msg-Id", Some(id.to_owned())),
            ("Watchd-Key", message.contents.key.map(header_value)),
            ("Watchd-Id", message.row_id()),
            (DEFAULT_ID_HEADER, message.contents.row_id.map(|_| message.default_id.clone())),
        ] {
            if let Some(value) = value {
                bytes += name.len() + value.len() + ": \r\n".len();
                headers.insert(name, value);
            }
        }
        if bytes > max_payload {
            return Err(format!(
                "it has {bytes} bytes, and the server's max_payload is {max_payload}"
            ));
        }
        Ok(Self { subject, headers, payload, bytes })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_can_be_no_command_wildcard_or_api_call() {
        assert!(check_subject(Some("orders.créé.a*b")).is_ok());
        for bad in
            ["", "a..b", "a.*", ">", "a b", "a\r\nPUB x 0", "$JS.API.STREAM.DELETE.x", "_INBOX.x"]
        {
            assert!(check_subject(Some(bad)).is_err(), "{bad}");
        }
    }
}
