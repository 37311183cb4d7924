//! The clock, which is passed to whatever needs the time, so that a test can skip ahead.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use jiff::Timestamp;
use parking_lot::Mutex;

#[derive(Clone, Debug, Default)]
pub struct Clock {
    /// How far a test has moved the clock ahead of the real one.
    skipped: Option<Arc<Mutex<Duration>>>,
}

impl Clock {
    pub fn system() -> Self {
        Self::default()
    }

    /// A clock whose `sleep` advances the time and returns at once.
    #[cfg(test)]
    pub fn for_test() -> Self {
        Self { skipped: Some(Arc::default()) }
    }

    fn skipped(&self) -> Duration {
        self.skipped.as_ref().map_or(Duration::ZERO, |skipped| *skipped.lock())
    }

    /// Returns the wall-clock time, for timestamp headers. It can go backwards if the system clock is adjusted.
    pub fn now(&self) -> Timestamp {
        Timestamp::try_from(self.file_time()).unwrap_or_default()
    }

    /// The wall-clock time, for comparing with the modification times of files.
    pub fn file_time(&self) -> SystemTime {
        SystemTime::now() + self.skipped()
    }

    /// The monotonic time, for measuring durations. It stands still while the machine is asleep.
    pub fn instant(&self) -> Instant {
        Instant::now() + self.skipped()
    }

    pub fn since(&self, start: Instant) -> Duration {
        self.instant().saturating_duration_since(start)
    }

    /// Returns the absolute difference between `time` and now, so that a future mtime does not look fresh for ever.
    pub fn age_of(&self, time: SystemTime) -> Duration {
        self.file_time().duration_since(time).unwrap_or_else(|ahead| ahead.duration())
    }

    pub fn sleep(&self, span: Duration) {
        match &self.skipped {
            Some(skipped) => *skipped.lock() += span,
            None => std::thread::sleep(span),
        }
    }

    /// Sleeps before a retry, for a quarter of the time since `start`: at least 100 microseconds, at most `longest`.
    pub fn back_off(&self, start: Instant, longest: Duration) {
        self.sleep((self.since(start) / 4).clamp(Duration::from_micros(100), longest));
    }
}
