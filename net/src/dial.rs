//! Opening channels, with this process's credentials.

use std::error::Error;
use std::io;
use std::sync::Arc;

use hyper_util::rt::TokioIo;
use rustls::CertificateError;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Endpoint, Uri};
use tonic::{Code, Request, Status};

use crate::reload::Reloading;
use crate::tls::{Tls, TrustedStream};
use crate::{BadFile, MEMBER_SUFFIX, PROTOCOL_HEADER, PROTOCOLS, TlsFiles};

pub type Channel = InterceptedService<tonic::transport::Channel, Bearer>;
type BoxError = Box<dyn Error + Send + Sync>;

/// Adds to every call the token, if there is one, and our versions of the protocol.
#[derive(Clone, Default)]
pub struct Bearer(Option<Token>);

#[derive(Clone)]
enum Token {
    Given(AsciiMetadataValue),
    InFile(Arc<Reloading<AsciiMetadataValue>>),
}

const TOKEN_RULE: &str = "a token is one word of printable ASCII";

fn header(secret: &str) -> Option<AsciiMetadataValue> {
    let secret = secret.trim_start_matches('\u{feff}').trim();
    let is_word = !secret.is_empty() && secret.bytes().all(|byte| byte.is_ascii_graphic());
    let mut header: AsciiMetadataValue = format!("Bearer {secret}").parse().ok()?;
    header.set_sensitive(true);
    is_word.then_some(header)
}

impl Token {
    fn load(token: &str) -> Result<Self, BadFile> {
        let Some(path) = token.strip_prefix("file:") else {
            return header(token).map(Self::Given).ok_or_else(|| BadFile(TOKEN_RULE.into()));
        };
        let file = Reloading::new(
            vec![path.into()],
            |files, _| header(&files[0].text).ok_or_else(|| files[0].problem(TOKEN_RULE)),
            // Whether the last secret still holds is for the members to say.
            |_, _| None,
        );
        file.map(Self::InFile)
    }
}

/// If `message` has a filter, a node that would ignore that refuses the call.
pub fn filtered<T>(has_filter: bool, message: T) -> Request<T> {
    let mut request = Request::new(message);
    if has_filter {
        request.metadata_mut().insert(PROTOCOL_HEADER, AsciiMetadataValue::from_static("2-2"));
    }
    request
}

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if !request.metadata().contains_key(PROTOCOL_HEADER) {
            let protocols = AsciiMetadataValue::from_static(PROTOCOLS);
            request.metadata_mut().insert(PROTOCOL_HEADER, protocols);
        }
        let header = match &self.0 {
            None => return Ok(request),
            Some(Token::Given(header)) => header.clone(),
            Some(Token::InFile(file)) => (*file.current()).clone(),
        };
        request.metadata_mut().insert("authorization", header);
        Ok(request)
    }
}

/// The default one speaks plain text, and has no token.
#[derive(Clone, Default)]
pub struct Dialer {
    pub(crate) tls: Option<Arc<Reloading<Tls>>>,
    pub(crate) bearer: Bearer,
}

impl Dialer {
    /// `token` is a secret, or `file:` and the path of one.
    pub fn new(tls: Option<TlsFiles>, token: Option<&str>) -> Result<Self, BadFile> {
        if tls.is_none() && token.is_some() {
            return Err(BadFile(
                "a token is sent only over TLS: also name the cluster's certificate authority \
                 (--tls-ca, or WATCHD_TLS_CA)"
                    .into(),
            ));
        }
        let bearer = Bearer(token.map(Token::load).transpose()?);
        Ok(Self { tls: tls.map(TlsFiles::load).transpose()?, bearer })
    }

    /// To whoever advertises `address`, by way of `endpoint`. It connects when it is used.
    pub fn channel(&self, address: &str, endpoint: Endpoint) -> Channel {
        let channel = match (self.tls.clone(), format!("https://{address}").parse::<Uri>()) {
            (None, _) => endpoint.connect_lazy(),
            (Some(tls), origin) => {
                let origin = origin.unwrap_or_else(|_| endpoint.uri().clone());
                let host = origin.host().unwrap_or_default().trim_matches(['[', ']']).to_owned();
                let connector =
                    tower::service_fn(move |via| connect(tls.clone(), host.clone(), via));
                endpoint.origin(origin).connect_with_connector_lazy(connector)
            }
        };
        Channel::new(channel, self.bearer.clone())
    }
}

/// The other end is not who it should be.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Untrusted(String);

async fn connect(
    files: Arc<Reloading<Tls>>,
    host: String,
    via: Uri,
) -> Result<TokioIo<TrustedStream>, BoxError> {
    let tls = files.current();
    let name = match &tls.member {
        Some(member) => member.name.clone(),
        None => ServerName::try_from(host)?,
    };
    let tcp = TcpStream::connect(via.authority().map_or("", |via| via.as_str())).await?;
    tcp.set_nodelay(true)?;
    let handshake = TlsConnector::from(tls.client.clone()).connect(name.clone(), tcp).await;
    let stream = handshake.map_err(|error| explain(error, &name.to_str()))?;
    Ok(TokioIo::new(TrustedStream::new(stream, files, tls)))
}

fn explain(error: io::Error, name: &str) -> BoxError {
    use rustls::Error::{InvalidCertificate, InvalidMessage};
    let why = match error.get_ref().and_then(|cause| cause.downcast_ref()) {
        Some(InvalidCertificate(problem @ CertificateError::NotValidForNameContext { .. })) => {
            match name.strip_suffix(MEMBER_SUFFIX) {
                Some(cluster) => format!("it is not a member of cluster {cluster}"),
                None => format!("{problem}: dial it by a name that its certificate has"),
            }
        }
        Some(InvalidCertificate(
            CertificateError::UnknownIssuer | CertificateError::BadSignature,
        )) => "its certificate is not from the authority in --tls-ca: it may be another cluster's"
            .into(),
        Some(InvalidCertificate(problem)) => format!("its certificate is refused: {problem}"),
        Some(InvalidMessage(_)) => "it does not speak TLS: leave out --tls-ca".into(),
        _ => return error.into(),
    };
    Untrusted(why).into()
}

/// What the server said, if it refused the caller's credentials.
pub fn denial(status: &Status) -> Option<&str> {
    matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied)
        .then(|| status.message())
}

/// Whether we refused the server's credentials.
pub fn is_untrusted(status: &Status) -> bool {
    std::iter::successors(status.source(), |error| (*error).source())
        .any(<dyn Error>::is::<Untrusted>)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_call_names_our_protocols() {
        let call = Bearer::default().call(Request::new(())).unwrap();
        assert_eq!(call.metadata().get("watchd-protocol").unwrap(), PROTOCOLS);
    }
}
