//! What a handler can know about its client's connection.

use std::net::SocketAddr;
use std::sync::Arc;

use pinloop::{Address, StreamHandle};
#[cfg(feature = "tls")]
use rustls::pki_types::CertificateDer;

/// The client of a request. [`Server`](super::Server) adds it to each request's extensions, so an
/// axum handler takes it as `Extension<PeerInfo>`. It is cheap to clone.
#[derive(Clone, Debug)]
#[doc(alias = "RemoteAddr", alias = "TcpConnectInfo", alias = "TlsConnectInfo")]
pub struct PeerInfo(Arc<Peer>);

#[derive(Debug)]
struct Peer {
    address: Option<Address>,
    #[cfg(feature = "tls")]
    tls: Option<TlsIdentity>,
}

#[cfg(feature = "tls")]
#[derive(Debug)]
struct TlsIdentity {
    certificates: Vec<CertificateDer<'static>>,
    server_name: Option<String>,
}

impl PeerInfo {
    pub(super) async fn from_stream(handle: &StreamHandle) -> Self {
        Self(Arc::new(Peer {
            address: handle.peer_address(),
            #[cfg(feature = "tls")]
            tls: handle.with_stage(read_identity).await,
        }))
    }

    /// The client's address. `None` if it had reset the connection before that started.
    pub fn address(&self) -> Option<&Address> {
        self.0.address.as_ref()
    }

    /// The client's IP address and port. `None` on a Unix socket.
    pub fn socket_addr(&self) -> Option<SocketAddr> {
        self.address()?.socket_addr()
    }

    /// Whether the connection has a `Tls` stage.
    pub fn is_tls(&self) -> bool {
        cfg_select! {
            feature = "tls" => self.0.tls.is_some(),
            _ => false,
        }
    }

    /// The client's certificate, then the rest of its chain. Empty if it presented none.
    #[cfg(feature = "tls")]
    pub fn certificates(&self) -> &[CertificateDer<'static>] {
        self.0.tls.as_ref().map_or(&[], |tls| &tls.certificates)
    }

    /// The name that the client asked for by SNI.
    #[cfg(feature = "tls")]
    pub fn server_name(&self) -> Option<&str> {
        self.0.tls.as_ref()?.server_name.as_deref()
    }
}

#[cfg(feature = "tls")]
fn read_identity(tls: &mut crate::tls::Tls) -> TlsIdentity {
    let server_name = match tls.session() {
        Some(rustls::Connection::Server(session)) => session.server_name().map(str::to_owned),
        _ => None,
    };
    TlsIdentity { certificates: tls.peer_certificates().to_vec(), server_name }
}
