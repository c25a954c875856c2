//! Every kernel against the reference, on every instruction set that this CPU has. Two portable
//! types with AVX-512's width run its tile shapes and its bf16 pairs everywhere.

mod attention;
mod linear;
mod subject;
mod threads;

use self::subject::{Subject, every_subject, subjects};
use super::pool::Pool;
use crate::DType;
use crate::self_test::{self, Depth};

#[test]
fn every_operation_matches_the_reference() {
    for Subject { backend, .. } in every_subject() {
        for (name, outcome) in self_test::run(&[backend], Depth::Thorough, &[]) {
            assert_eq!(outcome, Ok(()), "{name}");
        }
    }
}

#[test]
fn every_operation_matches_the_reference_when_it_is_cut_for_many_threads() {
    for Subject { backend, .. } in subjects(DType::F32, 24) {
        for (name, outcome) in self_test::run(&[backend], Depth::Thorough, &[]) {
            assert_eq!(outcome, Ok(()), "{name}");
        }
    }
}

#[test]
fn a_panic_in_a_task_reaches_the_caller_and_the_pool_goes_on() {
    let pool = Pool::new(3).unwrap();
    let failed = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        pool.run(9, |task, _| assert_ne!(task, 4))
    }));
    assert!(failed.is_err());
    let done = std::sync::Mutex::new(Vec::new());
    pool.run(100, |task, _| done.lock().unwrap().push(task));
    let mut done = done.into_inner().unwrap();
    done.sort_unstable();
    assert_eq!(done, (0..100).collect::<Vec<_>>());
}
