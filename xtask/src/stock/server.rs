//! A server on a loopback port, for as long as a part needs it.

use crate::shell;
use anyhow::{Result, bail, ensure};
use std::net::TcpListener;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use wait_timeout::ChildExt;

/// How long a server may take to start, to answer, and to end.
pub const PATIENCE: Duration = Duration::from_secs(300);

/// A running server. It is killed when it is dropped, so that no failure leaves it running.
pub struct Server {
    child: Child,
    pub address: String,
}

impl Server {
    /// Starts one of llama.cpp's servers, and waits until `is_ready` holds for its address.
    pub fn start(command: &mut Command, is_ready: impl Fn(&str) -> bool) -> Result<Self> {
        // Binding to port 0 has the system pick a free one, which is released again for the server.
        let port = TcpListener::bind("127.0.0.1:0")?.local_addr()?.port().to_string();
        let child = command.args(["--host", "127.0.0.1", "--port", &port]).spawn()?;
        let mut server = Self { child, address: format!("127.0.0.1:{port}") };
        let started = Instant::now();
        while !is_ready(&server.address) {
            ensure!(server.child.try_wait()?.is_none() && started.elapsed() < PATIENCE, "{command:?} has not started");
            std::thread::sleep(Duration::from_millis(200));
        }
        Ok(server)
    }

    /// Asks it to end, as a service manager does.
    pub fn stop(mut self) -> Result<()> {
        shell::run(Command::new("sh").args(["-c", &format!("kill {}", self.child.id())]))?;
        match self.child.wait_timeout(PATIENCE)? {
            Some(status) if status.success() => Ok(()),
            status => bail!("the server has not ended cleanly: {status:?}"),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        // It has usually ended already.
        _ = self.child.kill().and_then(|()| self.child.wait());
    }
}
