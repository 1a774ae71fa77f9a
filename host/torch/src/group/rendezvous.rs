//! How ranks find each other through the store.
//!
//! Under torchrun the store outlives an attempt, and nodes may disagree on the attempt's number. So
//! nothing that is read here can be stale: each rank leaves a random ticket, the main rank answers
//! that ticket with a random prefix, and every later key is under the prefix.
//!
//! A rank whose input is bad still joins, so that the others learn why and do not wait for it.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, ToSocketAddrs, UdpSocket};
use std::os::fd::IntoRawFd;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use roundpen_core::config::Seconds;
use roundpen_core::ranks::{Refusal, Rendezvous};
use serde::{Deserialize, Serialize};

use super::liveness::{LivenessSocket, PeerWatch};
use super::waiting::{Awaited, Waiting, name_ranks};
use crate::bridge::distributed::{Listen, ProcessGroup, Store};
use crate::hardware::RankDevice;

const GLOO_UNREACHABLE: &str = "the ranks met, but cannot connect to each other; set \
    GLOO_SOCKET_IFNAME to the network interface that joins the nodes";
const NCCL_UNREACHABLE: &str = "the ranks met, but cannot connect to each other; NCCL_DEBUG=WARN \
    shows more, and GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME name the interface that joins the nodes";

/// A store in which all ranks of this attempt have met.
pub struct Connection {
    pub rendezvous: Rendezvous,
    pub store: Store,
    /// What every key of this attempt starts with.
    pub prefix: String,
    /// Whether the main rank serves the store, rather than a launcher.
    pub main_serves: bool,
    /// The socket that the previous rank watches.
    pub liveness: Option<LivenessSocket>,
    /// The connection to the next rank's socket, unless a firewall is in the way.
    pub watch: Option<PeerWatch>,
}

/// The main rank's answer to a ticket.
#[derive(Serialize, Deserialize)]
struct Reply {
    prefix: String,
    ranks: usize,
    serves: bool,
}

/// A rank's answer to that reply.
#[derive(Serialize, Deserialize)]
struct Arrival {
    /// The address at which it reached the store's machine.
    main_node: IpAddr,
    nccl_gpu: Option<String>,
    refusal: Option<Refusal>,
}

/// How the rendezvous ended.
#[derive(Serialize, Deserialize)]
enum Outcome {
    /// With the address at which ranks reach the store's machine.
    Met(IpAddr),
    Refused(Refusal),
    Failed(String),
}

impl Outcome {
    fn main_node(self) -> Result<IpAddr> {
        match self {
            Self::Met(address) => Ok(address),
            Self::Refused(refusal) => Err(refusal.into()),
            Self::Failed(problem) => Err(anyhow!(problem)),
        }
    }
}

impl Connection {
    /// Meets the others and connects to them, or gives up after the timeout. If any rank brings a
    /// refusal, that is the error of all.
    pub fn open(
        rendezvous: &Rendezvous,
        device: &RankDevice,
        refusal: Option<Refusal>,
    ) -> Result<(Self, ProcessGroup)> {
        let (sender, receiver) = mpsc::channel();
        let (own, device) = (rendezvous.clone(), device.clone());
        let (waiting, refuses) = (Waiting::new(rendezvous), refusal.is_some());
        let progress = waiting.clone();
        // A frozen store blocks its clients forever, so the wait happens on a thread.
        thread::Builder::new().name("rendezvous".into()).spawn(move || {
            let _ = sender.send(Self::connect(own, &device, refusal, &progress));
        })?;
        let max_wait = rendezvous.timeout + Duration::from_secs(2);
        // A rank that refuses has already said why it waits.
        let received = match refuses {
            true => receiver.recv_timeout(max_wait).ok(),
            false => waiting.receive(&receiver, Instant::now() + max_wait, rendezvous),
        };
        received.ok_or_else(|| anyhow!(unreachable_store(rendezvous)))?
    }

