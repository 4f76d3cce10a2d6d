//! Seeded random histories. Each instant must come back as the source was then, also while the
//! mirror is still at work.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use fastrand::Rng;
use jiff::Timestamp;
use livemirror::backup::Backups;
use livemirror::exclusion::Exclusions;
use livemirror::path::RelPath;
use livemirror::replicate::{Migration, Options, Scan, Setup};
use livemirror::store::location::{Location, Settings};
use livemirror::store::{Access, Store};
use parking_lot::Mutex;

use crate::model::{changes, snapshot};
use crate::support::servers::{Service, TestBucket};
use crate::support::{PATIENCE, Scratch};

fn run_history(seed: u64, bucket: Option<&TestBucket>) {
    let (scratch, mut rng, settings) = (Scratch::new(), Rng::with_seed(seed), Settings::default());
    let place = |name: &str| Location::parse(scratch.path(name)).unwrap();
    let target = bucket.map_or(place("target"), |bucket| Location::parse(bucket.url(&seed.to_string())).unwrap());
    let backups = Backups { directory: Some(place("backups")), ..Backups::default() };
    std::fs::create_dir(scratch.path("source")).unwrap();
    let start = || {
        let migration = Migration::open(Setup {
            name: "history".into(),
            source: place("source").store(&settings),
            target: backups.target(&target, &settings, &scratch.path("state")),
            directory: scratch.path("state"),
            options: Options { live: true, in_place: seed.is_multiple_of(3), ..Options::default() },
            exclusions: Exclusions::default(),
            capture: None,
            throttle: Arc::default(),
            audit: None,
        });
        migration.and_then(|migration| migration.start(Scan::Source).map(|()| migration)).unwrap()
    };
    let look = |store: Arc<dyn Store>| {
        store.connect(Access::Read).unwrap();
        snapshot(&*store, &RelPath::root(), bucket.is_none())
    };
    let log = Mutex::new(Vec::new());
    let check = |(instant, expected): &(Timestamp, BTreeMap<RelPath, String>)| {
        let found = look(Backups { as_of: Some(*instant), ..backups.clone() }.source(&target, &settings));
        let paths = expected.keys().chain(found.keys()).filter(|path| expected.get(path) != found.get(path));
        let differences: String = paths
            .map(|path| format!("{path}\n  was {:?}\n  got {:?}\n", expected.get(path), found.get(path)))
            .collect();
        assert!(differences.is_empty(), "seed {seed} as of {instant}:\n{}\n{differences}", log.lock().join("\n"));
    };
    let (mut migration, mut snapshots) = (start(), Vec::new());
    for _ in 0..6 {
        let earlier = rng.choice(&snapshots);
        std::thread::scope(|scope| {
            scope.spawn(|| earlier.map(check));
            for _ in 0..rng.usize(1..25) {
                if let Ok((name, hints)) = changes::change(&mut rng, &changes::Menu::full(), &scratch.path("source")) {
                    log.lock().push(name);
                    migration.sink()(hints);
                }
            }
            assert!(
                migration.rescan_with_gate(RelPath::root()).wait(PATIENCE),
                "seed {seed}: {:#?}",
                migration.status()
            );
        });
        snapshots.push((Timestamp::now(), look(place("source").store(&settings))));
        log.lock().push(format!("snapshot at {}", Timestamp::now()));
        if rng.u8(..4) == 0 {
            migration.stop();
            drop(migration);
            migration = start();
        }
    }
    migration.stop();
    snapshots.iter().for_each(check);
}

fn run_histories(seeds: Range<u64>, bucket: Option<TestBucket>) {
    let seeds = Mutex::new(seeds);
    // Most of a history is spent waiting.
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                std::iter::from_fn(|| seeds.lock().next()).for_each(|seed| run_history(seed, bucket.as_ref()))
            });
        }
    });
}

#[test]
fn every_instant_of_a_random_history_comes_back_from_a_directory() {
    run_histories(0..40, None);
}

#[test]
#[ignore = "needs MinIO: use tests/run"]
fn every_instant_of_a_random_history_comes_back_from_a_bucket_and_its_backups() {
    run_histories(100..106, Some(TestBucket::new(Service::Minio)));
}

mod long {
    #[test]
    #[ignore = "takes minutes: use tests/run long"]
    fn five_hundred_histories() {
        super::run_histories(1000..1500, None);
    }
}
