//! The source, three coordinators and three nodes, with a proxy on every link.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use tokio::process::Child;
use watchd_sdk::Client;

use super::access::credentials::Credentials;
use super::child::{self, CONFIG_VARIABLE, ChildConfig};
use super::handoff::cache::{self, ASIDE, ROWS, TENANTS};
use super::handoff::roster::members_of;
use super::network::{Network, Party};
use super::settings::{LEASE, MEMBERS, Participants};
use super::sinks::sink::Sink;
use super::source::Source;
use super::stall::StallSwitch;
use super::status::{Observer, Status};
use crate::history::Stopwatch;
use crate::history::damage::DamagedStart;
use crate::hosts::{self, Addresses};
use crate::injector::Setup;
use crate::{DEADLINE, Nats, Process, free_address, name_of};

pub struct Testbed {
    nodes: Vec<Process>,
    coordinators: Vec<Process>,
    caches: BTreeMap<&'static str, Process>,
    /// Of the sinks.
    instances: BTreeMap<&'static str, Process>,
    /// The commands of the user's own members.
    pub programs: Vec<String>,
    pub sinks: Vec<Sink>,
    pub nats: Option<Nats>,
    /// Set if the members want TLS and tokens.
    pub credentials: Option<Credentials>,
    pub source: Source,
    pub network: Network,
    pub addresses: Addresses,
    pub observer: Observer,
    pub stopwatch: Stopwatch,
    pub stall: Arc<StallSwitch>,
    /// The processes whose crash point is armed.
    pub crash_armed: Vec<String>,
    pub damaged_starts: Vec<DamagedStart>,
    /// Each member, and where it listens.
    pub members: Vec<(Party, String)>,
    program: PathBuf,
    setup: Setup,
}

impl Testbed {
    /// Keeps the members' disks and logs under `root`.
    pub async fn start(
        root: &Path,
        setup: Setup,
        participants: Participants,
        pair_major: u32,
    ) -> anyhow::Result<Self> {
        let stopwatch = Stopwatch::start();
        let parties = (0..MEMBERS).map(Party::Coordinator).chain((0..MEMBERS).map(Party::Node));
        let mut addresses = Addresses::default();
        let members = parties.map(|party| Ok((party, addresses.take()?)));
        let members = members.collect::<anyhow::Result<Vec<_>>>()?;
        let coordinators = Vec::from_iter(members[..MEMBERS].iter().map(|(_, at)| at.clone()));
        let peers = coordinators.join(",");
        let lease = format!("{LEASE:?}");
        let source = Source::start(participants, pair_major).await?;
        let source_flag = format!("--{}", name_of(&source.kind));
        let credentials =
            if participants.tokens { Some(Credentials::create(root).await?) } else { None };
        let mut network = Network::default();
        let program = std::env::current_exe()?;
        let mut processes = Vec::new();
        for (party, address) in members.clone() {
            let name = party.to_string();
            let routes = network.join_all(party, &members).await?;
            let mut arguments = if let Party::Node(_) = party {
                let url = link_to_source(&mut network, &source, party).await?;
                let fixed = ["node", "--name", &name, "--coordinators", &peers, &source_flag, &url];
                [&fixed.map(String::from)[..], &participants.node_flags()].concat()
            } else {
                ["coordinator", "--peers", &peers, "--lease", &lease].map(String::from).into()
            };
            let child_config =
                ChildConfig { setup: Setup { routes, ..setup.clone() }, cache: None };
            if let Some(credentials) = &credentials {
                arguments.extend(credentials.tls_flags());
                arguments.push(format!("--tokens={}", credentials.tokens_file().display()));
            } else if hosts::are_used() {
                arguments.push("--allow-unauthenticated".into());
            }
            let mut process = Process::new(&program, root, &name, address, arguments);
            if let Some(credentials) = &credentials {
                process = process.probed_with(credentials.http.clone());
            }
            if participants.new_clusters {
                process.set_variable("WATCHD_TAKE_OVER_SLOT", "true");
            }
            process.set_variable(CONFIG_VARIABLE, &serde_json::to_string(&child_config)?);
            process.start()?;
            processes.push(process);
        }
        let options = credentials.as_ref().map(Credentials::member_options).unwrap_or_default();
        let client = options.timeout(DEADLINE).connect(&peers).await?;
        Ok(Self {
            nodes: processes.split_off(MEMBERS),
            coordinators: processes,
            caches: BTreeMap::new(),
            instances: BTreeMap::new(),
            programs: Vec::new(),
            sinks: Vec::new(),
            nats: None,
            credentials,
            source,
            network,
            addresses,
            observer: Observer { client, coordinators },
            stopwatch,
            stall: Arc::default(),
            crash_armed: Vec::new(),
            damaged_starts: Vec::new(),
            members,
            program,
            setup,
        })
    }

    /// Shows the run's progress.
    pub fn log(&self, what: impl Display) {
        println!("{:5.1}s  {what}", self.stopwatch.now().as_secs_f64());
    }

    /// A URL that leads to the source through a proxy of `party`'s own.
    pub async fn link_to_source(&mut self, party: Party) -> anyhow::Result<String> {
        link_to_source(&mut self.network, &self.source, party).await
    }

    pub async fn start_cache(
        &mut self,
        name: &'static str,
        config: cache::Config,
        root: &Path,
    ) -> anyhow::Result<()> {
        let mut process =
            Process::new(&self.program, root, name, config.listen.clone(), Vec::new()).diskless();
        let routes = self.network.join_all(Party::Client(name), &self.members).await?;
        let child_config =
            ChildConfig { setup: Setup { routes, ..self.setup.clone() }, cache: Some(config) };
        process.set_variable(CONFIG_VARIABLE, &serde_json::to_string(&child_config)?);
        self.caches.entry(name).or_insert(process).start()
    }

