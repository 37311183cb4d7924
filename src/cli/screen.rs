//! Writing for people: colour only on a terminal, lines that fit it, and no fuss about a closed pipe.

use std::collections::HashMap;
use std::io::{self, Write};
use std::time::Duration;

use anstyle::{AnsiColor, Style};
use anyhow::Result;
use comfy_table::{CellAlignment, ColumnConstraint, Row, Table, Width, presets};

use crate::sys::text::{format_duration, printable};

pub const BOLD: Style = Style::new().bold();
pub const DIM: Style = Style::new().dimmed();
pub const GOOD: Style = AnsiColor::Green.on_default();
pub const WARNING: Style = AnsiColor::Yellow.on_default();

/// Returns whether anyone is still reading.
fn deliver(mut out: impl Write, bytes: &[u8]) -> Result<bool> {
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Prints text whose styles are dropped off a terminal and under NO_COLOR. Returns whether anyone is still reading.
pub fn show(text: &str) -> Result<bool> {
    deliver(anstream::stdout(), text.as_bytes())
}

pub fn print(text: &str) -> Result<()> {
    show(text).map(drop)
}

pub fn print_raw(bytes: &[u8]) -> Result<()> {
    deliver(io::stdout(), bytes).map(drop)
}

pub fn print_error(text: &str) -> Result<()> {
    deliver(io::stderr(), text.as_bytes()).map(drop)
}

pub fn warn(warning: &str) -> Result<()> {
    print_error(&format!("handoff-fs: warning: {}\n", printable(warning)))
}

/// The terminal's width. Off a terminal, nothing needs to be cut or wrapped.
pub fn width() -> Option<usize> {
    rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| usize::from(size.ws_col)).filter(|&columns| columns > 0)
}

/// The first of each group of `items` that have one gist, with the size of the group. The order is kept.
pub fn grouped<T>(items: impl IntoIterator<Item = T>, gist: impl Fn(&T) -> String) -> Vec<(T, usize)> {
    let (mut groups, mut places) = (Vec::new(), HashMap::new());
    for item in items {
        let place = *places.entry(gist(&item)).or_insert(groups.len());
        match groups.get_mut(place) {
            Some((_, count)) => *count += 1,
            None => groups.push((item, 1)),
        }
    }
    groups
}

/// A span for a table, or a dash.
pub fn seconds(seconds: Option<f64>) -> String {
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map_or("-".to_owned(), format_duration)
}

/// `text` after `lead`, wrapped at spaces and indented to line up. Long words, such as paths, stay whole.
pub fn paragraph(lead: &str, text: &str) -> String {
    wrapped(lead, text, width().unwrap_or(usize::MAX))
}

pub fn wrapped(lead: &str, text: &str, width: usize) -> String {
    let indent = lead.chars().count();
    let (mut wrapped, mut column) = (lead.to_owned(), indent);
    for word in text.split(' ') {
        let len = word.chars().count();
        if column > indent && column + 1 + len > width {
            wrapped += &format!("\n{:indent$}", "");
            column = indent;
        } else if column > indent {
            wrapped.push(' ');
            column += 1;
        }
        wrapped += word;
        column += len;
    }
    wrapped + "\n"
}

/// The lines of a table, the heading first. Columns in `numeric` align right, and `elastic` is cut to fit.
pub fn table(
    heading: &[&str],
    rows: &[Vec<String>],
    numeric: &[usize],
    elastic: usize,
    reserved: usize,
) -> Vec<String> {
    const GAP: u16 = 2;
    const MIN_ELASTIC: u16 = 10;
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_truncation_indicator("…").set_header(heading);
    for cells in rows {
        let mut row = Row::from(cells);
        row.max_height(1);
        table.add_row(row);
    }
    let widths = table.column_max_content_widths();
    let others: usize = widths
        .iter()
        .enumerate()
        .filter(|&(index, _)| index != elastic)
        .map(|(_, &width)| usize::from(width + GAP))
        .sum();
    let room = width().and_then(|width| u16::try_from(width.saturating_sub(others + reserved)).ok());
    for (index, column) in table.column_iter_mut().enumerate() {
        // Only a NUL would be a place to wrap, so a long cell is cut at the edge rather than at a word.
        column.set_padding((0, GAP)).set_delimiter('\0');
        if numeric.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        if let Some(room) = room.filter(|_| index == elastic) {
            column.set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(room.max(MIN_ELASTIC + GAP))));
        }
    }
    table.lines().collect()
}
