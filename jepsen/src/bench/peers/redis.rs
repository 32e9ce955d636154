//! Redis, over one blocking connection: the least that a client of it can spend.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;

use anyhow::{Context, ensure};
use tempfile::TempDir;

use crate::{Process, eventually, free_address};

pub struct Redis {
    connection: BufReader<TcpStream>,
    _process: Process,
    _root: TempDir,
}

impl Redis {
    pub async fn start() -> anyhow::Result<Self> {
        let root = TempDir::with_prefix("watchd-redis-")?;
        let address = free_address();
        let (host, port) = address.split_once(':').context("an address has a port")?;
        let arguments = ["--bind", host, "--port", port, "--save", ""].map(String::from).into();
        let program = Path::new("redis-server");
        let mut process =
            Process::new(program, root.path(), "redis", String::new(), arguments).plain();
        process.start().context("install redis-server")?;
        let stream = eventually("Redis is up", async || TcpStream::connect(&address).ok()).await?;
        stream.set_nodelay(true)?;
        Ok(Self { connection: BufReader::new(stream), _process: process, _root: root })
    }

    /// The first line of the answer.
    fn call(&mut self, command: &str) -> anyhow::Result<String> {
        let mut line = String::new();
        self.connection.get_mut().write_all(command.as_bytes())?;
        self.connection.read_line(&mut line)?;
        ensure!(!line.starts_with('-'), "Redis said {line}");
        Ok(line)
    }

    pub fn set(&mut self, key: u64, word: &str) -> anyhow::Result<()> {
        self.call(&format!("SET {key} {word}\r\n")).map(drop)
    }

    pub fn get(&mut self, key: u64) -> anyhow::Result<String> {
        let length: usize =
            self.call(&format!("GET {key}\r\n"))?.trim_matches(['$', '\r', '\n']).parse()?;
        let mut value = vec![0; length + 2];
        self.connection.read_exact(&mut value)?;
        value.truncate(length);
        Ok(String::from_utf8(value)?)
    }
}
