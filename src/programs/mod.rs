//! Describes each supported agent program, such as Claude Code or Codex. To add one, extend `PROGRAMS`.

mod reports;
#[cfg(test)]
mod tests;

use serde_json::Value;

use self::reports::LimitKind::{Login, Outage, Usage};
use self::reports::LocalClock;
pub use self::reports::{LimitKind, ReportEvent};

/// The kind of event that triggers a hook. Each agent program has its own names for these events.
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

/// The JSON layout that an agent program uses for hook settings and hook replies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HookFormat {
    Grouped { timeout_units_per_second: u32 },
    Flat,
}

/// Where an agent program looks for its settings file when it runs in a git worktree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SettingsLocation {
    Worktree,
    /// The program reads the main checkout's file, but only if the worktree also has the settings directory.
    MainCheckout,
}

/// An agent program's built-in way to wake an idle session, which avoids typing into its terminal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeWake {
    WatchedFile,
    CodexQueue,
}

/// How `run` starts a program for one task, which it reads from stdin, and how `run` reads its reports.
#[derive(Debug)]
pub struct Headless {
    /// These three lists may have the words `USAGE_FILE`, `GIT_DIR` and `COMMON_DIR`, which stand for paths.
    pub args: &'static [&'static str],
    pub args_if_confined: &'static [&'static str],
    pub args_if_unconfined: &'static [&'static str],
    /// The flag that names one more directory to a program which checks paths itself, even when confined.
    pub dir_flag: Option<&'static str>,
    pub variables: &'static [(&'static str, &'static str)],
    /// Where the program keeps its login and its sessions, in the home directory.
    pub state_dir: &'static str,
    /// The variable that moves `state_dir`.
    pub state_variable: Option<&'static str>,
    pub reports_dollars: bool,
    /// Whether the program takes `@word` in its input for a file to include, and rewrites the text around it.
    pub expands_at_signs: bool,
    /// Reads one line of stdout, or the whole `USAGE_FILE`.
    pub read_report: fn(&Value, LocalClock) -> Vec<ReportEvent>,
    /// The limits that show only in the exit code, or in how a line of stderr starts.
    pub exit_code_limits: &'static [(i32, LimitKind)],
    pub stderr_limits: &'static [(&'static str, LimitKind)],
}

pub const USAGE_FILE: &str = "USAGE_FILE";
pub const GIT_DIR: &str = "GIT_DIR";
pub const COMMON_DIR: &str = "COMMON_DIR";

#[derive(Debug)]
pub struct Program {
    /// This is also the name of its executable.
    pub name: &'static str,
    pub title: &'static str,
    pub settings_file: &'static str,
    pub settings_location: SettingsLocation,
    /// The file that the program reads in every project, from its `state_dir`.
    pub user_settings_file: &'static str,
    pub hook_format: HookFormat,
    pub allows_comments: bool,
    pub events: &'static [(&'static str, EventKind)],
    /// Hooks do nothing if this environment variable is set: it means another agent program is running them.
    pub skip_hooks_if_set: Option<&'static str>,
    /// Whether hooks inherit their own session's environment, so that `TMUX_PANE` names the right pane.
    pub hooks_know_their_pane: bool,
    /// The variable in which hooks find the directory where the session started.
    pub start_dir_variable: Option<&'static str>,
    /// The variable that names a file of shell lines, which the program runs before each of the agent's commands.
    pub shell_file_variable: Option<&'static str>,
    pub native_wake: Option<NativeWake>,
    /// Instructions that tell the user how to approve the hooks in the agent program.
    pub approval_steps: &'static str,
    pub headless: Headless,
    /// Questions that suggest a dialog is on screen. They are not proof, as a model may write the same words.
    pub dialog_questions: &'static [&'static str],
    /// Phrases that prove a dialog is on screen, since the program shows them nowhere else.
    pub dialog_phrases: &'static [&'static str],
    /// Hints that the program shows in an empty input line.
    pub placeholders: &'static [&'static str],
}

