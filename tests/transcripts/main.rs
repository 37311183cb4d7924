//! Runs the `console` blocks of the manual and of this directory's pages, through real mounts.
//!
//! Each `## ` section is one test, on a newly mounted swarm. `$ ` starts a command in the main
//! checkout, `ROLE$ ` one in that role's mailbox, and `> ` continues it. Its output follows, and then
//! `[N]` unless it exits with 0. `…` stands for any text, and alone on a line for any lines.

#[path = "../support/mod.rs"]
mod support;

use std::fs;
use std::path::Path;

use libtest_mimic::{Arguments, Failed, Trial};
use support::{Outcome, Swarm};

const PAGE_DIRS: &[&str] = &[
    "docs",
    "tests/transcripts",
    #[cfg(feature = "relay")]
    "tests/transcripts/relay",
];
const ANYTHING: &str = "…";

struct Step {
    line: usize,
    role: String,
    script: String,
    expected: Vec<String>,
}

fn main() {
    let mut trials = Vec::new();
    for dir in PAGE_DIRS.iter().map(|dir| Path::new(env!("CARGO_MANIFEST_DIR")).join(dir)) {
        let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        for page in files.filter(|file| file.extension().is_some_and(|end| end == "md")) {
            for (title, steps) in sections(&fs::read_to_string(&page).unwrap()) {
                let name = format!("{}: {title}", page.file_stem().unwrap().display());
                trials.push(Trial::test(name, move || play(&steps)));
            }
        }
    }
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    libtest_mimic::run(&Arguments::from_args(), trials).exit();
}

fn sections(page: &str) -> Vec<(String, Vec<Step>)> {
    let mut sections: Vec<(String, Vec<Step>)> = vec![("opening".to_owned(), Vec::new())];
    let mut in_block = false;
    for (text, line) in page.lines().zip(1..) {
        let steps = &mut sections.last_mut().unwrap().1;
        let command = text.split_once("$ ").filter(|(role, _)| role.chars().all(char::is_alphanumeric));
        let more = text.strip_prefix("> ").or((text == ">").then_some(""));
        if text.starts_with("```") {
            in_block = text == "```console";
        } else if !in_block {
            sections.extend(text.strip_prefix("## ").map(|title| (title.to_owned(), Vec::new())));
        } else if let Some((role, script)) = command {
            steps.push(Step { line, role: role.to_owned(), script: script.to_owned(), expected: Vec::new() });
        } else {
            let step = steps.last_mut().expect("a block starts with a command");
            match more.filter(|_| step.expected.is_empty()) {
                Some(more) => step.script.extend(["\n", more]),
                None => step.expected.push(text.to_owned()),
            }
        }
    }
    sections.retain(|(_, steps)| !steps.is_empty());
    sections
}

fn play(steps: &[Step]) -> Result<(), Failed> {
    let swarm = Swarm::mounted();
    for Step { line, role, script, expected } in steps {
        let dir = if role.is_empty() { swarm.root.clone() } else { swarm.mailbox(role) };
        let Outcome { code, text } = swarm.run(&dir, script);
        let text = text.replace(swarm.root.to_str().unwrap(), "/project");
        let mut found: Vec<String> = text.lines().map(str::to_owned).collect();
        // Apart, so that a final `…` cannot stand for a failure.
        let exit = (code != 0).then(|| format!("[{code}]"));
        let has_right_exit = exit.is_none() || expected.last() == exit.as_ref();
        found.extend(exit);
        if !(has_right_exit && lines_match(expected, &found)) {
            let (expected, found) = (expected.join("\n"), found.join("\n"));
            return Err(format!("line {line}: {script}\n--- expected\n{expected}\n--- found\n{found}").into());
        }
    }
    Ok(())
}

fn lines_match(expected: &[String], found: &[String]) -> bool {
    match expected {
        [] => found.is_empty(),
        [any, rest @ ..] if any == ANYTHING => (0..=found.len()).any(|skipped| lines_match(rest, &found[skipped..])),
        [first, rest @ ..] => {
            found.split_first().is_some_and(|(line, others)| line_matches(first, line) && lines_match(rest, others))
        }
    }
}

fn line_matches(pattern: &str, line: &str) -> bool {
    let Some((start, rest)) = pattern.split_once(ANYTHING) else { return pattern == line };
    line.strip_prefix(start)
        .is_some_and(|line| (0..=line.len()).filter_map(|at| line.get(at..)).any(|tail| line_matches(rest, tail)))
}
