//! Tells the problems that only follow from a failure, so that alerts and `report` can name the cause alone.

use std::collections::HashSet;
use std::io;

use super::{Problem, ProblemKind};
use crate::handoff::{Failure, Report};
use crate::queue::Swarm;
use crate::queue::lines::{Id, Lines};

/// Returns the words for the failure that has kept mail from starting, if `report` is of such mail.
pub fn stopped_by(report: &Report) -> Option<&String> {
    if report.failure == Failure::NotStarted { report.problems.last() } else { None }
}

#[derive(Default)]
pub struct Causes {
    /// The mail whose line has one of the failures in it, or was to come after such a line.
    affected: HashSet<Id>,
}

impl Causes {
    pub fn among(swarm: &Swarm, problems: &[Problem]) -> io::Result<Self> {
        let mail = problems.iter().filter_map(|problem| problem.mail.as_ref());
        let followed: Vec<&String> = mail.flat_map(|mail| &mail.follows).collect();
        if followed.is_empty() {
            return Ok(Self::default());
        }
        let failures = problems.iter().filter(|problem| problem.kind == ProblemKind::FailedWork);
        let causes = failures.filter_map(|problem| problem.mail.as_ref()).filter(|mail| mail.follows.is_empty());
        let lines = Lines::of(swarm, &followed)?;
        let affected = lines.reachable(causes.map(|mail| &mail.id), |it| it.mail.parents.iter().chain(&it.waiters));
        Ok(Self { affected: affected.into_iter().map(|mail| mail.id.clone()).collect() })
    }

    /// Whether `problem` is the notice of a failure that is a problem too, or is mail that such a failure has stopped.
    pub fn explain(&self, problem: &Problem) -> bool {
        problem.mail.iter().flat_map(|mail| &mail.follows).any(|id| self.affected.contains(id.as_str()))
    }
}
