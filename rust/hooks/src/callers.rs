//! Who has called into this library. Walking the stack is slow, so only rare paths ask.

use std::backtrace::Backtrace;
use std::ffi::c_void;
use std::hint::black_box;

use dlpool_backends::Library;

/// This library.
pub(crate) fn own_library() -> Option<Library> {
    // SAFETY: it is running.
    unsafe { Library::holding(own_library as *const c_void) }
}

/// The library of each frame on this thread's stack, outwards from the nearest that is not ours.
/// It sees as many frames as `room` holds, and allocates nothing itself.
pub(crate) fn libraries(room: &mut [*mut c_void]) -> impl Iterator<Item = Library> {
    // SAFETY: the slice has room for that many frames.
    let depth = unsafe { libc::backtrace(room.as_mut_ptr(), room.len() as i32) };
    let own = own_library();
    // SAFETY: a library stays loaded while a call of it is running.
    let library = |&frame: &*mut c_void| unsafe { Library::holding(frame) };
    room[..depth as usize].iter().filter_map(library).skip_while(move |&other| Some(other) == own)
}

/// Whether a function on this thread's stack is known to have `text` in its mangled name.
pub(crate) fn include_function(text: &str) -> bool {
    /// Reading the names maps all of jaxlib, and aborts or hangs if the addresses then run out.
    const ROOM: usize = 512 << 20;
    let has_room = black_box(&mut Vec::<u8>::new()).try_reserve_exact(ROOM).is_ok();
    has_room && Backtrace::force_capture().to_string().contains(text)
}
