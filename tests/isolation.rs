//! Isolated, Bounded, Reclaimed and Live, as properties of a generated gateway.
//!
//! A [`case`] describes clients, how they read and what they send. The [`server`] has no code for
//! slow clients. [`peers`] simulates the clients and upstreams, and both record [`events`]. The
//! [`model`] replays those against the flow-control rules, which [`queue`] states for one queue.

mod common;

mod isolation {
    pub mod case;
    pub mod events;
    pub mod metamorphic;
    pub mod model;
    pub mod peers;
    pub mod queue;
    pub mod server;
}

use common::cases::check_cases;
use isolation::{case, metamorphic, model, peers};

#[test]
fn pauses_and_losses_follow_the_flow_control_rules() {
    check_cases(400, case::generate_case(), |case, counters| {
        model::check_run(case, &peers::run_case(case).events, counters)
    });
}

#[test]
fn many_direct_senders_follow_the_flow_control_rules() {
    check_cases(100, case::generate_fan_in_case(), |case, counters| {
        model::check_run(case, &peers::run_case(case).events, counters)
    });
}

#[test]
fn heartbeats_do_not_change_what_a_client_receives() {
    check_cases(100, case::generate_determinate_case(), |case, _| {
        metamorphic::compare_runs(case, &case::Case { has_heartbeats: true, ..case.clone() })
    });
}

#[test]
fn unrelated_messages_do_not_change_what_a_client_receives() {
    check_cases(100, case::generate_determinate_case(), |case, _| {
        metamorphic::compare_runs(case, &case.with_unrelated_clients())
    });
}
