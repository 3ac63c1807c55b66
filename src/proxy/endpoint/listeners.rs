//! All the endpoints of this node: opening, sharing and closing them.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, bail};
use parking_lot::Mutex;
use rustix::net::SocketType;
use tokio::time::timeout;

use super::bind::advice_for_taken;
use super::caller::EndpointTask;
use super::handover::read_name;
use super::listener::Listener;
use super::routes::Routes;
use crate::proxy::forward::Forwarder;
use crate::proxy::registrations::Registrant;
use crate::sockets::Sockets;
use crate::state::{ENDPOINTS_SOCKET, EndpointSpec, Listen};

const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Endpoints {
    routes: Arc<Routes>,
    sockets: Arc<Sockets>,
    /// By the name that `sockets` knows each under.
    listeners: Mutex<HashMap<String, Arc<Listener>>>,
    /// Two tasks that share an address must not both bind it.
    binding: Mutex<()>,
}

impl Endpoints {
    pub fn start(
        forwarder: Arc<Forwarder>,
        sockets: Arc<Sockets>,
        most_connections: usize,
    ) -> Result<Arc<Self>> {
        sockets.listen(ENDPOINTS_SOCKET, SocketType::STREAM)?;
        let endpoints = Arc::new(Self {
            routes: Arc::new(Routes::new(forwarder, sockets.state_dir().to_owned(), most_connections)),
            sockets,
            listeners: Mutex::default(),
            binding: Mutex::default(),
        });
        endpoints.routes.forwarder.background.spawn(endpoints.clone().serve_predecessors());
        Ok(endpoints)
    }

    /// Blocks. `bind` is called unless the socket is there already, from a sibling or from the last daemon.
    pub fn open(
        &self,
        spec: &EndpointSpec,
        task: Arc<dyn EndpointTask>,
        bind: impl FnOnce() -> Result<OwnedFd>,
    ) -> Result<()> {
        let name = socket_name(spec);
        let _turn = matches!(spec.listen, Listen::Tcp { .. }).then(|| self.binding.lock());
        if let Some(listener) = self.listeners.lock().get(&name) {
            return join(listener, spec, task);
        }
        let socket = self.sockets.keep(&name, bind)?;
        let listener = Listener::new(self.routes.clone(), name.clone());
        listener.callers.add(&spec.key, task);
        self.listeners.lock().insert(name, listener.clone());
        self.routes.forwarder.background.spawn(listener.accept(socket));
        Ok(())
    }

    /// The key is refused from now on. The socket closes with the last of its keys.
    pub fn close(&self, spec: &EndpointSpec) {
        let name = socket_name(spec);
        let mut listeners = self.listeners.lock();
        let Some(listener) = listeners.get(&name) else { return };
        listener.callers.remove(&spec.key);
        if listener.callers.all().is_empty() {
            listener.close();
            listeners.remove(&name);
            self.sockets.close(&name);
        }
    }

    /// A later run of a task may register what this one did, so it has to know of it.
    pub fn add_registrant(&self, task: Weak<dyn Registrant>) {
        self.routes.add_registrant(task);
    }

    async fn serve_predecessors(self: Arc<Self>) {
        loop {
            let (endpoints, mut socket) = (self.clone(), self.sockets.accept_stream(ENDPOINTS_SOCKET).await);
            self.routes.forwarder.background.linger(async move {
                let Ok(Ok(name)) = timeout(PREDECESSOR_TIMEOUT, read_name(&mut socket)).await else { return };
                let listener = endpoints.listeners.lock().get(&name).cloned();
                if let (Some(listener), Ok(socket)) = (listener, socket.into_std()) {
                    listener.admit(socket.into());
                }
            });
        }
    }
}

/// The tasks of one allocation may share an address.
fn join(listener: &Listener, spec: &EndpointSpec, task: Arc<dyn EndpointTask>) -> Result<()> {
    if listener.callers.find(spec.key.expose()).is_some() {
        return Ok(());
    }
    for other in listener.callers.all() {
        let holder = &other.task.owner().alloc_id;
        if let Listen::Tcp { address, network } = &spec.listen
            && *holder != task.owner().alloc_id
            && !other.task.is_leaving()
            && !task.is_leaving()
        {
            bail!("{address} is taken by allocation {holder:.8}; {}", advice_for_taken(network.is_some()));
        }
    }
    listener.callers.add(&spec.key, task);
    Ok(())
}

/// The same in every daemon.
fn socket_name(spec: &EndpointSpec) -> String {
    match &spec.listen {
        Listen::Socket { id } => format!("endpoint {id}"),
        Listen::Tcp { address, network: None } => format!("endpoint {address}"),
        Listen::Tcp { address, network: Some(path) } => format!("endpoint {address} in {}", path.display()),
    }
}
