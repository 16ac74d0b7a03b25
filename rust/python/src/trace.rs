//! Reading a trace for `dlpool replay` and `dlpool report`, with the GIL released.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use dlpool_trace::{Error, Question, Watch};
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// How long work goes on without a look at signals.
const SLICE: Duration = Duration::from_millis(30);

/// A trace that has been read and checked. Each `progress` is called with the share that is done.
#[pyclass(module = "dlpool._core", frozen)]
pub struct Trace(dlpool_trace::Trace);

#[pymethods]
impl Trace {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, progress: Py<PyAny>) -> PyResult<Self> {
        watched(py, progress, |watch| dlpool_trace::Trace::read(&path, watch)).map(Self)
    }

    /// The outcome of a replay, as JSON.
    fn replay(
        &self,
        py: Python<'_>,
        limit: Option<usize>,
        paging: Option<bool>,
        exact: bool,
        progress: Py<PyAny>,
    ) -> PyResult<String> {
        watched(py, progress, |watch| self.0.replay(Question { limit, paging, exact }, watch))
    }

    /// The data of the report's page, as JSON with no "<".
    fn summary(&self, py: Python<'_>, progress: Py<PyAny>) -> PyResult<String> {
        watched(py, progress, |watch| self.0.summary(watch))
    }
}

fn watched<T: Send>(
    py: Python<'_>,
    progress: Py<PyAny>,
    work: impl FnOnce(Watch) -> Result<T, Error> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| {
        let last = Cell::new(Instant::now());
        work(&|done| {
            if last.get().elapsed() >= SLICE {
                Python::attach(|py| {
                    py.check_signals().and_then(|()| progress.call1(py, (done,)).map(drop))
                })?;
                last.set(Instant::now());
            }
            Ok(())
        })
    });
    outcome.map_err(|error| match error {
        Error::Io(error) => error.into(),
        bad => PyValueError::new_err(bad.to_string()),
    })
}
