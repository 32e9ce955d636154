//! Revocations, most of which leave the tokens file broken, and renewals of the certificate.

use std::time::Duration;

use anyhow::{Context, ensure};
use futures::future::join_all;

use super::callers::{OpenStream, TABLE};
use super::credentials::{Credentials, METRICS, issue_certificate, issue_token};
use crate::history::Injected;
use crate::history::access::{REVOCATION_MAX, Token};
use crate::run::faults::Fault;
use crate::run::nemesis::{Nemesis, recover};
use crate::run::status::Status;
use crate::run::step::{AccessStep, FileMistake, Mixed, Role};
use crate::run::testbed::Testbed;

const ASKING_PACE: Duration = Duration::from_millis(400);
/// For how long callers go on after members must have stopped accepting a token.
const OVERTIME: Duration = Duration::from_millis(400);

impl FileMistake {
    /// Says what it did.
    fn revoke(self, credentials: &Credentials) -> anyhow::Result<&'static str> {
        let (more, what) = match self {
            FileMistake::None => (String::new(), "remove its entry"),
            FileMistake::StrayHeader => ("[[token]]\n".into(), "leave its [[token]] behind"),
            FileMistake::BadGrant => {
                let sha256 = "0".repeat(64);
                let entry = format!(
                    "[[token]]\nname = \"new\"\nsha256 = \"{sha256}\"\nread = [\"Price List\"]\n"
                );
                (entry, "add a bad grant too")
            }
            FileMistake::DeletedFile => {
                std::fs::remove_file(credentials.tokens_file())?;
                return Ok("delete the file");
            }
        };
        credentials.write_tokens(&more).map(|()| what)
    }
}

impl Nemesis<'_> {
    pub async fn run_access_step(
        &mut self,
        step: AccessStep,
        before: &Status,
    ) -> anyhow::Result<()> {
        let credentials = self.bed.credentials.clone().context("the cluster is not secured")?;
        match step {
            AccessStep::Revoke(mistake) => self.revoke(&credentials, mistake).await,
            AccessStep::Renew => {
                let began = self.bed.stopwatch.now();
                issue_certificate(&credentials.dir).await?;
                self.note_operation("renew the certificate".into(), began);
                let kills = Mixed::of([(Role::Reader, Fault::Kill), (Role::Leader, Fault::Kill)]);
                self.mixed(kills, before).await
            }
        }
    }

    async fn revoke(
        &mut self,
        credentials: &Credentials,
        mistake: FileMistake,
    ) -> anyhow::Result<()> {
        let name = format!("visitor-{}", self.history.rounds.len());
        let owner = issue_token(&credentials.dir, &name, &[TABLE, METRICS]).await?;
        credentials.write_tokens(&owner.entry)?;
        let accepted = async |bed: &Testbed| {
            let answers = credentials.ask_all(&bed.members, bed.stopwatch, owner.caller()).await;
            let served = answers.iter().filter(|request| request.was_served).count();
            ensure!(served == bed.members.len(), "only {served} members accept a new token");
            Ok(())
        };
        recover(self.bed, accepted).await?;
        let streams = credentials.open_streams(&self.bed.members, self.bed.endpoints(), &owner);
        recover(self.bed, async |_| streams.iter().try_for_each(OpenStream::check_flows)).await?;

        let what = format!("revoke {name}: {}", mistake.revoke(credentials)?);
        let revoked = self.bed.stopwatch.now();
        self.bed.log(&what);
        let callers = [&[owner.caller()], &credentials.unauthorized_callers()[..]].concat();
        loop {
            let is_last = self.bed.stopwatch.now() >= revoked + REVOCATION_MAX + OVERTIME;
            let asked = callers
                .iter()
                .map(|caller| credentials.ask_all(&self.bed.members, self.bed.stopwatch, *caller));
            self.history.access.requests.extend(join_all(asked).await.concat());
            if is_last {
                break;
            }
            tokio::time::sleep(ASKING_PACE).await;
        }
        let now = self.bed.stopwatch.now();
        let log = &mut self.history.access;
        log.streams.extend(streams.into_iter().map(|stream| stream.leave(&owner, now)));
        log.tokens.push(Token { revoked: Some(revoked), ..owner.token.clone() });
        credentials.write_tokens("")?;
        self.note_operation(what, revoked);
        self.heal().await
    }

    fn note_operation(&mut self, what: String, began: Duration) {
        let during = began..self.bed.stopwatch.now();
        self.round.faults.push(Injected {
            landed: true,
            during,
            ..Injected::operation(what, began)
        });
    }
}
