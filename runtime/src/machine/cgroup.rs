//! The memory limit of the process's control group, in either version of cgroups.

use std::fs;
use std::path::{Path, PathBuf};

/// The lowest limit of the process's group and the groups above it, if any has one.
pub fn memory_limit() -> Option<usize> {
    // The paths of unrelated mounts need not be UTF-8.
    let read = |path| fs::read(path).ok().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    lowest_limit(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?)
}

fn lowest_limit(groups: &str, mounts: &str) -> Option<usize> {
    mounts.lines().filter_map(Mount::parse).filter_map(|mount| mount.lowest_limit(groups)).min()
}

#[derive(Clone, Copy)]
enum Version {
    One,
    Two,
}

/// A mounted hierarchy that may limit memory.
struct Mount {
    version: Version,
    /// The group that appears at the mount point. In a container, it is often not the top of the hierarchy.
    top_group: PathBuf,
    point: PathBuf,
}

impl Mount {
    /// Reads a line of `mountinfo`: `ID PARENT DEVICE ROOT POINT … - TYPE SOURCE OPTIONS`.
    fn parse(line: &str) -> Option<Self> {
        let (mount, filesystem) = line.split_once(" - ")?;
        let version = match filesystem.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => Version::Two,
            ["cgroup", _, options] if lists_memory(options) => Version::One,
            _ => return None,
        };
        // The kernel escapes spaces and backslashes in octal. systemd's names of groups often have backslashes.
        let mut paths = mount.split(' ').skip(3).map(|path| path.replace(r"\040", " ").replace(r"\134", r"\").into());
        Some(Self { version, top_group: paths.next()?, point: paths.next()? })
    }

    /// The process's group in this hierarchy, from lines of `ID:CONTROLLERS:GROUP`.
    fn own_group<'a>(&self, groups: &'a str) -> Option<&'a Path> {
        groups.lines().find_map(|line| {
            let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
            let is_this_hierarchy = match self.version {
                Version::One => lists_memory(controllers),
                Version::Two => controllers.is_empty(),
            };
            is_this_hierarchy.then_some(Path::new(group))
        })
    }

    fn lowest_limit(&self, groups: &str) -> Option<usize> {
        let file = match self.version {
            Version::One => "memory.limit_in_bytes",
            Version::Two => "memory.max",
        };
        let own = self.own_group(groups)?.strip_prefix(&self.top_group).ok()?;
        // A group without a limit has no such file, or the word `max` in it.
        let limit = |group: &Path| fs::read_to_string(self.point.join(group).join(file)).ok()?.trim().parse().ok();
        own.ancestors().filter_map(limit).min()
    }
}

fn lists_memory(names: &str) -> bool {
    names.split(',').any(|name| name == "memory")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A folder that imitates a mounted hierarchy, in which some groups have a file with a limit.
    fn hierarchy(file: &str, limits: &[(&str, &str)]) -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        for (group, limit) in limits {
            fs::create_dir_all(folder.path().join(group)).unwrap();
            fs::write(folder.path().join(group).join(file), format!("{limit}\n")).unwrap();
        }
        folder
    }

    #[test]
    fn a_nested_group_has_the_lowest_limit_above_it() {
        let limits = [("job", "3000"), ("job/step", "max"), ("job/step/a", "5000"), ("job/b", "1000"), ("free", "max")];
        let folder = hierarchy("memory.max", &limits);
        let mounts = format!("30 24 0:26 / {} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate", folder.path().display());
        assert_eq!(lowest_limit("0::/job/step/a\n", &mounts), Some(3000));
        assert_eq!(lowest_limit("0::/job/b\n", &mounts), Some(1000));
        assert_eq!(lowest_limit("0::/free\n", &mounts), None);
    }

    #[test]
    fn version_one_has_a_hierarchy_for_memory() {
        let folder = hierarchy("memory.limit_in_bytes", &[("", "9223372036854771712"), ("a", "2000"), ("b", "1000")]);
        let point = folder.path().display();
        let mounts = format!(
            "37 36 0:33 / /nowhere rw - cgroup cgroup rw,cpu\n40 36 0:36 / {point} rw - cgroup cgroup rw,memory\n"
        );
        assert_eq!(lowest_limit("5:cpu:/b\n4:memory:/a\n0::/b\n", &mounts), Some(2000));
    }

    #[test]
    fn a_container_sees_only_its_part_of_the_hierarchy() {
        let folder = hierarchy("memory.max", &[("", "4000"), ("service", "2000")]);
        let mounts = format!(r"30 24 0:26 /pod\134x2d1 {} rw - cgroup2 cgroup2 rw", folder.path().display());
        assert_eq!(lowest_limit(r"0::/pod\x2d1", &mounts), Some(4000));
        assert_eq!(lowest_limit(r"0::/pod\x2d1/service", &mounts), Some(2000));
    }
}
