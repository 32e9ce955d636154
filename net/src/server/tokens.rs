//! The file that says what each token may do. It holds digests, never secrets.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use toml::{Spanned, Value};
use watchd_proto::TableName;

use super::Grant;
use super::readable::Readable;
use crate::{BadFile, TextFile};

const STREAMS_MAX_DEFAULT: usize = 10_000;

pub type Digest = [u8; 32];

pub fn digest(secret: &str) -> Digest {
    Sha256::digest(secret).into()
}

#[derive(Default)]
pub struct Tokens(pub(super) HashMap<Digest, Grant>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    token: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Spanned<String>,
    sha256: Spanned<String>,
    #[serde(default)]
    read: Vec<Spanned<Value>>,
    #[serde(default)]
    groups: BTreeSet<String>,
    #[serde(default)]
    monitor: bool,
    #[serde(default)]
    admin: bool,
    streams: Option<std::num::NonZeroUsize>,
}

#[derive(Deserialize)]
#[serde(
    deny_unknown_fields,
    expecting = "a table's name, or { table = ..., prefix = ..., where = ..., columns = ... }"
)]
struct Part {
    table: String,
    prefix: Option<Value>,
    #[serde(rename = "where")]
    conditions: Option<Value>,
    columns: Option<BTreeSet<String>>,
}

impl Tokens {
    /// Names may repeat, as they do while a secret is replaced.
    pub fn parse(file: &TextFile) -> Result<Self, BadFile> {
        let entries = file.toml::<File>()?.token;
        if let Some(at) = orphaned_line(&file.text) {
            let problem = "the [[token]] above this line is commented out, so the line would go to \
                           the token before: comment out the whole entry";
            return Err(file.problem_at(at, problem));
        }
        let mut tokens = HashMap::new();
        for entry in entries {
            let at = entry.sha256.span().start;
            let mut hash = Digest::default();
            let is_hex = hex::decode_to_slice(entry.sha256.get_ref(), &mut hash).is_ok();
            if !is_hex || hash == digest("") {
                return Err(
                    file.problem_at(at, "`sha256` is the SHA-256 of a secret, as 64 hex digits")
                );
            }
            if tokens.insert(hash, grant(file, entry)?).is_some() {
                return Err(file.problem_at(at, "an earlier token has the same secret"));
            }
        }
        Ok(Self(tokens))
    }

    /// From a file that has a mistake, the entries that are valid by themselves.
    pub(super) fn salvage(file: &TextFile) -> Self {
        let mut grants: HashMap<Digest, Vec<Grant>> = HashMap::new();
        for (_, section) in sections(&file.text) {
            // Where such a block ends is anyone's guess.
            if section.lines().any(opens_block) {
                break;
            }
            let alone = Self::parse(&TextFile { path: file.path.clone(), text: section.into() });
            for (digest, grant) in alone.unwrap_or_default().0 {
                grants.entry(digest).or_default().push(grant);
            }
        }
        // Of two entries for one secret, either may be the one that was meant to go.
        grants.retain(|_, grants| grants.len() == 1);
        Self(grants.into_iter().map(|(digest, mut grants)| (digest, grants.remove(0))).collect())
    }
}

fn is_commented_header(line: &str) -> bool {
    let line = line.replace([' ', '\t'], "");
    line.starts_with('#') && line.contains("[[token]]")
}

/// Whether a line may have been meant to comment out those after it, or starts a merge conflict.
fn opens_block(line: &str) -> bool {
    let line = line.trim_start();
    let has_long_string = ["\"\"\"", "'''"].iter().any(|quotes| line.contains(quotes));
    ["/*", "<!--", "<<<<<<<"].iter().any(|start| line.starts_with(start))
        || (has_long_string && !line.starts_with('#'))
}

