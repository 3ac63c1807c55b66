//! A request on its way through, and the replies that we make ourselves.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use futures_util::stream::{self, StreamExt};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, BodyStream, Full, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{StatusCode, Uri};
use percent_encoding::percent_decode_str;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::secret::Secret;

pub type Body = UnsyncBoxBody<Bytes, hyper::Error>;
pub type Response = hyper::Response<Body>;

pub const TOKEN_HEADER: HeaderName = HeaderName::from_static("x-consul-token");

/// Which token a request goes on with.
#[derive(Clone, Copy)]
pub enum TokenChange<'a> {
    Keep,
    Remove,
    Replace(&'a Secret),
}

pub struct Request {
    pub head: Parts,
    body: RequestBody,
}

enum RequestBody {
    /// It can be sent again.
    Buffered { bytes: Bytes, memory: Option<OwnedSemaphorePermit> },
    /// `None` once it has been sent.
    Streamed(Option<Body>),
}

impl Request {
    pub fn streamed(head: Parts, body: Body) -> Self {
        Self { head, body: RequestBody::Streamed(Some(body)) }
    }

    /// Reads the body into memory, unless it is over `limit` bytes or `memory` has too few permits left.
    pub async fn buffer(&mut self, limit: usize, memory: &Arc<Semaphore>) -> Result<(), hyper::Error> {
        let RequestBody::Streamed(slot) = &mut self.body else { return Ok(()) };
        let Some(body) = slot else { return Ok(()) };
        let hint = body.size_hint();
        if hint.exact() == Some(0) {
            self.body = RequestBody::Buffered { bytes: Bytes::new(), memory: None };
            return Ok(());
        }
        if hint.lower() > limit as u64 {
            return Ok(());
        }
        // Memory is taken as data arrives, so that a caller cannot reserve it by a header alone.
        let Ok(mut taken) = memory.clone().try_acquire_many_owned(0) else { return Ok(()) };
        let mut bytes = BytesMut::new();
        while let Some(frame) = body.frame().await {
            let Ok(data) = frame?.into_data() else { continue };
            bytes.extend_from_slice(&data);
            match memory.clone().try_acquire_many_owned(data.len() as u32) {
                Ok(more) if bytes.len() <= limit => taken.merge(more),
                _ => {
                    *slot = slot.take().map(|rest| prepend(bytes.freeze(), rest));
                    return Ok(());
                }
            }
        }
        self.body = RequestBody::Buffered { bytes: bytes.freeze(), memory: Some(taken) };
        Ok(())
    }

    pub fn buffered(&self) -> Option<&Bytes> {
        match &self.body {
            RequestBody::Buffered { bytes, .. } => Some(bytes),
            RequestBody::Streamed(_) => None,
        }
    }

    pub fn is_blocking_query(&self) -> bool {
        self.query("index").is_some()
    }

    /// The URI and the header values are slices of the 8 KiB buffer that they were read into, and keep all of it.
    pub fn release_read_buffer(&mut self) {
        if let Ok(uri) = self.head.uri.to_string().parse() {
            self.head.uri = uri;
        }
        for value in self.head.headers.values_mut() {
            if let Ok(copy) = HeaderValue::from_bytes(value.as_bytes()) {
                *value = copy;
            }
        }
    }

    /// A request of its own, with the body if that is buffered.
    pub fn detach(&mut self) -> Self {
        let body = match &mut self.body {
            RequestBody::Buffered { bytes, memory } => {
                RequestBody::Buffered { bytes: bytes.clone(), memory: memory.take() }
            }
            RequestBody::Streamed(body) => RequestBody::Streamed(body.take()),
        };
        Self { head: self.head.clone(), body }
    }

    /// The path as Consul routes it: decoded, and without empty, `.` and `..` segments.
    pub fn path(&self) -> Cow<'_, str> {
        clean_path(self.head.uri.path())
    }

    pub fn query(&self, name: &str) -> Option<Cow<'_, str>> {
        let pairs = form_urlencoded::parse(self.head.uri.query()?.as_bytes());
        pairs.into_iter().find(|(key, _)| key == name).map(|(_, value)| value)
    }

    pub fn header(&self, name: impl hyper::header::AsHeaderName) -> Option<&str> {
        self.head.headers.get(name)?.to_str().ok().filter(|value| !value.is_empty())
    }

    /// The token that Consul would take, looked for in Consul's order.
    pub fn token(&self) -> Option<Cow<'_, str>> {
        let in_query = self.query("token").filter(|token| !token.is_empty());
        in_query.or_else(|| self.header(TOKEN_HEADER).or(self.bearer_token()).map(Cow::Borrowed))
    }

    fn bearer_token(&self) -> Option<&str> {
        let (scheme, token) = self.header(AUTHORIZATION)?.split_once(' ')?;
        scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
    }

    /// `None` if the body was streamed, and has gone with an earlier copy.
    pub fn copy(&mut self, token: TokenChange) -> Option<hyper::Request<Body>> {
        let body = match &mut self.body {
            RequestBody::Buffered { bytes, .. } => full(bytes.clone()),
            RequestBody::Streamed(body) => body.take()?,
        };
        let mut copy = hyper::Request::new(body);
        *copy.method_mut() = self.head.method.clone();
        *copy.uri_mut() = self.head.uri.clone();
        *copy.headers_mut() = self.head.headers.clone();
        if let TokenChange::Keep = token {
            return Some(copy);
        }
        copy.headers_mut().remove(TOKEN_HEADER);
        if self.bearer_token().is_some() {
            copy.headers_mut().remove(AUTHORIZATION);
        }
        if self.query("token").is_some() {
            *copy.uri_mut() = without_token_parameter(&self.head.uri)?;
        }
        if let TokenChange::Replace(secret) = token {
            let mut value = HeaderValue::from_str(secret.expose()).ok()?;
            value.set_sensitive(true);
            copy.headers_mut().insert(TOKEN_HEADER, value);
        }
        Some(copy)
    }
}

