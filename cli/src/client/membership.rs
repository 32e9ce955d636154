//! `watchd membership`.

use std::io::{self, Write};

use anyhow::bail;
use clap::{Args, Subcommand};
use tonic::Code;
use watchd_gateway::report::coordinators::Coordinator;
use watchd_net::cluster::{CALL_TIMEOUT, Link, Retry};
use watchd_proto::pb::membership_service_client::MembershipServiceClient;
use watchd_proto::pb::{self, CoordinatorRole};

use super::{AttemptError, Connection};

#[derive(Args)]
pub struct Membership {
    #[command(subcommand)]
    change: Change,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Subcommand)]
enum Change {
    /// Add a coordinator that is running on an empty directory, with --peers naming the group
    Add {
        /// As it advertises it
        address: String,
    },
    /// Remove a coordinator, running or not
    Remove {
        /// As `status` shows it
        address: String,
    },
    /// Add NEW and remove OLD, in one step
    Replace {
        /// Its address, as `status` shows it
        old: String,
        /// Its address, as it advertises it
        new: String,
    },
}

impl Membership {
    pub async fn run(self) -> anyhow::Result<()> {
        let (add, remove) = match self.change {
            Change::Add { address } => (Some(address), None),
            Change::Remove { address } => (None, Some(address)),
            Change::Replace { old, new } => (Some(new), Some(old)),
        };
        let client = self.connection.connect().await?;
        let request = pb::ChangeCoordinatorsRequest { add, remove };
        let members =
            change(client.link(), &request, &mut Retry::new(self.connection.timeout)).await?;

        let mut out = io::stdout().lock();
        let voters = members.iter().filter(|member| votes(member)).count();
        for member in members {
            writeln!(out, "{}", Coordinator::from(member))?;
        }
        if voters % 2 == 0 {
            let fewer = voters - 1;
            eprintln!("{voters} voters survive no more failures than {fewer}: add or remove one");
        }
        Ok(())
    }
}

fn votes(member: &pb::Coordinator) -> bool {
    member.role() != CoordinatorRole::Learner
}

fn is_done(request: &pb::ChangeCoordinatorsRequest, members: &[pb::Coordinator]) -> bool {
    request.add.iter().all(|new| members.iter().any(|m| m.address == *new && votes(m)))
        && request.remove.iter().all(|old| members.iter().all(|m| m.address != *old))
}

/// Returns the members once the change is complete.
async fn change(
    link: &Link,
    request: &pb::ChangeCoordinatorsRequest,
    retry: &mut Retry,
) -> anyhow::Result<Vec<pb::Coordinator>> {
    let was_done = is_done(request, &retry.status(link).await?.coordinators);
    let call = |leader| async move {
        MembershipServiceClient::new(leader).change_coordinators(request.clone()).await
    };
    while let Err(status) = link.call_leader_on(CALL_TIMEOUT, call).await {
        if !matches!(status.code(), Code::FailedPrecondition | Code::InvalidArgument) {
            retry.pause_after(link, AttemptError::leader(&status)).await?;
        } else if !was_done && is_done(request, &retry.status(link).await?.coordinators) {
            // An earlier attempt took effect, and its answer was lost.
            break;
        } else {
            bail!("{}", status.message());
        }
    }
    loop {
        let members = retry.status(link).await?.coordinators;
        let awaited = match &request.add {
            _ if is_done(request, &members) => return Ok(members),
            Some(new) if members.iter().all(|member| member.address != *new) => {
                bail!("{new} was removed while it was joining")
            }
            Some(new) => format!("{new} is catching up, and gets its vote when it has"),
            None => "the removal is being committed".to_owned(),
        };
        retry.pause_after(link, AttemptError::Wait(awaited)).await?;
    }
}
