//! Finds how much memory this process may take: the machine, its control groups and `ulimit -v` all
//! set limits.

use std::fs::read_to_string;
use std::path::Path;

use rustix::process::{Resource, getrlimit};

/// The files of one version of control groups.
struct Hierarchy {
    folder: &'static str,
    limit_file: &'static str,
    /// The line of `memory.stat` that leaves out the page cache, which can be given up.
    used_key: &'static str,
}

const VERSION_1: Hierarchy = Hierarchy {
    folder: "memory",
    limit_file: "memory.limit_in_bytes",
    used_key: "total_rss ",
};
const VERSION_2: Hierarchy = Hierarchy {
    folder: "",
    limit_file: "memory.max",
    used_key: "anon ",
};

/// Returns the number on the first line that starts with `key`.
fn number_in(file: &Path, key: &str) -> Option<usize> {
    let text = read_to_string(file).ok()?;
    let rest = text.lines().find_map(|line| line.strip_prefix(key))?;
    rest.split_whitespace().next()?.parse().ok()
}

/// Returns the least that is left in any of the `groups`, which are as /proc/self/cgroup lists them,
/// or in any group above one. A container may see its own group as the root.
fn left_in_groups(mount: &Path, groups: &str) -> Option<usize> {
    let mut left = Vec::new();
    for line in groups.lines() {
        let fields: Vec<&str> = line.splitn(3, ':').collect();
        let (hierarchy, path) = match fields[..] {
            [_, "", path] => (VERSION_2, path),
            [_, names, path] if names.split(',').any(|name| name == "memory") => (VERSION_1, path),
            _ => continue,
        };
        for group in Path::new(path.trim_start_matches('/')).ancestors() {
            let folder = mount.join(hierarchy.folder).join(group);
            // A group without a limit has the word "max" there, or a huge number.
            if let Some(limit) = number_in(&folder.join(hierarchy.limit_file), "") {
                let used = number_in(&folder.join("memory.stat"), hierarchy.used_key);
                left.push(limit.saturating_sub(used.unwrap_or(0)));
            }
        }
    }
    left.into_iter().min()
}

/// Under `ulimit -v`, returns the addresses that are set aside for the stacks of threads which
/// prepare requests.
pub fn addresses_for_stacks() -> Option<usize> {
    Some(address_limit()? / 8)
}

fn address_limit() -> Option<usize> {
    Some(getrlimit(Resource::As).current? as usize)
}

/// Caches are reserved whole, so `ulimit -v` counts them before they are touched. A quarter of the
/// addresses is kept for stacks, and for what the allocator reserves.
fn addresses_left() -> Option<usize> {
    let limit = address_limit()?;
    let used_kib = number_in(Path::new("/proc/self/status"), "VmSize:").unwrap_or(0);
    Some((limit - limit / 4).saturating_sub(used_kib << 10))
}

/// Returns the bytes that this process may still take.
pub fn available_bytes() -> usize {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    let groups = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let limits = [
        left_in_groups(Path::new("/sys/fs/cgroup"), &groups),
        addresses_left(),
    ];
    let on_machine = system.available_memory() as usize;
    limits.into_iter().flatten().fold(on_machine, usize::min)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::left_in_groups;

    #[test]
    fn the_tightest_group_above_the_process_counts_in_either_version() {
        let mount = std::env::temp_dir().join(format!("tapetum-groups-{}", std::process::id()));
        for (file, text) in [
            ("slice/memory.max", "9000\n"),
            ("slice/memory.stat", "anon_thp 7\nanon 1000\nfile 5000\n"),
            ("slice/unit/memory.max", "max\n"),
            ("other/memory.max", "10\n"),
            ("memory/memory.limit_in_bytes", "7000\n"),
            ("memory/job/memory.limit_in_bytes", "5000\n"),
            ("memory/job/memory.stat", "rss 1\ntotal_rss 2000\n"),
        ] {
            let file = mount.join(file);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        let left = [
            "0::/slice/unit\n",
            "0::/\n",
            "5:cpu:/other\n4:memory:/job\n0::/\n",
            "4:memory:/docker/not-mounted\n",
        ]
        .map(|groups| left_in_groups(&mount, groups));
        fs::remove_dir_all(mount).unwrap();
        assert_eq!(left, [Some(8000), None, Some(3000), Some(7000)]);
    }
}
