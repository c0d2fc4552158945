//! The memory of an idle entity. A simulation runs on one thread, so the count is per thread.

use std::alloc::{GlobalAlloc, Layout, System};
use std::assert_matches;
use std::cell::Cell;

use pinloop::sim::Sim;
use pinloop_actors::entities::EntityConfig;

use crate::SECOND;
use crate::guarantees::{get_count, spawn_counters};

struct CountingAllocator;

#[global_allocator]
static ALLOCATOR: CountingAllocator = CountingAllocator;

thread_local! {
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for CountingAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[test]
fn idle_entity_is_small_and_passivated_one_leaves_nothing() {
    const ENTITY_COUNT: u32 = 10_000;
    let sim = Sim::new(0);
    let (counters, _) = spawn_counters(&sim, EntityConfig::default());
    sim.settle();
    // Returns the bytes that each entity adds while it is idle, and after its passivation.
    let measure_keys = |first_key: u32| {
        let baseline = LIVE_BYTES.get();
        let get_bytes_per_entity = || (LIVE_BYTES.get() - baseline) / ENTITY_COUNT as isize;
        for key in first_key..first_key + ENTITY_COUNT {
            assert_eq!(get_count(&sim, &counters, key), Ok(0));
        }
        let idle_bytes = get_bytes_per_entity();
        sim.advance(300 * SECOND);
        (idle_bytes, get_bytes_per_entity())
    };
    // The first round also grows the loops' own buffers.
    assert_matches!(measure_keys(0), (16..100, ..10));
    assert_matches!(measure_keys(ENTITY_COUNT), (16..100, ..1));
}
