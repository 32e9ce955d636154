//! The check that every request passes before any of its body is read.

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::{ACCEPT, AUTHORIZATION, CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use hyper::{Method, Request};
use parking_lot::RwLock;
use tonic::{Code, Status};

use super::policy::{self, Permission, RpcKind};
use super::stream::{Account, StreamPermit};
use super::tokens::{Digest, Tokens};
use super::{Grant, Security, digest, error_response, host, protocol};
use crate::PROTOCOL_HEADER;
use crate::metrics::{self, IntCounterVec, Scrape};

/// Who is at the other end of a connection.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    /// By its certificate. On a port with no TLS, anyone.
    Member,
    Client,
    /// It speaks plain text to a TLS port, and is only told so.
    Unencrypted,
}

type Accounts = HashMap<Digest, Arc<Account>>;

pub struct Authorizer {
    pub security: Security,
    pub stalls: Arc<super::stalls::Stalls>,
    member: Arc<Account>,
    anyone: Arc<Account>,
    accounts: RwLock<(Arc<Tokens>, Accounts)>,
    refusals: IntCounterVec,
}

pub struct Admission {
    /// Whether credentials were accepted for it.
    pub is_authenticated: bool,
    stream: Option<StreamPermit>,
    /// Who asks, if the request is for rows.
    reader: Option<Arc<Grant>>,
    is_grpc: bool,
    refusals: IntCounterVec,
}

fn cause(code: Code) -> Option<&'static str> {
    match code {
        Code::Unauthenticated => Some("unauthenticated"),
        Code::PermissionDenied => Some("forbidden"),
        Code::ResourceExhausted => Some("limit"),
        _ => None,
    }
}

fn count(refusals: &IntCounterVec, code: Code) {
    cause(code).into_iter().for_each(|cause| refusals.with_label_values(&[cause]).inc());
}

impl Authorizer {
    pub fn new(security: Security) -> Self {
        let causes = [Code::Unauthenticated, Code::PermissionDenied, Code::ResourceExhausted];
        Self {
            security,
            stalls: Arc::default(),
            member: Account::new(Grant::member(), Arc::default()),
            anyone: Account::new(Grant::anyone(), Arc::default()),
            accounts: RwLock::default(),
            refusals: metrics::counters(
                "watchd_refusals_total",
                "Requests and connections that were refused",
                "cause",
                causes.into_iter().filter_map(cause),
            ),
        }
    }

    /// Takes up new files, and ends the streams of each token that is not as it was.
    pub fn reload_files(&self) {
        drop(self.security.tls.as_ref().map(|tls| tls.current()));
        let Some(tokens) = self.security.tokens.as_ref().map(|tokens| tokens.current()) else {
            return;
        };
        let (known, accounts) = &mut *self.accounts.write();
        if Arc::ptr_eq(known, &tokens) {
            return;
        }
        let mut before = std::mem::take(accounts);
        for (digest, grant) in &tokens.0 {
            let account = match before.remove(digest) {
                Some(same) if *same.grant == *grant => same,
                Some(changed) => {
                    changed.close(Status::unavailable("the token's grants have changed"));
                    Account::new(grant.clone(), changed.open.clone())
                }
                None => Account::new(grant.clone(), Arc::default()),
            };
            accounts.insert(*digest, account);
        }
        for revoked in before.into_values() {
            tracing::info!("token {:?} is revoked", revoked.grant.name);
            // The caller may have a newer token by now, and is refused when it calls again if not.
            revoked.close(Status::unavailable("the token has been revoked"));
        }
        *known = tokens;
    }

    pub fn admit(
        &self,
        peer: Peer,
        request: &mut Request<Body>,
    ) -> Result<Admission, Box<Response>> {
        let content = request.headers().get(CONTENT_TYPE);
        let is_grpc = content.is_some_and(|kind| kind.as_bytes().starts_with(b"application/grpc"));
        let mut admission = Admission {
            is_authenticated: false,
            stream: None,
            reader: None,
            is_grpc,
            refusals: self.refusals.clone(),
        };
        let mut check = || {
            let (permission, rpc_kind) = policy::of(request.uri().path());
            if peer == Peer::Unencrypted {
                return Err(Status::unauthenticated(
                    "this port speaks only TLS: name the cluster's certificate authority \
                     (--tls-ca, or WATCHD_TLS_CA), or use https",
                ));
            } else if permission == Permission::Nothing {
                return Ok(());
            } else if self.security.is_local {
                host::check(request)?;
            }
            let account = self.identify(peer, request)?;
            account.grant.check(permission)?;
            protocol::check(request.headers().get(PROTOCOL_HEADER))?;
            admission.stream =
                (rpc_kind == RpcKind::Stream).then(|| account.open_stream()).transpose()?;
            admission.is_authenticated = true;
            admission.reader = (permission == Permission::Read).then(|| account.grant.clone());
            request.extensions_mut().insert(account.grant.clone());
            Ok(())
        };
        check().map(|()| admission).map_err(|refusal| {
            self.count_refusal(refusal.code());
            Box::new(if is_grpc { refusal.into_http() } else { over_http(&refusal, request) })
        })
    }

