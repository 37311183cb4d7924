//! Parses the settings in `swarmforge/handoff-fs.toml`. Each error gives the line number and a suggested fix.

mod run;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Spanned;

pub use self::run::{Amount, Budget, Launch, RunSettings};
use self::run::{RunLayer, RunTable};
use super::checkout::Checkout;
use super::roles::Role;
use super::{BadLine, Error};
use crate::handoff::{Kind, Kinds, Notify, Priority, RoleName};
use crate::sys::text::parse_duration;

/// The value of `tasks.max_handoffs` where only `tasks.max_hops` is set.
const DEFAULT_MAX_HANDOFFS: u32 = 500;

/// Which daemon delivers mail and wakes agents: handoff-fs's own, or SwarmForge's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Deliverer {
    Own,
    /// SwarmForge's daemon, whose task board and approvals must not be bypassed.
    Handoffd,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct WakeSettings {
    pub message: Option<String>,
    /// The tmux keys that submit a wake-up message. `None` means Enter.
    pub keys: Option<Vec<String>>,
    /// Extra phrases that mean a dialog is open. Wake-ups are postponed while one is on screen.
    pub hold_if: Vec<String>,
    /// A command that wakes the agent, used instead of typing into tmux.
    pub command: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskSettings {
    pub notify: Notify,
    pub stale_after: Option<Duration>,
    pub max_attempts: Option<u32>,
    pub max_hops: Option<u32>,
    pub max_handoffs: Option<u32>,
}

/// The `[land]` settings.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LandSettings {
    /// The branch's name, which is safe in a command line.
    pub branch: String,
    /// The command that has to pass on the merged result.
    pub check: Option<Vec<String>>,
    /// The command that runs in the main checkout once the branch has moved.
    pub then: Option<Vec<String>>,
}

/// The `[relay]` settings. They are parsed even without the `relay` feature, to address roles on other machines.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RelaySettings {
    pub url: String,
    /// The swarm's name, which is safe in a NATS stream name or subject.
    pub swarm: String,
    /// It has no default, since `origin` is often public. Only `relay` itself needs it.
    pub git_remote: Option<String>,
    /// Whether to use a server that anyone on its network can use too.
    pub trusted_network: bool,
    /// The addresses that all machines share: `relay.roles` in order, then any related pools and their members.
    pub addresses: Vec<RoleName>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The paragraph that each task's text starts with. It may be empty.
    pub preamble: String,
    /// Read these two with `run_for`.
    pub run: RunLayer,
    pub roles: BTreeMap<RoleName, RunLayer>,
    pub protect_mail: bool,
    pub batch_limit: usize,
    pub delivery: Deliverer,
    /// Whether the project's SwarmForge has a task board. This is detected, not read from the file.
    pub has_board: bool,
    pub default_priority: Option<Priority>,
    pub tasks: TaskSettings,
    /// The program, with its arguments, that is run for each alert.
    pub alert_command: Option<Vec<String>>,
    pub wake: WakeSettings,
    pub kinds: Kinds,
    /// The members of each pool.
    pub pools: BTreeMap<RoleName, Vec<RoleName>>,
    pub archive_after: Option<Duration>,
    pub relay: Option<RelaySettings>,
    pub land: Option<LandSettings>,
}

impl Settings {
    /// Returns the role and pool names that are shared between machines, or nothing if no relay is configured.
    pub fn shared_addresses(&self) -> &[RoleName] {
        self.relay.as_ref().map_or(&[], |relay| &relay.addresses)
    }

    /// Reads the settings of a checkout that has no roles yet.
    pub fn load_without_roles(checkout: &Checkout) -> Result<Self, Error> {
        checkout.check_owner()?;
        Self::parse(checkout, checkout.read_setup_file(&checkout.settings_file())?.as_deref(), None)
    }

