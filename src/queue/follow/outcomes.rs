//! Telling a sender what became of its mail (the outcomes), by reading the recipients' folders without a lock.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use jiff::Timestamp;

use super::handoffd_queue;
use super::lookup::{self, Days, MailFile};
use super::state::{self, Located};
use crate::handoff::{Failure, Handoff, Outcome, Report, RoleName, State, header, name};
use crate::queue::mailbox::index::{MAX_RECENT_SENDS, ReceivedAnswer, SendSummary};
use crate::queue::mailbox::{CopyId, CopyState, HeldCopy, Item, Mailbox, NoMatch, Result, Swarm};
use crate::store::{Folder, if_present, layout};

/// A set of roles in one mailbox, with methods to look up what became of the mail that they sent.
#[derive(Clone, Copy)]
pub struct Senders<'a> {
    pub swarm: &'a Swarm,
    pub home: &'a Mailbox,
    pub roles: &'a [RoleName],
}

/// The sender's own record of a send. `stage` gives the outcome for a recipient that has no copy.
struct SenderCopy {
    summary: Arc<SendSummary>,
    stage: SendStage,
}

enum SendStage {
    InOutbox,
    Delivered,
    Undelivered(Report),
}

impl SenderCopy {
    fn new(headers: &Handoff, stage: SendStage) -> Self {
        Self { summary: Arc::new(SendSummary::of(headers)), stage }
    }
}

type AnswersById = HashMap<String, Vec<ReceivedAnswer>>;

