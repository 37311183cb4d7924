//! Tests of the queue on in-memory disks, which need no mount and can crash at any step.

mod crashes;
mod endings;
mod machines;
mod model;
mod months;
mod plan_model;
mod plans;
mod races;
mod rig;
mod rules;
mod scenario;
mod transport;
