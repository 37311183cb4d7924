//! Taking what comes for one address of this machine, in order, one message at a time.

use std::convert::Infallible;
use std::sync::Arc;

use async_nats::jetstream::consumer::PullConsumer;
use tokio::task::block_in_place;

use super::commits::Failure;
use super::envelope::{Envelope, MAX_AT_ONCE};
use super::error::Result;
use super::session::{RETRY_GAP, Session};
use crate::handoff::{Handoff, RoleName, header};
use crate::queue::CopyId;
use crate::queue::work::relayed::Reception;
use crate::service::relaying::{RelayCall, RelayResponse};
use crate::sys::text::quoted;

pub(super) async fn run(session: Arc<Session>, address: RoleName, consumer: PullConsumer) -> Result<Infallible> {
    loop {
        let message = session.server.next(&consumer).await?;
        match session.server.open(&message).await? {
            Some(Ok(envelope)) => act_on(&session, &address, envelope).await?,
            Some(Err(malformed)) => log::warn!("a message for {address} was refused: {malformed}"),
            None => log::info!("a large message for {address} is no longer on the server"),
        }
        session.server.finish(&message).await?;
    }
}

/// Only mail is tried until it succeeds. What else is lost here is asked for again.
async fn act_on(session: &Session, address: &RoleName, envelope: Envelope) -> Result<()> {
    let is_elsewhere = |name: &RoleName| session.chores.contains_key(name);
    match envelope {
        Envelope::Mail { text } => return take_mail(session, address, &text).await,
        Envelope::Refused { id, address, left_at, reason } if is_elsewhere(&address) => {
            let reason = format!("the machine of {address} refused it: {reason}");
            session.call(&address, RelayCall::GiveUp { id, left_at, reason });
        }
        Envelope::Standings(standings) => {
            for alike in
                standings.chunk_by(|one, next| one.address == next.address).flat_map(|all| all.chunks(MAX_AT_ONCE))
            {
                if let Some(address) = alike.first().map(|first| &first.address).filter(|address| is_elsewhere(address))
                {
                    session.call(address, RelayCall::Hear(alike.to_vec()));
                }
            }
        }
        Envelope::Ask { sender, ids } => {
            let copies = ids.into_iter().map(|id| CopyId { id, role: address.clone() });
            session.add_chore(&sender, |todo| todo.to_report.extend(copies));
        }
        Envelope::Hello { addresses } => {
            addresses.iter().for_each(|name| session.add_chore(name, |todo| todo.is_review_due = true));
        }
        Envelope::Refused { .. } | Envelope::Stored { .. } => {}
    }
    Ok(())
}

async fn take_mail(session: &Session, address: &RoleName, text: &[u8]) -> Result<()> {
    let mail = Handoff::parse(text).and_then(|mail| Ok((mail.sender().parse::<RoleName>()?, mail)));
    let Ok((sender, mail)) = mail.inspect_err(|problem| log::warn!("mail for {address} was refused: {problem}")) else {
        return Ok(());
    };
    let id = mail.id().to_owned();
    match receive(session, address, &mail, text).await {
        Ok(()) => {
            let copy = CopyId { id, role: address.clone() };
            session.add_chore(&sender, |todo| todo.to_report.insert(copy));
        }
        Err(reason) => {
            log::warn!("{} was refused for {address}: {reason}", quoted(&id));
            let refusal = Envelope::Refused { id, address: address.clone(), left_at: mail.left_at(), reason };
            session.server.publish(&sender, &refusal).await?;
        }
    }
    Ok(())
}

/// Returns once the mail is on the disk, or else with the reason for refusing it.
async fn receive(
    session: &Session,
    address: &RoleName,
    mail: &Handoff,
    text: &[u8],
) -> std::result::Result<(), String> {
    let (subject, mut has_commit) = (format!("fetching for {address}"), false);
    loop {
        match session.call(address, RelayCall::Receive { has_commit, text: text.to_vec() }) {
            Some(RelayResponse::Received(Reception::Held)) => return Ok(()),
            Some(RelayResponse::Received(Reception::Refused(reason))) => return Err(reason),
            Some(RelayResponse::Received(Reception::NeedsCommit)) => {
                let (commit, name) =
                    (mail.get(header::COMMIT).unwrap_or_default(), session.commits.ref_of(address, mail.id()));
                match block_in_place(|| session.commits.fetch(commit, &name)) {
                    Err(Failure::Git(error)) => {
                        session.troubles.set(&subject, format!("cannot fetch a commit for {address}: {error}"))
                    }
                    fetched => {
                        session.troubles.clear(&subject);
                        fetched.map_err(|failure| failure.to_string())?;
                        has_commit = true;
                        continue;
                    }
                }
            }
            _ => {}
        }
        tokio::time::sleep(RETRY_GAP).await;
    }
}
