//! Stream-ordered allocation, for XLA's `cuda_async` allocator. The pools cache nothing.

use crate::abi::*;
use crate::api::allocation::allocate;
use crate::handles::Handle;
use crate::memory::Origin;
use crate::schedule::Work;

const POOL: Handle = 0x90 << 32;

api! { _d needs Init;
    fn cuDeviceGetDefaultMemPool(pool: Out<Handle>) {
        pool.set(POOL)
    }

    fn cuMemPoolGetAttribute(_pool: Handle, attribute: u32, value: Out<u64>) {
        // The first three are flags, and the others are numbers of bytes.
        if attribute <= 3 { value.cast::<i32>().set(0) } else { value.set(0) }
    }

    fn cuMemPoolCreate(pool: Out<Handle>) {
        pool.set(POOL)
    }
}

// XLA frees from threads without a current context, and relies on the stream's.
api! { d needs Init;
    fn cuMemAllocFromPoolAsync(pointer: Out<usize>, size: usize, _pool: Handle, stream: Handle) {
        let earlier = d.stream_clock(stream)?;
        pointer.set(allocate(d, size, false).or_else(|_| {
            // Frees that are queued on the stream may make room.
            d.schedule.advance(&earlier);
            allocate(d, size, false)
        })?)
    }

    fn cuMemFreeAsync(pointer: usize, stream: Handle) {
        let stream = d.running_stream(stream)?;
        let region = d.memory.take(pointer, |origin| matches!(origin, Origin::Plain { .. }))?;
        // As a write, the free races with every use that is not ordered before it.
        let whole = region.span(region.start..region.end(), true);
        d.submit(stream, &[whole], Work::Device(Box::new(move || drop(region))));
        Ok(())
    }
}
