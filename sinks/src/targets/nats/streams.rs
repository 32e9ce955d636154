//! What a relay knows of the streams that have acknowledged its messages.
//!
//! All of it is optional, since a user may be allowed to publish and nothing else.

use std::collections::HashMap;
use std::time::Duration;

use async_nats::{Client, HeaderMap};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Deserialize;
use serde_json::json;
use tokio::time::Instant;

use super::{Ack, MessageResponse, call};

const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Config {
    subjects: Vec<String>,
    num_replicas: u64,
    allow_atomic: bool,
    republish: Option<serde_json::Value>,
}

#[derive(Deserialize)]
struct StreamInfo {
    config: Config,
}

struct Stream {
    config: Config,
    read_at: Instant,
    /// False once a request for a message has gone unanswered.
    is_readable: bool,
}

pub struct Streams {
    client: Client,
    by_name: HashMap<String, Stream>,
}

fn matches(filter: &str, subject: &str) -> bool {
    let mut tokens = subject.split('.');
    for wanted in filter.split('.') {
        match tokens.next() {
            Some(_) if wanted == ">" => return true,
            Some(token) if wanted == "*" || wanted == token => {}
            _ => return false,
        }
    }
    tokens.next().is_none()
}

impl Config {
    pub fn takes(&self, subject: &str) -> bool {
        self.subjects.iter().any(|filter| matches(filter, subject))
    }
}

impl Streams {
    pub fn new(client: Client) -> Self {
        Self { client, by_name: HashMap::new() }
    }

    /// Reads the stream's configuration, unless that was done lately.
    pub async fn refresh(&mut self, name: &str) {
        let is_fresh = |stream: &Stream| stream.read_at.elapsed() < REFRESH_INTERVAL;
        if self.by_name.get(name).is_some_and(is_fresh) {
            return;
        }
        self.by_name.retain(|_, stream| is_fresh(stream));
        let info = format!("$JS.API.STREAM.INFO.{name}");
        let stream_info = call::<StreamInfo>(&self.client, info, HeaderMap::new(), json!({})).await;
        let config = stream_info.map(|stream_info| stream_info.config).unwrap_or_default();
        let stream = Stream { config, read_at: Instant::now(), is_readable: true };
        self.by_name.insert(name.to_owned(), stream);
    }

    /// The stream that takes `subject`, if it stores a batch whole or not at all.
    pub fn atomic(&self, subject: &str) -> Option<&Config> {
        let mut fresh = (self.by_name.values())
            .filter(|stream| stream.read_at.elapsed() < REFRESH_INTERVAL)
            .map(|stream| &stream.config);
        // A republished message keeps its batch's headers, for which another stream would refuse it.
        fresh.find(|config| {
            config.allow_atomic && config.republish.is_none() && config.takes(subject)
        })
    }

    pub fn replicas(&self) -> u64 {
        self.by_name.values().map(|stream| stream.config.num_replicas).max().unwrap_or(1)
    }

    /// A header of the message that `ack` points to, if that is still there and may be read.
    pub async fn stored_header(&mut self, ack: &Ack, name: &str) -> Option<String> {
        let stream = self.by_name.get_mut(&ack.stream).filter(|stream| stream.is_readable)?;
        let get = format!("$JS.API.STREAM.MSG.GET.{}", ack.stream);
        let request = json!({ "seq": ack.seq });
        let fetched = call::<MessageResponse>(&self.client, get, HeaderMap::new(), request).await;
        stream.is_readable = fetched.is_ok();
        let headers = STANDARD.decode(fetched.ok()?.message?.hdrs).ok()?;
        let value =
            |line: &str| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned());
        String::from_utf8_lossy(&headers).lines().find_map(value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wildcard_stands_for_one_token_or_for_all_that_remain() {
        for (filter, taken, left) in [
            ("a.>", "a.b.c", "a"),
            ("a.*", "a.b", "a.b.c"),
            ("*.b", "a.b", "a.c"),
            ("a", "a", "ab"),
        ] {
            assert!(matches(filter, taken) && !matches(filter, left), "{filter}");
        }
    }
}
