//! Defines roles, and reads and writes `.swarmforge/roles.tsv`, which lists them.

use std::path::{Path, PathBuf};

use serde::Serialize;

use super::paths::real_path;
use super::{BadLine, Checkout, Error};
use crate::handoff::RoleName;
use crate::sys::text::{quoted, without_bom};

const COLUMNS: &str = "role, worktree name, absolute worktree path, tmux session, display name, agent, receive mode";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum ReceiveMode {
    #[default]
    Task,
    Batch,
}

impl ReceiveMode {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Task => "task",
            Self::Batch => "batch",
        }
    }
}

impl std::str::FromStr for ReceiveMode {
    type Err = String;

    fn from_str(mode: &str) -> Result<Self, String> {
        match mode.to_ascii_lowercase().as_str() {
            "" | "task" => Ok(Self::Task),
            "batch" => Ok(Self::Batch),
            _ => Err(format!("the receive mode {} must be `task` or `batch`", quoted(mode))),
        }
    }
}

/// The kind of owner that a mailbox has. Only agents are listed in `roles.tsv`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum RoleKind {
    Agent,
    Human,
    /// An address whose mail waits until one of its members takes it.
    Pool,
    /// An address on another machine. Its mailbox here has a copy of all that this machine has sent it.
    Elsewhere,
    /// The address `land`, which `run` serves by itself.
    Land,
    /// A role or a pool that has been removed. It keeps its history, and gets no more mail.
    Former,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    pub name: RoleName,
    pub kind: RoleKind,
    /// The agent's git worktree. For a role that is not an agent, a plain directory that holds its mailbox.
    pub worktree: PathBuf,
    pub tmux_session: String,
    pub mode: ReceiveMode,
}

impl Role {
    /// Returns a role that has no tmux session.
    pub fn new(name: &RoleName, kind: RoleKind, worktree: PathBuf, mode: ReceiveMode) -> Self {
        Self { name: name.clone(), kind, worktree, tmux_session: String::new(), mode }
    }

    /// Returns the line for a new role in `roles.tsv`.
    pub fn to_row(&self, checkout: &Checkout) -> Result<String, Error> {
        let Self { name, worktree, mode, .. } = self;
        let path = path_column(worktree).ok_or(Error::UnwritableRow)?;
        let worktree_name = if *worktree == checkout.root { "master" } else { name.as_str() };
        Ok(format!("{name}\t{worktree_name}\t{path}\tswarmforge-{name}\t{name}\tnone\t{}\n", mode.as_str()))
    }
}

fn path_column(path: &Path) -> Option<&str> {
    path.to_str().filter(|path| !path.contains(['\t', '\n', '\r']) && path.trim() == *path)
}

/// Returns the text of `roles.tsv`, and the roles in it.
pub(super) fn load(checkout: &Checkout) -> Result<(String, Vec<Role>), Error> {
    let file = checkout.roles_file();
    let text = checkout.read_setup_file(&file)?.ok_or_else(|| Error::NoRoles(file.clone()))?;
    let mut roles = parse(&text).map_err(|bad| Error::BadLine(file, bad))?;
    for role in &mut roles {
        // Resolve symlinks, so that two paths to the same directory share one mailbox.
        role.worktree = real_path(&role.worktree);
    }
    Ok((text, roles))
}

/// Returns the path of the worktree named `master`, which is what SwarmForge and `init` call the main checkout.
pub(super) fn main_worktree(text: &str) -> Option<PathBuf> {
    text.lines().filter(|row| is_role_row(row)).find_map(|row| {
        let mut columns = row.split('\t').map(str::trim);
        if columns.nth(1)? == "master" { columns.next().map(PathBuf::from) } else { None }
    })
}

/// Replaces the worktree paths in `text`. Returns `None` if a new path cannot be written in a column.
pub(super) fn replace_worktrees(text: &str, new_place: impl Fn(&Path) -> Option<PathBuf>) -> Option<String> {
    let rewrite = |row: &str| {
        let mut columns: Vec<&str> = row.split('\t').collect();
        if is_role_row(row)
            && let Some(new) = columns.get(2).and_then(|old| new_place(Path::new(old.trim())))
        {
            columns[2] = path_column(&new)?;
            return Some(columns.join("\t"));
        }
        Some(row.to_owned())
    };
    text.split_inclusive('\n').map(rewrite).collect()
}

