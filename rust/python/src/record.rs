//! The native half of `dlpool.record`.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender, TrySendError};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{mem, process};

use dlpool_core::{Change, Observer, Op, without_signals};
use dlpool_hooks::clients;
use flate2::Compression;
use flate2::write::GzEncoder;
use pyo3::prelude::*;

const COLUMNS: [&str; 10] =
    ["op", "id", "bytes", "stream", "time", "device", "pool", "tag", "library", "site"];
/// Pools wait when this many changes have not been written.
const BACKLOG: usize = 1 << 14;
/// A killed process loses the changes of about this long.
const FLUSH_EVERY: Duration = Duration::from_millis(50);
const LONGEST_TEXT: usize = 4096;

/// A change and its time, or the end.
type Message = (Option<Change>, Duration);

struct Sender {
    changes: SyncSender<Message>,
    writer: Thread,
    start: Instant,
}

impl Sender {
    /// The writer sleeps between flushes, so that a change usually costs no system call.
    fn send(&self, message: Message) {
        if let Err(TrySendError::Full(message)) = self.changes.try_send(message) {
            self.writer.unpark();
            let _ = self.changes.send(message);
        }
    }
}

impl Observer for Sender {
    fn observe(&self, change: Change) {
        let time = if change.is_earlier { Duration::ZERO } else { self.start.elapsed() };
        self.send((Some(change), time));
    }
}

/// Cuts a user's text to length, and keeps a spreadsheet from taking it for a formula.
fn cell(text: Option<&str>) -> String {
    let text = text.unwrap_or_default();
    let guard = if text.starts_with(['=', '+', '-', '@', '\'', '\t', '\r']) { "'" } else { "" };
    [guard, &text[..text.floor_char_boundary(LONGEST_TEXT)]].concat()
}

fn write_rows(rows: &mut csv::Writer<impl Write>, changes: &Receiver<Message>) -> csv::Result<()> {
    let mut latest = Duration::ZERO;
    loop {
        let mut is_idle = true;
        for (change, time) in changes.try_iter() {
            // Two pools may have looked at the clock in one order, and sent in the other.
            (latest, is_idle) = (latest.max(time), false);
            let time = format!("{}.{:06}", latest.as_secs(), latest.subsec_micros());
            let Some(Change { op, id, nbytes, stream, device, pool, client, label, .. }) = change
            else {
                return rows.serialize(("end", 0, 0, 0, time, "", "", "", "", ""));
            };
            let library = if op == Op::Alloc { clients::name(client) } else { "" };
            let (tag, site) = (cell(label.tag.as_deref()), cell(label.site.as_deref()));
            let op = match op {
                Op::Alloc => "alloc",
                Op::Free => "free",
                Op::Lock => "lock",
                Op::Unlock => "unlock",
                Op::Site => "site",
                Op::NativeAlloc => "native_alloc",
                Op::NativeFree => "native_free",
            };
            rows.serialize((op, id, nbytes, stream, time, &*device, pool, tag, library, site))?;
        }
        if !is_idle {
            rows.flush()?;
        }
        thread::park_timeout(FLUSH_EVERY);
    }
}

/// Writes the header at once, and then the rows on a thread of their own. After an error that
/// thread ends, and pools send to nobody.
fn spawn_writer<W: Write + Send + 'static>(
    file: W,
    finish: fn(W) -> io::Result<()>,
    changes: Receiver<Message>,
) -> io::Result<JoinHandle<io::Result<()>>> {
    let mut rows = csv::Writer::from_writer(file);
    rows.write_record(COLUMNS)?;
    rows.flush()?;
    let write = move || {
        write_rows(&mut rows, &changes).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error,
            other => io::Error::other(format!("{other:?}")),
        })?;
        finish(rows.into_inner().map_err(csv::IntoInnerError::into_error)?)
    };
    without_signals(|| thread::Builder::new().name("dlpool-record".into()).spawn(write))
}

/// Writes every pool's changes to a file, until `stop`.
#[pyclass(module = "dlpool._core")]
pub struct Recording {
    running: Option<(Arc<Sender>, JoinHandle<io::Result<()>>)>,
    pid: u32,
}

#[pymethods]
impl Recording {
    #[new]
    fn new(py: Python<'_>, fd: RawFd, gzip: bool) -> PyResult<Self> {
        // SAFETY: the caller keeps the descriptor open during this call.
        let file = File::from(unsafe { BorrowedFd::borrow_raw(fd) }.try_clone_to_owned()?);
        py.detach(|| {
            let (changes, receiver) = mpsc::sync_channel(BACKLOG);
            let writer = match gzip {
                true => spawn_writer(
                    GzEncoder::new(file, Compression::fast()),
                    |gz| gz.finish().map(drop),
                    receiver,
                ),
                false => spawn_writer(file, |_| Ok(()), receiver),
            }?;
            let sender = Arc::new(Sender {
                changes,
                writer: writer.thread().clone(),
                start: Instant::now(),
            });
            dlpool_core::set_observer(Some(sender.clone()));
            Ok(Self { running: Some((sender, writer)), pid: process::id() })
        })
    }

    /// Completes the file, and raises the first error in writing it.
    fn stop(&mut self, py: Python<'_>) -> PyResult<()> {
        match self.running.take() {
            // A forked child has neither the observer nor the thread.
            inherited if self.pid != process::id() => mem::forget(inherited),
            None => {}
            Some((sender, writer)) => py.detach(|| {
                dlpool_core::set_observer(None);
                sender.send((None, sender.start.elapsed()));
                sender.writer.unpark();
                writer.join().unwrap_or_else(|_| Err(io::Error::other("the trace's writer failed")))
            })?,
        }
        Ok(())
    }
}
