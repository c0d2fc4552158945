//! Work away from a connection's loop: on other loops, and on pools of its own.

use std::rc::Rc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use pinloop::sim::{self, Sim};
use pinloop::{
    Actor, Capacity, Context, Job, Limits, Loops, Outcome, PoolConfig, Reason, Reply, Runtime,
};

use crate::common::script::{Notes, On, Script, echo, script};
use crate::common::{Client, TEST_TIMEOUT};

const AT: &str = "127.0.0.1:7";
const SECOND: Duration = Duration::from_secs(1);

fn answer(_: &mut Script, outcome: Outcome<String>, cx: &mut Context<Script>) {
    cx.write(outcome.unwrap_or_else(|failure| failure.to_string()));
}

/// A running total, in state that cannot leave its thread.
struct Total(Rc<u64>);

impl Actor for Total {
    type Message = (u64, Reply<String>);

    fn message(&mut self, (term, reply): Self::Message, cx: &mut Context<Self>) {
        assert!(cx.loops().named("handlers").unwrap().is_current());
        self.0 = Rc::new(*self.0 + term);
        reply.send(self.0.to_string());
    }
}

/// Gives each connection a handler of its own for numbers, and echoes other lines inline.
fn serve_totals(loops: &Loops) {
    let (handlers, mut handler) = (loops.named("handlers").unwrap(), None);
    let server = script(move |on, cx| {
        let handler = handler.get_or_insert_with(|| handlers.spawn(|| Total(0.into())).unwrap());
        match on {
            On::Line(line) if let Ok(term) = line.parse() => {
                cx.ask_then(handler, TEST_TIMEOUT, |reply| (term, reply), answer);
            }
            On::Stopped(_) => handler.stop(),
            _ => echo(on, cx),
        }
    });
    loops.listen(AT, server).unwrap();
}

#[test]
fn a_stateful_handler_on_other_loops_keeps_order_and_backpressure() {
    for seed in sim::seeds(5) {
        let sim = Sim::builder().loops(1).extra_loops("handlers", 1).simulate(seed).unwrap();
        serve_totals(&sim);
        sim.stall("handlers-0", 5 * SECOND);
        let [mut flooder, mut neighbour] = [(); 2].map(|()| sim.client(AT).unwrap());
        (1..=2000).for_each(|n| flooder.send(format!("{n}\ninline\n")));
        sim.advance(SECOND);

        assert!(sim.snapshot().loops[1].queued_mail < 2 * Limits::default().requests.items.high);
        let paused = sim.paused();
        assert_eq!((paused.len(), paused[0].pauses[0].reason), (1, Reason::Requests));
        neighbour.send("served\n");
        assert_eq!(neighbour.line(), "served");
        assert!(sim.elapsed() < 2 * SECOND);

        for n in 1..=2000u64 {
            assert_eq!(
                [flooder.line(), flooder.line()],
                [&(n * (n + 1) / 2).to_string(), "inline"]
            );
        }
        neighbour.send("5\n");
        assert_eq!(neighbour.line(), "5");
        drop((flooder, neighbour));
        sim.until(|| sim.snapshot().loops[1].actors == 0);
    }
}

#[test]
fn a_worker_builds_its_state_on_its_thread_and_again_after_a_failure_or_a_panic() {
    let (runtime, builds) = (Runtime::new().unwrap(), AtomicU32::new(0));
    let init = move || match builds.fetch_add(1, Relaxed) {
        0 => Err("the database is down"),
        _ => Ok((Rc::new(std::thread::current().name().unwrap().to_owned()), 0)),
    };
    let pool = runtime.pool(PoolConfig::new("db", 1), init).unwrap();
    let server = script(move |on, cx| {
        let On::Line(line) = on else { return };
        let fails = line == "panic";
        let job = pool.job(move |(thread, uses)| {
            assert!(!fails, "no");
            *uses += 1;
            format!("{thread} {uses}")
        });
        cx.offload_then(job, answer);
    });
    let mut client = Client::connect(runtime.listen("127.0.0.1:0", server).unwrap().address());
    client.send("a\nb\nc\npanic\nd\n");
    let expected =
        ["unavailable: the database is down", "db-0 1", "db-0 2", r#"the job panicked: "no""#];
    assert_eq!([(); 4].map(|()| client.line()), expected);
    assert_eq!(client.line(), "db-0 1");
}

#[test]
fn a_full_pool_answers_busy_in_order_and_holds_up_no_other_pool() {
    for seed in sim::seeds(10) {
        let (sim, mut config) = (Sim::new(seed), PoolConfig::new("reports", 1));
        (config.queue, config.answer_busy) = (Capacity::items(1, 2), true);
        let pool = sim.pool(config, || Ok::<_, String>(())).unwrap();
        let server = script(move |on, cx| match on {
            On::Line("report") => {
                let report = |_: &mut ()| {
                    sim::spend(10 * SECOND);
                    "report".into()
                };
                cx.offload_then(pool.job(report), answer);
            }
            On::Line(_) => cx.offload_then(|| "quick".into(), answer),
            _ => {}
        });
        sim.listen(AT, server).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| sim.client(AT).unwrap());
        first.send("report\n".repeat(3));
        sim.advance(SECOND);
        second.send("report\nquick\n");
        assert_eq!([second.line(), second.line()], ["the pool is busy", "quick"]);
        assert!(sim.elapsed() < 2 * SECOND && sim.paused().is_empty());

        assert_eq!([(); 3].map(|()| first.line()), ["report", "report", "the pool is busy"]);
        second.send("report\n");
        assert_eq!(second.line(), "report");
    }
}

#[test]
fn a_job_past_its_deadline_is_answered_then_and_never_begins() {
    for seed in sim::seeds(10) {
        let (sim, (begun, note)) = (Sim::new(seed), Notes::pair());
        let server = script(move |on, cx| {
            let On::Line(line) = on else { return };
            let (seconds, note): (u32, _) = (line.parse().unwrap(), note.clone());
            let job = Job::new(move || {
                note.add(seconds);
                sim::spend(seconds * SECOND);
                "done".into()
            });
            cx.offload_then(job.deadline(3 * SECOND), answer);
        });
        sim.listen(AT, server).unwrap();
        let mut client = sim.client(AT).unwrap();
        client.send("1\n60\n2\n");
        assert_eq!([(); 3].map(|()| client.line()), ["done", "timed out", "timed out"]);
        assert_eq!(sim.elapsed().as_secs(), 3);

        sim.advance(100 * SECOND);
        assert_eq!((begun.all(), client.received()), (vec![1, 60], vec![]));
        assert_eq!(sim.snapshot().loops.iter().map(|one| one.dead_letters).sum::<u64>(), 1);
    }
}
