//! Forwarding with the live token. If Consul says that the token is gone, and that is so, the request is
//! repeated with the next one, and its caller never sees the refusal.

use std::io::{Read, read_to_string};
use std::sync::Arc;
use std::time::Duration;

use flate2::bufread::GzDecoder;
use hyper::StatusCode;
use hyper::header::{ACCEPT_ENCODING, CONTENT_ENCODING};
use tokio::time::{sleep, timeout};

use super::message::{Request, Response, TokenChange, peek, replace_body, text, token_not_found};
use super::upstream::Upstream;
use crate::background::Background;
use crate::consul::{Consul, Refusal};
use crate::credential::{Area, Credential};
use crate::secret::Secret;
use crate::state::IssuedToken;

/// How long a request waits for a dead token's successor. Above the limit on the rate of replacements.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(20);
const MOST_ATTEMPTS: u32 = 5;
/// A token this young may not have reached every Consul server yet.
const YOUNG: Duration = Duration::from_secs(10);
const LARGEST_REFUSAL: usize = 4096;
const LARGEST_TOKEN_REPLY: usize = 1 << 20;

pub struct Forwarder {
    pub upstream: Upstream,
    pub consul: Arc<Consul>,
    pub background: Background,
}

/// The daemon has stopped, and only its successor can finish the request.
pub struct Stopped;

/// A reply, and the token that got it.
pub struct Forwarded {
    pub response: Response,
    pub token: Option<IssuedToken>,
}

impl Forwarder {
    pub async fn send(&self, request: &mut Request, token: TokenChange<'_>) -> Response {
        let Some(copy) = request.copy(token) else {
            return text(StatusCode::BAD_GATEWAY, "keeper: the request cannot be sent on");
        };
        match self.upstream.send(copy).await {
            Ok(response) => response,
            Err(fault) => text(StatusCode::BAD_GATEWAY, format!("keeper: {fault}")),
        }
    }

    pub async fn send_as(
        &self,
        credential: &Credential,
        request: &mut Request,
    ) -> Result<Forwarded, Stopped> {
        let Some(mut issued) = self.token_of(credential).await? else {
            return Ok(Forwarded { response: token_not_found(), token: None });
        };
        let mut attempts = 0;
        loop {
            let mut response = self.send(request, TokenChange::Replace(&issued.token.secret)).await;
            attempts += 1;
            let mut next = None;
            if attempts < MOST_ATTEMPTS && says_token_not_found(&mut response).await {
                next = Box::pin(self.token_after_refusal(credential, &issued)).await?;
            }
            match next {
                Some(next) if request.buffered().is_some() => issued = next,
                _ => return Ok(Forwarded { response, token: Some(issued) }),
            }
        }
    }

    /// `token/self`, with `shown` in the place of the live token's secret, and any `shown_accessor` in that of its accessor.
    pub async fn read_token_as(
        &self,
        credential: &Credential,
        request: &mut Request,
        shown: &Secret,
        shown_accessor: Option<&str>,
    ) -> Result<Response, Stopped> {
        request.head.headers.remove(ACCEPT_ENCODING);
        let Forwarded { mut response, token } = self.send_as(credential, request).await?;
        let Some(IssuedToken { token, .. }) = token else { return Ok(response) };
        let Some(body) = peek(&mut response, LARGEST_TOKEN_REPLY).await else {
            return Ok(text(StatusCode::BAD_GATEWAY, "keeper: Consul's reply is cut short or too long"));
        };
        let body = String::from_utf8_lossy(&body).replace(token.secret.expose(), shown.expose());
        replace_body(&mut response, body.replace(&token.accessor, shown_accessor.unwrap_or(&token.accessor)));
        Ok(response)
    }

    /// Waits while a dead token is being replaced. If no new one comes it gives the last, so that the
    /// caller gets Consul's own refusal. `None` once the credential is closed.
    pub async fn token_of(&self, credential: &Credential) -> Result<Option<IssuedToken>, Stopped> {
        if let Some(live) = credential.live_token() {
            return Ok(Some(live));
        }
        let is_settled = || {
            let is_refused = credential.fault(Area::Login).is_some_and(|fault| !fault.is_transient());
            credential.live_token().is_some() || is_refused || credential.state(|state| state.is_closed())
        };
        tokio::select! {
            () = self.background.stopped() => Err(Stopped),
            _ = timeout(TOKEN_TIMEOUT, credential.until(is_settled)) => Ok(credential.state(|state| state.current.clone())),
        }
    }

    /// The token to try next, if trying again can help.
    async fn token_after_refusal(
        &self,
        credential: &Credential,
        refused: &IssuedToken,
    ) -> Result<Option<IssuedToken>, Stopped> {
        let is_still_live = || credential.live_token().is_some_and(|live| live.serial == refused.serial);
        let verdict = tokio::select! {
            biased;
            () = self.background.stopped() => return Err(Stopped),
            // The watch, or another request, has found out already.
            () = credential.until(|| !is_still_live()) => None,
            is_alive = self.consul.is_alive(&refused.token) => Some(is_alive),
        };
        match verdict {
            None => {}
            Some(Ok(false)) => credential.mark_dead(&refused.token),
            Some(Ok(true)) if credential.clock.now().since(refused.issued_at) < YOUNG => {
                sleep(Duration::from_millis(200)).await;
                return Ok(Some(refused.clone()));
            }
            Some(Ok(true) | Err(_)) => return Ok(None),
        }
        Ok(self.token_of(credential).await?.filter(|next| next.serial != refused.serial))
    }
}

/// `None` for a success, and for a reply that is too long to be one of Consul's errors.
pub async fn refusal_of(response: &mut Response) -> Option<Refusal> {
    let status = response.status();
    if status.is_success() {
        return None;
    }
    let body = peek(response, LARGEST_REFUSAL).await?;
    // Go's clients ask for gzip, and Consul then compresses even the shortest reply.
    let text = if response.headers().get(CONTENT_ENCODING).is_some_and(|encoding| encoding == "gzip") {
        read_to_string(GzDecoder::new(&body[..]).take(LARGEST_REFUSAL as u64)).ok()?
    } else {
        String::from_utf8_lossy(&body).into_owned()
    };
    Some(Refusal { status, text })
}

async fn says_token_not_found(response: &mut Response) -> bool {
    let may_say_so = matches!(response.status(), StatusCode::FORBIDDEN | StatusCode::NOT_FOUND);
    may_say_so && refusal_of(response).await.is_some_and(|refusal| refusal.is_token_not_found())
}
