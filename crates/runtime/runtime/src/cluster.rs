//! Lets the processes of a multi-process job exchange messages through a key-value store, and find out which of them
//! has been lost.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{env, thread};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Error, Result};

const TIMEOUT_SETTING: &str = "FERROX_COLLECTIVE_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);
/// How often a process that waits asks whether another has given up, and how long that one waits for it to answer.
const ALARM_INTERVAL: Duration = Duration::from_millis(500);
const ROLL_CALL: Duration = Duration::from_secs(2);
/// A pause between polls is a small part of the wait so far. Below the shortest, sleeping would overshoot.
const SHORTEST_PAUSE: Duration = Duration::from_micros(100);
const LONGEST_PAUSE: Duration = Duration::from_millis(50);

/// Keys and values that all the processes share. A key is set once. An error is its message.
pub trait Store: Send + Sync {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), String>;

    /// Does not wait for the key to be set.
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String>;
}

#[derive(Default)]
struct LocalStore(Mutex<FxHashMap<String, Vec<u8>>>);

impl Store for LocalStore {
    fn put(&self, key: &str, value: &[u8]) -> Result<(), String> {
        self.0.lock().entry(key.into()).or_insert_with(|| value.into());
        Ok(())
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>, String> {
        Ok(self.0.lock().get(key).cloned())
    }
}

pub struct Cluster {
    store: Arc<dyn Store>,
    /// How many clusters this process has joined before, since the store still has their keys.
    generation: usize,
    process: usize,
    processes: usize,
    timeout: Duration,
    /// The first. The processes may be out of step after it, so every later wait fails too.
    failure: OnceLock<Error>,
}

/// Those who must all take part in something.
pub(crate) struct Party {
    pub subject: String,
    /// The process of each rank.
    pub owners: Vec<usize>,
}

impl Cluster {
    pub fn alone() -> Result<Self> {
        let (store, failure) = (Arc::new(LocalStore::default()), OnceLock::new());
        Ok(Self { store, generation: 0, process: 0, processes: 1, timeout: timeout()?, failure })
    }

    pub fn join(store: Arc<dyn Store>, process: usize, processes: usize) -> Result<Self> {
        static JOINED: AtomicUsize = AtomicUsize::new(0);
        if process >= processes {
            return Err(Error::invalid_argument(format!("there is no process {process} among {processes}")));
        }
        Ok(Self { store, generation: JOINED.fetch_add(1, Ordering::Relaxed), process, processes, ..Self::alone()? })
    }

    pub fn process(&self) -> usize {
        self.process
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Gives what each process has to say on `subject`, which they may raise only once.
    pub fn gather(&self, subject: &str, own: &[u8]) -> Result<Vec<Vec<u8>>> {
        let party = Party { subject: subject.into(), owners: (0..self.processes).collect() };
        let key = |process| format!("{subject}/{process}");
        self.put(&key(self.process), own)?;
        (0..self.processes).map(|process| self.wait_for(&party, || self.get(&key(process)))).collect()
    }

    pub(crate) fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.put(&self.full_key(key), value).map_err(store_failure)
    }

    pub(crate) fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.get(&self.full_key(key)).map_err(store_failure)
    }

    fn full_key(&self, key: &str) -> String {
        format!("ferrox/{}/{key}", self.generation)
    }

    /// Polls until there is a value, or the time is up, or another process gives up.
    pub(crate) fn wait_for<T>(&self, party: &Party, mut poll: impl FnMut() -> Result<Option<T>>) -> Result<T> {
        let (start, mut next_question) = (Instant::now(), ALARM_INTERVAL);
        loop {
            if let Some(value) = poll().map_err(|error| self.fail(party, error.message()))? {
                return Ok(value);
            }
            if let Some(failure) = self.failure.get() {
                return Err(failure.clone());
            }
            let (waited, limit) = (start.elapsed(), self.timeout);
            if waited > limit {
                return Err(self.fail(party, &format!("the wait passed {limit:?}, which is {TIMEOUT_SETTING}")));
            }
            if waited > next_question {
                next_question = waited + ALARM_INTERVAL;
                if let Ok(Some(alarm)) = self.get("alarm") {
                    return Err(self.fail(party, &String::from_utf8_lossy(&alarm)));
                }
            }
            match waited / 16 {
                pause if pause < SHORTEST_PAUSE => thread::yield_now(),
                pause => thread::sleep(pause.min(LONGEST_PAUSE)),
            }
        }
    }

