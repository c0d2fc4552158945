//! The guarantees of order and of termination, as properties of generated programs.
//!
//! A [`case`] is a set of actors, tiny limits, traffic and faults. Its [`actors`] record each event in
//! a [`journal`], and the [`model`] checks that, knowing nothing of how the runtime works.

mod common;

mod ordering {
    pub mod actors;
    pub mod case;
    pub mod history;
    pub mod journal;
    pub mod model;
    pub mod program;
    pub mod real;
    pub mod simulated;
    pub mod tasks;
    pub mod termination;
}

use common::cases::{check_cases, ensure};
use ordering::{case, model, real, simulated};
use proptest::prelude::*;

#[test]
fn simulated_runs_keep_every_guarantee() {
    check_cases(1000, case::generate_case(), |case, counters| {
        model::check_run(case, &simulated::run(case), counters)
    });
}

#[test]
fn a_seed_replays_exactly() {
    check_cases(100, case::generate_case(), |case, _| {
        ensure!(simulated::run(case) == simulated::run(case), "two runs of one seed differ");
        Ok(())
    });
}

#[test]
fn real_threads_and_sockets_keep_the_guarantees_of_order() {
    check_cases(100, case::generate_case().prop_map(real::adapt), |case, counters| {
        model::check_run(case, &real::run(case), counters)
    });
}
