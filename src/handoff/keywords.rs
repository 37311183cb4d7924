//! Keeps a sender's text from passing for the lines that handoff-fs writes around it.

/// The words that begin our own lines in what agents read. Each is followed by a colon, or stands alone.
const KEYWORDS: &[&str] = &[
    "AMBIGUOUS_TASK_STATE",
    "ANSWER",
    "AWAITED",
    "BATCH",
    "BATCH_ITEM",
    "BLOCKED",
    "CANCELLED",
    "COMMITS",
    "COMPLETED",
    "COMPLETED_BATCH",
    "COUNT",
    "CURRENT",
    "DEFERRED",
    "DEFERRED_BATCH",
    "FAILED",
    "FAILED_BATCH",
    "FROM",
    "HANDOFF INVALID",
    "HANDOFF QUEUED",
    "IN_PROCESS",
    "LAST_SEND",
    "MAIL_WAITING",
    "NOTES",
    "NOTHING_URGENT",
    "NO_CURRENT_BATCH",
    "NO_CURRENT_TASK",
    "NO_TASK",
    "OPEN",
    "OUTCOME",
    "OUTPUT",
    "PAUSED",
    "PAYLOAD",
    "PRIORITY",
    "RE",
    "REASON",
    "REFUSED",
    "REPLY",
    "RESUMED",
    "ROLE",
    "ROLE_REQUIRED",
    "TASK",
    "TASK_NAME",
    "TYPE",
    "UNSENT",
    "URGENT",
    "WAITING",
    "WAITING_FOR_APPROVAL",
    "WARNING",
    "WORKER",
];

/// Every character after which some reader sees a new line.
const LINE_ENDS: [char; 10] =
    ['\n', '\r', '\u{b}', '\u{c}', '\u{1c}', '\u{1d}', '\u{1e}', '\u{85}', '\u{2028}', '\u{2029}'];

/// Puts a space before each line of `text` that begins as one of ours does.
pub fn disarmed(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for line in text.split_inclusive(LINE_ENDS) {
        let word =
            line.split(':').next().unwrap_or(line).trim_end_matches(|c: char| c.is_whitespace() || c.is_control());
        // A script may look for `NO_TASK` at the start of a line, whatever follows it.
        let begins_with = |keyword: &&str| word == *keyword || keyword.contains('_') && line.starts_with(keyword);
        if KEYWORDS.iter().any(begins_with) {
            shown.push(' ');
        }
        shown.push_str(line);
    }
    shown
}

/// Returns `text` with each line but the first indented, so that all of it belongs to the line that it begins in.
pub fn indented(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for line in text.replace("\r\n", "\n").split_inclusive(LINE_ENDS) {
        shown.extend([if shown.is_empty() { "" } else { "  " }, line]);
    }
    shown
}
