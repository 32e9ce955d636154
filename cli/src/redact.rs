//! Keeps a password out of an error that quotes a misplaced argument.

/// `text`, with each of `arguments` that looks like a credential replaced.
pub fn redact(mut text: String, arguments: &[impl AsRef<std::ffi::OsStr>]) -> String {
    for argument in arguments.iter().map(|argument| argument.as_ref().to_string_lossy()) {
        let has_login = argument.split_once("://").is_some_and(|(_, rest)| rest.contains('@'));
        if has_login || argument.contains("password=") {
            text = text.replace(&*argument, "(a value that may hold a password)");
        }
    }
    text
}
