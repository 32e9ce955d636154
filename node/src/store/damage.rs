//! What becomes of a store whose disk has failed it. All that it had can be loaded again.

use std::path::Path;

use watchd_storage::Database;

use super::db::StoreError;
use super::handle::Store;

const STORE: &str = "store";
/// Left by a run that met damage which opening the store would not show.
const DAMAGED: &str = "damaged";

impl Store {
    /// Opens the store in `data_dir`, or starts an empty one if it is damaged.
    pub fn open_or_replace(data_dir: &Path) -> anyhow::Result<Self> {
        let dir = data_dir.join(STORE);
        let mark = data_dir.join(DAMAGED);
        let damage = match std::fs::read(&mark) {
            Ok(damage) => String::from_utf8_lossy(&damage).into_owned(),
            Err(_) => match Self::open(&dir) {
                Err(error) if error.is_damage() => error.to_string(),
                opened => return Ok(opened?),
            },
        };
        let problem = format!("the store was damaged, so its replicas are loaded again: {damage}");
        tracing::error!("{problem}");
        Database::destroy(&dir)?;
        let store = Self::open(&dir)?;
        *store.disk_problem.lock() = problem;
        _ = std::fs::remove_file(mark);
        Ok(store)
    }

    /// Prepares the next start after a write has failed, and says what the operator should do.
    pub fn note_failure(data_dir: &Path, failure: &StoreError) -> String {
        let dir = data_dir.display();
        match failure.is_damage()
            && std::fs::write(data_dir.join(DAMAGED), failure.to_string()).is_ok()
        {
            true => format!(
                "the store in {dir} is damaged. Start the node again, and it loads its replicas anew"
            ),
            false => format!(
                "the disk under {dir} is full, failing or gone, so this node stops and its standbys take over. \
                 If it is full, make room or lower --retention-size. Then start it again"
            ),
        }
    }
}
