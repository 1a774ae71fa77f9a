//! Ranks on threads, for tests.

use std::net::TcpListener;
use std::os::fd::IntoRawFd;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use roundpen_core::ranks::Rendezvous;

use crate::{Group, RankDevice};

/// Where each of `ranks` ranks meets the others, on a free port.
pub fn rendezvous(ranks: usize) -> Vec<Rendezvous> {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let (port, listener) = (socket.local_addr().unwrap().port(), socket.into_raw_fd());
    let one = |rank| Rendezvous {
        rank,
        ranks,
        local_rank: rank,
        local_ranks: ranks,
        host: "127.0.0.1".into(),
        port,
        serves: rank == 0,
        listener: (rank == 0).then_some(listener),
        timeout: Duration::from_secs(60),
        told_by: "",
    };
    (0..ranks).map(one).collect()
}

/// What `work` gives for each item, all at once.
pub fn in_parallel<I: Sync, T: Send>(items: &[I], work: impl Fn(&I) -> T + Sync) -> Vec<T> {
    thread::scope(|scope| {
        let threads: Vec<_> = items.iter().map(|item| scope.spawn(|| work(item))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub fn connect(places: &[Rendezvous]) -> Vec<Arc<Group>> {
    in_parallel(places, |place| Group::connect(place, &RankDevice::CPU).unwrap())
}
