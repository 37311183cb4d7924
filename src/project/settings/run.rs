//! The settings of `run`: the table `[run]`, and the tables `[roles.NAME]` that override it for a role or a pool.

use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::{Spanned, Value};

use super::Settings;
use super::parser::{ParseResult, Parser};
use crate::handoff::{Dollars, RoleName, Usage};
use crate::programs::Program;

/// What `run` starts for each task.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Launch {
    Agent(&'static Program),
    Command(Vec<String>),
}

/// The most that may be spent in 24 hours.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Amount {
    Usd(Dollars),
    Tokens(u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Budget {
    pub amount: Amount,
    /// The role or pool whose spending counts. With `None`, every role's does.
    pub owner: Option<RoleName>,
}

/// The settings that apply to one role.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunSettings {
    pub launch: Option<Launch>,
    pub model: Option<String>,
    pub args: Vec<String>,
    /// The command that runs in the worktree before each task.
    pub setup: Option<Vec<String>>,
    pub must_finish: bool,
    pub timeout: Option<Duration>,
    pub is_confined: bool,
    /// Paths as they were written: absolute, beginning with `~`, or relative to the main checkout.
    pub writable: Vec<PathBuf>,
    pub readable: Vec<PathBuf>,
    pub budgets: Vec<Budget>,
}

/// One table, with `None` for each key that it leaves out.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RunLayer {
    launch: Option<Launch>,
    model: Option<String>,
    args: Option<Vec<String>>,
    /// An empty list means no set-up.
    setup: Option<Vec<String>>,
    must_finish: Option<bool>,
    timeout: Option<Duration>,
    confine: Option<bool>,
    writable: Option<Vec<PathBuf>>,
    readable: Option<Vec<PathBuf>>,
    /// `Some(None)` means no budget.
    budget_usd: Option<Option<Amount>>,
    budget_tokens: Option<Option<Amount>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct RunTable {
    agent: Option<Spanned<String>>,
    model: Option<Spanned<String>>,
    args: Option<Vec<String>>,
    command: Option<Spanned<Vec<String>>>,
    setup: Option<Spanned<Vec<String>>>,
    must_finish: Option<bool>,
    timeout: Option<Spanned<String>>,
    confine: Option<bool>,
    writable: Option<Vec<Spanned<String>>>,
    readable: Option<Vec<Spanned<String>>>,
    budget_usd: Option<Spanned<Value>>,
    budget_tokens: Option<Spanned<Value>>,
}

impl Amount {
    pub fn is_reached_by(self, usage: Usage) -> bool {
        match self {
            Self::Usd(most) => usage.cost_usd >= Some(most),
            Self::Tokens(most) => usage.tokens() >= most,
        }
    }
}

impl Budget {
    /// The budget's key in the settings.
    pub fn setting(&self) -> String {
        let table = self.owner.as_ref().map_or("run".to_owned(), |owner| format!("roles.{owner}"));
        format!("{table}.{}", if matches!(self.amount, Amount::Usd(_)) { "budget_usd" } else { "budget_tokens" })
    }
}

impl RunSettings {
    pub fn program(&self) -> Option<&'static Program> {
        if let Some(Launch::Agent(program)) = self.launch { Some(program) } else { None }
    }
}

impl Settings {
    /// Returns the settings of `role`: its own table comes first, then those of its pools, then `[run]`.
    /// `command` replaces what they say to start, unless it is empty.
    pub fn run_for(&self, role: &RoleName, command: &[String]) -> RunSettings {
        let pools = self.pools.iter().filter(|(_, members)| members.contains(role)).map(|(pool, _)| pool);
        let overrides = [role].into_iter().chain(pools).filter_map(|name| Some((Some(name), self.roles.get(name)?)));
        let (owners, layers): (Vec<_>, Vec<&RunLayer>) = overrides.chain([(None, &self.run)]).unzip();
        let launch = match command {
            [] => first(&layers, |layer| &layer.launch),
            words => Some(Launch::Command(words.to_vec())),
        };
        // A model and arguments suit one program, so they are not taken from the table of another.
        let is_for_this_program = |layer: &&RunLayer| layer.launch.is_none() || layer.launch == launch;
        let own_layers: Vec<&RunLayer> = layers.iter().copied().take_while(is_for_this_program).collect();
        let budget = |key: fn(&RunLayer) -> Option<Option<Amount>>| {
            let (owner, amount) = owners.iter().zip(&layers).find_map(|(owner, layer)| Some((owner, key(layer)?)))?;
            Some(Budget { amount: amount?, owner: owner.cloned() })
        };
        let is_agent = matches!(launch, Some(Launch::Agent(_)));
        RunSettings {
            model: first(&own_layers, |layer| &layer.model),
            args: first(&own_layers, |layer| &layer.args).unwrap_or_default(),
            setup: first(&layers, |layer| &layer.setup).filter(|words| !words.is_empty()),
            must_finish: first(&layers, |layer| &layer.must_finish).unwrap_or(is_agent),
            timeout: first(&layers, |layer| &layer.timeout),
            is_confined: first(&layers, |layer| &layer.confine).unwrap_or(is_agent),
            writable: first(&layers, |layer| &layer.writable).unwrap_or_default(),
            readable: first(&layers, |layer| &layer.readable).unwrap_or_default(),
            budgets: [budget(|it| it.budget_usd), budget(|it| it.budget_tokens)].into_iter().flatten().collect(),
            launch,
        }
    }

