//! Windows lists the cores and caches of the process's processor group, which has at most 64 logical CPUs.

use std::num::NonZeroUsize;
use std::ptr;

use once_cell::sync::Lazy;
use windows_sys::Win32::System::JobObjects::{
    JOB_OBJECT_LIMIT_JOB_MEMORY, JOB_OBJECT_LIMIT_PROCESS_MEMORY, JOBOBJECT_EXTENDED_LIMIT_INFORMATION,
    JobObjectExtendedLimitInformation, QueryInformationJobObject,
};
use windows_sys::Win32::System::SystemInformation::{
    CacheInstruction, GetLogicalProcessorInformation, GlobalMemoryStatusEx, MEMORYSTATUSEX, RelationCache,
    RelationProcessorCore, SYSTEM_LOGICAL_PROCESSOR_INFORMATION,
};
use windows_sys::Win32::System::Threading::{GetCurrentProcess, GetProcessAffinityMask};

type Part = SYSTEM_LOGICAL_PROCESSOR_INFORMATION;

/// The cores, caches and packages, each with the mask of its logical CPUs.
static PARTS: Lazy<Vec<Part>> = Lazy::new(|| {
    /// Each of 64 cores has a few caches.
    const ROOM: usize = 1024;
    let mut parts = vec![Part::default(); ROOM];
    let mut bytes = size_of_val(&parts[..]) as u32;
    // SAFETY: the call writes at most so many bytes of plain numbers.
    let has_succeeded = unsafe { GetLogicalProcessorInformation(parts.as_mut_ptr(), &mut bytes) } != 0;
    parts.truncate(if has_succeeded { bytes as usize / size_of::<Part>() } else { 0 });
    parts
});

/// Those in the process's affinity mask.
pub fn physical_cores() -> Option<NonZeroUsize> {
    let mut allowed = 0;
    let mut all = 0;
    // SAFETY: the handle is the process's own, and the call writes only the two masks.
    unsafe { GetProcessAffinityMask(GetCurrentProcess(), &mut allowed, &mut all) };
    let cores = PARTS.iter().filter(|part| part.Relationship == RelationProcessorCore);
    // The mask is empty if the call has failed, or if the process spans several groups.
    NonZeroUsize::new(cores.filter(|core| core.ProcessorMask & allowed != 0).count())
}

pub fn cache_bytes(level: u8) -> Option<usize> {
    let caches = PARTS.iter().filter(|part| part.Relationship == RelationCache);
    // SAFETY: this is the field that the system fills for a cache.
    let mut caches = caches.map(|part| unsafe { part.Anonymous.Cache });
    caches.find(|cache| cache.Level == level && cache.Type != CacheInstruction).map(|cache| cache.Size as usize)
}

pub fn memory_bytes() -> Option<usize> {
    static BYTES: Lazy<Option<usize>> = Lazy::new(|| commit_limit().into_iter().chain(job_limit()).min());
    *BYTES
}

/// Memory and page files together.
fn commit_limit() -> Option<usize> {
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure has its size, and holds plain numbers.
    let has_succeeded = unsafe { GlobalMemoryStatusEx(&mut status) } != 0;
    has_succeeded.then(|| status.ullTotalPageFile.min(status.ullTotalVirtual) as usize)
}

/// Containers limit memory through the job that the process is in.
fn job_limit() -> Option<usize> {
    let mut job = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
    let bytes = size_of_val(&job) as u32;
    let class = JobObjectExtendedLimitInformation;
    // SAFETY: the structure is the one of this class. A null handle means the process's job, and without one it stays zero.
    unsafe { QueryInformationJobObject(ptr::null_mut(), class, (&raw mut job).cast(), bytes, ptr::null_mut()) };
    let limits =
        [(JOB_OBJECT_LIMIT_PROCESS_MEMORY, job.ProcessMemoryLimit), (JOB_OBJECT_LIMIT_JOB_MEMORY, job.JobMemoryLimit)];
    let flags = job.BasicLimitInformation.LimitFlags;
    limits.into_iter().filter(|(flag, _)| flags & flag != 0).map(|(_, bytes)| bytes).min()
}
