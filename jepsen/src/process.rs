//! A server process that can be killed, paused and started again.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Child, ExitStatus, Stdio};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use anyhow::Context;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process, waitid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::hosts;

/// Below the ephemeral ports, so that no connection takes one while its server is down.
const PORTS: Range<u32> = 16_000..32_000;
const PROBE_TIMEOUT: Duration = Duration::from_secs(2);

/// A loopback address that nothing listens on, and that this process has not handed out lately.
pub fn free_address() -> String {
    static NEXT: LazyLock<AtomicU32> =
        LazyLock::new(|| AtomicU32::new(rand::random::<u16>().into()));
    loop {
        let port = (PORTS.start + NEXT.fetch_add(1, Ordering::Relaxed) % PORTS.len() as u32) as u16;
        if TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok() {
            return format!("127.0.0.1:{port}");
        }
    }
}

/// It is killed when dropped.
pub struct Process {
    pub name: String,
    pub address: String,
    pub data_dir: PathBuf,
    /// A change counts from its next start on.
    pub program: PathBuf,
    arguments: Vec<String>,
    variables: BTreeMap<String, String>,
    has_disk: bool,
    listens: bool,
    /// Set if it speaks TLS.
    https: Option<reqwest::Client>,
    child: Option<Child>,
}

impl Process {
    /// `arguments` lack `--listen` and `--data-dir`, which is `name` under `root`.
    pub fn new(
        program: &Path,
        root: &Path,
        name: &str,
        address: String,
        arguments: Vec<String>,
    ) -> Self {
        Self {
            name: name.to_owned(),
            address,
            data_dir: root.join(name),
            program: program.to_owned(),
            arguments,
            variables: BTreeMap::new(),
            has_disk: true,
            listens: true,
            https: None,
            child: None,
        }
    }

    /// For a program that takes no `--data-dir`.
    pub fn diskless(mut self) -> Self {
        self.has_disk = false;
        self
    }

    /// For a program that takes only the arguments given.
    pub fn plain(mut self) -> Self {
        self.listens = false;
        self.diskless()
    }

    /// For a server that speaks TLS. `client` must trust its authority.
    pub fn probed_with(mut self, client: reqwest::Client) -> Self {
        self.https = Some(client);
        self
    }

    /// Adds to its environment, from its next start on.
    pub fn set_variable(&mut self, name: &str, value: &str) {
        self.variables.insert(name.to_owned(), value.to_owned());
    }

    pub fn log_path(&self) -> PathBuf {
        self.data_dir.with_extension("log")
    }

    /// All that it has printed, over all of its runs.
    pub fn log(&self) -> String {
        std::fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    /// Does nothing if it has been started and not stopped.
    pub fn start(&mut self) -> anyhow::Result<()> {
        if self.child.is_none() {
            let log = File::options().create(true).append(true).open(self.log_path())?;
            let mut command = hosts::command(&self.program, &self.address);
            command.envs(&self.variables).args(&self.arguments);
            if self.listens {
                command.args(["--listen", &self.address]);
            }
            if self.has_disk {
                command.arg("--data-dir").arg(&self.data_dir);
            }
            command.stdin(Stdio::piped()).stdout(log.try_clone()?).stderr(log);
            self.child = Some(
                command
                    .spawn()
                    .with_context(|| format!("cannot run {}", self.program.display()))?,
            );
        }
        Ok(())
    }

    pub fn pid(&self) -> Option<u32> {
        self.child.as_ref().map(Child::id)
    }

    pub fn signal(&self, signal: Signal) -> anyhow::Result<()> {
        let child = self.child.as_ref().with_context(|| format!("{} is not running", self.name))?;
        let pid = Pid::from_child(child);
        kill_process(pid, signal)?;
        if signal == Signal::STOP {
            // Its other threads run on until the one that takes the signal has been scheduled.
            let options = WaitIdOptions::STOPPED | WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
            rustix::io::retry_on_intr(|| waitid(WaitId::Pid(pid), options))?;
        }
        Ok(())
    }

    /// Whether the kernel has stopped it.
    pub fn is_paused(&self) -> bool {
        let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let report = |child| waitid(WaitId::Pid(Pid::from_child(child)), options).ok()?;
        self.child.as_ref().and_then(report).is_some()
    }

    /// The status of the response to an HTTP request, if one comes soon.
    pub async fn http_status(&self, path: &str) -> Option<u16> {
        if let Some(client) = &self.https {
            let request = client.get(format!("https://{}{path}", self.address));
            return Some(request.timeout(PROBE_TIMEOUT).send().await.ok()?.status().as_u16());
        }
        let probe = async {
            let mut stream = TcpStream::connect(&self.address).await?;
            let mut head = [0; 12];
            let request = format!("GET {path} HTTP/1.1\r\nHost: watchd\r\n\r\n");
            stream.write_all(request.as_bytes()).await?;
            stream.read_exact(&mut head).await.map(|_| head)
        };
        let head = tokio::time::timeout(PROBE_TIMEOUT, probe).await.ok()?.ok()?;
        str::from_utf8(&head).ok()?.split_once(' ')?.1.parse().ok()
    }

    /// Whether it answers, or if it is no server of ours, runs.
    pub async fn is_up(&mut self) -> bool {
        if self.listens { self.http_status("/readyz").await.is_some() } else { !self.has_ended() }
    }

    pub async fn is_ready(&self) -> bool {
        self.http_status("/readyz").await == Some(200)
    }

    /// How it ended, if it has done so by itself.
    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        self.child.as_mut()?.try_wait().ok()?
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.is_none() || self.exit_status().is_some()
    }

    /// Writes a line to its input. One that has ended does not hear it.
    pub fn tell(&mut self, line: &str) {
        if let Some(input) = self.child.as_mut().and_then(|child| child.stdin.as_mut()) {
            _ = writeln!(input, "{line}");
        }
    }

    /// As `kill -9` does.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            _ = child.kill();
            _ = child.wait();
        }
    }

    /// Sends SIGTERM, and waits for it to end.
    pub async fn terminate(&mut self) -> anyhow::Result<ExitStatus> {
        self.signal(Signal::TERM)?;
        let status = crate::eventually("the process ends", async || self.exit_status()).await?;
        self.child = None;
        Ok(status)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}
