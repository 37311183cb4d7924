//! What has become of a sender's mail. It is read from the recipients' directories, and takes no lock.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::sync::Arc;

use jiff::Timestamp;

use super::handoffd_queue;
use super::lookup::{self, Days};
use super::trail::{self, Trail};
use crate::handoff::outcome::{Outcome, State};
use crate::handoff::{Failure, Handoff, Report, RoleName, header, name};
use crate::queue::mailbox::index::{Answer, MAX_RECENT_SENDS, Sending};
use crate::queue::mailbox::{CopyId, HeldCopy, Item, Mailbox, NoMatch, Result, Swarm, failed};
use crate::store::{Folder, if_present, layout};

/// How many of the latest sends are listed, beside all that is open.
const LATEST: usize = 100;

/// The roles of one mailbox whose mail is asked about.
#[derive(Clone, Copy)]
pub struct Senders<'a> {
    pub swarm: &'a Swarm,
    pub home: &'a Mailbox,
    pub roles: &'a [RoleName],
}

/// A sender's copy, and what its place says of the recipients that hold none.
struct Sent {
    sending: Arc<Sending>,
    stage: Stage,
}

enum Stage {
    InOutbox,
    Delivered,
    Undelivered(Report),
}

type Answers = HashMap<String, Vec<Answer>>;

