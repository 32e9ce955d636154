//! A throwaway PostgreSQL server, run from the installed binaries.

use std::fs::{self, File};
use std::io::Write;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tempfile::TempDir;
use tokio_postgres::{Client, NoTls};

/// Below the usual ephemeral ranges, so no outgoing connection takes the port during a restart.
const PORTS: Range<u16> = 10_000..16_000;
const PORT_ATTEMPTS: usize = 50;
const START_STOP_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

const DEFAULT_SETTINGS: &[(&str, &str)] = &[
    ("listen_addresses", "127.0.0.1"),
    ("wal_level", "logical"),
    ("max_replication_slots", "32"),
    ("max_wal_senders", "32"),
];

/// Its input is a pipe that only we have open, so `read` returns when we die, even by SIGKILL.
const WATCHDOG: &str = r#"read -r _; "$1" stop -m immediate -D "$2/data"; rm -rf "$2""#;

/// A server on loopback that trusts everyone. Dropping it stops it and removes its files.
pub struct ScratchPostgres {
    bin_dir: PathBuf,
    /// Contains the data directory, the log and the unix socket.
    root: TempDir,
    data_dir: PathBuf,
    port: u16,
    /// PostgreSQL refuses to run as root, so root runs it as this user and group.
    account: Option<(u32, u32)>,
    server: Option<Child>,
    watchdog: Option<Child>,
}

impl ScratchPostgres {
    /// The directory of the server's binaries. `WATCHD_PG_BIN` overrides the search.
    pub fn bin_dir() -> Result<PathBuf> {
        let has_server = |dir: &PathBuf| dir.join("initdb").is_file();
        if let Some(dir) = std::env::var_os("WATCHD_PG_BIN").map(PathBuf::from) {
            ensure!(has_server(&dir), "WATCHD_PG_BIN is {}, which has no initdb", dir.display());
            return Ok(std::path::absolute(dir)?);
        }
        let path = std::env::var_os("PATH").unwrap_or_default();
        // Follows links, since one to initdb need not have the other programs beside it.
        let on_path = std::env::split_paths(&path)
            .filter_map(|dir| Some(dir.join("initdb").canonicalize().ok()?.parent()?.to_owned()));
        (output_of("pg_config", &["--bindir"]).map(PathBuf::from).into_iter())
            .chain(on_path)
            .chain(newest_first("/usr/lib/postgresql", ""))
            .chain(newest_first("/usr", "pgsql-"))
            .chain(newest_first("/opt/homebrew/opt", "postgresql@"))
            .chain(newest_first("/usr/local/opt", "postgresql@"))
            .find(has_server)
            .context(
                "found no PostgreSQL server: install one (apt install postgresql, dnf install \
                 postgresql-server, brew install postgresql@17), or set WATCHD_PG_BIN to the \
                 directory that holds initdb",
            )
    }

    /// Creates a cluster ready for logical replication, with `settings` on top, and starts it.
    pub async fn start(settings: &[(&str, &str)]) -> Result<Self> {
        Self::start_with(Self::bin_dir()?, settings).await
    }

    /// The same with the programs in `bin_dir`.
    pub async fn start_with(bin_dir: PathBuf, settings: &[(&str, &str)]) -> Result<Self> {
        let this = Self::prepare(bin_dir)?;
        let mut initdb = this.as_server_user(&this.bin_dir.join("initdb"));
        initdb.args(["--encoding=UTF8", "--locale=C", "--auth=trust", "--username=postgres"]);
        this.fill_data_dir(initdb).await?;
        this.configure(DEFAULT_SETTINGS)?;
        this.launch(settings).await
    }

    /// Starts a standby from a base backup, with this server's settings.
    pub async fn standby(&self) -> Result<Self> {
        let standby = Self::prepare(self.bin_dir.clone())?;
        standby.copy(self).await?;
        standby.launch(&[]).await
    }

    /// Throws its data away, and starts again on the same port as a standby of `primary`.
    pub async fn rebuild_from(&mut self, primary: &Self) -> Result<()> {
        self.crash().await?;
        fs::remove_dir_all(&self.data_dir)?;
        self.copy(primary).await?;
        self.configure(&[("port", &self.port.to_string())])?;
        self.resume().await
    }

    async fn copy(&self, primary: &Self) -> Result<()> {
        let mut backup = self.as_server_user(&self.bin_dir.join("pg_basebackup"));
        backup.args(["--checkpoint=fast", "--dbname", &primary.url()]);
        self.fill_data_dir(backup).await?;
        self.follow(primary)
    }

