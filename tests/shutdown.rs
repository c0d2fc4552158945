//! Drained, as a conservation property: if the report is clean, every accepted item reached its sink.
//!
//! A [`case`] is a [`pipeline`] of plain actors behind a [`server`], with work in flight when the
//! shutdown begins. [`peers`] runs it, and the [`model`] compares the result with the report.

mod common;

#[path = "../actors/src/relay.rs"]
#[allow(
    dead_code,
    reason = "compiled here so that this crate needs no dependency on `pinloop-actors`"
)]
mod relay;

mod shutdown {
    pub mod case;
    pub mod model;
    pub mod peers;
    pub mod pipeline;
    pub mod server;
}

use common::cases::check_cases;
use shutdown::{case, model, peers};

#[test]
fn report_is_clean_only_if_every_item_reached_its_sink() {
    check_cases(500, case::generate_case(), |case, counters| {
        model::check_run(case, &peers::run_case(case), counters)
    });
}
