//! Splitting a draft into headers and a body, a line at a time, as it is written.

use super::{Kind, Rules, header};
use crate::sys::text::{BYTE_ORDER_MARK, quoted};

/// More than any draft can use. Past this many headers and problems the rest is not read.
const MAX_FINDINGS: usize = 40;

#[derive(Debug)]
pub(super) struct Field {
    pub line: usize,
    /// In lower case.
    pub name: String,
    pub value: String,
}

#[derive(Debug, Default)]
pub(super) struct Lines {
    pub fields: Vec<Field>,
    /// With their line numbers.
    pub problems: Vec<(usize, String)>,
    pub body_offset: Option<usize>,
    offset: usize,
    line: usize,
    after_blank: bool,
    abandoned: bool,
}

impl Lines {
    /// Reads the part of `text` that earlier calls have not.
    pub fn read(&mut self, text: &[u8], rules: &Rules) {
        for raw in text.get(self.offset..).unwrap_or_default().split_inclusive(|&byte| byte == b'\n') {
            if self.abandoned || self.fields.len() + self.problems.len() >= MAX_FINDINGS {
                return;
            }
            self.offset += raw.len();
            self.line += 1;
            let line = String::from_utf8_lossy(raw);
            if line.as_bytes() != raw {
                self.complain(format!("{} is not UTF-8; save the draft as UTF-8", quoted(line.trim_end())));
                // Every line of UTF-16 would be wrong for this one reason.
                self.abandoned = raw.contains(&0);
            }
            if self.body_offset.is_none() && !self.abandoned {
                self.read_header_line(&line, rules);
            }
        }
    }

    fn read_header_line(&mut self, line: &str, rules: &Rules) {
        let line = line.strip_prefix(BYTE_ORDER_MARK).filter(|_| self.line == 1).unwrap_or(line);
        let line = line.strip_suffix("\r\n").or(line.strip_suffix('\n')).unwrap_or(line);
        let line = line.trim_matches([' ', '\t']);
        if line.is_empty() {
            self.after_blank = !self.fields.is_empty();
            if self.missing(rules).is_empty() {
                self.body_offset = Some(self.offset);
            }
            return;
        }
        let control = line.chars().find(|&c| c.is_control() && c != '\t');
        if let Some(control) = control {
            self.complain(format!("{} has the control character {control:?}; remove it", quoted(line)));
        }
        if line.starts_with('#') {
            return;
        }
        let field = line.split_once(':').map(|(name, value)| (name.trim_end_matches([' ', '\t']), value));
        match field.filter(|(name, _)| !name.is_empty() && !name.contains([' ', '\t'])) {
            Some((name, value)) => {
                let value = value.trim_start_matches([' ', '\t']).to_owned();
                self.fields.push(Field { line: self.line, name: name.to_lowercase(), value });
                self.after_blank = false;
            }
            None if control.is_some() => {}
            None if self.after_blank => {
                self.complain(format!("the body starts at {} before all the headers are given", quoted(line)));
                self.abandoned = true;
            }
            None => self.complain(format!(
                "{} is not `name: value`; a draft is plain header lines, then a blank line, then any other text",
                quoted(line)
            )),
        }
    }

    fn complain(&mut self, problem: String) {
        self.problems.push((self.line, problem));
    }

    pub fn field(&self, name: &str) -> Option<&Field> {
        self.fields.iter().find(|field| field.name == name)
    }

    pub fn kind<'a>(&self, rules: &Rules<'a>) -> Option<&'a Kind> {
        rules.kinds.find(&self.field(header::TYPE)?.value)
    }

    /// Whether `name` is one of the optional headers, and cannot turn out to be one of the type's own.
    pub fn is_option(&self, name: &str, rules: &Rules) -> bool {
        let is_own = match self.kind(rules) {
            Some(kind) => kind.has_header(name),
            None => rules.kinds.iter().any(|kind| kind.has_header(name)),
        };
        header::OPTIONAL.contains(&name) && !is_own
    }

    /// The required headers that have not come yet, and that nothing may stand in for.
    pub fn missing<'a>(&self, rules: &Rules<'a>) -> Vec<&'a str> {
        let is_answer = self.field(header::RE).is_some() && self.is_option(header::RE, rules);
        let is_implied = |name: &str| match name {
            header::FROM => rules.implied_sender().is_some(),
            header::PRIORITY => is_answer || rules.default_priority.is_some(),
            header::TO | header::TASK => is_answer,
            _ => false,
        };
        let own = self.kind(rules).into_iter().flat_map(|kind| kind.headers.iter().map(String::as_str));
        header::COMMON.into_iter().chain(own).filter(|name| self.field(name).is_none() && !is_implied(name)).collect()
    }
}
