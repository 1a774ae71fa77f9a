use std::time::Duration;

use super::*;
use crate::bridge::distributed::Store;
use crate::testing::{connect, in_parallel, rendezvous};

fn message(length: usize) -> Vec<u8> {
    (0..length).map(|i| (i * 7 + length) as u8).collect()
}

#[test]
fn messages_of_any_length_arrive_and_short_ones_cost_one_collective() {
    let fits = PACKET - HEADER;
    in_parallel(&connect(&rendezvous(3)), |group| {
        for (lengths, cost) in [([0, 0, 0], 1), ([3, fits, 0], 1), ([fits + 1, 0, 70_000], 2)] {
            let before = group.collectives();
            let gathered = group.all_gather(&message(lengths[group.rank()])).unwrap();
            assert_eq!(gathered, lengths.map(message));
            assert_eq!(group.collectives() - before, cost);
        }
        for length in [0, fits, fits + 1, 70_000] {
            let own = message(if group.rank() == 0 { length } else { 5000 });
            assert_eq!(group.broadcast(own).unwrap(), message(length));
        }
    });
}

#[test]
fn a_failure_ends_the_wait_of_the_others_and_names_rank_and_cause() {
    for failing in [0, 2] {
        in_parallel(&connect(&rendezvous(3)), |group| {
            if group.rank() == failing {
                return assert_eq!(group.fail("the disk is full"), None);
            }
            let report = format!("rank {failing} failed: the disk is full");
            assert_eq!(group.all_gather(b"").unwrap_err().to_string(), report);
            assert_eq!(group.check().unwrap_err().to_string(), report);
            assert_eq!(group.fail("no answer"), Some(report));
        });
    }
}

#[test]
fn a_rank_that_runs_but_never_comes_is_named() {
    let mut places = rendezvous(3);
    places.iter_mut().for_each(|place| place.timeout = Duration::from_secs(6));
    let groups = connect(&places);
    groups[1].note_place("validation", 7);
    for error in in_parallel(&[0, 2], |&rank| groups[rank].all_gather(b"").unwrap_err()) {
        let error = error.to_string();
        assert!(error.starts_with("rank 1 went missing (still running"), "{error}");
        assert!(error.ends_with("in validation at step 7"), "{error}");
    }
}

#[test]
fn a_store_that_outlives_an_attempt_leaks_nothing_into_the_next() {
    let mut places = rendezvous(2);
    let Rendezvous { port, listener, timeout, .. } = places[0];
    let _agent = Store::open(("127.0.0.1", port), true, listener, timeout).unwrap();
    (places[0].serves, places[0].listener) = (false, None);
    for late in [0, 1, 0] {
        let groups = in_parallel(&places, |place| {
            std::thread::sleep(Duration::from_millis(if place.rank == late { 50 } else { 0 }));
            Group::connect(place, &RankDevice::CPU).unwrap()
        });
        in_parallel(&groups, |group| assert_eq!(group.sum(&[1.0], Device::Cpu).unwrap(), [2.0]));
        assert_eq!(groups[late].fail("killed"), None);
    }
}

#[test]
fn a_rank_that_never_starts_is_named() {
    let mut places = rendezvous(2);
    places[0].timeout = Duration::from_secs(2);
    let error = Group::connect(&places[0], &RankDevice::CPU).err().unwrap().to_string();
    assert!(error.starts_with("rank 1 did not arrive within 2s"), "{error}");
}

#[test]
fn a_refusal_needs_to_reach_only_one_rank_of_each_launcher() {
    for (refusing, other) in [(0, 3), (2, 0)] {
        let places = rendezvous(4);
        let refusal = Refusal { rank: refusing, cause: "no data".into(), ranks_per_launcher: 2 };
        let start = std::time::Instant::now();
        std::thread::scope(|scope| {
            scope.spawn(|| Group::refuse(&places[refusing], refusal.clone()));
            let error = Group::connect(&places[other], &RankDevice::CPU).err().unwrap();
            assert_eq!(error.downcast_ref(), Some(&refusal), "{error:#}");
        });
        assert!(start.elapsed() < places[0].timeout);
    }
}

#[test]
fn ranks_that_would_share_a_gpu_under_nccl_are_all_refused() {
    let gpus = ["GPU-a", "GPU-b", "GPU-a"];
    in_parallel(&rendezvous(3), |place| {
        let device =
            RankDevice { device: Device::Cuda(0), nccl_gpu: Some(gpus[place.rank].into()) };
        let error = Group::connect(place, &device).err().unwrap();
        let Refusal { rank, cause, .. } = error.downcast_ref().unwrap();
        assert_eq!(*rank, 2);
        assert!(cause.contains("as rank 0, GPU-a") && cause.contains("--gpus-per-node"), "{cause}");
    });
}

#[test]
fn a_lone_rank_never_misses_itself() {
    let mut places = rendezvous(1);
    places[0].timeout = Duration::from_secs(3);
    let group = connect(&places).remove(0);
    std::thread::sleep(places[0].timeout);
    group.check().unwrap();
    assert_eq!(group.sum(&[2.0], Device::Cpu).unwrap(), [2.0]);
}
