//! The flags that commands share.

use std::{num::NonZeroUsize, path::PathBuf};

use clap::Args;
use tilewright::{Options, Profile, Session};

use crate::data::{FloatType, Tensors};
use crate::failure::Outcome;
use crate::{files, raw::Raw};

#[derive(Args, Debug)]
pub struct RuntimeFlags {
    /// Worker threads [default: TILEWRIGHT_THREADS, or every physical core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Print where the time goes, by kind of operation and by source, and why data are copied
    #[arg(long)]
    profile: bool,
    /// Write the profile as text, as an HTML page and as a Perfetto trace to this folder
    #[arg(long, value_name = "PATH")]
    profile_dir: Option<PathBuf>,
    /// Time it, with no validation; the last line is {"median_ms": …}
    #[arg(long)]
    pub bench: bool,
}

impl RuntimeFlags {
    pub fn options(&self, tiles: Option<usize>) -> Options {
        let options = Options::new().profile(self.is_profiled());
        let options = match self.threads {
            Some(threads) => options.threads(threads.get()),
            None => options,
        };
        match tiles {
            Some(tiles) => options.tiles(tiles),
            None => options,
        }
    }

    pub fn report_profile(&self, session: &Session) -> Outcome {
        if self.is_profiled() { self.report_profiles(&[session.profile()?]) } else { Ok(()) }
    }

    /// Of several plans, each gets a heading and a folder of its own.
    pub fn report_profiles(&self, profiles: &[Profile]) -> Outcome {
        for (number, profile) in (1..).zip(profiles) {
            if self.profile && profiles.len() > 1 {
                say!("Plan {number} of {}", profiles.len());
            }
            if self.profile {
                say!("{profile}");
            }
            let Some(folder) = &self.profile_dir else { continue };
            let folder = if profiles.len() > 1 { folder.join(format!("plan-{number}")) } else { folder.clone() };
            profile.save(&folder)?;
            let texts = [("phases.txt", profile.phases()), ("memory.txt", format!("{}\n", profile.memory()))];
            texts.into_iter().try_for_each(|(name, text)| files::write_bytes(&folder.join(name), text.as_bytes()))?;
        }
        Ok(())
    }

    fn is_profiled(&self) -> bool {
        self.profile || self.profile_dir.is_some()
    }
}

/// The flag of `run` and `compile` that keeps convolutions direct.
#[derive(Args, Debug)]
pub struct WinogradFlag {
    /// Do not use Winograd's methods for convolutions, which are faster but round a little more
    #[arg(long)]
    no_winograd: bool,
}

impl WinogradFlag {
    /// Without the flag, a saved program keeps its own choice.
    pub fn apply(&self, options: Options) -> Options {
        if self.no_winograd { options.winograd(false) } else { options }
    }
}

/// Those of `conv-layer` and `gru-layer`.
#[derive(Args, Debug)]
pub struct LayerFlags {
    /// Tiles, times --ipus [default: 8 for each thread]
    #[arg(long)]
    tiles_per_ipu: Option<NonZeroUsize>,
    /// A factor of the number of tiles
    #[arg(long, default_value = "1")]
    ipus: NonZeroUsize,
    /// A memory limit for each tile
    #[arg(long)]
    pub bytes_per_tile: Option<usize>,
    /// Build but do not run
    #[arg(long)]
    pub compile_only: bool,
    /// Run without loading or checking data
    #[arg(long)]
    pub ignore_data: bool,
    /// Write all operands and results as F32 safetensors
    #[arg(long, value_name = "PATH")]
    pub save_tensors: Option<PathBuf>,
    #[command(flatten)]
    pub runtime: RuntimeFlags,
}

impl LayerFlags {
    pub fn options(&self, is_timed: bool) -> Outcome<Options> {
        let options = self.runtime.options(self.tiles_per_ipu.map(usize::from));
        let options = if is_timed { options.profile(true) } else { options };
        let options = options.clone().tiles(options.tile_count()?.saturating_mul(self.ipus.get()));
        Ok(match self.bytes_per_tile {
            Some(bytes) => options.bytes_per_tile(bytes),
            None => options,
        })
    }

    pub fn save(&self, tensors: &Tensors) -> Outcome {
        let all =
            || tensors.iter().map(|(name, array)| (*name, Raw::of_floats(array, FloatType::Float))).collect::<Vec<_>>();
        self.save_tensors.iter().try_for_each(|path| files::write(path, &all()))
    }
}

pub fn note_ignored(flag: &str) {
    eprintln!("note: --{flag} is about IPUs, so it is ignored");
}
