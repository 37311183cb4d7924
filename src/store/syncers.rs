//! A few threads that wait in `fsync`, so that a journal can commit independent files in one go.

use std::collections::VecDeque;
use std::fs::File;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, OnceLock};
use std::{io, thread};

use parking_lot::{Condvar, Mutex};

use super::disk::FinishSync;

const THREADS: usize = 5;

type Job = (Arc<File>, SyncSender<io::Result<()>>);

static JOBS: Mutex<VecDeque<Job>> = Mutex::new(VecDeque::new());
static JOB_ADDED: Condvar = Condvar::new();

pub(super) fn start(file: Arc<File>) -> FinishSync {
    static RUNNING: OnceLock<usize> = OnceLock::new();
    let spawn = |_| thread::Builder::new().name("fsync".to_owned()).spawn(serve).ok();
    if *RUNNING.get_or_init(|| (0..THREADS).filter_map(spawn).count()) == 0 {
        return Box::new(move || file.sync_all());
    }
    let (done, result) = sync_channel(1);
    JOBS.lock().push_back((file, done));
    JOB_ADDED.notify_one();
    Box::new(move || result.recv().map_err(io::Error::other)?)
}

fn serve() {
    loop {
        let mut jobs = JOBS.lock();
        JOB_ADDED.wait_while(&mut jobs, |jobs| jobs.is_empty());
        let job = jobs.pop_front();
        drop(jobs);
        if let Some((file, done)) = job {
            let result = file.sync_all();
            drop(file);
            let _nobody_waits = done.send(result);
        }
    }
}
