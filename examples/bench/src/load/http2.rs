//! HTTP/2 requests from h2load, which checks each status and the total length of the bodies.

use std::process::Command;

use anyhow::ensure;

use super::{Generator, Slice, Target, repeat_for};
use crate::common::server::HTTP_BODY;
use crate::process::run_tool;

/// The requests of one run of h2load, which opens its own connections.
const REQUEST_COUNT: u64 = 8_000;

pub fn start_requests(target: &Target) -> Generator {
    let arguments = format!("-n{REQUEST_COUNT} -N10 -c8 -m16 http://{}/", target.address);
    let body_bytes = REQUEST_COUNT * HTTP_BODY.len() as u64;
    let expected = [format!(" {REQUEST_COUNT} 2xx"), format!("({body_bytes}) data")];
    let run_h2load = move || {
        let report = run_tool(Command::new("h2load").args(arguments.split(' ')))?;
        ensure!(expected.iter().all(|text| report.contains(text)), "h2load reported: {report}");
        Ok(REQUEST_COUNT)
    };
    Box::new(move |duration| Ok(Slice::Count(repeat_for(duration / 2, &run_h2load)?)))
}
