//! Carrying out what a person does to one role's mail.

use super::Service;
use super::request::{Control, Request};
use crate::handoff::{Remark, RoleName};
use crate::queue::mailbox::pause;
use crate::queue::send::notices;
use crate::queue::work::{archive, controls, pools, redirect};
use crate::queue::{self, CopyId, Forbidden};

/// Returns the ids of the copies that are now as was asked. Doing it twice is as doing it once.
pub(super) fn obey(
    service: Service,
    role: &RoleName,
    control: &Control,
    request: &Request,
) -> queue::Result<Vec<String>> {
    let (Service { swarm, mailbox, hands_over }, patience) = (service, request.patience());
    let copy = |id: &String| CopyId { id: id.clone(), role: role.clone() };
    let copies = |ids: &[String]| ids.iter().map(copy).collect::<Vec<_>>();
    match control {
        Control::Resume => pause::set(mailbox, role, None, patience).map(|()| Vec::new()),
        _ if !swarm.policy.we_deliver() => Err(Forbidden::NotOurs.into()),
        Control::Pause { reason } => {
            pause::set(mailbox, role, Some(reason.as_ref().map_or("", Remark::as_str)), patience).map(|()| Vec::new())
        }
        Control::Cancel { ids, reason } => {
            let (ids, paths): (_, Vec<_>) =
                controls::cancel(mailbox, &copies(ids), reason.as_ref(), patience)?.into_iter().unzip();
            notices::try_to_send(swarm, mailbox, &paths, hands_over);
            Ok(ids)
        }
        Control::Retry { ids } => {
            // The end that is undone here may not have been told yet.
            notices::try_to_send(swarm, mailbox, &controls::ended(mailbox, &copies(ids))?, hands_over);
            controls::retry(mailbox, &copies(ids), request.asked_at, patience)
                .inspect(|_| pools::try_to_give_back(swarm, mailbox))
        }
        Control::HandOver { to } => redirect::hand_over(swarm, mailbox, role, to, patience),
        Control::Archive { paths, before } => archive::archive(swarm, mailbox, (paths, *before), hands_over, patience),
        Control::Reorder { id, priority } => {
            redirect::reorder(mailbox, &copy(id), *priority, patience).map(|()| vec![id.clone()])
        }
        Control::Redirect { id, to, priority } => {
            redirect::redirect(swarm, mailbox, &copy(id), (to, *priority), patience).map(|()| vec![id.clone()])
        }
    }
}
