//! Output for people: colour only on a terminal, lines that fit its width, and no error for a closed pipe.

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

/// Writes and flushes `bytes`. Returns false if the reader has closed the pipe.
fn write_out(mut out: impl Write, bytes: &[u8]) -> Result<bool> {
    match out.write_all(bytes).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => Ok(written.map(|()| true)?),
    }
}

/// Prints text, without its styles if stdout is no terminal or NO_COLOR is set. Returns false if the pipe is closed.
pub fn show(text: &str) -> Result<bool> {
    write_out(anstream::stdout(), text.as_bytes())
}

pub fn print(text: &str) -> Result<()> {
    show(text).map(drop)
}

pub fn print_raw(bytes: &[u8]) -> Result<()> {
    write_out(io::stdout(), bytes).map(drop)
}

pub fn print_error(text: &str) -> Result<()> {
    write_out(io::stderr(), text.as_bytes()).map(drop)
}

pub fn warn(warning: &str) -> Result<()> {
    print_error(&format!("handoff-fs: warning: {}\n", printable(warning)))
}

/// Returns the terminal's width, or `None` if stdout is not a terminal.
pub fn width() -> Option<usize> {
    rustix::termios::tcgetwinsize(io::stdout()).ok().map(|size| usize::from(size.ws_col)).filter(|&columns| columns > 0)
}

/// Returns how many columns `text` takes on a terminal. An East Asian character or an emoji takes two.
pub fn columns(text: &str) -> usize {
    if text.is_ascii() {
        return text.len();
    }
    // Have a table measure it, so that tables and other text agree.
    Table::new().add_row([text]).column_max_content_widths().first().map_or(0, |&width| usize::from(width))
}

/// Returns the longest start of `text` that fits in `max_columns`.
pub fn start_within(text: &str, max_columns: usize) -> &str {
    let mut used = 0;
    for (at, character) in text.char_indices() {
        used += columns(character.encode_utf8(&mut [0; 4]));
        if used > max_columns {
            return &text[..at];
        }
    }
    text
}

/// Cuts `text` to fit in `max_columns`, with `…` in place of what is left out.
pub fn cut(text: &str, max_columns: usize) -> String {
    if start_within(text, max_columns) == text {
        return text.to_owned();
    }
    format!("{}…", start_within(text, max_columns.saturating_sub(1)))
}

/// Makes a cell of what a sender has written. It is cut even where there is room, or it would widen every row.
pub fn text_cell(text: &str) -> String {
    const MAX_COLUMNS: usize = 48;
    cut(&printable(text), MAX_COLUMNS)
}

/// Formats a duration for a table cell, with a dash for `None`.
pub fn seconds(seconds: Option<f64>) -> String {
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).map_or("-".to_owned(), format_duration)
}

/// Returns `lead` and then `text`, wrapped at spaces with a hanging indent. Long words, such as paths, stay whole.
pub fn paragraph(lead: &str, text: &str) -> String {
    let width = width().unwrap_or(usize::MAX);
    let indent = lead.chars().count();
    let mut wrapped = lead.to_owned();
    let mut column = indent;
    for word in text.split(' ') {
        let len = columns(word);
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

/// Returns a `!` line, for something that needs the person.
pub fn attention(text: &str) -> String {
    format!("{WARNING}{}{WARNING:#}", paragraph("! ", &printable(text)))
}

/// Renders a table with a bold header. See `table_lines` for the columns.
pub fn table(header: &[&str], rows: &[Vec<String>], numeric: &[usize], elastic: usize) -> String {
    let styled = |(number, line): (usize, &String)| {
        let style = if number == 0 { BOLD } else { Style::new() };
        format!("{style}{}{style:#}\n", line.trim_end())
    };
    table_lines(header, rows, numeric, elastic, 0).iter().enumerate().map(styled).collect()
}

/// Returns the lines of a table, header first. The `numeric` columns align right. The `elastic` column is cut so that
/// the table fits the terminal with `reserved` characters to spare.
pub fn table_lines(
    header: &[&str],
    rows: &[Vec<String>],
    numeric: &[usize],
    elastic: usize,
    reserved: usize,
) -> Vec<String> {
    const GAP: u16 = 2;
    const MIN_ELASTIC_WIDTH: u16 = 10;
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_truncation_indicator("…").set_header(header);
    for cells in rows {
        let mut row = Row::from(cells);
        row.max_height(1);
        table.add_row(row);
    }
    let widths = table.column_max_content_widths();
    let other_columns = widths.iter().enumerate().filter(|&(index, _)| index != elastic);
    let others: usize = other_columns.map(|(_, &width)| usize::from(width + GAP)).sum();
    let room = width().and_then(|width| u16::try_from(width.saturating_sub(others + reserved)).ok());
    for (index, column) in table.column_iter_mut().enumerate() {
        // Set NUL as the word delimiter, so that a long cell is cut at the column's edge, not between words.
        column.set_padding((0, GAP)).set_delimiter('\0');
        if numeric.contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
        if index == elastic
            && let Some(room) = room
        {
            column.set_constraint(ColumnConstraint::UpperBoundary(Width::Fixed(room.max(MIN_ELASTIC_WIDTH + GAP))));
        }
    }
    table.lines().collect()
}
