//! What a client sends and expects, and how its connection starts.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use tokio_rustls::rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio_rustls::rustls::{ClientConfig, ClientConnection, RootCertStore};
use tokio_tungstenite::tungstenite;

use super::client::{Stream, connect};
use super::script::{Script, WILDCARD, build_text};
use super::{LINE_LENGTH, Target};
use crate::common::server::{HTTP_BODY, get_tls_provider};

#[derive(Clone, Copy)]
pub enum Protocol {
    /// Numbered lines of this length, including the newline.
    Lines(usize),
    /// Numbered lines over TLS 1.3.
    Tls,
    /// Numbered text messages.
    WebSocket,
    /// `GET /`.
    Http,
    /// A `GET` of a file of this length.
    File(usize),
}

impl Protocol {
    pub fn build_script(self, target: &Target) -> Result<Script> {
        match self {
            Self::Lines(length) => Ok(Script::from_line_length(length)),
            Self::Tls => Ok(Script::from_line_length(LINE_LENGTH)),
            Self::WebSocket => Ok(Script::new(build_websocket_exchange)),
            Self::Http => build_http_script(target, "", HTTP_BODY.as_bytes()),
            Self::File(length) => {
                let content = build_text(0, length);
                let path = target.directory.join(length.to_string());
                // A rewrite would change the `Last-Modified` header that nginx has already sent.
                if !path.exists() {
                    fs::write(path, &content)?;
                }
                build_http_script(target, &length.to_string(), &content)
            }
        }
    }

    /// Connects, and completes the protocol's handshake.
    pub fn open_stream(self, target: &Target) -> Result<Stream> {
        let mut socket = connect(target.address)?;
        match self {
            Self::Tls => {
                let mut roots = RootCertStore::empty();
                roots.add(CertificateDer::from_pem_file(target.directory.join("cert.pem"))?)?;
                let config = ClientConfig::builder_with_provider(get_tls_provider())
                    .with_safe_default_protocol_versions()?
                    .with_root_certificates(roots)
                    .with_no_client_auth();
                let mut session = ClientConnection::new(Arc::new(config), "localhost".try_into()?)?;
                session.complete_io(&mut socket).context("the TLS handshake")?;
                return Stream::new(socket, Some(Box::new(session)));
            }
            Self::WebSocket => {
                let url = format!("ws://{}/", target.address);
                tungstenite::client(url, socket.try_clone()?).context("the WebSocket handshake")?;
            }
            _ => {}
        }
        Stream::new(socket, None)
    }
}

/// A final text frame: masked from the client, and unmasked from the server.
fn build_websocket_exchange(index: usize) -> (Vec<u8>, Vec<u8>) {
    const { assert!(LINE_LENGTH < 126, "the length must fit in the second byte") };
    let text = build_text(index, LINE_LENGTH);
    let mask = [0x37, 0xFA, 0x21, index as u8];
    let masked: Vec<u8> = text.iter().zip(mask.iter().cycle()).map(|(a, b)| a ^ b).collect();
    (
        [&[0x81, 0x80 | LINE_LENGTH as u8], &mask[..], &masked].concat(),
        [&[0x81, LINE_LENGTH as u8], &text[..]].concat(),
    )
}

/// Servers send different headers, so the first response's head is the pattern for the rest.
fn build_http_script(target: &Target, path: &str, body: &[u8]) -> Result<Script> {
    let request = format!("GET /{path} HTTP/1.1\r\nHost: localhost\r\n\r\n").into_bytes();
    let mut stream = BufReader::new(connect(target.address)?);
    stream.get_mut().write_all(&request)?;
    let mut head = Vec::new();
    while !head.ends_with(b"\r\n\r\n") {
        let length = stream.read_until(b'\n', &mut head)?;
        ensure!(length > 0, "the response ended after `{}`", head.escape_ascii());
    }
    ensure!(head.starts_with(b"HTTP/1.1 200 "), "the response was `{}`", head.escape_ascii());
    stream.read_exact(&mut vec![0; body.len()])?;
    if let Some(index) = memmem::find(&head.to_ascii_lowercase(), b"\ndate:") {
        for byte in head[index + 6..].iter_mut().take_while(|byte| **byte != b'\r') {
            *byte = WILDCARD;
        }
    }
    Ok(Script::new(|_| (request.clone(), [&head, body].concat())))
}