impl Senders<'_> {
    /// Returns the id of the latest send.
    pub fn last_id(self) -> Result<String> {
        Ok(self.latest_sends(1)?.pop().ok_or(NoMatch::NothingSent)?.summary.id.clone())
    }

    /// Returns the ids that a TASK or ID argument refers to. Recent sends are tried before all of history.
    pub fn resolve_ids(self, wanted: &str, precision: lookup::Precision) -> Result<Vec<String>> {
        let recent = self.latest_sends(MAX_RECENT_SENDS)?;
        let of_task = recent.iter().filter(|sent| sent.summary.task.as_deref() == Some(wanted));
        let mut ids: BTreeSet<String> = of_task.map(|sent| sent.summary.id.clone()).collect();
        if !ids.is_empty() && recent.len() >= MAX_RECENT_SENDS {
            for (copy, held) in self.held(&self.open_copies()?)? {
                if held.headers.is_some_and(|headers| headers.get(header::TASK) == Some(wanted)) {
                    ids.insert(copy.id);
                }
            }
        }
        let whole_id = lookup::id_from_argument(wanted);
        if ids.is_empty() && recent.iter().any(|sent| sent.summary.id == whole_id) {
            ids.insert(whole_id.to_owned());
        }
        if ids.is_empty() {
            let mut files = lookup::list_files(&[self.home], &[Folder::Outbox])?;
            files.extend(handoffd_queue::failed_files_of(self.swarm, self.home)?);
            files.extend(lookup::list_files(&[self.home], &[Folder::Sent])?);
            files.extend(lookup::list_archived(&[self.home], &Days::containing_id_or_task(wanted))?);
            files.retain(|file| self.has_sent(file));
            ids = lookup::find_task_or_id(&files, wanted, precision)?.ids;
        }
        Ok(ids.into_iter().collect())
    }

    /// Returns the unfinished, unanswered copies of `ids`, or of all sends. Fast, but may miss a copy that is moving.
    pub fn known_open_copies(self, ids: Option<&[String]>) -> io::Result<Vec<CopyId>> {
        let mut open = self.open_copies()?;
        let wanted: Option<HashSet<&String>> = ids.map(|ids| ids.iter().collect());
        open.retain(|copy| wanted.as_ref().is_none_or(|ids| ids.contains(&copy.id)));
        self.without_answered(open)
    }

    /// Whether there are `known_open_copies`. A waiter asks at each change, so this avoids listing others' mail if it can.
    pub fn has_known_open_copy(self, ids: Option<&[String]>) -> io::Result<bool> {
        let sends = ids.map_or_else(|| self.latest_sends(1), |ids| self.sends_with_ids(ids))?;
        let copies: Vec<CopyId> = sends.iter().flat_map(|sent| self.copies_of(sent)).collect();
        let open = self.held(&copies)?.into_iter().filter(|(_, held)| Folder::OPEN.contains(&held.folder));
        Ok(!self.without_answered(open.map(|(copy, _)| copy).collect())?.is_empty()
            || !self.known_open_copies(ids)?.is_empty())
    }

    fn copies_of(self, sent: &SenderCopy) -> Vec<CopyId> {
        let roles = sent.summary.to.iter().filter_map(|name| self.swarm.role_named(name));
        roles.map(|role| CopyId { id: sent.summary.id.clone(), role }).collect()
    }

    fn without_answered(self, mut open: Vec<CopyId>) -> io::Result<Vec<CopyId>> {
        let answers = self.answers(open.iter().map(|copy| copy.id.as_str()))?;
        let may_be_answered: Vec<CopyId> = open.extract_if(.., |copy| answers.contains_key(&copy.id)).collect();
        let held = self.held(&may_be_answered)?.into_iter();
        open.extend(held.filter(|(copy, held)| !is_answered(copy, held, &answers)).map(|(copy, _)| copy));
        Ok(open)
    }

    /// Returns each recipient's outcome, oldest first: for `ids`, or else for the latest and all unfinished sends.
    pub fn outcomes(self, ids: Option<&[String]>) -> io::Result<Vec<Outcome>> {
        /// How many of the latest sends are listed, in addition to all mail that is still waiting or in process.
        const MAX_LISTED_SENDS: usize = 100;
        let sends = ids.map_or_else(|| self.latest_sends(MAX_LISTED_SENDS), |ids| self.sends_with_ids(ids))?;
        let mut wanted: Vec<(CopyId, Option<&SenderCopy>)> = Vec::new();
        for sent in &sends {
            wanted.extend(self.copies_of(sent).into_iter().map(|copy| (copy, Some(sent))));
        }
        let listed: HashSet<&String> = sends.iter().map(|sent| &sent.summary.id).collect();
        let is_asked_for = |copy: &CopyId| ids.is_none_or(|ids| ids.contains(&copy.id));
        let older = self.open_copies()?.into_iter().filter(|copy| !listed.contains(&copy.id) && is_asked_for(copy));
        wanted.extend(older.map(|copy| (copy, None)));

        let mut held = self.held(wanted.iter().map(|(copy, _)| copy))?;
        let not_ended = held.iter().filter(|(_, held)| !matches!(held.folder, Folder::Completed | Folder::Failed));
        let answers = self.answers(not_ended.map(|(copy, _)| copy.id.as_str()))?;
        let mut outcomes = Vec::new();
        let mut seen = HashSet::new();
        for (copy, sent) in wanted {
            let first_held = held.remove(&copy);
            let located = state::locate(self.swarm, copy, first_held)?;
            let role = located.copy.role.clone();
            let mut outcome = outcome_of(located, sent, &answers);
            // A change of the roles moves a mailbox before the daemon hears of it. That must not end a sender's wait.
            if outcome.state == State::Unknown && self.swarm.project.checkout.unfinished_change(&role).is_some() {
                outcome.state = State::Waiting;
            }
            let is_wanted = sent.is_some() || outcome.state.is_open() || ids.is_some();
            if is_wanted && seen.insert((outcome.id.clone(), outcome.recipient.clone())) {
                outcomes.push(outcome);
            }
        }
        outcomes.sort_by_cached_key(|outcome| sending_order(&outcome.id, outcome.created_at));
        Ok(outcomes)
    }

    /// Loads the answers to `ids`, oldest first.
    pub fn load_answers(self, ids: &[String]) -> io::Result<Vec<Item>> {
        let mut answers: Vec<_> = self.answers(ids.iter().map(String::as_str))?.into_values().flatten().collect();
        answers.sort_by_key(|answer| answer.created_at);
        let mut held = self.held(answers.iter().map(|answer| &answer.copy))?;
        let mut items = Vec::new();
        for HeldCopy { path, .. } in answers.iter().filter_map(|answer| held.remove(&answer.copy)) {
            items.extend(self.home.store.load(&path)?.and_then(|loaded| Some(Item { handoff: loaded.ok()?, path })));
        }
        Ok(items)
    }

    fn includes(self, name: &str) -> bool {
        self.roles.iter().any(|role| role.as_str() == name)
    }

    fn has_sent(self, file: &MailFile) -> bool {
        name::sender_in(layout::file_name(&file.path)).is_some_and(|name| self.includes(name))
    }

    /// Returns the latest `limit` sends, oldest first.
    fn latest_sends(self, limit: usize) -> io::Result<Vec<SenderCopy>> {
        // Read the outbox before `sent/`, so that a send which moves from one to the other meanwhile is not missed.
        let mut sends = self.unfinished_sends()?;
        for role in self.roles {
            let recent = self.home.query_index(|index| {
                let mut recent = index.recent_sends(role, limit)?;
                if recent.len() < limit {
                    recent.extend(index.archived_sends(role, limit - recent.len())?);
                }
                Ok(recent)
            })?;
            sends.extend(recent.into_iter().map(|summary| SenderCopy { summary, stage: SendStage::Delivered }));
        }
        sends.reverse();
        let mut seen = HashSet::new();
        sends.retain(|sent| seen.insert(sent.summary.id.clone()));
        sends.sort_by_cached_key(|sent| sending_order(&sent.summary.id, sent.summary.created_at));
        Ok(sends.split_off(sends.len().saturating_sub(limit)))
    }

    /// Returns the sends that are still in an outbox, or that failed to reach a recipient.
    fn unfinished_sends(self) -> io::Result<Vec<SenderCopy>> {
        if if_present(self.home.index())?.is_none() {
            return Ok(Vec::new());
        }
        let queued = handoffd_queue::queued_sends(self.swarm)?.into_iter().map(|send| send.headers);
        let own = queued.filter(|headers| self.includes(headers.sender()));
        let mut sends: Vec<_> = own.map(|headers| SenderCopy::new(&headers, SendStage::InOutbox)).collect();
        let in_outbox = lookup::list_files(&[self.home], &[Folder::Outbox])?;
        for file in in_outbox.into_iter().chain(handoffd_queue::failed_files_of(self.swarm, self.home)?) {
            if self.has_sent(&file)
                && let Some(headers) = file.mailbox.store.read_headers(&file.path)?
                && headers.get(header::RECIPIENT).is_none()
                && !headers.is_notice()
            {
                if file.folder == Folder::Outbox {
                    sends.push(SenderCopy::new(&headers, SendStage::InOutbox));
                } else if let Some(report) = file.mailbox.store.read_report(&file.path)?
                    && matches!(report.failure, Failure::Undelivered | Failure::PartlyDelivered)
                {
                    sends.push(SenderCopy::new(&headers, SendStage::Undelivered(report)));
                }
            }
        }
        Ok(sends)
    }

    fn sends_with_ids(self, ids: &[String]) -> io::Result<Vec<SenderCopy>> {
        let wanted: HashSet<&String> = ids.iter().collect();
        let mut sends = Vec::new();
        for limit in [ids.len(), MAX_RECENT_SENDS] {
            if sends.len() < wanted.len() {
                sends = self.latest_sends(limit)?;
                sends.retain(|sent| wanted.contains(&sent.summary.id));
            }
        }
        let found: HashSet<String> = sends.iter().map(|sent| sent.summary.id.clone()).collect();
        for id in wanted.into_iter().filter(|&id| !found.contains(id)) {
            let old = self.home.index()?.find(id, &[Folder::Sent], id.as_ref(), |_, _| true)?;
            sends.extend(old.map(|old| SenderCopy::new(&old.handoff, SendStage::Delivered)));
        }
        Ok(sends)
    }

    fn open_copies(self) -> io::Result<Vec<CopyId>> {
        let mut open = BTreeSet::new();
        for mailbox in self.swarm.mailboxes() {
            open.extend(mailbox.query_index(|index| index.open_copies_sent_by(self.roles))?);
        }
        Ok(open.into_iter().filter(|copy| !name::is_notice_id(&copy.id)).collect())
    }

    fn held<'a>(self, wanted: impl IntoIterator<Item = &'a CopyId>) -> io::Result<HashMap<CopyId, HeldCopy>> {
        let mut by_role: BTreeMap<&RoleName, Vec<&CopyId>> = BTreeMap::new();
        wanted.into_iter().for_each(|copy| by_role.entry(&copy.role).or_default().push(copy));
        let mut held = HashMap::new();
        for (role, copies) in by_role {
            let Some(mailbox) = self.swarm.mailbox_of(role) else { continue };
            held.extend(mailbox.query_index(|index| index.copies(copies))?);
        }
        Ok(held)
    }

    fn answers<'a>(self, ids: impl Iterator<Item = &'a str>) -> io::Result<AnswersById> {
        let mut answers = self.home.query_index(|index| index.answers_to(&ids.collect::<Vec<_>>()))?;
        answers.values_mut().for_each(|answers| answers.retain(|answer| self.roles.contains(&answer.copy.role)));
        Ok(answers)
    }
}

