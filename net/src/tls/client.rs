//! TLS to servers that are not watchd's, such as the members of a cache group.

use std::io;
use std::path::Path;
use std::sync::Arc;

use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::{Tls, TlsFiles, TrustedStream};
use crate::BadFile;
use crate::reload::Reloading;

/// For servers whose certificates all have one name.
#[derive(Clone)]
pub struct TlsClient {
    files: Arc<Reloading<Tls>>,
    name: ServerName<'static>,
}

impl TlsClient {
    pub fn new(authority: &Path, name: &str) -> Result<Self, BadFile> {
        let name = ServerName::try_from(name.to_owned()).map_err(|_| {
            BadFile(format!("{name:?} is not a DNS name or IP address: leave out any port"))
        })?;
        Ok(Self { files: TlsFiles { authority: authority.into(), member: None }.load()?, name })
    }

    /// `protocol` is offered by ALPN.
    pub async fn handshake(self, tcp: TcpStream, protocol: &str) -> io::Result<TrustedStream> {
        let tls = self.files.current();
        let connector = TlsConnector::from(tls.client.clone());
        let stream = connector.with_alpn(vec![protocol.into()]).connect(self.name, tcp).await?;
        Ok(TrustedStream::new(stream, self.files, tls))
    }
}
