//! The runner of the tests of generated cases.

use std::cell::RefCell;
use std::collections::BTreeMap;

use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestError, TestRunner, contextualize_config};

pub type CheckResult = Result<(), String>;

macro_rules! ensure {
    ($condition:expr, $($why:tt)+) => {
        if let false = $condition {
            return Err(format!($($why)+));
        }
    };
}

pub(crate) use ensure;

/// How often a model skipped a check (an exemption), or reached a state that a rule is about.
#[derive(Default)]
pub struct Counters(RefCell<BTreeMap<(&'static str, &'static str), u64>>);

impl Counters {
    /// Returns `applies`, and counts the exemption `name` if that is true. Call it only where a check
    /// is about to fail or to be relaxed.
    pub fn exempt_if(&self, applies: bool, name: &'static str) -> bool {
        if applies {
            self.increment("exempt", name);
        }
        applies
    }

    pub fn record_coverage(&self, name: &'static str) {
        self.increment("covered", name);
    }

    fn increment(&self, category: &'static str, name: &'static str) {
        *self.0.borrow_mut().entry((category, name)).or_default() += 1;
    }
}

/// Checks `case_count` cases from a fixed seed, and prints the totals of their [`Counters`].
/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` override the count and the seed.
#[track_caller]
pub fn check_cases<S: Strategy>(
    case_count: u32,
    strategy: S,
    check: impl Fn(&S::Value, &Counters) -> CheckResult,
) {
    let config = contextualize_config(ProptestConfig {
        cases: case_count,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    });
    let mut summary = format!("{} cases, seed {:?}", config.cases, config.rng_seed);
    let totals = RefCell::new(BTreeMap::<_, (u64, u64)>::new());
    let result = TestRunner::new(config).run(&strategy, |case| {
        let counters = Counters::default();
        check(&case, &counters).map_err(TestCaseError::fail)?;
        let mut totals = totals.borrow_mut();
        for (key, count) in counters.0.take() {
            let (case_total, total) = totals.entry(key).or_default();
            *case_total += 1;
            *total += count;
        }
        Ok(())
    });
    match result {
        Ok(()) => {}
        Err(TestError::Fail(reason, case)) => panic!("{reason}\n{summary}; minimal case: {case:?}"),
        Err(error) => panic!("{error}"),
    }
    for ((category, name), (case_total, total)) in totals.take() {
        summary += &format!("\n  {category}: {name}: {total} times in {case_total} cases");
    }
    println!("{summary}");
}

/// Combines the results of named guarantees into one that lists each violation.
pub fn combine_results<const N: usize>(check_results: [(&str, CheckResult); N]) -> CheckResult {
    let violations: Vec<_> = check_results
        .into_iter()
        .filter_map(|(name, check_result)| Some(format!("{name}: {}", check_result.err()?)))
        .collect();
    if violations.is_empty() { Ok(()) } else { Err(violations.join("\n")) }
}

/// Prints the events of a failed run, if `PINLOOP_JOURNAL` is set.
pub fn print_events_on_failure(check_result: &CheckResult, events: &[impl std::fmt::Debug]) {
    if let Err(violation) = check_result
        && std::env::var_os("PINLOOP_JOURNAL").is_some()
    {
        for (index, event) in events.iter().enumerate() {
            println!("{index}: {event:?}");
        }
        println!("{violation}\n");
    }
}
