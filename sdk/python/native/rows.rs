//! Rows, which become Python's objects only when they are read.

use pyo3::prelude::*;
use pyo3::types::PyInt;

use crate::values::{OrRaise, row_to_python};

type Decode<'py> = Option<Bound<'py, PyAny>>;

fn decode_all<'a, 'py>(
    py: Python<'py>,
    rows: impl Iterator<Item = &'a watchd_binding::Row>,
    decode: Decode<'py>,
) -> PyResult<Vec<Bound<'py, PyAny>>> {
    rows.map(|row| row_to_python(py, row, decode.as_ref())).collect()
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Row(pub watchd_binding::Row);

#[pymethods]
impl Row {
    fn decode<'py>(&self, py: Python<'py>, decode: Decode<'py>) -> PyResult<Bound<'py, PyAny>> {
        row_to_python(py, &self.0, decode.as_ref())
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Rows(pub watchd_binding::Rows);

#[pymethods]
impl Rows {
    /// A key of one column may be a plain `int`, which costs less to pass.
    fn get<'py>(
        &self,
        py: Python<'py>,
        key: Bound<'py, PyAny>,
        decode: Decode<'py>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let key = match key.cast::<PyInt>() {
            Ok(number) => vec![number.extract::<i64>()?.to_string()],
            Err(_) => key.extract()?,
        };
        self.0.get(key).or_raise()?.map(|row| row_to_python(py, row, decode.as_ref())).transpose()
    }

    fn find<'py>(
        &self,
        py: Python<'py>,
        column: &str,
        value: &str,
        decode: Decode<'py>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        decode_all(py, self.0.find(column, value).or_raise()?, decode)
    }

    fn prefixed<'py>(
        &self,
        py: Python<'py>,
        prefix: Vec<String>,
        decode: Decode<'py>,
    ) -> PyResult<Vec<Bound<'py, PyAny>>> {
        decode_all(py, self.0.prefixed(prefix).or_raise()?, decode)
    }

    fn __iter__(&self) -> RowIterator {
        RowIterator(Vec::from_iter(self.0.iter().cloned()).into_iter())
    }

    fn __len__(&self) -> usize {
        self.0.iter().count()
    }
}

#[pyclass(module = "watchd._native")]
pub struct RowIterator(std::vec::IntoIter<watchd_binding::Row>);

#[pymethods]
impl RowIterator {
    fn __iter__(this: Bound<'_, Self>) -> Bound<'_, Self> {
        this
    }

    fn __next__(&mut self) -> Option<Row> {
        self.0.next().map(Row)
    }
}
