//! The history's two files. These calls block, so they are made on another thread.

use std::{
    fs::{self, File},
    io::{self, Read, Seek, SeekFrom, Write},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

/// A file that would pass this size becomes the older one.
const LARGEST: u64 = 4 << 20;

fn older(path: &Path) -> PathBuf {
    path.with_added_extension("1")
}

/// Reads both files, the older first. Of a file that is larger than it should be, only the end is read.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    let mut text = Vec::new();
    for path in [&older(path), path].into_iter().filter(|path| path.is_file()) {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(LARGEST)))?;
        file.take(LARGEST).read_to_end(&mut text)?;
        text.push(b'\n');
    }
    Ok(text)
}

pub fn append(path: &Path, line: &[u8]) -> io::Result<()> {
    if path.metadata().is_ok_and(|file| file.is_file() && file.len() + line.len() as u64 > LARGEST) {
        fs::rename(path, older(path))?;
    }
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let mut last = *b"\n";
    if let Some(end) = file.metadata()?.len().checked_sub(1) {
        file.read_exact_at(&mut last, end)?;
    }
    // A crash may have left half a line, which must not be joined to this one.
    file.write_all(&[if last == *b"\n" { &b""[..] } else { b"\n" }, line].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_files_stay_bounded_and_keep_the_latest_lines() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("history.jsonl");
        for letter in b'a'..=b'j' {
            append(&path, &[vec![letter; (1 << 20) - 1], vec![b'\n']].concat()).unwrap();
        }
        let text = read(&path).unwrap();
        let kept: Vec<_> =
            text.split(|byte| *byte == b'\n').filter_map(|line| line.first().copied()).collect();
        assert_eq!(kept, b"efghij");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }
}
