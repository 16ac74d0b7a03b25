//! The layout of a process's memfd, and the locks on it.
//!
//! Records come first, with no unwritten one between them, and segments from `FIRST_SEGMENT` on.
//! The file is sparse, and the offset of a segment is never used again.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::hash::{BuildHasher, RandomState};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::sync::{Arc, Mutex};
use std::time::SystemTime;
use std::{mem, process};

use bytemuck::{Pod, Zeroable};
use dlpool_core::{NativeError, PAGE};
use nix::fcntl::{FallocateFlags, FcntlArg, fallocate, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::unistd::{Whence, lseek};

use super::{OpenError, lock};
use crate::cuda::IpcHandle;
use crate::host::failure;

pub(super) const FIRST_SEGMENT: u64 = 1 << 30;
pub(super) const SLOTS: u64 = FIRST_SEGMENT / size_of::<Record>() as u64;

/// The owner has a write lock on this byte for as long as it lives.
const ALIVE: Range<u64> = 0..1;

/// Names a process's ledger.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Owner {
    /// The process.
    pub pid: u32,
    /// Its descriptor of the file.
    pub fd: i32,
    /// Part of the file's name, since the other two numbers are recycled.
    pub nonce: u64,
}

/// What an offer allows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Terms {
    Withdrawn,
    Writable,
    /// The owner is deciding between the terms above and below.
    Freezing,
    Frozen,
    /// Frozen, and withdrawn by whoever opens it.
    HandedOver,
}

/// Where a segment is.
#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Segment {
    /// In the ledger. A CUDA segment has offsets too, for its locks, but nothing lies there.
    pub offset: u64,
    pub size: u64,
    /// In the owner.
    pub addr: u64,
    /// All zeros on the host.
    pub ipc: IpcHandle,
}

impl Segment {
    pub fn range(&self) -> Range<u64> {
        self.offset..self.offset + self.size
    }
}

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    pub terms: u64,
    pub token: u64,
    pub segment: Segment,
    /// Where the block starts in the segment.
    pub start: u64,
    pub nbytes: u64,
}

impl Record {
    pub fn has(&self, terms: Terms) -> bool {
        self.terms == terms as u64
    }

    /// Readers lock the first of these two bytes, and writers the second.
    pub fn marks(&self) -> Range<u64> {
        self.segment.offset + self.start..self.segment.offset + self.start + 2
    }
}

pub(super) struct Ledger {
    pub file: File,
    pub owner: Owner,
    /// How often this process has locked each byte. The kernel does not count.
    marks: Mutex<BTreeMap<u64, usize>>,
}

/// This process's lock on one byte.
pub(super) struct Mark(Arc<Ledger>, u64);

fn flock(kind: i32, bytes: Range<u64>) -> libc::flock {
    // SAFETY: it is plain integers.
    let zero: libc::flock = unsafe { mem::zeroed() };
    let (l_start, l_len) = (bytes.start as i64, (bytes.end - bytes.start) as i64);
    libc::flock { l_type: kind as i16, l_whence: libc::SEEK_SET as i16, l_start, l_len, ..zero }
}

fn name(nonce: u64) -> String {
    format!("dlpool-{nonce:016x}")
}

impl Ledger {
    pub fn create() -> io::Result<Self> {
        let pid = process::id();
        let nonce = RandomState::new().hash_one((pid, SystemTime::now()));
        let file = File::from(memfd_create(&*name(nonce), MFdFlags::MFD_CLOEXEC)?);
        file.set_permissions(Permissions::from_mode(0o600))?;
        file.set_len(FIRST_SEGMENT)?;
        fcntl(&file, FcntlArg::F_SETLK(&flock(libc::F_WRLCK, ALIVE)))?;
        let owner = Owner { pid, fd: file.as_raw_fd(), nonce };
        Ok(Self { file, owner, marks: Mutex::default() })
    }

    /// Opens another process's ledger. A process must have it open only once.
    pub fn open(owner: Owner) -> Result<Self, OpenError> {
        let path = format!("/proc/{}/fd/{}", owner.pid, owner.fd);
        // The numbers may name any file by now. A path descriptor neither opens it nor, when it is
        // closed, lifts this process's locks on it.
        let found = File::options().read(true).custom_flags(libc::O_PATH).open(&path);
        let opened = found.and_then(|found| {
            let link = format!("/proc/self/fd/{}", found.as_raw_fd());
            if *fs::read_link(&link)? != *format!("/memfd:{} (deleted)", name(owner.nonce)) {
                return Err(ErrorKind::NotFound.into());
            }
            File::options().read(true).write(true).open(&link)
        });
        match opened {
            Ok(file) => Ok(Self { file, owner, marks: Mutex::default() }),
            Err(error) => Err(match error.kind() {
                ErrorKind::NotFound => OpenError::OwnerGone(owner.pid),
                ErrorKind::PermissionDenied => OpenError::Denied(owner.pid),
                _ => failure(&format!("opening {path}"), error).into(),
            }),
        }
    }

