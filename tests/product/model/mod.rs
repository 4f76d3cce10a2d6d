//! Seeded histories of changes, outages, stops and crashes. At each gate the target must equal the
//! source, which is the model, and must still have the file that somebody else put there.

mod captures;
pub mod changes;
mod faulty;
mod races;
mod story;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use captures::Hints;
use changes::Menu;
use fastrand::Rng;
use faulty::Faulty;
use livemirror::exclusion::Exclusions;
use livemirror::path::RelPath;
use livemirror::replicate::{Gate, Migration, Options, Scan, Setup};
use livemirror::store::location::{Location, Settings};
use livemirror::store::{Access, Entry, Fault, InMemory, Kind, Put, Stat, Store};
use parking_lot::Mutex;
use story::Story;

use crate::support::servers::{Service, TestBucket};
use crate::support::{PATIENCE, Scratch};

const FOREIGN: &str = "foreign";

struct History {
    seed: u64,
    rng: Rng,
    menu: Menu,
    story: Story,
    source: PathBuf,
    target: Location,
    capture: Arc<Hints>,
    running: Option<Running>,
    scratch: Scratch,
}

struct Running {
    migration: Migration,
    source: Arc<Faulty>,
    target: Arc<Faulty>,
}

fn open(location: &Location, access: Access) -> Arc<dyn Store> {
    let store = location.store(&Settings::default());
    store.connect(access).unwrap();
    store
}

fn put(store: &dyn Store, path: &RelPath, bytes: &[u8]) -> livemirror::store::Result<()> {
    let entry =
        Entry { stat: Stat { size: bytes.len() as u64, mode: Some(0o600), ..Stat::default() }, ..Entry::default() };
    store
        .put(
            path,
            Put { entry: &entry, content: &mut InMemory(bytes.to_vec()), patch: None, note_leftover: &|_| Ok(()) },
        )
        .map(drop)
}

/// One line for each entry at or beneath `top`, but for the root, with all that a copy must keep.
pub fn snapshot(store: &dyn Store, top: &RelPath, with_links: bool) -> BTreeMap<RelPath, String> {
    let children = |directory: &RelPath| {
        let listing = store.list(directory).unwrap();
        Vec::from_iter((0..listing.count()).map(|index| directory.child(listing.name(index)).unwrap()))
    };
    let mut paths =
        if top.is_root() { children(top) } else { Vec::from_iter(store.stat(top).unwrap().map(|_| top.clone())) };
    let mut entries = BTreeMap::new();
    while let Some(path) = paths.pop() {
        let (entry, mut content) = store.open(&path).unwrap();
        let hashes = (entry.stat.kind == Kind::File).then(|| content.block_hashes(entry.stat.size).unwrap());
        paths.extend(entry.stat.is_directory().then(|| children(&path)).into_iter().flatten());
        entries.insert(path, (entry, hashes));
    }
    let mut first_names = HashMap::new();
    let line = |(path, (Entry { stat, xattrs, link_target }, hashes)): (RelPath, _)| {
        let first_name = with_links.then(|| first_names.entry(stat.inode).or_insert(path.clone()).clone());
        (path, format!("{:x?}", (stat.kind, stat.size, stat.mtime, stat.mode, xattrs, link_target, hashes, first_name)))
    };
    entries.into_iter().map(line).collect()
}

impl History {
    fn new(seed: u64, capture: captures::Kind, bucket: Option<&TestBucket>) -> Self {
        let scratch = if matches!(capture, captures::Kind::Overlay { .. }) {
            Scratch::with_private_mounts()
        } else {
            Scratch::new()
        };
        let source = scratch.path("source");
        let target = bucket.map_or(Location::Directory(scratch.path("target")), |bucket| {
            Location::parse(bucket.url(&seed.to_string())).unwrap()
        });
        std::fs::create_dir(&source).unwrap();
        put(&*open(&target, Access::Create), &RelPath::new(FOREIGN).unwrap(), b"theirs").unwrap();
        let capture = Hints::start(capture, &source, &scratch);
        let story = Story::new(format!("seed {seed} in {}", scratch.root().display()));
        let mut rng = Rng::with_seed(seed);
        let menu = Menu::random(&mut rng);
        Self { seed, rng, menu, story, source, target, capture, running: None, scratch }
    }

