//! Every kernel against the reference, on every instruction set that this CPU has. Two portable
//! types with AVX-512's width run its tile shapes and its bf16 pairs on every x86 CPU.

mod attention;
mod integers;
mod linear;
mod subject;
mod threads;

use self::subject::{Subject, integer_subjects, subjects};
use super::pool::Pool;
use super::{Cpu, InstructionSet};
use crate::DType;
use crate::self_test::{self, Depth};

fn check_every_operation(subjects: Vec<Subject>) {
    for Subject { backend, .. } in subjects {
        let description = backend.describe();
        for (name, outcome) in self_test::run(&[backend], Depth::Thorough, &[]) {
            assert_eq!(outcome, Ok(()), "{description}: {name}");
        }
    }
}

#[test]
fn every_operation_matches_the_reference_in_f32() {
    check_every_operation(subjects(DType::F32, 2));
}

#[test]
fn every_operation_matches_the_reference_in_bf16() {
    check_every_operation(subjects(DType::Bf16, 2));
}

#[test]
fn every_operation_matches_the_reference_in_f16() {
    check_every_operation(subjects(DType::F16, 2));
}

#[test]
fn every_operation_matches_the_reference_in_integers() {
    check_every_operation(integer_subjects(2));
}

#[test]
fn every_operation_matches_the_reference_when_it_is_cut_for_many_threads() {
    let backend = Cpu::new(InstructionSet::available()[0], 24)
        .unwrap()
        .backend(DType::F32);
    check_every_operation(vec![Subject {
        backend,
        pairs: false,
    }]);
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
