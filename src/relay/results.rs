//! Carries the result commit of work that `run` has done back to the sender's machine.
//!
//! The sender's relay asks for a commit that it lacks, and holds the outcome back until it has it. So a notice can
//! start from that commit. A lost message is made up for by the next poll.

use tokio::task::block_in_place;

use super::Result;
use super::envelope::Envelope;
use super::session::Session;
use crate::handoff::{RemoteStatus, ResultTransfer, RoleName};
use crate::project::git::refs::{self, Refs};
use crate::project::remote::Error;
use crate::service::relaying::{RelayCall, RelayResponse};

/// Returns those of `statuses` that can be applied now. They are about mail from `sender`, of this machine.
pub(super) async fn fetch_or_request(
    session: &Session,
    sender: &RoleName,
    statuses: Vec<RemoteStatus>,
) -> Result<Vec<RemoteStatus>> {
    let git = &session.git;
    let mut ready = Vec::new();
    for status in statuses {
        let is_ready = match (status.result, &status.claim.result_commit) {
            (ResultTransfer::Offered, Some(commit))
                if block_in_place(|| git.find_whole(commit).is_none() && git.exists()) =>
            {
                let request = Envelope::AskForResult { sender: sender.clone(), id: status.id.clone() };
                session.server.publish(&status.address, &request).await?;
                false
            }
            (ResultTransfer::Pushed, Some(commit)) => {
                let fetched = block_in_place(|| fetch(session, &status, commit));
                session.report_transfer(sender, "fetch", &fetched);
                !matches!(fetched, Err(Error::Git(_)))
            }
            _ => true,
        };
        ready.extend(is_ready.then_some(status));
    }
    Ok(ready)
}

/// Fetches a result, and keeps it with the rest of the mail's work. The ref that carried it is deleted with the mail's.
fn fetch(
    session: &Session,
    RemoteStatus { id, address, .. }: &RemoteStatus,
    commit: &str,
) -> std::result::Result<(), Error> {
    session.git.fetch(commit, &session.git.ref_for_result(address, id))?;
    let kept = Refs::from([(refs::work_dir(id, address.as_str()) + "result", commit.to_owned())]);
    session.project.checkout.repository().set_refs(&kept).map_err(|error| Error::Git(error.to_string()))
}

/// Pushes the result of the mail `id`, which came to `address` of this machine, and tells `sender`.
pub(super) async fn push(session: &Session, address: &RoleName, sender: &RoleName, id: String) -> Result<()> {
    let git = &session.git;
    let Some(RelayResponse::Standings(statuses)) = session.call(address, RelayCall::Standings(vec![id])) else {
        return Ok(());
    };
    for status in statuses.into_iter().filter(|status| status.result == ResultTransfer::Offered) {
        let name = git.ref_for_result(&status.address, &status.id);
        let pushed = block_in_place(|| match &status.claim.result_commit {
            Some(commit) if git.exists() => git.push(commit, &name),
            _ => Ok(()),
        });
        block_in_place(|| git.delete_locally(&name));
        session.report_transfer(sender, "return", &pushed);
        if !matches!(pushed, Err(Error::Git(_))) {
            let status = RemoteStatus { result: ResultTransfer::Pushed, ..status };
            session.server.publish(sender, &Envelope::Statuses(vec![status])).await?;
        }
    }
    Ok(())
}
