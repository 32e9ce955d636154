use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::{ConnectionConfig, PostgresError};

pub const TIMEOUT: Duration = Duration::from_secs(60);

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        rng_seed: RngSeed::Fixed(7400),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

/// Reads none of the developer's own `PG*` variables or certificates.
pub fn config(text: &str) -> ConnectionConfig {
    ConnectionConfig::parse_with_env(text, |_| None).unwrap()
}

/// The superuser's login, with `overrides` as `name=value` pairs.
pub fn config_for(server: &ScratchPostgres, overrides: &str) -> ConnectionConfig {
    let port = server.port();
    config(&format!("host=127.0.0.1 port={port} user=postgres dbname=postgres {overrides}"))
}

pub async fn execute(server: &ScratchPostgres, sql: &str) {
    server.client().await.unwrap().batch_execute(sql).await.unwrap();
}

/// Restarts with these lines as pg_hba.conf: unlike a reload, a restart can be waited for.
pub async fn set_hba(server: &mut ScratchPostgres, lines: &[&str]) {
    server.stop().await.unwrap();
    std::fs::write(server.data_dir().join("pg_hba.conf"), lines.join("\n")).unwrap();
    server.resume().await.unwrap();
}

/// The text that `query` returns, which must be the same in both kinds of session.
pub async fn ask_both(config: &ConnectionConfig, query: &str) -> String {
    let text: String = config.sql().await.unwrap().query_one(query, &[]).await.unwrap().get(0);
    let rows = config.replication().await.unwrap().query(query).await.unwrap();
    assert_eq!(rows, [[Some(text.clone())]]);
    text
}

pub async fn assert_both_refused(config: &ConnectionConfig, words: &[&str]) {
    assert_misconfigured(config.sql().await, words);
    assert_misconfigured(config.replication().await, words);
}

#[track_caller]
pub fn assert_misconfigured<T>(outcome: Result<T, PostgresError>, words: &[&str]) -> PostgresError {
    let error = failure(outcome, words);
    assert!(error.is_misconfiguration(), "{error:?}");
    error
}

#[track_caller]
pub fn assert_transient<T>(outcome: Result<T, PostgresError>, words: &[&str]) -> PostgresError {
    let error = failure(outcome, words);
    assert!(!error.is_misconfiguration(), "{error:?}");
    error
}

#[track_caller]
fn failure<T>(outcome: Result<T, PostgresError>, words: &[&str]) -> PostgresError {
    let Err(error) = outcome else { panic!("succeeded, but should fail with {words:?}") };
    assert!(words.iter().all(|word| error.to_string().contains(word)), "{words:?}: {error}");
    assert!(!format!("{error:?}").contains("secret"), "{error:?}");
    error
}
