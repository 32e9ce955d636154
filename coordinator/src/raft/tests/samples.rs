//! What earlier releases stored. serde passes over a field that it does not know, so it is not
//! enough that a sample decodes: all that it says must be there when it is encoded again.

use std::path::PathBuf;

use futures::StreamExt;
use openraft::storage::RaftStateMachine;
use openraft::{RaftLogReader, RaftSnapshotBuilder};
use serde::Serialize;
use serde_json::Value;

use super::*;
use crate::raft::types::StoredSnapshot;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../compatibility/format-1").join(name)
}

/// Objects may have gained fields.
#[track_caller]
fn assert_keeps(now: &Value, stored: &Value, path: &str) {
    match (now, stored) {
        (Value::Object(now), Value::Object(stored)) => {
            for (name, stored) in stored {
                let now = now.get(name).unwrap_or_else(|| panic!("{path}.{name} is lost"));
                assert_keeps(now, stored, &format!("{path}.{name}"));
            }
        }
        (Value::Array(now), Value::Array(stored)) if now.len() == stored.len() => {
            now.iter().zip(stored).for_each(|(now, stored)| assert_keeps(now, stored, path));
        }
        _ => assert_eq!(now, stored, "{path}"),
    }
}

#[track_caller]
fn assert_whole(value: &impl Serialize, stored: &[u8]) {
    let stored = serde_json::from_slice(stored).unwrap();
    assert_keeps(&serde_json::to_value(value).unwrap(), &stored, "");
}

#[tokio::test]
async fn a_stored_log_builds_the_state_that_its_own_release_built() {
    let directory = TempDir::new().unwrap();
    for file in std::fs::read_dir(sample("coordinator")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), directory.path().join(file.file_name())).unwrap();
    }
    let disk = Disk::open(directory.path()).await.unwrap();
    let entries = LogStore(disk.clone()).try_get_log_entries(..).await.unwrap();
    let mut machine = StateMachine::load(disk).await.unwrap();
    machine.apply(futures::stream::iter(entries).map(|entry| Ok((entry, None)))).await.unwrap();
    let built = machine.get_snapshot_builder().await.build_snapshot().await.unwrap();
    let built = StoredSnapshot { meta: built.meta, state: built.snapshot };

    let path = sample("raft-snapshot.json");
    if std::env::var_os("WATCHD_RECORD_SAMPLE").is_some() {
        std::fs::write(&path, serde_json::to_vec(&built).unwrap()).unwrap();
    }
    let stored = std::fs::read(path).unwrap();
    assert_whole(&built, &stored);
    let image: StoredSnapshot = format::decode(&[&[1], &stored[..]].concat()).unwrap();
    assert!(!image.state.groups.is_empty());
    assert_whole(&image, &stored);
}

#[test]
fn every_kind_of_command_is_read_whole() {
    let read = |name| std::fs::read_to_string(sample(name)).unwrap();
    let lines = read("raft-commands.jsonl") + &read("../protocol-2/raft-commands.jsonl");
    for line in lines.lines() {
        let command: Command = format::decode(&[&[1], line.as_bytes()].concat()).expect(line);
        assert_whole(&command, line.as_bytes());
    }
    // serde's refusal of an unknown kind lists the known ones.
    for unknown in [r#""?""#, r#"{"Direct":["g","?"]}"#, r#"{"Sink":"?"}"#] {
        let refusal = serde_json::from_str::<Command>(unknown).unwrap_err().to_string();
        let kinds = Vec::from_iter(refusal.split('`').skip(3).step_by(2));
        assert!(kinds.len() > 3, "{refusal}");
        for kind in kinds {
            assert!(lines.contains(&format!("\"{kind}\"")), "add a sample of {kind}");
        }
    }
}
