//! A source with standbys: finding its primary, and being ready for the next one.

mod outlook;
mod primary;
mod slot_copy;
mod standby;
mod timeline;
mod watch;

pub use self::outlook::assess;
pub use self::standby::{PrimaryState, StandbyState, is_in_recovery};
pub use self::timeline::{Kinship, followed_run, identify};
pub use self::watch::StandbyWatch;
