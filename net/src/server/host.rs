//! Keeps web pages away from a port that is open because it is on loopback.
//!
//! A site can make its own name resolve to 127.0.0.1, and the browser then lets its scripts read
//! the answers. Such a request still has the site's name as its `Host`.

use std::net::IpAddr;

use hyper::header::HOST;
use hyper::http::uri::Authority;
use hyper::{Request, Version};
use tonic::Status;

pub fn check<B>(request: &Request<B>) -> Result<(), Status> {
    // No browser speaks HTTP/2 in plain text, so gRPC clients may use any name.
    let host = request.headers().get(HOST).filter(|_| request.version() != Version::HTTP_2);
    let Some(host) = host else { return Ok(()) };
    match Authority::try_from(host.as_bytes()) {
        Ok(authority) if is_local(&authority.host().to_ascii_lowercase()) => Ok(()),
        _ => Err(Status::permission_denied(
            "a member with no certificate answers HTTP only as localhost or by its IP address: \
             use one of those, or start it with --allow-unauthenticated",
        )),
    }
}

fn is_local(host: &str) -> bool {
    host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        // No site on the Internet has such a name.
        || !host.contains('.')
        || host.trim_end_matches('.').rsplit('.').next() == Some("localhost")
        || host.as_bytes().eq_ignore_ascii_case(rustix::system::uname().nodename().to_bytes())
}
