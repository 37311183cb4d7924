//! All that differs between the agent programs. To add one, add a row to `PROGRAMS`.

use std::fmt;

/// What a hook's event means to us.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    SessionStart,
    Prompt,
    AfterTool,
    /// The agent would stop, and can be kept going.
    Stop,
    /// It has stopped, because of an error or a key.
    Interrupted,
    Dialog,
    SessionEnd,
    /// The file that wakes it has changed.
    WakeFile,
}

pub type Event = (&'static str, Moment);

/// How hooks are written in the settings, and how they add to what the model reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// Groups of hooks. The time-out is given in this many units a second.
    Grouped {
        units_a_second: u32,
    },
    Flat,
}

/// Which copy of the settings file a worktree reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Worktree,
    /// The main checkout's, if the worktree has the directory that the file would be in.
    MainCheckout,
}

/// How an idle session is woken without typing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeWake {
    WatchedFile,
    CodexQueue,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Program {
    pub name: &'static str,
    pub title: &'static str,
    pub settings_file: &'static str,
    pub place: Place,
    pub shape: Shape,
    pub allows_comments: bool,
    pub events: &'static [Event],
    /// A variable which shows that another program is running this one's hooks.
    pub is_borrowed_if_set: Option<&'static str>,
    /// Whether a hook has the environment of its own session, and so knows its tmux pane.
    pub hooks_know_their_pane: bool,
    pub native_wake: Option<NativeWake>,
    /// What the person has to do before the hooks run.
    pub to_approve: &'static str,
    /// It reads one task on standard input.
    pub headless_command: &'static [&'static str],
    pub headless_allows: &'static str,
    /// What its dialogs ask. A model may write the same words.
    pub questions: &'static [&'static str],
    /// What only its dialogs show.
    pub dialog_marks: &'static [&'static str],
    /// What its empty input line shows.
    pub placeholders: &'static [&'static str],
}

const ANY_COMMAND: &str = "edit files, and run any shell command as you, with no sandbox";

