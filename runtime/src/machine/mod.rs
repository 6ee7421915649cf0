//! What the process may use of the machine. Each operating system has a file that answers the same three questions.

#[cfg(target_os = "linux")]
mod cgroup;
#[cfg_attr(target_os = "linux", path = "linux.rs")]
#[cfg_attr(target_vendor = "apple", path = "apple.rs")]
#[cfg_attr(windows, path = "windows.rs")]
#[cfg_attr(not(any(target_os = "linux", target_vendor = "apple", windows)), path = "other.rs")]
mod system;

use once_cell::sync::Lazy;

/// The cores that the calling thread may use. On Linux, the standard library honours its affinity mask and the cgroup's
/// CPU quota.
pub fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// As [`cores`], where the hyperthreads of a core count once. They share its arithmetic, which one thread keeps busy.
pub fn physical_cores() -> usize {
    system::physical_cores().map_or(usize::MAX, usize::from).min(cores())
}

/// The sizes of one core's first-level and second-level data caches, and of the third level that cores share. They are
/// common ones where the system does not say.
pub fn cache_bytes() -> [usize; 3] {
    static BYTES: Lazy<[usize; 3]> = Lazy::new(|| {
        let own =
            |level, common: usize| system::cache_bytes(level).map_or(common, |bytes| bytes.clamp(16 << 10, 4 << 20));
        [own(1, 32 << 10), own(2, 512 << 10), system::cache_bytes(3).unwrap_or(8 << 20)]
    });
    *BYTES
}

/// The bytes of memory and swap, or a lower limit of the process. On Linux, that is the limit of its cgroup or of one
/// above it, or its `ulimit -v` or `ulimit -d`. On Windows it is that of its job. `None` where the system does not say.
pub fn memory_bytes() -> Option<usize> {
    system::memory_bytes()
}

#[cfg(all(test, any(target_os = "linux", target_vendor = "apple", windows)))]
mod tests {
    use super::*;

    #[test]
    fn the_system_gives_its_cores_and_its_memory() {
        assert!(system::physical_cores().is_some_and(|count| count.get() <= cores().max(1024)));
        assert!(memory_bytes().is_some_and(|bytes| bytes >= 64 << 20));
    }

    // Linux on Arm often does not know them.
    #[cfg(any(windows, target_vendor = "apple"))]
    #[test]
    fn the_system_gives_its_caches() {
        let [first, second] = [1, 2].map(|level| system::cache_bytes(level).unwrap());
        assert!(16 << 10 <= first && first < second, "{first} and {second} bytes");
    }
}
