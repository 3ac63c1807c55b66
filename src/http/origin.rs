//! An address in the pieces that a forwarded request needs, so that none is parsed for each request.

use anyhow::Result;
use hyper::Uri;
use hyper::header::HeaderValue;
use hyper::http::uri::{Authority, PathAndQuery, Scheme};

#[derive(Clone, Debug)]
pub struct Origin {
    pub host: HeaderValue,
    scheme: Scheme,
    authority: Authority,
    /// Where a proxy in front of the agent serves it below a path.
    prefix: String,
}

impl Origin {
    pub(super) fn of(base: &str) -> Result<Self> {
        let base: Uri = base.parse()?;
        let (Some(scheme), Some(authority)) = (base.scheme(), base.authority()) else {
            anyhow::bail!("the address has no host");
        };
        Ok(Self {
            host: authority.as_str().try_into()?,
            scheme: scheme.clone(),
            authority: authority.clone(),
            prefix: base.path().trim_end_matches('/').to_owned(),
        })
    }

    /// Our counterpart of a request's own path and query.
    pub fn path_of(&self, requested: &Uri) -> Result<PathAndQuery> {
        let path = requested.path_and_query().cloned().unwrap_or(PathAndQuery::from_static("/"));
        if self.prefix.is_empty() { Ok(path) } else { Ok(format!("{}{path}", self.prefix).try_into()?) }
    }

    pub fn with_path(&self, path: PathAndQuery) -> Result<Uri> {
        let uri = Uri::builder().scheme(self.scheme.clone()).authority(self.authority.clone());
        Ok(uri.path_and_query(path).build()?)
    }
}
