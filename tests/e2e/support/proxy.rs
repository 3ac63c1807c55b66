//! Stands between the plugin and the real Consul, to inject faults and the replies of other releases.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use super::*;

pub const ADDRESS: &str = "127.0.0.1:8600";

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub path: String,
    pub token: String,
    pub body: String,
}

pub struct Reply {
    pub status: u16,
    pub header: String,
    pub body: String,
}

type Handler = Arc<dyn Fn(&Request) -> Reply + Send + Sync>;

#[derive(Clone)]
pub struct Proxy {
    handler: Arc<Mutex<Handler>>,
    seen: Arc<Mutex<Vec<Request>>>,
}

impl Proxy {
    /// It forwards everything until it is given a handler.
    pub fn start() -> Self {
        let proxy = Self { handler: Arc::new(Mutex::new(Arc::new(Request::forward))), seen: Arc::default() };
        let (listener, serving) = (TcpListener::bind(ADDRESS).unwrap(), proxy.clone());
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let proxy = serving.clone();
                std::thread::spawn(move || proxy.serve(&stream));
            }
        });
        proxy
    }

    pub fn handle(&self, handler: impl Fn(&Request) -> Reply + Send + Sync + 'static) {
        *self.handler.lock().unwrap() = Arc::new(handler);
    }

    /// The requests so far whose path has this in it.
    pub fn seen(&self, fragment: &str) -> Vec<Request> {
        self.seen.lock().unwrap().iter().filter(|request| request.is(fragment)).cloned().collect()
    }

    fn serve(&self, mut stream: &TcpStream) -> Option<()> {
        let mut reader = BufReader::new(stream);
        let head: Vec<_> =
            (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
        let header = |name| head.iter().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let mut body = String::new();
        reader.take(header("content-length: ").parse().unwrap_or(0)).read_to_string(&mut body).ok()?;
        let mut words = head.first()?.split(' ').map(String::from);
        let request = Request {
            method: words.next()?,
            path: words.next()?,
            token: header("x-consul-token: ").into(),
            body,
        };
        self.seen.lock().unwrap().push(request.clone());
        let handler = self.handler.lock().unwrap().clone();
        let Reply { status, header, body } = handler(&request);
        write!(stream, "HTTP/1.1 {status} -\r\n{header}\r\nConnection: close\r\n\r\n{body}").ok()
    }
}

impl Request {
    pub fn is(&self, fragment: &str) -> bool {
        self.path.contains(fragment)
    }

    pub fn forward(&self) -> Reply {
        let request =
            http().request(self.method.parse().unwrap(), format!("http://127.0.0.1:8500{}", self.path));
        let Ok(reply) = request.header("X-Consul-Token", &self.token).body(self.body.clone()).send() else {
            return Reply::new(502, "");
        };
        let index = reply.headers().get("X-Consul-Index").map_or("1", |index| index.to_str().unwrap());
        let header = format!("X-Consul-Index: {index}");
        Reply { status: reply.status().as_u16(), header, body: reply.text().unwrap_or_default() }
    }
}

impl Reply {
    pub fn new(status: u16, body: &str) -> Self {
        Self { status, header: "X-Consul-Index: 1".into(), body: body.into() }
    }

    /// Changes the JSON of a success.
    pub fn edit(mut self, change: impl FnOnce(&mut Json)) -> Self {
        if let (200, Ok(mut json)) = (self.status, serde_json::from_str(&self.body)) {
            change(&mut json);
            self.body = json.to_string();
        }
        self
    }
}
