//! How the replicas on one host share its cores.

use once_cell::sync::OnceCell;
use tilewright_runtime::{machine, process};

use super::launch::Launch;

/// The cores that each other replica on this host may use. It is known once the replicas have connected.
pub(super) static NEIGHBOURS: OnceCell<Vec<Vec<usize>>> = OnceCell::new();

/// The calling thread's physical cores, divided among the replicas that may use them too.
///
/// This is not cached, since each thread has its own affinity mask and can change it.
pub(crate) fn own_cores() -> usize {
    let usable = machine::cores();
    let allowed = process::allowed_cores();
    let physical = machine::physical_cores();
    let Some(launch) = Launch::current() else { return physical };
    let sharers = match NEIGHBOURS.get() {
        Some(neighbours) => count_sharers(&allowed, usable, neighbours),
        None => estimate_sharers(allowed.len(), usable, launch.local_count.unwrap_or(1), launch.host_cores),
    };
    (usable / sharers.max(1)).min(physical).max(1)
}

/// A CPU quota that leaves fewer cores `usable` than the mask allows is shared by the whole host.
fn count_sharers(allowed: &[usize], usable: usize, neighbours: &[Vec<usize>]) -> usize {
    let has_quota = allowed.len() != usable;
    let competes = |other: &&Vec<usize>| has_quota || other.iter().any(|core| allowed.binary_search(core).is_ok());
    1 + neighbours.iter().filter(competes).count()
}

/// The same without the others' masks, for a launcher that spreads `replicas` evenly over `host_cores`.
fn estimate_sharers(allowed: usize, usable: usize, replicas: usize, host_cores: usize) -> usize {
    if allowed == usable { replicas.saturating_mul(allowed).div_ceil(host_cores.max(allowed)) } else { replicas }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_replicas_that_may_use_the_same_cores_share_them() {
        let neighbours = [vec![0, 1, 2, 3], vec![4, 5, 6, 7]];
        assert_eq!(count_sharers(&[0, 1, 2, 3], 4, &neighbours), 2);
        assert_eq!(count_sharers(&[8, 9], 2, &neighbours), 1);
        assert_eq!(count_sharers(&[8, 9], 1, &neighbours), 3, "under a quota");
    }

    #[test]
    fn the_estimate_follows_the_binding() {
        assert_eq!(estimate_sharers(16, 16, 4, 16), 4, "not bound");
        assert_eq!(estimate_sharers(8, 8, 4, 16), 2, "bound to one of two sockets");
        assert_eq!(estimate_sharers(2, 2, 4, 16), 1, "bound to cores of its own");
        assert_eq!(estimate_sharers(8, 6, 4, 16), 4, "under a quota");
        assert_eq!(estimate_sharers(8, 8, 4, 0), 4, "with an unknown launcher");
    }
}
