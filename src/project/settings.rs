//! `swarmforge/handoff-fs.toml`.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::{BadLine, Checkout, Error};
use crate::handoff::text::parse_span;
use crate::handoff::{Kind, Kinds, Notify, Priority, RoleName};

/// Who moves mail from outboxes to inboxes, and wakes its readers.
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
    /// The tmux keys that submit it, if not Enter.
    pub keys: Option<Vec<String>>,
    /// More phrases that mark a dialog.
    pub hold_if: Vec<String>,
    /// A program and its arguments, to run instead of tmux.
    pub command: Option<Vec<String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TaskSettings {
    pub notify: Notify,
    pub stale_after: Option<Duration>,
    pub max_attempts: Option<u32>,
    pub max_hops: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RunSettings {
    pub command: Option<Vec<String>>,
    pub must_finish: bool,
    pub timeout: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// The paragraph that each task's text starts with. It may be empty.
    pub preamble: String,
    pub run: RunSettings,
    pub protect_mail: bool,
    pub batch_limit: usize,
    pub delivery: Deliverer,
    /// Whether the project's SwarmForge has a task board. This is found, not set.
    pub has_board: bool,
    pub default_priority: Option<Priority>,
    pub tasks: TaskSettings,
    /// A program and its arguments.
    pub alert_command: Option<Vec<String>>,
    pub wake: WakeSettings,
    pub kinds: Kinds,
    /// Each with its members.
    pub pools: BTreeMap<RoleName, Vec<RoleName>>,
    pub archive_after: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            preamble: "Re-read your role and constitution.".to_owned(),
            run: RunSettings::default(),
            protect_mail: true,
            batch_limit: 100,
            delivery: Deliverer::Own,
            has_board: false,
            default_priority: None,
            tasks: TaskSettings::default(),
            alert_command: None,
            wake: WakeSettings::default(),
            kinds: Kinds::default(),
            pools: BTreeMap::new(),
            archive_after: None,
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    protect_mail: Option<bool>,
    batch_limit: Option<Spanned<i64>>,
    delivery: Option<Deliverer>,
    default_priority: Option<Priority>,
    preamble: Option<Spanned<String>>,
    archive_after: Option<Spanned<String>>,
    #[serde(default)]
    pools: BTreeMap<Spanned<RoleName>, Vec<Spanned<RoleName>>>,
    #[serde(default)]
    run: RunTable,
    #[serde(default)]
    tasks: TasksTable,
    #[serde(default)]
    alert: AlertTable,
    #[serde(default)]
    wake: WakeTable,
    #[serde(default)]
    types: BTreeMap<Spanned<String>, TypeTable>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct TasksTable {
    #[serde(default)]
    notify: Notify,
    stale_after: Option<Spanned<String>>,
    max_attempts: Option<Spanned<i64>>,
    max_hops: Option<Spanned<i64>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RunTable {
    command: Option<Spanned<Vec<String>>>,
    #[serde(default)]
    must_finish: bool,
    timeout: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct AlertTable {
    command: Option<Spanned<Vec<String>>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct WakeTable {
    message: Option<Spanned<String>>,
    keys: Option<Vec<Spanned<String>>>,
    #[serde(default)]
    hold_if: Vec<Spanned<String>>,
    command: Option<Spanned<Vec<String>>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TypeTable {
    #[serde(default)]
    headers: Vec<Spanned<String>>,
    body: Option<Spanned<String>>,
    senders: Option<Vec<Spanned<RoleName>>>,
}

impl Settings {
    /// Senders and members are checked against `roles`, if those are known yet.
    pub fn load(checkout: &Checkout, roles: Option<&[RoleName]>) -> Result<Self, Error> {
        checkout.check_owner()?;
        Self::from_text(checkout, checkout.read_setup(&checkout.settings_file())?.as_deref(), roles)
    }

    pub(super) fn from_text(
        checkout: &Checkout,
        text: Option<&str>,
        roles: Option<&[RoleName]>,
    ) -> Result<Self, Error> {
        let has_board = checkout.has_board();
        let delivery = if has_board { Deliverer::Handoffd } else { Deliverer::Own };
        let parser = Parser { text: text.unwrap_or_default(), roles };
        parser
            .parse(Self { delivery, has_board, ..Self::default() })
            .map_err(|bad| bad.in_file(checkout.settings_file()))
    }
}

struct Parser<'a> {
    text: &'a str,
    roles: Option<&'a [RoleName]>,
}

impl Parser<'_> {
    fn parse(&self, mut settings: Settings) -> Result<Settings, BadLine> {
        let file: File = toml::from_str(self.text)
            .map_err(|error| self.bad_line(error.span().map_or(0, |span| span.start), error.message().to_owned()))?;
        settings.protect_mail = file.protect_mail.unwrap_or(settings.protect_mail);
        settings.delivery = file.delivery.unwrap_or(settings.delivery);
        settings.batch_limit = self.count("batch_limit", &file.batch_limit)?.unwrap_or(settings.batch_limit);
        settings.default_priority = file.default_priority;
        settings.tasks = TaskSettings {
            notify: file.tasks.notify,
            stale_after: self.span(&file.tasks.stale_after)?,
            max_attempts: self.count("max_attempts", &file.tasks.max_attempts)?,
            max_hops: self.count("max_hops", &file.tasks.max_hops)?,
        };
        if let Some(preamble) = &file.preamble {
            const MOST_BYTES: usize = 2000;
            let problem = format!("the preamble is over {MOST_BYTES} bytes; shorten it");
            settings.preamble = self.require(preamble, |text| text.len() <= MOST_BYTES, &problem)?.trim().to_owned();
        }
        let (command, timeout) = (self.command(&file.run.command)?, self.span(&file.run.timeout)?);
        settings.run = RunSettings { command, must_finish: file.run.must_finish, timeout };
        settings.alert_command = self.command(&file.alert.command)?;
        self.read_wake(&file.wake, &mut settings.wake)?;
        settings.archive_after = self.span(&file.archive_after)?;
        for (name, members) in &file.pools {
            let members = self.read_pool(name, members, &settings)?;
            settings.pools.insert(name.get_ref().clone(), members);
        }
        for (name, table) in &file.types {
            settings.kinds.insert(self.read_type(name, table, &settings.kinds)?);
        }
        Ok(settings)
    }

    fn read_pool(
        &self,
        name: &Spanned<RoleName>,
        listed: &[Spanned<RoleName>],
        so_far: &Settings,
    ) -> Result<Vec<RoleName>, BadLine> {
        let (pool, mut members) = (name.get_ref(), Vec::new());
        let mut taken = self.roles.into_iter().flatten().chain(so_far.pools.keys());
        let is_free = !pool.is_special() && !taken.any(|other| other.is_like(pool));
        self.require(
            name,
            |_| is_free,
            &format!("the pool {pool} has the name of a role or of another address; rename it"),
        )?;
        self.require(
            name,
            |_| !listed.is_empty(),
            &format!("the pool {pool} is empty; give it a member, or remove it"),
        )?;
        for member in listed {
            let member = self.role("member", member)?;
            members.extend((!members.contains(&member)).then_some(member));
        }
        Ok(members)
    }

    fn role(&self, what: &str, name: &Spanned<RoleName>) -> Result<RoleName, BadLine> {
        self.check(name, |name| match self.roles.filter(|roles| !roles.contains(name)) {
            Some(roles) => Err(format!("the {what} {name} is no role; use: {}", RoleName::join(roles, ", "))),
            None => Ok(name.clone()),
        })
    }

    fn read_wake(&self, table: &WakeTable, wake: &mut WakeSettings) -> Result<(), BadLine> {
        if let Some(message) = &table.message {
            let is_one_line = |text: &String| !text.trim().is_empty() && !text.contains(char::is_control);
            wake.message = Some(self.require(message, is_one_line, "message must be one line of text")?);
        }
        if let Some(keys) = &table.keys {
            let is_key = |key: &String| !key.is_empty() && !key.contains(|c: char| c.is_whitespace() || c.is_control());
            let problem = "each of keys must be one tmux key name, such as \"C-m\" or \"Enter\"";
            wake.keys = Some(keys.iter().map(|key| self.require(key, is_key, problem)).collect::<Result<_, _>>()?);
        }
        let phrase =
            |phrase| self.require(phrase, |text: &String| !text.trim().is_empty(), "a phrase of hold_if is empty");
        wake.hold_if = table.hold_if.iter().map(phrase).collect::<Result<_, _>>()?;
        wake.command = self.command(&table.command)?;
        Ok(())
    }

    fn count<T: TryFrom<i64>>(&self, name: &str, value: &Option<Spanned<i64>>) -> Result<Option<T>, BadLine> {
        let read = |&count: &i64| {
            T::try_from(count).ok().filter(|_| count > 0).ok_or_else(|| format!("{name} must be 1 or more"))
        };
        value.as_ref().map(|value| self.check(value, read)).transpose()
    }

    fn span(&self, value: &Option<Spanned<String>>) -> Result<Option<Duration>, BadLine> {
        value.as_ref().map(|value| self.check(value, |text| parse_span(text))).transpose()
    }

    fn command(&self, value: &Option<Spanned<Vec<String>>>) -> Result<Option<Vec<String>>, BadLine> {
        let names_a_program = |words: &Vec<String>| words.first().is_some_and(|program| !program.is_empty());
        let problem = "command must start with a program, as in [\"notify-send\", \"mail\"]";
        value.as_ref().map(|value| self.require(value, names_a_program, problem)).transpose()
    }

    fn read_type(&self, name: &Spanned<String>, table: &TypeTable, known: &Kinds) -> Result<Kind, BadLine> {
        let mut kind = self.check(name, |name| match known.find(name) {
            Some(kind) if kind.is_built_in() => Ok(kind.clone()),
            Some(kind) => {
                Err(format!("the type `{}` is defined twice; letter case does not tell types apart", kind.name))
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
            kind.senders = Some(senders.iter().map(|sender| self.role("sender", sender)).collect::<Result<_, _>>()?);
        }
        Ok(kind)
    }

    fn require<T: Clone>(&self, value: &Spanned<T>, is_good: impl Fn(&T) -> bool, problem: &str) -> Result<T, BadLine> {
        self.check(value, |value| if is_good(value) { Ok(value.clone()) } else { Err(problem.to_owned()) })
    }

    fn check<T, U>(&self, value: &Spanned<T>, read: impl FnOnce(&T) -> Result<U, String>) -> Result<U, BadLine> {
        read(value.get_ref()).map_err(|problem| self.bad_line(value.span().start, problem))
    }

    fn bad_line(&self, offset: usize, problem: String) -> BadLine {
        BadLine { line: self.text.bytes().take(offset).filter(|&byte| byte == b'\n').count() + 1, problem }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, BadLine> {
        Parser { text, roles: Some(&["architect".parse().unwrap()]) }.parse(Settings::default())
    }

    #[test]
    fn every_setting_is_read() {
        let settings = parse(
            "\u{feff}protect_mail = false\r\nbatch_limit = 7\ndelivery = 'handoffd'\n\
             [wake]\nmessage = 'mail'\nkeys = ['Enter']\ncommand = ['true']\n\
             [types.Review]\nheaders = ['PR']\nbody = 'See {pr}.'\n[types.note]\nsenders = ['architect']\n",
        )
        .unwrap();
        assert_eq!((settings.protect_mail, settings.batch_limit, settings.delivery), (false, 7, Deliverer::Handoffd));
        let wake = WakeSettings {
            message: Some("mail".into()),
            keys: Some(vec!["Enter".into()]),
            hold_if: Vec::new(),
            command: Some(vec!["true".into()]),
        };
        assert_eq!(settings.wake, wake);
        assert_eq!(settings.kinds.find("review").unwrap().headers, ["pr"]);
        assert!(!settings.kinds.find("note").unwrap().may_be_sent_by(&"coder".parse().unwrap()));
    }

    #[test]
    fn a_bad_setting_is_named_with_its_line_and_cure() {
        for (text, line, cure) in [
            ("\nprotect_male = true", 2, "protect_mail"),
            ("batch_limit = 0", 1, "1 or more"),
            ("default_priority = 100", 1, "0 to 99"),
            ("[tasks]\nnotify = 'always'", 2, "`ended`"),
            ("[tasks]\nstale_after = '30'", 2, "30m"),
            ("[tasks]\nstale_after = '0s'", 2, "30m"),
            ("[tasks]\nmax_hops = -1", 2, "1 or more"),
            ("[alert]\ncommand = ['']", 2, "program"),
            ("delivery = 'pigeon'", 1, "handoffd"),
            ("[wake]\ncommand = []", 2, "program"),
            ("[wake]\nmessage = \"a\\nb\"", 2, "one line"),
            ("[wake]\nkeys = ['C-m C-j']", 2, "one tmux key"),
            ("[types.'a b']", 1, "no type name"),
            ("[types.a]\nheaders = ['to']", 2, "taken"),
            ("[types.a]\nheaders = ['sent_at']", 2, "taken"),
            ("[types.a]\nheaders = ['pr']\nbody = '{rp}'", 3, "{pr}"),
            ("[types.note]\nheaders = ['pr']", 2, "fixed"),
            ("[types.note]\nsenders = ['nobody']", 2, "architect"),
        ] {
            let bad = parse(text).unwrap_err();
            assert!(bad.line == line && bad.problem.contains(cure), "{text}: {bad:?}");
        }
    }
}
