//! TCP connections whose deadline moves while an upload advances.
//!
//! The kernel buffers megabytes, so a finished `write` says little about a slow link. Progress is
//! what the other end has acknowledged.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, Either, LazyBuffers, NextTimeout, Transport,
};
use ureq::{Error, Timeout};

use crate::budget::TICK;
use crate::profile::lock;

/// The deadline of one request at a time, shared by its connection and whoever waits for it.
#[derive(Clone, Debug)]
pub struct Deadline(Arc<Mutex<Timing>>);

#[derive(Debug)]
struct Timing {
    due: Instant,
    /// When the body last advanced; `None` for a deadline that does not move.
    last_progress: Option<Instant>,
    extension: Duration,
}

impl Default for Deadline {
    fn default() -> Self {
        let timing = Timing { due: Instant::now(), last_progress: None, extension: Duration::ZERO };
        Self(Arc::new(Mutex::new(timing)))
    }
}

impl Deadline {
    /// Times a new request. With `follows_progress`, the time in which its body advances is added.
    pub fn set(&self, due: Instant, follows_progress: bool) {
        let last_progress = follows_progress.then(Instant::now);
        *lock(&self.0) = Timing { due, last_progress, extension: Duration::ZERO };
    }

    /// Makes the request give up.
    pub fn cancel(&self) {
        self.set(Instant::now(), false);
    }

    pub fn time_left(&self) -> Duration {
        lock(&self.0).due.saturating_duration_since(Instant::now())
    }

    /// How much time progress has added so far.
    pub fn extension(&self) -> Duration {
        lock(&self.0).extension
    }

    fn note_progress(&self) {
        let timing = &mut *lock(&self.0);
        if let Some(last) = &mut timing.last_progress {
            let added = last.elapsed();
            *last += added;
            timing.due += added;
            timing.extension += added;
        }
    }

    fn check(&self) -> Result<(), Error> {
        if self.time_left().is_zero() { Err(Error::Timeout(Timeout::Global)) } else { Ok(()) }
    }
}

/// Opens [`Socket`]s, in place of ureq's own TCP connector.
#[derive(Debug)]
pub struct SocketConnector(pub Deadline);

impl<Tunnel: Transport> Connector<Tunnel> for SocketConnector {
    type Out = Either<Tunnel, Socket>;

    fn connect(
        &self,
        details: &ConnectionDetails,
        tunnel: Option<Tunnel>,
    ) -> Result<Option<Self::Out>, Error> {
        if let Some(tunnel) = tunnel {
            return Ok(Some(Either::A(tunnel)));
        }
        let stream = self.connect_to_any(details)?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(TICK))?;
        stream.set_write_timeout(Some(TICK))?;
        let config = details.config;
        Ok(Some(Either::B(Socket {
            stream,
            buffers: LazyBuffers::new(config.input_buffer_size(), config.output_buffer_size()),
            deadline: self.0.clone(),
            unacknowledged: 0,
            is_closed_by_server: false,
        })))
    }
}

impl SocketConnector {
    fn connect_to_any(&self, details: &ConnectionDetails) -> Result<TcpStream, Error> {
        let mut failure = Error::HostNotFound;
        for (index, address) in details.addrs.iter().enumerate() {
            self.0.check()?;
            // An address that stays silent must leave time for the others.
            let shares = if index + 1 < details.addrs.len() { 2 } else { 1 };
            failure = match TcpStream::connect_timeout(address, self.0.time_left() / shares) {
                Ok(stream) => return Ok(stream),
                Err(error) if error.kind() == ErrorKind::TimedOut => {
                    Error::Timeout(Timeout::Connect)
                }
                Err(error) => error.into(),
            };
        }
        Err(failure)
    }
}

/// A connection that looks at its [`Deadline`] at each tick.
#[derive(Debug)]
pub struct Socket {
    stream: TcpStream,
    buffers: LazyBuffers,
    deadline: Deadline,
    /// Bytes written that the other end had not acknowledged at the last look.
    unacknowledged: usize,
    is_closed_by_server: bool,
}

impl Socket {
    fn look_for_progress(&mut self) {
        if self.unacknowledged == 0 {
            return;
        }
        let mut queued: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one `int` at the pointer.
        let status = unsafe { libc::ioctl(self.stream.as_raw_fd(), libc::TIOCOUTQ, &mut queued) };
        // Where the kernel cannot tell, what it has taken counts as sent.
        let queued = if status == 0 { queued as usize } else { 0 };
        if queued < std::mem::replace(&mut self.unacknowledged, queued) {
            self.deadline.note_progress();
        }
    }
}

fn is_still_waiting(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted)
}

impl Transport for Socket {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, _: NextTimeout) -> Result<(), Error> {
        let mut sent = 0;
        while sent < amount && !self.is_closed_by_server {
            self.deadline.check()?;
            match self.stream.write(&self.buffers.output()[sent..amount]) {
                Ok(count) => {
                    sent += count;
                    self.unacknowledged += count;
                }
                Err(error) if is_still_waiting(&error) => {}
                Err(error) => match error.kind() {
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset => {
                        self.is_closed_by_server = true;
                    }
                    _ => return Err(error.into()),
                },
            }
            self.look_for_progress();
        }
        // A server may answer, as with 413, and close before the body ends. The rest of the body is
        // then discarded, so that its answer is read.
        if self.is_closed_by_server {
            self.deadline.note_progress();
        }
        Ok(())
    }

    fn await_input(&mut self, _: NextTimeout) -> Result<bool, Error> {
        loop {
            self.deadline.check()?;
            let read = self.stream.read(self.buffers.input_append_buf());
            self.look_for_progress();
            match read {
                Ok(count) => {
                    self.buffers.input_appended(count);
                    return Ok(count > 0);
                }
                Err(error) if is_still_waiting(&error) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }

    /// A connection can be used again if there is nothing to read on it, not even its end.
    fn is_open(&mut self) -> bool {
        let probe = || {
            self.stream.set_nonblocking(true)?;
            let is_quiet = self.stream.peek(&mut [0]).is_err_and(|error| is_still_waiting(&error));
            self.stream.set_nonblocking(false).map(|()| is_quiet)
        };
        !self.is_closed_by_server && probe().unwrap_or(false)
    }
}
