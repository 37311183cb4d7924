//! One file for each command. The help, the man page and the completions come from the doc comments on its flags.

pub mod archive;
pub mod cancel;
pub mod completions;
pub mod connect;
pub mod demo;
pub mod doctor;
pub mod done;
pub mod fail;
pub mod hook;
pub mod init;
pub mod install;
pub mod man;
pub mod mount;
pub mod move_mail;
pub mod next;
pub mod pause;
pub mod prompt;
pub mod relay;
pub mod resume;
pub mod retry;
pub mod role;
pub mod run;
pub mod send;
pub mod sent;
pub mod status;
pub mod trace;
pub mod uninstall;
pub mod unmount;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;

use super::Globals;
use crate::daemon::{guardian, launch};
use crate::project::Checkout;

#[derive(clap::Subcommand)]
pub enum Command {
    Init(init::InitArgs),
    Connect(connect::ConnectArgs),
    Run(run::RunArgs),
    Relay(relay::RelayArgs),
    Prompt(prompt::PromptArgs),
    Hook(hook::HookArgs),
    Mount(mount::MountArgs),
    Unmount(unmount::UnmountArgs),
    Send(send::SendArgs),
    Next(next::NextArgs),
    Done(done::DoneArgs),
    Fail(fail::FailArgs),
    Sent(sent::SentArgs),
    Status(status::StatusArgs),
    Trace(trace::TraceArgs),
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
    #[command(name = guardian::COMMAND, hide = true)]
    Guard {
        root: PathBuf,
        git_dir: PathBuf,
    },
}

pub fn run(globals: &Globals, command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(args) => init::run(globals, args),
        Command::Connect(args) => connect::run(globals, args),
        Command::Run(args) => return run::run(globals, args),
        Command::Relay(args) => relay::run(globals, args),
        Command::Prompt(args) => prompt::run(globals, args),
        Command::Hook(args) => return hook::run(args),
        Command::Mount(args) => mount::run(globals, args),
        Command::Unmount(args) => unmount::run(globals, args),
        Command::Send(args) => return send::run(globals, args),
        Command::Next(args) => return next::run(globals, args),
        Command::Done(args) => return done::run(globals, args),
        Command::Fail(args) => return fail::run(globals, args),
        Command::Sent(args) => return sent::run(globals, args),
        Command::Status(args) => return status::run(globals, args),
        Command::Trace(args) => trace::run(globals, args),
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
        Command::Serve { selection } => launch::serve(globals.project(), &selection),
        Command::Guard { root, git_dir } => guardian::run(&Checkout { root, git_dir }),
    }?;
    Ok(ExitCode::SUCCESS)
}
