//! What is timed: handoff-fs's operations, and the plain ones that they are compared with.

use std::cell::Cell;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};

use jiff::{SignedDuration, Timestamp};

const OLD_DAY: &str = "2026-06-15";

pub fn note(to: &str) -> String {
    format!("type: note\nto: {to}\npriority: 10\nmessage: hello\n")
}

pub fn send(mailbox: &Path, draft: &str) {
    fs::write(mailbox.join("outbox/draft"), draft).unwrap();
}

pub fn claim_and_complete(mailbox: &Path) {
    complete(mailbox, &fs::read_to_string(mailbox.join("inbox/next")).unwrap());
}

/// `text` is what the claim gave.
pub fn complete(mailbox: &Path, text: &str) {
    let task = Path::new(text.lines().next().and_then(|line| line.strip_prefix("TASK: ")).expect(text));
    fs::rename(task, mailbox.join("inbox/completed").join(task.file_name().unwrap())).unwrap();
}

/// Writes plain files into a mailbox that is not mounted.
pub fn fill(mailbox: &Path, waiting: usize, completed: usize) {
    for number in 0..waiting + completed {
        let (folder, stamps) = match number < completed {
            true => ("completed", "dequeued_at: 2026-06-15T14:05:32Z\ncompleted_at: 2026-06-15T14:05:33Z\n"),
            false => ("new", ""),
        };
        write_old(&mailbox.join("inbox").join(folder), OLD_DAY, number, &format!("recipient: a\n{stamps}"));
    }
    rustix::fs::syncfs(File::open(mailbox).unwrap()).unwrap();
}

/// Writes the sender's side of what `fill` writes.
pub fn fill_sent(mailbox: &Path, count: usize) {
    (0..count).for_each(|number| write_old(&mailbox.join("sent"), OLD_DAY, number, ""));
    fs::write(mailbox.join("sequence"), format!("{count:06}\n")).unwrap();
    rustix::fs::syncfs(File::open(mailbox).unwrap()).unwrap();
}

/// Writes done mail into the archive of a mailbox that is not mounted. The last day is today.
pub fn fill_archive(mailbox: &Path, days: usize, each: usize) {
    for age in 0..days {
        let time = Timestamp::now() - SignedDuration::from_hours(24 * age as i64);
        let day = time.strftime("%F").to_string();
        let dir = mailbox.join("archive").join(&day);
        fs::create_dir_all(&dir).unwrap();
        (0..each).for_each(|number| {
            write_old(&dir, &day, age * each + number, &format!("recipient: a\ncompleted_at: {time}\n"))
        });
    }
    rustix::fs::syncfs(File::open(mailbox).unwrap()).unwrap();
}

fn write_old(dir: &Path, day: &str, number: usize, more_headers: &str) {
    let id = format!("{}T140531Z_{number:06}_from_coder", day.replace('-', ""));
    let text = format!(
        "id: {id}\nfrom: coder\nto: a\npriority: 50\ntype: git_handoff\ntask: task-{number}\n\
         commit: 0a1b2c3d4e\ncreated_at: {day}T14:05:31Z\n{more_headers}\nold\n"
    );
    fs::write(dir.join(format!("50_{id}_to_a.handoff")), text).unwrap();
}

pub struct Maildir {
    dir: PathBuf,
    count: Cell<usize>,
}

impl Maildir {
    pub fn new(dir: PathBuf) -> Self {
        ["tmp", "new", "cur", "done"].iter().for_each(|folder| fs::create_dir_all(dir.join(folder)).unwrap());
        Self { dir, count: Cell::new(0) }
    }

    fn path(&self, folder: &str) -> PathBuf {
        self.dir.join(folder).join(self.count.get().to_string())
    }

    fn move_durably(&self, from: &str, to: &str) {
        fs::rename(self.path(from), self.path(to)).unwrap();
        File::open(self.dir.join(to)).unwrap().sync_all().unwrap();
    }

    /// The unit: write, fsync, rename, fsync the directory.
    pub fn deliver(&self) {
        self.count.set(self.count.get() + 1);
        let mut file = File::create(self.path("tmp")).unwrap();
        file.write_all(note("a").as_bytes()).and_then(|()| file.sync_all()).unwrap();
        self.move_durably("tmp", "new");
    }

    pub fn cycle(&self) {
        self.deliver();
        self.move_durably("new", "cur");
        fs::read(self.path("cur")).unwrap();
        self.move_durably("cur", "done");
    }
}
