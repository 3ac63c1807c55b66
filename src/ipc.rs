//! Messages between our own processes: versioned JSON on a unix socket, with any descriptors beside it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketFlags, SocketType, recv, recvmsg, sendmsg, socket_with,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Message<T> {
    version: u32,
    body: T,
}

const MOST_FDS: usize = 3;

/// Keeps message boundaries, and never blocks.
pub fn socket() -> io::Result<OwnedFd> {
    Ok(socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )?)
}

pub fn send(socket: impl AsFd, body: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() {
        control.push(SendAncillaryMessage::ScmRights(fds));
    }
    let bytes = serde_json::to_vec(&Message { version: VERSION, body })?;
    sendmsg(socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` when the other side has closed the connection.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let length = match recv(&socket, &mut [0; 0], RecvFlags::PEEK | RecvFlags::TRUNC) {
        Ok((_, 0)) | Err(rustix::io::Errno::CONNRESET) => return Ok(None),
        peeked => peeked?.1,
    };
    let mut bytes = vec![0; length];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut bytes)], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let mut fds = Vec::new();
    for part in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = part {
            fds.extend(rights);
        }
    }

    // The parser's own message could quote a token.
    let garbled = |_| io::Error::other("a message from another of keeper's processes is not understood");
    match serde_json::from_slice::<Message<serde::de::IgnoredAny>>(&bytes).map_err(garbled)?.version {
        VERSION => Ok(Some((serde_json::from_slice::<Message<T>>(&bytes).map_err(garbled)?.body, fds))),
        other => {
            Err(io::Error::other(format!("protocol {other} met {VERSION}; install the later release again")))
        }
    }
}
