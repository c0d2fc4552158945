//! Answers `GET /` with a short text, and `GET /metrics` with the runtime's figures.

mod common;

use std::process::ExitCode;

use pinloop::{Connection, Context};
use pinloop_actors::http::{Http, Request};
use pinloop_actors::prometheus::{self, CONTENT_TYPE};

struct Site;

impl Connection for Site {
    type Codec = Http;
    type Message = !;

    fn frame(&mut self, request: Request, cx: &mut Context<Self>) {
        match (request.method(), request.path()) {
            ("GET" | "HEAD", "/") => cx.write(request.respond(200).text("Hello from pinloop\n")),
            ("GET" | "HEAD", "/metrics") => {
                // A snapshot visits every actor, so it is a job. Pipelined responses wait for it.
                let (loops, responder) = (cx.loops(), request.responder());
                let render = move || prometheus::render(&loops.snapshot());
                cx.offload_then(render, move |_, metrics, cx| match metrics {
                    Ok(metrics) => cx.write(responder.respond(200).body(CONTENT_TYPE, &metrics)),
                    Err(failure) => cx.write(responder.respond(503).text(&format!("{failure}\n"))),
                });
            }
            (_, "/" | "/metrics") => {
                let response = request.respond(405).headers(&[("Allow", "GET, HEAD")]);
                cx.write(response.text("only GET and HEAD are allowed\n"));
            }
            _ => cx.write(request.respond(404).text("not found: try / or /metrics\n")),
        }
    }
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options| {
        Ok(runtime.listen(options.listen, || Site)?.address().clone())
    })
}
