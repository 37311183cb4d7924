use std::env;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, ensure};

use crate::cli::screen::{self, BOLD, DIM, GOOD};
use crate::mount::fuse;
use crate::project::{Checkout, STORE_DIR};
use crate::service::client::daemon;

struct Step {
    caption: &'static str,
    /// The role in whose mailbox the commands run. With `None`, they run in the main checkout.
    role: Option<&'static str>,
    commands: &'static [&'static str],
}

const FIRST_ROLE: &str = "coder";
/// The prefix that marks a demo command as expected to fail.
const FAILS: &str = "! ";

const MAIL_STEPS: [Step; 10] = [
    Step {
        caption: "A new repository, with three roles and very little patience",
        role: None,
        commands: &[
            "git init -q && git commit -q --allow-empty -m 'Dig the cave'",
            "handoff-fs init coder reviewer QA",
            "mkdir swarmforge && printf '[tasks]\\nstale_after = \"2s\"\\n' > swarmforge/handoff-fs.toml",
            "handoff-fs mount",
        ],
    },
    Step {
        caption: "The coder sends by writing a file. It has arrived before cat returns",
        role: Some("coder"),
        commands: &[
            "cat > outbox/review <<END\ntype: git_handoff\nto: reviewer\npriority: 50\ntask: cave-setup\ncommit: HEAD\nEND",
            "ls sent",
        ],
    },
    Step { caption: "The reviewer claims it by reading", role: Some("reviewer"), commands: &["cat inbox/next"] },
    Step {
        caption: "It asks a question without putting its task down",
        role: Some("reviewer"),
        commands: &["handoff-fs send --to coder --urgent -m 'Are the bats on purpose?'"],
    },
    Step {
        caption: "The coder sees that at once, and answers",
        role: Some("coder"),
        commands: &["tail -1 inbox/urgent", "handoff-fs send --re from_reviewer -m 'Yes, they move the player.'"],
    },
    Step {
        caption: "The reviewer has its answer. Then a mistake fails the write, reaches nobody, and is explained",
        role: Some("reviewer"),
        commands: &[
            "cat sent/wait@last",
            "! cat > outbox/test <<END\ntype: git_handoff\nto: tester\npriority: 50\ntask: cave-setup\ncommit: HEAD\nEND",
            "cat failed/test.error",
        ],
    },
    Step {
        caption: "The reviewer repairs it, sends it again, and finishes by moving",
        role: Some("reviewer"),
        commands: &[
            "sed -i s/tester/QA/ failed/test && mv failed/test outbox/",
            "mv inbox/in_process/* inbox/completed/",
            "cat inbox/next",
        ],
    },
    Step {
        caption: "One of QA's workers takes the task, and dies. Another, blocked until there is work, gets it",
        role: Some("QA"),
        commands: &[
            "grep TASK_NAME inbox/next@first",
            "grep TASK_NAME inbox/wait@second",
            "handoff-fs done --worker second -m 'All twenty rooms pass.'",
        ],
    },
    Step { caption: "Its sender sees how it ended", role: Some("reviewer"), commands: &["cat sent/wait@cave-setup"] },
    Step {
        caption: "You see it all, and after unmounting the same mail is there as plain files",
        role: None,
        commands: &[
            "handoff-fs status",
            "handoff-fs trace cave-setup",
            "handoff-fs unmount",
            "ls .worktrees/QA/.swarmforge/handoffs/inbox/completed",
        ],
    },
];

/// Writes the script that stands in for the agents.
const STAND_IN: &str = r#"cat > .git/agent <<'END'
input=$(cat); task=$(echo "$input" | sed -n 's/^TASK_NAME: //p')
hand_to() {
  git add -A && git commit -q --allow-empty -m "$task"
  handoff-fs send --to "$1" --task "$task" --commit HEAD && handoff-fs done
}
case "$SWARMFORGE_ROLE $input" in
lead*RESUMED:*)    handoff-fs done -m "built $(echo *.txt)" ;;
lead*)             handoff-fs send --to coder --task north -m 'Dig north'
                   handoff-fs send --to coder --task south -m 'Dig south'
                   handoff-fs send --to coder --task bridge -m 'Join them' --after north,south
                   handoff-fs defer -m 'See that all three are there' ;;