/// The text, cut before each entry's header, even a misspelt or commented one. With their offsets.
fn sections(text: &str) -> Vec<(usize, &str)> {
    let mut cuts = vec![0];
    let mut offset = 0;
    for line in text.split_inclusive('\n') {
        let header = line.trim_start().strip_prefix('[');
        let name = header.map(|header| header.trim_start_matches(['[', ' ']));
        if name.is_some_and(|name| !name.starts_with("token."))
            || is_commented_header(line)
            || opens_block(line)
        {
            cuts.push(offset);
        }
        offset += line.len();
    }
    cuts.push(offset);
    cuts.windows(2).map(|cut| (cut[0], &text[cut[0]..cut[1]])).collect()
}

/// The offset of a line that is left of an entry whose header is commented out.
fn orphaned_line(text: &str) -> Option<usize> {
    sections(text).into_iter().find_map(|(mut offset, section)| {
        section.lines().next().filter(|header| is_commented_header(header))?;
        section.split_inclusive('\n').find_map(|line| {
            offset += line.len();
            let is_live = !line.trim().is_empty() && !line.trim().starts_with('#');
            is_live.then_some(offset - line.len())
        })
    })
}

fn grant(file: &TextFile, entry: Entry) -> Result<Grant, BadFile> {
    let Entry { name, read, groups, monitor, admin, streams, .. } = entry;
    if read.is_empty() && groups.is_empty() && !monitor && !admin {
        let problem = "this token grants nothing: give it `read`, `groups`, `monitor` or `admin`";
        return Err(file.problem_at(name.span().start, problem));
    }
    let mut grant = Grant {
        name: name.into_inner(),
        groups,
        monitors: monitor,
        is_admin: admin,
        streams_max: streams.map_or(STREAMS_MAX_DEFAULT, Into::into),
        ..Grant::default()
    };
    for item in read {
        let at = item.span().start;
        match item.into_inner() {
            Value::String(all) if all == "*" => grant.reads_all = true,
            item => {
                let (table, entry) =
                    readable(item).map_err(|problem| file.problem_at(at, problem))?;
                grant.reads.entry(table).or_default().push(entry);
            }
        }
    }
    Ok(grant)
}

fn readable(item: Value) -> Result<(TableName, Readable), String> {
    let name = |table: &str| table.parse::<TableName>().map_err(|error| error.to_string());
    if let Value::String(table) = item {
        return Ok((name(&table)?, Readable::default()));
    }
    let Part { table, prefix, conditions, columns } =
        item.try_into().map_err(|error| error.message().to_owned())?;
    if columns.as_ref().is_some_and(BTreeSet::is_empty) {
        return Err("`columns` lists those that may be read, such as [\"id\", \"name\"]".into());
    }
    let alternatives = |value| match value {
        Value::Array(values) if values.is_empty() => None,
        Value::Array(values) => values.into_iter().map(text).collect(),
        value => Some([text(value)?].into()),
    };
    let entry = Readable {
        prefix: by_column(prefix, text).ok_or(
            "a prefix gives leading key columns as text or integers, such as { tenant_id = 42 }",
        )?,
        conditions: by_column(conditions, alternatives).ok_or(
            "`where` gives each column a value or a list of them, such as { tenant_id = 42 }",
        )?,
        columns: columns.unwrap_or_default(),
    };
    if entry == Readable::default() {
        return Err("give `prefix`, `where` or `columns`, or only the table's name".into());
    }
    Ok((name(&table)?, entry))
}

/// `None` unless it is left out, or gives some columns each a value that `parse` takes.
fn by_column<T>(
    given: Option<Value>,
    parse: impl Fn(Value) -> Option<T>,
) -> Option<BTreeMap<String, T>> {
    match given {
        None => Some(BTreeMap::new()),
        Some(Value::Table(columns)) if !columns.is_empty() => {
            columns.into_iter().map(|(column, value)| Some((column, parse(value)?))).collect()
        }
        Some(_) => None,
    }
}

