//! Running the statements that change a target table's shape.

use std::collections::VecDeque;

use super::mapping::Plan;
use super::sqlite;
use crate::database::{Database, DatabaseError, identifier};

pub enum Step {
    Required(String),
    /// A statement that an object of the user's may block. Then the warning is logged instead.
    Optional {
        sql: String,
        warning: String,
    },
    Warn(String),
    /// Drops the user's indexes and triggers in SQLite. They are made again after the last step.
    RecreateUserObjects,
}

pub async fn run(
    database: &mut Database,
    plan: &Plan,
    steps: Vec<Step>,
) -> Result<(), DatabaseError> {
    let mut steps = VecDeque::from(steps);
    while let Some(step) = steps.pop_front() {
        match step {
            Step::Required(sql) => database.run(&sql).await.map_err(|mut error| {
                error.why = format!("{}, to: {sql}", error.why);
                error
            })?,
            Step::Optional { sql, warning } => {
                if let Some(refusal) = database.attempt(&sql).await? {
                    tracing::warn!("{warning} ({refusal})");
                }
            }
            Step::Warn(warning) => tracing::warn!("{warning}"),
            Step::RecreateUserObjects => {
                for mut object in database.query(&sqlite::user_objects(plan)).await? {
                    let [kind, name, sql] =
                        std::array::from_fn(|at| object[at].take().unwrap_or_default());
                    steps.push_front(Step::Required(format!("DROP {kind} {}", identifier(&name))));
                    steps.push_back(Step::Required(sql));
                }
            }
        }
    }
    Ok(())
}
