//! Rate shaping, on the simulator's clock.

use pinloop::Listen;
use pinloop::sim::{self, Sim};
use pinloop_actors::throttle::Throttle;

use crate::common::script::{echo, script};

/// The seconds that it takes to have `bytes` echoed, after a silence that must earn nothing.
fn seconds(seed: u64, stages: &[Throttle], bytes: usize) -> f64 {
    let sim = Sim::new(seed);
    let add = |listen: Listen, stage: Throttle| listen.stage(move || stage.clone());
    let listen = stages.iter().cloned().fold(Listen::new("127.0.0.1:0"), add);
    let mut client = sim.client(sim.listen(listen, script(echo)).unwrap().address()).unwrap();
    client.send("\n");
    client.line();
    sim.advance(std::time::Duration::from_secs(60));

    let (text, start) = ("123456789\n".repeat(bytes / 10), sim.elapsed());
    client.send(&text);
    client.close_write();
    assert!(client.rest().unwrap() == text.as_bytes());
    (sim.elapsed() - start).as_secs_f64()
}

#[test]
fn each_direction_keeps_to_its_rate_and_a_close_waits_for_it() {
    let inbound = |rate| Throttle::default().inbound(rate).unwrap();
    let outbound = |rate| Throttle::default().outbound(rate).unwrap();
    for seed in sim::seeds(5) {
        for (stages, bytes) in [
            (vec![inbound(1000)], 50_000),
            (vec![outbound(1000)], 50_000),
            (vec![inbound(1).outbound(2).unwrap()], 40),
            (vec![outbound(1500), inbound(7000), outbound(1000)], 50_000),
        ] {
            let took = seconds(seed, &stages, bytes);
            let expected = if bytes == 40 { 42.0..46.0 } else { 49.8..51.0 };
            assert!(expected.contains(&took), "{stages:?} took {took} s");
        }
    }
}

#[test]
fn a_rate_of_zero_is_refused() {
    let error = Throttle::default().outbound(0).unwrap_err();
    assert_eq!(error.to_string(), "bad configuration: a rate must be above zero");
}
