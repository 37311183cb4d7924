//! The queue on disks in memory: no kernel, no mount, and any crash that we like.

mod crashes;
mod model;
mod rig;
mod rules;
mod scenarios;
