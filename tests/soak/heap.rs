//! An allocator that counts bytes, since the resident size would hide a slow leak.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[global_allocator]
static HEAP: Heap = Heap { live: AtomicUsize::new(0), peak: AtomicUsize::new(0) };

struct Heap {
    live: AtomicUsize,
    peak: AtomicUsize,
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.peak.fetch_max(self.live.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.live.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(pointer, layout) }
    }
}

pub fn live() -> usize {
    HEAP.live.load(Relaxed)
}

pub fn peak() -> usize {
    HEAP.peak.load(Relaxed)
}
