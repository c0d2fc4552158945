//! Reading a file only if that needs no wait for the disk.

use std::fs::File;

/// Returns whether the kernel's cache had enough to fill `buffer`.
#[cfg(target_os = "linux")]
pub(crate) fn read_cached(file: &File, buffer: &mut [u8], offset: u64) -> bool {
    use rustix::io::{ReadWriteFlags, preadv2};

    let (requested, buffer) = (buffer.len(), std::io::IoSliceMut::new(buffer));
    preadv2(file, &mut [buffer], offset, ReadWriteFlags::NOWAIT) == Ok(requested)
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn read_cached(_: &File, _: &mut [u8], _: u64) -> bool {
    false
}
