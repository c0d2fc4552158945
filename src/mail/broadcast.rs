//! Recognizes a broadcast by hand: a callback that sends to two or more other clients.
//!
//! The sends before the second recipient cannot know that one follows. They are classified as the
//! actor's last callback that sent to a client was.

use std::cell::RefCell;

use ahash::AHashSet;

use crate::event_loop::{Identity, Role};
use crate::pressure::thread_context::{self, Recipients};
use crate::pressure::{Origin, Tag};

thread_local! {
    static BROADCASTS: RefCell<Broadcasts> = RefCell::default();
}

/// Actors are identified by [`Identity::get_address`].
#[derive(Default)]
struct Broadcasts {
    /// The actors whose last callback that sent to a client was a broadcast.
    broadcasters: AHashSet<usize>,
    first_recipient: usize,
    /// The origin of the last broadcast, for reuse.
    alias: Option<Origin>,
}

/// Records a send to `receiver`. If it is part of a broadcast, returns the origin to give it.
#[inline(always)]
pub(super) fn record_send(receiver: &Identity, origin: &Origin) -> Option<Origin> {
    let is_direct_to_other_client = receiver.role() == Role::Client
        && !origin.is_shared()
        && !origin.is_from(receiver.origin());
    if is_direct_to_other_client { record_recipient(receiver, origin) } else { None }
}

fn record_recipient(receiver: &Identity, origin: &Origin) -> Option<Origin> {
    let ((sender, recipients), receiver) =
        (thread_context::get_recipients(), receiver.get_address());
    if sender == 0 || sender == receiver {
        return None;
    }
    BROADCASTS.with_borrow_mut(|Broadcasts { broadcasters, first_recipient, alias }| {
        let recipients = match recipients {
            Recipients::None => {
                *first_recipient = receiver;
                let was_broadcast = !broadcasters.is_empty() && broadcasters.remove(&sender);
                if was_broadcast { Recipients::OneAfterBroadcast } else { Recipients::One }
            }
            Recipients::One | Recipients::OneAfterBroadcast if *first_recipient != receiver => {
                broadcasters.insert(sender);
                Recipients::Many
            }
            unchanged => unchanged,
        };
        thread_context::set_recipients(recipients);
        (recipients != Recipients::One).then(|| {
            alias.take_if(|alias| !alias.is_alias_of(origin, Tag::FanOut));
            alias.get_or_insert_with(|| origin.with_tag(Tag::FanOut)).clone()
        })
    })
}

/// Forgets an actor that has ended, before its address is reused.
pub(super) fn remove_actor(actor: &Identity) {
    let _ = BROADCASTS.try_with(|broadcasts| {
        let broadcasters = &mut broadcasts.borrow_mut().broadcasters;
        !broadcasters.is_empty() && broadcasters.remove(&actor.get_address())
    });
}
