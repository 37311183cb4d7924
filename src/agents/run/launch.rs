//! Builds the command line and the environment of an attempt's commands.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use rustix::fs::{Access, access};

use super::role::RoleRunner;
use crate::agents::prompt;
use crate::programs::{COMMON_DIR, GIT_DIR, Program, USAGE_FILE};
use crate::project::git::{Worktree, remove_git_variables};
use crate::project::run_record::{ATTEMPT_VARIABLE, AttemptRecord};
use crate::project::{Confinement, Launch, RunSettings};
use crate::service::ROLE_VARIABLE;
use crate::sys::keeper::{Job, KeeperOptions};

/// Turns off what a confined git would fail at: signing needs the person's keys, and the rest write where it may not.
const CONFINED_GIT_SETTINGS: &str =
    "'commit.gpgSign=false' 'tag.gpgSign=false' 'gc.auto=0' 'maintenance.auto=false' 'rerere.enabled=false'";

/// Returns the name or the path of the program that `launch` starts.
pub(super) fn program_of(launch: &Launch) -> &str {
    match launch {
        Launch::Agent(program) => program.name,
        Launch::Command(words) => words.first().map_or("", String::as_str),
    }
}

/// Returns the program's path for the keeper. A relative one is looked for here first, and else in the worktree.
fn locate(program: &str) -> PathBuf {
    let from_here = std::path::absolute(program).ok().filter(|path| program.contains('/') && path.exists());
    from_here.unwrap_or_else(|| program.into())
}

/// Whether the program is a file of the worktree, so that it depends on the task's commit.
pub(super) fn is_in_worktree(launch: &Launch) -> bool {
    let program = program_of(launch);
    program.contains('/') && locate(program).is_relative()
}

/// Fails if the program is not installed, so that no task is claimed only to be put back.
pub fn check_exists(launch: &Launch) -> Result<()> {
    let program = program_of(launch);
    let places = if program.contains('/') {
        vec![locate(program)]
    } else {
        search_path()?.iter().map(|dir| dir.join(program)).collect()
    };
    let is_executable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    ensure!(
        is_in_worktree(launch) || places.iter().any(is_executable),
        "cannot start {program}: there is no such program"
    );
    Ok(())
}

/// Returns `PATH`, followed by the directory of this program.
fn search_path() -> Result<Vec<PathBuf>> {
    let own_dir = prompt::current_executable()?.parent().map(Path::to_owned);
    Ok(env::split_paths(&env::var_os("PATH").unwrap_or_default()).chain(own_dir).collect())
}

pub(super) fn usage_file(attempt: &AttemptRecord) -> Option<PathBuf> {
    Some(attempt.temp_dir.as_ref()?.join("handoff-fs-usage.json"))
}

/// Returns the command that starts `launch` under a keeper, in the role's worktree and its confinement.
pub(super) fn command(
    runner: &mut RoleRunner,
    attempt: &AttemptRecord,
    settings: &RunSettings,
    launch: &Launch,
) -> Result<Command> {
    let options = KeeperOptions {
        label: runner.confinement.as_ref().map(|_| attempt.id.as_str().to_owned()),
        splits_output: matches!(launch, Launch::Agent(_)),
    };
    let mut command = Job::command(locate(program_of(launch)).as_os_str(), &options);
    remove_git_variables(&mut command).current_dir(&runner.role.worktree);
    command.env(ROLE_VARIABLE, runner.role.name.as_str()).env(ATTEMPT_VARIABLE, attempt.id.as_str());
    command.envs(env::join_paths(search_path()?).ok().map(|path| ("PATH", path)));
    command.envs(attempt.temp_dir.iter().map(|dir| ("TMPDIR", dir)));
    match launch {
        Launch::Command(words) => command.args(words.iter().skip(1)),
        Launch::Agent(program) => {
            let variables = program.headless.variables.iter().copied();
            command.args(agent_arguments(runner, attempt, settings, program)).envs(variables)
        }
    };
    if let Some((ruleset, confinement)) = runner.take_ruleset()?.zip(runner.confinement.as_ref()) {
        command.env("GIT_CONFIG_PARAMETERS", CONFINED_GIT_SETTINGS);
        // ssh-agent would let it use the person's keys, and a kernel before 7.1 cannot block that socket.
        if env::var_os("SSH_AUTH_SOCK").is_some_and(|socket| !confinement.lists_as_writable(socket.as_ref())) {
            command.env_remove("SSH_AUTH_SOCK");
        }
        confinement
            .for_command(ruleset, attempt.temp_dir.as_deref())?
            .apply_to(&mut command)
            .context("it cannot be confined")?;
    }
    Ok(command)
}

fn agent_arguments(
    runner: &RoleRunner,
    attempt: &AttemptRecord,
    settings: &RunSettings,
    Program { headless, .. }: &Program,
) -> Vec<OsString> {
    let common_dir = &runner.context.checkout.git_dir;
    let fill_in = |word: &&str| match *word {
        USAGE_FILE => usage_file(attempt).unwrap_or_default().into(),
        COMMON_DIR => common_dir.into(),
        GIT_DIR => Worktree::at(&runner.role.worktree).map_or(common_dir.clone(), |tree| tree.git_dir).into(),
        word => word.into(),
    };
    let of_sandbox = if runner.confinement.is_some() { headless.args_if_confined } else { headless.args_if_unconfined };
    let listed = runner.confinement.iter().flat_map(Confinement::listed_dirs);
    let dirs = listed.filter_map(|dir| Some([headless.dir_flag?.into(), dir.into()])).flatten();
    let model = settings.model.iter().flat_map(|model| ["--model", model]);
    let of_settings = model.chain(settings.args.iter().map(String::as_str)).map(OsString::from);
    headless.args.iter().chain(of_sandbox).map(fill_in).chain(dirs).chain(of_settings).collect()
}