fn clean_path(raw: &str) -> Cow<'_, str> {
    let decoded = percent_decode_str(raw).decode_utf8_lossy();
    if !decoded.contains("//") && !decoded.contains("/.") {
        return decoded;
    }
    let mut segments = Vec::new();
    for segment in decoded.split('/') {
        match segment {
            "" | "." => {}
            ".." => _ = segments.pop(),
            name => segments.push(name),
        }
    }
    format!("/{}", segments.join("/")).into()
}

/// The other parameters keep their spelling.
fn without_token_parameter(uri: &Uri) -> Option<Uri> {
    let is_token = |pair: &&str| form_urlencoded::parse(pair.as_bytes()).any(|(key, _)| key == "token");
    let others = Vec::from_iter(uri.query()?.split('&').filter(|pair| !is_token(pair)));
    format!("{}?{}", uri.path(), others.join("&")).parse().ok()
}

pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

fn prepend(start: Bytes, rest: Body) -> Body {
    StreamBody::new(stream::iter([Ok(Frame::data(start))]).chain(BodyStream::new(rest))).boxed_unsync()
}

/// Reads a reply's body, for a look at it. `None` if it is over `limit` bytes. Either way the reply stays whole.
pub async fn peek(response: &mut Response, limit: usize) -> Option<Bytes> {
    let mut body = std::mem::take(response.body_mut());
    let mut bytes = BytesMut::new();
    while bytes.len() <= limit {
        match body.frame().await {
            Some(Ok(frame)) => bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
            Some(Err(error)) => {
                *response.body_mut() =
                    prepend(bytes.freeze(), StreamBody::new(stream::iter([Err(error)])).boxed_unsync());
                return None;
            }
            None => {
                let bytes = bytes.freeze();
                *response.body_mut() = full(bytes.clone());
                return Some(bytes);
            }
        }
    }
    *response.body_mut() = prepend(bytes.freeze(), body);
    None
}

/// Drops `guard` when the reply's body has been sent or given up.
pub fn hold_during_body(response: Response, guard: impl Send + 'static) -> Response {
    response.map(|body| guarded(body, guard).boxed_unsync())
}

pub fn guarded<B: hyper::body::Body>(
    body: B,
    guard: impl Send + 'static,
) -> impl hyper::body::Body<Data = B::Data, Error = B::Error> {
    body.map_err(move |error| {
        let _held = &guard;
        error
    })
}

pub fn replace_body(response: &mut Response, bytes: impl Into<Bytes>) {
    response.headers_mut().remove(CONTENT_LENGTH);
    *response.body_mut() = full(bytes);
}

fn reply(status: StatusCode, kind: &'static str, body: impl Into<Bytes>) -> Response {
    let mut response = Response::new(full(body));
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(kind));
    response
}

/// As Consul's errors are.
pub fn text(status: StatusCode, message: impl Into<String>) -> Response {
    reply(status, "text/plain; charset=utf-8", message.into())
}

pub fn json(body: impl Into<Bytes>) -> Response {
    reply(StatusCode::OK, "application/json", body)
}

/// In Consul's words, which its clients look for.
pub fn token_not_found() -> Response {
    text(StatusCode::FORBIDDEN, "ACL not found")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn request(uri: &str, headers: &[(&str, &str)]) -> Request {
        let builder =
            headers.iter().fold(hyper::Request::get(uri), |to, (name, value)| to.header(*name, *value));
        Request::streamed(builder.body(()).unwrap().into_parts().0, full(""))
    }

    #[test]
    fn a_token_is_found_in_consuls_order_and_leaves_no_trace() {
        let all = [("X-Consul-Token", "header"), ("Authorization", "bearer  third ")];
        assert_eq!(request("/?token=", &all[1..]).token().unwrap(), "third");
        assert_eq!(request("/", &all).token().unwrap(), "header");
        assert_eq!(request("/", &[("X-Consul-Token", ""), ("Authorization", "Basic x")]).token(), None);

        let mut request = request("/v1/kv/a%2Fb?x=a+b&%74oken=query&token=again&stale", &all);
        assert_eq!(request.token().unwrap(), "query");
        let copy = request.copy(TokenChange::Replace(&Secret::new("live"))).unwrap();
        assert_eq!(copy.uri(), "/v1/kv/a%2Fb?x=a+b&stale");
        assert_eq!((copy.headers().len(), copy.headers()[TOKEN_HEADER].as_bytes()), (1, &b"live"[..]));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_spelling_hides_a_path(filler in "(/|/\\.|/%2e|/x/\\.\\.|/x%2f%2E%2e){0,4}", name in "(acl|%61cl|a%63l)") {
            prop_assert_eq!(clean_path(&format!("/v1{filler}/{name}{filler}/login")).into_owned(), "/v1/acl/login");
        }
    }
}
