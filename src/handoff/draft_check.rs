//! Validates each header of a parsed draft, and builds the draft from them.

use super::draft_parser::{DraftParser, HeaderLine, required_headers};
use super::message::value_of;
use super::plan::names_in;
use super::{
    Draft, GIT_HANDOFF, Handoff, Kind, Notify, Priority, ProposedSend, RoleName, Rules, SWARMFORGE_DELIVERS, header,
};
use crate::sys::text::{printable, quoted};

/// The result of validating a draft's headers: their parsed values, and any errors.
#[derive(Default)]
pub(super) struct CheckedHeaders {
    /// The error messages, sorted by line number.
    pub problems: Vec<String>,
    from: Option<RoleName>,
    to: Option<Vec<RoleName>>,
    priority: Option<Priority>,
    own_headers: Vec<(String, String)>,
    /// The handoff that this draft answers, named by its `re` header.
    question: Option<Handoff>,
    chain_length: Option<u32>,
}

impl CheckedHeaders {
    pub fn new(lines: &DraftParser, rules: &Rules) -> Self {
        let from = match lines.field(header::FROM) {
            Some(field) => rules.sender(&field.value).ok(),
            None => rules.implied_sender().cloned(),
        };
        let mut checked = Self { from, ..Self::default() };
        let mut problems = lines.problems.clone();
        for field in &lines.fields {
            let is_reported = lines.problems.iter().any(|(line, _)| *line == field.line);
            if let Err(problem) = checked.check_header(field, lines, rules)
                && !is_reported
            {
                problems.push((field.line, problem));
            }
        }
        problems.sort_by_key(|(line, _)| *line);
        checked.problems = problems.into_iter().map(|(line, problem)| format!("line {line}: {problem}")).collect();
        checked.fill_in_defaults(lines, rules);
        if checked.problems.is_empty() && checked.missing(lines, rules).is_empty() {
            checked.check_send(lines, rules);
        }
        checked
    }

    /// Fills in a missing `priority`, `to` or `task` from the handoff being answered, or from the settings.
    fn fill_in_defaults(&mut self, lines: &DraftParser, rules: &Rules) {
        self.priority = self.priority.or(self.question.as_ref().map(Handoff::priority)).or(rules.default_priority);
        let Some(question) = &self.question else { return };
        if lines.field(header::TO).is_none() {
            self.to = rules.recipients(question.sender(), self.from.as_ref()).ok();
        }
        if lines.field(header::TASK).is_none()
            && let Some(task) = question.get(header::TASK)
        {
            self.own_headers.push((header::TASK.to_owned(), printable(task)));
        }
    }

    fn check_send(&mut self, lines: &DraftParser, rules: &Rules) {
        let (Some(from), Some(to), Some(kind)) = (&self.from, &self.to, lines.kind(rules)) else { return };
        let task = value_of(&self.own_headers, header::TASK);
        let after = value_of(&self.own_headers, header::AFTER).filter(|_| !kind.has_header(header::AFTER));
        let after = &Vec::from_iter(names_in(after.unwrap_or_default()));
        let question = self.question.as_ref();
        match (rules.check_send)(&ProposedSend { sealed: None, from, to, kind: &kind.name, task, question, after }) {
            Ok(length) => self.chain_length = length,
            Err(problem) => self.problems.push(problem),
        }
    }

