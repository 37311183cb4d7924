//! The subcommands, one file each. Doc comments on their flags become the help, the man page and the completions.

mod archive;
mod cancel;
mod completions;
mod connect;
mod defer;
mod deinit;
mod demo;
mod doctor;
mod done;
mod down;
mod fail;
mod hook;
mod init;
mod install;
mod logs;
mod man;
mod mount;
mod move_mail;
mod next;
mod pause;
mod prompt;
mod relay;
mod report;
mod resume;
mod retry;
mod role;
mod run;
mod send;
mod sent;
mod status;
mod trace;
mod uninstall;
mod unmount;
mod up;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};

use super::Globals;
use crate::daemon::{self, DAEMON_COMMAND, HOLDER_COMMAND, holder, launch, server};
use crate::project::Checkout;
use crate::project::run_record::AttemptId;
use crate::sys::confine;
use crate::sys::keeper::{self, KeeperOptions};

#[derive(clap::Subcommand)]
pub enum Command {
    Init(init::InitArgs),
    Deinit(deinit::DeinitArgs),
    Connect(connect::ConnectArgs),
    Run(run::RunArgs),
    Relay(relay::RelayArgs),
    Prompt(prompt::PromptArgs),
    Hook(hook::HookArgs),
    Up(up::UpArgs),
    Down(down::DownArgs),
    Mount(mount::MountArgs),
    Unmount(unmount::UnmountArgs),
    Send(send::SendArgs),
    Next(next::NextArgs),
    Done(done::DoneArgs),
    Fail(fail::FailArgs),
    Defer(defer::DeferArgs),
    Sent(sent::SentArgs),
    Status(status::StatusArgs),
    Report(report::ReportArgs),
    Trace(trace::TraceArgs),
    Logs(logs::LogsArgs),
    Pause(pause::PauseArgs),
    Resume(resume::ResumeArgs),
    Cancel(cancel::CancelArgs),
    Retry(retry::RetryArgs),
    Move(move_mail::MoveArgs),
    Role(role::RoleArgs),
    Archive(archive::ArchiveArgs),
    Doctor(doctor::DoctorArgs),
    Install(install::InstallArgs),
    Uninstall(uninstall::UninstallArgs),
    Demo(demo::DemoArgs),
    Completions(completions::CompletionsArgs),
    Man(man::ManArgs),
    #[command(name = launch::COMMAND, hide = true)]
    Serve {
        selection: String,
    },
    #[command(name = DAEMON_COMMAND, hide = true)]
    Daemon(CheckoutArgs),
    #[command(name = HOLDER_COMMAND, hide = true)]
    Hold(CheckoutArgs),
    #[command(name = daemon::up::COMMAND, hide = true)]
    Supervise {
        #[command(flatten)]
        checkout: CheckoutArgs,
        selection: String,
        #[arg(long)]
        detach: bool,
    },
    #[command(name = keeper::COMMAND, hide = true)]
    Keep {
        #[arg(long)]
        label: Option<String>,
        #[arg(long)]
        split: bool,
        #[arg(last = true)]
        words: Vec<OsString>,
    },
}

// How the processes that handoff-fs starts for itself are told their project.
#[derive(clap::Args)]
pub struct CheckoutArgs {
    root: PathBuf,
    git_dir: PathBuf,
}

impl From<CheckoutArgs> for Checkout {
    fn from(CheckoutArgs { root, git_dir }: CheckoutArgs) -> Self {
        Self { root, git_dir }
    }
}

impl Command {
    /// Whether the command reads or changes the whole swarm, which a confined agent could do only in part.
    fn is_for_the_person(&self) -> bool {
        use Command::{Archive, Connect, Deinit, Doctor, Down, Install, Mount, Relay, Report, Role, Run, Trace};
        use Command::{Uninstall, Unmount, Up};
        matches!(self, Mount(_) | Unmount(_) | Up(_) | Down(_) | Run(_) | Relay(_) | Doctor(_) | Report(_) | Trace(_))
            || matches!(self, Role(_) | Archive(_) | Connect(_) | Deinit(_) | Install(_) | Uninstall(_))
    }
}

pub fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    let is_confined = || globals.checkout().is_ok_and(|it| AttemptId::confining_this_process(&it).is_some());
    if command.is_for_the_person() && confine::may_be_confined() && is_confined() {
        bail!(
            "a confined agent cannot use this command; `handoff-fs sent` shows its mail, and `human` can do the rest"
        );
    }
    match command {
        Command::Init(args) => init::run(globals, args),
        Command::Deinit(_) => deinit::run(globals),
        Command::Connect(args) => return connect::run(globals, args),
        Command::Run(args) => return run::run(globals, args),
        Command::Relay(args) => relay::run(globals, args),
        Command::Prompt(args) => prompt::run(globals, args),
        Command::Hook(args) => return hook::run(args),
        Command::Up(args) => up::run(globals, args),
        Command::Down(_) => down::run(globals),
        Command::Mount(args) => mount::run(globals, args),
        Command::Unmount(args) => unmount::run(globals, args),
        Command::Send(args) => return send::run(globals, args),
        Command::Next(args) => return next::run(globals, args),
        Command::Done(args) => return done::run(globals, args),
        Command::Fail(args) => return fail::run(globals, args),
        Command::Defer(args) => return defer::run(globals, args),
        Command::Sent(args) => return sent::run(globals, args),
        Command::Status(args) => return status::run(globals, args),
        Command::Report(args) => report::run(globals, args),
        Command::Trace(args) => trace::run(globals, args),
        Command::Logs(args) => logs::run(globals, args),
        Command::Pause(args) => pause::run(globals, args),
        Command::Resume(args) => resume::run(globals, args),
        Command::Cancel(args) => cancel::run(globals, args),
        Command::Retry(args) => retry::run(globals, args),
        Command::Move(args) => move_mail::run(globals, args),
        Command::Role(args) => role::run(globals, args),
        Command::Archive(args) => archive::run(globals, args),
        Command::Doctor(args) => return doctor::run(globals, args),
        Command::Install(_) => install::run(globals),
        Command::Uninstall(_) => uninstall::run(globals),
        Command::Demo(_) => demo::run(),
        Command::Completions(args) => completions::run(args),
        Command::Man(_) => man::run(),
        Command::Serve { selection } => launch::serve(globals.checkout(), &selection),
        Command::Daemon(checkout) => server::run(checkout.into()),
        Command::Hold(checkout) => holder::run_for_parent(checkout.into()),
        Command::Supervise { checkout, selection, detach } => {
            daemon::up::run_in_background(&checkout.into(), &selection, detach)
        }
        Command::Keep { label, split, words } => {
            Ok(keeper::run(&KeeperOptions { label, splits_output: split }, &words)?)
        }
    }?;
    Ok(ExitCode::SUCCESS)
}
