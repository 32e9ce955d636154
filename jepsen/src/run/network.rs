//! A proxy for each ordered pair of parties, so that any link can fail alone.

use std::collections::BTreeMap;

use crate::proxy::{Flow, Impairment};
use crate::{Proxy, hosts};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Party {
    Coordinator(usize),
    Node(usize),
    Client(&'static str),
    Source,
    /// Where relays send to: the NATS server, and the webhook.
    Broker,
}

impl std::fmt::Display for Party {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Party::Coordinator(index) => write!(f, "coordinator-{index}"),
            Party::Node(index) => write!(f, "node-{index}"),
            Party::Client(name) => f.write_str(name),
            Party::Source => f.write_str("source"),
            Party::Broker => f.write_str("broker"),
        }
    }
}

/// The far ends of the links that a fault touches.
#[derive(Clone, Copy, Debug)]
pub enum Peers {
    Everyone,
    Coordinators,
    Nodes,
    Source,
    /// Whatever tells a cache of changes: the nodes, and PostgreSQL's notifications.
    Feeds,
}

/// Which bytes a fault touches, as its victim sees them, whoever dialled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Direction {
    Both,
    Sent,
    Received,
}

#[derive(Clone, Copy, Debug)]
pub struct Cut {
    pub peers: Peers,
    pub direction: Direction,
}

impl Cut {
    pub const ALL: Self = Self { peers: Peers::Everyone, direction: Direction::Both };
}

impl std::fmt::Display for Cut {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let arrow = match self.direction {
            Direction::Both => "<->",
            Direction::Sent => "->",
            Direction::Received => "<-",
        };
        write!(f, "{arrow} {}", format!("{:?}", self.peers).to_lowercase())
    }
}

struct Link {
    from: Party,
    to: Party,
    proxy: Proxy,
}

#[derive(Default)]
pub struct Network {
    links: Vec<Link>,
    /// No fault touches these.
    exposed: Vec<Proxy>,
}

impl Network {
    /// Returns the address at which `from` reaches `to`, which listens at `target`.
    pub async fn join(&mut self, from: Party, to: Party, target: &str) -> anyhow::Result<String> {
        let proxy = Proxy::to(target).await?;
        let address = proxy.address.clone();
        self.links.push(Link { from, to, proxy });
        Ok(address)
    }

    /// Returns an address of `target` that every host can reach.
    pub async fn expose(&mut self, target: &str) -> anyhow::Result<String> {
        if !hosts::are_used() {
            return Ok(target.to_owned());
        }
        let proxy = Proxy::to(target).await?;
        let address = proxy.address.clone();
        self.exposed.push(proxy);
        Ok(address)
    }

    /// Returns what `from` must dial for each member's address.
    pub async fn join_all(
        &mut self,
        from: Party,
        members: &[(Party, String)],
    ) -> anyhow::Result<BTreeMap<String, String>> {
        let mut routes = BTreeMap::new();
        for (to, address) in members {
            routes.insert(address.clone(), self.join(from, *to, address).await?);
        }
        Ok(routes)
    }

    pub fn impair(&self, victim: Party, cut: Cut, impairment: Impairment) {
        self.flows(victim, cut).for_each(|(proxy, flow)| proxy.impair(flow, impairment));
    }

    /// How many bytes have ever been blocked or delayed there.
    pub fn hindered_bytes(&self, victim: Party, cut: Cut) -> usize {
        self.flows(victim, cut).map(|(proxy, flow)| proxy.hindered_bytes(flow)).sum()
    }

    fn flows(&self, victim: Party, cut: Cut) -> impl Iterator<Item = (&Proxy, Flow)> {
        let is_peer = move |party| match cut.peers {
            Peers::Everyone => party != victim,
            Peers::Coordinators => party != victim && matches!(party, Party::Coordinator(_)),
            Peers::Nodes => party != victim && matches!(party, Party::Node(_)),
            Peers::Source => party == Party::Source,
            Peers::Feeds => matches!(party, Party::Node(_) | Party::Source),
        };
        let flows = self.links.iter().flat_map(|Link { from, to, proxy }| {
            [(*from, *to, proxy, Flow::ToTarget), (*to, *from, proxy, Flow::FromTarget)]
        });
        flows.filter_map(move |(sender, receiver, proxy, flow)| {
            let sent =
                sender == victim && is_peer(receiver) && cut.direction != Direction::Received;
            let received =
                receiver == victim && is_peer(sender) && cut.direction != Direction::Sent;
            (sent || received).then_some((proxy, flow))
        })
    }
}
