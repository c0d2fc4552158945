//! The headers that a proxy removes, rewrites and adds (RFC 9110, 7.6).

use hyper::Version;
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, FORWARDED, HeaderMap, HeaderName, HeaderValue,
    PROXY_AUTHENTICATE, PROXY_AUTHORIZATION, TE, TRAILER, TRANSFER_ENCODING, UPGRADE, VIA,
};

use crate::hyper::PeerInfo;

const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
pub(super) const X_FORWARDED_HOST: HeaderName = HeaderName::from_static("x-forwarded-host");
const X_FORWARDED_PROTO: HeaderName = HeaderName::from_static("x-forwarded-proto");

/// The fields that apply to one connection, besides those that `Connection` names.
static HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// Returns the items of a comma-separated list, which may span several header lines.
fn split_list(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    let items = lines.flat_map(|line| line.as_bytes().split(|&byte| byte == b','));
    items.map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

pub(super) fn has_token(headers: &HeaderMap, name: HeaderName, token: &str) -> bool {
    split_list(headers, name).any(|item| item.eq_ignore_ascii_case(token.as_bytes()))
}

/// Whether the body still has a transfer coding: hyper decodes only one final `chunked`.
pub(super) fn has_unsupported_coding(headers: &HeaderMap) -> bool {
    let mut codings = split_list(headers, TRANSFER_ENCODING);
    codings.next().is_some_and(|coding| !coding.eq_ignore_ascii_case(b"chunked"))
        || codings.next().is_some()
}

/// Removes the headers of the previous hop, and sets the framing of the next.
/// Returns the names to remove from the trailers.
pub(super) fn remove_hop_by_hop(headers: &mut HeaderMap, has_body: bool) -> Box<[HeaderName]> {
    let may_have_trailers = has_body
        && (headers.contains_key(TRANSFER_ENCODING)
            || headers.contains_key(TRAILER)
            || !headers.contains_key(CONTENT_LENGTH));
    let mut names: Vec<_> = split_list(headers, CONNECTION)
        .filter(|name| !name.eq_ignore_ascii_case(b"keep-alive"))
        .filter_map(|name| HeaderName::from_bytes(name).ok())
        .collect();
    for name in names.iter().chain(&HOP_BY_HOP) {
        headers.remove(name);
    }
    if has_body && headers.contains_key(TRAILER) {
        // HTTP/2 allows trailers after a body with a length, and HTTP/1.1 does not.
        headers.remove(CONTENT_LENGTH);
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    } else if let Some(length) = find_repeated_length(headers) {
        headers.insert(CONTENT_LENGTH, length);
    }
    if may_have_trailers {
        names.extend_from_slice(&HOP_BY_HOP);
    }
    names.into()
}

/// hyper accepts a `Content-Length` that repeats one value, which must not be forwarded as it is
/// (RFC 9110, 8.6).
fn find_repeated_length(headers: &HeaderMap) -> Option<HeaderValue> {
    HeaderValue::from_bytes(split_list(headers, CONTENT_LENGTH).nth(1)?).ok()
}

/// HTTP/2 may split `Cookie` into several lines, and HTTP/1.1 may not (RFC 9113, 8.2.3).
pub(super) fn join_cookies(headers: &mut HeaderMap) {
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let lines: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&lines.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}

/// Describes the client's hop. A client can claim anything, so its own claims are removed.
pub(super) fn add_forwarding(headers: &mut HeaderMap, version: Version, peer: Option<&PeerInfo>) {
    headers.remove(FORWARDED);
    headers.remove(X_FORWARDED_HOST);
    let address = peer.and_then(PeerInfo::socket_addr);
    let ip = address.and_then(|address| address.ip().to_canonical().to_string().try_into().ok());
    headers.insert(X_FORWARDED_FOR, ip.unwrap_or(HeaderValue::from_static("unknown")));
    let scheme = if peer.is_some_and(PeerInfo::is_tls) { "https" } else { "http" };
    headers.insert(X_FORWARDED_PROTO, HeaderValue::from_static(scheme));
    let via = match version {
        Version::HTTP_10 => "1.0 pinloop",
        Version::HTTP_2 => "2 pinloop",
        _ => "1.1 pinloop",
    };
    headers.append(VIA, HeaderValue::from_static(via));
}

pub(super) fn add_websocket_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, HeaderValue::from_static("upgrade"));
    headers.insert(UPGRADE, HeaderValue::from_static("websocket"));
}
