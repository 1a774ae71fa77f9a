//! Notices at once that another rank's process has died, by the closing of a socket.
//!
//! On the CPU a collective fails when its peer dies. On a GPU the survivors wait inside CUDA, where
//! nothing fails, and heartbeats alone cannot tell a dead rank from a slow one before the timeout.

use std::io::{ErrorKind, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

/// Open for as long as this rank runs. Peers wait in its backlog, and the kernel resets their
/// connections when the process dies.
pub struct LivenessSocket(TcpListener);

impl LivenessSocket {
    pub fn bind(address: IpAddr) -> std::io::Result<Self> {
        let listener = TcpListener::bind((address, 0))?;
        listener.set_nonblocking(true)?;
        Ok(Self(listener))
    }

    pub fn address(&self) -> std::io::Result<SocketAddr> {
        self.0.local_addr()
    }

    /// Tells the peers that the closing of the socket will be no failure.
    pub fn say_goodbye(&self) {
        for mut peer in self.0.incoming().map_while(Result::ok) {
            peer.write_all(b"\n").ok();
        }
    }
}

/// A connection to another rank's [`LivenessSocket`].
pub struct PeerWatch(TcpStream);

impl PeerWatch {
    pub fn connect(address: SocketAddr) -> std::io::Result<Self> {
        let stream = TcpStream::connect_timeout(&address, CONNECT_TIMEOUT)?;
        stream.set_nonblocking(true)?;
        Ok(Self(stream))
    }

    /// Whether the socket has closed without a goodbye, which stays unread so that it still counts.
    pub fn has_died(&self) -> bool {
        match self.0.peek(&mut [0]) {
            Ok(length) => length == 0,
            Err(error) => !matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn only_a_socket_that_closes_without_a_goodbye_is_a_death() {
        for says_goodbye in [false, true] {
            let socket = LivenessSocket::bind(Ipv4Addr::LOCALHOST.into()).unwrap();
            let watch = PeerWatch::connect(socket.address().unwrap()).unwrap();
            assert!(!watch.has_died());
            if says_goodbye {
                socket.say_goodbye();
            }
            drop(socket);
            std::thread::sleep(Duration::from_millis(100));
            assert_eq!([watch.has_died(), watch.has_died()], [!says_goodbye; 2]);
        }
    }
}
