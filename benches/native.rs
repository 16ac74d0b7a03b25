//! One timing through the C ABI, or through whichever `malloc` the process has. `native.py` runs it.

use std::ffi::c_void;
use std::hint::black_box;
use std::time::Instant;
use std::{env, io, ptr, thread};

use dlpool_backends::Device;
use dlpool_core::{Options, Pool};
use dlpool_hooks::abi::{dlpool_free, dlpool_malloc};
use dlpool_hooks::clients::DLPOOL;

/// The pool, or else `malloc`.
#[derive(Clone, Copy)]
struct Allocator<'a>(Option<&'a Pool>);

impl Allocator<'_> {
    #[inline]
    fn take(self, size: usize) -> *mut c_void {
        let block = match self.0 {
            Some(pool) => dlpool_malloc(pool, DLPOOL, size, None),
            // SAFETY: it takes any size.
            None => unsafe { libc::malloc(size) },
        };
        assert!(!block.is_null());
        black_box(block)
    }

    #[inline]
    fn give(self, block: *mut c_void) {
        // SAFETY: callers pass a block from `take`, once.
        unsafe {
            match self.0 {
                Some(pool) => assert!(dlpool_free(pool, block, 0)),
                None => libc::free(block),
            }
        }
    }

    fn take_filled(self, size: usize) -> *mut c_void {
        let block = self.take(size);
        // SAFETY: the block is this long.
        unsafe { block.write_bytes(1, size) };
        black_box(block)
    }
}

/// Stops early for an allocator that is slow.
fn best_of(rounds: usize, mut work: impl FnMut()) -> f64 {
    let first = Instant::now();
    let time = |_| {
        let start = Instant::now();
        work();
        start.elapsed().as_secs_f64() * 1e9
    };
    (0..rounds)
        .take_while(|&round| round < 2 || first.elapsed().as_millis() < 300)
        .map(time)
        .fold(f64::INFINITY, f64::min)
}

/// Nanoseconds for a block of the trace on standard input: a slot and a size, or 0 to release.
fn replay(allocator: Allocator) -> f64 {
    let text = io::read_to_string(io::stdin()).unwrap();
    let numbers: Vec<usize> = text.split_whitespace().map(|word| word.parse().unwrap()).collect();
    let steps = numbers.as_chunks::<2>().0;
    let mut slots = vec![ptr::null_mut(); steps.len()];
    let pass = best_of(30, || {
        for &[slot, size] in steps {
            match size {
                0 => allocator.give(slots[slot]),
                _ => slots[slot] = allocator.take(size),
            }
        }
    });
    pass / (steps.len() / 2) as f64
}

/// Nanoseconds for a filled block of 64 KiB, over all threads.
fn fill_on(threads: usize, allocator: Allocator) -> f64 {
    const BLOCKS: usize = 40_000;
    let churn = || (0..BLOCKS).for_each(|_| allocator.give(allocator.take_filled(64 << 10)));
    let pass =
        best_of(9, || thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(churn)))));
    pass / (BLOCKS * threads) as f64
}

/// Nanoseconds for a MiB, in taking 512 MiB that the process never had, and filling it.
fn first_use(size: usize, allocator: Allocator) -> f64 {
    best_of(1, || (0..(512 << 20) / size).for_each(|_| _ = allocator.take_filled(size))) / 512.0
}

fn main() {
    let backend = Device::Host.open().unwrap();
    let mut options = Options::for_device(backend.info());
    // The traces' blocks are never touched, and some traces are larger than the machine.
    options.settings.max_bytes = usize::MAX;
    let pool = Pool::new(backend, options);
    let args: Vec<_> = env::args().skip(1).collect();
    let [name, case, number] = &args[..] else { panic!("run benches/native.py") };
    let (allocator, number) =
        (Allocator((name == "dlpool").then_some(&pool)), number.parse().unwrap());
    let nanoseconds = match &**case {
        "replay" => replay(allocator),
        "threads" => fill_on(number, allocator),
        _ => first_use(number, allocator),
    };
    println!("{nanoseconds}");
}
