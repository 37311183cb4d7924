//! A throwaway project with real mounts, which cleans up after itself and cannot hang a test for good.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::TempDir;

pub const BINARY: &str = env!("CARGO_BIN_EXE_handoff-fs");
const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// Generous, since these limits end hangs and measure nothing.
/// A `sleep` that the product has to kill must be longer than this, or the test would pass without the kill.
const STEP_LIMIT: Duration = Duration::from_secs(180);
const TEST_LIMIT: Duration = Duration::from_secs(600);

/// Waits for `condition`, and fails the test if it never comes.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < STEP_LIMIT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

pub struct Outcome {
    pub code: i32,
    /// Standard output and error together.
    pub text: String,
}

pub struct Swarm {
    pub root: PathBuf,
    /// The shells that have been run. They stay unreaped, so that their groups' ids remain ours to kill.
    shells: Mutex<Vec<Child>>,
    watchdog: Option<(Sender<()>, JoinHandle<bool>)>,
    scratch: TempDir,
}

impl Swarm {
    /// The roles are `coder` in the main checkout, `QA`, and `cleaner`, which takes batches.
    pub fn mounted() -> Self {
        Self::mounted_in(&std::env::temp_dir(), &["QA", "cleaner:batch"])
    }

    /// A swarm of `coder` and `others`.
    pub fn mounted_in(dir: &Path, others: &[&str]) -> Self {
        let swarm = Self::empty_in(dir);
        swarm.sh("git init -q -b main && git commit -q --allow-empty -m first");
        swarm.sh(&format!("handoff-fs init coder {} && handoff-fs mount", others.join(" ")));
        swarm
    }

    /// An empty directory, in which the test is to make its own.
    pub fn empty_in(dir: &Path) -> Self {
        let scratch = tempfile::Builder::new().prefix("handoff-test-").tempdir_in(dir).unwrap();
        let root = scratch.path().canonicalize().unwrap().join("project");
        fs::create_dir(&root).unwrap();
        let mut swarm = Self { root, shells: Mutex::default(), watchdog: None, scratch };
        // Ending the daemon frees every call that is stuck in one of its mounts.
        let mut unmount = swarm.command(&swarm.root, "handoff-fs unmount");
        let (alive, ended) = channel();
        let bark = move || ended.recv_timeout(TEST_LIMIT) == Err(RecvTimeoutError::Timeout) && unmount.status().is_ok();
        swarm.watchdog = Some((alive, thread::spawn(bark)));
        swarm
    }

    pub fn mailbox(&self, role: &str) -> PathBuf {
        let worktree = if role == "coder" { self.root.clone() } else { self.root.join(".worktrees").join(role) };
        worktree.join(".swarmforge/handoffs")
    }

    /// bash, with the helpers of `helpers.sh` and none of the tester's own setup.
    pub fn command(&self, dir: &Path, script: &str) -> Command {
        let path = std::env::var_os("PATH").unwrap();
        let dirs = Path::new(BINARY).parent().map(Path::to_owned).into_iter().chain(std::env::split_paths(&path));
        let mut command = Command::new("bash");
        command.arg("-c").arg(script).current_dir(dir).stdin(Stdio::null()).process_group(0).env_clear();
        // The tests may run under `nohup`, and a shell cannot stop ignoring a signal.
        // SAFETY: the closure makes one system call. It takes no lock and allocates nothing.
        unsafe { command.pre_exec(|| Ok(_ = libc::signal(libc::SIGHUP, libc::SIG_DFL))) };
        command
            .env("PATH", std::env::join_paths(dirs).unwrap())
            .env("LC_ALL", "C")
            .env("SHELL", "/bin/sh")
            .env("GIT_CONFIG_NOSYSTEM", "1");
        command.env("HOME", self.scratch.path()).env("PROJECT", &self.root).env("REPOSITORY", REPOSITORY);
        command.env("BUILD_ID", env!("BUILD_ID"));
        command.envs(cfg!(not(feature = "fuse")).then_some(("NO_MOUNTS", "yes")));
        command.env("BASH_ENV", Path::new(REPOSITORY).join("tests/support/helpers.sh"));
        for person in ["AUTHOR", "COMMITTER"] {
            command
                .env(format!("GIT_{person}_NAME"), "test")
                .env(format!("GIT_{person}_EMAIL"), "test@example.invalid");
        }
        command
    }

    /// What the script leaves in the background lives until the swarm is dropped.
    pub fn run(&self, dir: &Path, script: &str) -> Outcome {
        let output = tempfile::NamedTempFile::new_in(self.scratch.path()).unwrap();
        let writer = || File::options().append(true).open(output.path()).unwrap();
        let shell = self.command(dir, script).stdout(writer()).stderr(writer()).spawn().unwrap();
        let pid = Pid::from_child(&shell);
        self.shells.lock().push(shell);
        let mut status = None;
        eventually(&format!("this ends: {script}"), || {
            let peek = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
            status = waitid(WaitId::Pid(pid), peek).unwrap();
            status.is_some()
        });
        let code = status.and_then(|status| status.exit_status()).unwrap_or(-1);
        Outcome { code, text: String::from_utf8_lossy(&fs::read(output.path()).unwrap()).into_owned() }
    }

    /// Runs a script that must succeed, in the main checkout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        let Outcome { code, text } = self.run(&self.root, script);
        assert_eq!(code, 0, "{script}\n{text}");
        text
    }

    fn mounts(&self) -> usize {
        let scratch = self.root.parent().unwrap().to_str().unwrap();
        fs::read_to_string("/proc/self/mountinfo").unwrap().lines().filter(|line| line.contains(scratch)).count()
    }
}

impl Drop for Swarm {
    fn drop(&mut self) {
        let shells = std::mem::take(&mut *self.shells.lock());
        for shell in &shells {
            let _already_ended = kill_process_group(Pid::from_child(shell), Signal::KILL);
        }
        let unmounted = self.command(&self.root, "clean_up").output().unwrap();
        for mut shell in shells {
            shell.wait().unwrap();
        }
        let timed_out = self.watchdog.take().is_some_and(|(alive, watchdog)| {
            drop(alive);
            watchdog.join().unwrap()
        });
        if !thread::panicking() {
            let log = fs::read_to_string(self.root.join(".swarmforge/daemon/handoffd.log")).unwrap_or_default();
            assert!(!timed_out, "the test ran out of time");
            assert!(unmounted.status.success(), "{unmounted:?}");
            assert!(!log.contains(" ERROR "), "{log}");
            assert_eq!(self.mounts(), 0, "a mount is left");
        }
    }
}
