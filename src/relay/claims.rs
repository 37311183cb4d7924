//! Makes sure that only one machine receives the mail for each address. A relay claims an address by creating its
//! JetStream consumer, and the server allows only one consumer for each subject.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, Info, PullConsumer, pull};
use async_nats::jetstream::stream::ConsumerErrorKind;
use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep};

use super::server::{PULL_TIMEOUT, Server, hex};
use super::{Error, Result};
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::sys::text::printable_path;

/// How this relay identifies itself to the other machines.
pub(super) struct RelayIdentity {
    /// The suffix of this checkout's JetStream consumer names, by which the relay recognises its own consumers.
    consumer_suffix: String,
    /// The description put on this relay's consumers. It differs for each run, to tell cloned machines apart.
    description: String,
    /// Whether `--take-over` is still pending. It applies only once, so that two relays never fight over a role.
    takes_over: bool,
    /// Numbers the statuses that this relay sends. Each start of it begins above all the numbers of the one before.
    pub last_serial: Arc<AtomicU64>,
}

impl RelayIdentity {
    pub fn new(checkout: &Checkout, takes_over: bool) -> io::Result<Self> {
        let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
        let random = RandomState::new().hash_one(());
        Ok(Self {
            consumer_suffix: format!("-{:016x}", checkout.machine_id(random)?),
            description: format!("{host}:{}, run {:04x}", printable_path(&checkout.root), random as u16),
            takes_over,
            last_serial: Arc::new((u64::from(checkout.count_relay_start()) << 32).into()),
        })
    }

    /// Claims `addresses` by creating a JetStream consumer for each, in order. Deletes this checkout's older consumers.
    pub async fn claim(&mut self, server: &Server, addresses: &[RoleName]) -> Result<Vec<PullConsumer>> {
        let earlier = self.check_unclaimed(server, addresses).await?;
        // Delete the old consumers: a new one starts at the first remaining message, whatever a crash did to the old.
        for consumer in earlier {
            let is_ours = consumer.name.ends_with(&self.consumer_suffix);
            if is_ours || addresses.iter().any(|role| is_consumer_for(server, &consumer, role)) {
                server.stream.delete_consumer(&consumer.name).await.map_err(|error| server.unreachable(error))?;
            }
        }
        let mut consumers = Vec::new();
        for role in addresses {
            let config = pull::Config {
                durable_name: Some(hex(role) + &self.consumer_suffix),
                description: Some(self.description.clone()),
                filter_subject: server.subject(role, '*'),
                ack_policy: AckPolicy::Explicit,
                max_ack_pending: 1,
                ..pull::Config::default()
            };
            // Create the consumer. This fails if another relay got there first, and the next session names that relay.
            consumers.push(server.stream.create_consumer(config).await.map_err(|error| match error.kind() {
                ConsumerErrorKind::JetStream(cause) => Error::of_jetstream(server.url(), &cause),
                _ => server.unreachable(error),
            })?);
        }
        self.takes_over = false;
        Ok(consumers)
    }

    /// Returns all of the stream's consumers, or an error if another relay has claimed one of `addresses`.
    async fn check_unclaimed(&self, server: &Server, addresses: &[RoleName]) -> Result<Vec<Info>> {
        // Allow time for our previous run's pull request to expire: after a power cut it looks like a rival relay.
        let deadline = Instant::now() + PULL_TIMEOUT + Duration::from_secs(1);
        loop {
            let all = consumers(server).await?;
            let is_rival = |consumer: &&Info| {
                let is_running_clone =
                    consumer.num_waiting > 0 && consumer.config.description.as_ref() != Some(&self.description);
                !self.takes_over && (is_running_clone || !consumer.name.ends_with(&self.consumer_suffix))
            };
            let rival_for = |role| all.iter().filter(is_rival).find(|consumer| is_consumer_for(server, consumer, role));
            let Some((role, rival)) = addresses.iter().find_map(|role| Some((role, rival_for(role)?))) else {
                return Ok(all);
            };
            if rival.name.ends_with(&self.consumer_suffix) && Instant::now() < deadline {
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
    Ok(consumers(server).await?.iter().any(|consumer| is_consumer_for(server, consumer, address)))
}

async fn consumers(server: &Server) -> Result<Vec<Info>> {
    server.stream.consumers().try_collect().await.map_err(|error| server.unreachable(error))
}

fn is_consumer_for(server: &Server, consumer: &Info, address: &RoleName) -> bool {
    consumer.config.filter_subject == server.subject(address, '*')
}
