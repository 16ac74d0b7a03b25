//! What every backend must do. The CUDA ones need a driver: `make test` gives them the stand-in.
//! The OpenCL ones need a platform, such as PoCL.

use std::sync::Arc;
use std::thread;

use dlpool_backends::transfer::{self, Side};
use dlpool_backends::{Device, cuda};
use dlpool_core::{ALIGN, Allocation, Hold, Options, PAGE, Pool, Stream};

struct Subject {
    device: Device,
    pool: Arc<Pool>,
    staging: Option<Arc<Pool>>,
}

fn open(device: Device, paging: bool, debug: bool) -> Arc<Pool> {
    let backend = device.open().unwrap();
    let options = Options { paging, debug, ..Options::for_device(backend.info()) };
    Pool::new(backend, options)
}

impl Subject {
    fn each(device: Device) -> impl Iterator<Item = Self> {
        [(true, false), (false, false), (true, true)].into_iter().map(move |(paging, debug)| {
            let staging =
                matches!(device, Device::Cuda(_)).then(|| open(Device::Pinned, false, false));
            Self { device, pool: open(device, paging, debug), staging }
        })
    }

    fn stream(&self) -> Option<Stream> {
        self.staging.as_ref().map(|_| cuda::default_stream(0))
    }

    fn alloc(&self, size: usize) -> Allocation {
        self.pool.alloc(size, self.stream().as_ref()).unwrap()
    }

    fn side<'a>(&'a self, hold: &'a Hold) -> Side<'a> {
        Side {
            device: self.device,
            block: Some((&self.pool, hold)),
            addr: hold.addr(),
            stream: self.stream(),
        }
    }

    fn store(&self, bytes: &[u8]) -> Hold {
        let (hold, from) = (self.alloc(bytes.len()).hold, Side::host(bytes.as_ptr() as usize));
        // SAFETY: the new block is as long as the slice.
        unsafe { transfer::copy(self.side(&hold), from, bytes.len(), self.staging.as_deref()) }
            .unwrap();
        hold
    }

    fn load(&self, hold: &Hold, size: usize) -> Vec<u8> {
        let mut bytes = vec![0xEE; size];
        let to = Side::host(bytes.as_mut_ptr() as usize);
        // SAFETY: callers pass the block's own size.
        unsafe { transfer::copy(to, self.side(hold), size, self.staging.as_deref()) }.unwrap();
        bytes
    }
}

fn pattern(size: usize, seed: usize) -> Vec<u8> {
    (0..size).map(|at| ((at + seed) % 251) as u8).collect()
}

fn blocks_keep_their_bytes_while_their_neighbours_are_collected(subject: Subject) {
    let sizes = [1, 5 * PAGE + 3, 1000, PAGE, 300_001, 2 * PAGE - 1, 7];
    let stored = sizes.map(|size| (subject.store(&pattern(size, size)), size));
    let (kept, dropped): (Vec<_>, _) = stored.into_iter().partition(|&(_, size)| size != PAGE);
    dropped.into_iter().for_each(|(hold, _)| drop(subject.pool.release(hold)));
    subject.pool.collect().unwrap();
    for (hold, size) in kept {
        assert_eq!(hold.addr() % ALIGN, 0);
        assert!(subject.load(&hold, size) == pattern(size, size));
        subject.pool.release(hold);
    }
    subject.pool.collect().unwrap();
    assert_eq!(subject.pool.stats().reserved_bytes, 0);
}

fn bytes_that_are_called_zero_or_cleared_are_zero(subject: Subject) {
    subject.pool.release(subject.store(&vec![0xFF; 6 * PAGE]));
    subject.pool.collect().unwrap();
    subject.pool.release(subject.store(&vec![0xFF; PAGE]));
    let block = subject.alloc(5 * PAGE);
    assert!(subject.load(&block.hold, 5 * PAGE)[block.zeroed].iter().all(|&byte| byte == 0));
    subject.pool.release(block.hold);

    let hold = subject.store(&vec![0xFF; 5 * PAGE]);
    // SAFETY: the block is one byte longer.
    unsafe { transfer::clear(subject.device, hold.addr(), 5 * PAGE - 1, cuda::LEGACY) }.unwrap();
    assert_eq!(subject.load(&hold, 5 * PAGE).iter().position(|&b| b != 0), Some(5 * PAGE - 1));
    subject.pool.release(hold);
}

fn no_block_is_lost_or_shared_when_collect_races_allocation(subject: Subject) {
    thread::scope(|scope| {
        for seed in 0..4 {
            let subject = &subject;
            scope.spawn(move || {
                for round in 0..60 {
                    let bytes = pattern([100, 70_000, PAGE + 1][(round + seed) % 3], seed);
                    let hold = subject.store(&bytes);
                    if round % 5 == seed {
                        subject.pool.collect().unwrap();
                    }
                    assert!(subject.load(&hold, bytes.len()) == bytes);
                    subject.pool.release(hold);
                }
            });
        }
    });
    subject.pool.check_invariants();
    subject.pool.collect().unwrap();
    assert_eq!(subject.pool.stats().reserved_bytes, 0);
}

macro_rules! suite {
    ($($module:ident: $device:expr),*) => {$(
        mod $module {
            use super::*;
            suite!(@tests $device;
                blocks_keep_their_bytes_while_their_neighbours_are_collected,
                bytes_that_are_called_zero_or_cleared_are_zero,
                no_block_is_lost_or_shared_when_collect_races_allocation);
        }
    )*};
    (@tests $device:expr; $($name:ident),*) => {$(
        #[test]
        fn $name() {
            Subject::each($device).for_each(super::$name);
        }
    )*};
}

suite!(host: Device::Host, pinned: Device::Pinned, gpu: Device::Cuda(0), opencl: Device::OpenCl(0), opencl_pinned: Device::OpenClPinned(0));
