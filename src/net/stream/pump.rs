//! The connection behind a stream. It moves bytes between its socket and the pipe.

use std::mem;
use std::pin::Pin;

use super::SocketProgress;
use super::lease;
use super::pipe::{MIN_DIRECT_WRITE, Pipe, SharedPipe, wake};
use crate::actor::{Context, TaskId};
use crate::driver::Time;
use crate::error::{Exit, Failure};
use crate::event_loop::Wake;
use crate::mail::Reply;
use crate::net::{Connection, Idle, Passthrough, Segment};
use crate::pressure::thread_context;

pub(super) type Serve = Box<dyn FnOnce() -> Pin<Box<dyn Future<Output = ()>>> + Send>;

pub(super) struct Pump {
    pipe: SharedPipe,
    side: Side,
    /// A request that keeps a graceful close from dropping the task that serves the stream.
    close_guard: Option<Reply<()>>,
    /// A `ShutdownNotice` keeps the connection open.
    is_finishing_exchange: bool,
    /// A `when_flushed` callback is pending.
    is_awaiting_flush: bool,
    /// The length of the kernel's send queue at the last measurement, and when that last changed.
    send_queue: (usize, Time),
}

pub(super) enum Side {
    Outbound,
    Accepted(Serve),
    Serving(TaskId),
    Served,
}

impl Pump {
    pub fn new(pipe: SharedPipe, side: Side) -> Self {
        Self {
            pipe,
            side,
            close_guard: None,
            is_finishing_exchange: false,
            is_awaiting_flush: false,
            send_queue: (0, Time::default()),
        }
    }

    pub fn measure_progress(&mut self, cx: &mut Context<Self>) -> SocketProgress {
        let queued_bytes = cx.link().transport.socket.as_mut().map_or(0, |socket| socket.unsent());
        if queued_bytes != self.send_queue.0 {
            self.send_queue = (queued_bytes, cx.local.budget.now());
        }
        let (last_read, last_write) = cx.link().last_transfer_times();
        let clock = cx.local.shared.clock();
        let now = clock.instant();
        SocketProgress {
            last_read: now - (clock.time_of(now) - last_read),
            last_write: now - (clock.time_of(now) - last_write.max(self.send_queue.1)),
            unsent_bytes: queued_bytes + cx.unsent() + self.pipe.lock().output.len(),
        }
    }

    /// Does what the stream has asked for since the last call.
    fn run(&mut self, cx: &mut Context<Self>) {
        let mut pipe = self.pipe.lock();
        pipe.is_pump_due = false;
        Self::forward_output(&mut pipe, cx);
        if pipe.is_input_paused != pipe.should_pause_input() {
            pipe.is_input_paused = !pipe.is_input_paused;
            if pipe.is_input_paused { cx.pause_reading() } else { cx.resume_reading() }
        }
        if pipe.reported_bytes != pipe.buffered_bytes() {
            pipe.reported_bytes = pipe.buffered_bytes();
            cx.set_buffered_bytes(pipe.reported_bytes);
        }
        if self.is_finishing_exchange && pipe.notice.is_none() {
            cx.close();
        }
        let is_flush_requested = mem::take(&mut pipe.is_flush_requested);
        let has_room = pipe.output.is_empty() && !is_flush_requested;
        let writer = pipe.writer.take_if(|_| has_room);
        let (calls, is_dropped) = (mem::take(&mut pipe.calls), pipe.is_dropped);
        drop(pipe);

        wake(writer);
        if is_flush_requested {
            self.flush(cx);
        }
        if let Some(failure) = cx.link().socket_failure() {
            self.pipe.end_output(&failure);
        }
        for call in calls {
            call(self, cx);
        }
        if is_dropped {
            self.close_dropped(cx);
        }
    }

    /// Moves the pipe's output to the socket, or to the connection's output if that has room.
    #[inline]
    fn forward_output(pipe: &mut Pipe, cx: &mut Context<Self>) {
        if pipe.output.len() >= MIN_DIRECT_WRITE {
            lease::begin(pipe, cx);
            pipe.send_output();
        }
        lease::end(pipe, cx);
        let is_last = pipe.is_dropped || pipe.is_write_shut || pipe.output_end.is_some();
        if is_last || pipe.output.is_empty() || cx.is_writable() {
            if !pipe.output.is_empty() {
                cx.write_bytes(&pipe.output);
                cx.link().record_answer();
                pipe.is_unflushed = true;
            }
            pipe.clear_output();
        }
        if is_last {
            cx.close_write();
        }
    }

    /// Sends the connection's output, and wakes the writer once the kernel has it.
    fn flush(&mut self, cx: &mut Context<Self>) {
        if cx.flush_now(self) {
            let mut pipe = self.pipe.lock();
            pipe.is_unflushed = false;
            let writer = pipe.writer.take();
            drop(pipe);
            wake(writer);
        } else if !mem::replace(&mut self.is_awaiting_flush, true) {
            cx.when_flushed(|pump, outcome, cx| {
                pump.is_awaiting_flush = false;
                pump.pipe.lock().is_flush_requested |= outcome != Err(Failure::Closed);
                pump.run(cx);
            });
        }
    }

