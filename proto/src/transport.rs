//! Addresses, the settings of a connection, and the headers that both of its ends know.

use std::time::Duration;

use tonic::transport::Endpoint;

/// On a refusal by a coordinator that does not lead: the address of the one that does.
pub const LEADER_HEADER: &str = "watchd-leader";
/// On a refusal by a node that is loading: a number that rises as long as it gets further.
pub const HEADWAY_HEADER: &str = "watchd-headway";

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// What a stream that nobody reads may have in flight.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// As large as HTTP/2 allows, so that unread streams do not stall their neighbours.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const FRAME_BYTES_MAX: u32 = 256 << 10;

/// What to dial to reach an advertised address.
pub fn route(address: &str) -> &str {
    crate::injected!(route(address) else address)
}

/// For `HOST:PORT`. `None` if `address` is anything else.
pub fn endpoint(address: &str) -> Option<Endpoint> {
    let address = route(address);
    let endpoint = Endpoint::from_shared(format!("http://{address}")).ok()?;
    let authority = endpoint.uri().authority()?;
    let plain = authority.as_str() == address && !address.contains('@');
    (plain && !authority.host().is_empty() && authority.port_u16().is_some()).then(|| {
        endpoint
            .clone()
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT)
            .initial_stream_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_frame_size(FRAME_BYTES_MAX)
    })
}
