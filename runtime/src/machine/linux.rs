//! Linux describes the CPU in `/sys`.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::num::NonZeroUsize;
use std::sync::{Mutex, PoisonError};

use once_cell::sync::Lazy;
use rustix::process::{Resource, getrlimit};

use super::cgroup;
use crate::process;

/// Those in the calling thread's affinity mask.
pub fn physical_cores() -> Option<NonZeroUsize> {
    count_cores(&process::allowed_cores(), siblings)
}

/// The number of different cores that some logical CPUs belong to, if `core_of` can name each one's.
fn count_cores(cpus: &[usize], core_of: impl Fn(usize) -> Option<String>) -> Option<NonZeroUsize> {
    let cores: BTreeSet<String> = cpus.iter().map(|&cpu| core_of(cpu)).collect::<Option<_>>()?;
    NonZeroUsize::new(cores.len())
}

/// The list of the hyperthreads that share a core with this one.
fn siblings(cpu: usize) -> Option<String> {
    // A session is made in microseconds, so each file is read only once.
    static KNOWN: Mutex<BTreeMap<usize, Option<String>>> = Mutex::new(BTreeMap::new());
    let read = || fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")).ok();
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner).entry(cpu).or_insert_with(read).clone()
}

pub fn cache_bytes(level: u8) -> Option<usize> {
    let read = |index: usize, field: &str| {
        let text = fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/{field}")).ok()?;
        Some(text.trim().to_string())
    };
    let mut caches = (0..).map_while(|index| Some((index, read(index, "level")?, read(index, "type")?)));
    let (index, ..) = caches.find(|(_, own, kind)| own.parse() == Ok(level) && kind != "Instruction")?;
    let kibibytes: usize = read(index, "size")?.strip_suffix('K')?.parse().ok()?;
    kibibytes.checked_mul(1 << 10)
}

pub fn memory_bytes() -> Option<usize> {
    // This reads several files, which is too slow to do for each allocation.
    static PHYSICAL: Lazy<usize> = Lazy::new(|| {
        let info = rustix::system::sysinfo();
        let installed = (info.totalram as usize + info.totalswap as usize).saturating_mul(info.mem_unit as usize);
        cgroup::memory_limit().map_or(installed, |limit| limit.min(installed))
    });
    let limits = [Resource::As, Resource::Data].map(|resource| getrlimit(resource).current);
    limits.into_iter().filter_map(|limit| usize::try_from(limit?).ok()).chain([*PHYSICAL]).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hyperthreads_of_one_core_count_once() {
        let core_of = |cpu: usize| (cpu < 8).then(|| format!("{},{}", cpu % 4, cpu % 4 + 4));
        assert_eq!(count_cores(&[0, 1, 2, 3, 4, 5, 6, 7], core_of), NonZeroUsize::new(4));
        assert_eq!(count_cores(&[0, 1, 5], core_of), NonZeroUsize::new(2));
        assert_eq!(count_cores(&[0, 9], core_of), None);
        assert_eq!(count_cores(&[], core_of), None);
    }
}
