//! Nodes that each run the real `Reader` and `Feed`, on the source in memory and the coordinators' real
//! `State`. Nodes lag, crash and are cut off, and the source has DDL, restarts, loses its slot and is restored.

mod driver;
mod event;
mod follower;
mod node;
mod world;

pub use self::world::simulate;
