//! Live lengths, caches, and attention over long sequences.

mod attention;
mod cache;
mod live;
mod saved;
