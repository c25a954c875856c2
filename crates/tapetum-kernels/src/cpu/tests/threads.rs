//! Tests how tasks are dealt to threads, and where the threads are put on made-up machines.

use std::fs::File;
use std::path::Path;
use std::sync::{Barrier, Mutex};

use crate::cpu::placement::{Placement, affinity, lock};
use crate::cpu::pool::Pool;
use crate::cpu::shares::{Shares, share_of};
use crate::cpu::topology::{Place, places};

/// Two nodes of four cores, each with two hardware threads, numbered as Linux does on x86. A third
/// node has only memory.
fn two_sockets(allowed: impl IntoIterator<Item = usize>) -> Vec<Place> {
    let read = |path: &str| match path {
        "node/online" => Some("0-2\n".to_owned()),
        "node/node0/cpulist" => Some("0-3,8-11\n".to_owned()),
        "node/node1/cpulist" => Some("4-7,12-15\n".to_owned()),
        "node/node2/cpulist" => Some("\n".to_owned()),
        _ => {
            let (cpu, _) = path.strip_prefix("cpu/cpu")?.split_once('/')?;
            let core = cpu.parse::<usize>().ok()? % 8;
            Some(format!("{core},{}\n", core + 8))
        }
    };
    places(&Vec::from_iter(allowed), read)
}

fn free(_cpu: usize) -> Option<File> {
    File::open(env!("CARGO_MANIFEST_DIR")).ok()
}

fn seats(placement: &Placement) -> Vec<Vec<usize>> {
    let seats = (0..).map_while(|thread| placement.seat(thread));
    seats.map(<[usize]>::to_vec).collect()
}

#[test]
fn a_pool_that_has_the_machine_is_pinned_by_node_and_core() {
    let placement = Placement::plan(16, &two_sockets(0..16), 16, free);
    let order = [0, 8, 1, 9, 2, 10, 3, 11, 4, 12, 5, 13, 6, 14, 7, 15];
    assert_eq!(seats(&placement), order.map(|cpu| vec![cpu]));
    assert_eq!(placement.nodes, 2);

    let masked = Placement::plan(3, &two_sockets([5, 6, 13]), 3, free);
    assert_eq!(seats(&masked), [[5], [13], [6]]);
    assert_eq!(masked.nodes, 1);
}

#[test]
fn a_pool_that_shares_the_machine_is_only_held_to_nodes() {
    let first_node = vec![0, 8, 1, 9, 2, 10, 3, 11];
    let second_node = vec![4, 12, 5, 13, 6, 14, 7, 15];
    let halves = |each| {
        [
            vec![first_node.clone(); each],
            vec![second_node.clone(); each],
        ]
        .concat()
    };
    let machine = two_sockets(0..16);
    assert_eq!(seats(&Placement::plan(8, &machine, 16, free)), halves(4));
    let one_is_taken = |cpu| if cpu == 5 { None } else { free(cpu) };
    assert_eq!(
        seats(&Placement::plan(16, &machine, 16, one_is_taken)),
        halves(8)
    );
}

#[test]
fn threads_are_left_alone_where_holding_them_could_pile_them_up() {
    let machine = two_sockets(0..16);
    let one_node = two_sockets(0..4);
    let cases = [
        (
            "a quota below the mask",
            Placement::plan(12, &machine, 12, free),
        ),
        (
            "more threads than the quota",
            Placement::plan(16, &machine, 4, free),
        ),
        ("a small pool", Placement::plan(4, &machine, 16, free)),
        (
            "more threads than CPUs",
            Placement::plan(5, &one_node, 4, free),
        ),
        ("part of one node", Placement::plan(3, &one_node, 4, free)),
        ("another pool", Placement::plan(4, &one_node, 4, |_| None)),
        ("an unknown mask", Placement::plan(4, &[], 4, free)),
    ];
    for (case, placement) in cases {
        assert_eq!(placement.seat(0), None, "{case}");
    }
}

#[test]
fn a_machine_that_does_not_describe_itself_is_one_node() {
    for text in [None, Some("x-")] {
        let machine = places(&[2, 0], |_| text.map(str::to_owned));
        assert_eq!(seats(&Placement::plan(2, &machine, 2, free)), [[0], [2]]);
    }
}

#[test]
fn cpus_are_free_again_once_their_pool_has_gone() {
    let folders = ["src", "examples"].map(|name| Path::new(env!("CARGO_MANIFEST_DIR")).join(name));
    let plan = || Placement::plan(2, &two_sockets(0..2), 2, |cpu| lock(&folders[cpu]));
    let first = plan();
    assert!(first.seat(0).is_some() && plan().seat(0).is_none());
    drop(first);
    assert!(plan().seat(0).is_some());
}

#[cfg(target_os = "linux")]
#[test]
fn a_worker_is_pinned_and_its_caller_is_not() {
    let allowed = affinity::allowed();
    let cpu = allowed[allowed.len() - 1];
    let machine = [0, 1].map(|node| Place {
        node,
        core: cpu,
        cpu,
    });
    let pool = Pool::placed(2, Placement::plan(2, &machine, 2, free)).unwrap();
    // On several nodes, each share is written by its owner, even if that one is asleep.
    for _ in 0..20 {
        let seen = Mutex::new(Vec::new());
        pool.run_shares(10, |share, _| {
            seen.lock()
                .unwrap()
                .push((share.start, affinity::allowed()));
        });
        let mut seen = seen.into_inner().unwrap();
        seen.sort();
        assert_eq!(seen, [(0, allowed.clone()), (5, vec![cpu])]);
    }
}

#[test]
fn a_thread_steals_only_after_its_own_share_and_from_the_far_end() {
    let shares = Shares::new(3);
    shares.deal(7);
    let claims = std::iter::from_fn(|| shares.claim_own(1).or_else(|| shares.steal(1, 7)));
    let order: Vec<_> = claims.map(|claim| claim.task).collect();
    assert_eq!(order, [3, 4, 6, 5, 2, 1, 0]);
}

#[test]
fn each_thread_starts_on_the_same_tasks_in_every_loop() {
    const THREADS: usize = 4;
    let pool = Pool::new(THREADS).unwrap();
    let all_started = Barrier::new(THREADS);
    for _ in 0..20 {
        pool.run(THREADS, |task, _| {
            all_started.wait();
            if task > 0 {
                let name = format!("kernels-{task}");
                assert_eq!(std::thread::current().name(), Some(&*name));
            }
        });
    }
}

#[test]
fn every_task_runs_once_in_loops_of_any_size() {
    let pool = Pool::new(5).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut runs = vec![0; random.usize(0..40)];
        pool.for_each("test", &mut runs, |_| 1, |_, count| *count += 1);
        assert!(runs.iter().all(|&count| count == 1));
        let shares = (0..5).flat_map(|thread| share_of(thread, 5, runs.len()));
        assert!(shares.eq(0..runs.len()));
    }
}
