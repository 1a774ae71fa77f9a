//! The loop on fakes: threads for ranks, one number for a model.

mod fakes;
mod invariance;
mod loop_rules;
mod resuming;
mod rig;
mod traces;
