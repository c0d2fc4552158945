//! A boxed future whose allocation the next future of the same type can use.

use std::any::Any;
use std::cell::RefCell;
use std::pin::Pin;
use std::task::{Context, Poll};

use crate::mail::AnyOutcome;
use crate::panic;

/// A larger allocation is freed when its future ends.
const MAX_KEPT_BYTES: usize = 1024;

type Output = Box<dyn AnyOutcome>;

#[derive(Default)]
pub(crate) struct ReusableFuture(RefCell<Option<Pin<Box<dyn FutureSlot>>>>);

trait FutureSlot {
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Output>;
    /// Takes the future from `source` if that is an `Option` of the same type.
    fn refill(self: Pin<&mut Self>, source: &mut dyn Any);
    fn clear(self: Pin<&mut Self>);
}

impl ReusableFuture {
    #[inline]
    pub fn set(&self, future: impl Future<Output = Output> + 'static) {
        let (mut slot, mut future) = (self.0.borrow_mut(), Some(future));
        if let Some(slot) = &mut *slot {
            slot.as_mut().refill(&mut future);
        }
        if future.is_some() {
            *slot = Some(Box::pin(future));
        }
    }

    #[inline]
    pub fn poll(&self, cx: &mut Context<'_>) -> Poll<Output> {
        self.0.borrow_mut().as_mut().map_or(Poll::Pending, |slot| slot.as_mut().poll(cx))
    }

    /// Drops the future, and contains a panic in its destructor.
    #[inline]
    pub fn clear(&self) {
        let Some(mut slot) = self.0.take() else { return };
        panic::log("a destructor", || slot.as_mut().clear());
        if size_of_val(&*slot) <= MAX_KEPT_BYTES {
            self.0.replace(Some(slot));
        }
    }
}

impl<F: Future<Output = Output> + 'static> FutureSlot for Option<F> {
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Output> {
        self.as_pin_mut().map_or(Poll::Pending, |future| future.poll(cx))
    }

    fn refill(mut self: Pin<&mut Self>, source: &mut dyn Any) {
        if let Some(source) = source.downcast_mut::<Self>() {
            self.set(source.take());
        }
    }

    fn clear(mut self: Pin<&mut Self>) {
        self.set(None);
    }
}
