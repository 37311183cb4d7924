//! Runs the `console` blocks of the manual and of this directory's pages, through real mounts.
//!
//! Each `## ` section is one test, on a newly mounted swarm. `$ ` starts a command in the main
//! checkout, `ROLE$ ` one in that role's mailbox, and `> ` continues it. Its output follows, and then
//! `[N]` unless it exits with 0. `…` stands for any text, and alone on a line for any lines.

#[path = "../support/mod.rs"]
mod support;

use std::collections::BTreeSet;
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
/// It is one test, which starts in an empty directory.
const GUIDE: &str = "docs/guide.md";
const WITHOUT_A_MOUNT: &str = include_str!("without-a-mount.txt");
const ANYTHING: &str = "…";

struct Step {
    line: usize,
    role: String,
    script: String,
    expected: Vec<String>,
}

fn main() {
    let (mut trials, without_a_mount): (_, BTreeSet<&str>) = (Vec::new(), WITHOUT_A_MOUNT.lines().collect());
    for dir in PAGE_DIRS.iter().map(|dir| Path::new(env!("CARGO_MANIFEST_DIR")).join(dir)) {
        let files = fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
        for page in files.filter(|file| file.extension().is_some_and(|end| end == "md")) {
            let sections = sections(&fs::read_to_string(&page).unwrap());
            if page.ends_with(GUIDE) {
                let steps: Vec<Step> = sections.into_iter().flat_map(|(_, steps)| steps).collect();
                trials.push(Trial::test("guide", move || play(&Swarm::empty_in(&std::env::temp_dir()), &steps)));
                continue;
            }
            for (title, steps) in sections {
                let name = format!("{}: {title}", page.file_stem().unwrap().display());
                trials.push(Trial::test(name, move || play(&Swarm::mounted(), &steps)));
            }
        }
    }
    let unknown: Vec<_> =
        without_a_mount.iter().filter(|&&name| trials.iter().all(|trial| trial.name() != name)).collect();
    assert!(unknown.is_empty(), "without-a-mount.txt names no section: {unknown:?}");
    // A build that cannot mount reports the others as ignored.
    let can_run = |trial: &Trial| cfg!(feature = "fuse") || without_a_mount.contains(trial.name());
    let mut trials: Vec<Trial> =
        trials.into_iter().map(|trial| if can_run(&trial) { trial } else { trial.with_ignored_flag(true) }).collect();
    trials.sort_by(|a, b| a.name().cmp(b.name()));
    let mut arguments = Arguments::from_args();
    // A transcript waits for about half of its time.
    arguments.test_threads.get_or_insert(2 * std::thread::available_parallelism().unwrap().get());
    libtest_mimic::run(&arguments, trials).exit();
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

fn play(swarm: &Swarm, steps: &[Step]) -> Result<(), Failed> {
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
