//! Carries out what a codec asks for without involving the actor, such as answering a ping.

use super::ConnectionIo;
use super::replies::Target;
use crate::actor::{Context, Lifecycle, State};
use crate::codec::{Codec, Duty};
use crate::event_loop::{Callback, LoopLocal};
use crate::net::Connection;

impl<K: Codec> ConnectionIo<K> {
    #[inline]
    pub(super) fn run_codec_actions<C: Connection<Codec = K>>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        while state.lifecycle() == Lifecycle::Running
            && let Some(duty) = self.codec.duty()
        {
            let target =
                matches!(duty, Duty::Push(_)).then(|| self.link.output.swap_target(Target::Push));
            perform(duty, &mut Context { state, local, io: self });
            if let Some(target) = target {
                self.link.output.swap_target(target);
            }
        }
    }

    pub(super) fn overdue<C: Connection<Codec = K>>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        state.call(Callback::Idle, self, local, |cx| perform(cx.codec().overdue(), cx));
    }

    pub(super) fn write_final_frame<C: Connection<Codec = K>>(
        &mut self,
        state: &mut State<C>,
        local: &mut LoopLocal,
    ) {
        let why = state.exit();
        state.call(Callback::Closing, self, local, |cx| {
            let mut words = Vec::new();
            cx.codec().goodbye(&why, &mut words);
            if !words.is_empty() {
                cx.write_bytes(&words);
            }
        });
    }
}

#[cold]
fn perform<C: Connection>(duty: Duty, cx: &mut Context<C>) {
    match duty {
        Duty::Reply(bytes) | Duty::Push(bytes) => cx.write_bytes(&bytes),
        Duty::Close(why) => cx.state.stop(why),
    }
}
