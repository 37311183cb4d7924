//! Everything that differs between the agent programs. To support another, add a row to `PROGRAMS`.

/// The meaning of a hook's event, for which each program has its own name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    SessionStart,
    Prompt,
    AfterTool,
    /// The agent is about to stop, and the hook can keep it working.
    Stop,
    /// The agent has stopped because of an error or a key press.
    Interrupted,
    Dialog,
    SessionEnd,
    WakeFileChanged,
}

/// The JSON layout of hooks in a program's settings, and of their replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookFormat {
    Grouped { timeout_units_per_second: u32 },
    Flat,
}

/// Which copy of the settings file a worktree reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingsLocation {
    Worktree,
    /// The main checkout's copy, but only if the worktree has the file's directory too.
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
    pub settings_location: SettingsLocation,
    pub hook_format: HookFormat,
    pub allows_comments: bool,
    pub events: &'static [(&'static str, EventKind)],
    /// An environment variable which shows that a different program is running these hooks.
    pub skip_hooks_if_set: Option<&'static str>,
    /// Whether a hook has the environment of its own session, and so knows its tmux pane.
    pub hooks_know_their_pane: bool,
    pub native_wake: Option<NativeWake>,
    /// What the person has to do before the hooks run.
    pub approval_steps: &'static str,
    /// The command with which `run` starts the program. It reads one task from standard input.
    pub headless_command: &'static [&'static str],
    pub headless_permissions: &'static str,
    /// Questions that the program's dialogs ask. A model may write the same words.
    pub dialog_questions: &'static [&'static str],
    /// Phrases that appear only in the program's dialogs.
    pub dialog_marks: &'static [&'static str],
    /// Hints that the program shows in an empty input line.
    pub placeholders: &'static [&'static str],
}

const ALLOWS_ANY_COMMAND: &str = "edit files, and run any shell command as you, with no sandbox";

const PROGRAMS: [Program; 4] = [
    Program {
        name: "claude",
        title: "Claude Code",
        settings_file: ".claude/settings.local.json",
        settings_location: SettingsLocation::Worktree,
        hook_format: HookFormat::Grouped { timeout_units_per_second: 1 },
        allows_comments: false,
        events: &[
            ("SessionStart", EventKind::SessionStart),
            ("UserPromptSubmit", EventKind::Prompt),
            ("PostToolUse", EventKind::AfterTool),
            ("PostToolUseFailure", EventKind::AfterTool),
            ("Stop", EventKind::Stop),
            ("StopFailure", EventKind::Interrupted),
            ("PermissionRequest", EventKind::Dialog),
            ("SessionEnd", EventKind::SessionEnd),
            ("FileChanged", EventKind::WakeFileChanged),
        ],
        skip_hooks_if_set: Some("COPILOT_CLI"),
        hooks_know_their_pane: true,
        native_wake: Some(NativeWake::WatchedFile),
        approval_steps: "Claude Code asks once whether you trust the repository. Restart sessions that are open.",
        headless_command: &["claude", "-p", "--permission-mode", "acceptEdits", "--allowedTools", "Bash"],
        headless_permissions: ALLOWS_ANY_COMMAND,
        dialog_questions: &[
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
        settings_location: SettingsLocation::MainCheckout,
        hook_format: HookFormat::Grouped { timeout_units_per_second: 1 },
        allows_comments: false,
        events: &[
            ("SessionStart", EventKind::SessionStart),
            ("UserPromptSubmit", EventKind::Prompt),
            ("PostToolUse", EventKind::AfterTool),
            ("Stop", EventKind::Stop),
            ("Interrupt", EventKind::Interrupted),
            ("PermissionRequest", EventKind::Dialog),
            ("SessionEnd", EventKind::SessionEnd),
        ],
        skip_hooks_if_set: None,
        // All Codex sessions share one server, which has the environment of the first session.
        hooks_know_their_pane: false,
        native_wake: Some(NativeWake::CodexQueue),
        approval_steps: "Start `codex` once, trust the repository and review the hooks; until then it skips them. \
                     Give each session a first prompt, since no hook runs before that.",
        // With only one of the two directories, `git commit` fails in a linked worktree.
        headless_command: &[
            "sh",
            "-c",
            r#"exec codex exec -s workspace-write --add-dir "$(git rev-parse --path-format=absolute --git-common-dir)" --add-dir "$(git rev-parse --absolute-git-dir)" -"#,
        ],
        headless_permissions: "run commands in Codex's sandbox, which may write only to their worktrees, git's directory \
                          and the temporary one, and has no network",
        dialog_questions: &[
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
        settings_location: SettingsLocation::Worktree,
        hook_format: HookFormat::Grouped { timeout_units_per_second: 1000 },
        allows_comments: true,
        events: &[
            ("SessionStart", EventKind::SessionStart),
            ("BeforeAgent", EventKind::Prompt),
            ("AfterTool", EventKind::AfterTool),
            ("AfterAgent", EventKind::Stop),
            ("Notification", EventKind::Dialog),
            ("SessionEnd", EventKind::SessionEnd),
        ],
        skip_hooks_if_set: None,
        hooks_know_their_pane: true,
        native_wake: None,
        approval_steps: "Gemini CLI asks in each worktree whether you trust the folder. Restart sessions that are open.",
        headless_command: &[
            "env",
            "GEMINI_CLI_TRUST_WORKSPACE=true",
            "gemini",
            "--approval-mode",
            "auto_edit",
            "--allowed-tools",
            "run_shell_command",
        ],
        headless_permissions: ALLOWS_ANY_COMMAND,
        dialog_questions: &["Allow execution of", "Apply this change?", "Do you trust the files in this folder?"],
        dialog_marks: &["Allow once"],
        placeholders: &["Type your message"],
    },
    Program {
        name: "copilot",
        title: "Copilot CLI",
        settings_file: ".github/hooks/handoff-fs.json",
        settings_location: SettingsLocation::Worktree,
        hook_format: HookFormat::Flat,
        allows_comments: false,
        events: &[
            ("sessionStart", EventKind::SessionStart),
            ("userPromptSubmitted", EventKind::Prompt),
            ("postToolUse", EventKind::AfterTool),
            ("agentStop", EventKind::Stop),
            ("errorOccurred", EventKind::Interrupted),
            ("notification", EventKind::Dialog),
            ("sessionEnd", EventKind::SessionEnd),
        ],
        skip_hooks_if_set: None,
        hooks_know_their_pane: true,
        native_wake: None,
        approval_steps: "Copilot CLI asks once whether you trust the repository. Restart sessions that are open.",
        headless_command: &[
            "copilot",
            "--allow-tool",
            "shell",
            "--allow-tool",
            "write",
            "--no-ask-user",
            "--trust-folder",
        ],
        headless_permissions: ALLOWS_ANY_COMMAND,
        dialog_questions: &[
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
}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.title)
    }
}
