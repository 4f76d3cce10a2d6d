//! What reports live changes. The engine gets only hints from it.
//!
//! A hint says where to look, is sent after the change is made, and is never trusted as truth.
//! Hints arrive in the order of the changes. Wherever one may have been lost, a
//! [`Hint::Region`] takes its place. No application ever waits for a hint to be taken (promise 9).

pub mod overlay;
pub mod watcher;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::path::RelPath;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Hint {
    /// The entry was made, or its attributes changed. The directory above needs no hint of its own.
    Changed(RelPath),
    /// A file's bytes may have changed.
    Written {
        path: RelPath,
        /// Something may still be writing it.
        hot: bool,
        /// Proven: since the last such hint every writer could only append, and nothing truncated.
        appended: bool,
    },
    /// A file with several names changed, and all of them need a look. Sent beside the hint for the
    /// name that was used, if there still is one. Also sent for a file that someone may be writing by a
    /// path outside the source, so it may name no file of ours. The number is the lower's `st_ino`.
    Linked { inode: u64 },
    /// A witnessed removal, of this path and all beneath it.
    Removed(RelPath),
    /// Also a witnessed removal of `from`. An exchange is two of these.
    Renamed { from: RelPath, to: RelPath },
    /// Anything at or beneath the path may have changed.
    Region {
        path: RelPath,
        /// It stands for hints that were folded together, with witnessed removals among them.
        witnessed: bool,
    },
    /// A witnessed removal of `from`, which may have gone somewhere beneath a directory that had no watch.
    MayHaveMoved { from: RelPath, into: RelPath },
}

/// Takes hints on the capture's own thread, and returns promptly.
pub type HintSink = Arc<dyn Fn(Vec<Hint>) + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Drain {
    /// Hints for the creations, removals and renames that have taken effect, even if the call that
    /// made them has yet to return. This precedes every removal, so it must be cheap.
    Names,
    /// Those, and a hint for every file that may have been written without one so far.
    Writes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Condition {
    /// For status: `overlay-passthrough`, `overlay-cached` or `watcher`.
    pub name: String,
    /// Why some writes may give no hint. While this is set, gates scan and background scans run.
    pub blind_spot: Option<String>,
    /// Where a later mount hides what the engine reads, so that nothing there is mirrored.
    pub covered: Vec<RelPath>,
}

/// The message names the operation, the path, the cause and any way out.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(pub String);

pub trait Capture: Send + Sync {
    /// Returns once the sink has been given the hints. Many threads may call it at once. An error
    /// means that the capture is dead, and that changes are going unseen.
    fn drain(&self, depth: Drain) -> Result<(), Error>;

    /// Cheap, and never blocks on another process.
    fn condition(&self) -> Condition;
}
