//! Parses and checks the settings file. Each error gives the line number and a suggested fix.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::run::RunTable;
use super::{Deliverer, LandSettings, RelaySettings, Settings, TaskSettings, WakeSettings};
use crate::handoff::{Kind, Kinds, Notify, Priority, RoleName};
use crate::project::BadLine;
use crate::sys::text::parse_duration;

/// The value of `tasks.max_handoffs` where only `tasks.max_hops` is set.
const DEFAULT_MAX_HANDOFFS: u32 = 500;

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
pub(super) type ParseResult<T> = Result<T, BadLine>;

pub(super) struct Parser<'a> {
    pub text: &'a str,
    /// This machine's roles, or `None` to skip checking role names against them.
    pub roles: Option<&'a [RoleName]>,
}

impl Parser<'_> {
    pub fn parse(&self, has_board: bool) -> ParseResult<Settings> {
        let file: File = toml::from_str(self.text)
            .map_err(|error| self.bad_line(error.span().map_or(0, |span| span.start), error.message().to_owned()))?;
        let default_max_handoffs = file.tasks.max_hops.is_some().then_some(DEFAULT_MAX_HANDOFFS);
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
                max_handoffs: self.count("max_handoffs", &file.tasks.max_handoffs)?.or(default_max_handoffs),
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

    pub fn duration(&self, value: &Option<Spanned<String>>) -> ParseResult<Option<Duration>> {
        value.as_ref().map(|value| self.check(value, |text| parse_duration(text))).transpose()
    }

    pub fn command(&self, value: &Option<Spanned<Vec<String>>>) -> ParseResult<Option<Vec<String>>> {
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

    pub fn require<T: Clone>(&self, value: &Spanned<T>, is_ok: impl Fn(&T) -> bool, problem: &str) -> ParseResult<T> {
        self.check(value, |value| if is_ok(value) { Ok(value.clone()) } else { Err(problem.to_owned()) })
    }

    pub fn check<T, U>(&self, value: &Spanned<T>, read: impl FnOnce(&T) -> Result<U, String>) -> ParseResult<U> {
        read(value.get_ref()).map_err(|problem| self.bad_line(value.span().start, problem))
    }

    pub fn bad_line(&self, offset: usize, problem: String) -> BadLine {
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
