//! What a history did and what the engine made of it, in order. A seed does not repeat a race, but this shows it.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use super::faulty::dawdle;

/// By the name of the migration.
static STORIES: LazyLock<Mutex<HashMap<String, Arc<Mutex<String>>>>> = LazyLock::new(|| {
    let engine = Targets::new().with_target("livemirror::replicate", Level::TRACE);
    tracing_subscriber::registry().with(engine).with(Listener).init();
    Mutex::default()
});

/// A gate that stays open retries for a long time.
const LONGEST: usize = 1 << 20;

pub struct Story {
    pub name: String,
    text: Arc<Mutex<String>>,
}

impl Story {
    pub fn new(name: String) -> Self {
        let text = STORIES.lock().entry(name.clone()).or_default().clone();
        Self { name, text }
    }

    pub fn tell(&self, step: impl fmt::Display) {
        writeln!(self.text.lock(), "{step}").unwrap();
    }
}

impl fmt::Display for Story {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:\n{}", self.name, self.text.lock())
    }
}

impl Drop for Story {
    fn drop(&mut self) {
        STORIES.lock().remove(&self.name);
    }
}

struct Listener;

impl<S: Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let (mut migration, mut message) = (String::new(), String::new());
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            write!(if field.name() == "migration" { &mut migration } else { &mut message }, "{value:?}").unwrap()
        });
        let text = STORIES.lock().get(migration.trim_matches('"')).cloned();
        if let Some(mut text) = text.as_deref().map(Mutex::lock).filter(|text| text.len() < LONGEST) {
            writeln!(text, "    {message}").unwrap();
        }
        // A worker that stalls between two steps meets the races of a busy machine.
        if message.starts_with("work") {
            dawdle(5);
        }
    }
}