    fn connect(
        rendezvous: Rendezvous,
        device: &RankDevice,
        refusal: Option<Refusal>,
        waiting: &Waiting,
    ) -> Result<(Self, ProcessGroup)> {
        let Rendezvous { rank, ranks, port, serves, timeout, ref host, .. } = rendezvous;
        let deadline = Instant::now() + timeout;
        let is_local = rendezvous.local_ranks == ranks;
        let address = poll(deadline, || Ok(resolve(host, port)))?
            .with_context(|| format!("cannot find the address of \"{host}\", the main node"))?;
        let mut listener = rendezvous.listener.filter(|_| serves);
        let mut host = host.clone();
        if serves && listener.is_none() && is_local && address.is_loopback() {
            // The store itself would listen on every interface.
            let socket = TcpListener::bind((address, port)).with_context(|| busy_port(port))?;
            (listener, host) = (Some(socket.into_raw_fd()), address.to_string());
        }
        let store = Store::open((&host, port), serves, listener, timeout).with_context(|| {
            if serves { busy_port(port) } else { unreachable_store(&rendezvous) }
        })?;

        let mut connection = Self {
            rendezvous,
            store,
            prefix: String::new(),
            main_serves: serves,
            liveness: None,
            watch: None,
        };
        let own = Arrival { main_node: address, nccl_gpu: device.nccl_gpu.clone(), refusal };
        let outcome = match rank {
            0 => connection.wait_for_ranks(own, deadline, waiting)?,
            _ => connection.arrive(&own, deadline, waiting)?,
        };
        let main_node = outcome.main_node()?;
        waiting.set(Awaited::Connections);
        let own_address = match is_local {
            true => Ipv4Addr::LOCALHOST.into(),
            false => own_address_towards(main_node, port)?,
        };
        let listen = match std::env::var("GLOO_SOCKET_IFNAME").ok().filter(|name| !name.is_empty())
        {
            Some(names) => Listen::Interface(names.split(',').next().unwrap_or_default().into()),
            None => Listen::Address(own_address),
        };
        let (store, prefix) = (&connection.store, &connection.prefix);
        let liveness = LivenessSocket::bind(own_address)?;
        store.set(&format!("{prefix}/liveness/{rank}"), &liveness.address()?.to_string())?;
        use_batch_scheduling();
        let use_nccl = device.nccl_gpu.is_some();
        let group = ProcessGroup::open(
            store,
            prefix,
            (rank, ranks),
            &listen,
            timeout,
            device.device,
            use_nccl,
        )
        .context(if use_nccl { NCCL_UNREACHABLE } else { GLOO_UNREACHABLE })?;
        connection.watch = connection.watch_next_rank(deadline)?;
        connection.liveness = Some(liveness);
        Ok((connection, group))
    }

    fn watch_next_rank(&self, deadline: Instant) -> Result<Option<PeerWatch>> {
        let Rendezvous { rank, ranks, .. } = self.rendezvous;
        let key = format!("{}/liveness/{}", self.prefix, (rank + 1) % ranks);
        let Some(address) = poll(deadline, || self.store.get(&key))? else { return Ok(None) };
        let watch = PeerWatch::connect(address.parse()?);
        Ok(watch.inspect_err(|error| tracing::debug!("cannot watch {address}: {error}")).ok())
    }

    /// On the main rank: answers the others until all have arrived, and tells them the outcome.
    fn wait_for_ranks(
        &mut self,
        own: Arrival,
        deadline: Instant,
        waiting: &Waiting,
    ) -> Result<Outcome> {
        let Rendezvous { ranks, serves, timeout, .. } = self.rendezvous;
        let Arrival { mut main_node, nccl_gpu, mut refusal } = own;
        let mut users_of_gpus: HashMap<_, _> = nccl_gpu.map(|uuid| (uuid, 0)).into_iter().collect();
        self.prefix = format!("roundpen/{}", ticket());
        let (store, prefix) = (&self.store, &self.prefix);
        let mut absent: Vec<usize> = (1..ranks).collect();
        poll(deadline, || {
            for rank in std::mem::take(&mut absent) {
                let Some(arrival) = self.answer(rank)? else {
                    absent.push(rank);
                    continue;
                };
                // Many systems give their own name a loopback address, useless to other nodes.
                if main_node.is_loopback() {
                    main_node = arrival.main_node;
                }
                let shared = arrival.nccl_gpu.and_then(|uuid| {
                    let other = users_of_gpus.insert(uuid.clone(), rank)?;
                    Some(shared_gpu(rank, other, &uuid))
                });
                refusal = refusal.take().or(arrival.refusal).or(shared);
            }
            waiting.set(Awaited::Ranks(absent.clone()));
            let per_launcher = refusal.as_ref().map_or(1, |refusal| refusal.ranks_per_launcher);
            let mut by_launcher = absent.chunk_by(|a, b| a / per_launcher == b / per_launcher);
            Ok(by_launcher.all(|absent| absent.len() < per_launcher).then_some(()))
        })?;
        let outcome = match refusal {
            Some(refusal) => Outcome::Refused(refusal),
            None if absent.is_empty() => Outcome::Met(main_node),
            None => Outcome::Failed(format!(
                "{} did not arrive within {} (trainer.timeout); all {ranks} must be started with \
                 the same rank count and main node",
                name_ranks(&absent),
                Seconds(timeout)
            )),
        };
        store.set(&format!("{prefix}/outcome"), &serde_json::to_string(&outcome)?)?;
        if serves && !matches!(outcome, Outcome::Met(_)) {
            // The store ends with this process, so wait until the others have read the failure.
            poll(Instant::now() + Duration::from_secs(1), || {
                absent.iter().try_for_each(|&rank| self.answer(rank).map(drop))?;
                Ok((store.add(&format!("{prefix}/told"), 0)? + 1 >= ranks as i64).then_some(()))
            })?;
        }
        Ok(outcome)
    }

