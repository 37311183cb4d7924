//! Splits a draft into headers and a body, line by line, so that a mistake is found while the draft is being written.

use super::draft_syntax::{self, BODY_LINE, FRONT_MATTER, SecondDraftSearch, fence_length};
use super::{Kind, Notify, Priority, Rules, header};
use crate::sys::text::{printable, quoted, without_bom};

/// Parsing stops once headers and errors add up to this number, which no valid draft reaches.
const MAX_HEADERS_AND_PROBLEMS: usize = 40;

#[derive(Debug)]
pub(super) struct HeaderLine {
    pub line: usize,
    /// The header's name, in lower case.
    pub name: String,
    pub value: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Part {
    #[default]
    Headers,
    Body,
    /// A body that follows a `body:` line. Nothing in it has a meaning.
    ExactBody,
    /// The rest cannot be understood, after an error.
    Unreadable,
}

#[derive(Debug, Default)]
pub(super) struct DraftParser {
    pub fields: Vec<HeaderLine>,
    /// The syntax errors so far, each with its line number.
    pub problems: Vec<(usize, String)>,
    part: Part,
    /// Where the body begins, unless another header follows.
    body_offset: Option<usize>,
    /// The `#` lines after the last header. They begin the body, unless another header follows at once.
    comments: String,
    /// The white space before the first header.
    indent: String,
    /// The paragraph after a blank line, so far. It joins the headers if all of it is headers that the draft lacks.
    late_fields: Vec<HeaderLine>,
    /// The length of the code fence around the draft, until a line among the headers closes it.
    open_fence: Option<usize>,
    is_in_front_matter: bool,
    has_capitalized_names: bool,
    second_draft: SecondDraftSearch,
    offset: usize,
    line: usize,
    is_after_blank_line: bool,
}

impl DraftParser {
    /// Parses a text to which nothing more will be added.
    pub fn of_whole(text: &[u8], rules: &Rules) -> Self {
        let mut parser = Self::default();
        parser.read(text, rules);
        parser.accept_late_fields();
        parser
    }

    /// Parses the part of `text` that earlier calls have not seen.
    pub fn read(&mut self, text: &[u8], rules: &Rules) {
        for raw in text.get(self.offset..).unwrap_or_default().split_inclusive(|&byte| byte == b'\n') {
            if self.part == Part::Unreadable || self.fields.len() + self.problems.len() >= MAX_HEADERS_AND_PROBLEMS {
                return;
            }
            let start = self.offset;
            self.offset += raw.len();
            self.line += 1;
            let line = String::from_utf8_lossy(raw);
            if line.as_bytes() != raw {
                self.add_problem(format!("{} is not UTF-8; save the draft as UTF-8", quoted(line.trim_end())));
                // Stop parsing at a NUL byte: it suggests UTF-16, where every line would repeat this error.
                if raw.contains(&0) {
                    self.part = Part::Unreadable;
                }
            }
            let line = if self.line == 1 { without_bom(&line) } else { &line };
            let line = line.strip_suffix("\r\n").or(line.strip_suffix('\n')).unwrap_or(line);
            if self.fields.is_empty() {
                self.indent = line.chars().take_while(|c| [' ', '\t'].contains(c)).collect();
            }
            if self.part == Part::Headers {
                self.read_header_line(line.trim_matches([' ', '\t']), start, rules);
            }
            if self.part != Part::ExactBody && self.body_offset.is_some_and(|offset| offset <= start) {
                self.refuse_second_draft(line.strip_prefix(&self.indent).unwrap_or(line), rules);
            }
        }
    }

    /// Returns the body of `text`, which has been read, without the end of any code fence around the draft.
    pub fn body(&self, text: &[u8]) -> Option<String> {
        let body = str::from_utf8(self.body_offset.and_then(|offset| text.get(offset..)).unwrap_or_default()).ok()?;
        let body = self.open_fence.map_or(body.to_owned(), |length| draft_syntax::without_closing_fence(body, length));
        let comments = if body.is_empty() { self.comments.trim_end() } else { &self.comments };
        Some(format!("{comments}{body}"))
    }