/// Builds a copy's outcome from its state and from the sender's mailbox, which has any answer or delivery failure.
fn outcome_of(located: Located, sent: Option<&SenderCopy>, answers: &AnswersById) -> Outcome {
    let Located { copy, held, state, failure } = located;
    let headers = held.as_ref().and_then(|held| held.headers.as_ref());
    let text = |name: &str| headers?.get(name).map(str::to_owned);
    let has_answer = || held.as_ref().is_some_and(|held| is_answered(&copy, held, answers));
    let (state, detail) = match (state, sent.map(|sent| &sent.stage)) {
        (CopyState::Done, _) if text(header::ANSWERED_AT).is_some() => (State::Answered, None),
        (CopyState::Done, _) => (State::Done, headers.and_then(Handoff::result)),
        (CopyState::NotHeld, Some(SendStage::InOutbox)) => (State::Waiting, None),
        (CopyState::NotHeld, Some(SendStage::Undelivered(report))) => report
            .undelivered_reason(&copy.role)
            .map_or((State::Unknown, None), |reason| (State::Undelivered, Some(reason))),
        _ if state.is_open() && has_answer() => (State::Answered, None),
        _ => (state.public(), failure.as_ref().map(|work| work.report.reason())),
    };
    Outcome {
        recipient: holder(&copy, headers).to_owned(),
        id: copy.id,
        state,
        detail,
        task: sent.map_or_else(|| text(header::TASK), |sent| sent.summary.task.clone()),
        created_at: sent.map_or_else(|| headers?.time(header::CREATED_AT), |sent| sent.summary.created_at),
        is_cancelled: failure.as_ref().is_some_and(|work| work.report.failure == Failure::Cancelled),
        failed_at: failure.and_then(|work| work.since.try_into().ok()),
    }
}