impl Senders<'_> {
    /// The id of the latest send.
    pub fn last(self) -> Result<String> {
        Ok(self.latest(1)?.pop().ok_or(NoMatch::NothingSent)?.sending.id.clone())
    }

    /// The ids that a TASK or an ID stands for. Most are found without a search through history.
    pub fn named(self, wanted: &str) -> Result<Vec<String>> {
        let recent = self.latest(MAX_RECENT_SENDS)?;
        let ids_where = |is_wanted: &dyn Fn(&Sending) -> bool| -> BTreeSet<String> {
            recent.iter().filter(|sent| is_wanted(&sent.sending)).map(|sent| sent.sending.id.clone()).collect()
        };
        let mut ids = ids_where(&|sending| sending.task.as_deref() == Some(wanted));
        if !ids.is_empty() && recent.len() >= MAX_RECENT_SENDS {
            let open = self.held(&self.open_copies()?)?.into_iter();
            let has_name =
                |held: &HeldCopy| held.headers.as_ref().and_then(|headers| headers.get(header::TASK)) == Some(wanted);
            ids.extend(open.filter(|(_, held)| has_name(held)).map(|(copy, _)| copy.id));
        }
        if ids.is_empty() {
            ids = ids_where(&|sending| sending.id == lookup::as_whole_id(wanted));
        }
        if ids.is_empty() {
            let mut files = lookup::stored_in(&[self.home], &[Folder::Outbox, Folder::Failed, Folder::Sent])?;
            files.extend(lookup::archived_in(&[self.home], &Days::for_finding(wanted))?);
            files.retain(|file| name::sender_in(layout::file_name(&file.path)).is_some_and(|name| self.has(name)));
            ids = lookup::find_task_or_id(&files, wanted)?.ids();
        }
        Ok(ids.into_iter().collect())
    }

    /// The copies of `ids`, or of any mail, that are surely open. This is cheap, but may miss one that is in flight.
    pub fn surely_open(self, ids: Option<&[String]>) -> io::Result<Vec<CopyId>> {
        let mut open = self.open_copies()?;
        let wanted: Option<HashSet<&String>> = ids.map(|ids| ids.iter().collect());
        open.retain(|copy| wanted.as_ref().is_none_or(|ids| ids.contains(&copy.id)));
        let answers = self.answers(open.iter().map(|copy| copy.id.as_str()))?;
        let (may_be_answered, mut open): (Vec<_>, Vec<_>) =
            open.into_iter().partition(|copy| answers.contains_key(&copy.id));
        let held = self.held(&may_be_answered)?.into_iter();
        open.extend(held.filter(|(copy, held)| !is_answered(copy, held, &answers)).map(|(copy, _)| copy));
        Ok(open)
    }

    /// One for each recipient of `ids`, or else of the latest sends and of all that is open. The oldest come first.
    pub fn outcomes(self, ids: Option<&[String]>) -> io::Result<Vec<Outcome>> {
        let sends = ids.map_or_else(|| self.latest(LATEST), |ids| self.with_ids(ids))?;
        let mut wanted: Vec<(CopyId, Option<&Sent>)> = Vec::new();
        for sent in &sends {
            let roles = sent.sending.to.iter().filter_map(|name| self.swarm.role_named(name));
            wanted.extend(roles.map(|role| (CopyId { id: sent.sending.id.clone(), role }, Some(sent))));
        }
        let listed: HashSet<&str> = sends.iter().map(|sent| sent.sending.id.as_str()).collect();
        let is_asked_for = |copy: &CopyId| ids.is_none_or(|ids| ids.contains(&copy.id));
        let older =
            self.open_copies()?.into_iter().filter(|copy| !listed.contains(copy.id.as_str()) && is_asked_for(copy));
        wanted.extend(older.map(|copy| (copy, None)));

        let mut held = self.held(wanted.iter().map(|(copy, _)| copy))?;
        let is_open = |held: &HeldCopy| matches!(held.folder, Folder::New | Folder::InProcess | Folder::Moved);
        let answers = self.answers(held.iter().filter(|(_, held)| is_open(held)).map(|(copy, _)| copy.id.as_str()))?;
        let (mut outcomes, mut seen) = (BTreeMap::new(), HashSet::new());
        for (copy, sent) in wanted {
            let outcome = self.outcome(held.remove(&copy), copy, sent, &answers)?;
            let is_wanted = sent.is_some() || outcome.state.is_open() || ids.is_some();
            if is_wanted && seen.insert((outcome.id.clone(), outcome.recipient.clone())) {
                outcomes.insert((sending_order(&outcome.id, outcome.created_at), outcomes.len()), outcome);
            }
        }
        Ok(outcomes.into_values().collect())
    }

    /// The answers to `ids`, oldest first.
    pub fn replies(self, ids: &[String]) -> io::Result<Vec<Item>> {
        let mut answers: Vec<Answer> = self.answers(ids.iter().map(String::as_str))?.into_values().flatten().collect();
        answers.sort_by_key(|answer| answer.created_at);
        let mut held = self.held(answers.iter().map(|answer| &answer.copy))?;
        let mut replies = Vec::new();
        for HeldCopy { path, .. } in answers.iter().filter_map(|answer| held.remove(&answer.copy)) {
            replies.extend(self.home.store.load(&path)?.and_then(|loaded| Some(Item { handoff: loaded.ok()?, path })));
        }
        Ok(replies)
    }

    fn has(self, name: &str) -> bool {
        self.roles.iter().any(|role| role.as_str() == name)
    }

    /// Up to `most` sends, the latest last.
    fn latest(self, most: usize) -> io::Result<Vec<Sent>> {
        // The outbox comes first, since a send only ever leaves it.
        let (mut sends, mut seen) = (self.not_in_sent()?, HashSet::new());
        for role in self.roles {
            let recent = if_present(self.home.index().and_then(|mut index| {
                let recent = index.recent_sends(role, most)?;
                let archived =
                    if recent.len() < most { index.archived_sends(role, most - recent.len())? } else { Vec::new() };
                Ok([recent, archived].concat())
            }))?;
            sends.extend(recent.into_iter().flatten().map(|sending| Sent { sending, stage: Stage::Delivered }));
        }
        sends.reverse();
        sends.retain(|sent| seen.insert(sent.sending.id.clone()));
        sends.sort_by_cached_key(|sent| sending_order(&sent.sending.id, sent.sending.created_at));
        Ok(sends.split_off(sends.len().saturating_sub(most)))
    }

    /// The sends that are on their way, and those that some recipient lacks.
    fn not_in_sent(self) -> io::Result<Vec<Sent>> {
        let mut sends = Vec::new();
        if if_present(self.home.index())?.is_none() {
            return Ok(sends);
        }
        let queued = handoffd_queue::all(self.swarm)?.into_iter().filter(|one| self.has(one.headers.sender()));
        sends.extend(queued.map(|one| Sent { sending: Arc::new(Sending::of(&one.headers)), stage: Stage::InOutbox }));
        for file in lookup::stored_in(&[self.home], &[Folder::Outbox, Folder::Failed])? {
            if name::sender_in(layout::file_name(&file.path)).is_some_and(|name| self.has(name))
                && let Some(headers) = self.home.read_headers(&file.path)?
                && headers.get(header::RECIPIENT).is_none()
                && !headers.is_notice()
            {
                let stage = match self.home.report_on(&file.path)? {
                    _ if file.folder == Folder::Outbox => Stage::InOutbox,
                    Some(report) if matches!(report.failure, Failure::Undelivered | Failure::PartlyDelivered) => {
                        Stage::Undelivered(report)
                    }
                    _ => continue,
                };
                sends.push(Sent { sending: Arc::new(Sending::of(&headers)), stage });
            }
        }
        Ok(sends)
    }

    fn with_ids(self, ids: &[String]) -> io::Result<Vec<Sent>> {
        let (mut sends, wanted) = (Vec::new(), ids.iter().collect::<HashSet<_>>());
        for most in [ids.len(), MAX_RECENT_SENDS] {
            if sends.len() < wanted.len() {
                sends = self.latest(most)?;
                sends.retain(|sent| wanted.contains(&sent.sending.id));
            }
        }
        let found: HashSet<String> = sends.iter().map(|sent| sent.sending.id.clone()).collect();
        for id in wanted.into_iter().filter(|&id| !found.contains(id)) {
            let old = self.home.index()?.find(id, &[Folder::Sent], id.as_ref(), |_, _| true)?;
            sends.extend(old.map(|old| Sent { sending: Arc::new(Sending::of(&old.handoff)), stage: Stage::Delivered }));
        }
        Ok(sends)
    }

    fn open_copies(self) -> io::Result<Vec<CopyId>> {
        let mut open = BTreeSet::new();
        for mailbox in self.swarm.mailboxes() {
            let found = if_present(mailbox.index().and_then(|mut index| index.open_from(self.roles)))?;
            open.extend(found.into_iter().flatten().filter(|copy| !name::is_of_a_notice(&copy.id)));
        }
        Ok(open.into_iter().collect())
    }

    fn held<'a>(self, wanted: impl IntoIterator<Item = &'a CopyId>) -> io::Result<HashMap<CopyId, HeldCopy>> {
        let mut by_role: BTreeMap<&RoleName, Vec<&CopyId>> = BTreeMap::new();
        wanted.into_iter().for_each(|copy| by_role.entry(&copy.role).or_default().push(copy));
        let mut held = HashMap::new();
        for (role, copies) in by_role {
            let Some(mailbox) = self.swarm.mailbox_of(role) else { continue };
            let found = if_present(mailbox.index().and_then(|mut index| index.copies(copies)))?;
            held.extend(found.into_iter().flatten().filter(|(copy, _)| copy.role == *role));
        }
        Ok(held)
    }

    fn answers<'a>(self, ids: impl Iterator<Item = &'a str>) -> io::Result<Answers> {
        let ids: Vec<&str> = ids.collect();
        let mut answers =
            if_present(self.home.index().and_then(|mut index| index.answers_to(&ids)))?.unwrap_or_default();
        answers.values_mut().for_each(|answers| answers.retain(|answer| self.roles.contains(&answer.copy.role)));
        Ok(answers)
    }

    fn outcome(
        self,
        held: Option<HeldCopy>,
        copy: CopyId,
        sent: Option<&Sent>,
        answers: &Answers,
    ) -> io::Result<Outcome> {
        let Trail { copy, held, is_under_way } = trail::follow(self.swarm, copy, held)?;
        let is_on_its_way = is_under_way || sent.is_some_and(|sent| matches!(sent.stage, Stage::InOutbox));
        let headers = held.as_ref().and_then(|held| held.headers.as_ref());
        let mut outcome = Outcome {
            id: copy.id.clone(),
            recipient: holder(&copy, headers).to_owned(),
            state: State::Unknown,
            detail: None,
            task: sent.map_or(headers.and_then(|headers| headers.get(header::TASK).map(Into::into)), |it| {
                it.sending.task.clone()
            }),
            created_at: sent
                .map_or(headers.and_then(|headers| headers.time(header::CREATED_AT)), |it| it.sending.created_at),
            failed_at: None,
        };
        let value_of = |name: &str| headers.and_then(|headers| headers.get(name));
        (outcome.state, outcome.detail) = match (&held, sent.map(|sent| &sent.stage)) {
            (Some(HeldCopy { folder: Folder::Failed, path, .. }), _) => {
                let work = self.swarm.mailbox_of(&copy.role).map(|mailbox| failed::work_at(&mailbox.store, path));
                let work = work.transpose()?.flatten();
                outcome.failed_at = work.as_ref().and_then(|work| Timestamp::try_from(work.since).ok());
                (State::Failed, work.map(|work| work.report.reason()))
            }
            (Some(HeldCopy { folder: Folder::Completed, .. }), _) => match value_of(header::ANSWERED_AT) {
                Some(_) => (State::Answered, None),
                None => (State::Done, value_of(header::RESULT).map(str::to_owned)),
            },
            (Some(held), _) if is_answered(&copy, held, answers) => (State::Answered, None),
            (Some(HeldCopy { folder: Folder::InProcess, .. }), _) => (State::Working, None),
            (Some(_), _) => (State::Waiting, None),
            (None, _) if is_on_its_way => (State::Waiting, None),
            (None, Some(Stage::Undelivered(report))) => {
                report.about(&copy.role).map_or((State::Unknown, None), |reason| (State::Undelivered, Some(reason)))
            }
            (None, _) => (State::Unknown, None),
        };
        Ok(outcome)
    }
}