    fn running(&self) -> &Running {
        self.running.as_ref().unwrap()
    }

    fn stop(&mut self) {
        self.running.take().unwrap().migration.stop();
    }

    fn start(&mut self) {
        // Stores that dawdle widen the races between the engine's threads.
        let dawdling = [0, 4, 16][(self.seed / 3 % 3) as usize];
        let source = Faulty::new(self.capture.source_store(&self.source), dawdling);
        let target = Faulty::new(self.target.store(&Settings::default()), dawdling);
        let migration = Migration::open(Setup {
            name: self.story.name.clone(),
            source: source.clone(),
            target: target.clone(),
            directory: self.scratch.path("state"),
            options: Options { live: true, in_place: self.seed.is_multiple_of(5), ..Options::default() },
            exclusions: Exclusions::default(),
            capture: Some(self.capture.clone()),
            throttle: Arc::default(),
            audit: None,
        })
        .unwrap();
        self.capture.send_to(migration.sink());
        migration.start(Scan::Source).unwrap();
        self.running = Some(Running { migration, source, target });
    }

    fn change(&mut self, count: usize) {
        for _ in 0..count {
            let changing = self.capture.changing.lock();
            if let Ok((name, hints)) = changes::change(&mut self.rng, &self.menu, &self.source) {
                self.story.tell(name);
                self.capture.report(&mut self.rng, hints);
            }
            drop(changing);
            if self.rng.bool() {
                self.capture.deliver();
                std::thread::sleep(Duration::from_micros(self.rng.u64(..1500 << (self.seed / 9 % 5))));
            }
        }
    }

    fn check(&self, make_gate: fn(&Migration, RelPath) -> Gate, scope: RelPath) {
        self.story.tell(format!("gate {scope}"));
        let migration = &self.running().migration;
        let gate = make_gate(migration, scope.clone());
        let story = &self.story;
        assert!(gate.wait(PATIENCE), "{}the gate stayed open: {:#?}", story, migration.status());
        let target = open(&self.target, Access::Read);
        let source = open(&Location::Directory(self.source.clone()), Access::Read);
        // Outside the gate's path, work may still be going on, and it may join or part a file's names.
        let with_links = scope.is_root() && self.target.as_directory().is_some();
        let [expected, mut found] = [&source, &target].map(|store| snapshot(&**store, &scope, with_links));
        let has_foreign = found.remove(&RelPath::new(FOREIGN).unwrap()).is_some();
        assert!(has_foreign || !scope.is_root(), "{story}a foreign file was removed");
        let paths = expected.keys().chain(found.keys()).filter(|path| expected.get(path) != found.get(path));
        let differences: Vec<_> = paths
            .map(|path| format!("{path}\n  source {:?}\n  target {:?}\n", expected.get(path), found.get(path)))
            .collect();
        assert!(differences.is_empty(), "{}{}", story, differences.concat());
    }

    fn check_somewhere(&mut self) {
        let scope = changes::random_path(&mut self.rng, &self.source);
        self.check(Migration::gate, scope);
    }

    fn damage_target(&mut self) {
        let (path, target) = (changes::random_path(&mut self.rng, &self.source), open(&self.target, Access::Write));
        self.story.tell(format!("damage {path}"));
        match target.stat(&path).unwrap() {
            Some(stat) if stat.is_directory() => _ = target.remove_directory(&path),
            Some(stat) if stat.kind == Kind::File && self.rng.bool() => put(&*target, &path, b"damaged").unwrap(),
            _ => target.remove_file(&path).unwrap(),
        }
    }

