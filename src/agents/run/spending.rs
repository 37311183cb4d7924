//! Adds up what the last 24 hours have cost. The mail's stamps are the record, and this only caches them.

use std::collections::{BTreeMap, HashSet};
use std::io;
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::handoff::{AttemptUsage, RoleName, Usage};
use crate::project::{Budget, Project};
use crate::queue::follow::lookup;
use crate::queue::{Days, Mailbox};
use crate::service::OpenStores;
use crate::store::Folder;

const PERIOD: SignedDuration = SignedDuration::from_hours(24);
/// The archive is arranged by when mail was sent, so this much of it is read to find what was worked on lately.
const ARCHIVE_PERIOD: SignedDuration = SignedDuration::from_hours(30 * 24);

/// Each recent attempt by its key, and so oldest first.
type Attempts = BTreeMap<(String, RoleName), AttemptUsage>;

#[derive(Default)]
pub(super) struct Spending(Mutex<Option<Attempts>>);

impl Spending {
    pub fn add(&self, attempt: &AttemptUsage) {
        self.0.lock().iter_mut().for_each(|attempts| _ = attempts.insert(attempt.key(), attempt.clone()));
    }

    /// Makes the next question read the mail again, since another `run` may have spent something.
    pub fn forget(&self) {
        *self.0.lock() = None;
    }

    /// If `budget` is spent, returns when enough of the spending will be over 24 hours old.
    pub fn spent_until(&self, project: &Project, budget: &Budget, now: Timestamp) -> io::Result<Option<Timestamp>> {
        let mut cache = self.0.lock();
        let attempts = match &mut *cache {
            Some(attempts) => attempts,
            empty => empty.insert(read(project, now)?),
        };
        attempts.retain(|_, attempt| attempt.ended_at > now - PERIOD);
        let counts = |role: &RoleName| match &budget.owner {
            Some(owner) => owner == role || project.members_of(owner).contains(role),
            None => !project.is_elsewhere(role.as_str()),
        };
        let mut total = Usage::default();
        let last_needed = attempts.values().rev().filter(|attempt| counts(&attempt.role)).find(|attempt| {
            total = total + attempt.usage;
            budget.amount.is_reached_by(total)
        });
        Ok(last_needed.map(|attempt| attempt.ended_at.min(now) + PERIOD))
    }
}

fn read(project: &Project, now: Timestamp) -> io::Result<Attempts> {
    let stores = OpenStores::new(project.clone(), &Arc::default())?;
    let readable = stores.mailboxes.iter().filter(|(_, access)| access.is_readable());
    let mailboxes: Vec<&Mailbox> = readable.map(|(mailbox, _)| mailbox.as_ref()).collect();
    let mut files = lookup::list_files(&mailboxes, &Folder::RECEIVED)?;
    files.extend(lookup::list_archived(&mailboxes, &Days::Since(now - ARCHIVE_PERIOD))?);
    let stamped = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |_, headers| {
        let mut shares = headers.usage();
        shares.retain(|share| share.ended_at > now - PERIOD);
        (!shares.is_empty()).then(|| (headers.id().to_owned(), shares))
    })?;
    let mut attempts = Attempts::new();
    let mut seen = HashSet::new();
    for (id, shares) in &stamped {
        // Mail that has been moved has its stamps in the old copy too. Each item of a batch has its own share.
        for share in shares.iter().filter(|share| seen.insert((id, share.key()))) {
            let attempt =
                attempts.entry(share.key()).or_insert(AttemptUsage { usage: Usage::default(), ..share.clone() });
            attempt.usage = attempt.usage + share.usage;
        }
    }
    Ok(attempts)
}
