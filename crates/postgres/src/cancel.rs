//! Cancel requests. Like libpq, the client keeps the connection of a request open until the server
//! closes it: PgBouncer discards a request whose client has disconnected.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::{FutureExt, TryFutureExt};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{sleep, timeout};
use tokio_postgres::CancelToken;
use tokio_postgres::tls::{ChannelBinding, TlsConnect, TlsStream};

use crate::socket::{SocketAddress, Stream, TcpOptions, open_socket};
use crate::tls::TlsHandshake;

/// How long a cancelled statement has to end, and how often the request is repeated. A request that
/// arrives before its statement has no effect.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(750);
const CANCEL_INTERVAL: Duration = Duration::from_millis(100);
/// How long one request may take. It continues after its caller has stopped waiting.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) struct Canceller {
    pub(crate) token: CancelToken,
    pub(crate) address: SocketAddress,
    pub(crate) tcp: Arc<TcpOptions>,
    pub(crate) handshake: TlsHandshake,
}

impl Canceller {
    /// Sends cancel requests until `statement` ends, or for at most [`CANCEL_TIMEOUT`].
    pub(crate) async fn cancel_statement<T>(
        &self,
        statement: impl Future<Output = T>,
    ) -> Option<T> {
        let send_requests = async {
            loop {
                let _ = tokio::spawn(timeout(REQUEST_TIMEOUT, self.clone().send_request())).await;
                sleep(CANCEL_INTERVAL).await;
            }
        };
        tokio::select! {
            result = timeout(CANCEL_TIMEOUT, statement) => result.ok(),
            () = send_requests => None,
        }
    }

    async fn send_request(self) {
        if let Ok((stream, _)) = open_socket(&self.address, &self.tcp).await {
            let _ = self.token.cancel_query_raw(PassiveClose(stream), self.handshake).await;
        }
    }
}

/// A stream whose shutdown sends nothing, and waits for the server to close it.
pub(crate) struct PassiveClose<S>(S);

impl<S: AsyncRead + Unpin> AsyncRead for PassiveClose<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_read(context, buffer)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for PassiveClose<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        // The server sends no reply.
        self.poll_read(context, &mut ReadBuf::new(&mut [0]))
    }
}

impl<S: TlsStream + Unpin> TlsStream for PassiveClose<S> {
    fn channel_binding(&self) -> ChannelBinding {
        self.0.channel_binding()
    }
}

impl TlsConnect<PassiveClose<Stream>> for TlsHandshake {
    type Stream = PassiveClose<<Self as TlsConnect<Stream>>::Stream>;
    type Error = <Self as TlsConnect<Stream>>::Error;
    type Future = BoxFuture<'static, Result<Self::Stream, Self::Error>>;

    fn connect(self, stream: PassiveClose<Stream>) -> Self::Future {
        self.connect(stream.0).map_ok(PassiveClose).boxed()
    }
}
