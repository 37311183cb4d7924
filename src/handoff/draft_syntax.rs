//! Recognises the pieces of a draft, with those that models borrow from Markdown and YAML.

use super::{Rules, header};

/// The line that ends the headers, and makes all that follows it the body, whatever that looks like.
pub const BODY_LINE: &str = "body:";
pub(super) const FRONT_MATTER: &str = "---";

/// Splits `name: value`. Returns `None` for any other line.
pub(super) fn split_field(line: &str) -> Option<(&str, &str)> {
    let (name, value) = line.split_once(':')?;
    let name = name.trim_end_matches([' ', '\t']);
    let is_name = !name.is_empty() && !name.contains([' ', '\t']) && !name.starts_with('#');
    is_name.then(|| (name, value.trim_matches([' ', '\t'])))
}

/// A line such as `#42 comes first` is about an issue, and is no comment.
pub(super) fn is_comment(line: &str) -> bool {
    line.strip_prefix('#').is_some_and(|rest| !rest.starts_with(|c: char| c.is_ascii_digit()))
}

/// Says what is wrong with a `value` that only YAML could read: a `|` or `>`, or quotes with a comment after them.
pub(super) fn unsupported_yaml(value: &str) -> Option<&'static str> {
    let is_modifier = |c: char| matches!(c, '+' | '-' | '1'..='9');
    let start = value.split_once(" # ").map_or(value, |(start, _comment)| start.trim_end());
    if start.strip_prefix(['|', '>']).is_some_and(|rest| rest.len() <= 2 && rest.chars().all(is_modifier)) {
        return Some("begins a YAML block");
    }
    (start != value && unquoted(start) != start && unquoted(value) == value).then_some("has a comment after its quotes")
}

/// Removes one pair of quotes that encloses all of `value`. So `"a" or "b"` stays as it is.
pub(super) fn unquoted(value: &str) -> String {
    /// The opening mark, the closing mark, and how the closing mark is written inside the quotes.
    const QUOTES: [(&str, &str, &str); 5] =
        [("\"", "\"", "\\\""), ("'", "'", "''"), ("`", "`", "\\`"), ("“", "”", "\\”"), ("‘", "’", "\\’")];
    let inside = QUOTES.iter().find_map(|&(open, close, escaped)| {
        let inner = value.strip_prefix(open)?.strip_suffix(close)?;
        (!inner.replace(escaped, "").contains(close)).then(|| inner.replace(escaped, close))
    });
    inside.map_or_else(|| value.to_owned(), |inner| inner.trim_matches([' ', '\t']).to_owned())
}

/// Writes the line of a draft that gives the header `name` exactly this `value`.
pub fn header_line(name: &str, value: &str) -> String {
    let value = value.trim_matches([' ', '\t']);
    if unsupported_yaml(value).is_some() || unquoted(value) != value {
        return format!("{name}: '{}'\n", value.replace('\'', "''"));
    }
    format!("{name}: {value}\n")
}

/// Returns how many backticks or tildes begin `line`, if it opens or closes a code fence.
pub(super) fn fence_length(line: &str) -> Option<usize> {
    let line = line.trim();
    let mark = line.chars().next().filter(|c| ['`', '~'].contains(c))?;
    let label = line.trim_start_matches(mark);
    Some(line.len() - label.len()).filter(|&length| length >= 3 && !label.contains([mark, ':']))
}

pub(super) fn closes_fence(line: &str, opening_length: usize) -> bool {
    fence_length(line).is_some_and(|length| length >= opening_length && length == line.trim().len())
}

/// Removes from `body` the line that closes a fence around the whole draft. The body's own fences come in pairs.
pub(super) fn without_closing_fence(body: &str, opening_length: usize) -> String {
    let mut lines: Vec<&str> = body.split_inclusive('\n').collect();
    let fences = lines.iter().filter(|line| fence_length(line) >= Some(opening_length)).count();
    if fences % 2 == 1
        && let Some(last) = lines.iter().rposition(|line| closes_fence(line, opening_length))
    {
        lines.remove(last);
    }
    lines.concat()
}

/// Looks in a body for the headers of another draft, whose recipient would otherwise get nothing.
/// One that is indented, is in a code fence or has an `id` is being quoted.
#[derive(Debug, Default)]
pub(super) struct SecondDraftSearch {
    /// Whether the first draft is in a code fence. A fence then does not show that another one is quoted.
    pub is_first_fenced: bool,
    is_in_fence: bool,
    /// The latest lines that look like headers, with any blank lines and comments among them.
    block: Option<HeaderBlock>,
}

#[derive(Debug, Default)]
struct HeaderBlock {
    first_line: usize,
    is_quoted: bool,
    has_type: bool,
    has_subject: bool,
    has_recipient: bool,
    has_known_recipient: bool,
}

impl SecondDraftSearch {
    /// Takes the body's next line. Returns the number of a second draft's first line, once one is certain.
    pub fn read(&mut self, line: &str, number: usize, rules: &Rules) -> Option<usize> {
        if line.trim().is_empty() || is_comment(line) {
            return None;
        }
        let Some((name, value)) = split_field(line).filter(|(_, value)| !value.is_empty()) else {
            self.is_in_fence ^= fence_length(line).is_some();
            self.block = None;
            return None;
        };
        let is_quoted = !self.is_first_fenced && self.is_in_fence;
        let block = self.block.get_or_insert(HeaderBlock { first_line: number, is_quoted, ..HeaderBlock::default() });
        let value = unquoted(value);
        match name.to_lowercase().as_str() {
            header::ID => block.is_quoted = true,
            header::TYPE => block.has_type |= rules.kinds.find(&value).is_some(),
            header::MESSAGE | header::COMMIT => block.has_subject = true,
            header::TO if rules.recipients(&value, None).is_ok() => block.has_known_recipient = true,
            // Only `next` writes `RE:`, and what it has printed is no draft.
            header::TO | header::RE => block.has_recipient |= name != "RE",
            _ => {}
        }
        let is_draft = match block.has_known_recipient {
            true => block.has_type || block.has_subject,
            false => block.has_type && block.has_recipient,
        };
        (is_draft && !block.is_quoted).then_some(block.first_line)
    }
}