    /// Closes the connection of a stream that has been dropped.
    fn close_dropped(&mut self, cx: &mut Context<Self>) {
        match self.side {
            Side::Outbound => {
                if cx.set_idle(Idle::All, Some(cx.limits().linger)).is_err() {
                    cx.close();
                }
            }
            Side::Served => {
                self.close_guard = None;
                cx.close();
            }
            Side::Accepted(_) | Side::Serving(_) => {}
        }
    }
}

impl Connection for Pump {
    type Codec = Passthrough;
    type Message = !;

    const MULTIPLEXED: bool = true;
    const PAUSE_ON_OWN_WRITES: bool = false;

    fn codec(&self) -> Passthrough {
        Passthrough { reads_blocks: true, ..Passthrough::default() }
    }

    fn started(&mut self, cx: &mut Context<Self>) {
        let mut pipe = self.pipe.lock();
        pipe.pump = Some(cx.local.shared.waker(cx.state.identity().key, Wake::Resumed));
        pipe.peer_address = cx.peer_address().ok();
        pipe.blocks = Some(cx.local.buffers.blocks.clone());
        let reader = pipe.reader.take();
        drop(pipe);
        wake(reader);
        self.run(cx);
        if let Side::Accepted(serve) = mem::replace(&mut self.side, Side::Outbound) {
            // What the future sends is caused by its input, so a full queue pauses that.
            thread_context::enter(cx.state.identity().origin(), 0);
            self.side = Side::Serving(cx.spawn_background(async |me| {
                serve().await;
                me.with(|pump, cx| {
                    pump.side = Side::Served;
                    pump.run(cx);
                })
                .await
            }));
        }
    }

    fn frame(&mut self, segment: Segment, cx: &mut Context<Self>) {
        if mem::take(&mut cx.codec().skips_read) {
            return;
        }
        let mut pipe = self.pipe.lock();
        if !pipe.is_dropped {
            return pipe.push_input(segment.into_buffer());
        }
        pipe.recycle(segment.into_buffer());
        // A close would read the rest of a download, and an earlier reset would lose output.
        if matches!(self.side, Side::Outbound) && cx.link().is_write_closed() {
            cx.abort();
        }
    }

    /// Polls the serving task at once if it is the reader, and lends it the socket meanwhile.
    fn after_frames(&mut self, cx: &mut Context<Self>) {
        let mut pipe = self.pipe.lock();
        if let (&Side::Serving(task), Some(reader)) = (&self.side, &pipe.reader)
            && cx.is_task_waker(task, reader)
        {
            pipe.is_pump_due = true;
            lease::begin(&pipe, cx);
            drop(pipe);
            cx.poll_task_now(task, self);
            return self.run(cx);
        }
        let (reader, needs_pump) = (pipe.reader.take(), pipe.needs_pump());
        drop(pipe);
        wake(reader);
        if needs_pump {
            self.run(cx);
        }
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}

    fn writable(&mut self, cx: &mut Context<Self>) {
        self.run(cx);
    }

    fn resumed(&mut self, cx: &mut Context<Self>) {
        self.run(cx);
    }

    fn idle(&mut self, _: Idle, cx: &mut Context<Self>) {
        cx.close();
    }

    fn eof(&mut self, _: &mut Context<Self>) {
        self.pipe.end_input(&Exit::PeerClosed);
    }

    fn shutting_down(&mut self, cx: &mut Context<Self>) {
        let mut pipe = self.pipe.lock();
        pipe.is_shutting_down = true;
        let notice = pipe.notice.clone();
        drop(pipe);
        self.is_finishing_exchange = notice.is_some() && !matches!(self.side, Side::Outbound);
        if self.is_finishing_exchange {
            cx.finish_exchange();
        }
        wake(notice);
    }

    fn closing(&mut self, exit: &Exit, cx: &mut Context<Self>) {
        self.pipe.end_input(exit);
        match self.side {
            Side::Outbound => self.pipe.end_output(exit),
            _ => self.close_guard = Some(cx.reply_to(|_, _, _| ())),
        }
        self.run(cx);
    }

    fn stopped(&mut self, exit: &Exit, cx: &mut Context<Self>) {
        let mut pipe = self.pipe.lock();
        lease::end(&pipe, cx);
        pipe.is_unflushed &= cx.unsent() > 0;
        drop(pipe);
        self.pipe.end(exit);
    }
}

impl Drop for Pump {
    /// A shutdown can drop an outbound connection before it has started.
    fn drop(&mut self) {
        self.pipe.end(&Exit::Shutdown);
    }
}
