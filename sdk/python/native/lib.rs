//! `watchd._native`. Its types are in `watchd/_native.pyi`.

mod call;
mod handles;
mod rows;
mod values;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::call::{Call, Wakeups};
    #[pymodule_export]
    use crate::handles::{Client, Forwarder, Fresh, Group, Load, Stream, View};
    #[pymodule_export]
    use crate::rows::{Row, RowIterator, Rows};
}
