//! What the launcher says of this process in environment variables. Reading them does not start MPI.

use once_cell::sync::Lazy;
use tilewright_runtime::process::{self, Process};

/// The variables that one kind of launcher sets.
struct Launcher {
    count: Option<&'static str>,
    index: &'static str,
    /// The number of processes on this host.
    local_count: Option<&'static str>,
    /// The number of hosts.
    hosts: Option<&'static str>,
}

/// Open MPI, MPICH and its relatives, Slurm, and any other with PMIx. `mpirun` comes first, since it often runs inside
/// a step of Slurm's and inherits that step's variables.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        count: Some("OMPI_COMM_WORLD_SIZE"),
        index: "OMPI_COMM_WORLD_RANK",
        local_count: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
        hosts: None,
    },
    Launcher { count: Some("PMI_SIZE"), index: "PMI_RANK", local_count: Some("MPI_LOCALNRANKS"), hosts: None },
    Launcher {
        count: Some("SLURM_STEP_NUM_TASKS"),
        index: "SLURM_PROCID",
        local_count: None,
        hosts: Some("SLURM_STEP_NUM_NODES"),
    },
    Launcher { count: None, index: "PMIX_RANK", local_count: None, hosts: None },
];

/// A job of several processes, or of an unknown number.
pub(super) struct Launch {
    /// The variable by which it was recognised.
    variable: &'static str,
    pub count: Option<usize>,
    pub index: Option<usize>,
    /// The number of its processes on this host.
    pub local_count: Option<usize>,
    /// How many cores the launcher had to give out on this host, or 0 if that is unknown.
    pub host_cores: usize,
    /// Whether this process is only the child of a replica, whose variables it has inherited.
    pub is_inherited: bool,
}

impl Launch {
    /// The job that this process was started in, if any.
    pub fn current() -> Option<&'static Self> {
        static CURRENT: Lazy<Option<Launch>> = Lazy::new(Launch::detect);
        CURRENT.as_ref()
    }

    fn detect() -> Option<Self> {
        let number = |name: &str| std::env::var(name).ok()?.trim().parse::<usize>().ok();
        let (launcher, variable) = LAUNCHERS.iter().find_map(|launcher| {
            let variable = launcher.count.unwrap_or(launcher.index);
            number(variable).map(|_| (launcher, variable))
        })?;
        let count = launcher.count.and_then(number);
        if count.is_some_and(|count| count <= 1) {
            return None;
        }
        let index = number(launcher.index).filter(|&index| count.is_none_or(|count| index < count));
        let even_share = || Some(count?.div_ceil(number(launcher.hosts?)?.max(1)));
        let local_count = launcher.local_count.and_then(number).or_else(even_share);

        // Every descendant of the launcher has the same variables. The first to use Tilewright is the replica: those
        // above it are wrappers, such as a shell or cargo, and those below it are its children.
        let mark = format!("tilewright-replica {variable} {index:?} {count:?}");
        let is_inherited = Process::ancestors().any(|ancestor| ancestor.has_mark(&mark));
        if !is_inherited {
            process::set_mark(&mark);
        }
        let launcher_process = Process::ancestors().find(|ancestor| !ancestor.has_variable(variable));
        let host_cores = launcher_process.map_or(0, |launcher| launcher.allowed_cores().len());
        Some(Self { variable, count, index, local_count, host_cores, is_inherited })
    }

    /// The message for a job whose processes cannot work together. `problem` follows "but".
    pub fn refusal(&self, problem: &str, remedy: &str) -> String {
        let variable = self.variable;
        let job = match self.count {
            Some(count) => format!("{count} processes"),
            None => "this process as part of a job".into(),
        };
        format!("the launcher started {job} ({variable}), but {problem}: {remedy}, or unset {variable} to run alone")
    }
}
