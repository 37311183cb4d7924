//! Formatting untrusted text for a terminal, and formatting and parsing durations.

use std::path::Path;
use std::time::Duration;

use jiff::SpanRelativeTo;

const BYTE_ORDER_MARK: &str = "\u{feff}";

/// Removes the byte order mark with which some editors begin a file.
pub fn without_bom(text: &str) -> &str {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text)
}

pub fn bytes_without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix(BYTE_ORDER_MARK.as_bytes()).unwrap_or(bytes)
}

/// Escapes control characters, so that `text` is one line and cannot send commands to a terminal.
pub fn printable(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let breaks_or_reorders = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || breaks_or_reorders {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// Makes a line of another program's output printable. Its colours are dropped, and its tabs become spaces.
pub fn readable(line: &str) -> String {
    printable(&anstream::adapter::strip_str(line).to_string().trim_end().replace('\t', "    "))
}

pub fn printable_path(path: impl AsRef<Path>) -> String {
    printable(&path.as_ref().to_string_lossy())
}

/// Quotes a value for an error message: truncated, and with invisible characters escaped.
pub fn quoted(value: &str) -> String {
    format!("{:?}", truncated(value, 60))
}

pub fn truncated(text: &str, max_chars: usize) -> String {
    if text.chars().nth(max_chars).is_none() {
        return text.to_owned();
    }
    text.chars().take(max_chars.saturating_sub(1)).chain(['…']).collect()
}

/// Lists the first `max` of `items` by name, and says how many more there are.
pub fn short_list<T>(items: &[T], max: usize, name_of: impl Fn(&T) -> String) -> String {
    let more = (items.len() > max).then(|| format!("and {} more", items.len() - max));
    Vec::from_iter(items.iter().take(max).map(name_of).chain(more)).join(", ")
}

/// Formats a duration in its two largest units, as in `4m07s`.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs() {
        0 => format!("{}ms", duration.as_millis()),
        s @ ..60 => format!("{s}s"),
        s @ ..3600 => format!("{}m{:02}s", s / 60, s % 60),
        s @ ..86_400 => format!("{}h{:02}m", s / 3600, s % 3600 / 60),
        s => format!("{}d{:02}h", s / 86_400, s % 86_400 / 3600),
    }
}

/// Parses a duration such as `90s`, `30m`, `2h` or `7d`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let span = text.trim().parse::<jiff::Span>();
    let parsed = span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    let positive = parsed.ok().and_then(|span| Duration::try_from(span).ok()).filter(|span| !span.is_zero());
    positive.ok_or_else(|| format!("{} is no length of time; write one such as 90s, 30m, 2h or 7d", quoted(text)))
}
