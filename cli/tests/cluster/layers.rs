//! Which crates and modules may use which.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

/// Each crate, all of ours that it may be built with, and other crates that it must not be.
const CRATES: [(&str, &str, &str); 12] = [
    ("proto", "", "rocksdb rustls"),
    ("net", "proto", "rocksdb"),
    ("health", "proto", "rocksdb"),
    ("storage", "proto", "tokio-postgres"),
    ("source", "proto", "rocksdb tokio-postgres"),
    ("postgres", "source net proto", "rocksdb"),
    ("mysql", "source net proto", "rocksdb tokio-postgres"),
    ("node", "source storage net proto", "tokio-postgres postgres-protocol mysql_async openraft"),
    ("coordinator", "health storage net proto", "tokio-postgres"),
    ("sdk", "net proto", "rocksdb openraft tokio-postgres"),
    ("gateway", "sdk health net proto", "rocksdb"),
    ("sinks", "sdk postgres source net proto", "rocksdb"),
];

#[test]
fn crates_depend_only_on_those_below_them() {
    for (name, allowed, forbidden) in CRATES {
        let arguments =
            format!("tree --locked --offline --edges normal --prefix none -p watchd-{name}");
        let output = Command::new(env!("CARGO")).args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let tree = String::from_utf8(output.stdout).unwrap();
        for used in tree.lines().skip(1).filter_map(|line| line.split(' ').next()) {
            let is_fine = match used.strip_prefix("watchd-") {
                Some(ours) => allowed.split(' ').any(|allowed| allowed == ours),
                None => forbidden.split(' ').all(|forbidden| forbidden != used),
            };
            assert!(is_fine, "watchd-{name} must not depend on {used}");
        }
    }
}

/// The names from a crate's root to a module.
type Module = Vec<String>;

/// Every module in `dir` and below, except tests, with its code.
fn modules(dir: &Path, parent: &[String], found: &mut BTreeMap<Module, String>) {
    for path in fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_stem().unwrap().to_str().unwrap();
        let mut module = parent.to_vec();
        module.extend((!["mod", "lib"].contains(&name)).then(|| name.to_owned()));
        if ["tests", "scripts"].contains(&name) {
        } else if path.is_dir() {
            modules(&path, &module, found);
        } else if path.extension() == Some("rs".as_ref()) {
            let text = fs::read_to_string(&path).unwrap();
            let code = text.split("#[cfg(test)]\nmod tests {").next().unwrap().lines();
            found.insert(module, code.filter(|line| !line.trim().starts_with("//")).collect());
        }
    }
}

/// The paths in `code` that start at `crate`, `super` or `self`, with braces multiplied out.
fn paths(code: &str) -> Vec<Vec<&str>> {
    let is_name = |c: char| c.is_alphanumeric() || c == '_';
    let starts =
        ["crate::", "super::", "self::"].iter().flat_map(|start| code.match_indices(start));
    let mut paths = Vec::new();
    for (at, _) in starts.filter(|(at, _)| !code[..*at].ends_with(|c| c == ':' || is_name(c))) {
        let (path, rest) =
            code[at..].split_at(code[at..].find(|c| c != ':' && !is_name(c)).unwrap());
        let items = rest.strip_prefix('{').filter(|_| path.ends_with("::"));
        for item in items.map_or("", |items| items.split('}').next().unwrap()).split(',') {
            let names = path.split("::").chain(item.trim().split("::"));
            let path = Vec::from_iter(names.filter(|name| !name.is_empty()));
            paths.extend((items.is_none() || !item.trim().is_empty()).then_some(path));
        }
    }
    paths
}

fn used_modules(module: &Module, all: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let resolve = |path: Vec<&str>| {
        let mut used = module.clone();
        for name in path {
            match name {
                "crate" => used.clear(),
                "super" => _ = used.pop(),
                "self" => {}
                name => used.push(name.to_owned()),
            }
        }
        while !all.contains_key(&used) {
            used.pop();
        }
        used
    };
    paths(&all[module]).into_iter().map(resolve).filter(|used| used != module).collect()
}

#[test]
fn modules_form_no_circle() {
    for (folder, within) in [("node", None), ("coordinator", Some("raft")), ("jepsen", Some("run"))]
    {
        let mut all = BTreeMap::new();
        modules(&PathBuf::from_iter([ROOT, folder, "src"]), &[], &mut all);
        let checked =
            all.keys().filter(|it| within.is_none_or(|top| it.first().is_some_and(|it| it == top)));
        let mut uses =
            BTreeMap::from_iter(checked.map(|module| (module, used_modules(module, &all))));
        assert!(uses.values().any(|used| !used.is_empty()));
        // Only a circle is left when modules that use no other, or that no other uses, go one by one.
        while let Some(end) = uses.keys().copied().find(|module| {
            uses[module].iter().all(|used| !uses.contains_key(used))
                || uses.values().all(|used| !used.contains(*module))
        }) {
            uses.remove(end);
        }
        let circle = Vec::from_iter(uses.keys().map(|module| module.join("::")));
        assert!(circle.is_empty(), "these modules of {folder} use one another: {circle:#?}");
    }
}
