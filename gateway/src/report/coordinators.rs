//! A coordinator, as the leader sees it.

use serde::Serialize;
use watchd_proto::pb::{self, CoordinatorRole};

#[derive(Serialize)]
pub struct Coordinator {
    address: String,
    role: &'static str,
    heard: bool,
}

impl From<pb::Coordinator> for Coordinator {
    fn from(coordinator: pb::Coordinator) -> Self {
        let role = match coordinator.role() {
            CoordinatorRole::Leader => "leader",
            CoordinatorRole::Voter => "voter",
            CoordinatorRole::Learner => "learner",
            CoordinatorRole::Unspecified => "unknown",
        };
        Self { address: coordinator.address, role, heard: coordinator.heard }
    }
}

impl std::fmt::Display for Coordinator {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let silence = if self.heard { "" } else { ", NOT HEARD FROM" };
        write!(f, "coordinator {} {}{silence}", self.address, self.role)
    }
}
