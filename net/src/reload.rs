//! A value that is made from files, and follows them as they are replaced.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use watchd_proto::faults::wall_clock;

use crate::{BadFile, TextFile};

pub const CHECK_INTERVAL: Duration = Duration::from_millis(500);

/// Each file, or why it could not be read.
pub type Files = [Result<TextFile, BadFile>];

/// Given the files, and the value that it would replace.
type Make<T> = fn(&[TextFile], Option<&T>) -> Result<T, BadFile>;
/// Given files that [`Make`] refuses and the value in force, the value to go on with. It must
/// drop whatever the files no longer allow. `None` leaves the value as it is.
type Salvage<T> = fn(&Files, &T) -> Option<T>;

pub struct Reloading<T> {
    paths: Vec<PathBuf>,
    make: Make<T>,
    salvage: Salvage<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    made_from: Vec<Result<TextFile, BadFile>>,
    checked_at: Instant,
    /// The last check found a change, and left it for this one.
    is_deferred: bool,
    problem: Option<BadFile>,
}

fn read(paths: &[PathBuf]) -> Vec<Result<TextFile, BadFile>> {
    paths.iter().map(|path| TextFile::read(path)).collect()
}

fn all(files: &Files) -> Result<Vec<TextFile>, BadFile> {
    files.iter().cloned().collect()
}

/// While it is being saved, a file can be missing, or half written and yet valid.
fn may_be_mid_save(path: &PathBuf) -> bool {
    let modified = std::fs::metadata(path).and_then(|metadata| metadata.modified());
    !modified.is_ok_and(|at| wall_clock().duration_since(at).is_ok_and(|age| age >= CHECK_INTERVAL))
}

impl<T> Reloading<T> {
    pub fn new(
        paths: Vec<PathBuf>,
        make: Make<T>,
        salvage: Salvage<T>,
    ) -> Result<Arc<Self>, BadFile> {
        let made_from = read(&paths);
        let value = Arc::new(make(&all(&made_from)?, None)?);
        let checked_at = Instant::now();
        let state = State { value, made_from, checked_at, is_deferred: false, problem: None };
        Ok(Arc::new(Self { paths, make, salvage, state: Mutex::new(state) }))
    }

    /// The same `Arc` for as long as nothing changes.
    pub fn current(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if state.checked_at.elapsed() >= CHECK_INTERVAL {
            state.checked_at = Instant::now();
            self.check(&mut state);
        }
        state.value.clone()
    }

    fn check(&self, state: &mut State<T>) {
        let files = read(&self.paths);
        let has_changed = files != state.made_from;
        // Only once, or a file that is written again and again would never revoke anything.
        state.is_deferred =
            has_changed && !state.is_deferred && self.paths.iter().any(may_be_mid_save);
        // Time alone can fix a problem, such as a certificate that is not valid yet.
        if state.is_deferred || !(has_changed || state.problem.is_some()) {
            return;
        }
        match all(&files).and_then(|files| (self.make)(&files, Some(&state.value))) {
            Ok(value) => {
                state.value = Arc::new(value);
                let was_failing = state.problem.take().is_some();
                for ((path, new), old) in self.paths.iter().zip(&files).zip(&state.made_from) {
                    if was_failing || new != old {
                        tracing::info!("loaded {} again", path.display());
                    }
                }
            }
            Err(problem) if has_changed => {
                tracing::error!("going on with only what is still valid, because of {problem}");
                if let Some(value) = (self.salvage)(&files, &state.value) {
                    state.value = Arc::new(value);
                }
                state.problem = Some(problem);
            }
            Err(_) => {}
        }
        state.made_from = files;
    }

    /// Whether the files have changed in a way that could not be loaded whole.
    #[cfg(feature = "server")]
    pub fn is_failing(&self) -> bool {
        self.state.lock().problem.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_save_gets_one_check_to_finish_and_no_more() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("file");
        let write = |text: &str| std::fs::write(&path, text).unwrap();
        let remove = || std::fs::remove_file(&path).unwrap();
        write("whole");
        let file = Reloading::new(
            vec![path.clone()],
            |files, _| Ok(files[0].text.clone()),
            |_, _| Some("salvaged".into()),
        );
        let file = file.unwrap();
        let check = || {
            let mut state = file.state.lock();
            file.check(&mut state);
            state.value.to_string()
        };

        remove();
        assert_eq!(check(), "whole");
        write("whole");
        assert_eq!(check(), "whole");
        remove();
        assert_eq!([check(), check()], ["whole", "salvaged"]);
        write("first");
        check();
        write("second");
        assert_ne!(check(), "salvaged");
    }
}
