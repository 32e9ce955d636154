//! Addresses, the settings of a connection, and the headers that both of its ends know.

use std::marker::PhantomData;
use std::time::Duration;

use prost::Message;
use tonic::codec::BufferSettings;
use tonic::transport::Endpoint;
use tonic_prost::{ProstDecoder, ProstEncoder};

/// On a refusal by a coordinator that does not lead: the address of the one that does.
pub const LEADER_HEADER: &str = "watchd-leader";
/// On a refusal by a node that is loading: a number that rises as long as it gets further.
pub const HEADWAY_HEADER: &str = "watchd-headway";
/// In one request for a barrier.
pub const OTHER_CALLERS_MAX: usize = 1024;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(3);
/// What a stream that nobody reads may have in flight.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// As large as HTTP/2 allows, so that unread streams do not stall their neighbours.
const CONNECTION_WINDOW_BYTES: u32 = i32::MAX as u32;
const FRAME_BYTES_MAX: u32 = 256 << 10;
/// The least that each stream keeps for its messages. tonic's 8 KiB would be most of an idle watch.
const BUFFER_BYTES_MIN: usize = 256;
/// Messages that are ready together are sent together, up to this size.
const COALESCED_BYTES_MAX: usize = 32 << 10;

/// Protocol buffers, in buffers that start small.
pub(crate) struct Codec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Default for Codec<Sent, Received> {
    fn default() -> Self {
        Self(PhantomData)
    }
}

impl<Sent, Received> tonic::codec::Codec for Codec<Sent, Received>
where
    Sent: Message + 'static,
    Received: Message + Default + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = ProstDecoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::new(BufferSettings::new(BUFFER_BYTES_MIN, COALESCED_BYTES_MAX))
    }

    fn decoder(&mut self) -> Self::Decoder {
        ProstDecoder::new(BufferSettings::new(BUFFER_BYTES_MIN, COALESCED_BYTES_MAX))
    }
}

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
