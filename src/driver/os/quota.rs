//! How much memory and how many descriptors the process may have.

use std::fs;
use std::os::fd::RawFd;
use std::path::Path;
use std::sync::{Mutex, PoisonError};

use nix::sys::resource::{Resource, getrlimit, rlim_t, setrlimit};

use crate::driver::count_reserved_descriptors;

/// Its socket, and an upstream or a file.
const DESCRIPTORS_PER_CONNECTION: usize = 2;
/// For pollers, listeners and the application's own files.
const BASE_DESCRIPTORS: usize = 256;

pub(super) fn descriptors() -> RawFd {
    getrlimit(Resource::RLIMIT_NOFILE)
        .ok()
        .and_then(|(soft, _)| soft.try_into().ok())
        .unwrap_or(RawFd::MAX)
}

/// Raises the soft `RLIMIT_NOFILE` to cover this call's connections and those of all earlier calls.
pub(super) fn reserve_descriptors(connection_count: usize) {
    static NEEDED: Mutex<usize> = Mutex::new(BASE_DESCRIPTORS);
    let mut needed = NEEDED.lock().unwrap_or_else(PoisonError::into_inner);
    *needed = needed.saturating_add(connection_count.saturating_mul(DESCRIPTORS_PER_CONNECTION));
    let usable = RawFd::try_from(*needed).unwrap_or(RawFd::MAX);
    let reserved = count_reserved_descriptors(usable.saturating_mul(2));
    let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) else { return };
    let mut target = hard.min(usable.saturating_add(reserved) as rlim_t);
    // The system's maximum may be below the hard limit, as on macOS.
    while target > soft && setrlimit(Resource::RLIMIT_NOFILE, target, hard).is_err() {
        target /= 2;
    }
}

/// The least of the machine's memory and the limits of its cgroups. `None` off Linux.
pub(super) fn memory() -> Option<usize> {
    read_memory_limit(Path::new("/proc"), Path::new("/sys/fs/cgroup"))
}

fn read_memory_limit(proc_root: &Path, cgroup_root: &Path) -> Option<usize> {
    let groups = fs::read_to_string(proc_root.join("self/cgroup")).unwrap_or_default();
    let limits = [cgroup_limit(cgroup_root, &groups), read_meminfo(proc_root), get_total_ram()];
    limits.into_iter().flatten().min()
}

/// A container may show its own limit here, and systemd's `ProcSubset=pid` hides the file.
fn read_meminfo(proc_root: &Path) -> Option<usize> {
    let info = fs::read_to_string(proc_root.join("meminfo")).ok()?;
    let total = info.lines().find_map(|line| line.strip_prefix("MemTotal:"))?;
    Some(1024 * total.split_whitespace().next()?.parse::<usize>().ok()?)
}

fn get_total_ram() -> Option<usize> {
    cfg_select! {
        target_os = "linux" => nix::sys::sysinfo::sysinfo().ok()?.ram_total().try_into().ok(),
        _ => None,
    }
}

/// A group is held to the limit of each of its ancestors too.
fn cgroup_limit(root: &Path, groups: &str) -> Option<usize> {
    let limits = groups.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (root, file) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| {
            fs::read_to_string(root.join(group).join(file)).ok()?.trim().parse().ok()
        };
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    });
    limits.min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_on_the_way_to_the_root_holds_in_either_version() {
        let root = std::env::temp_dir().join(format!("pinloop-cgroups-{}", std::process::id()));
        let files = [
            ("a/memory.max", "2000\n"),
            ("a/b/memory.max", "max\n"),
            ("self/cgroup", "0::/a/b\n"),
            ("memory/memory.limit_in_bytes", "700\n"),
        ];
        for (file, limit) in files {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), limit).unwrap();
        }
        assert_eq!(cgroup_limit(&root, "0::/a/b\n"), Some(2000));
        assert_eq!(cgroup_limit(&root, "5:cpu:/a\n4:memory:/docker/1\n"), Some(700));
        assert_eq!(cgroup_limit(&root, "0::/\n"), None);
        assert_eq!(read_memory_limit(&root, &root), Some(2000), "there is no meminfo");
        fs::remove_dir_all(root).unwrap();
    }
}
