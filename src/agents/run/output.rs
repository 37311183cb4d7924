//! Reads what an attempt's commands print: it writes a readable log, and notes usage, limits and refused paths.

use std::fs::File;
use std::io::Read;
use std::mem;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jiff::{Timestamp, ZonedDateTime};

use super::decision::Limit;
use crate::handoff::Usage;
use crate::programs::{LimitKind, Program, ReportEvent};
use crate::project::attempt_logs::AttemptLog;
use crate::sys::keeper::Stream;
use crate::sys::text::{readable, truncated};

/// A longer line is left out. A program's reports of its usage and its errors are far shorter.
const MAX_LINE_BYTES: usize = 1 << 20;
const MAX_SHOWN_CHARS: usize = 2000;
/// The log has this many lines from the start of a tool's output, and as many from its end.
const TOOL_OUTPUT_LINES: usize = 10;

/// What is known from the output, once the commands have ended.
pub(super) struct Findings {
    /// The very end of the log.
    pub tail: Vec<u8>,
    pub usage: Usage,
    /// The limit that the program last reported, unless it has got further since.
    pub limit: Option<Limit>,
    /// The last line which suggests that confinement has refused something.
    pub refusal: Option<String>,
}

#[derive(Default)]
pub(super) struct Output {
    /// The program whose reports are being read. The output of any other command goes to the log as it is.
    pub program: Option<&'static Program>,
    is_confined: bool,
    pub log: Option<AttemptLog>,
    /// Whether the model has answered.
    pub has_answered: bool,
    unfinished: [UnfinishedLine; 2],
    /// The pieces of what the model is saying, up to the end of their line.
    speech: String,
    limit: Option<(LimitKind, String)>,
    resets_at: Option<Timestamp>,
    total: Usage,
    earlier_requests: Usage,
    last_request: (String, Usage),
    refusal: Option<String>,
    /// The last line with a path, and how many lines ago that was. Some tools give the cause of an error after it.
    last_path: Option<(String, usize)>,
}

#[derive(Default)]
struct UnfinishedLine {
    bytes: Vec<u8>,
    is_too_long: bool,
}

impl Output {
    pub fn new(is_confined: bool) -> Self {
        Self { is_confined, ..Self::default() }
    }

