//! The TCP or Unix socket under a Postgres connection.

use std::io::{self, Read};
use std::mem::MaybeUninit;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use parking_lot::Mutex;
use socket2::{SockRef, Socket, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpStream, UnixStream};
use tokio::time::Instant;
use tokio_util::either::Either;

use crate::poller::{Registration, SocketPoller};

/// The maximum byte count of one read on a caller's thread.
const MAX_CALLER_READ_BYTES: usize = 8192;

/// What reports that a socket is ready.
enum ReadinessSource {
    /// It holds a duplicate of the socket's descriptor.
    Runtime(Either<TcpStream, UnixStream>),
    /// The descriptor is kept for a return to the runtime, which therefore cannot lack one.
    Caller(Registration, OwnedFd),
    /// A change between the two has failed.
    Closed,
}

struct Transfers {
    last_time: Instant,
    /// Sent and received.
    byte_count: usize,
}

/// A socket that records its transfers. It waits for data through the current
/// [`SocketPoller`] if there is one, and else through the runtime.
pub(crate) struct Stream {
    socket: Arc<Socket>,
    is_unix: bool,
    readiness: ReadinessSource,
    transfers: Arc<Mutex<Transfers>>,
}

impl Stream {
    fn record_transfer(&self, byte_count: usize) {
        let mut transfers = self.transfers.lock();
        transfers.last_time = Instant::now();
        transfers.byte_count += byte_count;
    }

    /// Deregisters the socket, so that its data no longer wakes the thread that polled it.
    fn take_descriptor(&mut self) -> io::Result<OwnedFd> {
        match std::mem::replace(&mut self.readiness, ReadinessSource::Closed) {
            ReadinessSource::Runtime(Either::Left(stream)) => Ok(stream.into_std()?.into()),
            ReadinessSource::Runtime(Either::Right(stream)) => Ok(stream.into_std()?.into()),
            ReadinessSource::Caller(_, descriptor) => Ok(descriptor),
            ReadinessSource::Closed => Err(io::ErrorKind::NotConnected.into()),
        }
    }

    fn attach_to_runtime(&mut self) -> io::Result<Pin<&mut Either<TcpStream, UnixStream>>> {
        if !matches!(self.readiness, ReadinessSource::Runtime(_)) {
            let descriptor = self.take_descriptor()?;
            self.readiness = ReadinessSource::Runtime(match self.is_unix {
                true => Either::Right(UnixStream::from_std(descriptor.into())?),
                false => Either::Left(TcpStream::from_std(descriptor.into())?),
            });
        }
        let ReadinessSource::Runtime(stream) = &mut self.readiness else { unreachable!() };
        Ok(Pin::new(stream))
    }

    fn poll_read_on_caller(
        &mut self,
        poller: &SocketPoller,
        context: &Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        if !matches!(&self.readiness, ReadinessSource::Caller(registration, _) if registration.belongs_to(poller))
        {
            let descriptor = self.take_descriptor()?;
            self.readiness =
                ReadinessSource::Caller(poller.register_socket(&self.socket)?, descriptor);
        }
        // The buffer may be large, and must be zeroed first.
        let unfilled = buffer.initialize_unfilled_to(buffer.remaining().min(MAX_CALLER_READ_BYTES));
        match (&*self.socket).read(unfilled) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                poller.add_waker(context.waker());
                Poll::Pending
            }
            result => Poll::Ready(result.map(|byte_count| buffer.advance(byte_count))),
        }
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let filled_count = buffer.filled().len();
        let poll = match SocketPoller::get_current() {
            Some(poller) => self.poll_read_on_caller(&poller, context, buffer),
            None => self.attach_to_runtime()?.poll_read(context, buffer),
        };
        poll.map_ok(|()| self.record_transfer(buffer.filled().len() - filled_count))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let poll = match self.socket.send_with_flags(bytes, libc::MSG_NOSIGNAL) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => Poll::Ready(Err(error)),
            // A poller waits only for reads, so the call continues on the runtime.
            Err(_) if SocketPoller::get_current().is_some() => {
                context.waker().wake_by_ref();
                Poll::Pending
            }
            Err(_) => self.attach_to_runtime()?.poll_write(context, bytes),
            Ok(byte_count) => Poll::Ready(Ok(byte_count)),
        };
        poll.map(|result| result.inspect(|byte_count| self.record_transfer(*byte_count)))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(self.socket.shutdown(Shutdown::Write))
    }
}

#[derive(Clone)]
pub(crate) enum SocketAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

pub(crate) struct TcpOptions {
    pub(crate) keepalive: Option<TcpKeepalive>,
    pub(crate) user_timeout: Option<Duration>,
}

/// Observes a socket that the driver owns.
pub(crate) struct SocketMonitor {
    socket: Arc<Socket>,
    transfers: Arc<Mutex<Transfers>>,
}

impl SocketMonitor {
    /// When a byte was last sent or received.
    pub(crate) fn get_last_transfer(&self) -> Instant {
        self.transfers.lock().last_time
    }

    /// The bytes sent and received since the last call.
    pub(crate) fn take_byte_count(&self) -> usize {
        std::mem::take(&mut self.transfers.lock().byte_count)
    }

    /// The local address and the remote port, unless it is a Unix socket.
    pub(crate) fn get_tcp_endpoints(&self) -> Option<(SocketAddr, u16)> {
        Some((
            self.socket.local_addr().ok()?.as_socket()?,
            self.socket.peer_addr().ok()?.as_socket()?.port(),
        ))
    }

    /// Whether the socket is open and has no unread data, such as a termination notice.
    pub(crate) fn is_idle(&self) -> bool {
        let peeked = self.socket.peek(&mut [MaybeUninit::uninit()]);
        peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
    }
}

pub(crate) async fn open_socket(
    address: &SocketAddress,
    options: &TcpOptions,
) -> io::Result<(Stream, SocketMonitor)> {
    let (socket, stream) = match address {
        SocketAddress::Tcp(address) => {
            let stream = TcpStream::connect(address).await?;
            let socket = SockRef::from(&stream).try_clone()?;
            socket.set_tcp_nodelay(true)?;
            socket.set_tcp_user_timeout(options.user_timeout)?;
            options
                .keepalive
                .as_ref()
                .map(|keepalive| socket.set_tcp_keepalive(keepalive))
                .transpose()?;
            (socket, Either::Left(stream))
        }
        SocketAddress::Unix(path) => {
            let stream = UnixStream::connect(path).await?;
            (SockRef::from(&stream).try_clone()?, Either::Right(stream))
        }
    };
    let socket = Arc::new(socket);
    let transfers = Arc::new(Mutex::new(Transfers { last_time: Instant::now(), byte_count: 0 }));
    let monitor = SocketMonitor { socket: socket.clone(), transfers: transfers.clone() };
    let is_unix = matches!(address, SocketAddress::Unix(_));
    let readiness = ReadinessSource::Runtime(stream);
    Ok((Stream { socket, is_unix, readiness, transfers }, monitor))
}
