//! A problem is something that `status`, `doctor` and alerts tell the person.

use std::collections::HashMap;
use std::io;

use serde::Serialize;

use crate::handoff::RoleName;
use crate::queue::Mailbox;
use crate::sys::text::printable;

/// The advice shown for every problem that `doctor --repair` can fix.
pub(super) const REPAIR: &str = "run `handoff-fs doctor --repair`";

/// The category of a problem. Problems are listed in the order of these variants.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProblemKind {
    /// A fault of the daemon, the relay, the settings or a worktree, or of several roles together.
    #[default]
    Swarm,
    /// A mailbox cannot be read, so its other problems may be missing from the list.
    Unreadable,
    /// A recipient has no copy of a handoff that was sent.
    MissingCopy,
    /// A role's agent or work is held up.
    Stalled,
    /// A file in a mailbox is damaged, stray, repeated or left over.
    BadFile,
    MailForHuman,
    Unsent,
    FailedWork,
    /// Only alerts tell of this.
    LineEnded,
}

#[derive(Clone, Debug, Default)]
pub struct Problem {
    pub kind: ProblemKind,
    /// The role that has the problem, or `None` if it concerns the whole swarm.
    pub role: Option<RoleName>,
    /// The full description that `doctor` prints, including the role.
    pub text: String,
    pub cure: String,
    /// The short description that `status` and alerts show, without the role.
    pub summary: String,
    /// Whether `doctor --repair` cures the problem.
    pub is_repairable: bool,
    /// A stable id for the problem, for when its summary contains an age or a count that keeps changing.
    id: Option<String>,
    /// A grouping key: `status` prints one line for all the problems that have the same key.
    pub(super) group: Option<String>,
    /// Whether it is one event for all the roles that have it, so that it raises one alert.
    is_shared: bool,
    /// The work that has failed, or the mail that waits for the person.
    pub mail: Option<ProblemMail>,
}

#[derive(Clone, Debug, Serialize)]
pub struct ProblemMail {
    pub id: String,
    /// The name of the task that it is, or is about.
    pub subject: Option<String>,
    /// Why it has failed, or what it says.
    pub text: String,
    #[serde(skip)]
    pub is_notice: bool,
    /// The mail whose failure this follows from: what a notice is about, or what it was to come after.
    #[serde(skip)]
    pub follows: Vec<String>,
}

impl Problem {
    /// Builds a problem from a description and a suggested fix. The summary joins the two.
    pub(super) fn new(kind: ProblemKind, role: Option<&RoleName>, text: &str, cure: &str) -> Self {
        let summary = format!("{text}; {cure}");
        Self { kind, role: role.cloned(), text: with_role(role, text), cure: cure.into(), summary, ..Self::default() }
    }

    pub(super) fn of_swarm(text: &str, cure: &str) -> Self {
        Self::new(ProblemKind::Swarm, None, text, cure)
    }

    pub(super) fn stalled(role: &RoleName, text: &str, cure: &str) -> Self {
        Self::new(ProblemKind::Stalled, Some(role), text, cure)
    }

    /// Builds a problem of a whole mailbox. It is listed under the first role, and its text names all the roles.
    pub(super) fn of_mailbox(kind: ProblemKind, mailbox: &Mailbox, text: &str, cure: &str) -> Self {
        let names = &mailbox.roles().names;
        Self { text: format!("{}: {text}", RoleName::join(names, ", ")), ..Self::new(kind, names.first(), text, cure) }
    }

    /// Returns a copy of the problem for each role of `mailbox`.
    pub(super) fn for_each_role(&self, mailbox: &Mailbox) -> Vec<Self> {
        mailbox.roles().names.iter().map(|role| Self { role: Some(role.clone()), ..self.clone() }).collect()
    }

    pub(super) fn with_summary(self, summary: impl Into<String>) -> Self {
        Self { summary: summary.into(), ..self }
    }

    pub(super) fn with_id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    pub(super) fn with_mail(self, mail: ProblemMail) -> Self {
        Self { mail: Some(mail), ..self }
    }

    pub(super) fn shared(self) -> Self {
        Self { is_shared: true, ..self }
    }

    pub(super) fn repairable(self) -> Self {
        Self { is_repairable: true, ..self }
    }

    /// Returns the stable key by which alerts recognise this problem. Keys are saved, so a new format repeats alerts.
    pub fn key(&self) -> String {
        let prefix = match self.kind {
            ProblemKind::MailForHuman => "MailForHuman",
            ProblemKind::Unsent => "Unsent",
            ProblemKind::FailedWork => "FailedWork",
            ProblemKind::LineEnded => super::endings::KEY_PREFIX,
            _ => "Other",
        };
        let role = if self.is_shared { "" } else { self.role.as_ref().map_or("", RoleName::as_str) };
        format!("{prefix} {role} {}", self.id.as_ref().unwrap_or(&self.summary))
    }

    /// Returns the one-line form of the problem, as `status` prints it after the `!`.
    pub fn line(&self) -> String {
        printable(&with_role(self.role.as_ref(), &self.summary))
    }
}

fn with_role(role: Option<&RoleName>, text: &str) -> String {
    role.map_or(text.to_owned(), |role| format!("{role}: {text}"))
}

/// Adds the problem that `mailbox` cannot be read, unless `problems` already has it.
pub(super) fn report_unreadable(problems: &mut Vec<Problem>, mailbox: &Mailbox, error: &io::Error) {
    let text = format!("{} cannot be read: {error}", mailbox.path().display());
    let cure = "see that it and its folders are real directories, not links, and that you own them";
    let problem = Problem::of_mailbox(ProblemKind::Unreadable, mailbox, &text, cure);
    if !problems.iter().any(|known| known.kind == problem.kind && known.role == problem.role) {
        problems.extend(problem.with_summary(format!("its mailbox cannot be read: {error}")).for_each_role(mailbox));
    }
}

/// Groups `items` by `key`, and returns the first item and the size of each group, in their original order.
pub fn count_by_key<T>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> String) -> Vec<(T, usize)> {
    let mut groups = Vec::new();
    let mut positions = HashMap::new();
    for item in items {
        let position = *positions.entry(key(&item)).or_insert(groups.len());
        match groups.get_mut(position) {
            Some((_, count)) => *count += 1,
            None => groups.push((item, 1)),
        }
    }
    groups
}
