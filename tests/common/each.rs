//! An actor made of a closure.

use pinloop::{Actor, Addr, Context, Loops};

struct Each<M>(Box<dyn FnMut(M)>);

impl<M: Send + 'static> Actor for Each<M> {
    type Message = M;

    fn message(&mut self, message: M, _: &mut Context<Self>) {
        self.0(message);
    }
}

pub fn each<M: Send + 'static>(loops: &Loops, handle: impl FnMut(M) + Send + 'static) -> Addr<M> {
    loops.spawn(|| Each(Box::new(handle))).unwrap()
}