    /// Parses the settings file. Senders and pool members are checked against `roles`, if given.
    pub(super) fn parse(checkout: &Checkout, text: Option<&str>, roles: Option<&[Role]>) -> Result<Self, Error> {
        let names: Option<Vec<RoleName>> = roles.map(|roles| roles.iter().map(|role| role.name.clone()).collect());
        let parser = Parser { text: text.unwrap_or_default(), roles: names.as_deref() };
        parser.parse(checkout.has_board()).map_err(|bad| Error::BadLine(checkout.settings_file(), bad))
    }
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    protect_mail: Option<bool>,
    batch_limit: Option<Spanned<i64>>,
    delivery: Option<Deliverer>,
    default_priority: Option<Priority>,
    preamble: Option<Spanned<String>>,
    archive_after: Option<Spanned<String>>,
    pools: PoolsTable,
    run: RunTable,
    roles: BTreeMap<SpannedName, RunTable>,
    tasks: TasksTable,
    alert: AlertTable,
    wake: WakeTable,
    types: BTreeMap<Spanned<String>, TypeTable>,
    relay: Option<RelayTable>,
    land: Option<LandTable>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct LandTable {
    branch: Spanned<String>,
    check: Option<Spanned<Vec<String>>>,
    then: Option<Spanned<Vec<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct TasksTable {
    notify: Notify,
    stale_after: Option<Spanned<String>>,
    max_attempts: Option<Spanned<i64>>,
    max_hops: Option<Spanned<i64>>,
    max_handoffs: Option<Spanned<i64>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct AlertTable {
    command: Option<Spanned<Vec<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct WakeTable {
    message: Option<Spanned<String>>,
    keys: Option<Vec<Spanned<String>>>,
    hold_if: Vec<Spanned<String>>,
    command: Option<Spanned<Vec<String>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TypeTable {
    #[serde(default)]
    headers: Vec<Spanned<String>>,
    body: Option<Spanned<String>>,
    senders: Option<Vec<SpannedName>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct RelayTable {
    url: Spanned<String>,
    swarm: Spanned<String>,
    roles: Spanned<Vec<SpannedName>>,
    git_remote: Option<Spanned<String>>,
    #[serde(default)]
    trusted_network: bool,
}

type SpannedName = Spanned<RoleName>;
type PoolsTable = BTreeMap<SpannedName, Vec<SpannedName>>;
type ParseResult<T> = Result<T, BadLine>;

struct Parser<'a> {
    text: &'a str,
    /// This machine's roles, or `None` to skip checking role names against them.
    roles: Option<&'a [RoleName]>,
}

impl Parser<'_> {
    fn parse(&self, has_board: bool) -> ParseResult<Settings> {
        let file: File = toml::from_str(self.text)
            .map_err(|error| self.bad_line(error.span().map_or(0, |span| span.start), error.message().to_owned()))?;
        let mut settings = Settings {
            protect_mail: file.protect_mail.unwrap_or(true),
            delivery: file.delivery.unwrap_or(if has_board { Deliverer::Handoffd } else { Deliverer::Own }),
            has_board,
            batch_limit: self.count("batch_limit", &file.batch_limit)?.unwrap_or(100),
            default_priority: file.default_priority,
            tasks: TaskSettings {
                notify: file.tasks.notify,
                stale_after: self.duration(&file.tasks.stale_after)?,
                max_attempts: self.count("max_attempts", &file.tasks.max_attempts)?,
                max_hops: self.count("max_hops", &file.tasks.max_hops)?,
                max_handoffs: self.count("max_handoffs", &file.tasks.max_handoffs)?.or(file
                    .tasks
                    .max_hops
                    .as_ref()
                    .map(|_| DEFAULT_MAX_HANDOFFS)),
            },
            preamble: self.preamble(&file.preamble)?,
            run: self.read_run(&file.run)?,
            roles: BTreeMap::new(),
            alert_command: self.command(&file.alert.command)?,
            wake: self.read_wake(&file.wake)?,
            archive_after: self.duration(&file.archive_after)?,
            relay: file.relay.as_ref().map(|table| self.read_relay(table, &file.pools)).transpose()?,
            pools: BTreeMap::new(),
            kinds: Kinds::default(),
            land: None,
        };
        for (name, members) in &file.pools {
            settings.pools.insert(name.get_ref().clone(), self.read_pool(name, members, &settings)?);
        }
        settings.land = file.land.as_ref().map(|table| self.read_land(table, &settings)).transpose()?;
        for (name, table) in &file.roles {
            let is_land = settings.land.is_some() && *name.get_ref() == RoleName::land();
            if !settings.pools.contains_key(name.get_ref()) && !is_land {
                self.role("name", name, &settings)?;
            }
            settings.roles.insert(name.get_ref().clone(), self.read_run(table)?);
        }
        for (name, table) in &file.types {
            settings.kinds.insert(self.read_type(name, table, &settings)?);
        }
        Ok(settings)
    }

    fn read_pool(&self, name: &SpannedName, listed: &[SpannedName], settings: &Settings) -> ParseResult<Vec<RoleName>> {
        let pool = name.get_ref();
        let refuse = |problem: String| Err(self.bad_line(name.span().start, problem));
        let mut taken = self.roles.into_iter().flatten().chain(settings.pools.keys());
        if pool.is_reserved_address() || taken.any(|other| other.eq_ignore_case(pool)) {
            return refuse(format!("the pool {pool} has the name of a role or of another address; rename it"));
        }
        if listed.is_empty() {
            return refuse(format!("the pool {pool} is empty; give it a member, or remove it"));
        }
        let mut members = Vec::new();
        for member in listed {
            let member = self.role("member", member, settings)?;
            if !members.contains(&member) {
                members.push(member);
            }
        }
        let is_here = |member: &RoleName| self.roles.is_none_or(|roles| roles.contains(member));
        match members.iter().find(|member| !is_here(member)) {
            Some(other) if members.iter().any(is_here) => {
                refuse(format!("{other} is no role of this machine, and all of the pool {pool} must be on one"))
            }
            _ => Ok(members),
        }
    }

    fn read_land(&self, table: &LandTable, settings: &Settings) -> ParseResult<LandSettings> {
        let mut names =
            self.roles.into_iter().flatten().chain(settings.pools.keys()).chain(settings.shared_addresses());
        if let Some(name) = names.find(|name| name.eq_ignore_case(&RoleName::land())) {
            let problem = format!("[land] needs the address {name}, which a role or a pool has; rename that");
            return Err(self.bad_line(table.branch.span().start, problem));
        }
        let is_plain = |part: &str| {
            part.starts_with(char::is_alphanumeric)
                && part.chars().all(|c| c.is_alphanumeric() || "-_.".contains(c))
                && !(part.ends_with(".lock") || part.ends_with('.') || part.contains(".."))
        };
        let is_branch = |name: &String| name.len() <= 200 && name != "HEAD" && name.split('/').all(is_plain);
        let problem = "branch must be a branch's name, of letters, digits, `-`, `_`, `.` and `/`";
        Ok(LandSettings {
            branch: self.require(&table.branch, is_branch, problem)?,
            check: self.command(&table.check)?,
            then: self.command(&table.then)?,
        })
    }

    fn read_relay(&self, table: &RelayTable, pools: &PoolsTable) -> ParseResult<RelaySettings> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
        let is_token = |name: &String| (1..=64).contains(&name.len()) && name.bytes().all(is_allowed);
        let is_remote = |name: &String| !(name.is_empty() || name.starts_with('-') || name.contains(char::is_control));
        let remote = |name| self.require(name, is_remote, "git_remote must name a remote, such as \"origin\"");
        Ok(RelaySettings {
            url: self.check(&table.url, |url| checked_url(url.trim()).map_err(str::to_owned))?,
            swarm: self.require(&table.swarm, is_token, "swarm must be 1 to 64 ASCII letters, digits, `-` and `_`")?,
            git_remote: table.git_remote.as_ref().map(remote).transpose()?,
            trusted_network: table.trusted_network,
            addresses: self.relay_addresses(table, pools)?,
        })
    }

    fn relay_addresses(&self, table: &RelayTable, pools: &PoolsTable) -> ParseResult<Vec<RoleName>> {
        let listed = self.require(&table.roles, |all| !all.is_empty(), "roles must list the roles of every machine")?;
        let whole_pools = pools.iter().map(|(pool, members)| [pool].into_iter().chain(members));
        let shared_pools = whole_pools.filter(|names| names.clone().any(|name| listed.contains(name)));
        let local_names: Vec<_> = self.roles.into_iter().flatten().chain(pools.keys().map(Spanned::get_ref)).collect();
        let mut addresses: Vec<RoleName> = Vec::new();
        for name in listed.iter().chain(shared_pools.flatten()) {
            let is_misspelling = |other: &&RoleName| other.eq_ignore_case(name.get_ref()) && *other != name.get_ref();
            let name =
                self.check(name, |name| match local_names.iter().copied().chain(&addresses).find(is_misspelling) {
                    _ if name.is_reserved_address() => Err(format!("{name} is no role; leave it out")),
                    Some(other) => Err(format!("{name} and {other} differ only in letter case; spell them alike")),
                    None => Ok(name.clone()),
                })?;
            if !addresses.contains(&name) {
                addresses.push(name);
            }
        }
        Ok(addresses)
    }

    fn role(&self, what: &str, name: &SpannedName, settings: &Settings) -> ParseResult<RoleName> {
        let is_shared = settings.shared_addresses().contains(name.get_ref());
        self.check(name, |name| match self.roles.filter(|roles| !roles.contains(name) && !is_shared) {
            Some(roles) => Err(format!("the {what} {name} is no role; use: {}", RoleName::join(roles, ", "))),
            None => Ok(name.clone()),
        })
    }

    fn preamble(&self, value: &Option<Spanned<String>>) -> ParseResult<String> {
        const MAX_BYTES: usize = 2000;
        let Some(value) = value else { return Ok("Re-read your role and constitution.".to_owned()) };
        let problem = format!("the preamble is over {MAX_BYTES} bytes; shorten it");
        Ok(self.require(value, |text| text.len() <= MAX_BYTES, &problem)?.trim().to_owned())
    }

    fn read_wake(&self, table: &WakeTable) -> ParseResult<WakeSettings> {
        let has_text = |text: &String| !text.trim().is_empty();
        let is_one_line = |text: &String| has_text(text) && !text.contains(char::is_control);
        let is_key = |key: &String| is_one_line(key) && !key.contains(char::is_whitespace);
        let message = |text| self.require(text, is_one_line, "message must be one line of text");
        let key =
            |key| self.require(key, is_key, "each of keys must be one tmux key name, such as \"C-m\" or \"Enter\"");
        let phrase = |phrase| self.require(phrase, has_text, "a phrase of hold_if is empty");
        Ok(WakeSettings {
            message: table.message.as_ref().map(message).transpose()?,
            keys: table.keys.as_ref().map(|keys| keys.iter().map(key).collect()).transpose()?,
            hold_if: table.hold_if.iter().map(phrase).collect::<ParseResult<_>>()?,
            command: self.command(&table.command)?,
        })
    }

    fn count<T: TryFrom<i64>>(&self, name: &str, value: &Option<Spanned<i64>>) -> ParseResult<Option<T>> {
        let read = |&count: &i64| match T::try_from(count) {
            Ok(converted) if count > 0 => Ok(converted),
            _ => Err(format!("{name} must be 1 or more")),
        };
        value.as_ref().map(|value| self.check(value, read)).transpose()
    }

    fn duration(&self, value: &Option<Spanned<String>>) -> ParseResult<Option<Duration>> {
        value.as_ref().map(|value| self.check(value, |text| parse_duration(text))).transpose()
    }

    fn command(&self, value: &Option<Spanned<Vec<String>>>) -> ParseResult<Option<Vec<String>>> {
        let names_a_program = |words: &Vec<String>| words.first().is_some_and(|program| !program.is_empty());
        let problem = "command must start with a program, as in [\"notify-send\", \"mail\"]";
        value.as_ref().map(|value| self.require(value, names_a_program, problem)).transpose()
    }

    fn read_type(&self, name: &Spanned<String>, table: &TypeTable, settings: &Settings) -> ParseResult<Kind> {
        let mut kind = self.check(name, |name| match settings.kinds.find(name) {
            Some(kind) if kind.is_built_in() => Ok(kind.clone()),
            Some(Kind { name, .. }) => {
                Err(format!("the type `{name}` is defined twice; letter case does not tell types apart"))
            }
            None => Kind::new(name),
        })?;
        for header in &table.headers {
            self.check(header, |header| kind.require(header))?;
        }
        if let Some(body) = &table.body {
            self.check(body, |body| kind.set_body(body))?;
        }
        if let Some(senders) = &table.senders {
            let senders = senders.iter().map(|sender| self.role("sender", sender, settings));
            kind.senders = Some(senders.collect::<Result<_, _>>()?);
        }
        Ok(kind)
    }

    fn require<T: Clone>(&self, value: &Spanned<T>, is_ok: impl Fn(&T) -> bool, problem: &str) -> ParseResult<T> {
        self.check(value, |value| if is_ok(value) { Ok(value.clone()) } else { Err(problem.to_owned()) })
    }

    fn check<T, U>(&self, value: &Spanned<T>, read: impl FnOnce(&T) -> Result<U, String>) -> ParseResult<U> {
        read(value.get_ref()).map_err(|problem| self.bad_line(value.span().start, problem))
    }

    fn bad_line(&self, offset: usize, problem: String) -> BadLine {
        BadLine { line: self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1, problem }
    }
}

fn checked_url(url: &str) -> Result<String, &'static str> {
    let is_host = |host: &str| !host.is_empty() && !host.contains(|c: char| c.is_whitespace() || c.is_control());
    match url.split_once("://") {
        _ if url.contains('@') => Err("keep secrets out of the url; set NATS_TOKEN, or NATS_USER and NATS_PASSWORD"),
        Some(("nats" | "tls", host)) if is_host(host) => Ok(url.to_owned()),
        _ => Err("url must be like \"nats://HOST:4222\" or \"tls://HOST:4222\""),
    }
}
