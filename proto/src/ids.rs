//! Numbers that must not be mixed up with one another.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! counter_ids {
    ($($(#[$doc:meta])* $name:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(#[doc = "The number itself."] pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

counter_ids! {
    /// A range's fencing token. It rises with every change of owner, and is never reused.
    ///
    /// ```
    /// # use watchd_proto::Epoch;
    /// let highest_seen = Epoch(8);
/// let of_this_write = Epoch(7);
    /// assert!(of_this_write < highest_seen); // so refuse it
    /// assert_eq!(highest_seen.0, 8); // the number to store
    /// ```
    Epoch;
    /// One unbroken WAL lineage as seen by one cluster. Never reused.
    History;
    /// One seeding of a table. A change that consumers cannot follow gives the table a new id.
    TableId;
    /// A range with fixed bounds.
    RangeId;
    /// One lease holder, from its start until its lease ends.
    SessionId;
}

/// The source of every id, epoch and revision. It holds the last one drawn.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Counter(pub u64);

impl Counter {
    pub fn draw(&mut self) -> u64 {
        self.0 += 1;
        self.0
    }
}
