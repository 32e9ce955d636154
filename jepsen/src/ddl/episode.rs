//! A few changes with writes around them, dealt out over sessions and transactions.
//!
//! An episode is short, since one change that needs a resync would hide another's mistake.

use std::time::Duration;

use super::changes::{self, Change, Scope, Step};
use super::dice::Dice;
use super::schema::WATCHED;
use super::sessions::{SESSIONS, Sessions};
use super::writes;

const DRAWS_MAX: usize = 20;

pub struct Episode<'a> {
    dice: &'a mut Dice,
    sessions: &'a mut Sessions,
    scope: Scope,
    /// The table that most statements are about.
    focus: &'static str,
    /// How many sessions take part, and which is next.
    width: usize,
    session: usize,
    /// The chance that a statement is the last of its transaction.
    commit_chance: f64,
    savepoint_chance: f64,
    pause_millis_max: u32,
}

impl<'a> Episode<'a> {
    pub fn new(dice: &'a mut Dice, sessions: &'a mut Sessions, scope: Scope) -> Self {
        Self {
            scope,
            focus: dice.one_of(["a", "a", "b", "child", "spare_6_8", "p", "p", "p", "p", "q"]),
            width: dice.one_of([1, 1, 1, 2, SESSIONS]),
            session: 0,
            commit_chance: dice.one_of([1.0, 1.0, 0.5, 0.2, 0.0]),
            savepoint_chance: dice.one_of([0.0, 0.0, 0.3, 1.0]),
            // Nothing is to be gained by waiting for a watchd that cannot look.
            pause_millis_max: dice.one_of([0, 20, 150]) * u32::from(!sessions.is_watchd_hindered),
            dice,
            sessions,
        }
    }

    /// Leaves no transaction open.
    pub async fn play(mut self) -> anyhow::Result<()> {
        for session in 1..self.width {
            self.sessions.begin_early(session).await?;
        }
        let mut later = Vec::new();
        for _ in 0..self.dice.one_of([1, 1, 1, 2, 2, 3]) {
            let Some(Change { steps, undo, subject }) = self.draw().await? else { continue };
            self.write_around(&subject, 2).await?;
            self.run(steps).await?;
            self.write_around(&subject, 3).await?;
            match self.dice.number(1..=10) {
                1..=6 => self.run(undo).await?,
                7 | 8 => later.push(undo),
                _ => {}
            }
        }
        while let Some(undo) = later.pop() {
            self.run(undo).await?;
        }
        self.write_around(self.focus, 2).await?;
        let mut order = Vec::from_iter(0..self.width);
        self.dice.shuffle(&mut order);
        for session in order {
            self.sessions.commit(session).await?;
        }
        Ok(())
    }

    async fn draw(&mut self) -> anyhow::Result<Option<Change>> {
        let catalog = self.sessions.catalog(self.session).await?;
        let Some(table) = catalog.named(self.focus) else { return Ok(None) };
        Ok((0..DRAWS_MAX).find_map(|_| changes::draw(self.dice, &catalog, table, self.scope)))
    }

    async fn draw_write(&mut self, subject: &str) -> anyhow::Result<Vec<String>> {
        let catalog = self.sessions.catalog(self.session).await?;
        let any = self.dice.one_of(WATCHED);
        let name = self.dice.one_of([subject, subject, subject, self.focus, any]);
        let table = catalog.named(name).or(catalog.named(any));
        Ok(table.map(|table| writes::write(self.dice, &catalog, table)).unwrap_or_default())
    }

    /// Writes up to `most` times, mainly to `subject`.
    async fn write_around(&mut self, subject: &str, most: u32) -> anyhow::Result<()> {
        for _ in 0..self.dice.number(0..=most) {
            for statement in self.draw_write(subject).await? {
                self.execute(&statement, false).await?;
                self.move_on().await?;
            }
        }
        Ok(())
    }

    async fn run(&mut self, steps: Vec<Step>) -> anyhow::Result<()> {
        let is_atomic = self.dice.chance(0.6);
        let count = steps.len();
        for (index, step) in steps.into_iter().enumerate() {
            match step {
                Step::Ddl(statement) => self.execute(&statement, true).await?,
                Step::Writes(subject) => {
                    for statement in self.draw_write(&subject).await? {
                        self.execute(&statement, false).await?;
                    }
                }
                Step::Maintenance(sql) => self.sessions.maintain(self.session, &sql).await?,
                Step::DetachConcurrently { parent, partition, is_left_pending } => {
                    let session = self.session;
                    self.sessions
                        .detach_concurrently(session, &parent, &partition, is_left_pending)
                        .await?
                }
            }
            if !is_atomic || index + 1 == count {
                self.move_on().await?;
            }
        }
        Ok(())
    }

    async fn execute(&mut self, statement: &str, is_ddl: bool) -> anyhow::Result<()> {
        if self.dice.chance(self.savepoint_chance) {
            self.sessions.savepoint(self.session).await?;
        }
        self.sessions.execute(self.session, statement, is_ddl).await
    }

    /// Perhaps ends the transaction, lets time pass, and turns to another session.
    async fn move_on(&mut self) -> anyhow::Result<()> {
        if self.dice.chance(0.04) {
            self.sessions.roll_back(self.session).await?;
        }
        let commits = self.dice.chance(self.commit_chance);
        if commits {
            self.sessions.commit(self.session).await?;
        }
        let pause = self.dice.number(0..=self.pause_millis_max);
        tokio::time::sleep(Duration::from_millis(pause.into())).await;
        // Mostly it stays, as the others would only wait for its locks.
        if self.dice.chance(if commits { 0.5 } else { 0.2 }) {
            self.session = self.dice.pick(0..self.width).unwrap_or_default();
        }
        Ok(())
    }
}
