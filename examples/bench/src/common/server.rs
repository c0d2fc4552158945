//! Server code that runs unchanged on pinloop and on tokio.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::routing::get;
use hyper::http::uri::{Authority, Scheme};
use hyper::{Request, Uri};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::crypto::{CryptoProvider, ring};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

pub const LISTEN_ADDRESS: SocketAddr =
    SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);
pub const HTTP_BODY: &str = "Hello, world\n";

/// Tells the harness that the server accepts connections.
pub fn print_address(address: impl std::fmt::Display) {
    println!("listening on {address}");
}

/// The plain read-write loop of the `stream` rows.
pub async fn echo_bytes(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    while let length @ 1.. = stream.read(&mut buffer).await? {
        stream.write_all(&buffer[..length]).await?;
    }
    Ok(())
}

pub fn build_router() -> Router {
    Router::new().route("/", get(async || HTTP_BODY))
}

/// Addresses `request` to `upstream`.
pub fn set_upstream<B>(mut request: Request<B>, upstream: &Authority) -> Request<B> {
    let mut parts = std::mem::take(request.uri_mut()).into_parts();
    parts.scheme = Some(Scheme::HTTP);
    parts.authority = Some(upstream.clone());
    *request.uri_mut() = Uri::from_parts(parts).expect("the request has a path");
    request
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds fast anywhere")]
pub fn get_tls_provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

pub fn load_tls_config(directory: &Path) -> Result<Arc<ServerConfig>> {
    let certificate = CertificateDer::from_pem_file(directory.join("cert.pem"))?;
    let key = PrivateKeyDer::from_pem_file(directory.join("key.pem"))?;
    let config = ServerConfig::builder_with_provider(get_tls_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate], key)?;
    Ok(Arc::new(config))
}

/// Returns the file that a request line names. Each file is named for its length.
pub fn parse_file_request(directory: &Path, line: &[u8]) -> Option<PathBuf> {
    let (name, _) = str::from_utf8(line).ok()?.strip_prefix("GET /")?.split_once(' ')?;
    name.parse::<u64>().is_ok().then(|| directory.join(name))
}

pub fn format_response_head(length: u64) -> String {
    format!("HTTP/1.1 200 OK\r\nContent-Length: {length}\r\n\r\n")
}
