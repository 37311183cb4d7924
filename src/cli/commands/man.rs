//! Generates a single man page that covers every command. clap_mangen alone would refer to one page per command.

use anyhow::Result;

use clap::CommandFactory;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::cli::help::{EXIT_CODES, GROUPS};
use crate::cli::{Arguments, screen};

const SYNOPSIS: &str = "handoff-fs [-C DIR] [--as ROLE] COMMAND [ARGUMENTS]";
const DESCRIPTION: &str = "\
handoff-fs is mounted over .swarmforge/handoffs in each role's worktree.
A draft written into outbox/ is checked and delivered before the write
returns. Reading inbox/next claims a task, and moving it from
inbox/in_process/ to inbox/completed/ finishes it. Each mount's README
file has the format of a draft.";
const FILES: &str = "\
In the main checkout:
.swarmforge/roles.tsv            the roles and their worktrees
.swarmforge/tmux-socket          the path of the socket for wake-ups
.swarmforge/daemon/handoffd.log  the daemon's log
swarmforge/handoff-fs.toml       the settings";
const ENVIRONMENT: &str = "\
SWARMFORGE_ROLE  the caller's role; by default that of its worktree
HANDOFF_FS_LOG   how much the daemon logs, such as warn or debug
NO_COLOR         turns colour off
NATS_TOKEN       with NATS_USER, NATS_PASSWORD, NATS_CREDS, NATS_NKEY,
                 NATS_CA, NATS_CERT and NATS_KEY: the relay's credentials";
const EXAMPLES: &str = "\
handoff-fs init coder QA && handoff-fs mount
cd .swarmforge/handoffs
printf 'type: note\\nto: QA\\npriority: 50\\nmessage: hi\\n' > outbox/hi
cd ../../.worktrees/QA/.swarmforge/handoffs
cat inbox/next
mv inbox/in_process/* inbox/completed/";

/// Print the man page
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs man | man -l -")]
pub struct ManArgs {}

pub fn run() -> Result<()> {
    let command = Arguments::command();
    let man = Man::new(command.clone());
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    let mut roff = Roff::new();
    let mut section = |kind: &str, title: &str, text: &str| {
        roff.control(kind, [title]).control("nf", []).text([roman(text.trim_end())]).control("fi", []);
    };
    section("SH", "SYNOPSIS", SYNOPSIS);
    section("SH", "DESCRIPTION", DESCRIPTION);
    section("SH", "COMMANDS", "Each finds the project from the current directory, or from -C DIR.");
    for subcommand in GROUPS.iter().flat_map(|group| group.commands(&command)) {
        let name = subcommand.get_name();
        let inner = subcommand.get_subcommands().map(|inner| (format!("{name} {}", inner.get_name()), inner));
        for (name, command) in [(name.to_owned(), subcommand)].into_iter().chain(inner) {
            let alone = command.clone().bin_name(format!("handoff-fs {name}")).disable_help_flag(true);
            section("SS", &name, &alone.term_width(71).render_help().to_string());
        }
    }
    section("SH", "EXIT STATUS", EXIT_CODES);
    section("SH", "FILES", FILES);
    section("SH", "ENVIRONMENT", ENVIRONMENT);
    section("SH", "EXAMPLES", EXAMPLES);
    roff.to_writer(&mut page)?;
    screen::print_raw(&page)
}
