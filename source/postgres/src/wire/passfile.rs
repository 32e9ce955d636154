//! libpq's password file: lines of `host:port:database:user:password`, of which the first match wins.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::ConnectionConfig;
use super::config::default_socket_dir;

impl ConnectionConfig {
    /// Takes a missing password from the file. Returns what to say of the file if the login fails.
    pub(super) fn fill_password(&mut self) -> Option<String> {
        let path = self.passfile.as_ref().filter(|_| self.password.is_none())?;
        let host =
            if self.host.name == default_socket_dir() { "localhost" } else { &self.host.name };
        let wanted = [host, &self.host.port.to_string(), &self.dbname, &self.user];
        let note = match look_up(path, wanted) {
            Ok((line, password)) => {
                let spaces = if password.ends_with([' ', '\t']) {
                    ", and the blanks at its end count"
                } else {
                    ""
                };
                self.password = Some(password);
                format!("gave the password, on line {line}{spaces}")
            }
            Err(why) => why,
        };
        Some(format!("password file {} {note}", path.display()))
    }
}

/// The password and the number of its line. An error quotes nothing from the file.
fn look_up(path: &Path, wanted: [&str; 4]) -> Result<(usize, String), String> {
    let unreadable = |error| format!("cannot be read: {error}");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    if !metadata.is_file() {
        return Err("is not a plain file".into());
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err("is ignored because others have access to it: run chmod 600 on it".into());
    }
    let bytes = fs::read(path).map_err(unreadable)?;
    if bytes.contains(&0) {
        return Err("is not UTF-8 text: save it as that".into());
    }
    let text = String::from_utf8_lossy(&bytes).replace("\r\n", "\n").replace('\r', "\n");
    let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
    let mut entries = lines.filter(|(line, _)| !line.starts_with('#'));
    match entries.find_map(|(line, number)| Some((number, password_in(line, wanted)?))) {
        Some((number, password)) if password.contains(char::REPLACEMENT_CHARACTER) => {
            Err(format!("is not UTF-8 text on line {number}: save it as that"))
        }
        Some(found) => Ok(found),
        None => Err(format!("has no line that begins {}:", wanted.join(":"))),
    }
}

fn password_in(mut line: &str, wanted: [&str; 4]) -> Option<String> {
    for wanted in wanted {
        let (value, rest) = field(line);
        if value != wanted && !line.starts_with("*:") {
            return None;
        }
        line = rest?;
    }
    Some(field(line).0)
}

/// The first field, and what follows its colon. A backslash escapes the next character.
fn field(text: &str) -> (String, Option<&str>) {
    let mut value = String::new();
    let mut chars = text.chars();
    while let Some(char) = chars.next() {
        match char {
            ':' => return (value, Some(chars.as_str())),
            '\\' => value.push(chars.next().unwrap_or(char)),
            _ => value.push(char),
        }
    }
    (value, None)
}