    /// A token outranks a certificate, so that it can be tried out from a member's machine.
    fn identify(&self, peer: Peer, request: &Request<Body>) -> Result<Arc<Account>, Status> {
        let Some(header) =
            request.headers().get(AUTHORIZATION).filter(|_| self.security.authenticates())
        else {
            return match peer {
                Peer::Member => Ok(self.member.clone()),
                _ if !self.security.authenticates() => Ok(self.anyone.clone()),
                _ => Err(Status::unauthenticated(
                    "this needs a token (--token, WATCHD_TOKEN, or `Authorization: Bearer`)",
                )),
            };
        };
        // The time that the lookup takes can tell of a digest at most, which gives no secret away.
        let known = secret_in(header, request.method())
            .and_then(|secret| self.accounts.read().1.get(&digest(secret.trim())).cloned());
        known.ok_or_else(|| Status::unauthenticated("the token is unknown, or has been revoked"))
    }

    pub fn count_refusal(&self, code: Code) {
        count(&self.refusals, code);
    }

    pub fn measure(&self, scrape: &Scrape) {
        let accounts = self.accounts.read();
        let accounts = accounts.1.values().chain([&self.member, &self.anyone]);
        let streams: usize = accounts.map(|account| account.open_streams()).sum();
        scrape.gauge("watchd_open_streams", "Open streams, apart from the feed", streams as f64);
        scrape.add(&self.refusals);
        scrape.add(&self.stalls.cut_off);
        let failing = self.security.failing_files();
        let failing = ["tls", "tokens"].map(|file| ([file], failing.contains(&file).into()));
        let help = "1 if the files have changed and have a mistake";
        scrape.gauges("watchd_reload_failing", help, ["file"], failing);
        if let Some(expires) = self.security.certificate_expiry() {
            let help = "When this member's certificate expires";
            scrape.gauge(
                "watchd_certificate_expiry_timestamp_seconds",
                help,
                expires.as_secs() as f64,
            );
        }
    }
}

impl Admission {
    /// Ties a stream to its token, and counts and redacts what the handler has refused.
    pub fn finish(self, mut response: Response) -> Response {
        let of_grpc = response
            .headers()
            .get(Status::GRPC_STATUS)
            .map(|code| Code::from_bytes(code.as_bytes()));
        if let Some(code) = of_grpc.or(response.extensions().get().copied()) {
            count(&self.refusals, code);
            return match self.reader.and_then(|reader| reader.redacted(code)) {
                Some(status) if of_grpc.is_none() => error_response(&status),
                Some(status) => {
                    // The other headers stay, since they tell the client whether to wait.
                    status.add_header(response.headers_mut()).expect("its message is plain text");
                    response
                }
                None => response,
            };
        }
        match self.stream {
            Some(permit) => response.map(|body| permit.wrap(body, self.is_grpc)),
            None => response,
        }
    }
}

/// A browser can send only a password by itself, and asks for one when it is challenged so.
fn over_http(refusal: &Status, request: &Request<Body>) -> Response {
    let accepted = request.headers().get(ACCEPT).and_then(|accepted| accepted.to_str().ok());
    let is_page = accepted.is_some_and(|accepted| accepted.contains("text/html"));
    let is_of_token = matches!(refusal.code(), Code::Unauthenticated | Code::PermissionDenied);
    // Also for a token that grants too little, or the browser would go on sending that one.
    if is_page && is_of_token && request.uri().path() == "/" {
        let why = format!(
            "{}. In a browser, give the token as the password, with any name",
            refusal.message()
        );
        let challenge =
            [(WWW_AUTHENTICATE, r#"Basic realm="watchd: the password is a monitor token""#)];
        (challenge, error_response(&Status::unauthenticated(why))).into_response()
    } else if refusal.code() == Code::Unauthenticated {
        ([(WWW_AUTHENTICATE, "Bearer")], error_response(refusal)).into_response()
    } else {
        error_response(refusal)
    }
}

/// A browser sends its password to whatever another site makes it ask for, so that is only for reading.
fn secret_in(header: &HeaderValue, method: &Method) -> Option<String> {
    let (scheme, rest) = header.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") && method == Method::GET {
        let login = String::from_utf8(STANDARD.decode(rest.trim()).ok()?).ok()?;
        return Some(login.split_once(':')?.1.to_owned());
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| rest.to_owned())
}
