//! Who would get the keys that are typed into a terminal.

use std::fs;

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
    /// A command that reads nothing, so the shell that started it would get the keys afterwards.
    BusyCommand,
    Program,
}

/// `first` is the process that the terminal was started with, and `name` what tmux calls the one in front.
pub fn foreground(first: Pid, name: &str) -> Foreground {
    let Some((group, leader)) =
        stat_field(first, FOREGROUND_GROUP).and_then(|group| Some((group, Invocation::of(group)?)))
    else {
        return if is_shell(name) { Foreground::Shell } else { Foreground::Program };
    };
    if is_interactive_shell(&leader) {
        return Foreground::Shell;
    }
    let is_a_job =
        stat_field(group, PARENT).and_then(Invocation::of).is_some_and(|parent| is_interactive_shell(&parent));
    if is_a_job && !may_be_reading(group) { Foreground::BusyCommand } else { Foreground::Program }
}

fn is_shell(name: &str) -> bool {
    SHELLS.contains(&name.trim_start_matches('-'))
}

/// A shell that runs a script, or the text of `-c`, is a program like any other.
fn is_interactive_shell(Invocation { words, .. }: &Invocation) -> bool {
    const TAKE_A_VALUE: [&str; 6] = ["--rcfile", "--init-file", "-o", "+o", "-O", "+O"];
    let mut words = words.iter().map(|word| word.to_string_lossy()).skip_while(|word| word.ends_with("busybox"));
    if !words.next().is_some_and(|program| is_shell(program.rsplit('/').next().unwrap_or_default())) {
        return false;
    }
    while let Some(word) = words.next() {
        if TAKE_A_VALUE.contains(&&*word) {
            words.next();
        } else if word == "-s" {
            break;
        } else if !word.starts_with(['-', '+']) {
            return false;
        }
    }
    true
}

/// Whether any process of the group waits for input. Where the kernel will not say, it may.
fn may_be_reading(group: Pid) -> bool {
    const WAITS: [&str; 6] = ["wait_woken", "tty_read", "poll", "select", "futex", "io_cqring"];
    let waits_in = |pid: Pid| fs::read_to_string(format!("/proc/{pid}/wchan")).ok().filter(|place| place != "0");
    let places: Vec<String> =
        process::all().filter(|&pid| stat_field(pid, GROUP) == Some(group)).filter_map(waits_in).collect();
    places.is_empty() || places.iter().any(|place| WAITS.iter().any(|wait| place.contains(wait)))
}

// The places of these in `/proc/PID/stat`, after the name.
const PARENT: usize = 1;
const GROUP: usize = 2;
const FOREGROUND_GROUP: usize = 5;

fn stat_field(pid: Pid, place: usize) -> Option<Pid> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    Pid::from_raw(stat.rsplit_once(") ")?.1.split(' ').nth(place)?.parse::<i32>().ok()?.max(0))
}