const PROGRAMS: [Program; 4] = [
    Program {
        name: "claude",
        title: "Claude Code",
        settings_file: ".claude/settings.local.json",
        place: Place::Worktree,
        shape: Shape::Grouped { units_a_second: 1 },
        allows_comments: false,
        events: &[
            ("SessionStart", Moment::SessionStart),
            ("UserPromptSubmit", Moment::Prompt),
            ("PostToolUse", Moment::AfterTool),
            ("PostToolUseFailure", Moment::AfterTool),
            ("Stop", Moment::Stop),
            ("StopFailure", Moment::Interrupted),
            ("PermissionRequest", Moment::Dialog),
            ("SessionEnd", Moment::SessionEnd),
            ("FileChanged", Moment::WakeFile),
        ],
        is_borrowed_if_set: Some("COPILOT_CLI"),
        hooks_know_their_pane: true,
        native_wake: Some(NativeWake::WatchedFile),
        to_approve: "Claude Code asks once whether you trust the repository. Restart sessions that are open.",
        headless_command: &["claude", "-p", "--permission-mode", "acceptEdits", "--allowedTools", "Bash"],
        headless_allows: ANY_COMMAND,
        questions: &[
            "Do you want to proceed?",
            "Do you want to create",
            "Do you want to make this edit",
            "Trust this repository?",
        ],
        dialog_marks: &[
            "esc to cancel",
            "enter to select",
            "Send or clear your message to answer",
            "Bypass Permissions mode",
        ],
        placeholders: &["Try \""],
    },
    Program {
        name: "codex",
        title: "Codex",
        settings_file: ".codex/hooks.json",
        place: Place::MainCheckout,
        shape: Shape::Grouped { units_a_second: 1 },
        allows_comments: false,
        events: &[
            ("SessionStart", Moment::SessionStart),
            ("UserPromptSubmit", Moment::Prompt),
            ("PostToolUse", Moment::AfterTool),
            ("Stop", Moment::Stop),
            ("Interrupt", Moment::Interrupted),
            ("PermissionRequest", Moment::Dialog),
            ("SessionEnd", Moment::SessionEnd),
        ],
        is_borrowed_if_set: None,
        // All its sessions share one server, which has the environment of the first.
        hooks_know_their_pane: false,
        native_wake: Some(NativeWake::CodexQueue),
        to_approve: "Start `codex` once, trust the repository and review the hooks; until then it skips them. \
                     Give each session a first prompt, since no hook runs before that.",
        // With only one of the two directories, `git commit` fails in a linked worktree.
        headless_command: &[
            "sh",
            "-c",
            r#"exec codex exec -s workspace-write --add-dir "$(git rev-parse --path-format=absolute --git-common-dir)" --add-dir "$(git rev-parse --absolute-git-dir)" -"#,
        ],
        headless_allows: "run commands in Codex's sandbox, which may write only to their worktrees, git's directory \
                          and the temporary one, and has no network",
        questions: &[
            "Would you like to run the following command?",
            "Would you like to make the following edits?",
            "Trust this folder?",
        ],
        dialog_marks: &["esc to cancel", "Hooks need review"],
        placeholders: &["Ask Codex to do anything"],
    },
    Program {
        name: "gemini",
        title: "Gemini CLI",
        settings_file: ".gemini/settings.json",
        place: Place::Worktree,
        shape: Shape::Grouped { units_a_second: 1000 },
        allows_comments: true,
        events: &[
            ("SessionStart", Moment::SessionStart),
            ("BeforeAgent", Moment::Prompt),
            ("AfterTool", Moment::AfterTool),
            ("AfterAgent", Moment::Stop),
            ("Notification", Moment::Dialog),
            ("SessionEnd", Moment::SessionEnd),
        ],
        is_borrowed_if_set: None,
        hooks_know_their_pane: true,
        native_wake: None,
        to_approve: "Gemini CLI asks in each worktree whether you trust the folder. Restart sessions that are open.",
        headless_command: &[
            "env",
            "GEMINI_CLI_TRUST_WORKSPACE=true",
            "gemini",
            "--approval-mode",
            "auto_edit",
            "--allowed-tools",
            "run_shell_command",
        ],
        headless_allows: ANY_COMMAND,
        questions: &["Allow execution of", "Apply this change?", "Do you trust the files in this folder?"],
        dialog_marks: &["Allow once"],
        placeholders: &["Type your message"],
    },
    Program {
        name: "copilot",
        title: "Copilot CLI",
        settings_file: ".github/hooks/handoff-fs.json",
        place: Place::Worktree,
        shape: Shape::Flat,
        allows_comments: false,
        events: &[
            ("sessionStart", Moment::SessionStart),
            ("userPromptSubmitted", Moment::Prompt),
            ("postToolUse", Moment::AfterTool),
            ("agentStop", Moment::Stop),
            ("errorOccurred", Moment::Interrupted),
            ("notification", Moment::Dialog),
            ("sessionEnd", Moment::SessionEnd),
        ],
        is_borrowed_if_set: None,
        hooks_know_their_pane: true,
        native_wake: None,
        to_approve: "Copilot CLI asks once whether you trust the repository. Restart sessions that are open.",
        headless_command: &[
            "copilot",
            "--allow-tool",
            "shell",
            "--allow-tool",
            "write",
            "--no-ask-user",
            "--trust-folder",
        ],
        headless_allows: ANY_COMMAND,
        questions: &[
            "Do you want to run this command?",
            "Do you want to create",
            "Do you trust the files in this folder?",
        ],
        dialog_marks: &["esc to cancel"],
        placeholders: &[],
    },
];

impl Program {
    pub fn all() -> &'static [Self] {
        &PROGRAMS
    }

    pub fn named(name: &str) -> Result<&'static Self, String> {
        let names = || PROGRAMS.iter().map(|program| program.name).collect::<Vec<_>>().join(", ");
        let found = Self::all().iter().find(|program| program.name.eq_ignore_ascii_case(name));
        found.ok_or_else(|| format!("the programs are: {}", names()))
    }

    pub fn event(&self, name: &str) -> Option<Event> {
        self.events.iter().copied().find(|(event, _)| *event == name)
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.title)
    }
}
