//! The headers of gRPC over HTTP/2 that affect timeouts.

use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::{HeaderMap, Version};

const MEDIA_TYPE: &str = "application/grpc";

pub(super) fn is_grpc(version: Version, headers: &HeaderMap) -> bool {
    version == Version::HTTP_2 && has_content_type(headers)
}

/// Whether the content type is gRPC's. gRPC-Web is a different protocol, and does not match.
pub(super) fn has_content_type(headers: &HeaderMap) -> bool {
    let suffix = headers
        .get(CONTENT_TYPE)
        .and_then(|value| value.as_bytes().strip_prefix(MEDIA_TYPE.as_bytes()));
    matches!(suffix, Some([] | [b'+' | b';', ..]))
}

/// Parses `grpc-timeout`: one to eight digits and a unit. `None` if it is absent or malformed.
pub(super) fn parse_timeout(headers: &HeaderMap) -> Option<Duration> {
    let (unit, digits) = headers.get("grpc-timeout")?.as_bytes().split_last()?;
    if digits.len() > 8 || !digits.iter().all(u8::is_ascii_digit) {
        return None;
    }
    let count = str::from_utf8(digits).ok()?.parse().ok()?;
    Some(match unit {
        b'H' => Duration::from_hours(count),
        b'M' => Duration::from_mins(count),
        b'S' => Duration::from_secs(count),
        b'm' => Duration::from_millis(count),
        b'u' => Duration::from_micros(count),
        b'n' => Duration::from_nanos(count),
        _ => return None,
    })
}

/// The trailers that end a call with `DEADLINE_EXCEEDED`.
pub(super) fn build_deadline_trailers() -> HeaderMap {
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("4"));
    trailers.insert("grpc-message", HeaderValue::from_static("grpc-timeout expired"));
    trailers
}

/// The same status, for a call whose response has not begun.
pub(super) fn build_deadline_headers() -> HeaderMap {
    let mut headers = build_deadline_trailers();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static(MEDIA_TYPE));
    headers
}
