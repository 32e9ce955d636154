//! `Debug` for handles, so that an application can derive it for what holds them. They show only
//! their names: some hold a token, and others whole tables.

use std::fmt::{Debug, Formatter, Result};

use crate::sink::SinkBuilder;
#[cfg(feature = "testing")]
use crate::testing::{Source, Transaction};
use crate::{Client, Group, GroupBuilder, Options, RangeChanges, Router, Scan, View, Watch};
#[cfg(feature = "tower")]
use crate::{Forward, ForwardLayer};

macro_rules! opaque {
    ($($name:ident $(<$parameter:ident>)?),*) => {$(
        impl $(<$parameter>)? Debug for $name $(<$parameter>)? {
            fn fmt(&self, f: &mut Formatter<'_>) -> Result {
                f.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}

opaque! { Client, Options, Router, Scan, SinkBuilder, Watch }
opaque! { Group<V>, GroupBuilder<V>, RangeChanges<V>, View<S> }
#[cfg(feature = "tower")]
opaque! { Forward<S>, ForwardLayer }
#[cfg(feature = "testing")]
opaque! { Source, Transaction }
