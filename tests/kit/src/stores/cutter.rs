use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::io::{AsyncReadExt, copy};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use crate::runtime::{RUNTIME, block_on};

/// A proxy that closes every connection once it has passed on a given number of reply bytes. A larger download gets
/// through it only if the client resumes.
pub struct Cutter {
    address: String,
    cuts: Arc<AtomicU64>,
    task: JoinHandle<()>,
}

impl Cutter {
    /// `server` is `host:port`.
    pub fn to(server: &str, reply_bytes: u64) -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).expect("a loopback port");
        let address = listener.local_addr().expect("a bound address").to_string();
        let cuts = Arc::<AtomicU64>::default();
        let (server, counter) = (server.to_owned(), cuts.clone());
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(forward(client, server.clone(), reply_bytes, counter.clone()));
            }
        });
        Self { address, cuts, task }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    pub fn cuts(&self) -> u64 {
        self.cuts.load(SeqCst)
    }
}

impl Drop for Cutter {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn forward(mut client: TcpStream, server: String, reply_bytes: u64, cuts: Arc<AtomicU64>) {
    let Ok(mut server) = TcpStream::connect(server).await else { return };
    let ((mut from_client, mut to_client), (from_server, mut to_server)) = (client.split(), server.split());
    let mut allowed = from_server.take(reply_bytes);
    tokio::select! {
        _ = copy(&mut from_client, &mut to_server) => {}
        _ = copy(&mut allowed, &mut to_client) => {}
    }
    cuts.fetch_add(u64::from(allowed.limit() == 0), SeqCst);
}
