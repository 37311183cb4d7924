//! Message types. The built-in ones are data, like those that a project configures.

use super::{Handoff, Notify, RoleName, header};
use crate::sys::text::quoted;

pub const GIT_HANDOFF: &str = "git_handoff";
pub const NOTE: &str = "note";
const MAX_HEADERS: usize = 16;
const MAX_TEMPLATE_BYTES: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq)]
enum Piece {
    Text(String),
    ValueOf(String),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kind {
    pub name: String,
    /// Required, beside the common ones.
    pub headers: Vec<String>,
    /// `None` lets every role send it.
    pub senders: Option<Vec<RoleName>>,
    body: Vec<Piece>,
}

impl Kind {
    /// A type that has no headers of its own yet.
    pub fn new(name: &str) -> Result<Self, String> {
        Ok(Self { name: word("type", name)?, headers: Vec::new(), senders: None, body: Vec::new() })
    }

    fn built_in(name: &str, headers: &[&str], body: Vec<Piece>) -> Self {
        Self {
            name: name.to_owned(),
            headers: headers.iter().map(|&name| name.to_owned()).collect(),
            senders: None,
            body,
        }
    }

    pub fn is_built_in(&self) -> bool {
        [GIT_HANDOFF, NOTE].contains(&self.name.as_str())
    }

    /// SwarmForge repeats the sender of a `git_handoff` as `role`.
    pub(super) fn has_role_header(&self) -> bool {
        self.name == GIT_HANDOFF
    }

    /// Requires one more header. Until a body is set, the body lists each header with its value.
    pub fn require(&mut self, name: &str) -> Result<(), String> {
        let name = word("header", name)?;
        if self.is_built_in() {
            return Err(format!("the headers of `{}` are fixed; define a new type instead", self.name));
        }
        if header::is_reserved(&name) || header::COMMON.contains(&name.as_str()) || self.headers.contains(&name) {
            return Err(format!("the header name `{name}` is taken; choose another"));
        }
        if self.headers.len() == MAX_HEADERS {
            return Err(format!("a type has at most {MAX_HEADERS} headers; put the rest in the draft's body"));
        }
        let line_break = if self.body.is_empty() { "" } else { "\n" };
        self.body.extend([Piece::Text(format!("{line_break}{name}: ")), Piece::ValueOf(name.clone())]);
        self.headers.push(name);
        Ok(())
    }

    /// Sets the text of the body. `{name}` stands for a header's value, `{{` and `}}` for braces.
    pub fn set_body(&mut self, template: &str) -> Result<(), String> {
        if template.len() > MAX_TEMPLATE_BYTES {
            return Err(format!("the body is over {MAX_TEMPLATE_BYTES} bytes; shorten it"));
        }
        let known: Vec<&str> = self.headers.iter().map(String::as_str).chain(header::COMMON).collect();
        let mut pieces = Vec::new();
        let mut rest = template.trim_end_matches('\n');
        while let Some(at) = rest.find(['{', '}']) {
            let (text, brace) = rest.split_at(at);
            pieces.push(Piece::Text(text.to_owned()));
            if brace.starts_with("{{") || brace.starts_with("}}") {
                pieces.push(Piece::Text(brace[..1].to_owned()));
                rest = &brace[2..];
                continue;
            }
            let placeholder = brace.strip_prefix('{').and_then(|inner| inner.split_once('}'));
            let Some((name, after)) = placeholder.filter(|(name, _)| known.contains(&name.to_lowercase().as_str()))
            else {
                return Err(format!(
                    "the body has no value for {}; use {{{}}}, or double a brace to keep it",
                    quoted(brace.split_inclusive('}').next().unwrap_or(brace)),
                    known.join("}, {")
                ));
            };
            pieces.push(Piece::ValueOf(name.to_lowercase()));
            rest = after;
        }
        pieces.push(Piece::Text(rest.to_owned()));
        self.body = pieces;
        Ok(())
    }

    /// The body, filled in one pass: a value is never searched for placeholders.
    pub(super) fn fill(&self, headers: &[(String, String)]) -> String {
        let value_of = |wanted: &str| headers.iter().find(|(name, _)| name == wanted).map_or("", |(_, value)| value);
        let text = self.body.iter().map(|piece| match piece {
            Piece::Text(text) => text.as_str(),
            Piece::ValueOf(name) => value_of(name),
        });
        text.collect()
    }

    pub(super) fn has_header(&self, name: &str) -> bool {
        self.headers.iter().any(|own| own == name)
    }

    pub fn may_be_sent_by(&self, role: &RoleName) -> bool {
        self.senders.as_ref().is_none_or(|senders| senders.contains(role))
    }
}

fn word(what: &str, name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.len() <= 32 && name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(allowed) {
        return Ok(name.to_ascii_lowercase());
    }
    Err(format!(
        "{} is no {what} name: use up to 32 letters, digits, `_` and `-`, starting with a letter",
        quoted(name)
    ))
}

/// Every type that a project knows.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kinds(Vec<Kind>);

impl Default for Kinds {
    fn default() -> Self {
        let text = |text: &str| Piece::Text(text.to_owned());
        let value_of = |name: &str| Piece::ValueOf(name.to_owned());
        let merge = vec![text("merge_and_process.sh "), value_of(header::FROM), text(" "), value_of(header::COMMIT)];
        Self(vec![
            Kind::built_in(NOTE, &[header::MESSAGE], vec![value_of(header::MESSAGE)]),
            Kind::built_in(GIT_HANDOFF, &[header::TASK, header::COMMIT], merge),
        ])
    }
}

impl Kinds {
    pub fn find(&self, name: &str) -> Option<&Kind> {
        self.iter().find(|kind| kind.name.eq_ignore_ascii_case(name))
    }

    /// Whether `name` means something else in this handoff, because its type has a header of that name.
    fn has_own_use_for(&self, handoff: &Handoff, name: &str) -> bool {
        self.find(handoff.kind()).is_some_and(|kind| kind.has_header(name))
    }

    fn option<'a>(&self, handoff: &'a Handoff, name: &str) -> Option<&'a str> {
        handoff.get(name).filter(|_| !self.has_own_use_for(handoff, name))
    }

    /// The id of the mail that `handoff` answers.
    pub fn question_of<'a>(&self, handoff: &'a Handoff) -> Option<&'a str> {
        self.option(handoff, header::RE)
    }

    pub fn is_urgent(&self, handoff: &Handoff) -> bool {
        self.option(handoff, header::URGENT).is_some_and(|value| value.eq_ignore_ascii_case("yes"))
    }

    pub fn notify_of(&self, handoff: &Handoff) -> Notify {
        let asked = self.option(handoff, header::NOTIFY).filter(|_| !handoff.is_notice());
        asked.and_then(|value| value.parse().ok()).unwrap_or_default()
    }

    /// Whether a `git_handoff` tells its reader to run SwarmForge's script.
    pub fn name_the_merge_script(&self) -> bool {
        let names_it = |piece: &Piece| matches!(piece, Piece::Text(text) if text.contains("merge_and_process.sh"));
        self.find(GIT_HANDOFF).is_some_and(|kind| kind.body.iter().any(names_it))
    }

    /// Adds a type, or replaces the one of that name.
    pub fn insert(&mut self, kind: Kind) {
        match self.0.iter_mut().find(|known| known.name == kind.name) {
            Some(known) => *known = kind,
            None => self.0.push(kind),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Kind> {
        self.0.iter()
    }
}
