//! Headless Chromium, by its DevTools protocol over a pipe.

use base64::Engine;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::{Child, ChildStdout};
use watchd_jepsen::{DEADLINE, eventually};

use super::*;

/// It resolves no name, so a page that needed the network would fail.
const FLAGS: [&str; 11] = [
    "--headless",
    "--remote-debugging-pipe",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--ignore-certificate-errors",
];

pub struct Browser {
    process: Child,
    answers: BufReader<ChildStdout>,
    session: Option<String>,
    calls: u64,
    password: String,
    /// What the page has thrown, has been forbidden to do, or has failed to load.
    pub complaints: Vec<String>,
    _profile: TempDir,
}

impl Browser {
    /// It gives `password` if the page asks for a login.
    pub async fn open(url: &str, password: &str) -> Self {
        let profile = TempDir::new().unwrap();
        let mut command = Command::new("sh");
        let program = std::env::var("WATCHD_CHROMIUM").unwrap_or("chromium".into());
        command.args(["-c", r#"exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1"#, "sh", &program]);
        command.args(FLAGS).arg(format!("--user-data-dir={}", profile.path().display()));
        command.args(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let mut process = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .kill_on_drop(true)
            .spawn()
            .unwrap();
        let answers = BufReader::new(process.stdout.take().unwrap());
        let mut browser = Self {
            process,
            answers,
            session: None,
            calls: 0,
            password: password.into(),
            complaints: Vec::new(),
            _profile: profile,
        };

        let page = browser.call("Target.createTarget", json!({ "url": "about:blank" })).await;
        let attach = json!({ "targetId": page["targetId"], "flatten": true });
        browser.session = browser.call("Target.attachToTarget", attach).await["sessionId"]
            .as_str()
            .map(str::to_owned);
        browser.resize(1280, 900).await;
        browser.call("Emulation.setFocusEmulationEnabled", json!({ "enabled": true })).await;
        browser.call("Runtime.enable", json!({})).await;
        browser.call("Log.enable", json!({})).await;
        let logins =
            json!({ "handleAuthRequests": true, "patterns": [{ "resourceType": "Document" }] });
        browser.call("Fetch.enable", logins).await;
        browser.call("Page.navigate", json!({ "url": url })).await;
        browser.call("Fetch.disable", json!({})).await;
        browser
    }

    async fn send(&mut self, method: &str, parameters: Value) -> u64 {
        self.calls += 1;
        let mut request = json!({ "id": self.calls, "method": method, "params": parameters });
        self.session.iter().for_each(|session| request["sessionId"] = json!(session));
        let input = self.process.stdin.as_mut().unwrap();
        input.write_all(format!("{request}\0").as_bytes()).await.unwrap();
        self.calls
    }

    async fn call(&mut self, method: &str, parameters: Value) -> Value {
        let id = self.send(method, parameters).await;
        loop {
            let mut message = Vec::new();
            tokio::time::timeout(DEADLINE, self.answers.read_until(0, &mut message))
                .await
                .unwrap()
                .unwrap();
            message.pop().expect("Chromium must be installed, or named by WATCHD_CHROMIUM");
            let message: Value = serde_json::from_slice(&message).unwrap();
            if message["id"] == id {
                assert!(message["error"].is_null(), "{method}: {message}");
                return message["result"].clone();
            }
            let request = &message["params"]["requestId"];
            match message["method"].as_str() {
                Some("Fetch.requestPaused") => {
                    self.send("Fetch.continueRequest", json!({ "requestId": request })).await;
                }
                Some("Fetch.authRequired") => {
                    let login = json!({ "response": "ProvideCredentials", "username": "me", "password": self.password });
                    let answer = json!({ "requestId": request, "authChallengeResponse": login });
                    self.send("Fetch.continueWithAuth", answer).await;
                }
                Some("Runtime.exceptionThrown" | "Log.entryAdded") => {
                    self.complaints.push(message.to_string())
                }
                _ => {}
            }
        }
    }

    pub async fn resize(&mut self, width: u32, height: u32) {
        let screen =
            json!({ "width": width, "height": height, "deviceScaleFactor": 1, "mobile": false });
        self.call("Emulation.setDeviceMetricsOverride", screen).await;
    }

    pub async fn reload(&mut self) {
        self.evaluate("window.isOld = true").await;
        self.call("Page.reload", json!({})).await;
        let is_new = async || (self.evaluate("window.isOld ?? false").await == false).then_some(());
        eventually("the page has reloaded", is_new).await.unwrap();
    }

    /// Null if it throws.
    pub async fn evaluate(&mut self, script: &str) -> Value {
        let request = json!({ "expression": script, "returnByValue": true, "awaitPromise": true });
        self.call("Runtime.evaluate", request).await["result"]["value"].clone()
    }

    /// What a person sees in the first element that `selector` names.
    pub async fn text(&mut self, selector: &str) -> String {
        let text = self.evaluate(&format!("document.querySelector({selector:?})?.innerText")).await;
        text.as_str().unwrap_or_default().to_owned()
    }

    pub async fn await_text(&mut self, selector: &str, wanted: impl Fn(&str) -> bool) {
        let shown = async || wanted(&self.text(selector).await).then_some(());
        if eventually("", shown).await.is_err() {
            let page = self.text("body").await;
            panic!("{selector} never showed what was due:\n{page}\n{:?}", self.complaints);
        }
    }

    pub async fn press(&mut self, key: &str, code: u32) {
        for kind in ["rawKeyDown", "keyUp"] {
            let event = json!({ "type": kind, "key": key, "windowsVirtualKeyCode": code });
            self.call("Input.dispatchKeyEvent", event).await;
        }
    }

    pub async fn type_text(&mut self, text: &str) {
        self.call("Input.insertText", json!({ "text": text })).await;
    }

    /// Into cargo's directory for what tests leave behind.
    pub async fn screenshot(&mut self, name: &str) {
        let shot =
            self.call("Page.captureScreenshot", json!({ "captureBeyondViewport": true })).await;
        let png = base64::engine::general_purpose::STANDARD.decode(shot["data"].as_str().unwrap());
        std::fs::write(format!("{}/{name}.png", env!("CARGO_TARGET_TMPDIR")), png.unwrap())
            .unwrap();
    }
}
