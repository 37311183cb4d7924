//! Repeats a request while a mailbox is locked or the daemon restarts, so that it takes effect exactly once.

use std::time::Duration;

use super::Agent;
use super::link::{Link, RequestError};
use crate::project::run_record::AttemptId;
use crate::queue::LOCK_TIMEOUT;
use crate::service::{Call, DAEMON_TIMEOUT, Error, Request, Response, confined};
use crate::sys::Clock;

impl Agent {
    pub(super) fn ask(&self, call: Call) -> Result<Response, Error> {
        self.ask_or_serve(call, Link::serve_locally)
    }

    /// Retries `call` until it gets a response. `serve_locally` handles the call if the daemon does not.
    pub(super) fn ask_or_serve(
        &self,
        call: Call,
        mut serve_locally: impl FnMut(&Link, &Request) -> Result<Response, Error>,
    ) -> Result<Response, Error> {
        let clock = Clock::system();
        let mut request = Request::new(self.caller.clone(), call, clock.now());
        let start = clock.instant();
        let mut link = self.link()?;
        if let Some(attempt) = AttemptId::confining_this_process(&self.checkout) {
            // The kernel or the daemon would refuse this too, but might not say why.
            confined::check(&link.swarm.project, &attempt, &self.worktree, &request.call)?;
        }
        if request.call.ends_work() {
            link.await_drafts();
        }
        let mut disconnected_at = None;
        loop {
            request.is_last_try = clock.since(start) >= LOCK_TIMEOUT;
            let from_daemon = link.ask_daemon(&request).transpose();
            match from_daemon.unwrap_or_else(|| serve_locally(&link, &request).map_err(RequestError::Failed)) {
                Ok(response) => return Ok(response),
                Err(RequestError::Failed(Error::Locked { .. })) if !request.is_last_try => {
                    if link.is_behind_new_mount() {
                        link = self.link().map_err(|error| self.error_after_retry(&request, error))?;
                    }
                }
                Err(RequestError::Failed(error)) => return Err(self.error_after_retry(&request, error)),
                Err(RequestError::Disconnected { was_sent }) => {
                    if was_sent {
                        request.is_repeat = true;
                        disconnected_at = None;
                    }
                    if clock.since(*disconnected_at.get_or_insert(clock.instant())) > DAEMON_TIMEOUT {
                        let error = Error::NoAnswer { mailbox: link.mailbox.path(), cause: "it has ended".to_owned() };
                        return Err(self.error_after_retry(&request, error));
                    }
                    let relinked = link.clear_dead_mounts().and_then(|()| self.link());
                    link = relinked.map_err(|error| self.error_after_retry(&request, error))?;
                }
            }
            clock.back_off(start, Duration::from_millis(20));
        }
    }

    /// Replaces `error` with `AnswerLost` if a retried change could not find out whether its first try took effect.
    fn error_after_retry(&self, request: &Request, error: Error) -> Error {
        let call = &request.call;
        let is_change = call.is_send()
            || call.ends_work()
            || call.is_control()
            || matches!(call, Call::PutBack { .. } | Call::Relay(_));
        let could_not_read = matches!(error, Error::Project(_) | Error::Locked { .. } | Error::NoAnswer { .. });
        if request.is_repeat && is_change && could_not_read { self.answer_lost() } else { error }
    }
}
