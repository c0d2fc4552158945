//! Validates a request's target and `Host` (RFC 9112, 3.2; RFC 9113, 8.3.1).

use std::net::Ipv6Addr;

use hyper::header::{HOST, HeaderValue};
use hyper::{Method, Request, Version};

/// Returns the host that the request is for, or why the request is invalid. Only HTTP/1.0 may
/// name no host.
pub(super) fn validate_target<B>(
    request: &Request<B>,
) -> Result<Option<HeaderValue>, &'static str> {
    let uri = request.uri();
    if request.method() == Method::CONNECT {
        return Err("CONNECT is not supported");
    } else if !matches!(uri.scheme_str(), None | Some("http" | "https")) {
        return Err("the scheme of the request target is not http or https");
    } else if !uri.path().starts_with('/')
        && (uri.path() != "*" || request.method() != Method::OPTIONS)
    {
        return Err("the request target has no path");
    }

    let mut hosts = request.headers().get_all(HOST).iter();
    let host = hosts.next();
    let is_http2 = request.version() == Version::HTTP_2;
    let is_optional =
        request.version() == Version::HTTP_10 || (is_http2 && uri.authority().is_some());
    if hosts.next().is_some() || (host.is_none() && !is_optional) {
        return Err("a request needs exactly one Host header");
    } else if host.is_some_and(|host| !is_valid_host(host.as_bytes())) {
        return Err("the Host header is not HOST[:PORT]");
    }

    let Some(authority) = uri.authority().map(|authority| authority.as_str().as_bytes()) else {
        return Ok(host.cloned());
    };
    if is_http2 && host.is_some_and(|host| !host.as_bytes().eq_ignore_ascii_case(authority)) {
        return Err("the Host header differs from :authority");
    }
    match HeaderValue::from_bytes(authority) {
        Ok(host) if is_valid_host(authority) => Ok(Some(host)),
        _ => Err("the authority of the request target is not HOST[:PORT]"),
    }
}

/// Whether it is a host that is not empty and an optional port (RFC 3986, 3.2.2), without
/// userinfo. `Authority` accepts userinfo and any port, so it cannot decide this.
pub(super) fn is_valid_host(bytes: &[u8]) -> bool {
    let Ok(text) = str::from_utf8(bytes) else { return false };
    let (host, port) = match text.rsplit_once(':') {
        Some(parts) if !text.ends_with(']') => parts,
        _ => (text, ""),
    };
    let is_valid_port = port.is_empty()
        || (port.bytes().all(|byte| byte.is_ascii_digit()) && port.parse::<u16>().is_ok());
    is_valid_port
        && match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
            Some(literal) => literal.parse::<Ipv6Addr>().is_ok(),
            None => is_registered_name(host),
        }
}

/// It rejects a comma, which the grammar allows: that is how two `Host` headers look when joined.
fn is_registered_name(host: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~!$&'()*+;=%".contains(&byte);
    let is_escape = |rest: &str| {
        rest.as_bytes().first_chunk::<2>().is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit))
    };
    !host.is_empty() && host.bytes().all(is_allowed) && host.split('%').skip(1).all(is_escape)
}
