//! Adds or removes handoff-fs's hooks in an agent program's JSON settings, preserving all other text.

use anyhow::{Context, Result};
use jsonc_parser::cst::{CstArray, CstNode, CstObject, CstRootNode};
use jsonc_parser::{ParseOptions, json};

use crate::programs::{EventKind, HookFormat, Program};
use crate::sys::text::without_bom;

const HOOKS: &str = "hooks";
const TIMEOUT_SECONDS: u32 = 10;
const JSON_WITH_COMMENTS: ParseOptions = ParseOptions {
    allow_comments: true,
    allow_loose_object_property_names: false,
    allow_trailing_commas: false,
    allow_missing_commas: false,
    allow_single_quoted_strings: false,
    allow_hexadecimal_numbers: false,
    allow_unary_plus_numbers: false,
    allow_bare_decimal_point_numbers: false,
    allow_non_finite_numbers: false,
    allow_extended_string_escapes: false,
};

/// Begins the command of a binary whose name does not show that it is handoff-fs.
const MARK: &str = "HANDOFF_FS_HOOK=1 ";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Hooks {
    Added,
    Removed,
}

/// Returns the settings `text` with hooks that run `own_path`, or without any of handoff-fs's.
pub fn with_hooks(text: &str, program: &Program, own_path: &str, hooks: Hooks) -> Result<String> {
    let json = without_bom(text);
    let bom = text.strip_suffix(json).unwrap_or_default();
    if !program.allows_comments && !json.trim().is_empty() {
        serde_json::from_str::<serde::de::IgnoredAny>(json)?;
    }
    let root = CstRootNode::parse(json, &JSON_WITH_COMMENTS)?;
    let top = root.object_value_or_create().context("it is no JSON object")?;
    for &(event, kind) in program.events {
        let arguments = format!(" hook {} {event}", program.name);
        let plain = shell_quoted(own_path) + &arguments;
        let is_ours = |command: &str| command == plain || has_our_name(command) && command.ends_with(&arguments);
        let mark = if has_our_name(&plain) { "" } else { MARK };
        let wanted = (hooks == Hooks::Added).then(|| format!("{mark}{plain}"));
        let is_present = remove_outdated_hooks(&top, event, is_ours, wanted.as_deref());
        if !is_present && let Some(command) = wanted {
            add_hook(&top, program.hook_format, event, kind, command)?;
        }
    }
    Ok(format!("{bom}{root}"))
}

