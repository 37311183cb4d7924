//! Receiving the messages for one address of this machine, in order and one at a time.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use async_nats::jetstream::consumer::PullConsumer;
use tokio::task::block_in_place;

use super::envelope::{DecodeError, Envelope, MAX_HANDOFFS_PER_CALL};
use super::session::{RETRY_DELAY, Session};
use super::{Result, results};
use crate::handoff::{Handoff, RemoteStatus, RoleName, header};
use crate::project::remote;
use crate::queue::{CopyId, Reception};
use crate::service::relaying::{RelayCall, RelayResponse};
use crate::sys::text::quoted;

pub(super) async fn run(session: Arc<Session>, address: RoleName, consumer: PullConsumer) -> Result<Infallible> {
    loop {
        let message = session.server.next(&consumer).await?;
        match session.server.decode(&message).await? {
            Ok(envelope) => handle(&session, &address, envelope).await?,
            Err(missing @ DecodeError::Missing) => log::info!("a large message for {address} {missing}"),
            Err(malformed) => log::warn!("a message for {address} was refused: {malformed}"),
        }
        session.server.acknowledge(&message).await?;
    }
}

/// Handles one message from another relay. Only storing mail is retried; periodic polling repairs any other failure.
async fn handle(session: &Session, address: &RoleName, envelope: Envelope) -> Result<()> {
    let is_elsewhere = |name: &RoleName| session.queues.contains_key(name);
    match envelope {
        Envelope::Mail { text } => return handle_mail(session, address, &text).await,
        Envelope::Refused { id, address, left_at, reason } if is_elsewhere(&address) => {
            let reason = format!("the machine of {address} refused it: {reason}");
            session.call(&address, RelayCall::GiveUp { id, left_at, reason });
        }
        Envelope::Statuses(mut statuses) => {
            statuses.retain(|status| is_elsewhere(&status.address));
            apply_statuses(session, address, results::fetch_or_request(session, address, statuses).await?).await?;
        }
        Envelope::Ask { sender, ids, after } => {
            session.last_serial.fetch_max(after, Ordering::Relaxed);
            let copies = ids.into_iter().map(|id| CopyId { id, role: address.clone() });
            session.add_job(&sender, |jobs| jobs.to_report.extend(copies));
        }
        Envelope::AskForResult { sender, id } if is_elsewhere(&sender) => {
            results::push(session, address, &sender, id).await?
        }
        Envelope::Hello { addresses } => {
            addresses.iter().for_each(|name| session.add_job(name, |jobs| jobs.is_review_due = true));
        }
        Envelope::Refused { .. } | Envelope::AskForResult { .. } | Envelope::Stored { .. } => {}
    }
    Ok(())
}

async fn apply_statuses(session: &Session, sender: &RoleName, statuses: Vec<RemoteStatus>) -> Result<()> {
    for group in statuses.chunk_by(|one, next| one.address == next.address) {
        let Some(RemoteStatus { address, .. }) = group.first() else { continue };
        for chunk in group.chunks(MAX_HANDOFFS_PER_CALL) {
            let response = session.call(address, RelayCall::Hear(chunk.to_vec()));
            // An old status may be a repeat, or come from a machine that has lost its count. So ask again.
            if let Some(RelayResponse::Outdated { ids, after }) = response {
                session.server.publish(address, &Envelope::Ask { sender: sender.clone(), ids, after }).await?;
            }
        }
    }
    Ok(())
}

async fn handle_mail(session: &Session, address: &RoleName, text: &[u8]) -> Result<()> {
    let mail = Handoff::parse(text).and_then(|mail| Ok((mail.sender().parse::<RoleName>()?, mail)));
    let Ok((sender, mail)) = mail.inspect_err(|problem| log::warn!("mail for {address} was refused: {problem}")) else {
        return Ok(());
    };
    let id = mail.id().to_owned();
    match store_mail(session, address, &mail, text).await {
        Ok(()) => session.add_job(&sender, |jobs| jobs.to_report.insert(CopyId { id, role: address.clone() })),
        Err(reason) => {
            log::warn!("{} was refused for {address}: {reason}", quoted(&id));
            let refusal = Envelope::Refused { id, address: address.clone(), left_at: mail.relayed_at(), reason };
            session.server.publish(&sender, &refusal).await?;
        }
    }
    Ok(())
}

/// Stores mail, retrying until it is on the disk. Fails only with the reason for refusing the mail.
async fn store_mail(session: &Session, address: &RoleName, mail: &Handoff, text: &[u8]) -> Result<(), String> {
    let mut has_commit = false;
    loop {
        match session.call(address, RelayCall::Receive { has_commit, text: text.to_vec() }) {
            Some(RelayResponse::Received(Reception::Held)) => return Ok(()),
            Some(RelayResponse::Received(Reception::Refused(reason))) => return Err(reason),
            Some(RelayResponse::Received(Reception::NeedsCommit)) => {
                let Some(commit) = session.commit_to_transfer(mail, address) else {
                    has_commit = true;
                    continue;
                };
                let fetched = block_in_place(|| session.git.fetch(commit, &session.git.ref_for(address, mail.id())));
                session.report_transfer(address, "fetch", &fetched);
                match fetched {
                    Err(remote::Error::Git(_)) => {}
                    Err(missing) if mail.get(header::COMMIT).is_some() => return Err(missing.to_string()),
                    // The sender's machine may have no git remote. `run` then warns that the base is missing.
                    _ => {
                        has_commit = true;
                        continue;
                    }
                }
            }
            _ => {}
        }
        tokio::time::sleep(RETRY_DELAY).await;
    }
}