const PROGRAMS: [Program; 4] = [
    Program {
        name: "claude",
        title: "Claude Code",
        settings_file: ".claude/settings.local.json",
        user_settings_file: "settings.json",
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
        start_dir_variable: Some("CLAUDE_PROJECT_DIR"),
        shell_file_variable: Some("CLAUDE_ENV_FILE"),
        native_wake: Some(NativeWake::WatchedFile),
        approval_steps: "Claude Code asks once whether you trust the repository. Restart sessions that are open.",
        headless: Headless {
            args: &[
                "-p",
                "--output-format",
                "stream-json",
                "--verbose",
                "--permission-mode",
                "acceptEdits",
                "--allowedTools",
                "Bash",
            ],
            args_if_confined: &[],
            args_if_unconfined: &[],
            dir_flag: Some("--add-dir"),
            variables: &[],
            state_dir: ".claude",
            state_variable: Some("CLAUDE_CONFIG_DIR"),
            reports_dollars: true,
            expands_at_signs: false,
            read_report: reports::claude,
            exit_code_limits: &[],
            stderr_limits: &[],
        },
        dialog_questions: &[
            "Do you want to proceed?",
            "Do you want to create",
            "Do you want to make this edit",
            "Trust this repository?",
        ],
        dialog_phrases: &[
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
        user_settings_file: "hooks.json",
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
        // Codex hooks cannot trust `TMUX_PANE`: all sessions share one server, with the first session's environment.
        hooks_know_their_pane: false,
        start_dir_variable: None,
        shell_file_variable: None,
        native_wake: Some(NativeWake::CodexQueue),
        approval_steps: "Start `codex` once, trust the repository and review the hooks; until then it skips them. \
                     Give each session a first prompt, since no hook runs before that.",
        headless: Headless {
            args: &["exec", "--json", "-"],
            // Codex's own sandbox cannot start inside ours.
            args_if_confined: &["-s", "danger-full-access"],
            // `git commit` needs both of git's directories.
            args_if_unconfined: &["-s", "workspace-write", "--add-dir", COMMON_DIR, "--add-dir", GIT_DIR],
            dir_flag: None,
            variables: &[],
            state_dir: ".codex",
            state_variable: Some("CODEX_HOME"),
            reports_dollars: false,
            expands_at_signs: false,
            read_report: reports::codex,
            exit_code_limits: &[],
            stderr_limits: &[("Error: Not logged in", Login)],
        },
        dialog_questions: &[
            "Would you like to run the following command?",
            "Would you like to make the following edits?",
            "Trust this folder?",
        ],
        dialog_phrases: &["esc to cancel", "Hooks need review"],
        placeholders: &["Ask Codex to do anything"],
    },
    Program {
        name: "gemini",
        title: "Gemini CLI",
        settings_file: ".gemini/settings.json",
        user_settings_file: "settings.json",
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
        start_dir_variable: None,
        shell_file_variable: None,
        native_wake: None,
        approval_steps: "Gemini CLI asks in each worktree whether you trust the folder. Restart sessions that are open.",
        headless: Headless {
            args: &["-o", "stream-json", "--approval-mode", "auto_edit", "--allowed-tools", "run_shell_command"],
            args_if_confined: &[],
            args_if_unconfined: &[],
            dir_flag: Some("--include-directories"),
            variables: &[("GEMINI_CLI_TRUST_WORKSPACE", "true")],
            state_dir: ".gemini",
            state_variable: None,
            reports_dollars: false,
            expands_at_signs: true,
            read_report: reports::gemini,
            // Apart from 41, these are the HTTP status modulo 256.
            exit_code_limits: &[
                (41, Login),
                (145, Login),
                (147, Login),
                (173, Usage),
                (244, Outage),
                (246, Outage),
                (247, Outage),
                (248, Outage),
            ],
            stderr_limits: &[("Attempt 2 failed", Outage)],
        },
        dialog_questions: &["Allow execution of", "Apply this change?", "Do you trust the files in this folder?"],
        dialog_phrases: &["Allow once"],
        placeholders: &["Type your message"],
    },
    Program {
        name: "copilot",
        title: "Copilot CLI",
        settings_file: ".github/hooks/handoff-fs.json",
        user_settings_file: "hooks/handoff-fs.json",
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
        start_dir_variable: None,
        shell_file_variable: None,
        native_wake: None,
        approval_steps: "Copilot CLI asks once whether you trust the repository. Restart sessions that are open.",
        headless: Headless {
            args: &[
                "--output-format",
                "json",
                "--usage-output-file",
                USAGE_FILE,
                "--allow-tool",
                "shell",
                "--allow-tool",
                "write",
                "--no-ask-user",
                "--trust-folder",
            ],
            args_if_confined: &[],
            args_if_unconfined: &[],
            dir_flag: Some("--add-dir"),
            variables: &[],
            state_dir: ".copilot",
            state_variable: Some("COPILOT_HOME"),
            reports_dollars: false,
            expands_at_signs: false,
            read_report: reports::copilot,
            exit_code_limits: &[],
            stderr_limits: &[("Error: No authentication information", Login), ("Error: Authentication", Login)],
        },
        dialog_questions: &[
            "Do you want to run this command?",
            "Do you want to create",
            "Do you trust the files in this folder?",
        ],
        dialog_phrases: &["esc to cancel"],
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

impl Headless {
    /// Returns `input` in a form in which none of it is syntax to the program.
    pub fn literal(&self, input: String) -> String {
        // The program leaves an escaped at sign alone, but passes the backslash on to the model.
        const NOTE: &str = "A backslash has been put before each at sign in what follows. It is no part of the text.\n";
        if self.expands_at_signs && input.contains('@') {
            format!("{NOTE}{}", input.replace('@', "\\@"))
        } else {
            input
        }
    }
}

impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Program {}

impl std::fmt::Display for Program {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(self.title)
    }
}
