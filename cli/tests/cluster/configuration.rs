//! Flags, variables and the file, and the settings that are refused at start.

use std::process::Output;

use tempfile::TempDir;
use tokio::process::Command;
use watchd_jepsen::{DEADLINE, free_address};

use crate::support::*;

async fn watchd(dir: &TempDir, file: &str, variables: &[(&str, &str)], line: &str) -> Output {
    std::fs::write(dir.path().join("watchd.toml"), file).unwrap();
    let mut command = Command::new(WATCHD);
    command
        .args(line.split(' '))
        .env("WATCHD_CONFIG", "watchd.toml")
        .envs(variables.iter().copied());
    let output = command.current_dir(dir).kill_on_drop(true).output();
    tokio::time::timeout(DEADLINE, output).await.expect(line).unwrap()
}

#[tokio::test]
async fn a_flag_outranks_a_variable_and_that_a_section_and_that_the_top_of_the_file() {
    let dir = TempDir::new().unwrap();
    let top = "\u{feff}data-dir = 'c'\r\nrenew-interval = '20s'\r\nlease = '4s'\r\n";
    let both = &format!(
        "{top}[coordinator]\r\nlease = 5 # seconds\r\n[client]\r\nendpoint = ['a:1', 'b:1']"
    );
    let variable = &[("WATCHD_LEASE", "6s")][..];
    for (file, variables, line, lease) in [
        (top, &[][..], "coordinator", "--lease of 4s"),
        (both, &[], "coordinator", "--lease of 5s"),
        (both, variable, "coordinator", "--lease of 6s"),
        (both, variable, "coordinator --lease 7s", "--lease of 7s"),
    ] {
        assert_refused(watchd(&dir, file, variables, line).await, &[lease]);
    }
}

#[tokio::test]
async fn a_mistake_in_the_file_is_named_with_its_line_and_no_password() {
    let dir = TempDir::new().unwrap();
    let url = "postgres = 'postgres://app:hunter2@db/app";
    for (file, words) in [
        ("\ndata_dir = 'x'", "line 2: there is no `data_dir`: did you mean `data-dir`?"),
        ("[nodes]", "line 1: there is no section [nodes]"),
        ("[node]\nlease = '3s'", "line 2: `lease` is not for [node]: move it to [coordinator]"),
        ("[coordinator]\n\nlease = 'soon'", "line 3: `lease`: expected a duration"),
        ("lease = ['3s']", "line 1: `lease`: expected one"),
        ("log-format = 'xml'", "expected one of text, json"),
        ("allow-unauthenticated = 'perhaps'", "expected true or false"),
        ("undo = true", "there is no `undo`"),
        (url, "watchd.toml, line 1: "),
    ] {
        let message = assert_refused(watchd(&dir, file, &[], "status").await, &[words]);
        assert!(!message.contains("hunter2"), "{message}");
    }
    let help = watchd(&dir, &format!("{url}'"), &[], "node --help").await;
    assert!(help.status.success() && !String::from_utf8(help.stdout).unwrap().contains("hunter2"));
}

