//! Checks by counting that the kernels have enough tasks for a large machine.

#[path = "../examples/shares/stages.rs"]
mod stages;

use serde_json::Value;
use tapetum_kernels::cpu::{InstructionSet, LoopCount};

const LONGEST_SHARE: f64 = 1.0 / 45.0;
/// A loop that has this much of its stage's work must meet the limit by itself too.
const LARGE_LOOP: f64 = 0.02;

#[test]
fn the_longest_of_64_threads_has_at_most_a_45th_of_the_work() {
    let number = |object: &Value, field: &str| object[field].as_f64().unwrap();
    let mut faults = Vec::new();
    for set in InstructionSet::available() {
        let report = stages::report(set, 64).unwrap();
        println!("{report}");
        for (name, stage) in report["stages"].as_object().unwrap() {
            if number(stage, "longest_share") > LONGEST_SHARE {
                faults.push(format!("{} {name}: {}", set.name(), stage["longest_share"]));
            }
            for one in stage["loops"].as_array().unwrap() {
                let work = number(one, "calls") * number(one, "work");
                let is_large = work >= LARGE_LOOP * number(stage, "work");
                let is_uneven = is_large && number(one, "longest_share") > LONGEST_SHARE;
                if is_uneven || one["loop"] == LoopCount::UNCOSTED {
                    faults.push(format!("{} {name}: {one}", set.name()));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