    fn read_header_line(&mut self, line: &str, start: usize, rules: &Rules) {
        if line.is_empty() {
            return self.end_paragraph(rules);
        }
        if self.read_delimiter(line, rules) {
            return;
        }
        let field = draft_syntax::split_field(line);
        if self.is_after_blank_line && self.missing(rules).is_empty() {
            match field.filter(|(name, value)| self.may_be_late_header(name, value, rules)) {
                Some((name, value)) if is_plainly_a_header(name, value) => self.accept_late_fields(),
                Some((name, value))
                    if !line.contains(is_forbidden) && draft_syntax::unsupported_yaml(value).is_none() =>
                {
                    return self.late_fields.push(self.header_line(name, value));
                }
                _ => return self.begin_body(Part::Body),
            }
        }
        let control = line.chars().find(|&c| is_forbidden(c));
        if let Some(control) = control {
            self.add_problem(format!("{} has the control character {control:?}; remove it", quoted(line)));
        }
        match field {
            _ if draft_syntax::is_comment(line) => {
                if self.missing(rules).is_empty() {
                    self.comments.extend([line, "\n"]);
                }
            }
            Some((name, value)) => self.add_field(name, value),
            None if control.is_some() => {}
            // The `#` line was a heading.
            None if !self.comments.is_empty() && !self.is_after_blank_line => {
                self.body_offset = Some(start);
                self.begin_body(Part::Body);
            }
            None if self.is_after_blank_line => {
                self.add_problem(format!("the body starts at {} before all the headers are given", quoted(line)));
                self.part = Part::Unreadable;
            }
            None => self.add_problem(format!(
                "{} is not `name: value`; a draft is plain header lines, then a blank line, then any other text",
                quoted(line)
            )),
        }
    }

    fn end_paragraph(&mut self, rules: &Rules) {
        self.accept_late_fields();
        self.is_after_blank_line = !self.fields.is_empty();
        if !(self.comments.is_empty() || self.comments.ends_with("\n\n")) {
            self.comments.push('\n');
        }
        if self.missing(rules).is_empty() {
            self.body_offset.get_or_insert(self.offset);
        }
    }

    /// Reads a line that opens or closes a code fence or front matter, or is `body:`. Returns false for any other.
    fn read_delimiter(&mut self, line: &str, rules: &Rules) -> bool {
        if self.fields.is_empty() {
            match fence_length(line) {
                Some(length) => self.open_fence = Some(length),
                None if line == FRONT_MATTER => self.is_in_front_matter = true,
                None => return false,
            }
            self.second_draft.is_first_fenced |= self.open_fence.is_some();
            return true;
        }
        let follows_header = !self.is_after_blank_line;
        let part = if follows_header && line.eq_ignore_ascii_case(BODY_LINE) {
            Part::ExactBody
        } else if line == FRONT_MATTER && (follows_header || self.is_in_front_matter) {
            Part::Body
        } else if follows_header && self.open_fence.is_some_and(|length| draft_syntax::closes_fence(line, length)) {
            self.open_fence = None;
            Part::Body
        } else {
            return false;
        };
        self.accept_late_fields();
        self.is_after_blank_line = true;
        if self.missing(rules).is_empty() {
            self.body_offset = Some(self.offset);
            self.begin_body(part);
        }
        true
    }

    fn begin_body(&mut self, part: Part) {
        self.late_fields.clear();
        self.body_offset.get_or_insert(self.offset);
        self.part = part;
    }

