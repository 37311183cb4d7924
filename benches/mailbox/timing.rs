//! Taking samples, and printing them as rows of a Markdown table.

use std::time::{Duration, Instant};

pub fn timed(act: impl FnOnce()) -> Duration {
    let start = Instant::now();
    act();
    start.elapsed()
}

/// In milliseconds, sorted.
pub struct Samples(Vec<f64>);

impl Samples {
    /// Takes the measures in turn, so that a disk that speeds up or slows down does so for all.
    pub fn interleaved<const N: usize>(count: usize, measures: [&dyn Fn() -> Duration; N]) -> [Self; N] {
        const IN_A_ROW: usize = 20;
        Self::in_turns(count, IN_A_ROW.min(count), measures)
    }

    /// As `interleaved`, with one sample at each turn.
    pub fn alternating<const N: usize>(count: usize, measures: [&dyn Fn() -> Duration; N]) -> [Self; N] {
        Self::in_turns(count, 1, measures)
    }

    fn in_turns<const N: usize>(count: usize, in_a_row: usize, measures: [&dyn Fn() -> Duration; N]) -> [Self; N] {
        let mut all = [(); N].map(|()| Vec::new());
        while all[0].len() < count {
            for (samples, measure) in all.iter_mut().zip(measures) {
                samples.extend((0..in_a_row).map(|_| measure().as_secs_f64() * 1e3));
            }
        }
        all.iter_mut().for_each(|samples| samples.sort_by(f64::total_cmp));
        all.map(Self)
    }

    pub fn median(&self) -> f64 {
        self.0[self.0.len() / 2]
    }

    fn p99(&self) -> f64 {
        self.0[self.0.len() * 99 / 100]
    }
}

/// Each row is compared with the first.
pub fn print_table<const N: usize>(names: [&str; N], rows: &[Samples; N]) {
    println!("\n| Measure | Median | 99th percentile | Against the first |\n|---|--:|--:|--:|");
    for (name, row) in names.iter().zip(rows) {
        let ratio = row.median() / rows[0].median();
        println!("| {name} | {:.2} ms | {:.2} ms | {ratio:.2} |", row.median(), row.p99());
    }
}
