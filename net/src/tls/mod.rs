//! The one place where TLS is set up: its crypto provider, and its versions.
//!
//! Every connection starts from a builder here. An HTTP library that makes its own configuration
//! gets the same provider through [`install_default_provider`].

mod client;
mod files;
mod stream;

use std::ops::RangeInclusive;
use std::sync::Arc;

use rustls::crypto::CryptoProvider;
use rustls::version::{TLS12, TLS13};
use rustls::{ClientConfig, ConfigBuilder, ServerConfig, SupportedProtocolVersion, WantsVerifier};

pub use self::client::TlsClient;
pub(crate) use self::files::Tls;
pub use self::files::{MEMBER_SUFFIX, TlsFiles, member_name};
pub use self::stream::TrustedStream;

/// TLS 1.2 and 1.3, by the number after the dot.
pub const MINOR_VERSIONS: RangeInclusive<u8> = 2..=3;

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds anywhere")]
    Arc::new(rustls::crypto::ring::default_provider())
}

/// Call it before building a `reqwest` client, which uses the process's default provider.
pub fn install_default_provider() {
    // It fails only if a provider is installed already.
    _ = Arc::unwrap_or_clone(provider()).install_default();
}

/// `minors` must include one of [`MINOR_VERSIONS`].
pub fn client_builder(minors: RangeInclusive<u8>) -> ConfigBuilder<ClientConfig, WantsVerifier> {
    let builder = ClientConfig::builder_with_provider(provider());
    builder.with_protocol_versions(&versions(minors)).expect("the provider has every version")
}

fn server_builder() -> ConfigBuilder<ServerConfig, WantsVerifier> {
    let builder = ServerConfig::builder_with_provider(provider());
    builder
        .with_protocol_versions(&versions(MINOR_VERSIONS))
        .expect("the provider has every version")
}

fn versions(minors: RangeInclusive<u8>) -> Vec<&'static SupportedProtocolVersion> {
    let all = MINOR_VERSIONS.zip([&TLS12, &TLS13]);
    all.filter_map(|(minor, version)| minors.contains(&minor).then_some(version)).collect()
}