    /// Whether a line after a blank line could be a header. Prose such as "Task: dig" is told apart by its capital.
    fn may_be_late_header(&self, name: &str, value: &str, rules: &Rules) -> bool {
        let lower = name.to_lowercase();
        let is_new = self.field(&lower).is_none() && self.late_fields.iter().all(|field| field.name != lower);
        let is_known = match lower.as_str() {
            header::FROM => rules.sender(value).is_ok(),
            header::TO | header::PRIORITY => true,
            other => header::OPTIONAL.contains(&other),
        };
        is_new && is_known && (name == lower || self.has_capitalized_names || is_plainly_a_header(name, value))
    }

    fn accept_late_fields(&mut self) {
        if !self.late_fields.is_empty() {
            self.fields.append(&mut self.late_fields);
            self.body_offset = None;
        }
    }

    fn header_line(&self, name: &str, value: &str) -> HeaderLine {
        HeaderLine { line: self.line, name: name.to_lowercase(), value: draft_syntax::unquoted(value) }
    }

    fn add_field(&mut self, name: &str, value: &str) {
        if let Some(fault) = draft_syntax::unsupported_yaml(value) {
            let cure = "give only the value on this line, and put other text after the headers and a blank line";
            self.add_problem(format!("{}: {} {fault}; {cure}", printable(name), quoted(value)));
            self.part = Part::Unreadable;
        }
        if self.fields.is_empty() {
            self.has_capitalized_names = name.starts_with(char::is_uppercase);
        }
        if !self.is_after_blank_line {
            self.comments.clear();
        }
        self.fields.push(self.header_line(name, value));
        self.body_offset = None;
        self.is_after_blank_line = false;
    }

    fn refuse_second_draft(&mut self, line: &str, rules: &Rules) {
        if let Some(first_line) = self.second_draft.read(line, self.line, rules) {
            let cure = "send each in a file of its own. To quote a draft, indent it";
            self.problems.push((first_line, format!("a second draft begins here; {cure}")));
            self.part = Part::Unreadable;
        }
    }

    fn add_problem(&mut self, problem: String) {
        self.problems.push((self.line, problem));
    }

    pub fn field(&self, name: &str) -> Option<&HeaderLine> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub fn kind<'a>(&self, rules: &Rules<'a>) -> Option<&'a Kind> {
        rules.kinds.find(&self.field(header::TYPE)?.value)
    }

    /// Returns whether `name` is a standard optional header that the draft's type does not redefine.
    pub fn is_optional(&self, name: &str, rules: &Rules) -> bool {
        let is_own = match self.kind(rules) {
            Some(kind) => kind.has_header(name),
            None => rules.kinds.iter().any(|kind| kind.has_header(name)),
        };
        header::OPTIONAL.contains(&name) && !is_own
    }

    /// The required headers that are still absent and have no default.
    pub fn missing<'a>(&self, rules: &Rules<'a>) -> Vec<&'a str> {
        let is_answer = self.field(header::RE).is_some() && self.is_optional(header::RE, rules);
        let is_implied = |name: &str| match name {
            header::FROM => rules.implied_sender().is_some(),
            header::PRIORITY => is_answer || rules.default_priority.is_some(),
            header::TO | header::TASK => is_answer,
            _ => false,
        };
        required_headers(self.kind(rules)).filter(|name| self.field(name).is_none() && !is_implied(name)).collect()
    }
}

fn is_forbidden(c: char) -> bool {
    c.is_control() && c != '\t'
}

/// Whether a line has a header's name and one of its few values, and so is no prose, whatever follows it.
fn is_plainly_a_header(name: &str, value: &str) -> bool {
    let value = draft_syntax::unquoted(value).to_lowercase();
    match name.to_lowercase().as_str() {
        header::PRIORITY => value.parse::<Priority>().is_ok(),
        header::URGENT => ["yes", "true"].contains(&value.as_str()),
        header::NOTIFY => value.parse::<Notify>().is_ok(),
        _ => false,
    }
}

pub(super) fn required_headers(kind: Option<&Kind>) -> impl Iterator<Item = &str> {
    header::COMMON.into_iter().chain(kind.into_iter().flat_map(|kind| &kind.headers).map(String::as_str))
}
