//! Statistics, and the Markdown tables.

use crate::rows::Row;

pub const TABLE_HEADER: &str =
    "| Row | Work | Metric | pinloop | Others: value, ratio (quartiles) |\n|---|---|---|--:|---|";

#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    /// Operations per second of the server's CPU time. For every other metric, lower is better.
    Throughput,
    CpuTime,
    WallTime,
    /// The growth of the resident size, for each operation.
    Memory,
    PeakMemory,
    LatencyP50,
    LatencyP99,
}

/// The values of one slice, in seconds and bytes.
pub type Sample = Vec<(Metric, f64)>;

/// What a contender produced in a row.
pub enum Outcome {
    /// One sample for each round.
    Measured(Vec<Sample>),
    /// It could not be started.
    Skipped,
    /// It replied wrongly, stalled or exited.
    Failed,
}

impl Metric {
    fn get_label(self) -> &'static str {
        match self {
            Self::Throughput => "per CPU-second",
            Self::CpuTime => "CPU time",
            Self::WallTime => "wall time",
            Self::Memory => "memory",
            Self::PeakMemory => "peak memory",
            Self::LatencyP50 => "p50",
            Self::LatencyP99 => "p99",
        }
    }

    /// Formats `value` with three significant digits and a unit.
    fn format_value(self, value: f64) -> String {
        let (mut value, units) = match self {
            Self::Throughput => (value, ["", " k", " M", " G"]),
            Self::Memory | Self::PeakMemory => (value, [" B", " kB", " MB", " GB"]),
            _ => (value * 1e9, [" ns", " µs", " ms", " s"]),
        };
        let mut index = 0;
        while value >= 999.5 && index + 1 < units.len() {
            value /= 1e3;
            index += 1;
        }
        let precision = usize::from(value < 99.95) + usize::from(value < 9.995);
        format!("{value:.precision$}{}", units[index])
    }

    /// Returns this metric's value in each round, or the text to show in their place.
    fn select_values(self, outcome: &Outcome) -> Result<Vec<f64>, &'static str> {
        match outcome {
            Outcome::Measured(samples) => {
                let entries = samples.iter().flatten().filter(|(metric, _)| *metric == self);
                Ok(entries.map(|(_, value)| *value).collect())
            }
            Outcome::Skipped => Err("skipped"),
            Outcome::Failed => Err("failed"),
        }
    }

    /// Formats the median and quartiles of how many times better `subject` is in each round.
    fn format_ratio(self, subject: &[f64], other: &[f64]) -> String {
        let divide = |(subject, other): (&f64, &f64)| match self {
            Self::Throughput => subject / other,
            _ => other / subject,
        };
        let ratios: Vec<f64> = subject.iter().zip(other).map(divide).collect();
        let [low, median, high] = [0.25, 0.5, 0.75].map(|rank| compute_quantile(&ratios, rank));
        let emphasis = if high < 1.0 && median < 0.97 { "**" } else { "" };
        format!("{emphasis}{median:.2}x{emphasis} ({low:.2}–{high:.2})")
    }
}

/// Interpolates between the two nearest of `values`, which must not be empty.
pub fn compute_quantile(values: &[f64], rank: f64) -> f64 {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let position = (sorted.len() - 1) as f64 * rank;
    let below = sorted[position.floor() as usize];
    below + (sorted[position.ceil() as usize] - below) * position.fract()
}

/// Prints a line for each metric of `row`. The first of `outcomes` is pinloop's.
pub fn print_row(row: &Row, outcomes: &[(&str, Outcome)]) {
    let mut title = format!("`{}` | {}", row.name, row.description);
    for metric in row.metrics {
        let format_median = |values: &Result<Vec<f64>, &str>| match values {
            Ok(values) => metric.format_value(compute_quantile(values, 0.5)),
            Err(text) => text.to_string(),
        };
        let subject = metric.select_values(&outcomes[0].1);
        let mut others = Vec::new();
        for (name, outcome) in &outcomes[1..] {
            let values = metric.select_values(outcome);
            let mut text = format!("{name} {}", format_median(&values));
            if let (Ok(subject), Ok(values)) = (&subject, &values) {
                text += &format!(", {}", metric.format_ratio(subject, values));
            }
            others.push(text);
        }
        let label = metric.get_label();
        println!("| {title} | {label} | {} | {} |", format_median(&subject), others.join("; "));
        title = "|".into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_paired_by_round() {
        let (subject, other) = ([1.0, 10.0, 100.0], [4.0, 10.0, 200.0]);
        assert_eq!(Metric::CpuTime.format_ratio(&subject, &other), "2.00x (1.50–3.00)");
        assert_eq!(Metric::Throughput.format_ratio(&subject, &other), "**0.50x** (0.38–0.75)");
    }

    #[test]
    fn values_have_three_significant_digits() {
        assert_eq!(Metric::Throughput.format_value(999_600.0), "1.00 M");
        assert_eq!(Metric::CpuTime.format_value(38.46e-9), "38.5 ns");
        assert_eq!(Metric::Memory.format_value(585.2), "585 B");
    }
}