    /// Gives up waiting for `party`, and finds out who is to blame.
    pub(crate) fn fail(&self, party: &Party, cause: &str) -> Error {
        let Party { subject, owners } = party;
        let name = |&process: &usize| match owners.iter().position(|&owner| owner == process) {
            Some(rank) => format!("process {process} (rank {rank})"),
            None => format!("process {process}"),
        };
        let diagnose = || match self.call_the_roll(owners, cause) {
            Ok(silent) if silent.is_empty() => format!("{subject} failed: {cause}"),
            Ok(silent) => {
                let names = silent.iter().map(name).collect::<Vec<_>>().join(" and ");
                format!("{names} died or did not join {subject}: {cause}")
            }
            Err(error) => format!("{subject} failed: {cause}; {error}"),
        };
        self.failure.get_or_init(|| Error::unavailable(diagnose())).clone()
    }

    /// Tells the others not to wait for this process.
    pub(crate) fn leave(&self, cause: &Error) -> Error {
        let leave = || {
            self.raise_alarm(cause.message());
            cause.clone()
        };
        self.failure.get_or_init(leave).clone()
    }

    fn raise_alarm(&self, cause: &str) {
        // Another may have raised it first.
        let _ = self.put("alarm", format!("process {} gave up: {cause}", self.process).as_bytes());
    }

    /// Has every process that is waiting say so, and gives those of `owners` that do not. If they all do, they must be
    /// waiting in their turn for others, so it gives any that do not.
    fn call_the_roll(&self, owners: &[usize], cause: &str) -> Result<Vec<usize>> {
        if self.processes == 1 {
            return Ok(Vec::new());
        }
        let key = |process| format!("waiting/{process}");
        self.put(&key(self.process), b"yes")?;
        self.raise_alarm(cause);
        thread::sleep(ROLL_CALL);
        let mut silent = Vec::new();
        for process in 0..self.processes {
            silent.extend(self.get(&key(process))?.is_none().then_some(process));
        }
        if silent.iter().any(|process| owners.contains(process)) {
            silent.retain(|process| owners.contains(process));
        }
        Ok(silent)
    }
}

fn store_failure(message: String) -> Error {
    Error::unavailable(format!("the coordinator, in process 0, did not answer: {message}"))
}

fn timeout() -> Result<Duration> {
    let Some(setting) = env::var_os(TIMEOUT_SETTING).filter(|setting| !setting.is_empty()) else {
        return Ok(DEFAULT_TIMEOUT);
    };
    let seconds = setting.to_str().and_then(|text| text.parse().ok()).filter(|&seconds| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(|| {
        Error::invalid_argument(format!("{TIMEOUT_SETTING} is {setting:?}, but must be a positive number of seconds"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_who_wait_name_the_one_that_is_missing_as_soon_as_one_gives_up() {
        let store = Arc::new(LocalStore::default());
        let member = |process, timeout| {
            let cluster = Cluster { store: store.clone(), process, processes: 3, timeout, ..Cluster::alone().unwrap() };
            thread::spawn(move || cluster.gather("the meeting", b"here").unwrap_err())
        };
        for member in [member(0, Duration::from_millis(10)), member(2, Duration::MAX)] {
            let error = member.join().unwrap();
            assert!(error.message().starts_with("process 1 (rank 1) died or did not join the meeting"), "{error}");
        }
    }
}
