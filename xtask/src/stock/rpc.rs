//! One model, split over two of the archive's RPC servers on loopback.

use super::programs::complete;
use super::server::Server;
use super::{PROMPT_MACS, Setup, TARGETS};
use crate::shell;
use anyhow::{Result, ensure};
use std::fs::{self, File};
use std::net::TcpStream;
use std::process::{Command, Stdio};

/// The source of a preloaded library that turns `SIGTERM` into a regular exit.
///
/// The server has no way to end but a signal, and a simulator writes its counters only at a regular exit. A handler could interrupt
/// the holder of a lock, so a thread waits for the signal.
const EXIT_ON_SIGNAL: &str = "
    #include <pthread.h>
    #include <signal.h>
    #include <stdlib.h>
    static sigset_t signals;
    static void *await(void *unused) { int which; sigwait(&signals, &which); exit(0); }
    __attribute__((constructor)) static void start(void) {
        pthread_t thread;
        sigaddset(&signals, SIGTERM);
        pthread_sigmask(SIG_BLOCK, &signals, NULL);
        pthread_create(&thread, NULL, await, NULL);
    }";

/// What Hexagon's verbose log says when it tiles weights for good, and for just one use.
const TILED_ONCE: &str = "bytes of weights are in tiles now";
const TILED_AGAIN: &str = "for one use";

/// Divides the default model between two of llama.cpp's RPC servers on this machine, for each simulator. The client must write
/// what it does on the CPU, and both servers' NPUs must have worked. On Hexagon a server must lay its weights out in tiles
/// just once, and not for each use.
pub fn run(setup: &Setup) -> Result<()> {
    // A simulator writes its counters only at a regular exit. This preloaded library makes one of the signal that stops a
    // server.
    fs::write(setup.dir.join("end.c"), EXIT_ON_SIGNAL)?;
    shell::run(
        Command::new("cc").args(["-shared", "-fPIC", "-pthread", "end.c", "-o", "end.so"]).current_dir(&setup.dir),
    )?;
    let client = || setup.exec("cpu", setup.bundled("llama-completion"));
    let expected = complete(&mut client(), &setup.model)?;

    for target in TARGETS {
        let start = |name: &str| {
            let mut command = setup.exec(target, setup.bundled("ggml-rpc-server"));
            let counters = setup.counters(&mut command, name)?;
            let log = setup.dir.join(format!("{name}.log"));
            command.env("LD_PRELOAD", "./end.so").env("GGML_HEXAGON_VERBOSE", "1").args(["-t", "1"]);
            command.stdout(Stdio::null()).stderr(File::create(&log)?);
            let server = Server::start(&mut command, |address| TcpStream::connect(address).is_ok())?;
            anyhow::Ok((server, counters, log))
        };
        let servers = [start("first")?, start("second")?];
        let addresses = servers.each_ref().map(|(server, ..)| server.address.as_str()).join(",");
        let text = complete(client().args(["--rpc", &addresses]), &setup.model)?;
        ensure!(text == expected, "over RPC on {target} it says {text:?}, and on the CPU {expected:?}");
        println!("  two servers on {target}: {text:?}, as on the CPU");
        for (server, counters, log) in servers {
            server.stop()?;
            // Each server has about half of the layers, so it must have done a third of the work at least.
            println!("    {}", counters.require(PROMPT_MACS / 3)?);
            let log = fs::read_to_string(log)?;
            let is_tiled_once = log.contains(TILED_ONCE) && !log.contains(TILED_AGAIN);
            ensure!(target != "sim:v79" || is_tiled_once, "a server has not tiled its weights just once");
        }
    }
    Ok(())
}
