//! Remembers the coordinators, so that a node restarts after those in its flags have been replaced.

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tokio::task::block_in_place;
use watchd_net::cluster::Link;

/// One address a line. Only a hint, so whatever is wrong with it is no reason to stop.
const FILE: &str = "coordinators";

/// Whether a node has joined a cluster from this directory.
pub fn has_joined(data_dir: &Path) -> bool {
    data_dir.join(FILE).exists()
}

pub async fn remember(link: Arc<Link>, data_dir: PathBuf) -> anyhow::Result<Infallible> {
    let path = data_dir.join(FILE);
    let text = std::fs::read_to_string(&path).unwrap_or_default();
    let mut known: Vec<String> = text.lines().map(str::to_owned).collect();
    link.recall(known.clone());
    let mut topologies = link.topologies();
    loop {
        let changed = topologies.wait_for(|now| now.revision != 0 && now.coordinators != known);
        known = changed.await.map(|topology| topology.coordinators.clone())?;
        if let Err(error) = block_in_place(|| save(&path, &known)) {
            tracing::warn!("cannot write {}: {error}", path.display());
        }
    }
}

fn save(path: &Path, addresses: &[String]) -> io::Result<()> {
    let draft = path.with_extension("new");
    let mut file = std::fs::File::create(&draft)?;
    writeln!(file, "{}", addresses.join("\n"))?;
    file.sync_all()?;
    std::fs::rename(draft, path)
}
