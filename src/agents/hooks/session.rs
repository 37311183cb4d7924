//! Finds out whose session has called a hook, though its agent may have changed directory since it started.

use std::fs;
use std::io::Write;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, getppid};

use super::HookCall;
use super::settings_file::shell_quoted;
use crate::agents::prompt;
use crate::handoff::name;
use crate::programs::EventKind;
use crate::project::run_record::{ATTEMPT_VARIABLE, AttemptId, is_served_by_run};
use crate::project::{Checkout, Project, Role};
use crate::service::ROLE_VARIABLE;
use crate::sys::files::{self, ReplaceOptions, replace_with};
use crate::sys::process::{Invocation, parent_of};
use crate::sys::terminal::is_shell;

const RECORD_EXTENSION: &str = "session";
/// How long to remember a session that never reported its end.
const MAX_SESSION_AGE: Duration = Duration::from_secs(30 * 24 * 60 * 60);

impl HookCall<'_> {
    pub(super) fn variable(&self, name: &str) -> Option<String> {
        (self.env)(name)?.into_string().ok()
    }

    /// The directory in which the session started, if its program says so.
    pub(super) fn fixed_dir(&self) -> Option<PathBuf> {
        self.program.start_dir_variable.and_then(self.env).filter(|dir| !dir.is_empty()).map(PathBuf::from)
    }

    /// Returns the role whose agent has called the hook from `dir`, and whether `run` has started that agent.
    pub(super) fn role<'a>(&self, project: &'a Project, dir: &Path) -> Result<(&'a Role, bool)> {
        let checkout = &project.checkout;
        if let Some(attempt) = self.variable(ATTEMPT_VARIABLE).and_then(|text| AttemptId::parse(checkout, text)) {
            ensure!(attempt.is_running(checkout), "its attempt is over");
            let name = attempt.role().context("its attempt has no role")?;
            return Ok((project.role(&name)?, true));
        }
        let start_dir = self.remembered_dir(checkout, dir)?;
        let worktree = project.worktree_containing(&start_dir).context("no role works where the session started")?;
        // Read the role from the environment. It may be inherited, so it is used only if roles share the worktree.
        let named = self.variable(ROLE_VARIABLE);
        let role = prompt::role_in_worktree(project, worktree, named.as_deref()).context("several roles work here")?;
        ensure!(!is_served_by_run(checkout, &role.name), "`run` serves {}, and did not start this session", role.name);
        Ok((role, false))
    }

    /// Returns where the session started. Unless the program says that, it is the `dir` of the session's first event.
    fn remembered_dir(&self, checkout: &Checkout, dir: &Path) -> Result<PathBuf> {
        let (None, Some(session)) = (self.fixed_dir(), &self.input.session_id) else { return Ok(dir.to_owned()) };
        let records = checkout.make_agents_dir()?;
        let record = records
            .join(format!("{:016x}.{RECORD_EXTENSION}", name::fingerprint([self.program.name, session].concat())));
        // A session may be resumed in another worktree. Compacting its context only looks like a start.
        let is_start = self.kind == EventKind::SessionStart && self.input.source.as_deref() != Some("compact");
        let known = if is_start { None } else { files::read(&record).ok().map(std::ffi::OsString::from_vec) };
        if self.kind == EventKind::SessionEnd {
            let _ = fs::remove_file(&record);
        } else if known.is_none() {
            forget_old_sessions(&records);
            let options = ReplaceOptions { skip_sync: true, ..ReplaceOptions::default() };
            replace_with(&record, dir.as_os_str().as_bytes(), options)?;
        }
        Ok(known.map_or_else(|| dir.to_owned(), PathBuf::from))
    }

    /// Has the session's commands act as `role` in any directory, if its program lets a hook set their variables.
    pub(super) fn export_role(&self, role: &Role) -> Result<()> {
        let Some(file) = self.program.shell_file_variable.and_then(self.env) else { return Ok(()) };
        let mut file = fs::File::options().append(true).create(true).open(file)?;
        Ok(writeln!(file, "export {ROLE_VARIABLE}={}", shell_quoted(role.name.as_str()))?)
    }
}

fn forget_old_sessions(records: &Path) {
    let is_old = |path: &PathBuf| {
        let age = || path.metadata().ok()?.modified().ok()?.elapsed().ok();
        path.extension().is_some_and(|it| it == RECORD_EXTENSION) && age() > Some(MAX_SESSION_AGE)
    };
    let paths = fs::read_dir(records).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(is_old).for_each(|path| _ = fs::remove_file(path));
}

/// Returns the agent program that has called this hook: the nearest ancestor that is not a shell.
pub(super) fn calling_process() -> Option<Pid> {
    let is_program = |&pid: &Pid| Invocation::of(pid).is_some_and(|process| !is_shell(&process.name));
    std::iter::successors(getppid(), |&pid| parent_of(pid)).find(is_program)
}
