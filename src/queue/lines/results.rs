//! What blocked and deferred mail waits for, and what it is told once that has ended.

use std::collections::{BTreeMap, HashSet};
use std::io;

use super::state::{Evaluation, LineFailure, LineState};
use crate::handoff::{CommitRef, Failure, RemoteLine, Report, Results, keywords};
use crate::queue::mailbox::graph::{FileFacts, Node};
use crate::queue::mailbox::{CopyState, failed};
use crate::sys::text::{printable, printable_path, quoted, truncated};

/// The most characters of `Results::text`. Even if each has to be escaped, the stamps fit in a stored file.
const MAX_RESULTS_CHARS: usize = 64 << 10;
/// An outcome or an answer is cut short to leave room for the others, but to no less than this.
const MIN_ENTRY_CHARS: usize = 200;
const COMMIT_DIGITS: usize = 10;

/// What an entry of the results says, in the order in which entries are kept when there is no room for all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Importance {
    FailureOrAnswer,
    Success,
    Detail,
}

/// How the wait of blocked or deferred mail stands.
pub enum Wait<'a> {
    Continues,
    Over,
    /// This line, which its `after` names, has ended badly.
    InVain(&'a Node, LineFailure<'a>),
}

impl<'a> Evaluation<'a> {
    /// Returns the mail whose lines `copy` of `mail` waits for.
    pub fn awaited_by(
        &self,
        mail: &'a Node,
        copy: &'a FileFacts,
    ) -> Box<dyn DoubleEndedIterator<Item = &'a Node> + 'a> {
        let lines = self.lines;
        match copy.state {
            CopyState::Deferred => Box::new(lines.sent_for(mail, copy)),
            _ => Box::new(mail.mail.after.iter().filter_map(|id| lines.nodes.get(id))),
        }
    }

