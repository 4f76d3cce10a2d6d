//! A store that can dawdle, pause or fail at any call, before or after the call takes effect.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::Duration;

use livemirror::path::RelPath;
use livemirror::store::{
    Access, Content, Entry, Error, Fault, Listing, Put, Result, RootId, Stat, Store, Traits, Written,
};
use parking_lot::Mutex;

use crate::support::PATIENCE;

pub struct Faulty {
    inner: Arc<dyn Store>,
    trouble: Mutex<Trouble>,
    /// At how many of a hundred steps it pauses.
    dawdling: u8,
    pause: Mutex<Option<(&'static str, SyncSender<()>)>>,
}

/// Each call takes one step before it acts and one after.
struct Trouble {
    good_steps: u64,
    bad_steps: u64,
    fault: Fault,
}

/// Holds one call, after it has acted, until this is dropped.
pub struct Pause(Receiver<()>);

impl Pause {
    pub fn await_call(&self) {
        self.0.recv_timeout(PATIENCE).expect("the call never came");
    }
}

/// Sleeps so many times in a hundred, now and then for longer than the engine waits for a claim.
pub fn dawdle(percent: u8) {
    if fastrand::u8(..100) < percent {
        std::thread::sleep(Duration::from_micros(100 << fastrand::u8(..10)));
    }
}

impl Faulty {
    pub fn new(inner: Arc<dyn Store>, dawdling: u8) -> Arc<Self> {
        Arc::new(Self {
            inner,
            trouble: Mutex::new(Trouble { good_steps: 0, bad_steps: 0, fault: Fault::Outage }),
            dawdling,
            pause: Mutex::default(),
        })
    }

    pub fn fail(&self, good_steps: u64, bad_steps: u64, fault: Fault) {
        *self.trouble.lock() = Trouble { good_steps, bad_steps, fault };
    }

    pub fn go_down_after(&self, steps: u64) {
        self.fail(steps, u64::MAX, Fault::Outage);
    }

    pub fn come_back(&self) {
        self.fail(0, 0, Fault::Outage);
    }

    pub fn pause_after(&self, name: &'static str) -> Pause {
        let (sender, receiver) = sync_channel(0);
        *self.pause.lock() = Some((name, sender));
        Pause(receiver)
    }

    fn call<T>(&self, name: &str, call: impl FnOnce(&dyn Store) -> Result<T>) -> Result<T> {
        let step = || {
            dawdle(self.dawdling);
            let mut trouble = self.trouble.lock();
            if trouble.good_steps > 0 || trouble.bad_steps == 0 {
                trouble.good_steps = trouble.good_steps.saturating_sub(1);
                return Ok(());
            }
            trouble.bad_steps -= 1;
            Err(Error::new(trouble.fault, "the target is down"))
        };
        step()?;
        let result = call(&*self.inner);
        let result = step().and(result);
        let pause = self.pause.lock().take_if(|(paused, _)| *paused == name);
        // The first message wakes the test, and nobody receives the second.
        pause.iter().for_each(|(_, test)| _ = test.send(()).and_then(|()| test.send(())));
        result
    }
}

macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {
        $(fn $name(&self, $($argument: $kind),*) -> Result<$result> {
            self.call(stringify!($name), |store| store.$name($($argument),*))
        })*
    };
}

impl Store for Faulty {
    forward! {
        connect(access: Access) -> Traits;
        check_root(expected: Option<&RootId>) -> RootId;
        list(directory: &RelPath) -> Box<dyn Listing>;
        stat(path: &RelPath) -> Option<Stat>;
        describe(path: &RelPath) -> Entry;
        open(path: &RelPath) -> (Entry, Box<dyn Content>);
        flush_writes(files: Option<&[RelPath]>) -> bool;
        put(path: &RelPath, put: Put<'_>) -> Written;
        make_directory(path: &RelPath, entry: &Entry) -> Stat;
        set_attributes(path: &RelPath, entry: &Entry) -> Stat;
        duplicate(from: &RelPath, expected: &Stat, to: &RelPath) -> Stat;
        rename(from: &RelPath, to: &RelPath) -> Stat;
        link(existing: &RelPath, new: &RelPath) -> Stat;
        remove_file(path: &RelPath) -> ();
        remove_directory(path: &RelPath) -> ();
        flush() -> ();
        abandon(path: &RelPath, leftover: Option<&str>) -> ();
    }

    fn rest(&self) {
        self.inner.rest();
    }
}
