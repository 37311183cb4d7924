//! Keeps the refs under `refs/handoff-fs/` in step with the mail. This runs git, so no FUSE handler may call it.

use std::collections::{BTreeSet, HashSet};
use std::io;

use super::follow::lookup;
use super::{Days, MailFile, Mailbox, Swarm};
use crate::project::Checkout;
use crate::project::git::refs::{self, Refs};
use crate::store::{Folder, if_present, layout};
use crate::sys::files::remove_any;

/// Makes a ref for the commit of each handoff that this process has delivered. Returns whether there was any.
pub fn keep_delivered(swarm: &Swarm) -> io::Result<bool> {
    let delivered = std::mem::take(&mut *swarm.commits_to_keep.lock());
    keep(swarm, &delivered).inspect_err(|_| swarm.commits_to_keep.lock().extend_from_slice(&delivered))?;
    Ok(!delivered.is_empty())
}

/// Makes a ref for the commit of all open mail that lacks one, as after a crash or an upgrade.
pub fn keep_open(swarm: &Swarm) -> io::Result<()> {
    let mut files = lookup::list_files(&readable(swarm)?, &Folder::OPEN)?;
    if files.is_empty() {
        return Ok(());
    }
    let existing = swarm.project.checkout.repository().all_kept_refs().map_err(io::Error::other)?;
    files.retain(|file| file.name().is_none_or(|name| !existing.contains_key(&refs::start_ref(name.id))));
    let kinds = &swarm.project.settings.kinds;
    let commits = lookup::read_all_headers(&files.iter().collect::<Vec<_>>(), |_, headers| {
        Some((headers.id().to_owned(), kinds.start_of(&headers)?.to_owned()))
    })?;
    keep(swarm, &commits)
}

fn keep(swarm: &Swarm, commits_by_id: &[(String, String)]) -> io::Result<()> {
    if commits_by_id.is_empty() {
        return Ok(());
    }
    let repository = swarm.project.checkout.repository();
    let commits: Vec<&str> = commits_by_id.iter().map(|(_, commit)| commit.as_str()).collect();
    let found = repository.find_commits(&commits).map_err(io::Error::other)?;
    let wanted = commits_by_id.iter().zip(found).filter_map(|((id, _), commit)| Some((refs::start_ref(id), commit?)));
    repository.set_refs(&wanted.collect()).map_err(io::Error::other)
}

/// Deletes each ref whose mail has ended, if a branch has its commit or its day of the archive has been deleted.
/// Returns whether any ref is left.
pub fn prune(swarm: &Swarm) -> io::Result<bool> {
    let checkout = &swarm.project.checkout;
    let repository = checkout.repository();
    // List the refs before the mail, so that the ref of mail that is sent meanwhile is not taken for an orphan.
    let mut ended = repository.all_kept_refs().map_err(io::Error::other)?;
    let count = ended.len();
    if count == 0 {
        return Ok(false);
    }
    let mailboxes = readable(swarm)?;
    let open = ref_names_of(&lookup::list_files(&mailboxes, &Folder::OPEN)?)?;
    ended.retain(|name, _| refs::mail_of(name).is_none_or(|mail| !open.contains(mail)));
    let mut unneeded = repository.refs_on_a_branch(ended.clone(), &[]).map_err(io::Error::other)?;
    ended.retain(|name, _| !unneeded.contains_key(name));
    for (name, commit) in of_deleted_days(checkout, &mailboxes, ended)? {
        refs::mail_of(&name).map_or(Ok(()), |mail| remove_any(&checkout.aside_dir_of_mail(mail)))?;
        unneeded.insert(name, commit);
    }
    repository.delete_refs(&unneeded).map_err(io::Error::other)?;
    Ok(unneeded.len() < count)
}

/// Returns those of `refs` whose mail has been seen in the archive, and is now stored nowhere.
///
/// Mail that has vanished in any other way was lost, as with its worktree. Its work is then all that is left of it.
fn of_deleted_days(checkout: &Checkout, mailboxes: &[&Mailbox], mut refs: Refs) -> io::Result<Refs> {
    let with_refs: BTreeSet<String> = refs.keys().filter_map(|name| refs::mail_of(name)).map(str::to_owned).collect();
    let days = Days::Only(with_refs.iter().filter_map(|mail| layout::archive_dir_of(mail)).collect());
    let archived = ref_names_of(&lookup::list_archived(mailboxes, &days)?)?;
    let seen_before = checkout.archived_mail_with_refs();
    let seen: BTreeSet<String> =
        with_refs.into_iter().filter(|mail| archived.contains(mail) || seen_before.contains(mail)).collect();
    checkout.save_archived_mail_with_refs(&seen)?;
    refs.retain(|name, _| refs::mail_of(name).is_some_and(|mail| seen.contains(mail) && !archived.contains(mail)));
    // `retry` may have taken a copy out of the archive again.
    let stored =
        if refs.is_empty() { HashSet::new() } else { ref_names_of(&lookup::list_files(mailboxes, &Folder::ALL)?)? };
    refs.retain(|name, _| refs::mail_of(name).is_some_and(|mail| !stored.contains(mail)));
    Ok(refs)
}

/// Returns the mailboxes that exist. Fails if one cannot be read, since its mail may be open.
fn readable(swarm: &Swarm) -> io::Result<Vec<&Mailbox>> {
    let existing = swarm.mailboxes().map(|mailbox| Ok(if_present(mailbox.index())?.map(|_| mailbox.as_ref())));
    existing.filter_map(Result::transpose).collect()
}

/// Returns the id of each file, as it is written in the name of a ref.
fn ref_names_of(files: &[MailFile]) -> io::Result<HashSet<String>> {
    Ok(lookup::ids_of(files)?.iter().map(|(id, _)| refs::component(id)).collect())
}
