//! Installed servers. Each replaces this process, so that the harness reads its CPU time.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use super::bind_listener;
use crate::common::server::LISTEN_ADDRESS;
use crate::common::{Options, WORKER_COUNT};
use crate::process::run_tool;

const NETTY_SOURCES: [(&str, &str); 4] = [
    ("Chat.java", include_str!("../../netty/Chat.java")),
    ("Echo.java", include_str!("../../netty/Echo.java")),
    ("InFlightLimiter.java", include_str!("../../netty/InFlightLimiter.java")),
    ("Server.java", include_str!("../../netty/Server.java")),
];

/// Netty's documented switches for speed: no debugging checks, and direct buffer access.
const JVM_OPTIONS: [&str; 7] = [
    "-Dio.netty.leakDetection.level=disabled",
    "-Dio.netty.buffer.checkAccessible=false",
    "-Dio.netty.buffer.checkBounds=false",
    "-Dio.netty.tryReflectionSetAccessible=true",
    "--add-opens=java.base/java.nio=ALL-UNNAMED",
    "--add-opens=java.base/sun.nio.ch=ALL-UNNAMED",
    "--add-opens=java.base/jdk.internal.misc=ALL-UNNAMED",
];

pub fn exec_netty(options: &Options) -> Result<()> {
    let jars = env::var("NETTY_CLASSPATH").context("NETTY_CLASSPATH must list Netty 4.2's jars")?;
    let classpath = format!("{}:{jars}", options.directory.display());
    if !options.directory.join("Server.class").exists() {
        for (name, source) in NETTY_SOURCES {
            fs::write(options.directory.join(name), source)?;
        }
        let server = options.directory.join("Server.java");
        run_tool(Command::new("javac").args(["-cp", &classpath]).arg(server))?;
    }
    let mut java = Command::new("java");
    java.args(JVM_OPTIONS).args(["-cp", &classpath, "Server", &options.program]);
    Err(java.arg(WORKER_COUNT.to_string()).exec()).context("cannot run java")
}

/// nginx opens and reads files on its loop, as it does by default.
pub fn exec_nginx_files(options: &Options) -> Result<()> {
    let location = format!("root {}; sendfile on; tcp_nopush on;", options.directory.display());
    exec_nginx(options, "", &location)
}

pub fn exec_nginx_gateway(options: &Options) -> Result<()> {
    let upstream = format!(
        "upstream backend {{ server {}; keepalive 1024; keepalive_requests 1000000000; }}",
        options.get_upstream()?
    );
    let location = r#"proxy_pass http://backend; proxy_http_version 1.1;
        proxy_set_header Connection ""; proxy_set_header Host $http_host;"#;
    exec_nginx(options, &upstream, location)
}

/// `http` goes in the block of that name, and `location` in the block that serves every path.
fn exec_nginx(options: &Options, http: &str, location: &str) -> Result<()> {
    let address = TcpListener::bind(LISTEN_ADDRESS)?.local_addr()?;
    let temp_paths = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
        .map(|kind| format!("{kind}_temp_path temp;"))
        .concat();
    let config = format!(
        "daemon off; master_process off; pid nginx.pid; error_log stderr notice;
        events {{ worker_connections 4096; }}
        http {{ access_log off; keepalive_requests 1000000000; {temp_paths} {http}
            server {{ listen {address}; location / {{ {location} }} }}
        }}"
    );
    fs::write(options.directory.join("nginx.conf"), config)?;
    let mut nginx = Command::new("/usr/sbin/nginx");
    nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(&options.directory);
    exec_server(nginx, address, "getrlimit")
}

/// A TCP proxy with pipes as large as pinloop's. `splice-auto` is slower on bulk data.
pub fn exec_haproxy(options: &Options) -> Result<()> {
    // haproxy logs nothing after it binds, so it inherits a socket that is already listening.
    let listener = bind_listener()?;
    let address = listener.local_addr()?;
    let config = format!(
        "global
            nbthread 1
            maxconn 4096
            tune.pipesize 262144
        listen relay
            bind fd@0
            option splice-request
            option splice-response
            timeout connect 10s
            timeout client 10m
            timeout server 10m
            server backend {}\n",
        options.get_upstream()?
    );
    let config_path = options.directory.join("haproxy.conf");
    fs::write(&config_path, config)?;
    let mut haproxy = Command::new("/usr/sbin/haproxy");
    haproxy.args(["-db", "-V", "-f"]).arg(config_path).stdin(OwnedFd::from(listener));
    exec_server(haproxy, address, "as the polling mechanism")
}

/// Prints `listening on ADDR` when the server logs `ready_text`.
fn exec_server(mut server: Command, address: SocketAddr, ready_text: &str) -> Result<()> {
    let (log, writer) = std::io::pipe()?;
    let script = format!("s/.*{ready_text}.*/listening on {address}/p");
    Command::new("sed").args(["-un", &script]).stdin(log).spawn()?;
    let stderr = writer.try_clone()?;
    let error = server.stdout(writer).stderr(stderr).exec();
    Err(error).with_context(|| format!("cannot run {}", server.get_program().display()))
}
