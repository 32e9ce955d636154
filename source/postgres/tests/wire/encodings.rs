//! The stream of a database that is not UTF8, judged by the server's own conversion.

use std::ops::RangeInclusive;

use tokio_postgres::Client;
use watchd_postgres::scratch::ScratchPostgres;
use watchd_postgres::wire::pgoutput::{self, Message};
use watchd_postgres::wire::{ConnectionConfig, PostgresError, Wal, WalReceiver, WalSender};
use watchd_proto::Cell;

use crate::streaming::receive;
use crate::support::{assert_misconfigured, assert_transient, config_for, execute};

async fn database(server: &ScratchPostgres, encoding: &str) -> (ConnectionConfig, Client) {
    let name = encoding.to_lowercase();
    execute(server, &format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding}"))
        .await;
    let config = config_for(server, &format!("dbname={name}"));
    let sql = config.sql().await.unwrap();
    sql.batch_execute("CREATE TABLE public.t (v text)").await.unwrap();
    (config, sql)
}

async fn stream(
    config: &ConnectionConfig,
    slot: &str,
    publication: &str,
) -> Result<(WalReceiver, WalSender), PostgresError> {
    let mut session = config.replication().await?;
    let kind = "TEMPORARY LOGICAL pgoutput NOEXPORT_SNAPSHOT";
    session.query(&format!("CREATE_REPLICATION_SLOT {slot} {kind}")).await?;
    let options = format!("proto_version '1', publication_names '\"{publication}\"'");
    session.start(&format!("START_REPLICATION SLOT {slot} LOGICAL 0/0 ({options})")).await
}

/// The value of the next row that is inserted, if it is UTF-8.
async fn inserted(receiver: &mut WalReceiver) -> Option<String> {
    loop {
        if let Wal::Data(data) = receive(receiver).await.unwrap()
            && let Message::Change(pgoutput::Change { new: Some(new), .. }) =
                pgoutput::parse(&data).unwrap()
        {
            let Some(Cell::Text(text)) = new.cells().next() else { panic!("no text") };
            return String::from_utf8(text.to_vec()).ok();
        }
    }
}

/// Streams every character of `code_points` that the encoding has, and then every high byte that it
/// stores: alone, doubled, and after the first byte of a UTF-8 sequence. Returns how many were bad.
/// EUC_TW has characters that convert from UTF-8 but not back, and each of those gets its own row.
async fn compare(
    server: &ScratchPostgres,
    encoding: &str,
    code_points: RangeInclusive<u32>,
) -> usize {
    let (config, sql) = database(server, encoding).await;
    sql.batch_execute("CREATE PUBLICATION p FOR TABLE public.t").await.unwrap();
    let (mut receiver, _sender) = stream(&config, &encoding.to_lowercase(), "p").await.unwrap();
    let (first, last) = code_points.into_inner();
    let fill = format!(
        r"DO $$ DECLARE characters text[]; one_way text[]; one text; bytes text; BEGIN
            FOR code IN {first}..{last} LOOP
              BEGIN
                one := unistr('\+' || lpad(to_hex(code), 6, '0'));
                PERFORM convert_to(one, 'UTF8');
                characters := array_append(characters, one);
              EXCEPTION
                WHEN character_not_in_repertoire THEN one_way := array_append(one_way, one);
                WHEN untranslatable_character OR syntax_error THEN
              END;
            END LOOP;
            INSERT INTO public.t VALUES ('<' || array_to_string(characters, '') || '>');
            INSERT INTO public.t SELECT unnest(one_way);
            FOR bytes IN SELECT unnest(ARRAY[byte, byte || byte, 'c3' || byte, 'a4' || byte])
                         FROM generate_series(128, 255) n, to_hex(n) byte LOOP
              BEGIN INSERT INTO public.t VALUES (convert_from(decode(bytes, 'hex'), '{encoding}'));
              EXCEPTION WHEN character_not_in_repertoire THEN END;
            END LOOP;
          END $$"
    );
    sql.batch_execute(&fill).await.unwrap();
    let stored = "SELECT ctid::text FROM public.t ORDER BY cmin::text::int, t.ctid";
    let read = sql.prepare("SELECT v FROM public.t WHERE ctid = $1::text::tid").await.unwrap();
    let mut bad = 0;
    for (index, row) in sql.query(stored, &[]).await.unwrap().iter().enumerate() {
        let place: &str = row.get(0);
        let converted = sql.query_one(&read, &[&place]).await.ok();
        let expected = converted.map(|row| row.get::<_, String>(0));
        assert!(index > 0 || expected.as_ref().is_some_and(|all| !all.is_ascii()), "{encoding}");
        bad += usize::from(expected.is_none());
        assert_eq!(inserted(&mut receiver).await, expected, "{encoding}: row {index}");
    }
    bad
}

#[tokio::test]
async fn text_is_converted_as_the_server_would_and_only_then_is_it_utf8() {
    let server = ScratchPostgres::start(&[("fsync", "off")]).await.unwrap();
    assert!(compare(&server, "WIN1252", 0x80..=0x2200).await > 0);
    // It has characters of three bytes, and some that become two code points.
    assert!(compare(&server, "EUC_JIS_2004", 0x3000..=0x5000).await > 0);
}

#[tokio::test]
#[ignore = "slow: make test-postgres runs it"]
async fn every_character_of_every_encoding_is_converted_as_the_server_would() {
    let server = ScratchPostgres::start(&[("fsync", "off")]).await.unwrap();
    // Those that a database can have are numbered first. MULE_INTERNAL refuses a UTF8 session.
    let query = "SELECT name, pg_encoding_max_length(id) > 1
                 FROM generate_series(0, pg_char_to_encoding('KOI8U')) id, pg_encoding_to_char(id) name
                 WHERE name NOT IN ('', 'SQL_ASCII', 'UTF8', 'MULE_INTERNAL')";
    let encodings = server.client().await.unwrap().query(query, &[]).await.unwrap();
    assert_eq!(encodings.len(), 32);
    for row in encodings {
        let last = if row.get(1) { 0x2ffff } else { 0x2700 };
        compare(&server, row.get(0), 0x80..=last).await;
    }
}

#[tokio::test]
async fn a_publications_name_and_an_errors_text_are_converted_too() {
    let server = ScratchPostgres::start(&[("fsync", "off")]).await.unwrap();
    let (config, sql) = database(&server, "WIN1250").await;
    let as_app = config_for(&server, "dbname=win1250 user=app");
    let setup = r#"CREATE PUBLICATION "žluť" FOR TABLE public.t; CREATE ROLE app LOGIN REPLICATION;
                   REVOKE USAGE ON LANGUAGE plpgsql FROM PUBLIC"#;
    sql.batch_execute(setup).await.unwrap();
    assert_misconfigured(stream(&as_app, "denied", "p").await, &["GRANT USAGE ON LANGUAGE"]);

    let (mut receiver, _sender) = stream(&config, "named", "žluť").await.unwrap();
    sql.batch_execute("INSERT INTO public.t VALUES ('kůň')").await.unwrap();
    assert_eq!(inserted(&mut receiver).await.as_deref(), Some("kůň"));

    let session = config.replication().await.unwrap();
    let absent = r#"START_REPLICATION SLOT "kůň" LOGICAL 0/0"#;
    assert_transient(session.start(absent).await, &["kůň"]);
}