    /// From its next start on, it is a standby of `primary`.
    pub fn follow(&self, primary: &Self) -> Result<()> {
        File::create(self.data_dir.join("standby.signal"))?;
        self.configure(&[("primary_conninfo", &primary.url())])
    }

    async fn launch(mut self, settings: &[(&str, &str)]) -> Result<Self> {
        self.configure(settings)?;
        for _ in 0..PORT_ATTEMPTS {
            self.port = rand::random_range(PORTS);
            if TcpListener::bind((Ipv4Addr::LOCALHOST, self.port)).is_err() {
                continue;
            }
            self.configure(&[("port", &self.port.to_string())])?;
            match self.resume().await {
                Ok(()) => return Ok(self),
                Err(_) if self.log().contains("could not bind") => {
                    fs::remove_file(self.log_path())?;
                }
                Err(error) => return Err(error),
            }
        }
        bail!("found no free port for PostgreSQL in {PORTS:?}")
    }

    fn prepare(bin_dir: PathBuf) -> Result<Self> {
        let root = tempfile::Builder::new().prefix("watchd-pg-").tempdir()?;
        let account = geteuid().is_root().then(unprivileged_account).transpose()?;
        if let Some((uid, gid)) = account {
            std::os::unix::fs::chown(root.path(), Some(uid), Some(gid))?;
        }
        let data_dir = root.path().join("data");
        let mut this =
            Self { bin_dir, root, data_dir, port: 0, account, server: None, watchdog: None };
        let mut watchdog = this.as_server_user(Path::new("/bin/sh"));
        watchdog.args(["-c", WATCHDOG, "watchdog"]).arg(this.bin_dir.join("pg_ctl"));
        watchdog.arg(this.root.path()).process_group(0);
        watchdog.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
        this.watchdog = Some(watchdog.spawn().with_context(|| {
            format!("PostgreSQL's user cannot work in {}: set TMPDIR", this.root.path().display())
        })?);
        Ok(this)
    }

    async fn fill_data_dir(&self, mut command: Command) -> Result<()> {
        command.args(["--no-sync", "--pgdata"]).arg(&self.data_dir).process_group(0);
        let program = command.get_program().display().to_string();
        let output = tokio::process::Command::from(command).kill_on_drop(true).output().await;
        let output = output.with_context(|| format!("cannot run {program}"))?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{program} failed: {complaint}");
        let socket_dir = format!("\"{}\"", self.socket_dir().display());
        self.configure(&[("unix_socket_directories", &socket_dir)])
    }

    /// Uses the file, not the command line, so that `ALTER SYSTEM` can still override a setting.
    pub fn configure(&self, settings: &[(&str, &str)]) -> Result<()> {
        let mut file = File::options().append(true).open(self.data_dir.join("postgresql.conf"))?;
        for (name, value) in settings {
            writeln!(file, "{name} = '{}'", value.replace('\\', "\\\\").replace('\'', "''"))?;
        }
        Ok(())
    }

    /// The superuser's URL for the database `postgres`.
    pub fn url(&self) -> String {
        format!("postgres://postgres@{}/postgres", self.address())
    }

    pub fn address(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    pub fn port(&self) -> u16 {
        self.port
    }

    pub fn data_dir(&self) -> &Path {
        &self.data_dir
    }

    /// Where the server's unix socket is.
    pub fn socket_dir(&self) -> &Path {
        self.root.path()
    }

    /// All that the server has logged, across restarts.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log_path()).unwrap_or_default()).into_owned()
    }

    fn log_path(&self) -> PathBuf {
        self.root.path().join("log")
    }

    /// A superuser's session with the server's own settings, as an application would have.
    pub async fn client(&self) -> Result<Client> {
        let (client, connection) = tokio_postgres::connect(&self.url(), NoTls).await?;
        tokio::spawn(connection);
        Ok(client)
    }

    /// One of PostgreSQL's programs, run as the server's user and aimed at this server.
    pub fn command(&self, program: impl AsRef<Path>) -> Command {
        let mut command = self.as_server_user(&self.bin_dir.join(program));
        command.env("PGHOST", "127.0.0.1").env("PGPORT", self.port.to_string());
        command.env("PGUSER", "postgres").env("PGDATABASE", "postgres");
        command
    }

