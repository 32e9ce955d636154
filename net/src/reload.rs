//! A value that is made from files, and follows them as they are replaced.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use watchd_proto::faults::wall_clock;

use crate::{BadFile, TextFile};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// A file that is younger may be half written, and yet valid.
const SETTLING: Duration = Duration::from_millis(100);

/// Given the files, and the value that it would replace.
type Make<T> = fn(&[TextFile], Option<&T>) -> Result<T, BadFile>;

pub struct Reloading<T> {
    paths: Vec<PathBuf>,
    make: Make<T>,
    state: Mutex<State<T>>,
}

struct State<T> {
    value: Arc<T>,
    made_from: Vec<TextFile>,
    looked_at: Instant,
    problem: Option<BadFile>,
}

fn read(paths: &[PathBuf]) -> Result<Vec<TextFile>, BadFile> {
    paths.iter().map(|path| TextFile::read(path)).collect()
}

fn is_settling(path: &PathBuf) -> bool {
    let modified = std::fs::metadata(path).and_then(|metadata| metadata.modified());
    modified.is_ok_and(|at| wall_clock().duration_since(at).is_ok_and(|age| age < SETTLING))
}

impl<T> Reloading<T> {
    pub fn new(paths: Vec<PathBuf>, make: Make<T>) -> Result<Arc<Self>, BadFile> {
        let made_from = read(&paths)?;
        let value = Arc::new(make(&made_from, None)?);
        let state = State { value, made_from, looked_at: Instant::now(), problem: None };
        Ok(Arc::new(Self { paths, make, state: Mutex::new(state) }))
    }

    /// From the files as they last were valid.
    pub fn current(&self) -> Arc<T> {
        let mut state = self.state.lock();
        if state.looked_at.elapsed() >= LOOK_INTERVAL {
            state.looked_at = Instant::now();
            let problem = self.reload(&mut state).err();
            if let Some(problem) = problem.as_ref().filter(|_| problem != state.problem) {
                tracing::error!("going on with what was last loaded, because of {problem}");
            }
            state.problem = problem;
        }
        state.value.clone()
    }

    fn reload(&self, state: &mut State<T>) -> Result<(), BadFile> {
        let files = read(&self.paths)?;
        if files != state.made_from && !self.paths.iter().any(is_settling) {
            state.value = Arc::new((self.make)(&files, Some(&state.value))?);
            for (new, _) in files.iter().zip(&state.made_from).filter(|(new, old)| new != old) {
                tracing::info!("loaded {} again", new.path.display());
            }
            state.made_from = files;
        }
        Ok(())
    }

    /// Whether the files have changed in a way that could not be loaded.
    #[cfg(feature = "server")]
    pub fn is_failing(&self) -> bool {
        self.state.lock().problem.is_some()
    }
}
