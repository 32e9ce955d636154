//! An ordinary table: its key is `id`, and applications ask for its rows by email or by tenant.

use std::fmt::Display;

use anyhow::{Context, ensure};
use watchd_sdk::{Client, Fresh, Selection};

use super::items::{self, Item};

pub const ROWS: u64 = 1_000_000;
/// It is odd, so that no two ids have one email, and large, so that emails are not in the ids' order.
const EMAIL_FACTOR: u64 = 2_654_435_761;
const EMAIL_MODULUS: u64 = 1 << 32;

pub fn email(id: u64) -> String {
    format!("{}@example.com", id * EMAIL_FACTOR % EMAIL_MODULUS)
}

/// The arguments are those of `generate_series`. Each tenant's rows lie all over the ids.
pub fn insert(series: impl Display, tenants: u64) -> String {
    let email = format!("id::bigint * {EMAIL_FACTOR} % {EMAIL_MODULUS} || '@example.com'");
    format!(
        "INSERT INTO users SELECT {}, {email}, id % {tenants} FROM generate_series({series}) id",
        items::VALUES
    )
}

/// Table `users` with the ids from 1 to `rows`, published beside a table `t` of one row.
pub fn published(rows: u64, tenants: u64) -> String {
    let statements = [
        items::published(1),
        items::create("users"),
        "ALTER TABLE users ADD email text, ADD tenant_id bigint".into(),
        insert(format!("1, {rows}"), tenants),
        "ALTER PUBLICATION watchd ADD TABLE users".into(),
    ];
    statements.join("; ")
}

/// Fails unless the email of user `id` finds that user alone, by an index.
pub async fn find_by_email(client: &Client, id: u64) -> anyhow::Result<Item> {
    let selection = Selection::table("users").where_eq("email", email(id));
    let mut scan = client.scan_with(selection, Fresh::Any).await?;
    ensure!(scan.missing_index().is_none(), "email has no index");
    let row = scan.next().await?.with_context(|| format!("user {id} was not found by email"))?;
    let user: Item = row.decode()?;
    ensure!(user.id == id && scan.next().await?.is_none(), "user {id}'s email found another");
    Ok(user)
}
