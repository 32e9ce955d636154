//! The parameters by which a target's URL names files for TLS.

use std::path::Path;

use watchd_net::TextFile;
use watchd_sdk::sink::SinkError;

use crate::stop;

/// Each is PEM.
#[derive(Default)]
pub struct TlsFiles {
    /// In place of the system's authorities.
    pub ca: Option<String>,
    cert: Option<String>,
    key: Option<String>,
}

impl TlsFiles {
    /// Reads the file if the parameter is one of these, and says whether it is.
    pub fn take(&mut self, name: &str, path: &str) -> Result<bool, SinkError> {
        let pem = match name {
            "ca" => &mut self.ca,
            "cert" => &mut self.cert,
            "key" => &mut self.key,
            _ => return Ok(false),
        };
        *pem = Some(TextFile::read(Path::new(path)).map_err(stop)?.text);
        Ok(true)
    }

    /// The client's certificate and its key.
    pub fn identity(&self) -> Result<Option<(String, String)>, SinkError> {
        match self.cert.is_some() == self.key.is_some() {
            true => Ok(self.cert.clone().zip(self.key.clone())),
            false => Err(stop("a client certificate needs both cert=FILE and key=FILE in the URL")),
        }
    }

    /// For a URL without TLS, whose writer may believe that the files turn it on.
    pub fn refuse(&self, tls_scheme: &str) -> Result<(), SinkError> {
        match [&self.ca, &self.cert, &self.key].iter().any(|pem| pem.is_some()) {
            true => Err(stop(format!(
                "ca, cert and key are for TLS: start the URL with {tls_scheme}://"
            ))),
            false => Ok(()),
        }
    }
}
