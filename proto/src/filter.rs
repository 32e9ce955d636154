//! Conditions and columns as a caller names them.

use prost::Message;
use xxhash_rust::xxh3::xxh3_64;

use crate::{KeyError, pb};

const CONDITIONS_MAX: usize = 32;
/// In all of one table's conditions.
const VALUES_MAX: usize = 1000;
const BYTES_MAX: usize = 128 << 10;

impl pb::Filter {
    /// `None` if it leaves nothing out.
    pub fn or_none(&self) -> Option<&Self> {
        (*self != Self::default()).then_some(self)
    }

    /// Lets a column have these values too. The order of the calls makes no difference.
    pub fn allow(&mut self, column: &str, values: impl IntoIterator<Item = Option<String>>) {
        let found = self
            .conditions
            .binary_search_by(|it| (it.range.is_some(), &*it.column).cmp(&(false, column)));
        let new = pb::Condition { column: column.to_owned(), ..Default::default() };
        let at = found.unwrap_or_else(|at| {
            self.conditions.insert(at, new);
            at
        });
        let condition = &mut self.conditions[at];
        for value in values {
            condition.null |= value.is_none();
            condition.values.extend(value);
        }
        condition.values.sort();
        condition.values.dedup();
    }

    /// Adds to the columns that are shown. Their order makes no difference.
    pub fn show(&mut self, columns: impl IntoIterator<Item = String>) {
        self.columns.extend(columns);
        self.columns.sort();
        self.columns.dedup();
    }

    /// The columns of the conditions that list their values.
    pub fn listed_columns(&self) -> impl Iterator<Item = &str> {
        self.conditions.iter().filter(|it| it.range.is_none()).map(|it| &*it.column)
    }

    /// Stands for it in cursors, so it must not change. Zero if it leaves nothing out.
    pub fn digest(&self) -> u64 {
        self.or_none().map_or(0, |filter| xxh3_64(&filter.encode_to_vec()).max(1))
    }

    pub(crate) fn check_size(&self) -> Result<(), KeyError> {
        let values: usize = self.conditions.iter().map(|it| it.values.len()).sum();
        let fits = self.conditions.len() <= CONDITIONS_MAX
            && values <= VALUES_MAX
            && self.encoded_len() <= BYTES_MAX;
        fits.then_some(()).ok_or_else(|| {
            KeyError(format!(
                "a table takes conditions on at most {CONDITIONS_MAX} columns, with {VALUES_MAX} \
                 values and {} KiB in all: ask in several parts",
                BYTES_MAX >> 10
            ))
        })
    }
}
