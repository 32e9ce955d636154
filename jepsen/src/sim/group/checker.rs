//! Checks Exclusive, Fenced and Monotonic. After every event, each member that may serve a key answers.

use std::time::Duration;

use watchd_proto::{Epoch, SessionId, Version};

use super::member::Member;
use super::{FAULTS_END, KEYS};
use crate::sim::event_queue::Broken;

/// The last answer for each key.
#[derive(Default)]
pub struct Checker([Option<(SessionId, Epoch, Version)>; KEYS as usize]);

impl Checker {
    /// Returns a key that no member serves at a version from after the faults, if there is one.
    pub fn check(&mut self, members: &[Member], now: Duration) -> Result<Option<u8>, Broken> {
        let mut unserved = None;
        for (key, last) in (0..).zip(&mut self.0) {
            let mut answers = members.iter().filter_map(|member| member.serves(key, now));
            let answer = answers.next();
            let other = answers.next();
            let broken = match (*last, answer) {
                _ if other.is_some() => Some(("Exclusive", other)),
                (Some((owner, before, _)), Some((session, epoch, _)))
                    if epoch < before || (epoch == before && session != owner) =>
                {
                    Some(("Fenced", *last))
                }
                (Some((.., before)), Some((.., version))) if version < before => {
                    Some(("Monotonic", *last))
                }
                _ => None,
            };
            if let Some((guarantee, other)) = broken {
                let shown = |answer: Option<(SessionId, Epoch, Version)>| {
                    answer.map_or(String::new(), |(session, epoch, version)| {
                        format!("session {session} under epoch {epoch} at {version}")
                    })
                };
                return Err((
                    guarantee,
                    format!(
                        "key {key} is served by {}, and at {now:.6?} by {}",
                        shown(other),
                        shown(answer)
                    ),
                ));
            }
            if answer.is_none_or(|(.., version)| u128::from(version.lsn.0) < FAULTS_END.as_millis())
            {
                unserved = Some(key);
            }
            *last = answer.or(*last);
        }
        Ok(unserved)
    }
}
