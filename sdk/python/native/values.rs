//! Results, rows and errors as Python's objects.

use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyException;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBytes, PyDict, PyList};
use watchd_binding::{Failure, Kind, Typed, Value};

use crate::handles::{Client, Group, Load, View};
use crate::rows::{Row, Rows};

type Object<'py> = PyResult<Bound<'py, PyAny>>;

pub trait OrRaise<T> {
    fn or_raise(self) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Failure> {
    fn or_raise(self) -> PyResult<T> {
        self.map_err(|failure| Python::attach(|py| exception(py, failure)))
    }
}

fn exception(py: Python<'_>, failure: Failure) -> PyErr {
    let make = || {
        let class = py.import("watchd.errors")?.getattr(failure.kind)?;
        match failure.owner {
            Some(owner) => class.call1((failure.message, owner)),
            None => class.call1((failure.message,)),
        }
    };
    make().map_or_else(|error| error, PyErr::from_value)
}

pub fn to_python(py: Python<'_>, value: Value) -> Object<'_> {
    match value {
        Value::Null => Ok(py.None().into_bound(py)),
        Value::Integer(number) | Value::Wide(number) => number.into_bound_py_any(py),
        Value::Text(text) => text.into_bound_py_any(py),
        Value::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Value::List(items) => {
            let items = items.into_iter().map(|item| to_python(py, item));
            Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
        Value::Record(fields) => {
            let record = PyDict::new(py);
            for (name, value) in fields {
                record.set_item(name, to_python(py, value)?)?;
            }
            Ok(record.into_any())
        }
        Value::Row(row) => Row(row).into_bound_py_any(py),
        Value::Rows(rows) => Rows(rows).into_bound_py_any(py),
        Value::Client(client) => Client(client).into_bound_py_any(py),
        Value::View(view) => View(view).into_bound_py_any(py),
        Value::Group(group) => Group(group).into_bound_py_any(py),
        Value::Load(load) => Load(load).into_bound_py_any(py),
    }
}

/// The row as a dict, or what `decode` makes of that.
pub fn row_to_python<'py>(
    py: Python<'py>,
    row: &watchd_binding::Row,
    decode: Option<&Bound<'py, PyAny>>,
) -> Object<'py> {
    let misfit = |place: &str, cause: PyErr| {
        if !cause.is_instance_of::<PyException>(py) {
            return cause;
        }
        let key = row.key().join(", ");
        let message = format!("cannot decode the row with key ({key}): {place}{cause}");
        let error = exception(py, Failure::new("BadRow", message));
        error.set_cause(py, Some(cause));
        error
    };
    let columns = PyDict::new(py);
    for (column, value) in row.typed() {
        let in_column = |cause| misfit(&format!("column {:?}: ", column.name), cause);
        columns.set_item(&column.name, cell(py, value).map_err(in_column)?)?;
    }
    match decode {
        Some(decode) => decode.call1((columns,)).map_err(|cause| misfit("", cause)),
        None => Ok(columns.into_any()),
    }
}

fn cell<'py>(py: Python<'py>, value: Typed<'_>) -> Object<'py> {
    static PARSERS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    match value {
        Typed::Null => Ok(py.None().into_bound(py)),
        Typed::Bool(value) => value.into_bound_py_any(py),
        Typed::Integer(value) => value.into_bound_py_any(py),
        Typed::Float(value) => value.into_bound_py_any(py),
        Typed::Bytes(bytes) => Ok(PyBytes::new(py, &bytes).into_any()),
        Typed::Text(Kind::Unspecified | Kind::PaddedText, text) => text.into_bound_py_any(py),
        Typed::Text(kind, text) => {
            let parsers = PARSERS.import(py, "watchd._values", "PARSERS")?;
            parsers.as_any().get_item(kind.as_str_name())?.call1((text,))
        }
        Typed::Array(items) => {
            let items = items.into_iter().map(|item| cell(py, item));
            Ok(PyList::new(py, items.collect::<PyResult<Vec<_>>>()?)?.into_any())
        }
    }
}
