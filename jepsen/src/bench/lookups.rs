//! A lookup of one row by an indexed column, against a get of one by its key.

use std::time::Duration;

use anyhow::{Context, ensure};
use watchd_sdk::Fresh;

use super::figure::{Aim, Figure};
use super::gets::{CACHED, ReadRow, micros_per_read};
use super::growth::spread;
use super::http::Connection;
use super::items::Item;
use super::reads::rate_of_one;
use super::rig::{self, Rig, Watchd};
use super::users;

const SECONDS: u64 = 2;
const TENANTS: u64 = 1000;

#[derive(Clone, Copy)]
enum By {
    Key,
    Email,
}

struct HttpReader(Connection, By);

impl ReadRow for HttpReader {
    async fn read(&mut self, id: u64) -> anyhow::Result<u64> {
        let path = match self.1 {
            By::Key => format!("/v1/get?table=users&key={id}&fresh=any"),
            By::Email => format!("/v1/scan?table=users&where=email={}&fresh=any", users::email(id)),
        };
        // A second line would not parse.
        let user: Item = serde_json::from_slice(&self.0.get(&path).await?)?;
        ensure!(user.id == id, "{path} found user {}", user.id);
        Ok(user.n)
    }
}

/// The servers' microseconds for each read.
async fn over_http(cluster: &Watchd<'_>, size: (u64, Duration), by: By) -> anyhow::Result<f64> {
    let mut readers = Vec::new();
    for node in cluster.nodes.iter().cycle().take(CACHED.connections) {
        readers.push(HttpReader(Connection::open(&node.address).await?, by));
    }
    micros_per_read(size, (cluster.postgres, Some(cluster)), readers, CACHED).await
}

/// The microseconds that each read takes, one after another.
async fn through_sdk(
    client: &watchd_sdk::Client,
    size: (u64, Duration),
    by: By,
) -> anyhow::Result<f64> {
    let read = async |id: u64| {
        let user: Item = match by {
            By::Key => {
                let row = client.get_many("users", [id], Fresh::Any).await?.value.pop().flatten();
                row.with_context(|| format!("user {id} was not found"))?.decode()?
            }
            By::Email => users::find_by_email(client, id).await?,
        };
        ensure!(user.id == id, "user {id} was read as user {}", user.id);
        Ok(user.n)
    };
    Ok(1e6 / rate_of_one(size, read).await?)
}

pub async fn compare(rig: &Rig) -> anyhow::Result<Vec<Figure>> {
    let rows = rig.scaled(users::ROWS);
    let size = (rows, rig.scaled_seconds(SECONDS));
    let (postgres, _) = rig::postgres(&users::published(rows, TENANTS)).await?;
    let mut figures = Vec::new();
    for (nodes, suffix, aim) in [(1, "", Some(Aim::at_most(3.0))), (3, ", of three nodes", None)] {
        let figure = |how: &str, unit| {
            Figure::new(format!("A lookup by email {how}{suffix}"), unit)
                .against("a get by key", aim)
        };
        let mut of_http = figure("over HTTP", "CPU µs");
        let mut of_sdk = figure("through the SDK", "µs");
        let cluster = rig.cluster(&postgres, (1, nodes)).await?;
        if nodes > 1 {
            spread(&cluster, "users", rows).await?;
        }
        cluster.succeed(&["index", "add", "users", "email"]).await?;
        let client = cluster.client().await?;
        // So that neither side pays for the nodes' cold caches.
        for by in [By::Email, By::Key] {
            over_http(&cluster, size, by).await?;
        }
        for _ in 0..rig.rounds {
            of_http.add_pair(
                over_http(&cluster, size, By::Email).await?,
                over_http(&cluster, size, By::Key).await?,
            );
            of_sdk.add_pair(
                through_sdk(&client, size, By::Email).await?,
                through_sdk(&client, size, By::Key).await?,
            );
        }
        figures.extend([of_http, of_sdk]);
    }
    Ok(figures)
}
