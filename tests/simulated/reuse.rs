//! Nothing meant for an actor that has ended reaches the one that takes its place.

use std::time::Duration;

use pinloop::sim::{self, Faults};
use pinloop::{Actor, Addr, Capacity, Context, Failure, Source};

use crate::common::fixtures::{Count, handler, limited, nth};
use crate::common::script::{Notes, On, script};
use crate::{AT, MILLISECOND, SECOND, sims};

#[test]
fn an_old_address_timer_job_or_socket_event_never_reaches_a_successor() {
    for sim in sims(1) {
        let mut faults = Faults::default();
        faults.spurious = 0.5;
        sim.set_faults(faults);
        let ((addrs, started), (seen, note)) = (Notes::pair(), Notes::pair());
        let mut name = String::new();
        let server = script(move |on, cx| match on {
            On::Started => started.add(cx.addr()),
            // Each sets the same timer and job, so that their slots are reused too.
            On::Line(line) => {
                name = line.to_owned();
                cx.after(10 * MILLISECOND, name.clone());
                let name = name.clone();
                let job = move || (sim::spend(10 * MILLISECOND), name).1;
                cx.offload_then(job, |_, name, cx| drop(cx.addr().send(name.unwrap())));
            }
            On::Message(text) => note.add((name.clone(), text.to_owned())),
            _ => {}
        });
        sim.listen(AT, server).unwrap();

        for number in 0..20 {
            let mut client = sim.client(AT).unwrap();
            client.send(format!("{number}\n"));
            sim.until(|| addrs.count() > number && client.unread() == 0);
            for old in &addrs.all()[..number] {
                let refused = Source::new().enter(|| old.send("old".into())).unwrap_err();
                assert_eq!(refused.reason, Failure::Closed);
                assert_ne!(*old, addrs.all()[number]);
                old.stop();
            }
            // Every fourth lives to see its own timer and job.
            sim.advance(if number % 4 == 3 { SECOND } else { Duration::ZERO });
            assert!(!addrs.all()[number].is_closed() && !client.is_closed());
            client.reset();
            sim.until(|| addrs.all()[number].is_closed());
        }
        let seen = seen.all();
        assert!(seen.len() >= 10 && seen.iter().all(|(name, text)| name == text), "{seen:?}");
    }
}

/// Sends one message when it starts, if it has somewhere to, and counts its resumes.
struct Producer(Option<Addr<()>>, Count);

impl Actor for Producer {
    type Message = ();

    fn started(&mut self, _: &mut Context<Self>) {
        self.0.iter().for_each(|to| to.send(()).unwrap());
    }

    fn message(&mut self, (): (), _: &mut Context<Self>) {}

    fn resumed(&mut self, _: &mut Context<Self>) {
        self.1.add(1);
    }
}

#[test]
fn the_end_of_a_pause_is_not_news_for_a_successor() {
    for sim in sims(2) {
        let tiny = limited(&nth(&sim, 1), |limits| limits.mailbox = Capacity::items(0, 0));
        let full = handler(&tiny, |(), _| {});
        sim.settle();
        sim.stall("loop-1", SECOND);
        let produce = |to| {
            let resumes = Count::default();
            let producer = Producer(to, resumes.clone());
            let addr = nth(&sim, 0).spawn(|| producer).unwrap();
            sim.settle();
            (addr, resumes)
        };
        let (_, survivor) = produce(Some(full.clone()));
        produce(Some(full)).0.stop();
        sim.settle();
        let (_, successor) = produce(None);
        sim.advance(2 * SECOND);
        assert_eq!((survivor.get(), successor.get()), (1, 0));
    }
}
