//! Running `alert.command` once for each thing that needs the person. What it says is only in the environment.

use std::collections::{BTreeSet, HashMap};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::agents::wake::{COMMAND_TIME_LIMIT, WakeErrors};
use crate::handoff::RoleName;
use crate::handoff::name::StandardName;
use crate::inspect::checks::{self, Concern, Topic};
use crate::project::{Checkout, RoleKind};
use crate::queue::send::unsent;
use crate::queue::{Mailbox, Swarm};
use crate::store::{Folder, if_present, layout};
use crate::sys::child::run_with_timeout;

/// A busy swarm is looked at no more often than this.
const MIN_GAP: Duration = Duration::from_millis(200);
/// Much that looks wrong for an instant, such as a draft that is being written, is not.
const TIME_TO_PASS: Duration = Duration::from_millis(800);
/// Work and drafts become concerns by growing old, which raises no signal.
const GAP_WITH_WORK: Duration = Duration::from_secs(10);

/// What the daemon's main thread and the alerts have to tell each other.
#[derive(Default)]
pub struct Warnings {
    pub of_daemon: Mutex<Vec<String>>,
    /// Why the last alert failed, if it did.
    pub of_alerts: Mutex<Option<String>>,
}

struct Alert {
    command: Command,
    key: String,
}

/// The keys of the concerns that the command has been run for. They outlast the daemon.
struct Given {
    checkout: Checkout,
    keys: BTreeSet<String>,
}

impl Given {
    fn save(&self) {
        if let Err(error) = self.checkout.save_alerts_given(&self.keys.iter().collect::<Vec<_>>()) {
            log::warn!("alerts may be given again after a restart: {error}");
        }
    }
}

pub struct Alerts {
    warnings: Arc<Warnings>,
    given: Arc<Mutex<Given>>,
    /// The concerns of the last look: since when each has stood, or `None` once it has been handed to `runner`.
    standing: HashMap<String, Option<Instant>>,
    /// The count of changes at the last look, and its time.
    last_look: Option<(u64, Instant)>,
    due: Option<Instant>,
    started: Timestamp,
    runner: Option<Sender<Alert>>,
}

impl Alerts {
    pub fn new(swarm: &Swarm, warnings: Arc<Warnings>) -> Self {
        let checkout = &swarm.project.checkout;
        let keys: BTreeSet<String> = checkout.alerts_given().into_iter().collect();
        let standing = keys.iter().map(|key| (key.clone(), None)).collect();
        let given = Arc::new(Mutex::new(Given { checkout: checkout.clone(), keys }));
        Self { warnings, given, standing, last_look: None, due: None, started: swarm.clock.now(), runner: None }
    }

    /// Returns when to look again, if nothing changes before then.
    pub fn look(&mut self, swarm: &Swarm, changes: u64, wake_errors: &WakeErrors) -> Option<Instant> {
        let Some(words) = &swarm.project.settings.alert_command else {
            *self.warnings.of_alerts.lock() = None;
            return None;
        };
        let now = swarm.clock.instant();
        match self.last_look {
            Some((seen, _)) if seen == changes && self.due.is_none_or(|due| due > now) => return self.due,
            Some((_, at)) if now < at + MIN_GAP => return Some(at + MIN_GAP),
            _ => {}
        }
        let Survey { concerns, is_whole, has_work, .. } = self.survey(swarm, wake_errors);
        if is_whole {
            self.forget_all_but(&concerns);
        }
        for concern in concerns {
            let since = self.standing.entry(concern.key.clone()).or_insert(Some(now));
            if since.take_if(|since| concern.topic == Topic::MailForHuman || now >= *since + TIME_TO_PASS).is_some() {
                self.give(swarm, words, &concern);
            }
        }
        let confirmations = self.standing.values().flatten().map(|&since| since + TIME_TO_PASS);
        self.due =
            confirmations.filter(|&due| due > now).chain((has_work || !is_whole).then(|| now + GAP_WITH_WORK)).min();
        // The gap is counted from the end of a look, so that a long one cannot take all of the time.
        self.last_look = Some((changes, swarm.clock.instant()));
        self.due
    }

    /// A concern that has gone is new if it comes back.
    fn forget_all_but(&mut self, concerns: &[Concern]) {
        let keys: BTreeSet<&String> = concerns.iter().map(|concern| &concern.key).collect();
        self.standing.retain(|key, _| keys.contains(key));
        let mut given = self.given.lock();
        if given.keys.iter().any(|key| !keys.contains(key)) {
            given.keys.retain(|key| keys.contains(key));
            given.save();
        }
    }

