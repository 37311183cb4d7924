//! Carries the result commits of work that `run` has done, and of its line, back to the sender's machine.
//!
//! The sender's relay asks for a commit that it lacks, and holds the outcome back until it has it. So a notice can
//! start from that commit. A lost message is made up for by the next poll.

use tokio::task::block_in_place;

use super::Result;
use super::envelope::Envelope;
use super::session::Session;
use crate::handoff::{RemoteStatus, ResultTransfer, RoleName};
use crate::project::git::refs::{self, Refs};
use crate::project::remote::{Error, RefName};
use crate::sys::text::printable;

type Transfer = std::result::Result<(), Error>;

/// Returns those of `statuses` that can be applied now. They are about mail from `sender`, of this machine.
pub(super) async fn fetch_or_request(
    session: &Session,
    sender: &RoleName,
    statuses: Vec<RemoteStatus>,
) -> Result<Vec<RemoteStatus>> {
    let git = &session.git;
    let mut ready = Vec::new();
    for status in statuses {
        let lacks_one = || results_of(session, &status).iter().any(|result| !git.has(&result.commit));
        let is_ready = match status.result {
            ResultTransfer::Offered if block_in_place(|| lacks_one() && git.exists()) => {
                let request = Envelope::AskForResult { sender: sender.clone(), id: status.id.clone() };
                session.server.publish(&status.address, &request).await?;
                false
            }
            ResultTransfer::Pushed => {
                let fetched =
                    block_in_place(|| transfer_each(results_of(session, &status), |result| fetch(session, result)));
                session.report_transfer(sender, "fetch", &fetched);
                !matches!(fetched, Err(Error::Git(_)))
            }
            _ => true,
        };
        ready.extend(is_ready.then_some(status));
    }
    Ok(ready)
}

/// A commit that is to go back to the sender.
struct ResultCommit {
    commit: String,
    /// The ref that carries it, which is deleted with the mail's.
    carrier: RefName,
    /// The ref that keeps it, with the rest of the mail's work.
    keeper: String,
}

/// Returns the result of the work itself, and the commits of its line.
fn results_of(session: &Session, RemoteStatus { id, address, claim, line, .. }: &RemoteStatus) -> Vec<ResultCommit> {
    let result = |commit: &String, suffix: String| ResultCommit {
        commit: commit.clone(),
        carrier: session.git.ref_for_result(address, &format!("{id}{suffix}")),
        keeper: format!("{}result{suffix}", refs::work_dir(id, address.as_str())),
    };
    let own = claim.result_commit.iter().map(|commit| result(commit, String::new()));
    own.chain(line.commits.iter().map(|commit| result(commit, format!("-{}", refs::component(commit))))).collect()
}

/// Stops at a transient error. A commit that cannot be found does not keep the others back.
fn transfer_each(results: Vec<ResultCommit>, transfer: impl Fn(&ResultCommit) -> Transfer) -> Transfer {
    let mut outcome = Ok(());
    for result in &results {
        match transfer(result) {
            transient @ Err(Error::Git(_)) => return transient,
            other => outcome = outcome.and(other),
        }
    }
    outcome
}

fn fetch(session: &Session, ResultCommit { commit, carrier, keeper }: &ResultCommit) -> Transfer {
    session.git.fetch(commit, carrier)?;
    let kept = Refs::from([(keeper.clone(), commit.clone())]);
    session.project.checkout.repository().set_refs(&kept).map_err(|error| Error::Git(error.to_string()))
}

/// Pushes the result of the mail `id`, which came to `address` of this machine, and tells `sender`.
pub(super) async fn push(session: &Session, address: &RoleName, sender: &RoleName, id: String) -> Result<()> {
    let git = &session.git;
    for status in
        session.statuses(address, vec![id]).into_iter().filter(|status| status.result == ResultTransfer::Offered)
    {
        let push = |ResultCommit { commit, carrier, .. }: &ResultCommit| {
            let pushed = git.push(commit, carrier);
            git.delete_locally(carrier);
            pushed
        };
        let pushed =
            block_in_place(|| if git.exists() { transfer_each(results_of(session, &status), push) } else { Ok(()) });
        session.report_transfer(sender, "return", &pushed);
        let declined = pushed.as_ref().err().filter(|error| matches!(error, Error::Declined(_)));
        let problem =
            declined.map(|error| format!("could not return the result of {}: {error}", printable(&status.id)));
        session.problems.set(&format!("the last result for {sender}"), problem);
        if !matches!(pushed, Err(Error::Git(_))) {
            let status = RemoteStatus { result: ResultTransfer::Pushed, ..status };
            session.server.publish(sender, &Envelope::Statuses(vec![status])).await?;
        }
    }
    Ok(())
}