coder*'Dig south'*) echo bats > south.txt; hand_to QA ;;
coder*)            echo rock > "$task.txt"; hand_to QA ;;
QA*'FROM: land'*)  echo rock > south.txt; hand_to land ;;
QA*)               hand_to land ;;
esac
END"#;

const PLAN_STEPS: [Step; 4] = [
    Step {
        caption: "Another repository, for a night's work. Nothing may land that has bats in it",
        role: None,
        commands: &[
            "git init -q && git commit -q --allow-empty -m 'Start'",
            "handoff-fs init --agent claude --check '! grep bats *.txt' lead coder:2 QA > /dev/null",
        ],
    },
    Step {
        caption: "A script stands in for the agents. The lead plans three parts, and one coder slips",
        role: None,
        commands: &[STAND_IN],
    },
    Step {
        caption: "One sentence in the evening",
        role: None,
        commands: &[
            "handoff-fs send --to lead --task cave -m 'Dig two caves, and join them'",
            "handoff-fs run --until-idle -- sh \"$PWD/.git/agent\"",
        ],
    },
    Step {
        caption: "A green branch in the morning. The failed check was mended on the way",
        role: None,
        commands: &[
            "handoff-fs trace cave | sed '/^Output/,$d'",
            "handoff-fs report",
            "handoff-fs status --check > /dev/null",
            "git grep rock swarm",
        ],
    },
];

/// Pass work round a throwaway swarm, showing each command
#[derive(clap::Args)]
#[command(after_help = "Example:\n  handoff-fs demo | less -R")]
pub struct DemoArgs {}

pub fn run() -> Result<()> {
    fuse::check_access()?;
    // Catch signals, so that Ctrl-C ends only the current demo command and this process can still unmount.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        signal_hook::flag::register(signal, interrupted.clone())?;
    }
    [&MAIL_STEPS[..], &PLAN_STEPS].into_iter().try_for_each(|steps| show_in_new_directory(steps, &interrupted))
}

fn show_in_new_directory(steps: &[Step], interrupted: &AtomicBool) -> Result<()> {
    let scratch = tempfile::Builder::new().prefix("handoff-demo-").tempdir()?;
    let root = scratch.path().canonicalize()?;
    let shown = steps.iter().try_for_each(|step| {
        ensure!(!interrupted.load(Relaxed), "interrupted");
        show(step, &root)
    });
    if let Some(checkout) = Checkout::of_worktree(&root) {
        daemon::stop(&checkout)?;
    }
    scratch.close()?;
    shown
}

fn show(step: &Step, root: &Path) -> Result<()> {
    let dir = match step.role {
        None => root.to_owned(),
        Some(FIRST_ROLE) => root.join(STORE_DIR),
        Some(role) => root.join(".worktrees").join(role).join(STORE_DIR),
    };
    let prompt = step.role.unwrap_or_default();
    screen::print(&format!("{DIM}# {}{DIM:#}\n", step.caption))?;
    for marked in step.commands {
        let script = marked.strip_prefix(FAILS).unwrap_or(marked);
        screen::print(&format!("{GOOD}{prompt}${GOOD:#} {BOLD}{script}{BOLD:#}\n"))?;
        let output = shell(script, &dir)?.output().context("cannot run bash")?;
        screen::print_raw(&output.stdout)?;
        ensure!(output.status.success() != marked.starts_with(FAILS), "that step did not do what it should");
    }
    screen::print("\n")
}

/// Builds a bash command for `script`, with a clean environment in which `handoff-fs` runs this executable.
fn shell(script: &str, dir: &Path) -> Result<Command> {
    let mut command = Command::new("bash");
    command.arg("-c").arg(format!("exec 2>&1\nhandoff-fs() {{ \"$HANDOFF_FS\" \"$@\"; }}\n{script}"));
    let program = env::current_exe()?;
    // The stand-in must not find another handoff-fs first.
    let own_dir = program.parent().map(Path::to_owned);
    let path = env::join_paths(own_dir.into_iter().chain(env::split_paths(&env::var_os("PATH").unwrap_or_default())))?;
    command.current_dir(dir).stdin(Stdio::null()).env_clear().env("PATH", path);
    command.env("HANDOFF_FS", program).env("GIT_CONFIG_NOSYSTEM", "1");
    for person in ["AUTHOR", "COMMITTER"] {
        command.env(format!("GIT_{person}_NAME"), "demo").env(format!("GIT_{person}_EMAIL"), "demo@example.invalid");
    }
    Ok(command)
}