    fn survey(&self, swarm: &Swarm, wake_errors: &WakeErrors) -> Survey {
        const LATELY: SignedDuration = SignedDuration::from_mins(1);
        let mail_since = swarm.clock.now().checked_sub(LATELY).unwrap_or(self.started).max(self.started);
        let mut survey = Survey { concerns: Vec::new(), is_whole: true, has_work: false, mail_since };
        let mut readable = Vec::new();
        for mailbox in swarm.mailboxes() {
            let (roles, problem) =
                (mailbox.roles(), survey.add(swarm, mailbox).inspect(|_| readable.push(mailbox.as_ref())));
            survey.is_whole &= !problem.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::NotFound);
            let problem = if_present(problem).err().map(|error| checks::unreadable(&error));
            let problems: Vec<String> = problem.into_iter().chain(checks::of_worktree(mailbox)).collect();
            let of_role = |role: &RoleName| {
                problems.iter().map(|text| Concern::new(Some(role), text.clone())).collect::<Vec<_>>()
            };
            survey.concerns.extend(roles.names.iter().flat_map(of_role));
        }
        survey.concerns.extend(checks::of_swarm(swarm, &readable));
        survey.concerns.extend(wake_errors.all().into_iter().map(|(role, text)| Concern::new(Some(&role), text)));
        survey.concerns.extend(self.warnings.of_daemon.lock().iter().map(|text| Concern::new(None, text.clone())));
        survey
    }

    /// The commands run one after another, on a thread that holds up nothing else.
    fn give(&mut self, swarm: &Swarm, words: &[String], concern: &Concern) {
        let Some((program, arguments)) = words.split_first() else { return };
        let mut command = Command::new(program);
        command.args(arguments).current_dir(&swarm.project.checkout.root).env("HANDOFF_ALERT", concern.line());
        command.env("HANDOFF_ROLE", concern.role.as_ref().map_or("", RoleName::as_str));
        let runner = self.runner.get_or_insert_with(|| start_runner(self.given.clone(), self.warnings.clone()));
        if runner.send(Alert { command, key: concern.key.clone() }).is_err() {
            self.runner = None;
            self.standing.insert(concern.key.clone(), Some(swarm.clock.instant()));
        }
    }
}

fn start_runner(given: Arc<Mutex<Given>>, warnings: Arc<Warnings>) -> Sender<Alert> {
    let (sender, alerts) = channel();
    let run = move || {
        for Alert { mut command, key } in alerts {
            let failure = run_with_timeout(&mut command, COMMAND_TIME_LIMIT).err();
            let failure =
                failure.map(|error| format!("the last alert failed: {error}; correct `command` under [alert]"));
            *warnings.of_alerts.lock() = failure.inspect(|failure| log::warn!("{failure}"));
            let mut given = given.lock();
            given.keys.insert(key);
            given.save();
        }
    };
    if let Err(error) = thread::Builder::new().name("alert".to_owned()).spawn(run) {
        log::warn!("cannot run alert.command for now: {error}");
    }
    sender
}

struct Survey {
    concerns: Vec<Concern>,
    /// False if a concern may be missing only because something could not be read.
    is_whole: bool,
    has_work: bool,
    /// The person's mail from this time on counts even if it has been completed.
    mail_since: Timestamp,
}

impl Survey {
    fn add(&mut self, swarm: &Swarm, mailbox: &Mailbox) -> io::Result<()> {
        drop(mailbox.index()?);
        let work = mailbox.work_in_process()?;
        self.has_work |= mailbox.has_agents() && !work.is_empty() || !mailbox.handoffs_in(Folder::Outbox)?.is_empty();
        // No change in a mailbox tells that the relay has died.
        self.has_work |= mailbox.is_elsewhere();
        self.concerns.extend(checks::of_mailbox(swarm, mailbox, &work, &unsent::list(swarm, mailbox)?)?);
        if mailbox.kind() == RoleKind::Human {
            // A reader that is blocked for the person's mail claims it at once, and may be done with it by now.
            let mut taken = mailbox.handoffs_in(Folder::Completed)?;
            let is_new = |name: StandardName| name.ticket.time.as_second() >= self.mail_since.as_second();
            taken.retain(|path| StandardName::parse(layout::file_name(path)).is_some_and(is_new));
            taken.extend(mailbox.handoffs_in(Folder::InProcess)?);
            self.concerns.extend(checks::mail_for_human(mailbox, taken)?);
        }
        Ok(())
    }
}
