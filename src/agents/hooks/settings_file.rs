//! Adding our hooks to the text of a program's settings, and taking them out. All else stays as it was written.

use anyhow::{Context, Result};
use jsonc_parser::cst::{CstArray, CstInputValue, CstNode, CstObject, CstRootNode};
use jsonc_parser::{ParseOptions, json};

use crate::agents::programs::{Event, Moment, Program, Shape};
use crate::sys::text::BYTE_ORDER_MARK;

const HOOKS: &str = "hooks";
const TIMEOUT_SECONDS: u32 = 10;

/// `text` with hooks that run `own_path`, or with none of ours.
pub fn edited(text: &str, program: &Program, own_path: Option<&str>) -> Result<String> {
    let (mark, text) = text.strip_prefix(BYTE_ORDER_MARK).map_or(("", text), |rest| (BYTE_ORDER_MARK, rest));
    if !program.allows_comments && !text.trim().is_empty() {
        serde_json::from_str::<serde::de::IgnoredAny>(text)?;
    }
    let root = CstRootNode::parse(text, &JSON_WITH_COMMENTS)?;
    let top = root.object_value_or_create().context("it is no JSON object")?;
    for &event in program.events {
        let wanted = own_path.map(|path| command(path, program, event));
        if !keep_only(&top, program, event, wanted.as_deref())
            && let Some(command) = wanted
        {
            add(&top, program, event, command)?;
        }
    }
    Ok(format!("{mark}{root}"))
}

/// Whether nothing is left in a text from which our hooks have been taken.
pub fn is_empty(text: &str) -> bool {
    let rest: String = text.chars().filter(|character| !character.is_whitespace()).collect();
    matches!(rest.as_str(), "{}" | r#"{"version":1}"#)
}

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

fn command(own_path: &str, program: &Program, event: Event) -> String {
    let is_plain = own_path.chars().all(|character| character.is_ascii_alphanumeric() || "/._-".contains(character));
    let path = if is_plain { own_path.to_owned() } else { format!("'{}'", own_path.replace('\'', r"'\''")) };
    path + &arguments(program, event)
}

fn arguments(program: &Program, (event, _): Event) -> String {
    format!(" hook {} {event}", program.name)
}

/// Removes our hooks for `event`, but for the first that runs `wanted`. Returns whether there is such a one.
fn keep_only(top: &CstObject, program: &Program, event: Event, wanted: Option<&str>) -> bool {
    let Some((hooks, list)) =
        top.object_value(HOOKS).and_then(|hooks| Some((hooks.clone(), hooks.array_value(event.0)?)))
    else {
        return false;
    };
    let (mut is_there, mut has_removed) = (false, false);
    let mut sift = |list: &CstArray| {
        let before = list.elements().len();
        for hook in list.elements() {
            match command_of(&hook).filter(|it| it.contains("handoff") && it.ends_with(&arguments(program, event))) {
                Some(command) if Some(command.as_str()) == wanted && !is_there => is_there = true,
                Some(_) => hook.remove(),
                None => {}
            }
        }
        has_removed |= list.elements().len() < before;
        before > 0 && list.elements().is_empty()
    };
    sift(&list);
    for group in list.elements() {
        if group.as_object().and_then(|group| group.array_value(HOOKS)).is_some_and(|inner| sift(&inner)) {
            group.remove();
        }
    }
    // What only held our hooks goes with them.
    if has_removed && wanted.is_none() && list.elements().is_empty() {
        hooks.get(event.0).into_iter().for_each(|property| property.remove());
        top.get(HOOKS).filter(|_| hooks.properties().is_empty()).into_iter().for_each(|property| property.remove());
    }
    is_there
}

fn command_of(hook: &CstNode) -> Option<String> {
    let hook = hook.as_object()?;
    hook.get("command").or_else(|| hook.get("bash"))?.value()?.as_string_lit()?.decoded_value().ok()
}

fn add(top: &CstObject, program: &Program, (event, moment): Event, command: String) -> Result<()> {
    if program.shape == Shape::Flat && top.get("version").is_none() {
        top.append("version", json!(1));
    }
    let hooks = top.object_value_or_create(HOOKS).context("its `hooks` is no object")?;
    let list = hooks.array_value_or_create(event).with_context(|| format!("its `hooks.{event}` is no list"))?;
    let number = |number: u32| CstInputValue::Number(number.to_string());
    let object = |fields: Vec<(&str, CstInputValue)>| {
        CstInputValue::Object(fields.into_iter().map(|(key, value)| (key.to_owned(), value)).collect())
    };
    let (kind, command) = (("type", json!("command")), CstInputValue::String(command));
    list.append(match program.shape {
        Shape::Flat => object(vec![kind, ("bash", command), ("timeoutSec", number(TIMEOUT_SECONDS))]),
        Shape::Grouped { units_a_second } => {
            let mut fields = vec![kind, ("command", command), ("timeout", number(TIMEOUT_SECONDS * units_a_second))];
            fields.extend((moment == Moment::WakeFile).then_some(("asyncRewake", json!(true))));
            object(vec![(HOOKS, CstInputValue::Array(vec![object(fields)]))])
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
        for program in Program::all().iter().filter(|program| program.shape != Shape::Flat) {
            for text in [own_hook, "\u{feff}{\n  \"model\": \"kept\"\n}"] {
                let moved = edited(text, program, Some("/old/handoff-fs")).unwrap();
                let added = edited(&moved, program, Some("/it's/handoff-fs")).unwrap();
                assert_eq!(
                    (added.matches(r"/it'\\''s/handoff-fs' hook").count(), added.contains("/old")),
                    (program.events.len(), false)
                );
                assert_eq!(edited(&added, program, Some("/it's/handoff-fs")).unwrap(), added);
                assert_eq!(edited(&added, program, None).unwrap(), text);
            }
        }
    }

    #[test]
    fn a_file_of_our_own_ends_empty() {
        for program in Program::all() {
            assert!(
                is_empty(&edited(&edited("", program, Some("/handoff-fs")).unwrap(), program, None).unwrap()),
                "{program}"
            );
        }
    }

    #[test]
    fn what_the_program_could_not_read_is_refused() {
        let [claude, gemini] = ["claude", "gemini"].map(|name| Program::named(name).unwrap());
        for text in ["{\"a\": 1,}", "[]", "{\"hooks\": []}", "{\"hooks\": {\"Stop\": {}}}", "{\"a\": 1 /* note */}"] {
            assert!(edited(text, claude, Some("/handoff-fs")).is_err(), "{text}");
        }
        assert!(edited("// note\n{}", gemini, Some("/handoff-fs")).unwrap().starts_with("// note\n"));
    }
}