    /// Returns those of `awaited_by` whose lines are open.
    pub fn still_awaited_by(&mut self, mail: &'a Node, copy: &'a FileFacts) -> Vec<&'a Node> {
        self.awaited_by(mail, copy).filter(|awaited| self.state_for(copy, awaited).is_open()).collect()
    }

    fn state_for(&mut self, waiter: &FileFacts, awaited: &'a Node) -> LineState<'a> {
        if waiter.state == CopyState::Deferred { self.state_of_sent(awaited) } else { self.state(awaited) }
    }

    pub fn wait_of(&mut self, mail: &'a Node, copy: &'a FileFacts) -> Wait<'a> {
        let mut awaited = self.awaited_by(mail, copy);
        if copy.state == CopyState::Deferred {
            // The attempt that has deferred the task can still send for it, and has yet to save its work.
            let goes_on =
                self.lines.attempted.contains(&mail.id) || awaited.rev().any(|it| self.state_of_sent(it).is_open());
            return if goes_on { Wait::Continues } else { Wait::Over };
        }
        let mut wait = Wait::Over;
        for line in &mut awaited {
            match self.state(line) {
                LineState::EndedBadly(failure) => return Wait::InVain(line, failure),
                LineState::Open => wait = Wait::Continues,
                LineState::EndedWell => {}
            }
        }
        wait
    }

    /// Whether deferring `copy` of `task` would wait for anything, or show anything that the task has not been shown.
    pub fn has_news_for(&mut self, task: &'a Node, copy: &'a FileFacts) -> bool {
        let sent: Vec<&Node> = self.lines.sent_for(task, copy).collect();
        let is_new =
            |mail: &&Node| mail.copies().any(|its| !its.is_given && Some(&its.started_at) > copy.restarts.last());
        sent.iter().any(|mail| self.state_of_sent(mail).is_open())
            || self.lines.with_descendants(sent.iter().map(|mail| &mail.id)).iter().any(is_new)
    }

    /// Returns the first of `after` that could not end until mail with these `parents` had ended.
    pub fn wait_for_itself(&self, parents: &[impl AsRef<str>], after: &[impl AsRef<str>]) -> Option<&'a Node> {
        let lines = self.lines;
        let is_blocked =
            |id: &&_| lines.nodes.get(*id).is_some_and(|it| it.copies().any(|it| it.state == CopyState::Blocked));
        let held_up =
            lines.reachable(parents, |node| node.mail.parents.iter().chain(node.waiters.iter().filter(is_blocked)));
        held_up.into_iter().find(|node| after.iter().any(|id| id.as_ref() == &*node.id))
    }

    /// Returns the report for mail that cannot start, since the line of `awaited` has this `failure`.
    pub fn report_of_wait_in_vain(&self, awaited: &Node, failure: LineFailure) -> io::Result<Report> {
        let wait = format!("it was to come after {}", name_of(awaited));
        Ok(Report::new(Failure::NotStarted, vec![wait, self.describe(failure)?]))
    }

    /// Says what has failed, and why. For mail that never started, this is the failure that stopped it.
    pub fn describe(&self, LineFailure { mail, copy, .. }: LineFailure) -> io::Result<String> {
        let name = name_of(mail);
        let Some(copy) = copy else {
            let everyone = || self.lines.swarm.project.everyone().map(|role| role.name.as_str());
            let as_written =
                |name: &String| everyone().find(|it| it.to_lowercase() == *name).unwrap_or(name).to_owned();
            let role = mail.lacking().next().map(|name| format!(" to {}", as_written(name))).unwrap_or_default();
            let is_undelivered = mail.files.iter().any(|file| file.failure.is_some_and(Failure::is_send_failure));
            return Ok(format!(
                "{name}{role} {}",
                if is_undelivered { "was not delivered" } else { "has been deleted" }
            ));
        };
        if let Some(failure) = copy.remote_line.failure.clone().filter(|_| copy.state != CopyState::Failed) {
            return Ok(failure);
        }
        Ok(match self.report_of(copy)? {
            Some(mut report) if report.failure == Failure::NotStarted => report.problems.pop().unwrap_or_default(),
            report => format!("{name} failed at {}: {}", copy.role, report.map(|it| it.reason()).unwrap_or_default()),
        })
    }

    fn report_of(&self, copy: &FileFacts) -> io::Result<Option<Report>> {
        let Some(mailbox) = self.lines.swarm.mailbox(&copy.worktree) else { return Ok(None) };
        Ok(failed::read_failed_work(&mailbox.store, &copy.path)?.map(|work| work.report))
    }

    /// Returns what `copy` of `mail` is told now that its wait is over.
    pub fn results_for(&mut self, mail: &'a Node, copy: &'a FileFacts) -> io::Result<Results> {
        let lines = self.lines;
        let mut entries = Vec::new();
        let mut commits = Vec::new();
        let is_deferred = copy.state == CopyState::Deferred;
        // A task that has been retried starts afresh.
        let is_current = |it: &&Node| !is_deferred || Some(it.mail.created_at) >= copy.retried_at;
        for root in self.awaited_by(mail, copy).filter(is_current) {
            let (importance, ending) = match self.state_for(copy, root) {
                LineState::EndedBadly(failure) => {
                    (Importance::FailureOrAnswer, format!("ended badly: {}", self.describe(failure)?))
                }
                _ => {
                    commits.extend(self.commits(root));
                    (Importance::Success, "ended well".to_owned())
                }
            };
            entries.push((importance, printable(&format!("AWAITED: {} {ending}", name_of(root)))));
            for node in lines.with_descendants([&root.id]).into_iter().filter(|it| it.id == root.id || it.mail.is_work)
            {
                for copy in node.copies().filter(|copy| !copy.is_given) {
                    entries.push((Importance::Detail, self.outcome_line(node, copy)?));
                }
            }
        }
        let replies = mail.replies.iter().filter_map(|id| lines.nodes.get(id)).filter(|_| is_deferred);
        for answer in replies.filter(|reply| !reply.mail.is_notice).filter(is_current) {
            entries.extend(self.answer_text(answer)?.map(|text| (Importance::FailureOrAnswer, text)));
        }
        let mut seen = HashSet::new();
        // A `commit` header has only the start of an id.
        commits.retain(|commit| CommitRef::is_id(commit) && seen.insert(commit.get(..COMMIT_DIGITS).unwrap_or(commit)));
        Ok(Results { text: fit_entries(&entries), commits: commits.into_iter().map(str::to_owned).collect() })
    }

    /// Returns the result of a copy that is done, or the reason of one that has failed.
    fn detail_of(&self, copy: &FileFacts) -> io::Result<Option<String>> {
        Ok(match self.lines.swarm.mailbox(&copy.worktree) {
            Some(mailbox) if copy.state == CopyState::Done => {
                mailbox.store.read_headers(&copy.path)?.and_then(|it| it.result())
            }
            _ if copy.state == CopyState::Failed => self.report_of(copy)?.map(|report| report.reason()),
            _ => None,
        })
    }

    fn outcome_line(&self, mail: &Node, copy: &FileFacts) -> io::Result<String> {
        let detail = self.detail_of(copy)?.map(|detail| format!(": {detail}")).unwrap_or_default();
        Ok(printable(&format!("OUTCOME: {} {} {}{detail}", mail.id, copy.role, copy.state.public())))
    }

    /// The body is indented, so that none of its lines can pass for a keyword.
    fn answer_text(&self, answer: &Node) -> io::Result<Option<String>> {
        let given = answer.copies().find(|copy| copy.state == CopyState::Done).or(answer.copies().next());
        let Some((copy, mailbox)) = given.and_then(|it| Some((it, self.lines.swarm.mailbox(&it.worktree)?))) else {
            return Ok(None);
        };
        let Some(Ok(handoff)) = mailbox.store.load(&copy.path)? else { return Ok(None) };
        let settings = &self.lines.swarm.project.settings;
        let question = printable(settings.kinds.question_of(&handoff).unwrap_or_default());
        let body = handoff.body().strip_prefix(&settings.preamble).unwrap_or(handoff.body()).trim();
        let body = keywords::indented(&format!("\n{body}"));
        let path = printable_path(mailbox.absolute_path(&copy.path));
        Ok(Some(format!("ANSWER: from {} to {question}: {path}{body}", printable(&answer.mail.sender))))
    }

    /// Says how the line of `root` has ended, for the person who sent it. Returns `None` while it is open.
    pub fn describe_end(&mut self, root: &'a Node) -> io::Result<Option<String>> {
        let ending = match self.state(root) {
            LineState::Open => return Ok(None),
            LineState::EndedBadly(failure) => {
                let own = root.copies().find(|copy| copy.state == CopyState::Failed);
                format!("badly: {}", self.describe(own.map_or(failure, |copy| LineFailure::new(root, Some(copy))))?)
            }
            LineState::EndedWell => {
                let done = root.copies().find(|copy| copy.state == CopyState::Done);
                let result = done.map(|copy| self.detail_of(copy)).transpose()?.flatten();
                result.map_or("well".to_owned(), |result| format!("well: {result}"))
            }
        };
        Ok(Some(format!("{} and all that it led to have ended {ending}", name_of(root))))
    }

    /// Returns what to tell the machine that has sent `mail`, whose copy here has ended.
    pub fn remote_line_of(&mut self, mail: &'a Node) -> io::Result<RemoteLine> {
        if self.state(mail).is_open() {
            return Ok(RemoteLine { is_open: true, ..RemoteLine::default() });
        }
        let failure = self.failure_below(mail).map(|failure| self.describe(failure)).transpose()?;
        let commits = if mail.children.is_empty() { Vec::new() } else { self.commits(mail) };
        Ok(RemoteLine { is_open: false, failure, commits: commits.into_iter().map(str::to_owned).collect() })
    }
}

