//! The file that says what each token may do. It holds digests, never secrets.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::Deserialize;
use sha2::{Digest as _, Sha256};
use toml::{Spanned, Value};
use watchd_proto::TableName;

use super::Grant;
use super::grant::Prefix;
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
#[serde(deny_unknown_fields, expecting = "a table's name, or { table = ..., prefix = ... }")]
struct Part {
    table: String,
    prefix: BTreeMap<String, Value>,
}

impl Tokens {
    /// Names may repeat, as they do while a secret is replaced.
    pub fn parse(file: &TextFile) -> Result<Self, BadFile> {
        let mut tokens = HashMap::new();
        for entry in file.toml::<File>()?.token {
            let (at, mut hash) = (entry.sha256.span().start, Digest::default());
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
                let (table, prefix) =
                    readable(item).map_err(|problem| file.problem_at(at, problem))?;
                grant.reads.entry(table).or_default().push(prefix);
            }
        }
    }
    Ok(grant)
}

fn readable(item: Value) -> Result<(TableName, Prefix), String> {
    let name = |table: &str| table.parse::<TableName>().map_err(|error| error.to_string());
    if let Value::String(table) = item {
        return Ok((name(&table)?, Prefix::new()));
    }
    let rule = "a prefix gives leading key columns as text or integers, such as { tenant_id = 42 }";
    if item
        .get("prefix")
        .is_some_and(|prefix| prefix.as_table().is_none_or(|prefix| prefix.is_empty()))
    {
        return Err(rule.into());
    }
    let Part { table, prefix } = item.try_into().map_err(|error| error.message().to_owned())?;
    let text = |(column, value)| match value {
        Value::String(text) => Ok((column, text)),
        Value::Integer(number) => Ok((column, number.to_string())),
        _ => Err(rule),
    };
    Ok((name(&table)?, prefix.into_iter().map(text).collect::<Result<_, _>>()?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistake_is_refused_with_its_line_and_never_grants_more() {
        let start = format!("[[token]]\nname = 'a'\nsha256 = '{}'\n", "ab".repeat(32));
        let twice = format!("admin = true\n{start}monitor = true");
        for (rest, expected) in [
            ("", "line 2: this token grants nothing"),
            ("raed = ['t']", "line 4: unknown field `raed`"),
            ("read = [{ table = 't', prefx = { a = 1 } }]", "line 4: unknown field `prefx`"),
            ("read = [{ table = 't' }]", "line 4: missing field `prefix`"),
            ("read = [{ table = 't', prefix = {} }]", "line 4: a prefix gives"),
            ("read = [{ table = 't', prefix = [42] }]", "line 4: a prefix gives"),
            ("read = [{ table = 't', prefix = { a = 1.5 } }]", "line 4: a prefix gives"),
            ("read = [\n't',\n'a.b.c']", "line 6: "),
            ("admin = true\nstreams = 0", "line 5: "),
            (&twice, "line 7: an earlier token has the same secret"),
            ("admin = true\n[[token]]\nname = 'b'\nsha256 = 'hunter2'", "line 7: `sha256` is"),
        ] {
            let file = TextFile { path: "tokens".into(), text: format!("{start}{rest}") };
            let problem = Tokens::parse(&file).err().expect(rest).0;
            assert!(problem.contains(expected) && !problem.contains("hunter2"), "{problem}");
        }
    }
}