    /// Answers the ticket of `rank`, and gives its arrival once it has read the answer.
    fn answer(&self, rank: usize) -> Result<Option<Arrival>> {
        let Self { store, prefix, rendezvous: Rendezvous { ranks, serves, .. }, .. } = self;
        if let Some(arrival) = store.get(&format!("{prefix}/here/{rank}"))? {
            return Ok(Some(serde_json::from_str(&arrival)?));
        }
        if let Some(ticket) = store.get(&format!("roundpen/ticket/{rank}"))? {
            let reply = Reply { prefix: prefix.clone(), ranks: *ranks, serves: *serves };
            store.set(&format!("roundpen/reply/{ticket}"), &serde_json::to_string(&reply)?)?;
        }
        Ok(None)
    }

    /// On every other rank: leaves a ticket, confirms the reply, and waits for the outcome.
    fn arrive(&mut self, own: &Arrival, deadline: Instant, waiting: &Waiting) -> Result<Outcome> {
        let Rendezvous { rank, ranks, timeout, .. } = self.rendezvous;
        let (store, ticket) = (&self.store, ticket());
        let gone = "rank 0 went missing while the ranks were meeting";
        let read =
            |key: &str, deadline| poll(deadline, || store.get(key).map_err(|_| anyhow!(gone)));
        store.set(&format!("roundpen/ticket/{rank}"), &ticket).context(gone)?;
        let Some(reply) = read(&format!("roundpen/reply/{ticket}"), deadline)? else {
            bail!(
                "rank 0 did not answer rank {rank} within {} (trainer.timeout); it must be started \
                 with the same rank count, {ranks}, and no two ranks with the same number",
                Seconds(timeout)
            );
        };
        let Reply { prefix, ranks: expected, serves } = serde_json::from_str(&reply)?;
        ensure!(
            ranks == expected,
            "rank {rank} was started as one of {ranks} ranks, but rank 0 as one of {expected}"
        );
        store.set(&format!("{prefix}/here/{rank}"), &serde_json::to_string(own)?).context(gone)?;
        waiting.set(Awaited::OtherRanks);
        let outcome = read(&format!("{prefix}/outcome"), deadline + Duration::from_secs(1))?
            .with_context(|| {
                format!(
                    "not all {ranks} ranks arrived within {} (trainer.timeout)",
                    Seconds(timeout)
                )
            })?;
        let outcome = serde_json::from_str(&outcome)?;
        if !matches!(outcome, Outcome::Met(_)) {
            // Rank 0 may have stopped waiting for this.
            store.add(&format!("{prefix}/told"), 1).ok();
        }
        (self.prefix, self.main_serves) = (prefix, serves);
        Ok(outcome)
    }
}

/// Keeps this thread, and those that Gloo starts from it, from displacing a running thread when they
/// wake. Gloo's socket thread spins while a worker holds its lock; where cores are few it displaces
/// that very worker, which doubles the cost of a small collective.
fn use_batch_scheduling() {
    // SAFETY: it only reads the parameters. If it fails, collectives are merely slower.
    unsafe {
        libc::sched_setscheduler(0, libc::SCHED_BATCH, &libc::sched_param { sched_priority: 0 })
    };
}

/// Tries until `attempt` gives something or the deadline passes; often at first, then less.
fn poll<T>(deadline: Instant, mut attempt: impl FnMut() -> Result<Option<T>>) -> Result<Option<T>> {
    let start = Instant::now();
    loop {
        let found = attempt()?;
        if found.is_some() || Instant::now() >= deadline {
            return Ok(found);
        }
        let pause = start.elapsed() / 20;
        thread::sleep(pause.clamp(Duration::from_millis(1), Duration::from_millis(100)));
    }
}

fn ticket() -> String {
    let half = || RandomState::new().hash_one(std::process::id());
    format!("{:016x}{:016x}", half(), half())
}

fn resolve(host: &str, port: u16) -> Option<IpAddr> {
    let addresses = (host, port).to_socket_addrs().ok()?;
    addresses.min_by_key(SocketAddr::is_ipv6).map(|address| address.ip())
}

/// The address of the interface that leads to `peer`. No packet is sent.
fn own_address_towards(peer: IpAddr, port: u16) -> Result<IpAddr> {
    let route = || -> std::io::Result<IpAddr> {
        let socket = UdpSocket::bind(if peer.is_ipv4() { "0.0.0.0:0" } else { "[::]:0" })?;
        socket.connect((peer, port))?;
        Ok(socket.local_addr()?.ip())
    };
    route().with_context(|| format!("no network interface leads to {peer}, the main node"))
}

fn shared_gpu(rank: usize, other: usize, uuid: &str) -> Refusal {
    let cause = format!(
        "it has the same GPU as rank {other}, {uuid}, and NCCL needs one for each rank. Let every \
         rank see all GPUs of its node, under SLURM with --gpus-per-node; or let them share with \
         trainer.backend = \"gloo\""
    );
    Refusal { rank, cause, ranks_per_launcher: 1 }
}

fn busy_port(port: u16) -> String {
    format!("cannot listen for the other ranks on port {port}; choose another port")
}

fn unreachable_store(Rendezvous { host, port, timeout, .. }: &Rendezvous) -> String {
    format!(
        "the ranks did not meet at {host}:{port} within {} (trainer.timeout); \
         check that rank 0 is running and that this node can reach it",
        Seconds(*timeout)
    )
}
