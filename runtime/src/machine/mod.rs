//! What the process may use of the machine.

#[cfg(target_os = "linux")]
mod cgroup;

use once_cell::sync::Lazy;

/// The cores that the calling thread may use. The standard library honours its affinity mask and the cgroup's CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The sizes of one core's first-level and second-level data caches, or common ones where the system does not say.
pub fn cache_bytes() -> [usize; 2] {
    static BYTES: Lazy<[usize; 2]> =
        Lazy::new(|| [read_cache_bytes(1).unwrap_or(32 << 10), read_cache_bytes(2).unwrap_or(512 << 10)]);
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
    Some(kibibytes.clamp(16, 4096) << 10)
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
