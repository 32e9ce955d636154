//! libpq's service files: sections that begin with `[name]`, of `parameter=value` lines.

use std::path::{Path, PathBuf};

use watchd_net::{BadFile, TextFile};

use super::PostgresError;
use super::conninfo::{Parameters, invalid};
use super::parameters::{self, Env};

/// libpq's choice is compiled in. These are Debian's and Red Hat's.
const SYSTEM_DIRS: [&str; 2] = ["/etc/postgresql-common", "/etc/sysconfig/pgsql"];

/// The service's parameters, from the user's file or else the system's.
pub(super) fn look_up(service: &str, env: Env<'_>) -> Result<Parameters, PostgresError> {
    let in_home = || Some(Path::new(&env("HOME")?).join(".pg_service.conf"));
    let own = env("PGSERVICEFILE").map(PathBuf::from);
    let own = own.or_else(|| in_home().filter(|path| path.exists()));
    let dirs = env("PGSYSCONFDIR").map_or(SYSTEM_DIRS.map(String::from).into(), |dir| vec![dir]);
    let shared = dirs.iter().map(|dir| Path::new(dir).join("pg_service.conf"));
    for path in own.into_iter().chain(shared.filter(|path| path.exists())) {
        let found = TextFile::read(&path).and_then(|file| section(&file, service));
        if let Some(parameters) = found.map_err(invalid)? {
            return Ok(parameters);
        }
    }
    Err(invalid(format!(
        "{} names [{service}], which is in no service file: put it in ~/.pg_service.conf, \
         or set PGSERVICEFILE or PGSYSCONFDIR",
        parameters::describe("service")
    )))
}

fn section(file: &TextFile, service: &str) -> Result<Option<Parameters>, BadFile> {
    let heading = format!("[{service}]");
    let mut lines = file.text.lines().map(str::trim).zip(1..);
    if !lines.any(|(line, _)| line.starts_with(&heading)) {
        return Ok(None);
    }
    let mut found = Parameters::new();
    let body = lines.take_while(|(line, _)| !line.starts_with('['));
    for (line, number) in body.filter(|(line, _)| !line.is_empty() && !line.starts_with('#')) {
        let is_usable = |name: &str| parameters::is_known(name) && name != "service";
        let Some((name, value)) = line.split_once('=').filter(|(name, _)| is_usable(name)) else {
            return Err(file.problem(format_args!(
                "line {number} is not a parameter of libpq, then = and its value, with no spaces"
            )));
        };
        // Here the first of two values counts, unlike in a connection string.
        found.entry(name.to_owned()).or_insert_with(|| value.to_owned());
    }
    Ok(Some(found))
}
