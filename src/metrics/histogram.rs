//! A histogram of durations, such as the length of a loop's turns.

use std::time::Duration;

use super::Counter;

/// The upper bounds of all buckets but the last, in microseconds.
const BOUNDS: [u64; 12] =
    [10, 50, 100, 500, 1000, 5000, 10_000, 50_000, 100_000, 500_000, 1_000_000, 5_000_000];

/// Durations since the start, counted in buckets from 10 µs to 5 s.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Histogram {
    /// Rising bounds, each with the number of durations up to and including it.
    pub buckets: Vec<(Duration, u64)>,
    /// The number of all durations.
    pub count: u64,
    /// Their sum.
    pub sum: Duration,
}

/// One thread's part of a histogram.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Recorder {
    sum: Counter,
    counts: [Counter; BOUNDS.len() + 1],
}

impl Recorder {
    #[inline]
    pub fn record(&self, span: Duration) {
        let nanos = span.as_nanos() as u64;
        self.counts[BOUNDS.iter().take_while(|&&bound| nanos > 1000 * bound).count()].add(1);
        self.sum.add_time(span);
    }
}

impl Histogram {
    pub(crate) fn of<'a>(parts: impl Iterator<Item = &'a Recorder> + Clone) -> Self {
        let mut count = 0;
        let mut up_to = |bucket: usize| {
            count += parts.clone().map(|part| part.counts[bucket].get()).sum::<u64>();
            count
        };
        let bounds = BOUNDS.map(Duration::from_micros).into_iter().enumerate();
        let buckets = bounds.map(|(bucket, bound)| (bound, up_to(bucket))).collect();
        Self { buckets, count: up_to(BOUNDS.len()), sum: parts.map(|part| part.sum.time()).sum() }
    }
}
