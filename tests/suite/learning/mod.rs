//! What training needs beyond layers and optimisers: collections of parameters, sparse updates, more losses and
//! operations, and control over the backward pass.

mod backward;
mod models;
mod operations;
mod parameters;
mod recorded;
mod saved;
mod sparse;