#[tokio::test]
async fn settings_that_are_unsafe_or_do_not_fit_are_refused_at_start() {
    let dir = TempDir::new().unwrap();
    for line in [
        "certificate issue --dir . a",
        "certificate issue --dir . b",
        "certificate issue --dir other c",
        "token add t --tokens t --admin",
    ] {
        assert!(watchd(&dir, "", &[], line).await.status.success(), "{line}");
    }
    let tls = "--tls-ca ca.crt --tls-cert a.crt --tls-key a.key";
    for (line, words) in [
        ("coordinator --lease 500ms", "--lease must be between"),
        ("coordinator --renew-interval 1100ms", "--renew-interval 1000ms at most"),
        ("coordinator --lease 1s --renew-interval 300ms", "--renew-interval 250ms at most"),
        ("coordinator --renew-interval 0", "at least 50ms"),
        ("coordinator --drift-margin 0", "two owners"),
        ("coordinator --drift-margin NaN", "--drift-margin must"),
        ("coordinator --listen 0.0.0.0:0", "--allow-unauthenticated"),
        ("node --postgres host=/nonexistent --listen 0.0.0.0:0", "--allow-unauthenticated"),
        ("dev --listen 0.0.0.0:0", "--allow-unauthenticated"),
        (&format!("coordinator --listen 0.0.0.0:0 {tls}"), "--allow-unauthenticated"),
        ("coordinator --tokens t", "--tokens needs them"),
        (
            "coordinator --tls-ca ca.crt --tls-cert a.crt --tls-key b.key",
            "b.key: is no usable key for a.crt",
        ),
        (
            "coordinator --tls-ca ca.crt --tls-cert ca.crt --tls-key ca.key",
            "CLUSTER.watchd-member.invalid",
        ),
        (
            "coordinator --tls-ca other/ca.crt --tls-cert a.crt --tls-key a.key",
            "from an authority in other/ca.crt",
        ),
        (&format!("coordinator {tls} --tokens missing"), "missing: cannot be read"),
        ("node --postgres file:missing", "missing: cannot be read"),
        ("node --postgres mysql://app@db/shop", "give it as --mysql"),
        ("certificate issue --dir . a:7400", "leave out any scheme and port"),
        ("token add t --tokens t", "say what it may do"),
        ("token add t --tokens t --read * --prefix a=1", "limit named tables"),
    ] {
        assert_refused(watchd(&dir, "data-dir = 'data'", &[], line).await, &[words]);
    }
}

/// With its defaults written out, so that each of its keys and values is read.
#[tokio::test]
async fn the_shipped_file_and_the_reference_have_every_setting() {
    let dir = TempDir::new().unwrap();
    let file = shipped("deploy/watchd.toml");
    let manual = shipped("docs/configuration.md");
    let is_setting =
        |line: &&str| line.split_once(" = ").is_some_and(|(key, _)| !key.contains(' '));
    let settings = Vec::from_iter(
        file.lines().map(|line| line.trim_start_matches(['#', ' '])).filter(is_setting),
    );
    for setting in &settings {
        let help = watchd(&dir, setting, &[], "--help").await;
        assert!(help.status.success(), "{}", String::from_utf8_lossy(&help.stderr));
    }
    for command in ["coordinator", "node"] {
        let help = watchd(&dir, &file, &[], &format!("{command} --help")).await;
        assert!(help.status.success(), "{}", String::from_utf8_lossy(&help.stderr));
        let help = String::from_utf8(help.stdout).unwrap();
        for flag in help.lines().filter_map(|line| line.strip_prefix("      --")?.split(' ').next())
        {
            let is_shipped =
                settings.iter().any(|setting| setting.starts_with(&format!("{flag} =")));
            assert!(is_shipped || flag == "config", "deploy/watchd.toml lacks {flag}");
            assert!(
                manual.contains(&format!("`{flag}`")) || flag == "config",
                "the reference lacks {flag}"
            );
        }
    }
}

#[tokio::test]
async fn a_file_with_a_url_may_have_comments_and_no_second_url() {
    let dir = TempDir::new().unwrap();
    let [live, old] = [free_address(), free_address()];
    for scheme in ["mysql", "postgres"] {
        let url = |address: &str| format!("{scheme}://app:hunter2@{address}/shop");
        let line = format!("doctor --{scheme} file:url --endpoint {}", free_address());
        let commented = format!("# live\r\n{}\r\n\r\n# {}\r\n", url(&live), url(&old));
        std::fs::write(dir.path().join("url"), commented).unwrap();
        let report = String::from_utf8(watchd(&dir, "", &[], &line).await.stdout).unwrap();
        assert!(report.contains(&live) && !report.contains(&old), "{report}");

        for (text, words) in [
            (format!("{}\n{}", url(&live), url(&old)), "url: has several lines"),
            (format!("# {}", url(&old)), "url: is empty"),
        ] {
            std::fs::write(dir.path().join("url"), text).unwrap();
            for line in [&line, "sync t --into file:url"] {
                let message = assert_refused(watchd(&dir, "", &[], line).await, &[words]);
                assert!(!message.contains("hunter2"), "{message}");
            }
        }
    }
}