    /// Returns the address at which it must listen.
    pub async fn start_program(
        &mut self,
        name: &'static str,
        command: &str,
        root: &Path,
    ) -> anyhow::Result<String> {
        let words = shlex::split(command).unwrap_or_default();
        let (program, arguments) = words.split_first().with_context(|| {
            format!("--member {command:?} is not a command: close its quotes, and name a program")
        })?;
        let address = free_address();
        let mut process =
            Process::new(program.as_ref(), root, name, address.clone(), arguments.into()).plain();
        let routes = self.network.join_all(Party::Client(name), &self.members).await?;
        process.set_variable("WATCHD_ENDPOINT", &self.endpoints());
        process.set_variable("MEMBER_NAME", name);
        process.set_variable("MEMBER_LISTEN", &address);
        process.set_variable("MEMBER_ROUTES", &serde_json::to_string(&routes)?);
        self.caches.entry(name).or_insert(process).start()?;
        Ok(address)
    }

    /// Starts each of its instances, as `watchd` with these arguments.
    pub async fn start_sink(
        &mut self,
        sink: Sink,
        arguments: &[String],
        root: &Path,
    ) -> anyhow::Result<()> {
        self.sinks.push(sink);
        for name in sink.instances {
            let mut process =
                Process::new(&self.program, root, name, String::new(), arguments.into()).plain();
            let routes = self.network.join_all(Party::Client(name), &self.members).await?;
            let child_config =
                ChildConfig { setup: Setup { routes, ..self.setup.clone() }, cache: None };
            process.set_variable(CONFIG_VARIABLE, &serde_json::to_string(&child_config)?);
            // The webhook is on this machine, whatever HTTP proxy the environment names.
            process.set_variable("NO_PROXY", "127.0.0.1");
            self.instances.entry(name).or_insert(process).start()?;
        }
        Ok(())
    }

    /// Returns all that they logged.
    pub fn stop_sinks(&mut self) -> String {
        std::mem::take(&mut self.instances).values().map(Process::log).collect()
    }

    /// The names of the cache groups, once caches run.
    pub fn groups(&self) -> &'static [&'static str] {
        if self.source.has_tenants { &[ROWS, ASIDE, TENANTS] } else { &[ROWS, ASIDE] }
    }

    pub fn stop_caches(&mut self) {
        self.caches.clear();
    }

    pub fn endpoints(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(|node| node.address.as_str())).join(",")
    }

    pub fn process(&mut self, party: Party) -> anyhow::Result<&mut Process> {
        match party {
            Party::Coordinator(index) => Ok(&mut self.coordinators[index]),
            Party::Node(index) => Ok(&mut self.nodes[index]),
            Party::Client(name) => self
                .caches
                .get_mut(name)
                .or(self.instances.get_mut(name))
                .context("it is no process"),
            Party::Broker => Ok(&mut self.nats.as_mut().context("there is no NATS")?.process),
            Party::Source => bail!("{party} is not a member"),
        }
    }

    /// A member that has ended though nobody stopped it.
    pub fn crashed(&mut self) -> Option<String> {
        let all = self
            .nodes
            .iter_mut()
            .chain(&mut self.coordinators)
            .chain(self.caches.values_mut())
            .chain(self.instances.values_mut());
        all.filter(|member| !self.crash_armed.contains(&member.name)).find_map(|member| {
            member.exit_status().map(|how| format!("{} ended by itself ({how})", member.name))
        })
    }

    /// A client with links of its own.
    pub async fn client(&mut self, name: &'static str) -> anyhow::Result<Client> {
        let routes = self.network.join_all(Party::Client(name), &self.members).await?;
        // An empty address is refused, so nothing can go round the proxies.
        let route = move |address: &str| routes.get(address).cloned().unwrap_or_default();
        let options = self.credentials.as_ref().map(Credentials::consumer_options);
        Ok(options.unwrap_or_default().route(route).connect(&self.endpoints()).await?)
    }

    /// Starts a `watchd` command, as an operator would.
    pub fn operate(&self, arguments: &[String]) -> anyhow::Result<Child> {
        let mut command = child::watchd(arguments)?;
        command.args(["--endpoint", &self.observer.coordinators.join(",")]);
        command.args(self.credentials.iter().flat_map(Credentials::tls_flags));
        Ok(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn()?)
    }

    pub async fn status(&self) -> anyhow::Result<Status> {
        self.observer.status().await
    }

    /// The status, if no member counts as down. Otherwise the error says which does.
    pub async fn healthy_status(&self) -> anyhow::Result<Status> {
        for member in self.coordinators.iter().chain(&self.nodes).chain(self.caches.values()) {
            ensure!(member.is_ready().await, "{} is not ready", member.name);
        }
        let status = self.status().await?;
        status.check_healthy()?;
        if !self.caches.is_empty() {
            for group in self.groups() {
                status.check_group(group, members_of(group, self.programs.len()).len())?;
            }
        }
        let running = Vec::from_iter(self.instances.values().filter_map(Process::pid));
        status.check_sinks(&self.sinks, &running)?;
        Ok(status)
    }
}

async fn link_to_source(
    network: &mut Network,
    source: &Source,
    party: Party,
) -> anyhow::Result<String> {
    let mut proxies = Vec::new();
    for server in source.servers() {
        proxies.push(network.join(party, Party::Source, &server.address()).await?);
    }
    Ok(source.url_of(&proxies.join(",")))
}
