//! What waits to be sent to the engine.
//!
//! Adding to it never waits for the engine. Over its bound, all its hints fold into one region.
//! While no engine is attached it keeps nothing, since the next one starts with a scan.

use parking_lot::{Condvar, Mutex};

use super::protocol::{MAX_BODY, Report};
use crate::capture::Hint;
use crate::path::RelPath;

const MAX_BYTES: usize = MAX_BODY / 4;

#[derive(Default)]
pub struct Outbox {
    state: Mutex<State>,
    filled: Condvar,
}

#[derive(Default)]
struct State {
    open: bool,
    report: Option<Report>,
    bytes: usize,
}

impl Outbox {
    pub fn set_open(&self, open: bool) {
        *self.state.lock() = State { open, ..State::default() };
        self.filled.notify_all();
    }

    pub fn hint(&self, hint: Hint) {
        let mut state = self.state.lock();
        if !state.open {
            return;
        }
        let State { report, bytes, .. } = &mut *state;
        let hints = &mut report.get_or_insert_default().hints;
        *bytes += size(&hint);
        hints.push(hint);
        if *bytes > MAX_BYTES {
            let region = fold(hints);
            *bytes = size(&region);
            *hints = vec![region];
        }
        drop(state);
        self.filled.notify_one();
    }

    /// Adds news that the engine gets after every hint so far.
    pub fn tell(&self, add: impl FnOnce(&mut Report)) {
        let mut state = self.state.lock();
        if state.open {
            add(state.report.get_or_insert_default());
            self.filled.notify_one();
        }
    }

    /// Waits for something to send. Returns nothing once the outbox is closed.
    pub fn take(&self) -> Option<Report> {
        let mut state = self.state.lock();
        self.filled.wait_while(&mut state, |state| state.open && state.report.is_none());
        state.bytes = 0;
        state.report.take()
    }
}

static ROOT: RelPath = RelPath::root();

fn paths(hint: &Hint) -> impl Iterator<Item = &RelPath> {
    let (first, second) = match hint {
        Hint::Changed(path) | Hint::Removed(path) | Hint::Written { path, .. } | Hint::Region { path, .. } => {
            (path, None)
        }
        Hint::Renamed { from, to } | Hint::MayHaveMoved { from, into: to } => (from, Some(to)),
        Hint::Linked { .. } => (&ROOT, None),
    };
    std::iter::once(first).chain(second)
}

fn size(hint: &Hint) -> usize {
    size_of::<Hint>() + paths(hint).map(|path| path.as_bytes().len()).sum::<usize>()
}

fn fold(hints: &[Hint]) -> Hint {
    let mut all = hints.iter().flat_map(paths);
    let first = all.next().filter(|path| path.as_bytes().len() < MAX_BYTES / 2).cloned().unwrap_or_default();
    let path = all.fold(first, |common, path| {
        if common.contains(path) { common } else { common.ancestors().find(|up| up.contains(path)).unwrap_or_default() }
    });
    let witnessed = hints
        .iter()
        .any(|hint| matches!(hint, Hint::Removed(_) | Hint::Renamed { .. } | Hint::Region { witnessed: true, .. }));
    Hint::Region { path, witnessed }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_outbox_folds_into_the_smallest_region_and_remembers_removals() {
        let outbox = Outbox::default();
        outbox.set_open(true);
        outbox.hint(Hint::Removed(RelPath::new("top/gone").unwrap()));
        let long_name = "x".repeat(200);
        (0..50_000).for_each(|n| outbox.hint(Hint::Changed(RelPath::new(format!("top/{long_name}/{n}")).unwrap())));
        let hints = outbox.take().unwrap().hints;
        assert_eq!(hints[0], Hint::Region { path: RelPath::new("top").unwrap(), witnessed: true });
        assert!(hints.iter().map(size).sum::<usize>() <= MAX_BYTES);
    }
}