/// Joins the entries in their order, within `MAX_RESULTS_CHARS`. A last line counts those that had to be left out.
fn fit_entries(entries: &[(Importance, String)]) -> String {
    let share = (MAX_RESULTS_CHARS / entries.len().max(1)).max(MIN_ENTRY_CHARS);
    let mut by_importance: Vec<_> = entries.iter().enumerate().collect();
    by_importance.sort_by_key(|(_, (importance, _))| importance);
    let mut kept = BTreeMap::new();
    let mut length = 0;
    for (position, (_, entry)) in by_importance {
        let line = truncated(entry, share - 1) + "\n";
        length += line.chars().count();
        if length > MAX_RESULTS_CHARS {
            break;
        }
        kept.insert(position, line);
    }
    let left_out = entries.len() - kept.len();
    let mut text: String = kept.into_values().collect();
    if left_out > 0 {
        text += &format!("[{left_out} lines are left out, failures last; `handoff-fs sent TASK` has any of them]\n");
    }
    text
}

fn name_of(mail: &Node) -> String {
    if mail.is_known() { quoted(&mail.mail.subject) } else { printable(&mail.id) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_failure_of_a_large_plan_is_still_told() {
        let mut entries = Vec::new();
        for part in 0..3000 {
            entries.push((Importance::Success, format!("AWAITED: \"part {part}\" ended well")));
            entries.push((Importance::Detail, format!("OUTCOME: {part} done")));
        }
        entries.push((Importance::FailureOrAnswer, "AWAITED: \"last\" ended badly".to_owned()));
        let text = fit_entries(&entries);
        let lines: Vec<&str> = text.lines().collect();
        let [first, .., failure, note] = lines[..] else { panic!("{text}") };
        assert_eq!([first, failure], ["AWAITED: \"part 0\" ended well", "AWAITED: \"last\" ended badly"]);
        assert!(note.starts_with(&format!("[{} lines are left out", entries.len() + 1 - lines.len())));
        assert!(text.len() - note.len() <= MAX_RESULTS_CHARS + 1);
    }
}
