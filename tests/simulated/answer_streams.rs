//! Asks that are answered with many items.

use pinloop::sim::Sim;
use pinloop::{Addr, Capacity, Failure, Outcome, StreamReply};

use crate::common::fixtures::{Count, handler, limited, numbered, puppet};
use crate::common::script::{Notes, On, script};
use crate::tasks::run;
use crate::{AT, SECOND, sims};

const LENGTH: usize = 10_000;

/// Answers a number with that many lines, and any other line with itself.
fn serve_rows(sim: &Sim, made: &Count) {
    let made = made.clone();
    let few = limited(sim, |limits| limits.requests = Capacity::items(1, 2));
    let table = handler(&few, move |(rows, reply): (usize, StreamReply<String>), cx| {
        let made = made.clone();
        let rows = (0..rows).map(|row| numbered(row, LENGTH));
        cx.answer_from(reply, rows.inspect(move |_| _ = made.add(1)));
    });
    let session = script(move |on, cx| {
        let On::Line(line) = on else { return };
        let Ok(rows) = line.parse() else { return cx.write(line) };
        let answers = table.ask_stream(8, |reply| (rows, reply));
        cx.spawn(async |me| {
            let mut answers = answers?;
            while let Some(row) = answers.next().await? {
                me.write(row).await?;
            }
            Ok(())
        });
    });
    sim.listen(AT, session).unwrap();
}

#[test]
fn items_keep_their_request_s_place() {
    for sim in sims(2) {
        serve_rows(&sim, &Count::default());
        let mut client = sim.client(AT).unwrap();
        client.send("40\ninline\n0\n3\n");
        (0..40).for_each(|row| assert!(client.line() == numbered(row, LENGTH)));
        assert_eq!(client.line(), "inline");
        (0..3).for_each(|row| assert!(client.line() == numbered(row, LENGTH)));
    }
}

#[test]
fn slow_readers_hold_neither_the_only_worker_nor_the_answering_actor() {
    let (sim, made) = (Sim::builder().workers(1).simulate(1).unwrap(), Count::default());
    serve_rows(&sim, &made);
    let mut slow = [(); 5].map(|()| sim.client(AT).unwrap());
    slow.iter_mut().for_each(|client| client.send("1000000\n"));
    sim.advance(SECOND);
    assert!(made.get() * LENGTH < 5 << 20, "{}", made.get());

    let mut quick = sim.client(AT).unwrap();
    quick.send("100\n");
    (0..100).for_each(|row| assert!(quick.line() == numbered(row, LENGTH)));
    assert!(sim.elapsed() < 2 * SECOND);

    let before = made.get();
    slow.into_iter().for_each(|client| client.reset());
    sim.advance(SECOND);
    assert!(made.get() <= before + 5 * 8 && sim.snapshot().pools[0].queued_jobs == 0);
}

/// The items, and how the stream ended.
fn collect(sim: &Sim, from: Addr<StreamReply<u32>>) -> (Vec<u32>, Outcome<()>) {
    let all = run(sim, &puppet(sim), async move |_| {
        let (mut answers, mut items) = (from.ask_stream(2, |reply| reply)?, Vec::new());
        loop {
            match answers.next().await {
                Ok(Some(item)) => items.push(item),
                end => return Ok((items, end.map(drop))),
            }
        }
    });
    all.unwrap()
}

#[test]
fn a_stream_says_how_it_ended_after_its_items() {
    let sim = Sim::new(1);
    let from_a_task = handler(&sim, |mut reply: StreamReply<u32>, cx| {
        cx.spawn_background(async |_| {
            for item in 0..5 {
                reply.send(item).await?;
            }
            reply.finish();
            Ok(())
        });
    });
    assert_eq!(collect(&sim, from_a_task), (vec![0, 1, 2, 3, 4], Ok(())));

    let dropped = handler(&sim, |reply: StreamReply<u32>, _| {
        let sent = [1, 2, 3].map(|item| reply.try_send(item).map_err(Failure::from));
        assert_eq!(sent, [Ok(()), Ok(()), Err(Failure::Full)]);
    });
    assert_eq!(collect(&sim, dropped), (vec![1, 2], Err(Failure::Unanswered)));

    let panics = handler(&sim, |reply, cx| {
        cx.answer_from(reply, (0..5).inspect(|item| assert!(*item < 3, "too far")));
    });
    let failure = Failure::Panicked("too far".into());
    assert_eq!(collect(&sim, panics.clone()), (vec![0, 1, 2], Err(failure)));
    assert!(!panics.is_closed());
}

#[test]
fn items_that_were_never_taken_are_dead_letters_and_later_ones_are_refused() {
    let ((letters, note), (refusals, refuse)) = (Notes::<u32>::pair(), Notes::pair());
    let builder = Sim::builder();
    let builder = builder.on_dead_letter(move |dead| note.add(*dead.message.downcast().unwrap()));
    let sim = builder.simulate(1).unwrap();
    let counter = handler(&sim, move |mut reply: StreamReply<u32>, cx| {
        let refuse = refuse.clone();
        cx.spawn_background(async move |_| {
            for item in 0.. {
                if let Err(refused) = reply.send(item).await {
                    refuse.add((refused.message, refused.reason, reply.is_closed()));
                    break;
                }
            }
            Ok(())
        });
    });
    let answers = counter.ask_stream(2, |reply| reply).unwrap();
    sim.settle();
    drop(answers);
    sim.settle();
    assert_eq!((letters.all(), refusals.all()), (vec![0, 1], vec![(2, Failure::Closed, true)]));
}
