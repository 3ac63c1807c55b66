//! A command on a terminal of its own.

use std::fs::File;
use std::io::Read;
use std::process::Child;

use rustix::termios::{Winsize, tcsetwinsize};

use super::*;

pub struct Terminal {
    ours: File,
    child: Child,
    screen: Vec<u8>,
}

impl Terminal {
    pub fn open(command: &mut Command) -> Self {
        let pty = nix::pty::openpty(None, None).unwrap();
        let theirs = || pty.slave.try_clone().unwrap();
        let child = command.stdin(theirs()).stdout(theirs()).stderr(theirs()).spawn().unwrap();
        rustix::io::ioctl_fionbio(&pty.master, true).unwrap();
        let mut terminal = Self { ours: pty.master.into(), child, screen: Vec::new() };
        until(|| terminal.type_in("").contains("$ "));
        terminal
    }

    /// Returns all that has been shown so far.
    pub fn type_in(&mut self, keys: &str) -> String {
        self.ours.write_all(keys.as_bytes()).unwrap();
        let _ = self.ours.read_to_end(&mut self.screen);
        String::from_utf8_lossy(&self.screen).into()
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.ours, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
        kill("WINCH", self.child.id());
    }

    pub fn exit_code(mut self) -> Option<i32> {
        until_some(|| self.child.try_wait().unwrap()).code()
    }
}
