//! The text form of a snapshot.

use std::collections::HashSet;

use pinloop::codec::Lines;
use pinloop::{Connection, Context, PoolConfig, Runtime};
use pinloop_actors::prometheus::render;

use crate::common::{Client, wait_until};

struct Pausing;

impl Connection for Pausing {
    type Codec = Lines;
    type Message = !;

    fn frame(&mut self, line: &[u8], cx: &mut Context<Self>) {
        cx.pause_reading();
        cx.write(line);
    }

    fn message(&mut self, _: !, _: &mut Context<Self>) {}
}

#[test]
fn the_figures_are_the_runtimes() {
    let runtime = Runtime::builder().loops(1).workers(3).build().unwrap();
    let listener = runtime.listen("127.0.0.1:0", || Pausing).unwrap();
    let address = listener.address();
    drop(Client::connect(address));
    wait_until("the first has left", || !listener.snapshot().exits.is_empty());
    let mut client = Client::connect(address);
    client.send("hi\n");
    assert_eq!(client.line(), "hi");

    let text = render(&runtime.snapshot());
    for line in [
        "# TYPE pinloop_loop_connections gauge",
        "# TYPE pinloop_loop_pauses_total counter",
        r#"pinloop_loop_connections{loop="loop-0"} 1"#,
        r#"pinloop_loop_pauses_total{loop="loop-0",reason="manual"} 1"#,
        r#"pinloop_loop_pauses_total{loop="loop-0",reason="mailbox"} 0"#,
        r#"pinloop_pool_workers{pool="worker"} 3"#,
        "# TYPE pinloop_loop_lag_seconds histogram",
        r#"pinloop_pool_job_wait_seconds_bucket{pool="worker",le="0.00001"} 0"#,
        r#"pinloop_pool_job_wait_seconds_bucket{pool="worker",le="+Inf"} 0"#,
        r#"pinloop_pool_job_wait_seconds_count{pool="worker"} 0"#,
        &format!(r#"pinloop_listener_received_bytes_total{{listener="{address}"}} 3"#),
        &format!(r#"pinloop_listener_exits_total{{listener="{address}",reason="peer_closed"}} 1"#),
    ] {
        assert!(text.lines().any(|found| found == line), "no {line} in\n{text}");
    }
}

#[test]
fn any_names_give_distinct_series_each_under_its_own_header() {
    let runtime = Runtime::builder().loops(2).extra_loops("a\"b\\c\nd", 1).build().unwrap();
    for _ in 0..2 {
        runtime.pool(PoolConfig::new("db", 1), || Ok::<_, !>(())).unwrap();
    }
    let text = render(&runtime.snapshot());
    assert!(text.contains(r#"{loop="a\"b\\c\nd-0"}"#), "{text}");
    assert!(text.contains(r#"{pool="db"}"#) && text.contains(r#"{pool="db#2"}"#), "{text}");

    let (mut seen, mut family) = (HashSet::new(), "");
    for line in text.lines().filter(|line| !line.starts_with("# HELP ")) {
        let (series, value) = line.rsplit_once(' ').unwrap();
        assert!(seen.insert(series), "{series} is there twice");
        if let Some(name) = series.strip_prefix("# TYPE ") {
            family = name;
        } else {
            let suffix = series.split('{').next().unwrap().strip_prefix(family).expect(series);
            assert!(["", "_bucket", "_sum", "_count"].contains(&suffix), "{series}");
            assert!(value.parse::<f64>().unwrap() >= 0.0);
        }
    }
}
