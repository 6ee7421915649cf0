//! The flags that every command has.

use std::num::NonZeroUsize;

use clap::Args;
use tilewright::Options;

#[derive(Args, Debug)]
pub struct RuntimeFlags {
    /// Worker threads [default: TILEWRIGHT_THREADS, or every core]
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Print the time in compute, exchange and waiting for each step
    #[arg(long)]
    pub profile: bool,
    /// Time the layer instead of validating it; the last line is {"median_ms": …}
    #[arg(long)]
    pub bench: bool,
}

impl RuntimeFlags {
    pub fn options(&self, tiles: Option<usize>) -> Options {
        let options = Options::new().profile(self.profile);
        let options = self.threads.into_iter().fold(options, |options, threads| options.threads(threads.get()));
        tiles.into_iter().fold(options, Options::tiles)
    }
}
