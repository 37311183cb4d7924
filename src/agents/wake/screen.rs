//! Reads a pane's screen to tell whether typing is safe. Nothing here does I/O.

use crate::programs::Program;

/// How many rows above the cursor to search for an open dialog. Any dialog further up is already answered.
const DIALOG_ROWS: usize = 20;
/// The most screen rows that a typed wake-up message can wrap over.
const MAX_WAKE_UP_ROWS: usize = 12;
const PROMPT_MARKS: [char; 3] = ['>', '›', '❯'];
/// The prompt character that Gemini CLI shows in its auto-approve ("YOLO") mode.
const GEMINI_YOLO_PROMPT: &str = "*";
const DIALOG_TITLE: &str = "Action Required";
/// Phrases that mark a confirmation prompt from an ordinary command-line program.
const CONFIRM_PROMPTS: [&str; 4] = ["(y/n)", "[y/n]", "(yes/no", "press enter to"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PaneState {
    Dialog,
    /// The input line has a prompt and nothing else.
    EmptyPrompt,
    /// The cursor is at the start of a blank row, as it is for `cat`, and for a program that is still starting.
    BlankLine,
    /// The input line holds a wake-up message and nothing else.
    WakeUpTyped,
    PartialLine,
    /// The program shows no input prompt, as with an editor, or an agent that is still starting.
    NoPrompt,
    /// Keystrokes would go to tmux or a shell instead of the agent. The string says why.
    AgentNotFocused(&'static str),
}

#[derive(Clone, Copy)]
struct Cell {
    character: char,
    is_dim: bool,
}

pub struct Screen {
    rows: Vec<Vec<Cell>>,
    cursor_column: usize,
    cursor_row: usize,
    is_full_screen: bool,
    title: String,
}

impl Screen {
    /// Builds a screen from `text`, the output of `tmux capture-pane -e`.
    pub fn new(text: &str, cursor_column: usize, cursor_row: usize, is_full_screen: bool, title: &str) -> Self {
        let mut is_dim = false;
        let rows = text.lines().map(|line| cells(line, &mut is_dim)).collect();
        Self { rows, cursor_column, cursor_row, is_full_screen, title: title.to_owned() }
    }

    /// Classifies the screen. `wake_ups` lists the wake-up texts, and `hold_if` extra phrases that mark a dialog.
    pub fn state(&self, wake_ups: &[&str], hold_if: &[String]) -> PaneState {
        let is_typed = wake_ups.iter().any(|text| self.input_line_equals(text));
        let line = if is_typed { PaneState::WakeUpTyped } else { self.input_line() };
        if self.shows_dialog(line, hold_if) { PaneState::Dialog } else { line }
    }

    fn text(&self, row: usize) -> String {
        self.rows.get(row).into_iter().flatten().map(|cell| cell.character).collect()
    }

    fn shows_dialog(&self, line: PaneState, hold_if: &[String]) -> bool {
        let rows: Vec<String> = (0..self.rows.len()).map(|row| self.text(row)).collect();
        let near = rows.get(self.cursor_row.saturating_sub(DIALOG_ROWS)..).unwrap_or_default();
        let near_text = normalized(&near.concat());
        let at_cursor = self.text_up_to_cursor(self.cursor_row.saturating_sub(1));
        let has = |phrase: &&str| near_text.contains(&normalized(phrase));
        let mut input_rows = self.cursor_row.saturating_sub(2)..=self.cursor_row;
        let has_prompt = input_rows.any(|row| after_prompt(&self.text(row)).is_some());
        // A question followed by an input prompt and no numbered choices may be model output rather than a dialog.
        let may_be_prose = line != PaneState::PartialLine && has_prompt && !near.iter().any(|row| is_first_choice(row));
        let has_mark = Program::all().iter().flat_map(|program| program.dialog_phrases).any(has);
        let has_question = Program::all().iter().flat_map(|program| program.dialog_questions).any(has)
            || CONFIRM_PROMPTS.iter().any(|mark| at_cursor.contains(&normalized(mark)));
        let has_custom_mark = hold_if.iter().any(|phrase| normalized(&rows.concat()).contains(&normalized(phrase)));
        self.title.contains(DIALOG_TITLE) || has_mark || has_custom_mark || has_question && !may_be_prose
    }

    /// Returns the normalized text from row `first` through the cursor's row.
    fn text_up_to_cursor(&self, first: usize) -> String {
        normalized(&(first..=self.cursor_row).map(|row| self.text(row)).collect::<String>())
    }

    fn input_line_equals(&self, wake_up: &str) -> bool {
        let wanted = normalized(wake_up);
        let starts_in = |row: usize| {
            let text = self.text(row);
            let typed = after_prompt(&text).or((!text.starts_with(is_blank)).then_some(&text));
            typed.is_some_and(|typed| normalized(typed) + &self.text_up_to_cursor(row + 1) == wanted)
        };
        // A cursor at the start of a blank row means that Enter was already pressed.
        let is_submitted = self.cursor_column == 0 && self.text(self.cursor_row).chars().all(is_blank);
        let mut rows = self.cursor_row.saturating_sub(MAX_WAKE_UP_ROWS)..=self.cursor_row;
        !is_submitted && rows.any(starts_in) && !self.line_continues_below()
    }

    fn input_line(&self) -> PaneState {
        let cells = self.rows.get(self.cursor_row).map_or(&[][..], Vec::as_slice);
        let before: String = (0..self.cursor_column).map(|at| cells.get(at).map_or(' ', |it| it.character)).collect();
        let after = cells.get(self.cursor_column..).unwrap_or_default();
        let is_at_empty_prompt = after_prompt(&before).is_some_and(|typed| typed.chars().all(is_blank));
        let is_blank_row = self.cursor_column == 0 && cells.iter().all(|cell| is_blank(cell.character));
        if is_blank_row {
            if self.is_full_screen { PaneState::NoPrompt } else { PaneState::BlankLine }
        } else if is_at_empty_prompt && is_placeholder(after) && !self.line_continues_below() {
            PaneState::EmptyPrompt
        } else {
            PaneState::PartialLine
        }
    }

    /// Returns whether the row below the cursor looks like the next line of a multi-line input.
    fn line_continues_below(&self) -> bool {
        let Some(below) = self.rows.get(self.cursor_row + 1) else { return false };
        let indent = below.iter().take_while(|cell| is_blank(cell.character)).count();
        let is_indented = (1..=4).contains(&indent);
        is_indented && below.get(indent).is_some_and(|cell| !cell.is_dim && cell.character.is_alphanumeric())
    }
}

/// Returns whether `character` is white space, or part of the box that programs draw around their input.
fn is_blank(character: char) -> bool {
    character.is_whitespace() || ('\u{2500}'..='\u{259f}').contains(&character)
}

/// Lowercases `text` and strips whitespace and box borders, so that line wrapping does not affect comparisons.
fn normalized(text: &str) -> String {
    text.chars().filter(|&character| !is_blank(character)).flat_map(char::to_lowercase).collect()
}

/// Returns the text after the row's input prompt, such as `>` or `name>`, or `None` if it has no prompt.
fn after_prompt(row: &str) -> Option<&str> {
    let row = row.trim_start_matches(is_blank);
    let (word, rest) = row.split_once(char::is_whitespace).unwrap_or((row, ""));
    let is_bare_mark = word == GEMINI_YOLO_PROMPT || word.chars().count() == 1 && word.ends_with(PROMPT_MARKS);
    (is_bare_mark || word.ends_with(PROMPT_MARKS) && word.len() < row.len()).then_some(rest)
}

fn is_first_choice(row: &str) -> bool {
    row.trim_start_matches(|character: char| !character.is_alphanumeric()).starts_with("1. ")
}

/// Returns whether `cells` are blank or hold only placeholder text, such as "Type your message".
fn is_placeholder(cells: &[Cell]) -> bool {
    let text: String = cells.iter().map(|cell| cell.character).collect();
    let text = text.trim_matches(is_blank);
    // Skip the first cell when checking for dim text, since some programs draw their own cursor there.
    let mut after_cursor = cells.iter().skip(1).filter(|cell| !is_blank(cell.character)).peekable();
    let is_dim = after_cursor.peek().is_some() && after_cursor.all(|cell| cell.is_dim);
    let mut placeholders = Program::all().iter().flat_map(|program| program.placeholders);
    text.is_empty() || is_dim || placeholders.any(|known| text.starts_with(known))
}

/// Parses one row with ANSI escapes into cells. `is_dim` carries the dim style over to the next row.
fn cells(line: &str, is_dim: &mut bool) -> Vec<Cell> {
    let mut cells = Vec::new();
    for (piece, number) in line.split('\x1b').zip(0..) {
        let text = match piece.strip_prefix('[').and_then(|rest| rest.split_once('m')) {
            _ if number == 0 => piece,
            Some((codes, text)) => {
                apply_style(codes, is_dim);
                text
            }
            // Drop a hyperlink escape (`ESC ]`, the URL, `ESC \`), and keep the text after it.
            None => piece.strip_prefix('\\').unwrap_or_default(),
        };
        cells.extend(text.chars().filter(|c| !c.is_control()).map(|character| Cell { character, is_dim: *is_dim }));
    }
    cells
}

fn apply_style(codes: &str, is_dim: &mut bool) {
    let mut codes = codes.split(';');
    while let Some(code) = codes.next() {
        match code {
            "2" => *is_dim = true,
            "" | "0" | "22" => *is_dim = false,
            // Skip a colour's own parameters: a palette index, or three RGB values.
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
    fn state(drawing: &str) -> PaneState {
        let (row, line) = drawing.lines().enumerate().find(|(_, line)| line.contains('^')).unwrap();
        let column = cells(line.split_once('^').unwrap().0, &mut false).len();
        Screen::new(&drawing.replace('^', ""), column, row, false, "").state(&[TEXT], &["Really?".to_owned()])
    }

    #[test]
    fn an_empty_line_has_at_most_a_mark_and_a_placeholder() {
        for drawing in ["^", "You have mail. Run: next\n^"] {
            assert_eq!(state(drawing), PaneState::BlankLine, "{drawing}");
        }
        for drawing in [
            "───\n❯\u{a0}^\n───\n  ? for shortcuts",
            "› ^\x1b[2mSummarize recent commits\x1b[0m\n\n  100% left",
            "❯ ^\x1b[7mF\x1b[0;2mix lint errors",
            "│ > ^  \x1b[38;2;2;2;2mType your message or @path\x1b[39m │",
            "agent> ^",
            "Do you want to proceed?\n\n❯ ^",
        ] {
            assert_eq!(state(drawing), PaneState::EmptyPrompt, "{drawing}");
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
            assert_eq!(state(drawing), PaneState::PartialLine, "{drawing}");
        }
    }

    #[test]
    fn a_wake_up_is_known_however_it_is_wrapped() {
        for drawing in
            ["You have mail. Run: next^", "You have ma\nil. Run: next^", "│ > You have │\n│   mail. Run: next^ │"]
        {
            assert_eq!(state(drawing), PaneState::WakeUpTyped, "{drawing}");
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
            assert_eq!(state(drawing), PaneState::Dialog, "{drawing}");
        }
    }
}
