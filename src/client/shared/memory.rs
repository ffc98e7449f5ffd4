//! The process's memory: how much it has, how much it may have, and giving back what is free.

use std::{cell::Cell, fs, path::Path};

/// The process's memory is measured each time that this many bytes have come in.
const STEP: usize = 4 << 20;
/// From this much memory, or from half the limit, fewer replies are kept for clients that do not read.
const TIGHT: u64 = 64 << 20;

pub struct Memory {
    container_limit: Option<u64>,
    unmeasured: Cell<usize>,
    is_tight: Cell<bool>,
    /// The part of the limit that is kept in hand, as of the last measurement.
    reserve: Cell<u64>,
}

impl Memory {
    pub fn new() -> Self {
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let container_limit = cgroup_limit(Path::new("/sys/fs/cgroup"), &groups);
        Self { container_limit, unmeasured: Cell::new(0), is_tight: Cell::new(false), reserve: Cell::new(0) }
    }

    /// Counts bytes that have come in, and says whether it is time to measure again.
    #[inline]
    pub fn note_intake(&self, size: usize) -> bool {
        self.unmeasured.update(|unmeasured| unmeasured + size);
        self.unmeasured.get() >= STEP
    }

    pub fn is_tight(&self) -> bool {
        self.is_tight.get()
    }

    /// Whether the reserve has room for a growing buffer of this size, which may take twice as much.
    pub fn can_spare(&self, size: usize) -> bool {
        size as u64 <= self.reserve.get() / 2
    }

    /// How much has to be freed to keep an eighth of the limit in hand.
    pub fn measure_excess(&self, max_memory: Option<u64>) -> usize {
        let (limit, used) = (max_memory.or(self.container_limit).unwrap_or(u64::MAX), resident());
        self.unmeasured.set(0);
        self.is_tight.set(used > TIGHT.min(limit / 2));
        self.reserve.set(limit / 8);
        if used <= limit - limit / 8 {
            return 0;
        }
        release_free_pages();
        resident().saturating_sub(limit - limit / 8) as usize
    }
}

/// Has glibc reuse the buffers of large values. Otherwise it returns each to the kernel at once, and every
/// page of the next one faults. glibc keeps up to twice the largest block that has been freed so far, so this
/// frees a large one that it never touches. [`release_free_pages`] still returns the buffers within a second.
pub fn keep_large_buffers() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(16 << 20)));
}

/// glibc keeps whatever is freed below a live allocation, so a process would stay at its peak.
pub fn release_free_pages() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[expect(unsafe_code, reason = "it takes no pointer, and touches only free memory")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The process's resident memory in bytes, or zero where there is no `/proc`.
fn resident() -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.strip_suffix("kB")?.trim().parse().ok());
    kib.map_or(0, |kib: u64| kib << 10)
}

/// The lowest limit of the process's control group and those above it. A container sees its own as the root.
fn cgroup_limit(root: &Path, groups: &str) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let (folder, file) = match controllers {
            "" => (root.into(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group| fs::read_to_string(folder.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group).ancestors().filter_map(read).min()
    };
    groups.lines().filter_map(limit).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_of_either_cgroup_version_counts() {
        let root = tempfile::tempdir().unwrap();
        for (file, limit) in [
            ("system.slice/memory.max", "2000"),
            ("system.slice/snowshed.service/memory.max", "max"),
            ("memory/memory.limit_in_bytes", "1000"),
        ] {
            fs::create_dir_all(root.path().join(file).parent().unwrap()).unwrap();
            fs::write(root.path().join(file), format!("{limit}\n")).unwrap();
        }
        let groups =
            ["0::/system.slice/snowshed.service\n", "5:cpu:/\n4:memory:/docker/1f\n0::/\n", "0::/\n"];
        assert_eq!(groups.map(|groups| cgroup_limit(root.path(), groups)), [Some(2000), Some(1000), None]);
    }
}