/// Returns the state of each copy of `ids` that `role` has, with the reason for any failure.
pub fn received_states(mailbox: &Mailbox, role: &RoleName, ids: &[String]) -> io::Result<Vec<(State, Option<String>)>> {
    let copies = CopyId::of_each(ids, role);
    let held = mailbox.index()?.copies(&copies)?;
    let state_and_reason = |held: &HeldCopy| {
        let (state, failure) = CopyState::of(mailbox, held.folder, &held.path, held.headers.as_ref())?;
        Ok((state.public(), failure.map(|work| work.report.reason())))
    };
    copies.iter().filter_map(|copy| held.get(copy)).map(state_and_reason).collect()
}

/// Returns a key that sorts sends by time. The id's time is preferred: SwarmForge may round `created_at` to seconds.
fn sending_order(id: &str, created_at: Option<Timestamp>) -> (Option<Timestamp>, String) {
    (name::Ticket::from_id(id).map(|(ticket, _)| ticket.time).or(created_at), id.to_owned())
}

fn holder<'a>(copy: &'a CopyId, headers: Option<&'a Handoff>) -> &'a str {
    headers.and_then(Handoff::holder_elsewhere).unwrap_or(copy.role.as_str())
}

fn is_answered(copy: &CopyId, held: &HeldCopy, answers: &AnswersById) -> bool {
    let Some(headers) = &held.headers else { return false };
    answers.get(&copy.id).into_iter().flatten().any(|answer| {
        let is_from_holder = !answer.is_notice && answer.from == holder(copy, Some(headers));
        is_from_holder && headers.is_answer_to_this_attempt(answer.created_at)
    })
}