    fn as_server_user(&self, program: &Path) -> Command {
        let mut command = Command::new(program);
        // The caller's PG* variables describe some other server.
        for (name, _) in std::env::vars_os() {
            if name.as_encoded_bytes().starts_with(b"PG") {
                command.env_remove(name);
            }
        }
        command.current_dir(self.root.path()).env("HOME", self.root.path()).env("LC_ALL", "C");
        if let Some((uid, gid)) = self.account {
            command.uid(uid).gid(gid);
        }
        command
    }

    /// From its next start on, as after an upgrade.
    pub fn use_programs_in(&mut self, bin_dir: PathBuf) {
        self.bin_dir = bin_dir;
    }

    /// A fast shutdown: sessions are ended, and a checkpoint is written.
    pub async fn stop(&mut self) -> Result<()> {
        self.shut_down(Signal::INT).await
    }

    /// An immediate shutdown: the next start recovers from the WAL.
    pub async fn crash(&mut self) -> Result<()> {
        self.shut_down(Signal::QUIT).await
    }

    async fn shut_down(&mut self, signal: Signal) -> Result<()> {
        self.signal(signal)?;
        let deadline = Instant::now() + START_STOP_TIMEOUT;
        while self.running()?.is_some() {
            ensure!(Instant::now() < deadline, "PostgreSQL did not stop:\n{}", self.log());
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    /// Starts the server on the same directory and port, and waits until it accepts sessions.
    pub async fn resume(&mut self) -> Result<()> {
        if self.running()?.is_none() {
            let log = File::options().create(true).append(true).open(self.log_path())?;
            let mut postgres = self.as_server_user(&self.bin_dir.join("postgres"));
            // In a group of its own, Ctrl-C does not stop it before we have let go of it.
            postgres.arg("-D").arg(&self.data_dir).process_group(0);
            postgres.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
            self.server = Some(postgres.spawn().context("cannot run postgres")?);
        }
        let deadline = Instant::now() + START_STOP_TIMEOUT;
        while let Some(pid) = self.running()?
            && Instant::now() < deadline
        {
            if self.is_ready(pid) {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        bail!("PostgreSQL did not start:\n{}", self.log())
    }

    /// Reads the pid file as `pg_ctl` does. A connection might reach whoever else took the port.
    fn is_ready(&self, pid: Pid) -> bool {
        let file = fs::read_to_string(self.data_dir.join("postmaster.pid")).unwrap_or_default();
        let lines: Vec<_> = file.lines().map(str::trim).collect();
        lines.first().and_then(|line| line.parse().ok()) == Some(pid.as_raw_nonzero())
            && matches!(lines.get(7), Some(&("ready" | "standby")))
    }

    fn running(&mut self) -> Result<Option<Pid>> {
        let Some(server) = &mut self.server else { return Ok(None) };
        Ok(server.try_wait()?.is_none().then(|| Pid::from_child(server)))
    }

    fn signal(&mut self, signal: Signal) -> Result<()> {
        if let Some(pid) = self.running()? {
            // A server that was paused acts on nothing until it continues.
            kill_process(pid, Signal::CONT)?;
            kill_process(pid, signal)?;
        }
        Ok(())
    }
}

impl Drop for ScratchPostgres {
    fn drop(&mut self) {
        if self.signal(Signal::QUIT).is_ok()
            && let Some(server) = &mut self.server
        {
            let _ = server.wait();
        }
        if let Some(watchdog) = &mut self.watchdog {
            let _ = watchdog.kill();
            let _ = watchdog.wait();
        }
    }
}

/// The `bin` of each directory in `parent` that is named `prefix` and a major version.
fn newest_first(parent: &str, prefix: &str) -> impl Iterator<Item = PathBuf> {
    let mut found: Vec<(u32, PathBuf)> = (fs::read_dir(parent).into_iter().flatten().flatten())
        .filter_map(|entry| {
            let version = entry.file_name().to_str()?.strip_prefix(prefix)?.parse().ok()?;
            Some((version, entry.path().join("bin")))
        })
        .collect();
    found.sort();
    found.into_iter().rev().map(|(_, dir)| dir)
}

fn unprivileged_account() -> Result<(u32, u32)> {
    let id = |flag, user| output_of("id", &[flag, user])?.parse().ok();
    ["postgres", "nobody"]
        .into_iter()
        .find_map(|user| Some((id("-u", user)?, id("-g", user)?)))
        .context("PostgreSQL cannot run as root, and there is no user `postgres` or `nobody`")
}

fn output_of(program: &str, args: &[&str]) -> Option<String> {
    let output = Command::new(program).args(args).output().ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}
