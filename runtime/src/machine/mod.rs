//! What the process may use of the machine.

#[cfg(target_os = "linux")]
mod cgroup;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Mutex, PoisonError};

use once_cell::sync::Lazy;

/// The cores that the calling thread may use. The standard library honours its affinity mask and the cgroup's CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The cores that these logical CPUs belong to, where the system says. The hyperthreads of a core share its arithmetic,
/// which one thread keeps busy.
pub fn physical_cores(cpus: &[usize]) -> Option<usize> {
    count_cores(cpus, siblings)
}

/// The number of different cores that some logical CPUs belong to, if `core_of` can name each one's.
fn count_cores(cpus: &[usize], core_of: impl Fn(usize) -> Option<String>) -> Option<usize> {
    let cores: BTreeSet<String> = cpus.iter().map(|&cpu| core_of(cpu)).collect::<Option<_>>()?;
    Some(cores.len()).filter(|&count| count > 0)
}

/// The list of the hyperthreads that share a core with this one. Only Linux has the file.
fn siblings(cpu: usize) -> Option<String> {
    // A session is made in microseconds, so each file is read only once.
    static KNOWN: Mutex<BTreeMap<usize, Option<String>>> = Mutex::new(BTreeMap::new());
    let read =
        || std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner).entry(cpu).or_insert_with(read).clone()
}

/// The sizes of one core's first-level and second-level data caches, and of the third level that cores share. They are
/// common ones where the system does not say.
pub fn cache_bytes() -> [usize; 3] {
    static BYTES: Lazy<[usize; 3]> = Lazy::new(|| {
        let own = |level, common: usize| read_cache_bytes(level).map_or(common, |bytes| bytes.clamp(16 << 10, 4 << 20));
        [own(1, 32 << 10), own(2, 512 << 10), read_cache_bytes(3).unwrap_or(8 << 20)]
    });
    *BYTES
}

#[cfg(target_os = "linux")]
fn read_cache_bytes(level: u8) -> Option<usize> {
    let read = |index: usize, field: &str| {
        let text = std::fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{field}")).ok()?;
        Some(text.trim().to_string())
    };
    let mut caches = (0..).map_while(|index| Some((index, read(index, "level")?, read(index, "type")?)));
    let (index, ..) = caches.find(|(_, own, kind)| own.parse() == Ok(level) && kind != "Instruction")?;
    let kibibytes: usize = read(index, "size")?.strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1 << 10)
}

#[cfg(not(target_os = "linux"))]
fn read_cache_bytes(_level: u8) -> Option<usize> {
    None
}

/// The bytes of memory and swap, or a lower limit of the process: that of its cgroup or of one above it, or its
/// `ulimit -v` or `ulimit -d`. `None` where the system does not say.
pub fn memory_bytes() -> Option<usize> {
    read_memory_bytes()
}

#[cfg(target_os = "linux")]
fn read_memory_bytes() -> Option<usize> {
    use rustix::process::{Resource, getrlimit};

    // This reads several files, which is too slow to do for each allocation.
    static PHYSICAL: Lazy<usize> = Lazy::new(|| {
        let info = rustix::system::sysinfo();
        let installed = (info.totalram as usize + info.totalswap as usize).saturating_mul(info.mem_unit as usize);
        cgroup::memory_limit().map_or(installed, |limit| limit.min(installed))
    });
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    limits.into_iter().filter_map(|limit| usize::try_from(limit?).ok()).chain([*PHYSICAL]).min()
}

#[cfg(not(target_os = "linux"))]
fn read_memory_bytes() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hyperthreads_of_one_core_count_once() {
        let core_of = |cpu: usize| (cpu < 8).then(|| format!("{},{}", cpu % 4, cpu % 4 + 4));
        assert_eq!(count_cores(&[0, 1, 2, 3, 4, 5, 6, 7], core_of), Some(4));
        assert_eq!(count_cores(&[0, 1, 5], core_of), Some(2));
        assert_eq!(count_cores(&[0, 9], core_of), None);
        assert_eq!(count_cores(&[], core_of), None);
    }
}
