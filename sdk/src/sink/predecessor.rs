//! Ends the session of an instance that died on this host, so that its successor need not wait for
//! its lease. A mistake is harmless: the target fences that instance, and it joins again.

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};
use watchd_net::cluster::CALL_TIMEOUT;
use watchd_proto::{GroupMap, pb};

use crate::Client;

fn host() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub fn own_address() -> String {
    format!("{}/{}", host(), std::process::id())
}

/// In a container, a successor has its predecessor's process id.
fn is_gone(address: &str) -> bool {
    let pid = address.strip_prefix(&format!("{}/", host())).and_then(|pid| pid.parse::<u32>().ok());
    let pid = pid.and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
    address == own_address() || pid.is_some_and(|pid| test_kill_process(pid) == Err(Errno::SRCH))
}

/// To be called before this instance joins.
pub async fn close_dead_sessions(client: &Client, group: &GroupMap) {
    for member in group.members.values().filter(|member| is_gone(&member.address)) {
        let request = pb::CloseSessionRequest { session: member.session };
        let close = client.link().call_leader(CALL_TIMEOUT, |mut leader| async move {
            leader.close_session(request).await
        });
        // If this fails, the session expires.
        _ = close.await;
    }
}
