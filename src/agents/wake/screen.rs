//! What a pane's screen says about whether it is safe to type. Nothing here does I/O.

use crate::agents::programs::Program;

/// A dialog that is further above the cursor than this has been answered, and has scrolled on.
const DIALOG_ROWS: usize = 20;
/// A wake-up may be wrapped over so many rows.
const MAX_TEXT_ROWS: usize = 12;
const PROMPT_MARKS: [char; 3] = ['>', '›', '❯'];
/// Gemini CLI's mark while it approves everything.
const YOLO_MARK: &str = "*";
const DIALOG_TITLE: &str = "Action Required";
/// What the questions of ordinary programs end with.
const PLAIN_DIALOG_MARKS: [&str; 4] = ["(y/n)", "[y/n]", "(yes/no", "press enter to"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sight {
    Dialog,
    /// The program is ready for a line.
    EmptyLine,
    /// A wake-up is on the line, and nothing else.
    WakeUp,
    BegunLine,
    /// A program has the whole screen and shows no prompt, as an editor does.
    NoPrompt,
}

#[derive(Clone, Copy)]
struct Cell {
    character: char,
    is_dim: bool,
}

pub struct Screen {
    rows: Vec<Vec<Cell>>,
    /// The column and the row.
    cursor: (usize, usize),
    is_full_screen: bool,
    title: String,
}

impl Screen {
    /// `text` is what `capture-pane -e` prints.
    pub fn new(text: &str, cursor: (usize, usize), is_full_screen: bool, title: &str) -> Self {
        let mut is_dim = false;
        let rows = text.lines().map(|line| cells(line, &mut is_dim)).collect();
        Self { rows, cursor, is_full_screen, title: title.to_owned() }
    }

    /// `wake_ups` are the texts that we type, and `hold_if` the project's own marks of a dialog.
    pub fn sight(&self, wake_ups: &[&str], hold_if: &[String]) -> Sight {
        let line = match wake_ups.iter().any(|text| self.holds_only(text)) {
            true => Sight::WakeUp,
            false => self.input_line(),
        };
        if self.shows_dialog(line, hold_if) { Sight::Dialog } else { line }
    }

    fn text(&self, row: usize) -> String {
        self.rows.get(row).into_iter().flatten().map(|cell| cell.character).collect()
    }

    fn shows_dialog(&self, line: Sight, hold_if: &[String]) -> bool {
        let text_from = |first: usize| (first..self.rows.len()).map(|row| self.text(row)).collect::<Vec<_>>();
        let (near, whole) = (text_from(self.cursor.1.saturating_sub(DIALOG_ROWS)), squeezed(&text_from(0).concat()));
        let near_text = squeezed(&near.concat());
        let has = |phrase: &&str| near_text.contains(&squeezed(phrase));
        // A model that ends its turn with such a question leaves a prompt below it, and no choices.
        let may_be_prose =
            line != Sight::BegunLine && self.has_prompt() && !near.iter().any(|row| is_first_choice(row));
        let asks = |program: &Program| {
            program.dialog_marks.iter().any(has) || !may_be_prose && program.questions.iter().any(has)
        };
        self.title.contains(DIALOG_TITLE)
            || hold_if.iter().any(|phrase| whole.contains(&squeezed(phrase)))
            || Program::all().iter().any(asks)
            || !may_be_prose && PLAIN_DIALOG_MARKS.iter().any(|mark| self.last_words().contains(&squeezed(mark)))
    }

    /// The row of the cursor, and the one above it.
    fn last_words(&self) -> String {
        squeezed(&(self.cursor.1.saturating_sub(1)..=self.cursor.1).map(|row| self.text(row)).collect::<String>())
    }

    /// Whether the cursor is in an input line that has a mark.
    fn has_prompt(&self) -> bool {
        let rows = self.cursor.1.saturating_sub(2)..=self.cursor.1;
        rows.into_iter().any(|row| after_prompt(&self.text(row)).is_some())
    }

    fn holds_only(&self, wake_up: &str) -> bool {
        let (wanted, last) = (squeezed(wake_up), self.cursor.1);
        (last.saturating_sub(MAX_TEXT_ROWS)..=last).any(|first| {
            let start = self.text(first);
            let rest: String = (first + 1..=last).map(|row| self.text(row)).collect();
            let starts_the_line =
                after_prompt(&start).or(Some(start.as_str()).filter(|start| !start.starts_with(is_blank)));
            // After Enter, a program that echoes has its cursor on the next row.
            let is_submitted = squeezed(&self.text(last)).is_empty() && self.cursor.0 == 0;
            starts_the_line.is_some_and(|start| squeezed(&format!("{start}{rest}")) == wanted) && !is_submitted
        }) && !self.goes_on_below()
    }

    fn input_line(&self) -> Sight {
        let (column, row) = self.cursor;
        let cells = self.rows.get(row).map_or(&[][..], Vec::as_slice);
        let before: String = (0..column).map(|at| cells.get(at).map_or(' ', |cell| cell.character)).collect();
        let after = cells.get(column..).unwrap_or_default();
        match after_prompt(&before) {
            Some(typed) if typed.chars().all(is_blank) && is_placeholder(after) && !self.goes_on_below() => {
                Sight::EmptyLine
            }
            None if column == 0 && cells.iter().all(|cell| is_blank(cell.character)) => {
                if self.is_full_screen {
                    Sight::NoPrompt
                } else {
                    Sight::EmptyLine
                }
            }
            _ => Sight::BegunLine,
        }
    }

    /// Whether the row below the cursor is the second of a text that someone is writing.
    fn goes_on_below(&self) -> bool {
        let Some(below) = self.rows.get(self.cursor.1 + 1) else { return false };
        let indent = below.iter().take_while(|cell| is_blank(cell.character)).count();
        let is_indented = (1..=4).contains(&indent);
        is_indented && below.get(indent).is_some_and(|cell| !cell.is_dim && cell.character.is_alphanumeric())
    }
}

/// White space, and the lines that programs draw around their input.
fn is_blank(character: char) -> bool {
    character.is_whitespace() || ('\u{2500}'..='\u{259f}').contains(&character)
}

/// A text in a form that is the same however it was wrapped.
fn squeezed(text: &str) -> String {
    text.chars().filter(|&character| !is_blank(character)).flat_map(char::to_lowercase).collect()
}

/// What follows the prompt, if the row starts with one: a word that ends in a mark, and then a space.
fn after_prompt(row: &str) -> Option<&str> {
    let row = row.trim_start_matches(is_blank);
    let (word, rest) = row.split_once(char::is_whitespace).unwrap_or((row, ""));
    let is_bare_mark = word == YOLO_MARK || word.chars().count() == 1 && word.ends_with(PROMPT_MARKS);
    (is_bare_mark || word.ends_with(PROMPT_MARKS) && word.len() < row.len()).then_some(rest)
}

fn is_first_choice(row: &str) -> bool {
    row.trim_start_matches(|character: char| !character.is_alphanumeric()).starts_with("1. ")
}

/// Whether what stands from the cursor on is only what an empty line shows.
fn is_placeholder(cells: &[Cell]) -> bool {
    let text: String = cells.iter().map(|cell| cell.character).collect();
    let text = text.trim_matches(is_blank);
    // Some programs draw their own cursor on the first character, which is then not dim.
    let mut after_cursor = cells.iter().skip(1).filter(|cell| !is_blank(cell.character)).peekable();
    let is_dim = after_cursor.peek().is_some() && after_cursor.all(|cell| cell.is_dim);
    text.is_empty()
        || is_dim
        || Program::all().iter().flat_map(|program| program.placeholders).any(|known| text.starts_with(known))
}

/// The characters of a row. `is_dim` lasts from one row to the next.
fn cells(line: &str, is_dim: &mut bool) -> Vec<Cell> {
    let mut cells = Vec::new();
    for (piece, number) in line.split('\x1b').zip(0..) {
        let text = match piece.strip_prefix('[').and_then(|rest| rest.split_once('m')) {
            _ if number == 0 => piece,
            Some((codes, text)) => {
                follow_style(codes, is_dim);
                text
            }
            // A link is `ESC ]`, its address, and `ESC \`.
            None => piece.strip_prefix('\\').unwrap_or_default(),
        };
        cells.extend(
            text.chars()
                .filter(|character| !character.is_control())
                .map(|character| Cell { character, is_dim: *is_dim }),
        );
    }
    cells
}

fn follow_style(codes: &str, is_dim: &mut bool) {
    let mut codes = codes.split(';');
    while let Some(code) = codes.next() {
        match code {
            "2" => *is_dim = true,
            "" | "0" | "22" => *is_dim = false,
            // A colour has numbers of its own: one from a table, or three.
            "38" | "48" | "58" => _ = if codes.next() == Some("5") { codes.next() } else { codes.nth(2) },
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "You have mail. Run: next";

    /// `^` stands just before the cursor's cell.
    fn sight(drawing: &str) -> Sight {
        let (row, line) = drawing.lines().enumerate().find(|(_, line)| line.contains('^')).unwrap();
        let column = cells(line.split_once('^').unwrap().0, &mut false).len();
        Screen::new(&drawing.replace('^', ""), (column, row), false, "").sight(&[TEXT], &["Really?".to_owned()])
    }

    #[test]
    fn an_empty_line_has_at_most_a_mark_and_a_placeholder() {
        for drawing in [
            "^",
            "You have mail. Run: next\n^",
            "───\n❯\u{a0}^\n───\n  ? for shortcuts",
            "› ^\x1b[2mSummarize recent commits\x1b[0m\n\n  100% left",
            "❯ ^\x1b[7mF\x1b[0;2mix lint errors",
            "│ > ^  \x1b[38;2;2;2;2mType your message or @path\x1b[39m │",
            "agent> ^",
            "Do you want to proceed?\n\n❯ ^",
        ] {
            assert_eq!(sight(drawing), Sight::EmptyLine, "{drawing}");
        }
    }

    #[test]
    fn a_line_that_someone_has_begun_is_never_empty() {
        for drawing in [
            "delete the ^",
            " ^",
            "❯ ^delete the",
            "❯ ^x",
            "❯ ^\x1b[38;5;2mgreen words",
            "❯ first\n  ^",
            "❯ ^\n  second",
            "$ ^",
            "! ^",
            "Password: ^",
            "❯ my You have mail. Run: next^",
            "❯ first\n  You have mail. Run: next^",
            "❯ You have mail. Run: next and^",
        ] {
            assert_eq!(sight(drawing), Sight::BegunLine, "{drawing}");
        }
    }

    #[test]
    fn a_wake_up_is_known_however_it_is_wrapped() {
        for drawing in
            ["You have mail. Run: next^", "You have ma\nil. Run: next^", "│ > You have │\n│   mail. Run: next^ │"]
        {
            assert_eq!(sight(drawing), Sight::WakeUp, "{drawing}");
        }
    }

    #[test]
    fn a_dialog_is_known_even_with_an_input_line_under_it() {
        for drawing in [
            "Do you want to proceed?\n^",
            "Do you want to proceed?\n❯ 1. Yes\n  2. No\n❯ ^",
            "❯ ^\n\nEsc to cancel",
            "│ Would you like to run the │\n│ following command? │\n^",
            "Send or clear your message to answer\n❯ You have mail. Run: next^",
            "Overwrite? [Y/n]\n^",
            "really?\n❯ ^",
        ] {
            assert_eq!(sight(drawing), Sight::Dialog, "{drawing}");
        }
    }
}
