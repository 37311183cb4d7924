//! Splitting a draft into headers and a body as it is written, and checking each header.

use super::{Draft, GIT_HANDOFF, Handoff, Hop, Kind, LEFT_TO_THEM, Notify, Priority, RoleName, Rules, header};
use crate::sys::text::{BYTE_ORDER_MARK, printable, quoted};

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

/// The meaning of the headers that a draft has so far.
#[derive(Default)]
pub(super) struct Checked {
    /// In line order.
    pub problems: Vec<String>,
    from: Option<RoleName>,
    to: Option<Vec<RoleName>>,
    priority: Option<Priority>,
    own_headers: Vec<(String, String)>,
    /// The mail that `re` names.
    question: Option<Handoff>,
    chain_length: Option<u32>,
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
        checked.fill_in(lines, rules);
        if checked.problems.is_empty() && checked.missing(lines, rules).is_empty() {
            checked.check_hop(rules);
        }
        checked
    }

    /// Takes what the draft leaves out from the mail that it answers, or from the settings.
    fn fill_in(&mut self, lines: &Lines, rules: &Rules) {
        self.priority = self.priority.or(self.question.as_ref().map(Handoff::priority)).or(rules.default_priority);
        let Some(question) = &self.question else { return };
        if lines.field(header::TO).is_none() {
            self.to = rules.recipients(question.sender(), self.from.as_ref()).ok();
        }
        if let (None, Some(task)) = (lines.field(header::TASK), question.get(header::TASK)) {
            self.own_headers.push((header::TASK.to_owned(), printable(task)));
        }
    }

    fn check_hop(&mut self, rules: &Rules) {
        let (Some(from), Some(to)) = (&self.from, &self.to) else { return };
        let task = self.own_header(header::TASK).map(|(_, task)| task.as_str());
        match (rules.check_hop)(&Hop { id: None, from, to, task, question: self.question.as_ref() }) {
            Ok(length) => self.chain_length = length,
            Err(problem) => self.problems.push(problem),
        }
    }

    fn own_header(&self, name: &str) -> Option<&(String, String)> {
        self.own_headers.iter().find(|(found, _)| found == name)
    }

    /// The required headers that are neither given nor filled in.
    pub fn missing<'a>(&self, lines: &Lines, rules: &Rules<'a>) -> Vec<&'a str> {
        let mut missing = lines.missing(rules);
        if self.question.is_some() {
            let needs_task = lines.kind(rules).is_some_and(|kind| kind.has_header(header::TASK));
            let lacks_task = needs_task && self.own_header(header::TASK).is_none();
            let lacking = [(header::TO, self.to.is_none()), (header::TASK, lacks_task)].into_iter();
            missing.extend(lacking.filter(|&(name, lacks)| lacks && lines.field(name).is_none()).map(|(name, _)| name));
        }
        missing
    }

    fn take(&mut self, field: &Field, lines: &Lines, rules: &Rules) -> Result<(), String> {
        let Field { line, name, value } = field;
        if let Some(first) = lines.field(name).filter(|first| first.line != *line) {
            return Err(format!("the header {} repeats line {}; give it once", quoted(name), first.line));
        }
        match name.as_str() {
            header::TYPE => {
                let kind = rules.kind(value)?;
                if rules.is_audited && kind.name == GIT_HANDOFF {
                    return Err(
                        "a git_handoff needs SwarmForge's audit here; write the draft in the worktree's tmp/, \
                                and run swarm_handoff.sh on it"
                            .to_owned(),
                    );
                }
                self.from.iter().try_for_each(|sender| Rules::permit(kind, sender))?;
            }
            header::FROM => self.from = Some(rules.sender(value)?),
            header::TO => self.to = Some(rules.recipients(value, self.from.as_ref())?),
            header::PRIORITY => self.priority = Some(value.parse()?),
            _ if lines.is_option(name, rules) => {
                let value = self.option_value(name, value, rules)?;
                self.own_headers.extend(value.map(|value| (name.clone(), value)));
            }
            _ => {
                belongs(name, lines.kind(rules), rules)?;
                self.own_headers.push((name.clone(), rules.own_value(name, value)?));
            }
        }
        Ok(())
    }

    /// The stored form of an optional header, if it is to be stored.
    fn option_value(&mut self, name: &str, value: &str, rules: &Rules) -> Result<Option<String>, String> {
        match name {
            header::RE => {
                // Whose mail is meant is not known until `from` has come.
                self.question = self.from.as_ref().map(|from| (rules.find_question)(from, value)).transpose()?;
                Ok(self.question.as_ref().map(|question| printable(question.id())))
            }
            header::URGENT => match value.to_ascii_lowercase().as_str() {
                "yes" | "true" => Ok(Some("yes".to_owned())),
                "no" | "false" => Ok(None),
                _ => Err(format!("urgent {} must be `yes` or `no`", quoted(value))),
            },
            header::NOTIFY if rules.pass_finished => Err(format!("notify: {LEFT_TO_THEM}")),
            header::NOTIFY => Ok(Some(value.parse::<Notify>()?.to_string())),
            _ => rules.own_value(name, value).map(Some),
        }
    }

    /// The draft, if nothing is wrong or missing.
    pub fn finish(&self, kind: &Kind, body: &[u8], rules: &Rules) -> Option<Draft> {
        self.problems.is_empty().then_some(())?;
        let own = |name: &str| self.own_header(name).cloned();
        let mut own_headers: Vec<(String, String)> =
            kind.headers.iter().map(|name| own(name)).collect::<Option<_>>()?;
        own_headers.extend(header::OPTIONAL.into_iter().filter(|name| !kind.has_header(name)).filter_map(own));
        let is_for_human = self.to.iter().flatten().all(|role| Some(role) == rules.human);
        let chain_length = self.chain_length.filter(|&length| length != 1);
        own_headers.extend(chain_length.map(|length| (header::CHAIN_LENGTH.to_owned(), length.to_string())));
        Some(Draft {
            kind: kind.clone(),
            from: self.from.clone()?,
            to: self.to.clone()?,
            priority: self.priority?,
            own_headers,
            preamble: if is_for_human || rules.preamble.is_empty() {
                String::new()
            } else {
                format!("{}\n\n", rules.preamble)
            },
            body: String::from_utf8(body.to_vec()).ok()?,
        })
    }
}

/// Whether a draft of `kind` may have this header. While the type is unknown, any type's header passes.
fn belongs(name: &str, kind: Option<&Kind>, rules: &Rules) -> Result<(), String> {
    if header::is_reserved(name) {
        return Err(format!("the header {} is written by handoff-fs; remove the line", quoted(name)));
    }
    let has_it = |kind: &&Kind| kind.has_header(name);
    match (kind, rules.kinds.iter().find(has_it)) {
        (Some(kind), _) if has_it(&kind) => Ok(()),
        (None, Some(_)) => Ok(()),
        (Some(kind), Some(other)) => Err(format!(
            "the header `{name}` belongs to type {} ({}), not {}; remove the line or change the type",
            other.name,
            other.headers.join(", "),
            kind.name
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
