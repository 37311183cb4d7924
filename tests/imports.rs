//! The table of which folders of `src/` may import which. A row names only rows above it, so there are no circles.

use std::fs;
use std::path::{Path, PathBuf};

/// A folder or file, and what it may import beside itself. An allowed folder includes its subfolders.
const ALLOWED: &[(&str, &str)] = &[
    ("sys", ""),
    ("handoff", "sys"),
    ("programs", "sys handoff"),
    ("project", "sys handoff programs"),
    ("store", "sys handoff project"),
    ("swarmforge", "sys handoff project store"),
    ("queue/mailbox", "sys handoff project store swarmforge"),
    ("queue/follow", "sys handoff project store swarmforge queue/mailbox"),
    ("queue/lines", "sys handoff project store swarmforge queue/mailbox queue/follow"),
    ("queue/send", "sys handoff project store swarmforge queue/mailbox queue/follow queue/lines"),
    ("queue/work", "sys handoff project store swarmforge queue/mailbox queue/follow queue/lines queue/send"),
    ("queue", "sys handoff project store swarmforge"),
    ("service", "sys handoff project store swarmforge queue"),
    ("agents", "sys handoff programs project store swarmforge queue service"),
    ("mount/view", "sys handoff project store swarmforge queue service agents"),
    ("mount", "sys store queue agents"),
    ("inspect", "sys handoff project store swarmforge queue service agents mount"),
    ("setup", "sys handoff programs project store swarmforge queue service agents inspect"),
    ("daemon", "sys handoff project store swarmforge queue service agents mount inspect"),
    ("relay", "sys handoff project store swarmforge queue service inspect"),
    ("cli", "sys handoff programs project store swarmforge queue service agents mount inspect setup daemon relay"),
];

#[test]
fn each_row_names_only_rows_above_it() {
    for (index, (folder, allowed)) in ALLOWED.iter().enumerate() {
        for name in allowed.split_whitespace() {
            assert!(ALLOWED[..index].iter().any(|(above, _)| *above == name), "{folder} may not depend on {name}");
        }
    }
}

#[test]
fn each_file_imports_only_what_its_row_allows() {
    let mut faults = Vec::new();
    for (module, code) in modules() {
        let row = ALLOWED.iter().find(|(folder, _)| module.starts_with(folder));
        let (folder, allowed) = row.unwrap_or_else(|| panic!("{} needs a row in the table", module.display()));
        for import in imports(&module, &code) {
            if !allowed.split_whitespace().chain([*folder]).any(|name| import.starts_with(name)) {
                faults.push(format!("{} imports {}", module.display(), import.display()));
            }
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

#[test]
fn a_crate_with_one_home_is_used_nowhere_else() {
    let homes = [("clap", "cli"), ("ExitCode", "cli"), ("fuser::", "mount/fuse"), ("tokio", "relay")];
    for (module, code) in modules() {
        for (name, home) in homes {
            let is_used = code.lines().any(|line| line.starts_with("use ") && line.contains(name));
            assert!(!is_used || module.starts_with(home), "{} uses {name}", module.display());
        }
    }
}

#[test]
fn imports_are_found_however_they_are_written() {
    let code = "use super::super::send::{self, notices};\nuse crate::{cli, sys::Clock};\nlet x = crate::Agent::open();";
    let expected = ["queue/send/self", "queue/send/notices", "cli", "sys/Clock", "Agent/open"].map(PathBuf::from);
    assert_eq!(imports(Path::new("queue/follow/lookup"), code), expected);
}

/// Each module's path and its code, without tests, comments and the crate's roots.
fn modules() -> Vec<(PathBuf, String)> {
    let src = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut modules = Vec::new();
    let mut paths = vec![src.clone()];
    while let Some(path) = paths.pop() {
        let module = path.strip_prefix(&src).unwrap().with_extension("");
        if module.ends_with("tests") || ["lib", "main", "build"].iter().any(|root| module == Path::new(root)) {
            continue;
        }
        if path.is_dir() {
            paths.extend(fs::read_dir(&path).unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = fs::read_to_string(&path).unwrap();
            let lines = text.lines().take_while(|&line| line != "mod tests {");
            let code: Vec<&str> = lines.filter(|line| !line.trim_start().starts_with("//")).collect();
            let module = if module.ends_with("mod") { module.parent().unwrap().to_owned() } else { module };
            modules.push((module, code.join("\n")));
        }
    }
    modules
}

/// Every path in `code` that starts with `crate::` or `super::`, from the root of the crate.
fn imports(module: &Path, code: &str) -> Vec<PathBuf> {
    let is_in_name = |c: char| c.is_alphanumeric() || c == '_';
    let mut imports = Vec::new();
    for (at, _) in code.match_indices(['c', 's']) {
        let rest = &code[at..];
        let is_start = !code[..at].ends_with(|c| is_in_name(c) || c == ':') && !code[..at].ends_with("(in ");
        if !is_start || !(rest.starts_with("crate::") || rest.starts_with("super::")) {
            continue;
        }
        let end = rest.find(|c| !is_in_name(c) && c != ':').unwrap_or(rest.len());
        let group = rest[end..].strip_prefix('{').and_then(|inner| inner.split_once('}'));
        let members = group.map_or(vec![""], |(inner, _)| inner.split_terminator(',').map(str::trim).collect());
        for member in members.into_iter().filter(|member| group.is_none() || !member.is_empty()) {
            let mut path = module.to_owned();
            for name in rest[..end].split("::").chain(member.split("::")).filter(|name| !name.is_empty()) {
                match name {
                    "crate" => path.clear(),
                    "super" => _ = path.pop(),
                    name => path.push(name),
                }
            }
            imports.push(path);
        }
    }
    imports
}