fn text(value: Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text),
        Value::Integer(number) => Some(number.to_string()),
        Value::Boolean(truth) => Some(truth.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn entry(name: &str) -> String {
        let sha256 = hex::encode(digest(name));
        format!("[[token]]\nname = '{name}'\nsha256 = '{sha256}'\nread = [\n  't',\n]\n")
    }

    fn salvaged(text: &str) -> Vec<Grant> {
        let file = TextFile { path: "tokens".into(), text: text.into() };
        let mut grants = Vec::from_iter(Tokens::salvage(&file).0.into_values());
        grants.sort_by(|a, b| a.name.cmp(&b.name));
        grants
    }

    #[test]
    fn a_broken_file_leaves_only_its_valid_entries() {
        let [a, b, c] = ["a", "b", "c"].map(entry);
        let commented: String = b.lines().map(|line| format!("# {line}\n")).collect();
        for (text, expected) in [
            (format!("{a}[[token]]\n{c}"), "ac"),
            (format!("{a}[[token\n{c}"), "ac"),
            (format!("nonsense\n{a}{c}"), "ac"),
            (format!("{a}{commented}{c}[[token]]"), "ac"),
            (format!("{a}#{b}{c}"), "ac"),
            (format!("{a}{b}revoked = true\n{c}"), "ac"),
            (format!("{a}{}{c}", b.replace("[[token]]", "[[revoked]]")), "ac"),
            (format!("{a}{}{c}", b.replace("'t'", "'Price List'")), "ac"),
            (format!("{a}{b}{c}{}", b.replace("'t'", "'u'")), "ac"),
            (format!("{a}/*\n{b}{c}*/"), "a"),
            (format!("{a}old = '''\n{b}{c}'''"), "a"),
            (format!("{a}<<<<<<< ours\n{b}{c}=======\n>>>>>>> theirs"), "a"),
        ] {
            let names: String = salvaged(&text).into_iter().map(|grant| grant.name).collect();
            assert_eq!(names, expected, "{text}");
        }
    }

    #[test]
    fn no_half_written_entry_reads_more_than_the_whole() {
        let part = "[[token.read]]\ntable = 't'\n[token.read.prefix]\nk = '42'\n";
        let text = entry("a").replace("read = [\n  't',\n]\n", part) + &entry("b");
        let whole = salvaged(&text);
        assert_eq!(whole.len(), 2);
        for end in 0..text.len() {
            assert!(salvaged(&text[..end]).iter().all(|grant| whole.contains(grant)), "{end}");
        }
    }

    #[test]
    fn a_mistake_is_refused_with_its_line_and_never_grants_more() {
        let start = format!("[[token]]\nname = 'a'\nsha256 = '{}'\n", "ab".repeat(32));
        let twice = format!("admin = true\n{start}monitor = true");
        for (rest, expected) in [
            ("", "line 2: this token grants nothing"),
            ("raed = ['t']", "line 4: unknown field `raed`"),
            ("read = [{ table = 't', prefx = { a = 1 } }]", "line 4: unknown field `prefx`"),
            ("read = [{ table = 't' }]", "line 4: give `prefix`, `where` or `columns`"),
            ("read = [{ table = 't', prefix = {} }]", "line 4: a prefix gives"),
            ("read = [{ table = 't', prefix = [42] }]", "line 4: a prefix gives"),
            ("read = [{ table = 't', prefix = { a = 1.5 } }]", "line 4: a prefix gives"),
            ("read = [\n't',\n'a.b.c']", "line 6: "),
            ("admin = true\nstreams = 0", "line 5: "),
            (
                "monitor = true\n# [[token]]\n# name = 'b'\nadmin = true",
                "line 7: the [[token]] above",
            ),
            (
                "monitor = true\n# OLD [[ token ]] # gone\nadmin = true",
                "line 6: the [[token]] above",
            ),
            (&twice, "line 7: an earlier token has the same secret"),
            ("admin = true\n[[token]]\nname = 'b'\nsha256 = 'hunter2'", "line 7: `sha256` is"),
        ] {
            let file = TextFile { path: "tokens".into(), text: format!("{start}{rest}") };
            let problem = Tokens::parse(&file).err().expect(rest).0;
            assert!(problem.contains(expected) && !problem.contains("hunter2"), "{problem}");
        }
    }
}
