//! Finding out which program would receive the keys that are typed into a terminal.

use rustix::process::Pid;

use super::process::{self, Invocation};

const SHELLS: [&str; 16] = [
    "sh", "bash", "dash", "ash", "zsh", "fish", "ksh", "mksh", "oksh", "csh", "tcsh", "nu", "elvish", "xonsh", "pwsh",
    "yash",
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Foreground {
    /// A shell at its prompt.
    Shell,
    /// A running command that is not reading input, so typed keys would reach its parent shell afterwards.
    BusyCommand,
    /// A program that is blocked in a read of the terminal, as `cat` is.
    Reader,
    /// Any other program. Only its screen can show whether it is ready for input.
    Program,
}

/// Classifies a terminal's foreground process. `first` is its first process, and `name` is tmux's current command.
pub fn foreground(first: Pid, name: &str) -> Foreground {
    let leader = process::foreground_group(first).and_then(|group| Some((group, Invocation::of(group)?)));
    let Some((group, leader)) = leader else {
        return if is_shell(name) { Foreground::Shell } else { Foreground::Program };
    };
    if is_interactive_shell(&leader) {
        return Foreground::Shell;
    }
    let parent = process::parent_of(group).and_then(Invocation::of);
    let is_a_job = parent.is_some_and(|parent| is_interactive_shell(&parent));
    let waits = process::waits_of(group);
    if is_a_job && !waits.may_want_input {
        Foreground::BusyCommand
    } else if waits.is_reading_terminal {
        Foreground::Reader
    } else {
        Foreground::Program
    }
}

pub fn is_shell(name: &str) -> bool {
    SHELLS.contains(&name.trim_start_matches('-'))
}

/// Whether a command line starts an interactive shell, rather than one that runs a script or a `-c` command.
fn is_interactive_shell(Invocation { words, .. }: &Invocation) -> bool {
    const OPTIONS_WITH_VALUE: [&str; 6] = ["--rcfile", "--init-file", "-o", "+o", "-O", "+O"];
    let mut words = words.iter().map(|word| word.to_string_lossy()).skip_while(|word| word.ends_with("busybox"));
    if !words.next().is_some_and(|program| is_shell(program.rsplit('/').next().unwrap_or_default())) {
        return false;
    }
    while let Some(word) = words.next() {
        if OPTIONS_WITH_VALUE.contains(&&*word) {
            words.next();
        } else if word == "-s" {
            break;
        } else if !word.starts_with(['-', '+']) {
            return false;
        }
    }
    true
}