    /// Returns the required headers that the draft omits and no default supplies.
    pub fn missing<'a>(&self, lines: &DraftParser, rules: &Rules<'a>) -> Vec<&'a str> {
        let mut missing = lines.missing(rules);
        if self.question.is_some() {
            let needs_task = lines.kind(rules).is_some_and(|kind| kind.has_header(header::TASK));
            let lacks_task = needs_task && value_of(&self.own_headers, header::TASK).is_none();
            let lacking = [(header::TO, self.to.is_none()), (header::TASK, lacks_task)].into_iter();
            missing.extend(lacking.filter(|&(name, lacks)| lacks && lines.field(name).is_none()).map(|(name, _)| name));
        }
        missing
    }

    fn check_header(&mut self, field: &HeaderLine, lines: &DraftParser, rules: &Rules) -> Result<(), String> {
        let HeaderLine { line, name, value } = field;
        if let Some(first) = lines.field(name).filter(|first| first.line != *line) {
            return Err(format!("the header {} repeats line {}; give it once", quoted(name), first.line));
        }
        match name.as_str() {
            header::TYPE => {
                let kind = rules.kind(value)?;
                if rules.is_audited && kind.name == GIT_HANDOFF {
                    let cure = "write the draft in the worktree's tmp/, and run swarm_handoff.sh on it";
                    return Err(format!("a git_handoff needs SwarmForge's audit here; {cure}"));
                }
                kind.check_sender(self.from.as_ref())?;
            }
            header::FROM => self.from = Some(rules.sender(value)?),
            header::TO => self.to = Some(rules.recipients(value, self.from.as_ref())?),
            header::PRIORITY => self.priority = Some(value.parse()?),
            _ if lines.is_optional(name, rules) => {
                let value = self.optional_value(name, value, rules)?;
                self.own_headers.extend(value.map(|value| (name.clone(), value)));
            }
            _ => {
                check_allowed(name, lines.kind(rules), rules)?;
                self.own_headers.push((name.clone(), rules.stored_value(name, value)?));
            }
        }
        Ok(())
    }

    /// Returns the value to store for an optional header, or `None` to leave the header out.
    fn optional_value(&mut self, name: &str, value: &str, rules: &Rules) -> Result<Option<String>, String> {
        match name {
            header::RE => {
                // Look up the handoff being answered in the sender's mail. This has to wait until `from` is known.
                self.question = self.from.as_ref().map(|from| (rules.find_question)(from, value)).transpose()?;
                Ok(self.question.as_ref().map(|question| printable(question.id())))
            }
            header::URGENT => match value.to_ascii_lowercase().as_str() {
                "yes" | "true" => Ok(Some("yes".to_owned())),
                "no" | "false" => Ok(None),
                _ => Err(format!("urgent {} must be `yes` or `no`", quoted(value))),
            },
            header::AFTER => rules.awaited_ids(value, self.from.as_ref()).map(Some),
            header::NOTIFY if rules.skip_sealed_checks => Err(format!("notify: {SWARMFORGE_DELIVERS}")),
            header::NOTIFY => Ok(Some(value.parse::<Notify>()?.to_string())),
            _ => rules.stored_value(name, value).map(Some),
        }
    }

    /// Builds the draft, or returns `None` if a header is wrong or missing.
    pub fn finish(&self, kind: &Kind, body: &str, rules: &Rules) -> Option<Draft> {
        if !self.problems.is_empty() {
            return None;
        }
        let mut draft = Draft::new(self.from.as_ref()?, self.to.clone()?, self.priority?, &kind.name);
        draft.question = self.question.as_ref().map(|question| printable(question.id()));
        let is_for_human = draft.recipients().iter().all(|role| Some(role) == rules.human);
        let handoff = &mut draft.handoff;
        if kind.name == GIT_HANDOFF {
            // Copy the sender into a `role` header, as SwarmForge's own git handoffs do.
            handoff.set_or_remove(header::ROLE, self.from.as_ref());
        }
        for name in &kind.headers {
            handoff.set(name, value_of(&self.own_headers, name)?);
        }
        for name in header::OPTIONAL.into_iter().filter(|name| !kind.has_header(name)) {
            handoff.set_or_remove(name, value_of(&self.own_headers, name));
        }
        if let Some(question) = &self.question {
            handoff.mark_reply_to(question, rules.kinds);
        }
        handoff.set_or_remove(header::CHAIN_LENGTH, self.chain_length.filter(|&length| length != 1));

        if !is_for_human && !rules.preamble.is_empty() {
            handoff.body.extend([rules.preamble, "\n\n"]);
        }
        handoff.body.extend([&kind.render_body(&handoff.headers), "\n"]);
        if !body.trim_ascii().is_empty() {
            handoff.body.extend(["\n", body, if body.ends_with('\n') { "" } else { "\n" }]);
        }
        Some(draft)
    }
}

/// Checks that a draft of `kind` may have this header. While the type is unknown, any type's header passes.
fn check_allowed(name: &str, kind: Option<&Kind>, rules: &Rules) -> Result<(), String> {
    if header::is_reserved(name) {
        return Err(format!("the header {} is written by handoff-fs; remove the line", quoted(name)));
    }
    let owner = rules.kinds.iter().find(|kind| kind.has_header(name));
    match (kind, owner) {
        (Some(kind), _) if kind.has_header(name) => Ok(()),
        (None, Some(_)) => Ok(()),
        (Some(kind), Some(owner)) => {
            let owner = format!("{} ({})", owner.name, owner.headers.join(", "));
            let cure = "remove the line or change the type";
            Err(format!("the header `{name}` belongs to type {owner}, not {}; {cure}", kind.name))
        }
        (_, None) => {
            let known = required_headers(kind).collect::<Vec<_>>().join(", ");
            Err(format!("the header {} is unknown; use {known}, and put other text after a blank line", quoted(name)))
        }
    }
}
