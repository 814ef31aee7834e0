//! Allocation through Redis, so that `used_memory` and `maxmemory` see what the module holds.

use std::alloc::{GlobalAlloc, Layout, System};

/// What Redis's allocators guarantee for a size that is a multiple of it.
const MAX_ALIGN: usize = 16;

struct RedisAllocator;

#[global_allocator]
static ALLOCATOR: RedisAllocator = RedisAllocator;

// SAFETY: nothing allocates before `RedisModule_OnLoad` has filled in the API. Redis's allocators
// align a block to its size's alignment up to `MAX_ALIGN`; a stricter layout goes to the system,
// and is freed there, since both calls see the same layout.
unsafe impl GlobalAlloc for RedisAllocator {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if layout.align() > MAX_ALIGN {
                return System.alloc(layout);
            }
            api!(RedisModule_Alloc)(layout.pad_to_align().size()).cast()
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe {
            if layout.align() > MAX_ALIGN {
                return System.dealloc(block, layout);
            }
            api!(RedisModule_Free)(block.cast());
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: as above.
        unsafe {
            if layout.align() > MAX_ALIGN {
                return System.realloc(block, layout, size);
            }
            api!(RedisModule_Realloc)(block.cast(), size.next_multiple_of(layout.align())).cast()
        }
    }
}
