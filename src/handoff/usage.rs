//! What each attempt at a handoff has used of a model, and the `usage.N` headers that record it.

use std::iter::Sum;
use std::ops::Add;
use std::{fmt, iter};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::message::stamp;
use super::{Handoff, RoleName};

const HEADER_PREFIX: &str = "usage.";
/// Past this many headers the oldest two are merged, so that endless retries cannot fill a handoff.
const MAX_HEADERS: usize = 100;

/// An amount of money, counted in millionths so that sums are exact.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(from = "f64", into = "f64")]
pub struct Dollars(u64);

impl From<f64> for Dollars {
    fn from(dollars: f64) -> Self {
        // The cast saturates, and gives 0 for what is negative or not a number.
        Self((dollars * 1e6).round() as u64)
    }
}

impl From<Dollars> for f64 {
    fn from(Dollars(millionths): Dollars) -> Self {
        millionths as f64 / 1e6
    }
}

impl fmt::Display for Dollars {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = if (1..10_000).contains(&self.0) { 4 } else { 2 };
        write!(f, "${:.digits$}", f64::from(*self))
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// This includes the tokens that were read from a cache, or written to one.
    pub input_tokens: u64,
    pub output_tokens: u64,
    /// `None` if the program does not report it.
    pub cost_usd: Option<Dollars>,
}

impl Usage {
    pub fn tokens(self) -> u64 {
        self.input_tokens.saturating_add(self.output_tokens)
    }

    pub fn is_zero(self) -> bool {
        self.tokens() == 0 && self.cost_usd.unwrap_or_default() == Dollars(0)
    }

    /// Divides this among the `count` items of a batch. The parts add up to the whole.
    pub fn split(self, count: usize) -> impl Iterator<Item = Self> {
        let count = count as u64;
        (0..count).map(move |index| {
            let part = |whole: u64| whole / count + u64::from(index < whole % count);
            Self {
                input_tokens: part(self.input_tokens),
                output_tokens: part(self.output_tokens),
                cost_usd: self.cost_usd.map(|Dollars(whole)| Dollars(part(whole))),
            }
        })
    }
}

impl Add for Usage {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        let costs = self.cost_usd.into_iter().chain(other.cost_usd);
        Self {
            input_tokens: self.input_tokens.saturating_add(other.input_tokens),
            output_tokens: self.output_tokens.saturating_add(other.output_tokens),
            cost_usd: costs.reduce(|one, other| Dollars(one.0.saturating_add(other.0))),
        }
    }
}

impl Sum for Usage {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), Add::add)
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} tokens in, {} out", self.input_tokens, self.output_tokens)?;
        self.cost_usd.map_or(Ok(()), |cost| write!(f, ", {cost}"))
    }
}

/// What one attempt has used. Its time and its role identify it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AttemptUsage {
    pub ended_at: Timestamp,
    pub role: RoleName,
    pub usage: Usage,
}

impl AttemptUsage {
    /// Returns the part of this that falls to each of the mail `ids`.
    pub fn shares<'a>(&'a self, ids: &'a [String]) -> impl Iterator<Item = (&'a String, Self)> {
        iter::zip(ids, self.usage.split(ids.len()).map(|usage| Self { usage, ..self.clone() }))
    }

    /// Returns what tells this attempt from any other, as exactly as a header records it.
    pub fn key(&self) -> (String, RoleName) {
        (stamp(self.ended_at), self.role.clone())
    }

    fn render(&self) -> String {
        let Usage { input_tokens, output_tokens, cost_usd } = self.usage;
        let cost = cost_usd.map(|cost| format!(" cost_usd={}", f64::from(cost))).unwrap_or_default();
        format!(
            "{} {} input_tokens={input_tokens} output_tokens={output_tokens}{cost}",
            stamp(self.ended_at),
            self.role
        )
    }

    fn parse(value: &str) -> Option<Self> {
        let mut words = value.split_whitespace();
        let field = |name: &str| value.split_whitespace().find_map(|word| word.strip_prefix(name)?.strip_prefix('='));
        let usage = Usage {
            input_tokens: field("input_tokens")?.parse().ok()?,
            output_tokens: field("output_tokens")?.parse().ok()?,
            cost_usd: field("cost_usd").and_then(|cost| cost.parse::<f64>().ok()).map(Dollars::from),
        };
        Some(Self { ended_at: words.next()?.parse().ok()?, role: words.next()?.parse().ok()?, usage })
    }
}

impl Handoff {
    /// Returns what each attempt has used, oldest first. `retry` does not clear this.
    pub fn usage(&self) -> Vec<AttemptUsage> {
        let headers = self.headers.iter().filter(|(name, _)| name.starts_with(HEADER_PREFIX));
        headers.filter_map(|(_, value)| AttemptUsage::parse(value)).collect()
    }

    /// Records an attempt's usage, unless it is there already.
    pub fn add_usage(&mut self, new: &AttemptUsage) {
        let mut all = self.usage();
        if all.iter().any(|known| known.key() == new.key()) {
            return;
        }
        all.push(new.clone());
        if all.len() > MAX_HEADERS {
            let oldest = all.remove(0);
            all[0].usage = all[0].usage + oldest.usage;
        }
        self.set_usage(&all);
    }

    pub(super) fn set_usage(&mut self, all: &[AttemptUsage]) {
        self.headers.retain(|(name, _)| !name.starts_with(HEADER_PREFIX));
        let numbered = iter::zip(1..=MAX_HEADERS, all);
        self.headers.extend(numbered.map(|(number, usage)| (format!("{HEADER_PREFIX}{number}"), usage.render())));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const USED: Usage = Usage { input_tokens: 1000, output_tokens: 50, cost_usd: Some(Dollars(100_000)) };

    #[test]
    fn the_shares_of_a_batch_add_up() {
        for count in 1..20 {
            assert_eq!(USED.split(count).sum::<Usage>(), USED);
        }
    }

    #[test]
    fn each_attempt_is_counted_once_however_many_there_are() {
        let mut mail = Handoff::parse(b"id: a\nfrom: b\ntype: note\n\n").unwrap();
        for second in 0..300 {
            let ended_at = Timestamp::new(second, 123_456_789).unwrap();
            let attempt = AttemptUsage { ended_at, role: "QA".parse().unwrap(), usage: USED };
            mail.add_usage(&attempt);
            mail = Handoff::parse(&mail.render()).unwrap();
            mail.add_usage(&attempt);
        }
        assert_eq!(mail.usage().len(), MAX_HEADERS);
        let total: Usage = mail.usage().iter().map(|attempt| attempt.usage).sum();
        assert_eq!(total.to_string(), "300000 tokens in, 15000 out, $30.00");
    }
}