    /// Returns the settings of `land`, whose command is the check. `agents` are the roles that write what it runs.
    pub fn run_for_land<'a>(&self, mut agents: impl Iterator<Item = &'a RoleName>, command: &[String]) -> RunSettings {
        let check = self.land.as_ref().and_then(|land| land.check.clone());
        let general = self.run_for(&RoleName::land(), command);
        let own_choice = self.roles.get(&RoleName::land()).and_then(|layer| layer.confine);
        // A script has to be the merged commit's, even if the directory in which `run` was started has one too.
        let in_worktree = |words: Vec<String>| match words.first() {
            Some(program) if program.contains('/') && !program.starts_with('/') => {
                ["sh", "-c", r#"exec "$0" "$@""#].into_iter().map(str::to_owned).chain(words).collect()
            }
            _ => words,
        };
        RunSettings {
            // `run` serves only a role that has a command. With no check, `true` stands in, and is never started.
            launch: Some(Launch::Command(check.map_or(vec!["true".to_owned()], in_worktree))),
            must_finish: false,
            is_confined: own_choice.unwrap_or_else(|| agents.any(|role| self.run_for(role, command).is_confined)),
            budgets: Vec::new(),
            ..general
        }
    }
}

fn first<T: Clone>(layers: &[&RunLayer], key: fn(&RunLayer) -> &Option<T>) -> Option<T> {
    layers.iter().find_map(|layer| key(layer).clone())
}

impl Parser<'_> {
    pub(super) fn read_run(&self, table: &RunTable) -> ParseResult<RunLayer> {
        let launch = match (&table.agent, &table.command) {
            (Some(_), Some(command)) => {
                return Err(self.bad_line(command.span().start, "set either agent or command, not both".to_owned()));
            }
            (Some(name), None) => Some(Launch::Agent(self.check(name, |name| Program::named(name.trim()))?)),
            (None, command) => self.command(command)?.map(Launch::Command),
        };
        let is_name = |name: &String| !(name.trim().is_empty() || name.starts_with('-'));
        let model = |name| self.require(name, is_name, "model must be the name of a model");
        let has_no_setup = table.setup.as_ref().is_some_and(|words| words.get_ref().is_empty());
        let usd = |value: &Value| {
            let dollars = Dollars::from(value.as_float().or(value.as_integer().map(|whole| whole as f64))?);
            (dollars > Dollars::default()).then_some(Amount::Usd(dollars))
        };
        let tokens = |value: &Value| value.as_integer()?.try_into().ok().filter(|&count| count > 0).map(Amount::Tokens);
        Ok(RunLayer {
            launch,
            model: table.model.as_ref().map(model).transpose()?,
            args: table.args.clone(),
            setup: if has_no_setup { Some(Vec::new()) } else { self.command(&table.setup)? },
            must_finish: table.must_finish,
            timeout: self.duration(&table.timeout)?,
            confine: table.confine,
            writable: self.paths(&table.writable)?,
            readable: self.paths(&table.readable)?,
            budget_usd: self.budget(&table.budget_usd, usd, "12.50")?,
            budget_tokens: self.budget(&table.budget_tokens, tokens, "5_000_000")?,
        })
    }

    fn paths(&self, list: &Option<Vec<Spanned<String>>>) -> ParseResult<Option<Vec<PathBuf>>> {
        let is_path = |path: &String| !(path.trim().is_empty() || path.starts_with('$') || path.contains(['*', '\0']));
        let problem = "give each path in full, or from `~/`, with no variable or wildcard";
        let path = |path| self.require(path, is_path, problem).map(PathBuf::from);
        list.as_ref().map(|list| list.iter().map(path).collect()).transpose()
    }

    fn budget(
        &self,
        value: &Option<Spanned<Value>>,
        amount: fn(&Value) -> Option<Amount>,
        example: &str,
    ) -> ParseResult<Option<Option<Amount>>> {
        let read = |value: &Value| match amount(value) {
            None if value.as_bool() != Some(false) => {
                Err(format!("a budget is a number above 0, such as {example}, or false for none"))
            }
            amount => Ok(amount),
        };
        value.as_ref().map(|value| self.check(value, read)).transpose()
    }
}
