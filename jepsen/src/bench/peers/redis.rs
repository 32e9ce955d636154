//! Redis, over blocking connections: the least that a client of it can spend.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use anyhow::ensure;

pub struct Redis {
    pub server: crate::Redis,
}

pub struct Connection(BufReader<TcpStream>);

impl Redis {
    /// The keys from 1 to `count` have 100 digits each, which are the `n` of that item.
    pub async fn with_items(count: u64) -> anyhow::Result<Self> {
        let redis = Self { server: crate::Redis::start(&[]).await? };
        let mut connection = redis.connect()?;
        for id in 1..=count {
            connection.call(&format!("SET {id} {:0100}\r\n", id % 1000))?;
        }
        Ok(redis)
    }

    pub fn connect(&self) -> anyhow::Result<Connection> {
        let stream = TcpStream::connect(&self.server.process.address)?;
        stream.set_nodelay(true)?;
        Ok(Connection(BufReader::new(stream)))
    }
}

impl Connection {
    /// The first line of the answer.
    fn call(&mut self, command: &str) -> anyhow::Result<String> {
        let mut line = String::new();
        self.0.get_mut().write_all(command.as_bytes())?;
        self.0.read_line(&mut line)?;
        ensure!(!line.starts_with('-'), "Redis said {line}");
        Ok(line)
    }

    pub fn get(&mut self, key: u64) -> anyhow::Result<String> {
        let length: usize =
            self.call(&format!("GET {key}\r\n"))?.trim_matches(['$', '\r', '\n']).parse()?;
        let mut value = vec![0; length + 2];
        self.0.read_exact(&mut value)?;
        value.truncate(length);
        Ok(String::from_utf8(value)?)
    }
}
