//! Classifies text written to the outbox as a valid draft, a complete handoff with an id, or an error.

use super::draft_check::CheckedHeaders;
use super::draft_parser::DraftParser;
use super::{
    Draft, Failure, Handoff, Kind, Report, RoleName, Rules, Sealed, header, is_sealed_externally, starts_with_id_header,
};
use crate::sys::text::{bytes_without_bom, without_bom};

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Draft(Draft),
    Finished(Sealed),
    /// A handoff from another tool, left for SwarmForge's daemon to validate.
    Foreign,
    /// The text is empty or only whitespace.
    Empty(Report),
    /// Valid so far, but a required header is missing.
    Unfinished(Report),
    Invalid(Report),
    TooLarge(Report),
}

impl Verdict {
    /// Returns the `commit` header of a valid draft or handoff.
    pub fn commit(&self) -> Option<&str> {
        match self {
            Self::Draft(draft) => draft.handoff.get(header::COMMIT),
            Self::Finished(sealed) => sealed.handoff.get(header::COMMIT),
            _ => None,
        }
    }
}

/// Validates a complete draft or handoff against `rules`. Text over `limit` bytes is rejected.
pub fn judge(text: &[u8], limit: usize, rules: &Rules) -> Verdict {
    let report = |lines: &DraftParser, problems: Vec<String>| {
        let to = lines.field(header::TO).map(|field| field.value.as_str());
        Report::new(Failure::Invalid, problems)
            .with_example(likely_kind(lines, rules).map(|kind| rules.example(kind, to)))
    };
    if text.len() > limit {
        let lines = DraftParser::of_whole(&text[..limit.min(4096)], rules);
        let mib = limit.div_ceil(1 << 20);
        let problem = format!("the text is over {mib} MiB and was cut there; commit large content and send the commit");
        return Verdict::TooLarge(report(&lines, vec![problem]));
    }
    if rules.skip_sealed_checks && is_sealed_externally(text) {
        return Verdict::Foreign;
    }
    let lines = DraftParser::of_whole(text, rules);
    if starts_with_id_header(text) {
        return Sealed::check(text, rules)
            .map_or_else(|problems| Verdict::Invalid(report(&lines, problems)), Verdict::Finished);
    }
    if bytes_without_bom(text).trim_ascii().is_empty() {
        return Verdict::Empty(report(&lines, vec!["the draft is empty".to_owned()]));
    }
    let checked = CheckedHeaders::new(&lines, rules);
    if let Some(draft) = lines.kind(rules).and_then(|kind| checked.finish(kind, &lines.body(text)?, rules)) {
        return Verdict::Draft(draft);
    }
    let verdict = if checked.problems.is_empty() { Verdict::Unfinished } else { Verdict::Invalid };
    let senders = RoleName::join(rules.local_roles, ", ");
    let missing = checked.missing(&lines, rules).into_iter().map(|name| match name {
        header::FROM => format!("the `from` header is missing; say which of {senders} sends this"),
        name => format!("the `{name}` header is missing"),
    });
    verdict(report(&lines, checked.problems.into_iter().chain(missing).collect()))
}

/// Returns the required headers that a draft lacks, without running git.
pub fn missing_headers<'a>(text: &[u8], rules: &Rules<'a>) -> Vec<&'a str> {
    DraftParser::of_whole(text, rules).missing(rules)
}

/// Whether `text` is a draft whose `type` is `kind`, whatever else may be wrong with it.
pub fn is_draft_of_type(text: &[u8], kind: &str) -> bool {
    !is_sealed_externally(text) && unchecked_header(text, header::TYPE).is_some_and(|it| it.eq_ignore_ascii_case(kind))
}

/// Returns the value of the first line of `text` that looks like the header `wanted`.
pub fn unchecked_header(text: &[u8], wanted: &str) -> Option<String> {
    let text = String::from_utf8_lossy(text);
    let mut fields = without_bom(&text).lines().filter_map(|line| line.split_once(':'));
    fields.find(|(name, _)| name.trim().eq_ignore_ascii_case(wanted)).map(|(_, value)| value.trim().to_owned())
}

/// Guesses the draft's intended type from its headers, among the types that the sender may use.
fn likely_kind<'a>(lines: &DraftParser, rules: &Rules<'a>) -> Option<&'a Kind> {
    let sendable = |kind: &&Kind| rules.local_roles.iter().any(|role| kind.may_be_sent_by(role));
    let by_headers = rules.kinds.iter().filter(|kind| kind.headers.iter().any(|name| lines.field(name).is_some()));
    lines.kind(rules).into_iter().chain(by_headers).chain(rules.kinds.iter()).find(sendable)
}

/// Validates a draft while it is being written, so that `write` can fail. Shells ignore errors from `close`.
#[derive(Debug, Default)]
pub struct EarlyCheck {
    lines: DraftParser,
    has_checked_sealed_headers: bool,
}

impl EarlyCheck {
    /// Returns whether the partial `text` is already certain to be invalid. Pass all text so far on each call.
    pub fn is_already_invalid(&mut self, text: &[u8], rules: &Rules) -> bool {
        if rules.skip_sealed_checks && is_sealed_externally(text) {
            return false;
        }
        if starts_with_id_header(text) {
            return self.has_invalid_sealed_headers(text, rules);
        }
        let whole_lines = text.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
        let fields_before = self.lines.fields.len();
        self.lines.read(&text[..whole_lines], rules);
        let has_new_header = self.lines.fields.len() > fields_before;
        !self.lines.problems.is_empty()
            || has_new_header && !CheckedHeaders::new(&self.lines, rules).problems.is_empty()
    }

    fn has_invalid_sealed_headers(&mut self, text: &[u8], rules: &Rules) -> bool {
        const MAX_HEADER_SCAN_BYTES: usize = 16 << 10;
        if self.has_checked_sealed_headers {
            return false;
        }
        let head_len = Handoff::head_len(text);
        self.has_checked_sealed_headers = head_len.is_some() || text.len() > MAX_HEADER_SCAN_BYTES;
        head_len.is_some_and(|len| Sealed::check(&text[..len], rules).is_err())
    }
}