    fn step(&mut self) {
        let (count, steps) = (self.rng.usize(1..12), self.rng.u64(0..60));
        let target = self.running().target.clone();
        match self.rng.u8(..12) {
            0 => {
                self.story.tell(format!("outage after {steps} steps"));
                target.go_down_after(steps);
                self.change(count);
                target.come_back();
            }
            6 => {
                // Calls that are under way beside the one that fails go on.
                self.story.tell(format!("hiccup after {steps} steps"));
                target.fail(steps, self.rng.u64(1..3), Fault::Outage);
                self.change(count);
            }
            kind @ 1..=3 => {
                self.story.tell(if kind == 1 { "stop".to_owned() } else { format!("crash after {steps} steps") });
                target.go_down_after(if kind == 1 { u64::MAX } else { steps });
                self.change(count);
                if kind > 1 {
                    target.go_down_after(0);
                }
                self.stop();
                self.story.tell("stopped");
                self.change(count / 2);
                self.story.tell("started");
                self.start();
                if self.rng.u8(..3) == 0 {
                    self.check_somewhere();
                }
            }
            4 => {
                self.check(Migration::gate, RelPath::root());
                self.damage_target();
                self.check(Migration::rescan_with_gate, RelPath::root());
            }
            5 | 9 => {
                self.change(count);
                self.check_somewhere();
            }
            7 | 8 => self.change(count),
            _ => {
                self.change(count);
                self.check(Migration::gate, RelPath::root());
            }
        }
    }
}

fn run_history(seed: u64, capture: captures::Kind, bucket: Option<&TestBucket>) {
    let mut history = History::new(seed, capture, bucket);
    history.change(10);
    history.start();
    (0..8).for_each(|_| history.step());
    history.check(Migration::gate, RelPath::root());
    history.stop();
}

/// `LIVEMIRROR_SEEDS=first..end` chooses other histories.
fn run_histories(seeds: Range<u64>, capture: fn(u64) -> captures::Kind, bucket: Option<TestBucket>) {
    let parse = |text: String| text.split_once("..").map(|(first, end)| first.parse().unwrap()..end.parse().unwrap());
    let seeds = Mutex::new(std::env::var("LIVEMIRROR_SEEDS").ok().and_then(parse).unwrap_or(seeds));
    let failed = Mutex::new(Vec::new());
    let run = |seed| {
        // On a thread of its own, a failure leaves the other histories to run.
        let outcome =
            std::thread::scope(|scope| scope.spawn(|| run_history(seed, capture(seed), bucket.as_ref())).join());
        failed.lock().extend(outcome.err().map(|_| seed));
    };
    // Most of a history is spent waiting.
    std::thread::scope(|scope| {
        for _ in 0..24 {
            scope.spawn(|| std::iter::from_fn(|| seeds.lock().next()).for_each(run));
        }
    });
    assert_eq!(failed.into_inner(), [0; 0], "these seeds failed");
}

fn scripted(_seed: u64) -> captures::Kind {
    captures::Kind::Scripted
}

fn real(seed: u64) -> captures::Kind {
    if seed % 3 == 1 { captures::Kind::Watcher } else { captures::Kind::Overlay { passthrough: seed % 3 == 2 } }
}

fn any(seed: u64) -> captures::Kind {
    if seed.is_multiple_of(2) { scripted(seed) } else { real(seed) }
}

#[test]
fn at_each_gate_a_directory_equals_the_model_though_hints_are_lost_and_reordered() {
    run_histories(0..60, scripted, None);
}

#[test]
#[ignore = "needs root: use tests/run"]
fn at_each_gate_a_directory_equals_the_model_under_each_capture() {
    run_histories(100..130, real, None);
}

#[test]
#[ignore = "needs root and MinIO: use tests/run"]
fn at_each_gate_a_bucket_equals_the_model() {
    run_histories(200..216, any, Some(TestBucket::new(Service::Minio)));
}

mod long {
    use super::*;

    #[test]
    #[ignore = "needs root and MinIO: use tests/run long"]
    fn ten_thousand_histories() {
        run_histories(0..8000, scripted, None);
        run_histories(8000..9700, real, None);
        run_histories(9700..10_000, any, Some(TestBucket::new(Service::Minio)));
    }
}