    pub fn add(&mut self, stream: Stream, bytes: &[u8]) {
        if self.program.is_none() {
            self.write(bytes);
            if !self.is_confined {
                return;
            }
        }
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            let line = &mut self.unfinished[stream as usize];
            line.is_too_long |= line.bytes.len() + piece.len() > MAX_LINE_BYTES;
            if line.is_too_long {
                line.bytes = Vec::new()
            } else {
                line.bytes.extend(piece)
            }
            if piece.ends_with(b"\n") {
                self.end_line(stream);
            }
        }
    }

    /// Takes the last lines of a command that has ended, which may lack their line breaks.
    pub fn end_command(&mut self) {
        self.end_line(Stream::Stdout);
        self.end_line(Stream::Stderr);
        self.end_speech();
    }

    /// Reads the report that the program has written to a file, if it has.
    pub fn add_report_file(&mut self, path: &Path) {
        let mut bytes = Vec::new();
        // The agent may have put a pipe or a link there.
        let file = File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path);
        if file.and_then(|file| file.take(MAX_LINE_BYTES as u64).read_to_end(&mut bytes)).is_ok() {
            self.take_report(&bytes);
        }
    }

    pub fn usage(&self) -> Usage {
        if self.total.is_zero() { self.earlier_requests + self.last_request.1 } else { self.total }
    }

    pub fn finish(mut self) -> Findings {
        let tail = self.log.as_ref().map(AttemptLog::end).unwrap_or_default();
        let usage = self.usage();
        if let Some(refusal) = self.refusal.clone() {
            self.show("! ", &describe_refusal(&refusal));
        }
        if !usage.is_zero() {
            self.show("= ", &usage.to_string());
        }
        self.log.into_iter().for_each(AttemptLog::finish);
        let limit = self.limit.map(|(kind, message)| Limit { kind: Some(kind), message, resets_at: self.resets_at });
        Findings { tail, usage, limit, refusal: self.refusal }
    }

    fn end_line(&mut self, stream: Stream) {
        let UnfinishedLine { bytes, is_too_long } = mem::take(&mut self.unfinished[stream as usize]);
        let line = String::from_utf8_lossy(&bytes);
        let Some(program) = self.program else { return self.look_for_refusal(&line) };
        if is_too_long {
            return self.show("", &format!("[a line of over {} MiB is left out]", MAX_LINE_BYTES >> 20));
        }
        match stream {
            Stream::Stdout if self.take_report(&bytes) => return,
            Stream::Stdout => {}
            Stream::Stderr => {
                let limit = program.headless.stderr_limits.iter().find(|(start, _)| line.starts_with(start));
                self.limit = limit.map(|&(_, kind)| (kind, one_line(&line))).or(self.limit.take());
            }
        }
        self.look_for_refusal(&line);
        self.show("", &line);
    }

    /// Returns false if `bytes` are no JSON object.
    fn take_report(&mut self, bytes: &[u8]) -> bool {
        let report = serde_json::from_slice::<serde_json::Value>(bytes).ok().filter(|report| report.is_object());
        let Some((report, program)) = report.zip(self.program) else { return false };
        (program.headless.read_report)(&report, ZonedDateTime::now)
            .into_iter()
            .for_each(|event| self.take_event(event));
        true
    }

    fn take_event(&mut self, event: ReportEvent) {
        use ReportEvent::{Failed, Ran, Request, ResetsAt, Said, SaidPiece, Succeeded, ToolOutput, Total};
        if matches!(event, Said(_) | SaidPiece(_) | Ran(_) | Succeeded) {
            self.has_answered = true;
            self.limit = None;
            self.resets_at = None;
        }
        if !matches!(event, SaidPiece(_)) {
            self.end_speech();
        }
        match event {
            Said(text) => self.show("> ", &text),
            SaidPiece(piece) => {
                self.speech += &piece;
                if self.speech.len() >= MAX_LINE_BYTES {
                    self.end_speech();
                } else if let Some(at) = piece.rfind('\n') {
                    let rest = self.speech.split_off(self.speech.len() - piece.len() + at);
                    self.end_speech();
                    self.speech = rest;
                }
            }
            Ran(command) => self.show("$ ", &command),
            ToolOutput(text) => self.show_tool_output(&text),
            Failed(message, limit) => {
                self.show("! ", &message);
                self.limit = limit.map(|kind| (kind, one_line(&message)));
            }
            ResetsAt(time) => self.resets_at = Some(time),
            Request(id, usage) => {
                let (last_id, last_usage) = mem::replace(&mut self.last_request, (id, usage));
                if last_id != self.last_request.0 {
                    self.earlier_requests = self.earlier_requests + last_usage;
                }
            }
            Total(usage) => self.total = usage,
            Succeeded => {}
        }
    }

    fn end_speech(&mut self) {
        let speech = mem::take(&mut self.speech);
        self.show("> ", &speech);
    }

    fn show_tool_output(&mut self, text: &str) {
        let lines: Vec<&str> = text.lines().filter(|line| !line.trim().is_empty()).collect();
        lines.iter().for_each(|line| self.look_for_refusal(line));
        if lines.len() <= 2 * TOOL_OUTPUT_LINES {
            return self.show("  ", text);
        }
        let gap = format!("[{} lines are left out]", lines.len() - 2 * TOOL_OUTPUT_LINES);
        let shown = [&lines[..TOOL_OUTPUT_LINES], &[&gap], &lines[lines.len() - TOOL_OUTPUT_LINES..]];
        self.show("  ", &shown.concat().join("\n"));
    }

    /// Only root can ask the kernel what it has refused, so go by the error that a tool prints.
    fn look_for_refusal(&mut self, line: &str) {
        const MAX_LINES_AFTER_PATH: usize = 3;
        if !self.is_confined {
            return;
        }
        self.last_path = match self.last_path.take() {
            _ if line.contains('/') => Some((truncated(line.trim(), MAX_SHOWN_CHARS), 0)),
            earlier => earlier.map(|(path, age)| (path, age + 1)).filter(|&(_, age)| age <= MAX_LINES_AFTER_PATH),
        };
        if line.contains("ermission denied") || line.contains("EACCES") {
            self.refusal = match &self.last_path {
                Some((path, 1..)) => Some(one_line(&format!("{path}: {line}"))),
                Some(_) => Some(one_line(line)),
                None => self.refusal.take().or(Some(one_line(line))),
            };
        }
    }

    /// Writes each line of `text` to the log, after `mark`.
    fn show(&mut self, mark: &str, text: &str) {
        let lines = text.lines().filter(|line| !line.trim().is_empty());
        let shown: String =
            lines.map(|line| format!("{mark}{}\n", readable(&truncated(line, MAX_SHOWN_CHARS)))).collect();
        self.write(shown.as_bytes());
    }

    fn write(&mut self, bytes: &[u8]) {
        if let Some(log) = self.log.as_mut().filter(|_| !bytes.is_empty()) {
            log.add(bytes);
        }
    }
}

pub(super) fn describe_refusal(line: &str) -> String {
    format!("confinement may have refused this, which run.writable or run.readable can allow: {line}")
}

fn one_line(text: &str) -> String {
    truncated(&readable(&truncated(text, MAX_SHOWN_CHARS).split_whitespace().collect::<Vec<_>>().join(" ")), 240)
}
