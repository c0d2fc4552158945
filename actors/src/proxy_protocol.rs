//! The PROXY protocol, by which a load balancer passes on its client's address.

use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;

use pinloop::{Below, Stage};
use ppp::{PartialResult, v1, v2};

/// The longest header of version 1. One of version 2 gives its length, which is at most 64 KiB.
const LONGEST_LINE: usize = 107;
/// The version and command byte of a version 2 header by which the balancer speaks for itself.
const LOCAL_COMMAND: u8 = 0x20;

/// A stage that takes a header of version 1 or 2 off the front of the stream. Put it first, under
/// any TLS. A connection without a valid header fails its handshake.
///
/// Anyone can write such a header, so let only the balancer connect, as with
/// [`Listen::admit`](pinloop::Listen::admit).
///
/// ```
/// use pinloop::{Connection, Context, Listen};
/// use pinloop_actors::proxy_protocol::ProxyProtocol;
///
/// let listen = Listen::new("127.0.0.1:0").stage(ProxyProtocol::default);
///
/// fn client<C: Connection>(cx: &mut Context<C>) -> Option<std::net::SocketAddr> {
///     cx.stage::<ProxyProtocol>()?.source()
/// }
/// ```
#[derive(Debug, Default)]
pub struct ProxyProtocol {
    /// The header so far, and then what was read beyond it.
    input: Vec<u8>,
    header: Option<Header>,
}

#[derive(Debug, Default)]
struct Header {
    /// The source and the destination.
    addresses: Option<(SocketAddr, SocketAddr)>,
    extensions: Vec<(u8, Box<[u8]>)>,
}

impl ProxyProtocol {
    /// The client's address. `None` if the balancer speaks for itself, as in a health check, or if
    /// the client has no IP address.
    pub fn source(&self) -> Option<SocketAddr> {
        Some(self.header.as_ref()?.addresses?.0)
    }

    /// The address that the client connected to.
    pub fn destination(&self) -> Option<SocketAddr> {
        Some(self.header.as_ref()?.addresses?.1)
    }

    /// The value of a version 2 extension, such as 2 for the host name that the client asked for.
    pub fn extension(&self, kind: u8) -> Option<&[u8]> {
        self.header.as_ref()?.extensions.iter().find(|it| it.0 == kind).map(|it| &*it.1)
    }
}

impl Stage for ProxyProtocol {
    fn handshake(&mut self, below: &mut Below) -> io::Result<()> {
        while self.header.is_none() {
            let mut piece = [0; 512];
            match below.read(&mut piece)? {
                0 => return Err(invalid("the stream ended first")),
                length => self.input.extend_from_slice(&piece[..length]),
            }
            let parse = if self.input[0] == b'P' { parse_text } else { parse_binary };
            if let Some((header, length)) = parse(&self.input)? {
                (self.header, self.input) = (Some(header), self.input[length..].to_vec());
            }
        }
        Ok(())
    }

    fn read(&mut self, below: &mut Below, buffer: &mut [u8]) -> io::Result<usize> {
        if self.input.is_empty() {
            return below.read(buffer);
        }
        let length = self.input.as_slice().read(buffer)?;
        self.input = self.input[length..].to_vec();
        Ok(length)
    }

    fn take_unread(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.input)
    }
}

/// A whole header and its length, or `None` to wait for more.
type Parsed = io::Result<Option<(Header, usize)>>;

fn parse_text(input: &[u8]) -> Parsed {
    // The parser takes some lines that are cut short for broken ones.
    let Some(end) = memchr::memchr(b'\n', &input[..input.len().min(LONGEST_LINE)]) else {
        return if input.len() < LONGEST_LINE { Ok(None) } else { Err(invalid("it is too long")) };
    };
    // The rest of an UNKNOWN line must be ignored, but the parser limits its fields.
    if input.starts_with(b"PROXY UNKNOWN ") && input[..end].ends_with(b"\r") {
        return Ok(Some((Header::default(), end + 1)));
    }
    let header = v1::Header::try_from(&input[..=end]).map_err(invalid)?;
    let addresses = match header.addresses {
        v1::Addresses::Tcp4(it) => Some(ipv4(it)),
        v1::Addresses::Tcp6(it) => Some(ipv6(it)),
        v1::Addresses::Unknown => None,
    };
    Ok(Some((Header { addresses, extensions: Vec::new() }, end + 1)))
}

fn parse_binary(input: &[u8]) -> Parsed {
    let parsed = parse_addresses_and_extensions(input);
    // LOCAL is valid with any family and any block, but the parser checks both.
    let (Err(_), Some([LOCAL_COMMAND, rest @ ..])) =
        (&parsed, input.strip_prefix(v2::PROTOCOL_PREFIX))
    else {
        return parsed;
    };
    let [_family, high, low, block @ ..] = rest else { return Ok(None) };
    let block_length = usize::from(u16::from_be_bytes([*high, *low]));
    let length = input.len() - block.len() + block_length;
    Ok((length <= input.len()).then(|| (Header::default(), length)))
}

fn parse_addresses_and_extensions(input: &[u8]) -> Parsed {
    let header = match v2::Header::try_from(input) {
        Err(error) if error.is_incomplete() => return Ok(None),
        header => header.map_err(invalid)?,
    };
    let addresses = match (header.command, header.addresses) {
        (v2::Command::Proxy, v2::Addresses::IPv4(it)) => Some(ipv4(it)),
        (v2::Command::Proxy, v2::Addresses::IPv6(it)) => Some(ipv6(it)),
        _ => None,
    };
    let extensions = header.tlvs().map(|it| it.map(|it| (it.kind, it.value.into())));
    let extensions = extensions.collect::<Result<_, _>>().map_err(invalid)?;
    Ok(Some((Header { addresses, extensions }, header.len())))
}

fn ipv4(it: v2::IPv4) -> (SocketAddr, SocketAddr) {
    (
        (it.source_address, it.source_port).into(),
        (it.destination_address, it.destination_port).into(),
    )
}

fn ipv6(it: v2::IPv6) -> (SocketAddr, SocketAddr) {
    (
        (it.source_address, it.source_port).into(),
        (it.destination_address, it.destination_port).into(),
    )
}

fn invalid(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("no valid PROXY header: {cause}"))
}
