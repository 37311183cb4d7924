//! The help page, with the commands grouped by who uses them. clap alone would put them in one list.

use clap::{Command, CommandFactory};

use super::Arguments;

pub struct Group {
    pub title: &'static str,
    names: &'static [&'static str],
    example: &'static str,
}

pub const GROUPS: [Group; 5] = [
    Group {
        title: "For agents",
        names: &["send", "next", "done", "fail", "defer", "sent"],
        example: "handoff-fs next && handoff-fs done -m 'all tests pass'",
    },
    Group {
        title: "For you, to start a swarm",
        names: &["init", "up", "down", "mount", "unmount", "run", "connect", "prompt", "relay", "deinit", "demo"],
        example: "handoff-fs init --agent claude lead coder QA && handoff-fs up",
    },
    Group {
        title: "For you, to watch and steer it",
        names: &[
            "report", "status", "trace", "logs", "doctor", "pause", "resume", "cancel", "retry", "move", "role",
            "archive",
        ],
        example: "handoff-fs report",
    },
    Group {
        title: "For users of SwarmForge",
        names: &["install", "uninstall"],
        example: "handoff-fs install && ./swarm",
    },
    Group {
        title: "For other programs",
        names: &["hook", "completions", "man"],
        example: "source <(handoff-fs completions bash)",
    },
];

pub const EXIT_CODES: &str = "\
0 success, 1 misuse or failure, 2 invalid draft or ambiguous queue,
3 work failed or needs attention";

impl Group {
    /// Returns the subcommands in this help group, leaving out any that this build hides.
    pub fn commands<'a>(&self, whole: &'a Command) -> impl Iterator<Item = &'a Command> {
        self.names.iter().filter_map(|name| whole.find_subcommand(name)).filter(|command| !command.is_hide_set())
    }
}

pub fn command_line() -> Command {
    let whole = Arguments::command();
    let mut groups = String::new();
    let heading = *whole.get_styles().get_header();
    for group in &GROUPS {
        groups += &format!("{heading}{}:{heading:#}\n", group.title);
        for command in group.commands(&whole) {
            let about = command.get_about().map(ToString::to_string).unwrap_or_default();
            groups += &format!("  {:<12} {about}\n", command.get_name());
        }
        groups += &format!("  Example: {}\n\n", group.example);
    }
    let exit_codes = EXIT_CODES.replace('\n', "\n  ");
    whole.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{groups}{heading}Options:{heading:#}\n{{options}}\n\n\
         {heading}Exit codes:{heading:#}\n  {exit_codes}\n\n`handoff-fs help COMMAND` has its flags and examples.\n"
    ))
}

/// Returns the clap command for shell completions, without the hidden subcommands that only the daemon uses.
pub fn for_completions() -> Command {
    let whole = Arguments::command();
    let public = GROUPS.iter().flat_map(|group| group.commands(&whole)).cloned();
    let top = Command::new("handoff-fs").version(env!("CARGO_PKG_VERSION"));
    top.args(whole.get_arguments().cloned()).subcommands(public)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_is_in_one_group_and_has_an_example() {
        for command in Arguments::command().get_subcommands().filter(|command| !command.is_hide_set()) {
            let name = command.get_name();
            assert_eq!(GROUPS.iter().filter(|group| group.names.contains(&name)).count(), 1, "{name}");
            assert!(
                command.get_after_help().is_some_and(|text| text.to_string().contains(&format!("handoff-fs {name}"))),
                "{name}"
            );
        }
    }

    #[test]
    fn the_help_fits_a_terminal() {
        let help = command_line().term_width(80).render_help().to_string();
        assert_eq!(help.lines().filter(|line| line.chars().count() > 80).collect::<Vec<_>>(), [""; 0]);
    }
}
