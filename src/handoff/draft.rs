//! Checking a draft's headers, and sealing a good draft into a handoff.

use jiff::Timestamp;

use super::lines::{Field, Lines};
use super::message::stamp;
use super::name::Ticket;
use super::text::quoted;
use super::{Handoff, Kind, Priority, RoleName, Rules, Sealed, header};

const PREAMBLE: &str = "Re-read your role and constitution.\n\n";

/// A valid draft, which lacks only an id.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Draft {
    kind: Kind,
    from: RoleName,
    to: Vec<RoleName>,
    priority: Priority,
    own_headers: Vec<(String, String)>,
    body: String,
}

impl Draft {
    pub fn recipients(&self) -> &[RoleName] {
        &self.to
    }

    pub(super) fn own_header(&self, name: &str) -> Option<&str> {
        self.own_headers.iter().find(|(found, _)| found == name).map(|(_, value)| value.as_str())
    }

    pub fn seal(self, ticket: Ticket, now: Timestamp) -> Sealed {
        let mut headers = vec![
            (header::ID.to_owned(), ticket.id(&self.from)),
            (header::FROM.to_owned(), self.from.to_string()),
            (header::TO.to_owned(), RoleName::join(&self.to, ",")),
            (header::PRIORITY.to_owned(), self.priority.to_string()),
            (header::TYPE.to_owned(), self.kind.name.clone()),
        ];
        if self.kind.has_role_header() {
            headers.push((header::ROLE.to_owned(), self.from.to_string()));
        }
        headers.extend(self.own_headers);
        headers.push((header::CREATED_AT.to_owned(), stamp(now)));

        let mut body = format!("{PREAMBLE}{}\n", self.kind.fill(&headers));
        if !self.body.trim_ascii().is_empty() {
            body.extend(["\n", &self.body, if self.body.ends_with('\n') { "" } else { "\n" }]);
        }
        Sealed { handoff: Handoff::new(headers, body), from: self.from, to: self.to }
    }
}

/// The meaning of the headers that a draft has so far.
#[derive(Default)]
pub(super) struct Checked {
    /// In line order.
    pub problems: Vec<String>,
    from: Option<RoleName>,
    to: Option<Vec<RoleName>>,
    priority: Option<Priority>,
    own_headers: Vec<(String, String)>,
}

impl Checked {
    pub fn new(lines: &Lines, rules: &Rules) -> Self {
        let from = match lines.field(header::FROM) {
            Some(field) => rules.sender(&field.value).ok(),
            None => rules.implied_sender().cloned(),
        };
        let mut checked = Self { from, ..Self::default() };
        let mut problems = lines.problems.clone();
        for field in &lines.fields {
            let already_reported = lines.problems.iter().any(|(line, _)| *line == field.line);
            if let (Err(problem), false) = (checked.take(field, lines, rules), already_reported) {
                problems.push((field.line, problem));
            }
        }
        problems.sort_by_key(|(line, _)| *line);
        checked.problems = problems.into_iter().map(|(line, problem)| format!("line {line}: {problem}")).collect();
        checked
    }

    fn take(&mut self, field: &Field, lines: &Lines, rules: &Rules) -> Result<(), String> {
        let Field { line, name, value } = field;
        if let Some(first) = lines.field(name).filter(|first| first.line != *line) {
            return Err(format!("the header {} repeats line {}; give it once", quoted(name), first.line));
        }
        match name.as_str() {
            header::TYPE => {
                let kind = rules.kind(value)?;
                self.from.iter().try_for_each(|sender| Rules::permit(kind, sender))?;
            }
            header::FROM => self.from = Some(rules.sender(value)?),
            header::TO => self.to = Some(rules.recipients(value, self.from.as_ref())?),
            header::PRIORITY => self.priority = Some(value.parse()?),
            _ => {
                belongs(name, lines.kind(rules), rules)?;
                self.own_headers.push((name.clone(), rules.own_value(name, value)?));
            }
        }
        Ok(())
    }

    /// The draft, if nothing is wrong or missing.
    pub fn finish(&self, kind: &Kind, body: &[u8]) -> Option<Draft> {
        let own = |name: &String| self.own_headers.iter().find(|(found, _)| found == name).cloned();
        self.problems.is_empty().then_some(())?;
        Some(Draft {
            kind: kind.clone(),
            from: self.from.clone()?,
            to: self.to.clone()?,
            priority: self.priority?,
            own_headers: kind.headers.iter().map(own).collect::<Option<_>>()?,
            body: String::from_utf8(body.to_vec()).ok()?,
        })
    }
}

/// Whether a draft of `kind` may have this header. While the type is unknown, any type's header passes.
fn belongs(name: &str, kind: Option<&Kind>, rules: &Rules) -> Result<(), String> {
    if header::is_reserved(name) {
        return Err(format!("the header {} is written by handoff-fs; remove the line", quoted(name)));
    }
    let has_it = |kind: &&Kind| kind.headers.iter().any(|own| own == name);
    match (kind, rules.kinds.iter().find(has_it)) {
        (Some(kind), _) if has_it(&kind) => Ok(()),
        (None, Some(_)) => Ok(()),
        (Some(kind), Some(other)) => Err(format!(
            "the header `{name}` belongs to type {}, not {}; remove the line or change the type",
            other.name, kind.name
        )),
        (_, None) => {
            let own = kind.into_iter().flat_map(|kind| kind.headers.iter().map(String::as_str));
            let known: Vec<&str> = header::COMMON.into_iter().chain(own).collect();
            Err(format!(
                "the header {} is unknown; use {}, and put other text after a blank line",
                quoted(name),
                known.join(", ")
            ))
        }
    }
}
