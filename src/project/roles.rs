//! `.swarmforge/roles.tsv`.

use std::path::PathBuf;

use serde::Serialize;

use super::BadLine;
use crate::handoff::RoleName;
use crate::handoff::text::{BYTE_ORDER_MARK, quoted};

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

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    pub name: RoleName,
    pub worktree: PathBuf,
    pub tmux_session: String,
    pub mode: ReceiveMode,
}

pub(super) fn parse(text: &str) -> Result<Vec<Role>, BadLine> {
    let text = text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text);
    let mut roles: Vec<Role> = Vec::new();
    for (row, line) in text.lines().zip(1..).filter(|(row, _)| !row.trim().is_empty()) {
        let role = parse_row(row).map_err(|problem| BadLine { line, problem })?;
        if roles.iter().any(|earlier| earlier.name == role.name) {
            return Err(BadLine { line, problem: format!("the role {} is listed twice; remove one line", role.name) });
        }
        roles.push(role);
    }
    if roles.is_empty() {
        return Err(BadLine {
            line: 1,
            problem: format!("there are no roles; each needs a tab-separated line: {COLUMNS}"),
        });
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
