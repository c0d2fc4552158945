//! A reverse proxy: HTTP/1.1 and HTTP/2 on one port, in front of an HTTP/1.1 server.
//!
//! `Proxy` does the forwarding: it pools connections on each loop, streams bodies both ways, and
//! passes WebSockets through. A signal lets the requests in progress finish.

#[path = "../common/mod.rs"]
mod common;
#[path = "../common/identity.rs"]
mod identity;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use hyper::http::uri::Authority;
use pinloop::Listen;
use pinloop_actors::hyper::{ClientBuilder, Proxy, Server};
use pinloop_actors::tls::Tls;

#[derive(clap::Args)]
struct Settings {
    /// The server to forward to
    #[arg(long, value_name = "HOST:PORT", value_parser = parse_upstream)]
    upstream: Authority,
    /// How long that server may be silent, before or during its response
    #[arg(long, value_name = "SECONDS", default_value_t = 30, value_parser = clap::value_parser!(u64).range(1..))]
    timeout: u64,
    /// Serves HTTPS with this certificate, then the rest of its chain
    #[arg(long, value_name = "PEM", requires = "key")]
    cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, value_name = "PEM", requires = "cert")]
    key: Option<PathBuf>,
}

fn parse_upstream(text: &str) -> Result<Authority, &'static str> {
    let authority = text.parse::<Authority>().ok();
    authority.filter(|it| it.port().is_some() && !text.contains('@')).ok_or("expected HOST:PORT")
}

fn main() -> ExitCode {
    common::serve(|runtime, options: common::Options<Settings>| {
        let Settings { upstream, timeout, cert, key } = options.extra;
        let mut listen = Listen::new(options.listen);
        if let Some((cert, key)) = cert.zip(key) {
            let mut config = identity::server_config(&cert, &key)?;
            config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
            let config = Arc::new(config);
            // HTTP marks its own ends.
            listen = listen.stage(move || Tls::server(config.clone()).allow_bare_eof());
        }
        let client = ClientBuilder::new().timeout(Duration::from_secs(timeout)).build(runtime)?;
        let proxy = Proxy::new(client, &format!("http://{upstream}"))?;
        Ok(Server::new().listen(runtime, listen, proxy)?.address().clone())
    })
}
