//! The parameter `shard`, by which a member of a cache group watches one of its ranges.

use serde::Deserialize;
use watchd_proto::{Key, KeyRange, TableName, pb};
use watchd_sdk::Selection;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Shard {
    table: String,
    column: Option<String>,
    kinds: Vec<i32>,
    start: String,
    end: Option<String>,
}

/// Limits each table that a shard names.
pub fn apply<'a>(
    shards: impl Iterator<Item = &'a str>,
    selections: &mut [Selection],
) -> Result<(), String> {
    let mut unsharded = Vec::from_iter(selections.iter().map(|it| it.name().ok()));
    for shard in shards {
        let shard: Shard = serde_json::from_str(shard).map_err(|error| error.to_string())?;
        let name = shard.table.parse::<TableName>().map_err(|error| error.to_string())?;
        let at = unsharded.iter().position(|it| it.as_ref() == Some(&name));
        let at = at.ok_or_else(|| format!("{name} is not watched, or has a shard already"))?;
        unsharded[at] = None;
        let kinds = shard.kinds.into_iter().map(pb::Kind::try_from).collect::<Result<Vec<_>, _>>();
        let kinds = kinds.map_err(|error| format!("in kinds, {error}"))?;
        if kinds.is_empty() || (shard.column.is_some() && kinds.len() > 1) {
            return Err("give a kind for each column of the shard key".into());
        }
        let key = |text: String| {
            hex::decode(text).map(|bytes| Key(bytes.into())).map_err(|_| "a bound is not in hex")
        };
        let keys = KeyRange { start: key(shard.start)?, end: shard.end.map(key).transpose()? };
        selections[at] = selections[at].clone().of_group(shard.column, keys, kinds);
    }
    Ok(())
}
