//! Keeping each address on one machine. A claim is a consumer, and a work queue allows only one for any subject.

use std::hash::{BuildHasher, RandomState};
use std::io;
use std::time::Duration;

use async_nats::jetstream::consumer::{AckPolicy, Info, PullConsumer, pull};
use futures_util::TryStreamExt;
use tokio::time::{Instant, sleep};

use super::Error;
use super::error::Result;
use super::server::{ONE_WAIT, Server, hex};
use crate::handoff::RoleName;
use crate::project::Checkout;
use crate::sys::text::printable_path;

/// This relay, as other machines know it.
pub(super) struct Claimant {
    /// How the names of this checkout's consumers end.
    ending: String,
    /// It differs for each run, so it tells apart two machines that were copied from one image.
    description: String,
    /// It is cleared once it has been done, so that two relays never take turns.
    takes_over: bool,
}

impl Claimant {
    pub fn new(checkout: &Checkout, takes_over: bool) -> io::Result<Self> {
        let (host, random) =
            (rustix::system::uname().nodename().to_string_lossy().into_owned(), RandomState::new().hash_one(()));
        Ok(Self {
            ending: format!("-{:016x}", checkout.machine_id(random)?),
            description: format!("{host}:{}, run {:04x}", printable_path(&checkout.root), random as u16),
            takes_over,
        })
    }

    /// Gives a consumer for each address, in order, and gives up any other that this checkout had.
    pub async fn claim(&mut self, server: &Server, addresses: &[RoleName]) -> Result<Vec<PullConsumer>> {
        let earlier = self.unless_claimed_by_another(server, addresses).await?;
        // A new consumer starts at once with the first message that is left, whatever a crash did to the old one.
        for consumer in earlier {
            if consumer.name.ends_with(&self.ending) || addresses.iter().any(|role| is_for(server, &consumer, role)) {
                server.stream.delete_consumer(&consumer.name).await.map_err(|error| server.lost(error))?;
            }
        }
        let mut consumers = Vec::new();
        for role in addresses {
            let config = pull::Config {
                durable_name: Some(hex(role) + &self.ending),
                description: Some(self.description.clone()),
                filter_subject: server.subject(role, '*'),
                ack_policy: AckPolicy::Explicit,
                max_ack_pending: 1,
                ..pull::Config::default()
            };
            // If a rival has been quicker, the server refuses, and the next session names the rival.
            consumers.push(server.stream.create_consumer(config).await.map_err(|error| server.lost(error))?);
        }
        self.takes_over = false;
        Ok(consumers)
    }

    /// Returns all the consumers that there are.
    async fn unless_claimed_by_another(&self, server: &Server, addresses: &[RoleName]) -> Result<Vec<Info>> {
        // An earlier run that has lost its power seems to be waiting for messages until then.
        let deadline = Instant::now() + ONE_WAIT + Duration::from_secs(1);
        loop {
            let all = consumers(server).await?;
            let is_rival = |consumer: &&Info| {
                let is_a_live_twin =
                    consumer.num_waiting > 0 && consumer.config.description.as_ref() != Some(&self.description);
                !self.takes_over && (is_a_live_twin || !consumer.name.ends_with(&self.ending))
            };
            let rival_for =
                |role| Some((role, all.iter().filter(is_rival).find(|consumer| is_for(server, consumer, role))?));
            let Some((role, rival)) = addresses.iter().find_map(rival_for) else { return Ok(all) };
            if rival.name.ends_with(&self.ending) && Instant::now() < deadline {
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
    server.stream.consumers().try_collect().await.map_err(|error| server.lost(error))
}

fn is_for(server: &Server, consumer: &Info, address: &RoleName) -> bool {
    consumer.config.filter_subject == server.subject(address, '*')
}
