//! Carries out the person's commands on one role's mail: pause, resume, cancel, retry, move and archive.

use super::{Call, Control, Request, Service};
use crate::handoff::{Remark, RoleName};
use crate::queue::mailbox::pause;
use crate::queue::send::hops;
use crate::queue::work::{archive, controls, pools, redirect};
use crate::queue::{self, CopyId, Forbidden, Move};

/// Applies `control` to the mail of `role`. Returns the ids now in the requested state. Every control is idempotent.
pub fn apply(service: Service, role: &RoleName, control: &Control, request: &Request) -> queue::Result<Vec<String>> {
    let Service { swarm, mailbox, leave_to_daemon } = service;
    let lock_wait = request.lock_wait();
    let copy = |id: &String| CopyId { id: id.clone(), role: role.clone() };
    match control {
        Control::Resume => pause::set(mailbox, role, None, lock_wait).map(|()| Vec::new()),
        _ if !swarm.policy.we_deliver() => Err(Forbidden::LeftToSwarmForge.into()),
        Control::Pause { reason } => {
            pause::set(mailbox, role, Some(reason.as_ref().map_or("", Remark::as_str)), lock_wait).map(|()| Vec::new())
        }
        Control::Cancel { ids, reason } => {
            let copies = CopyId::of_each(ids, role);
            let cancelled = controls::cancel(&mut mailbox.lock(lock_wait)?, &copies, reason.as_ref())?;
            let (ids, paths): (_, Vec<_>) = cancelled.into_iter().unzip();
            service.send_notices(&paths);
            Ok(ids)
        }
        Control::Retry { ids, by_agent } => {
            let by_agent = *by_agent || matches!(request.call, Call::ControlSent { .. });
            if by_agent && !request.is_repeat {
                hops::check_retry(swarm, ids)?;
            }
            let copies = CopyId::of_each(ids, role);
            // First send any pending notice that this work has failed or completed, since the retry erases that state.
            service.send_notices(&controls::ended_paths(mailbox, &copies)?);
            let retried = controls::retry(&mut mailbox.lock(lock_wait)?, &copies, request.asked_at, by_agent)?;
            pools::try_return_to_pool(swarm, mailbox);
            Ok(retried)
        }
        Control::Reassign { to } => redirect::reassign(swarm, mailbox, role, to, lock_wait),
        Control::Archive { paths, before } => {
            archive::archive(swarm, mailbox, paths, *before, leave_to_daemon, lock_wait)
        }
        Control::Reorder { id, priority } => {
            redirect::reorder(mailbox, &copy(id), *priority, lock_wait).map(|()| vec![id.clone()])
        }
        Control::Redirect { id, to, priority } => {
            let step = Move { to: to.clone(), priority: *priority, pool: None };
            redirect::redirect(swarm, mailbox, &copy(id), &step, lock_wait).map(|()| vec![id.clone()])
        }
    }
}

/// Returns the ids of the mail that `control` changes, or `None` if it is about a whole role.
pub fn mail_of(control: &Control) -> Option<&[String]> {
    match control {
        Control::Cancel { ids, .. } | Control::Retry { ids, .. } => Some(ids),
        Control::Reorder { id, .. } | Control::Redirect { id, .. } => Some(std::slice::from_ref(id)),
        Control::Pause { .. } | Control::Resume | Control::Reassign { .. } | Control::Archive { .. } => None,
    }
}
