//! The files that settings were read from, and the state that each was in.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFiles(Vec<(PathBuf, Option<Stamp>)>);

/// A file's inode, its length and the time of its last change, which includes a change of permissions.
type Stamp = (u64, u64, i64, i64);

impl SourceFiles {
    /// Call this before reading the file, so that a change in between is noticed later.
    pub(super) fn add(&mut self, path: &Path) {
        self.0.push((path.into(), stamp(path)));
    }

    /// The same files as they are now.
    pub fn current(&self) -> Self {
        Self(self.0.iter().map(|(path, _)| (path.clone(), stamp(path))).collect())
    }

    /// A file that had some content in the `earlier` state, and has none now.
    pub fn emptied_since(&self, earlier: &Self) -> Option<&Path> {
        let is_empty = |stamp: &Option<Stamp>| stamp.is_some_and(|(_, length, ..)| length == 0);
        let mut pairs = self.0.iter().zip(&earlier.0);
        pairs.find(|((_, now), (_, then))| is_empty(now) && !is_empty(then)).map(|((path, _), _)| &**path)
    }

    /// Whether every file is a regular one. A pipe, as in `--config <(...)`, would be empty the second time.
    pub fn can_be_read_again(&self) -> bool {
        self.0.iter().all(|(path, _)| !path.metadata().is_ok_and(|file| !file.is_file()))
    }
}

/// Follows links, since Kubernetes replaces a ConfigMap or a Secret by repointing one.
fn stamp(path: &Path) -> Option<Stamp> {
    path.metadata().ok().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec()))
}
