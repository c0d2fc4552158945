//! Finding the `tracing` span that a request should carry.

use tracing::level_filters::LevelFilter;
use tracing::{Span, dispatcher};

/// The open span. With no subscriber this is one load, and with no span nothing is allocated.
#[inline(always)]
pub(crate) fn current() -> Option<Box<Span>> {
    (LevelFilter::current() != LevelFilter::OFF && is_open()).then(boxed)
}

/// Much cheaper than making an empty [`Span`].
#[inline(never)]
fn is_open() -> bool {
    dispatcher::get_default(|subscriber| subscriber.current_span().id().is_some())
}

#[cold]
fn boxed() -> Box<Span> {
    Box::new(Span::current())
}