fn is_role_row(row: &str) -> bool {
    let row = without_bom(row).trim();
    // Skip blank lines and comments. A comment with a lone `\r` may hide roles, so keep it for the parser to reject.
    !row.is_empty() && (!row.starts_with('#') || row.contains('\r'))
}

pub(super) fn parse(text: &str) -> Result<Vec<Role>, BadLine> {
    let mut roles: Vec<Role> = Vec::new();
    for (row, line) in without_bom(text).lines().zip(1..).filter(|(row, _)| is_role_row(row)) {
        let role = parse_row(row).map_err(|problem| BadLine { line, problem })?;
        if roles.iter().any(|earlier| earlier.name == role.name) {
            return Err(BadLine { line, problem: format!("the role {} is listed twice; remove one line", role.name) });
        }
        roles.push(role);
    }
    if roles.is_empty() {
        let problem = format!("there are no roles; each needs a tab-separated line: {COLUMNS}");
        return Err(BadLine { line: 1, problem });
    }
    Ok(roles)
}

fn parse_row(row: &str) -> Result<Role, String> {
    if row.contains('\r') {
        return Err("a line ends with a lone carriage return; save the file with LF or CRLF line endings".to_owned());
    }
    let columns: Vec<&str> = row.split('\t').map(str::trim).collect();
    let [name, _worktree_name, worktree, tmux_session, rest @ ..] = columns.as_slice() else {
        return Err(format!("{} has too few columns; separate these with tabs: {COLUMNS}", quoted(row)));
    };
    if !worktree.starts_with('/') {
        return Err(format!("the worktree path {} in column 3 must be absolute", quoted(worktree)));
    }
    Ok(Role {
        name: name.parse()?,
        kind: RoleKind::Agent,
        worktree: PathBuf::from(worktree).components().collect(),
        tmux_session: (*tmux_session).to_owned(),
        mode: rest.get(2).unwrap_or(&"").parse()?,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "coder\tmaster\t/p\ts-coder\tCoder\tcodex\nQA\tQA\t/p/qa\ts-QA\tQA\tcodex\tbatch\n";

    #[test]
    fn how_the_file_was_saved_changes_nothing() {
        let saved = "\u{feff}coder\tmaster\t/p/\ts-coder\tCoder\tcodex\t\r\n\r\n\t\t\r\nQA\tQA\t/p/qa\ts-QA\tQA\tcodex\tbatch \tmore";
        let roles = parse(CLEAN).unwrap();
        assert_eq!(roles.iter().map(|role| role.mode).collect::<Vec<_>>(), [ReceiveMode::Task, ReceiveMode::Batch]);
        assert_eq!(parse(saved).unwrap(), roles);
    }

    #[test]
    fn comments_are_ignored_and_survive_a_move() {
        let text = format!("\u{feff}# Who does what\n  #old\tmaster\t/p\ts\r\n{CLEAN}");
        assert_eq!(parse(&text), parse(CLEAN));
        let moved = replace_worktrees(&text, |old| (old == Path::new("/p/qa")).then(|| "/q".into()));
        assert_eq!(moved, Some(text.replace("/p/qa", "/q")));
        assert_eq!(replace_worktrees(CLEAN, |_| Some("/a\tb".into())), None);
    }

    #[test]
    fn a_bad_line_is_named_with_its_cause() {
        for (row, cause) in [
            ("a b /p s d codex", "tabs"),
            ("../x\tw\t/p\ts", "no role name"),
            ("a_b\tw\t/p\ts", "no role name"),
            ("x\tw\tp\ts", "absolute"),
            ("x\tw\t/p\ts\td\ta\tbulk", "`task` or `batch`"),
            ("QA\tw\t/p\ts", "twice"),
            ("x\tw\t/p\ts\ry\tw\t/q\ts", "carriage return"),
        ] {
            let bad = parse(&format!("{CLEAN}{row}\n")).unwrap_err();
            assert!(bad.line == 3 && bad.problem.contains(cause), "{row}: {bad:?}");
        }
        assert!(parse("\n").unwrap_err().problem.contains("no roles"));
    }
}