/// How the copies stand that `role` has of `ids`, each with the reason for a failure.
pub fn of_received(mailbox: &Mailbox, role: &RoleName, ids: &[String]) -> io::Result<Vec<(State, Option<String>)>> {
    let copies: Vec<CopyId> = ids.iter().map(|id| CopyId { id: id.clone(), role: role.clone() }).collect();
    let held = mailbox.index()?.copies(&copies)?;
    let state = |held: &HeldCopy| {
        Ok(match held.folder {
            Folder::Failed => {
                (State::Failed, failed::work_at(&mailbox.store, &held.path)?.map(|work| work.report.reason()))
            }
            Folder::Completed => (State::Done, None),
            Folder::InProcess => (State::Working, None),
            _ => (State::Waiting, None),
        })
    };
    copies.iter().filter_map(|copy| held.get(copy)).map(state).collect()
}

/// Within one second, only the ids are sure to be in order: SwarmForge may write `created_at` without a fraction.
fn sending_order(id: &str, created_at: Option<Timestamp>) -> (Option<Timestamp>, String) {
    (name::Ticket::from_id(id).map(|(ticket, _)| ticket.time).or(created_at), id.to_owned())
}

fn holder<'a>(copy: &'a CopyId, headers: Option<&'a Handoff>) -> &'a str {
    headers.and_then(Handoff::holder_elsewhere).unwrap_or(copy.role.as_str())
}

fn is_answered(copy: &CopyId, held: &HeldCopy, answers: &Answers) -> bool {
    let counts = |answer: &Answer| {
        let is_fresh =
            held.headers.as_ref().is_some_and(|headers| headers.stands_answered_by_mail_of(answer.created_at));
        is_fresh && !answer.is_notice && answer.from == holder(copy, held.headers.as_ref())
    };
    answers.get(&copy.id).is_some_and(|answers| answers.iter().any(counts))
}
