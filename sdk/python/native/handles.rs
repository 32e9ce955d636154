//! The binding's handles as Python's classes.

use pyo3::prelude::*;

use crate::call::Call;
use crate::values::{OrRaise, to_python};

#[pyclass(frozen, module = "watchd._native")]
pub struct Fresh(watchd_binding::Fresh);

#[pymethods]
impl Fresh {
    #[staticmethod]
    fn _parse(text: &str) -> PyResult<Self> {
        watchd_binding::parse_fresh(text).map(Self).or_raise()
    }

    #[staticmethod]
    fn _within(seconds: f64) -> PyResult<Self> {
        watchd_binding::within(seconds).map(Self).or_raise()
    }

    fn __repr__(&self) -> String {
        format!("<Fresh {:?}>", self.0)
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Client(pub watchd_binding::Client);

#[pymethods]
impl Client {
    #[staticmethod]
    fn connect(options: &str) -> PyResult<Call> {
        Call::of(watchd_binding::Client::connect(options))
    }

    fn barrier(&self) -> PyResult<Call> {
        Call::of(self.0.barrier())
    }

    fn view(&self, tables: &str) -> PyResult<Call> {
        Call::of(self.0.view(tables))
    }

    fn group(&self, options: &str) -> PyResult<Call> {
        Call::of(self.0.group(options))
    }

    fn watch(&self, options: &str) -> PyResult<Stream> {
        self.0.watch(options).map(Stream).or_raise()
    }

    fn metrics(&self) -> PyResult<String> {
        self.0.metrics().or_raise()
    }

    fn close(&self) {
        self.0.close();
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct View(pub watchd_binding::View);

#[pymethods]
impl View {
    fn read(&self, fresh: &Fresh) -> PyResult<Call> {
        Call::of(self.0.read(fresh.0))
    }

    fn is_at(&self, version: &str, fresh: &Fresh) -> PyResult<bool> {
        self.0.is_at(version, fresh.0).or_raise()
    }

    fn changed(&self, version: &str) -> PyResult<Call> {
        Call::of(self.0.changed(version))
    }

    fn close(&self) {
        self.0.close();
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Group(pub watchd_binding::Group);

#[pymethods]
impl Group {
    fn take_loads(&self) -> Option<Stream> {
        self.0.take_loads().map(Stream)
    }

    fn read(&self, key: Vec<String>, fresh: &Fresh) -> PyResult<Call> {
        Call::of(self.0.read(key, fresh.0))
    }

    fn serves(&self, key: Vec<String>, epoch: u64) -> PyResult<bool> {
        self.0.serves(key, epoch).or_raise()
    }

    fn is_ready(&self) -> PyResult<bool> {
        self.0.is_ready().or_raise()
    }

    fn ready(&self) -> PyResult<Call> {
        Call::of(self.0.ready())
    }

    fn ranges<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        to_python(py, self.0.ranges().or_raise()?)
    }

    fn changes(&self) -> PyResult<Stream> {
        self.0.changes().map(Stream).or_raise()
    }

    fn forwarder(&self, options: &str) -> PyResult<Forwarder> {
        self.0.forwarder(options).map(Forwarder).or_raise()
    }

    fn leave(&self) -> PyResult<Call> {
        Call::of(self.0.leave())
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Stream(watchd_binding::Stream);

#[pymethods]
impl Stream {
    fn next(&self) -> PyResult<Call> {
        Call::of(self.0.next())
    }

    fn close(&self) {
        self.0.close();
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Load(pub watchd_binding::Load);

#[pymethods]
impl Load {
    fn key(&self) -> Vec<String> {
        self.0.key.clone()
    }

    fn resolve(&self, value: &[u8], snapshot: String) {
        self.0.resolve(value, snapshot);
    }

    fn reject(&self, message: String) {
        self.0.reject(message);
    }
}

#[pyclass(frozen, module = "watchd._native")]
pub struct Forwarder(watchd_binding::Forwarder);

#[pymethods]
impl Forwarder {
    fn deliver(&self, head: &str, body: &[u8]) -> PyResult<Stream> {
        self.0.deliver(head, body.to_vec()).map(Stream).or_raise()
    }
}
