//! This process and those that started it, as far as Linux shows them. Other systems show nothing.

use std::fs;

/// A process on this host.
#[derive(Clone, Copy, Debug)]
pub struct Process(u32);

impl Process {
    /// The parent of this process, then its parent, and so on.
    pub fn ancestors() -> impl Iterator<Item = Self> {
        std::iter::successors(Self::parent_of("self"), |process| Self::parent_of(&process.0.to_string()))
    }

    fn parent_of(process: &str) -> Option<Self> {
        let status = fs::read(format!("/proc/{process}/status")).ok()?;
        let id = String::from_utf8_lossy(&status)
            .lines()
            .find_map(|line| line.strip_prefix("PPid:")?.trim().parse().ok())?;
        (id != 0).then_some(Self(id))
    }

    /// Whether it was started with an environment variable of this name.
    pub fn has_variable(self, name: &str) -> bool {
        let environment = fs::read(format!("/proc/{}/environ", self.0)).unwrap_or_default();
        let prefix = format!("{name}=");
        environment.split(|&byte| byte == 0).any(|entry| entry.starts_with(prefix.as_bytes()))
    }

    /// The cores in the affinity mask of its main thread.
    pub fn allowed_cores(self) -> Vec<usize> {
        affinity(self.0)
    }

    /// Whether it has called [`set_mark`] with this name.
    pub fn has_mark(self, name: &str) -> bool {
        let Ok(descriptors) = fs::read_dir(format!("/proc/{}/fd", self.0)) else { return false };
        let mark = format!("/memfd:{name} (deleted)");
        descriptors.flatten().any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target.as_os_str() == &*mark))
    }
}

/// Gives this process a mark that its descendants can see for as long as it lives.
///
/// An environment variable cannot be set safely once there are threads. The mark is an anonymous file that stays open.
pub fn set_mark(name: &str) {
    #[cfg(target_os = "linux")]
    std::mem::forget(rustix::fs::memfd_create(name, rustix::fs::MemfdFlags::CLOEXEC));
    #[cfg(not(target_os = "linux"))]
    let _ = name;
}

/// The cores in the affinity mask of the calling thread. There are none where the system does not say.
pub fn allowed_cores() -> Vec<usize> {
    affinity(0)
}

/// The mask of the thread with this id, or of the calling one for 0.
#[cfg(target_os = "linux")]
fn affinity(id: u32) -> Vec<usize> {
    use rustix::thread::{CpuSet, Pid, sched_getaffinity};

    let mask = sched_getaffinity(Pid::from_raw(id as i32)).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect()
}

#[cfg(not(target_os = "linux"))]
fn affinity(_id: u32) -> Vec<usize> {
    Vec::new()
}

/// Has `handler` called when the process exits. It says whether that worked.
#[cfg(not(target_family = "wasm"))]
pub fn at_exit(handler: extern "C" fn()) -> bool {
    unsafe extern "C" {
        fn atexit(handler: extern "C" fn()) -> std::ffi::c_int;
    }
    // SAFETY: every C library has this function, which only keeps the pointer.
    unsafe { atexit(handler) == 0 }
}
