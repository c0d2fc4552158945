//! The tokio runtime that the loops enter, so that libraries find its timers, sockets and `spawn`.

use std::io;

use tokio::runtime::{Builder, Handle, RuntimeFlavor};

use crate::driver::os::Os;
use crate::error::{Error, require};

/// Returns the `given` runtime, or starts one that stops when `stop` disconnects.
pub(super) fn get_or_start(
    given: Option<&Handle>,
    loop_count: usize,
    os: &Os,
    stop: flume::Receiver<()>,
) -> Result<Handle, Error> {
    if let Some(given) = given {
        require(
            given.runtime_flavor() != RuntimeFlavor::CurrentThread,
            format_args!(
                "enter_tokio needs a multi-thread runtime, since nothing drives a current-thread \
                 one while its thread waits for pinloop: pass one, or remove the call"
            ),
        )?;
        return Ok(given.clone());
    }
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(loop_count.div_ceil(2)).thread_name("tokio-worker").enable_all();
    let (sender, receiver) = flume::bounded(1);
    // Dropping a runtime waits for its blocking tasks, and panics in async code. On a thread of
    // its own, the shutdown's deadline bounds that wait.
    os.start_thread("tokio".into(), move || match builder.build() {
        Ok(runtime) => {
            let _ = sender.send(Ok(runtime.handle().clone()));
            let _ = stop.recv();
        }
        Err(error) => _ = sender.send(Err(error)),
    })?;
    Ok(receiver.recv().map_err(io::Error::other)??)
}
