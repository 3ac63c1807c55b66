//! Making an endpoint's socket, in a task's `secrets/` or in its network. Both functions block.

use std::fs::File;
use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{AtFlags, Gid, Mode, OFlags, Uid, chmod, chownat, openat};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketType, bind, listen, socket_with, sockopt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::dir::{Dir, Ownership};
use crate::sockets::{BACKLOG, FLAGS};
use crate::sys::path_of;
use crate::task_dir::ENDPOINT_SOCKET;

/// Whoever may read the task's token files, as `readers` says, may connect.
pub fn bind_in_secrets(secrets: &Dir, readers: Ownership) -> Result<OwnedFd> {
    let socket = socket_with(AddressFamily::UNIX, SocketType::STREAM, FLAGS, None)?;
    secrets.replace(ENDPOINT_SOCKET, |draft| {
        bind(&socket, &SocketAddrUnix::new(path_of(secrets).join(draft))?)?;
        listen(&socket, BACKLOG)?;
        // The task can swap the name for a link, so owner and mode are changed through a descriptor.
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        let file = File::from(openat(secrets, draft, flags, Mode::empty())?);
        let metadata = file.metadata()?;
        ensure!(metadata.file_type().is_socket() && metadata.nlink() == 1, "it was swapped for another file");
        let (uid, gid) = (Uid::from_raw(readers.uid), Gid::from_raw(readers.gid));
        chownat(&file, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH)?;
        let read = readers.mode & 0o444;
        let write = read >> 1;
        Ok(chmod(path_of(&file), Mode::from_raw_mode(read | write))?)
    })?;
    Ok(socket)
}

/// `network` is the group's network namespace, if it has one.
pub fn bind_in_network(network: Option<&Path>, address: SocketAddr) -> Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let open = || {
        if let Some(path) = network {
            let namespace = File::open(path).with_context(|| format!("cannot open the network {path:?}"))?;
            move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network))?;
        }
        anyhow::Ok(socket_with(family, SocketType::STREAM, FLAGS, None)?)
    };
    // A socket stays in the namespace that it was made in. The thread that entered it ends here.
    let socket = std::thread::scope(|scope| scope.spawn(open).join().expect("a panic aborts the process"))?;
    // Connections of the task's last run may linger on this port.
    sockopt::set_socket_reuseaddr(&socket, true)?;
    sockopt::set_tcp_nodelay(&socket, true)?;
    match bind(&socket, &address).and_then(|()| listen(&socket, BACKLOG)) {
        Ok(()) => Ok(socket),
        Err(Errno::ADDRINUSE) => bail!("{address} is taken; {}", advice_for_taken(network.is_some())),
        Err(error) => Err(error).with_context(|| format!("cannot listen on {address}")),
    }
}

pub(super) fn advice_for_taken(has_own_network: bool) -> &'static str {
    if has_own_network {
        "choose another port, or endpoint = \"socket\""
    } else {
        "choose another port, or endpoint = \"socket\", or give the group a network with mode = \"bridge\""
    }
}
