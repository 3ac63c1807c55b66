//! An agent's address, as people write it, and the way to it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use hyper::header::HeaderValue;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::{Client, ClientBuilder, Url};

use super::origin::Origin;
use super::tls::{Pem, Tls};

/// What to connect to.
pub enum Target {
    Unix(PathBuf),
    Tcp(String, u16),
}

#[derive(Clone, Debug)]
pub struct Address {
    /// For messages.
    pub text: String,
    pub origin: Origin,
    base: Url,
    route: Route,
    tls: Tls,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Route {
    AsInUrl,
    Socket(PathBuf),
    /// The URL has the certificate's name, and this is the host to dial.
    Host(String),
}

impl Address {
    /// `use_tls` applies to `host:port` and, as in Consul's client, to `http://` too.
    pub fn new(address: &str, default_port: u16, use_tls: bool, tls: Tls) -> Result<Self> {
        let address = address.trim();
        let malformed =
            || "the address is not understood; write host:port, https://host:port or unix:///path";
        let (scheme, rest) = address.split_once("://").unwrap_or(("", address));
        let (use_tls, socket) = match (scheme.to_lowercase().as_str(), rest.starts_with('/')) {
            ("unix" | "", true) => (use_tls, Some(rest)),
            ("http" | "", false) => (use_tls, None),
            ("https", false) => (true, None),
            _ => bail!(malformed()),
        };
        let host = if socket.is_some() { "localhost" } else { rest };
        let mut base = Url::parse(&format!("http{}://{host}", if use_tls { "s" } else { "" }))
            .with_context(malformed)?;
        ensure!(
            base.username().is_empty() && base.query().is_none(),
            "remove the user or query from the address"
        );
        let authority = host.split('/').next().unwrap_or_default();
        if scheme.is_empty() && (authority.ends_with(']') || !authority.contains(':')) {
            let _ = base.set_port(Some(default_port));
        }
        ensure!(
            tls.cert_file.is_some() == tls.key_file.is_some(),
            "set both cert_file and key_file, or neither"
        );

        let mut route = socket.map_or(Route::AsInUrl, |path| Route::Socket(path.into()));
        if use_tls && let Some(name) = &tls.server_name {
            if route == Route::AsInUrl {
                route = Route::Host(base.host_str().unwrap_or_default().trim_matches(['[', ']']).to_owned());
            }
            let name = name.split(':').next().unwrap_or(name);
            base.set_host(Some(name))
                .with_context(|| format!("tls_server_name {name:?} is not a host name"))?;
            ensure!(
                base.domain().is_some(),
                "tls_server_name must be a DNS name; to match an IP address, remove it"
            );
        }
        let origin = Origin::of(base.as_str()).with_context(malformed)?;
        Ok(Self { text: address.to_owned(), origin, base, route, tls })
    }

    /// Each segment is escaped, so a user's text cannot add to the path.
    pub fn url(&self, segments: &[&str]) -> Url {
        let mut url = self.base.clone();
        url.path_segments_mut().expect("an http URL has a path").pop_if_empty().push("v1").extend(segments);
        url
    }

    pub fn uses_tls(&self) -> bool {
        self.base.scheme() == "https"
    }

    /// The name or IP address that the server's certificate must have.
    pub fn server_name(&self) -> &str {
        self.base.host_str().unwrap_or_default().trim_matches(['[', ']'])
    }

    pub fn target(&self) -> Target {
        let port = self.base.port_or_known_default().unwrap_or_default();
        match &self.route {
            Route::AsInUrl => Target::Tcp(self.server_name().to_owned(), port),
            Route::Host(host) => Target::Tcp(host.clone(), port),
            Route::Socket(path) => Target::Unix(path.clone()),
        }
    }

    pub fn read_pem(&self) -> Result<Pem> {
        if self.uses_tls() { self.tls.read_pem() } else { Ok(Pem::default()) }
    }

    pub fn tls_config(&self, pem: &Pem) -> Result<rustls::ClientConfig> {
        self.tls.config(pem)
    }

    pub fn client(&self, pem: &Pem) -> Result<ClientBuilder> {
        let builder = Client::builder()
            .no_proxy()
            .redirect(reqwest::redirect::Policy::none())
            .user_agent("nomad-driver-keeper")
            .connect_timeout(Duration::from_secs(5))
            // Below the two minutes after which Consul closes an idle connection under a request.
            .pool_idle_timeout(Duration::from_secs(50));
        let builder = if self.uses_tls() {
            builder.tls_backend_preconfigured(self.tls_config(pem)?)
        } else {
            // Spares reading the system's roots, which a minimal host may not have.
            builder.tls_certs_only([])
        };
        Ok(match &self.route {
            Route::AsInUrl => builder,
            Route::Socket(path) => builder.unix_socket(path.as_path()),
            Route::Host(host) => builder.dns_resolver(Dial(host.clone())),
        })
    }
}

/// The `Authorization` header for `user:password`, as HashiCorp's clients take it.
pub fn basic_auth(credentials: &str) -> HeaderValue {
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let text = format!("Basic {}", STANDARD.encode(format!("{user}:{password}")));
    let mut value = HeaderValue::try_from(text).expect("base64 is plain text");
    value.set_sensitive(true);
    value
}

/// Resolves one host whatever name is asked for.
struct Dial(String);

impl Resolve for Dial {
    fn resolve(&self, _: Name) -> Resolving {
        let host = self.0.clone();
        Box::pin(async move { Ok(Box::new(tokio::net::lookup_host((host, 0)).await?) as Addrs) })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn url(address: &str, use_tls: bool) -> Result<String> {
        Ok(Address::new(address, 8500, use_tls, Tls::default())?.url(&["x"]).into())
    }

    #[test]
    fn an_address_is_understood_however_it_is_typed() {
        for typed in ["consul:8500", "http://consul:8500", "HTTP://consul:8500/", " consul:8500\n", "consul"]
        {
            assert_eq!(url(typed, false).unwrap(), "http://consul:8500/v1/x", "{typed:?}");
        }
        assert_eq!(url("[::1]", false).unwrap(), "http://[::1]:8500/v1/x");
        assert_eq!(url("consul:80", false).unwrap(), "http://consul/v1/x");
        assert_eq!(url("https://lb/consul/", false).unwrap(), "https://lb/consul/v1/x");
        let origin = Address::new("https://lb/consul/", 1, false, Tls::default()).unwrap().origin;
        let path = origin.path_of(&"/v1/x?a".parse().unwrap()).unwrap();
        assert_eq!(origin.with_path(path).unwrap(), "https://lb/consul/v1/x?a");
        assert_eq!(url("http://consul:8501", true).unwrap(), "https://consul:8501/v1/x");
        assert_eq!(url("unix:///run/consul.sock", false).unwrap(), "http://localhost/v1/x");
        for typed in ["", "ftp://consul", "consul:port", "unix://relative", "http://user:s3cret@consul"] {
            assert!(!format!("{:#}", url(typed, false).unwrap_err()).contains("s3cret"));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_segment_stays_one_segment(text in r"a[/?#%\\. a-z]{0,12}") {
            let url = Address::new("consul", 1, false, Tls::default()).unwrap().url(&[&text]);
            prop_assert_eq!((url.path_segments().unwrap().count(), url.query(), url.fragment()), (2, None, None));
        }
    }
}
