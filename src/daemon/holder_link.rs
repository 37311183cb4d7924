//! The daemon's side of its link with the holder. If the holder dies, the daemon starts another.

use std::io;
use std::process::Child;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::deposit::{Deposit, HOLDER_COMMAND, Message};
use crate::project::Checkout;
use crate::service::Instance;
use crate::sys::Clock;
use crate::sys::channel::Channel;

pub(super) struct HolderLink {
    checkout: Checkout,
    pub instance: Instance,
    state: Mutex<State>,
}

struct State {
    channel: Arc<Channel>,
    deposit: Deposit,
    is_stopping: bool,
}

impl HolderLink {
    pub fn new(checkout: Checkout, instance: Instance, channel: Channel) -> Self {
        let state = State { channel: Arc::new(channel), deposit: Deposit::default(), is_stopping: false };
        Self { checkout, instance, state: Mutex::new(state) }
    }

    /// Passes `deposit` to the holder, unless it is the same as the last. The note changes whenever the files do.
    pub fn deposit(&self, deposit: Deposit) {
        let mut state = self.state.lock();
        if deposit.note != state.deposit.note || deposit.alert_command != state.deposit.alert_command {
            // If the holder has died, the next one gets the deposit.
            let _ = deposit.send(&state.channel);
            state.deposit = deposit;
        }
    }

    pub fn tell(&self, message: &Message) -> io::Result<()> {
        let mut state = self.state.lock();
        state.is_stopping |= matches!(message, Message::Stopping);
        state.channel.send(message, [])
    }

    /// Starts a new holder each time that one dies, until the daemon begins to stop.
    pub fn keep_holder_running(&self) -> ! {
        /// The shortest time between two starts, for a holder that cannot run.
        const MIN_INTERVAL: Duration = Duration::from_millis(200);
        let clock = Clock::system();
        let mut holder: Option<Child> = None;
        loop {
            let since = clock.instant();
            let channel = self.state.lock().channel.clone();
            // The holder sends nothing more, so this returns when it has gone.
            let _ = channel.receive::<Message>();
            if let Some(mut holder) = holder.take() {
                let _ = holder.wait();
            }
            clock.sleep(MIN_INTERVAL.saturating_sub(clock.since(since)));
            let mut state = self.state.lock();
            if state.is_stopping {
                continue;
            }
            match state.deposit.start_partner(None, HOLDER_COMMAND, &self.checkout, &self.instance) {
                Ok((channel, child)) => {
                    log::warn!("the holder has died, and pid {} takes its place", child.id());
                    state.channel = Arc::new(channel);
                    holder = Some(child);
                }
                Err(error) => log::debug!("cannot start a holder: {error}"),
            }
        }
    }
}
