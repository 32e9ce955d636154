//! Standard output as JSON lines.

use std::io::{self, Write};

use clap::Args;
use rustix::event::{PollFd, PollFlags, poll};
use tokio::sync::oneshot;
use watchd_gateway::lines::{Encoder, write_row};
use watchd_sdk::Row;

const FLUSH_BYTES: usize = 64 << 10;

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print each value as PostgreSQL's text, not as a typed JSON value
    #[arg(long, env = "WATCHD_TEXT", value_parser = clap::builder::BoolishValueParser::new())]
    text: bool,
}

impl Format {
    pub fn encoder(self) -> Encoder {
        Encoder::new(self.text)
    }
}

/// Writes whole lines only, so that being stopped between writes leaves none cut.
#[derive(Default)]
pub struct Lines(Vec<u8>);

impl Lines {
    pub fn print(&mut self, write: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> io::Result<()> {
        write(&mut self.0)?;
        self.0.push(b'\n');
        if self.0.len() >= FLUSH_BYTES { self.flush() } else { Ok(()) }
    }

    pub fn print_row(&mut self, row: &Row, format: Format) -> io::Result<()> {
        self.print(|line| {
            write_row(row, format.text, line);
            Ok(())
        })
    }

    pub fn flush(&mut self) -> io::Result<()> {
        io::stdout().write_all(&self.0)?;
        self.0.clear();
        Ok(())
    }
}

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Resolves when whoever reads our output has gone. On a quiet table no write would tell us.
pub async fn reader_gone() {
    let (gone, notice) = oneshot::channel();
    std::thread::spawn(move || {
        let stdout = io::stdout();
        let mut watched = [PollFd::new(&stdout, PollFlags::empty())];
        while poll(&mut watched, None) == Err(rustix::io::Errno::INTR) {}
        if watched[0].revents().intersects(PollFlags::ERR | PollFlags::HUP) {
            _ = gone.send(());
        }
    });
    if notice.await.is_err() {
        std::future::pending().await
    }
}
