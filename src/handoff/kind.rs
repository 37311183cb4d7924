//! Defines message types: the built-in `note` and `git_handoff`, and those that a project configures.

use super::message::value_of;
use super::{Handoff, Notify, RoleName, header};
use crate::sys::text::quoted;

pub const GIT_HANDOFF: &str = "git_handoff";
pub const NOTE: &str = "note";
const MAX_HEADERS: usize = 16;
const MAX_TEMPLATE_BYTES: usize = 2000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kind {
    pub name: String,
    /// The headers that this type requires, besides the common ones.
    pub headers: Vec<String>,
    /// The roles that may send this type. `None` allows every role.
    pub senders: Option<Vec<RoleName>>,
    /// The body's template, with `{header}` placeholders. It has already been validated.
    body: String,
}

impl Kind {
    pub fn new(name: &str) -> Result<Self, String> {
        Ok(Self { name: checked_name("type", name)?, headers: Vec::new(), senders: None, body: String::new() })
    }

    fn built_in(name: &str, headers: &[&str], body: &str) -> Self {
        let headers = headers.iter().map(|&name| name.to_owned()).collect();
        Self { name: name.to_owned(), headers, senders: None, body: body.to_owned() }
    }

    pub fn is_built_in(&self) -> bool {
        [GIT_HANDOFF, NOTE].contains(&self.name.as_str())
    }

    /// Adds a required header to this type, and a `name: {name}` line to its default body template.
    pub fn require(&mut self, name: &str) -> Result<(), String> {
        let name = checked_name("header", name)?;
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
        self.body += &format!("{line_break}{name}: {{{name}}}");
        self.headers.push(name);
        Ok(())
    }

    /// Sets the text of the body. `{name}` stands for a header's value, `{{` and `}}` for braces.
    pub fn set_body(&mut self, template: &str) -> Result<(), String> {
        if template.len() > MAX_TEMPLATE_BYTES {
            return Err(format!("the body is over {MAX_TEMPLATE_BYTES} bytes; shorten it"));
        }
        self.fill_in(template, &[])?;
        self.body = template.to_owned();
        Ok(())
    }

    pub(super) fn render_body(&self, headers: &[(String, String)]) -> String {
        self.fill_in(&self.body, headers).unwrap_or_default()
    }

    /// Replaces each `{name}` in `template` with that header's value. Braces inside values are not expanded.
    fn fill_in(&self, template: &str, headers: &[(String, String)]) -> Result<String, String> {
        let known: Vec<&str> = self.headers.iter().map(String::as_str).chain(header::COMMON).collect();
        let mut body = String::new();
        let mut rest = template.trim_end_matches('\n');
        while let Some(at) = rest.find(['{', '}']) {
            let (text, brace) = rest.split_at(at);
            if brace.starts_with("{{") || brace.starts_with("}}") {
                body.extend([text, &brace[..1]]);
                rest = &brace[2..];
            } else if let Some((name, after)) = brace.strip_prefix('{').and_then(|inner| inner.split_once('}'))
                && known.contains(&name.to_lowercase().as_str())
            {
                body.extend([text, value_of(headers, &name.to_lowercase()).unwrap_or_default()]);
                rest = after;
            } else {
                let shown = quoted(brace.split_inclusive('}').next().unwrap_or(brace));
                let cure = format!("use {{{}}}, or double a brace to keep it", known.join("}, {"));
                return Err(format!("the body has no value for {shown}; {cure}"));
            }
        }
        Ok(body + rest)
    }

    pub(super) fn has_header(&self, name: &str) -> bool {
        self.headers.iter().any(|own| own == name)
    }

    pub fn may_be_sent_by(&self, role: &RoleName) -> bool {
        self.senders.as_ref().is_none_or(|senders| senders.contains(role))
    }

    /// Fails if the sender is known and may not send this type.
    pub(super) fn check_sender(&self, sender: Option<&RoleName>) -> Result<(), String> {
        let Some(sender) = sender.filter(|sender| !self.may_be_sent_by(sender)) else { return Ok(()) };
        let senders = RoleName::join(self.senders.iter().flatten(), ", ");
        let senders = if senders.is_empty() { "nobody" } else { &senders };
        Err(format!("{sender} may not send type `{}`; it is for: {senders}", self.name))
    }
}

fn checked_name(what: &str, name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '-';
    if name.len() <= 32 && name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(allowed) {
        return Ok(name.to_ascii_lowercase());
    }
    let name = quoted(name);
    Err(format!("{name} is no {what} name: use up to 32 letters, digits, `_` and `-`, starting with a letter"))
}

/// All of a project's message types, both built-in and configured.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Kinds(Vec<Kind>);

impl Default for Kinds {
    fn default() -> Self {
        Self(vec![
            Kind::built_in(NOTE, &[header::MESSAGE], "{message}"),
            Kind::built_in(GIT_HANDOFF, &[header::TASK, header::COMMIT], "merge_and_process.sh {from} {commit}"),
        ])
    }
}

impl Kinds {
    pub fn find(&self, name: &str) -> Option<&Kind> {
        self.iter().find(|kind| kind.name.eq_ignore_ascii_case(name))
    }

    /// Returns the value of an optional header such as `re`, or `None` if the handoff's type redefines that name.
    pub(super) fn optional_header<'a>(&self, handoff: &'a Handoff, name: &str) -> Option<&'a str> {
        let value = handoff.get(name)?;
        if self.find(handoff.kind()).is_some_and(|kind| kind.has_header(name)) { None } else { Some(value) }
    }

    /// The id of the mail that `handoff` answers.
    pub fn question_of<'a>(&self, handoff: &'a Handoff) -> Option<&'a str> {
        self.optional_header(handoff, header::RE)
    }

    /// Returns the header that holds the stamp `name`: the name itself, unless the type has its own header so named.
    pub(super) fn stamp_header(&self, handoff: &Handoff, name: &str) -> String {
        let is_taken = self.find(handoff.kind()).is_some_and(|kind| kind.has_header(name));
        if is_taken { format!("mail.{name}") } else { name.to_owned() }
    }

    /// The ids of the mail that `handoff` was sent for. There are several if its sender had a batch.
    pub fn parents_of<'a>(&self, handoff: &'a Handoff) -> Vec<&'a str> {
        handoff.get(&self.stamp_header(handoff, header::PARENT)).map_or(Vec::new(), |ids| ids.split(',').collect())
    }

    pub fn base_of<'a>(&self, handoff: &'a Handoff) -> Option<&'a str> {
        handoff.get(&self.stamp_header(handoff, header::BASE))
    }

    /// The commit that work on `handoff` starts from, if the mail names one.
    pub fn start_of<'a>(&self, handoff: &'a Handoff) -> Option<&'a str> {
        handoff.get(header::COMMIT).or_else(|| self.base_of(handoff))
    }

    pub fn is_urgent(&self, handoff: &Handoff) -> bool {
        self.optional_header(handoff, header::URGENT).is_some_and(|value| value.eq_ignore_ascii_case("yes"))
    }

    pub fn notify_of(&self, handoff: &Handoff) -> Notify {
        let asked = self.optional_header(handoff, header::NOTIFY).and_then(|value| value.parse().ok());
        if handoff.is_notice() { Notify::None } else { asked.unwrap_or_default() }
    }

    /// Returns whether the `git_handoff` body template mentions SwarmForge's `merge_and_process.sh`.
    pub fn uses_merge_script(&self) -> bool {
        self.find(GIT_HANDOFF).is_some_and(|kind| kind.body.contains("merge_and_process.sh"))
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