/// Returns whether the JSON `text` holds no settings, apart from a `version` field.
pub fn is_empty(text: &str) -> bool {
    matches!(text.replace(char::is_whitespace, "").as_str(), "{}" | r#"{"version":1}"#)
}

fn has_our_name(command: &str) -> bool {
    command.contains("handoff") || command.starts_with(MARK)
}

pub(super) fn shell_quoted(path: &str) -> String {
    let is_plain = path.chars().all(|c| c.is_ascii_alphanumeric() || "/._-".contains(c));
    if is_plain { path.to_owned() } else { format!("'{}'", path.replace('\'', r"'\''")) }
}

/// Removes handoff-fs's hooks for `event`, except the first whose command is `wanted`. Returns true if one stays.
fn remove_outdated_hooks(top: &CstObject, event: &str, is_ours: impl Fn(&str) -> bool, wanted: Option<&str>) -> bool {
    let Some(hooks) = top.object_value(HOOKS) else { return false };
    let Some(list) = hooks.array_value(event) else { return false };
    let mut is_present = false;
    let mut has_removed = false;
    // This closure removes the outdated hooks from a list, and returns whether that emptied the list.
    let mut remove_from = |list: &CstArray| {
        let len_before = list.elements().len();
        for hook in list.elements() {
            match command_of(&hook).filter(|command| is_ours(command)) {
                Some(command) if Some(command.as_str()) == wanted && !is_present => is_present = true,
                Some(_) => hook.remove(),
                None => {}
            }
        }
        has_removed |= list.elements().len() < len_before;
        len_before > 0 && list.elements().is_empty()
    };
    remove_from(&list);
    for group in list.elements() {
        if group.as_object().and_then(|group| group.array_value(HOOKS)).is_some_and(|inner| remove_from(&inner)) {
            group.remove();
        }
    }
    // When disconnecting, also remove the event's list or the `hooks` object if it held only handoff-fs's hooks.
    if has_removed && wanted.is_none() && list.elements().is_empty() {
        let emptied = if hooks.properties().len() == 1 { top.get(HOOKS) } else { hooks.get(event) };
        if let Some(property) = emptied {
            property.remove();
        }
    }
    is_present
}

fn command_of(hook: &CstNode) -> Option<String> {
    let hook = hook.as_object()?;
    hook.get("command").or_else(|| hook.get("bash"))?.value()?.as_string_lit()?.decoded_value().ok()
}

fn add_hook(top: &CstObject, format: HookFormat, event: &str, kind: EventKind, command: String) -> Result<()> {
    if format == HookFormat::Flat && top.get("version").is_none() {
        top.append("version", json!(1));
    }
    let hooks = top.object_value_or_create(HOOKS).context("its `hooks` is no object")?;
    let list = hooks.array_value_or_create(event).with_context(|| format!("its `hooks.{event}` is no list"))?;
    list.append(match format {
        HookFormat::Flat => json!({"type": "command", "bash": command, "timeoutSec": TIMEOUT_SECONDS}),
        HookFormat::Grouped { timeout_units_per_second } => {
            let timeout = TIMEOUT_SECONDS * timeout_units_per_second;
            if kind == EventKind::WakeFileChanged {
                json!({"hooks": [{"type": "command", "command": command, "timeout": timeout, "asyncRewake": true}]})
            } else {
                json!({"hooks": [{"type": "command", "command": command, "timeout": timeout}]})
            }
        }
    });
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn adding_twice_is_adding_once_and_removing_gives_back_what_was_there() {
        let own_hook = "{\r\n\t\"z\": 1.50,\r\n\t\"hooks\": {\r\n\t\t\"Other\": []\r\n\t}\r\n}\r\n";
        for program in Program::all().iter().filter(|program| program.hook_format != HookFormat::Flat) {
            for text in [own_hook, "\u{feff}{\n  \"model\": \"kept\"\n}"] {
                let moved = with_hooks(text, program, "/old/handoff-fs", Hooks::Added).unwrap();
                let added = with_hooks(&moved, program, "/it's/handoff-fs", Hooks::Added).unwrap();
                assert_eq!(
                    (added.matches(r"/it'\\''s/handoff-fs' hook").count(), added.contains("/old")),
                    (program.events.len(), false)
                );
                assert_eq!(with_hooks(&added, program, "/it's/handoff-fs", Hooks::Added).unwrap(), added);
                assert_eq!(with_hooks(&added, program, "/handoff-fs", Hooks::Removed).unwrap(), text);
            }
        }
    }

    #[test]
    fn hooks_are_known_whatever_the_binary_is_called_and_those_of_other_tools_are_kept() {
        let claude = Program::named("claude").unwrap();
        let with_stop_hook =
            |command| format!(r#"{{"hooks": {{"Stop": [{{"hooks": [{{"command": "{command}"}}]}}]}}}}"#);
        let others = with_stop_hook("/bin/other hook claude Stop");
        let added = with_hooks(&others, claude, "/old/hfs", Hooks::Added).unwrap();
        assert_eq!(with_hooks(&added, claude, "/old/hfs", Hooks::Added).unwrap(), added);
        let removed = with_hooks(&added, claude, "/new/mail", Hooks::Removed).unwrap();
        assert_eq!((removed.contains("hfs"), removed.contains("/bin/other")), (false, true));
        assert!(is_empty(
            &with_hooks(&with_stop_hook("/hfs hook claude Stop"), claude, "/hfs", Hooks::Removed).unwrap()
        ));
    }

    #[test]
    fn a_file_of_our_own_ends_empty() {
        for program in Program::all() {
            assert!(
                is_empty(
                    &with_hooks(
                        &with_hooks("", program, "/handoff-fs", Hooks::Added).unwrap(),
                        program,
                        "/handoff-fs",
                        Hooks::Removed
                    )
                    .unwrap()
                ),
                "{program}"
            );
        }
    }

    #[test]
    fn what_the_program_could_not_read_is_refused() {
        let [claude, gemini] = ["claude", "gemini"].map(|name| Program::named(name).unwrap());
        for text in ["{\"a\": 1,}", "[]", "{\"hooks\": []}", "{\"hooks\": {\"Stop\": {}}}", "{\"a\": 1 /* note */}"] {
            assert!(with_hooks(text, claude, "/handoff-fs", Hooks::Added).is_err(), "{text}");
        }
        assert!(with_hooks("// note\n{}", gemini, "/handoff-fs", Hooks::Added).unwrap().starts_with("// note\n"));
    }
}
