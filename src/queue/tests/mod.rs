//! The queue on disks in memory: no kernel, no mount, and any crash that we like.

mod crashes;
mod endings;
mod machines;
mod model;
mod months;
mod rig;
mod rules;
mod scenario;
mod transport;
