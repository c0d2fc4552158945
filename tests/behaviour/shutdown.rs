//! Shutdown finishes what was accepted, under a deadline that nothing outlasts.

use std::assert_matches;
use std::net::TcpStream;
use std::thread;
use std::time::Duration;

use pinloop::{Actor, Context, Error, Exit, Failure, Reason, Reply, Report, Runtime};

use crate::common::fixtures::*;
use crate::common::{TEST_TIMEOUT, wait_until};

fn within(deadline: Duration) -> Runtime {
    Runtime::builder().loops(2).workers(1).shutdown_deadline(deadline).build().unwrap()
}

const SHORT: Duration = Duration::from_millis(300);

#[test]
fn new_clients_are_refused_and_a_running_job_and_queued_output_arrive_whole() {
    let (runtime, latch) = (within(TEST_TIMEOUT), Latch::default());
    let slow = latch.clone();
    let server = Server::new(&runtime, move |_, cx| {
        cx.write(numbered(0, 1 << 20));
        echo_after(slow.job(), numbered(1, 1 << 20).as_bytes(), cx);
    });
    let (mut client, peer) = server.connect();
    client.send("go\n");
    until_paused(&peer, Reason::Output);
    let shutdown = thread::spawn(|| runtime.shutdown().unwrap());
    server.listener.join(TEST_TIMEOUT).unwrap();
    wait_until("it refuses", || TcpStream::connect(server.listener.address()).is_err());
    assert_eq!(peer.send(step(|_| ())).unwrap_err().reason, Failure::Closed);
    latch.open();
    client.expect_numbered(2, 1 << 20);
    assert_eq!(client.rest(), b"");
    drop(client);
    assert_eq!(shutdown.join().unwrap(), Report::default());
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::Shutdown));
}

#[test]
fn an_idle_system_does_not_wait_for_its_deadline_or_its_timers_or_its_clients() {
    let runtime = within(Duration::MAX);
    let patient =
        limited(&runtime, |limits| (limits.linger, limits.stall) = (Duration::MAX, Duration::MAX));
    let (mut client, peer) = Server::echo(&patient).connect();
    client.ping();
    let actor = puppet(&runtime);
    inside(&actor, |cx| cx.every(Duration::from_millis(20), || step(|_| ())).unwrap());
    let loops = runtime.clone();
    let shutdown = thread::spawn(|| runtime.shutdown().unwrap());
    wait_until("it has shut down", || shutdown.is_finished());
    assert_eq!(shutdown.join().unwrap(), Report::default());
    assert_eq!(client.rest(), b"");
    assert_matches!(
        [actor.join(TEST_TIMEOUT), peer.join(TEST_TIMEOUT)],
        [Ok(Exit::Shutdown), Ok(Exit::Shutdown)]
    );
    assert_eq!(loops.spawn(|| Puppet).unwrap_err(), Failure::Closed);
    assert_eq!(loops.run(|| ()), Err(Failure::Closed));
}

#[test]
fn accepted_work_finishes_all_its_hops() {
    let runtime = within(TEST_TIMEOUT);
    let (mut first, seen) = recorder(&runtime);
    for _ in 0..20 {
        let to = first;
        first = handler(&runtime, move |number: usize, cx| {
            let to = to.clone();
            cx.offload_then(move || number, move |_, number, _| to.send(number.unwrap()).unwrap());
        });
    }
    (0..50).for_each(|number| first.send(number).unwrap());
    assert_eq!(runtime.shutdown().unwrap(), Report::default());
    assert_eq!(Vec::from_iter(seen.try_iter()), Vec::from_iter(0..50));
}

#[test]
fn a_final_save_from_the_stop_hook_runs_before_a_drop_returns() {
    struct Saver(Count);
    impl Actor for Saver {
        type Message = ();
        fn message(&mut self, (): (), _: &mut Context<Self>) {}
        fn stopped(&mut self, _: &Exit, cx: &mut Context<Self>) {
            let saves = self.0.clone();
            cx.offload_then(move || saves.add(1), |_, _, _| ());
        }
    }

    let (runtime, saves) = (within(TEST_TIMEOUT), Count::default());
    for saves in [(); 10].map(|()| saves.clone()) {
        runtime.spawn(|| Saver(saves)).unwrap();
    }
    drop(runtime);
    assert_eq!(saves.get(), 10);
}

#[test]
fn a_peer_that_never_reads_cannot_outlast_the_deadline() {
    let runtime = within(SHORT);
    let (_client, peer) =
        Server::echo(&limited(&runtime, |limits| limits.stall = Duration::MAX)).connect();
    inside(&peer, |cx| cx.write_bytes(&vec![0; 1 << 20]));
    assert!(runtime.shutdown().unwrap().timed_out);
    assert_matches!(peer.join(TEST_TIMEOUT), Ok(Exit::TimedOut));
}

#[test]
fn a_stuck_job_cannot_outlast_the_deadline_and_those_behind_it_are_reported() {
    let (runtime, latch) = (within(SHORT), Latch::default());
    let jobs = [(); 4].map(|()| latch.job());
    inside(&puppet(&runtime), |cx| jobs.map(|job| cx.offload_then(job, |_, _, _| ())));
    wait_until("the first job runs", || runtime.snapshot().pools[0].started_jobs == 1);
    let report = runtime.shutdown().unwrap();
    assert_eq!((report.timed_out, report.abandoned_jobs), (true, 3));
    assert!(report.stuck_threads.contains(&"worker-0".into()));
    latch.open();
}

#[test]
fn an_actor_that_messages_itself_for_ever_cannot_outlast_the_deadline() {
    let runtime = within(SHORT);
    let actor = handler(&runtime, |(), cx| drop(cx.addr().send(())));
    actor.send(()).unwrap();
    assert!(runtime.shutdown().unwrap().timed_out);
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Shutdown));
}

#[test]
fn a_stuck_loop_cannot_outlast_the_deadline_or_strand_those_who_wait_on_it() {
    let runtime = within(SHORT);
    let owner_loop = nth(&runtime, 0);
    let asked = handler(&owner_loop, |reply: Reply<()>, _| reply.send(()));
    let blocked = Latch::block(&owner_loop);
    let queued = runtime.snapshot().loops[0].queued_mail;
    let asker = thread::spawn(move || asked.ask(TEST_TIMEOUT, |reply| reply));
    wait_until("the ask is queued", || runtime.snapshot().loops[0].queued_mail > queued);
    assert!(runtime.shutdown().unwrap().stuck_threads.contains(&"loop-0".into()));
    assert_eq!(asker.join().unwrap(), Err(Failure::Closed));
    blocked.open();
}

#[test]
fn a_shutdown_from_a_loop_goes_on_in_the_background() {
    let runtime = within(TEST_TIMEOUT);
    let actor = puppet(&runtime);
    let result = inside(&actor, |_| runtime.shutdown());
    assert_matches!(result, Err(Error::Failed(Failure::WouldBlock)));
    assert_matches!(actor.join(TEST_TIMEOUT), Ok(Exit::Shutdown));
}
