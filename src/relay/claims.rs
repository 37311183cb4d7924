//! Keeping each address on one machine. A relay claims an address by creating its JetStream consumer, and a work queue
//! allows only one consumer for a subject.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, Info, PullConsumer, pull};
use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep};

use super::server::{PULL_TIMEOUT, Server, hex};
use super::{Error, Result};
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::sys::text::printable_path;

/// How this relay identifies itself to the other machines.
pub(super) struct RelayIdentity {
    /// The suffix of the names of this checkout's consumers.
    name_suffix: String,
    /// The description of its consumers. Each run has its own, which tells apart two machines cloned from one image.
    description: String,
    /// Whether `--take-over` is still to be done. It happens only once, so that two relays never take turns.
    takes_over: bool,
}

impl RelayIdentity {
    pub fn new(checkout: &Checkout, takes_over: bool) -> io::Result<Self> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let random = RandomState::new().hash_one(());
        Ok(Self {
            name_suffix: format!("-{:016x}", checkout.machine_id(random)?),
            description: format!("{host}:{}, run {:04x}", printable_path(&checkout.root), random as u16),
            takes_over,
        })
    }

    /// Returns a new consumer for each address, in order, and deletes any other consumers of this checkout.
    pub async fn claim(&mut self, server: &Server, addresses: &[RoleName]) -> Result<Vec<PullConsumer>> {
        let earlier = self.check_unclaimed(server, addresses).await?;
        // A new consumer starts at once with the first message that is left, whatever a crash did to the old one.
        for consumer in earlier {
            let is_ours = consumer.name.ends_with(&self.name_suffix);
            if is_ours || addresses.iter().any(|role| is_for(server, &consumer, role)) {
                server.stream.delete_consumer(&consumer.name).await.map_err(|error| server.unreachable(error))?;
            }
        }
        let mut consumers = Vec::new();
        for role in addresses {
            let config = pull::Config {
                durable_name: Some(hex(role) + &self.name_suffix),
                description: Some(self.description.clone()),
                filter_subject: server.subject(role, '*'),
                ack_policy: AckPolicy::Explicit,
                max_ack_pending: 1,
                ..pull::Config::default()
            };
            // If another relay was faster, the server refuses, and the next session reports that relay.
            consumers.push(server.stream.create_consumer(config).await.map_err(|error| server.unreachable(error))?);
        }
        self.takes_over = false;
        Ok(consumers)
    }

    /// Returns all of the stream's consumers, or an error if another relay has claimed one of `addresses`.
    async fn check_unclaimed(&self, server: &Server, addresses: &[RoleName]) -> Result<Vec<Info>> {
        // After a power cut, the server shows our previous run as waiting for messages until its pull times out.
        let deadline = Instant::now() + PULL_TIMEOUT + Duration::from_secs(1);
        loop {
            let all = consumers(server).await?;
            let is_rival = |consumer: &&Info| {
                let is_running_clone =
                    consumer.num_waiting > 0 && consumer.config.description.as_ref() != Some(&self.description);
                !self.takes_over && (is_running_clone || !consumer.name.ends_with(&self.name_suffix))
            };
            let rival_for = |role| all.iter().filter(is_rival).find(|consumer| is_for(server, consumer, role));
            let Some((role, rival)) = addresses.iter().find_map(|role| Some((role, rival_for(role)?))) else {
                return Ok(all);
            };
            if rival.name.ends_with(&self.name_suffix) && Instant::now() < deadline {
                sleep(Duration::from_millis(500)).await;
                continue;
            }
            let holder = rival.config.description.clone().unwrap_or_else(|| rival.name.clone());
            return Err(if *role == RoleName::human() {
                Error::PersonClaimed { holder }
            } else {
                Error::Claimed { role: role.clone(), holder }
            });
        }
    }
}

pub(super) async fn is_claimed(server: &Server, address: &RoleName) -> Result<bool> {
    Ok(consumers(server).await?.iter().any(|consumer| is_for(server, consumer, address)))
}

async fn consumers(server: &Server) -> Result<Vec<Info>> {
    server.stream.consumers().try_collect().await.map_err(|error| server.unreachable(error))
}

fn is_for(server: &Server, consumer: &Info, address: &RoleName) -> bool {
    consumer.config.filter_subject == server.subject(address, '*')
}
