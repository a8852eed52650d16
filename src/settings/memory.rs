//! How much memory this process may use: the machine's, or less under a control group.

use std::path::Path;

use crate::quota::{MIB, MIN_JOB_QUOTA};

/// What the process needs besides its quota.
const OVERHEAD: u64 = 64 * MIB;

/// `wanted`, or as much of it as is safe here.
pub fn default_quota(wanted: u64) -> u64 {
    available().map_or(wanted, |available| wanted.min(safe_share(available)))
}

fn safe_share(available: u64) -> u64 {
    (available.saturating_sub(OVERHEAD) / 4 * 3 / MIB * MIB).max(MIN_JOB_QUOTA)
}

pub fn available() -> Option<u64> {
    let read = |path| std::fs::read_to_string(path).unwrap_or_default();
    let machine = read("/proc/meminfo")
        .lines()
        .find_map(|line| line.strip_prefix("MemTotal:")?.split_whitespace().next()?.parse::<u64>().ok())
        .map(|kib| kib * 1024);
    machine.into_iter().chain(group_limit(Path::new("/sys/fs/cgroup"), &read("/proc/self/cgroup"))).min()
}

/// The lowest limit on our group or any above it, under either version of cgroups.
fn group_limit(mount: &Path, membership: &str) -> Option<u64> {
    let limit_of = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let (base, file) = match controllers {
            "" => (mount.to_owned(), "memory.max"),
            _ if controllers.split(',').any(|name| name == "memory") => (mount.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read = |group: &Path| std::fs::read_to_string(base.join(group).join(file)).ok()?.trim().parse().ok();
        Path::new(group.trim_start_matches('/')).ancestors().filter_map(read).min()
    };
    membership.lines().filter_map(limit_of).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_limit_above_the_group_counts() {
        let mount = tempfile::tempdir().unwrap();
        for (file, limit) in
            [("a/b/memory.max", "max\n"), ("a/memory.max", "1000\n"), ("memory/memory.limit_in_bytes", "700\n")]
        {
            let path = mount.path().join(file);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, limit).unwrap();
        }
        assert_eq!(group_limit(mount.path(), "0::/a/b\n"), Some(1000));
        assert_eq!(group_limit(mount.path(), "3:cpu:/a\n4:memory:/docker/x\n"), Some(700));
        assert_eq!(group_limit(mount.path(), "0::/\n"), None);
    }

    #[test]
    fn a_small_container_keeps_room_beside_the_quota() {
        assert_eq!(safe_share(256 * MIB), 144 * MIB);
        assert_eq!(safe_share(MIB), MIN_JOB_QUOTA);
    }
}