    pub fn read(&self, slot: u64) -> Result<Record, NativeError> {
        let mut record = Record::zeroed();
        let at = slot * size_of::<Record>() as u64;
        let read = self.file.read_exact_at(bytemuck::bytes_of_mut(&mut record), at);
        read.map(|()| record).map_err(|error| failure("pread", error))
    }

    pub fn write(&self, slot: u64, record: &Record) -> Result<(), NativeError> {
        let at = slot * size_of::<Record>() as u64;
        self.file.write_all_at(bytemuck::bytes_of(record), at).map_err(|e| failure("pwrite", e))
    }

    pub fn mark(self: &Arc<Self>, byte: u64) -> Result<Mark, NativeError> {
        let mut marks = lock(&self.marks);
        let locked = fcntl(&self.file, FcntlArg::F_SETLK(&flock(libc::F_RDLCK, byte..byte + 1)));
        locked.map_err(|error| failure("fcntl", error.into()))?;
        *marks.entry(byte).or_default() += 1;
        Ok(Mark(self.clone(), byte))
    }

    /// Asked for a description, and not for the process, this sees the process's own locks too.
    fn would_conflict(&self, kind: i32, bytes: Range<u64>) -> Result<bool, NativeError> {
        let mut found = flock(kind, bytes);
        let asked = fcntl(&self.file, FcntlArg::F_OFD_GETLK(&mut found));
        asked
            .map(|_| i32::from(found.l_type) != libc::F_UNLCK)
            .map_err(|e| failure("fcntl", e.into()))
    }

    pub fn is_marked(&self, bytes: Range<u64>) -> Result<bool, NativeError> {
        self.would_conflict(libc::F_WRLCK, bytes)
    }

    pub fn has_live_owner(&self) -> Result<bool, NativeError> {
        self.would_conflict(libc::F_RDLCK, ALIVE)
    }

    pub fn await_owners_end(&self) -> nix::Result<()> {
        fcntl(&self.file, FcntlArg::F_OFD_SETLKW(&flock(libc::F_RDLCK, ALIVE))).map(drop)
    }

    /// Takes the memory of some bytes. A signal undoes a call, so each takes only one page.
    pub fn fill(&self, bytes: Range<u64>) -> io::Result<()> {
        for at in bytes.clone().step_by(PAGE) {
            let size = (bytes.end - at).min(PAGE as u64);
            let take = || fallocate(&self.file, FallocateFlags::empty(), at as i64, size as i64);
            while let Err(error) = take() {
                if error != nix::Error::EINTR {
                    return Err(error.into());
                }
            }
        }
        Ok(())
    }

    /// Returns the memory of some bytes, whoever has mapped it.
    pub fn punch(&self, bytes: Range<u64>) -> Result<(), NativeError> {
        let mode = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        fallocate(&self.file, mode, bytes.start as i64, (bytes.end - bytes.start) as i64)
            .map_err(|error| failure("fallocate", error.into()))
    }

    /// After the owner's end, returns every segment of which no process has a block open.
    pub fn punch_all_but_open(&self) -> Result<(), NativeError> {
        let mut open = BTreeMap::new();
        for slot in 0..SLOTS {
            match self.read(slot)? {
                record if record.token == 0 => break,
                record if self.is_marked(record.marks())? => {
                    open.insert(record.segment.offset, record.segment.range().end);
                }
                _ => {}
            }
        }
        let end = self.file.metadata().map_err(|error| failure("stat", error))?.len();
        let starts = [FIRST_SEGMENT].into_iter().chain(open.values().copied());
        let gaps = starts.zip(open.keys().copied().chain([end])).map(|(start, end)| start..end);
        gaps.filter(|gap| !gap.is_empty()).try_for_each(|gap| self.punch(gap))
    }

    pub fn is_punched(&self, segment: &Segment) -> bool {
        lseek(&self.file, segment.offset as i64, Whence::SeekData) != Ok(segment.offset as i64)
    }
}

impl Drop for Mark {
    fn drop(&mut self) {
        let Self(ledger, byte) = self;
        let mut marks = lock(&ledger.marks);
        let count = marks.entry(*byte).or_insert(1);
        *count -= 1;
        if *count == 0 {
            marks.remove(byte);
            let _ = fcntl(&ledger.file, FcntlArg::F_SETLK(&flock(libc::F_UNLCK, *byte..*byte + 1)));
        }
    }
}
