//! How much of a TCP stream's output is still in the kernel.
//!
//! Left alone, Linux takes megabytes for a peer that reads nothing, which hides the peer's pace
//! and fills memory that all sockets share. `TCP_NOTSENT_LOWAT` limits that. It also makes a socket
//! unwritable above the limit, so lowering it for a moment shows how much is left.

/// The least that costs an echo of 1 MiB frames nothing. It does not limit what is in flight.
pub(super) const LIMIT: u32 = 384 * 1024;

#[cfg(target_os = "linux")]
pub(super) use linux::{limit, measure};

#[cfg(not(target_os = "linux"))]
pub(super) fn limit(_: &socket2::Socket, _: u32) {}

#[cfg(not(target_os = "linux"))]
pub(super) fn measure(_: &socket2::Socket) -> usize {
    0
}

#[cfg(target_os = "linux")]
mod linux {
    use std::os::fd::AsFd;

    use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
    use socket2::Socket;

    /// Above the limit, because a write may take the kernel past it by a segment.
    const MOST: u32 = 512 * 1024;
    const STEP: usize = 16 * 1024;

    /// A kernel that lacks the option is only less exact.
    pub fn limit(socket: &Socket, bytes: u32) {
        let _ = socket.set_tcp_notsent_lowat(bytes);
    }

    pub fn measure(socket: &Socket) -> usize {
        let Ok(before) = socket.tcp_notsent_lowat() else { return 0 };
        // A poll compares twice the unsent bytes with the option.
        let is_within = |level: &u32| {
            let mut asked = [PollFd::new(socket.as_fd(), PollFlags::POLLOUT)];
            socket.set_tcp_notsent_lowat(2 * level + 1).is_err()
                || poll(&mut asked, PollTimeout::ZERO) != Ok(0)
        };
        let level = (0..MOST).step_by(STEP).find(is_within).unwrap_or(MOST);
        let _ = socket.set_tcp_notsent_lowat(before);
        level as usize
    }
}
