//! Recognises the pieces of a draft, with those that models borrow from Markdown and YAML.

use super::{Kinds, header};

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

/// Whether `value` is `|` or `>`, with any of YAML's modifiers.
pub(super) fn begins_yaml_block(value: &str) -> bool {
    let is_modifier = |c: char| matches!(c, '+' | '-' | '1'..='9');
    let indicator = value.split_once(" #").map_or(value, |(indicator, _comment)| indicator.trim_end());
    indicator.strip_prefix(['|', '>']).is_some_and(|rest| rest.len() <= 2 && rest.chars().all(is_modifier))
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
    if begins_yaml_block(value) || unquoted(value) != value {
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
/// One that is indented, is in a code fence, follows a colon or has an `id` is being quoted.
#[derive(Debug, Default)]
pub(super) struct SecondDraftSearch {
    /// Whether the first draft is in a code fence. A fence then does not show that another one is quoted.
    pub is_first_fenced: bool,
    is_in_fence: bool,
    is_after_colon: bool,
    /// The latest lines that look like headers, with any blank lines and comments among them.
    block: Option<HeaderBlock>,
}

#[derive(Debug)]
struct HeaderBlock {
    first_line: usize,
    is_quoted: bool,
    has_type: bool,
    has_recipient: bool,
}

impl SecondDraftSearch {
    /// Takes the body's next line. Returns the number of a second draft's first line, once one is certain.
    pub fn read(&mut self, line: &str, number: usize, kinds: &Kinds) -> Option<usize> {
        if line.trim().is_empty() || is_comment(line) {
            return None;
        }
        let Some((name, value)) = split_field(line).filter(|(_, value)| !value.is_empty()) else {
            self.is_in_fence ^= fence_length(line).is_some();
            self.is_after_colon = line.trim_end().ends_with(':');
            self.block = None;
            return None;
        };
        let is_quoted = !self.is_first_fenced && (self.is_in_fence || self.is_after_colon);
        let new = HeaderBlock { first_line: number, is_quoted, has_type: false, has_recipient: false };
        let block = self.block.get_or_insert(new);
        match name.to_lowercase().as_str() {
            header::ID => block.is_quoted = true,
            header::TYPE => block.has_type |= kinds.find(&unquoted(value)).is_some(),
            // Only `next` writes `RE:`, and what it has printed is no draft.
            header::TO | header::RE => block.has_recipient |= name != "RE",
            _ => {}
        }
        (block.has_type && block.has_recipient && !block.is_quoted).then_some(block.first_line)
    }
}
