//! vsup's own connections into its tunnel. Their sockets carry a mark, which takes privileges to
//! set, so that the kernel can tell them from those of the box's users.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use anyhow::{Context, Result};
use hyper::header::{ACCEPT, HOST};
use hyper_util::rt::TokioIo;
use reqwest::{Client, Method, RequestBuilder, Response};
use rustls::ClientConfig;
use rustls::pki_types::ServerName;
use rustls_platform_verifier::BuilderVerifierExt;
use socket2::{Domain, Protocol, Socket, Type};
use tokio::net::{TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use url::{Position, Url};
use vsup_host::store::off_loop;

use super::namespace::Namespace;
use super::{Stream, http, namespace, tls};

/// The socket mark bits by which the kernel tells a branch's IPsec policies from a hub's, since one
/// host may run both. vsup sets both bits on each of its sockets into a tunnel.
pub const BRANCH_MARK: u32 = 0x2000_0000;
pub const HUB_MARK: u32 = 0x4000_0000;

#[derive(Clone, Copy)]
pub struct TunnelEnd<'a> {
    /// The management IP: this host's address inside the tunnel. Packets from this address are
    /// routed only into the tunnel.
    pub address: IpAddr,
    pub namespace: Option<&'a Namespace>,
}

impl TunnelEnd<'_> {
    pub fn socket(&self, kind: Type, protocol: Protocol) -> io::Result<Socket> {
        let own = SocketAddr::new(self.address, 0);
        let open = || Socket::new(Domain::for_address(own), kind.nonblocking(), Some(protocol));
        let socket = namespace::within(self.namespace, open)?;
        socket.set_mark(BRANCH_MARK | HUB_MARK)?;
        socket.bind(&own.into())?;
        Ok(socket)
    }

    pub async fn connect(&self, target: SocketAddr) -> io::Result<TcpStream> {
        let socket = self.socket(Type::STREAM, Protocol::TCP)?;
        socket.set_tcp_nodelay(true)?;
        TcpSocket::from_std_stream(socket.into()).connect(target).await
    }

    /// Sends one HTTP request through the tunnel to `url`, whose host must be an IP address. `fill`
    /// adds the headers and the body. reqwest cannot set a socket's mark, so it only builds the
    /// request, and hyper sends it.
    pub async fn request(
        &self,
        method: Method,
        url: Url,
        fill: &dyn Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        Self::request_on(self.connect_to(&url).await?, method, url, fill).await
    }

    pub async fn connect_to(&self, url: &Url) -> Result<TcpStream> {
        let target = *url.socket_addrs(|| None)?.first().context("the URL has no address")?;
        Ok(self.connect(target).await?)
    }

    /// Like [`Self::request`], on a connection from [`Self::connect_to`].
    pub async fn request_on(
        stream: TcpStream,
        method: Method,
        url: Url,
        fill: &dyn Fn(RequestBuilder) -> RequestBuilder,
    ) -> Result<Response> {
        let target = stream.peer_addr()?;
        let is_secure = url.scheme() == "https";
        let path = url[Position::BeforePath..Position::AfterQuery].parse()?;
        let host = url[Position::BeforeHost..Position::AfterPort].to_owned();
        let client = http::builder().tls_certs_only([]).build().map_err(http::cause)?;
        let request = fill(with_usual_headers(&client, method, url).header(HOST, host));
        let request = request.build().and_then(hyper::Request::try_from);
        let mut request = request.map_err(http::cause)?;
        *request.uri_mut() = path;

        let mut stream: Box<dyn Stream> = Box::new(stream);
        if is_secure {
            let name = ServerName::from(target.ip());
            stream = Box::new(verifying_connector().await?.connect(name, stream).await?);
        }
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        // Drive the HTTP connection in a task, which ends once the response has been read or the
        // request is dropped.
        tokio::task::spawn_local(connection);
        Ok(sender.send_request(request).await?.map(reqwest::Body::wrap).into())
    }
}

fn with_usual_headers(client: &Client, method: Method, url: Url) -> RequestBuilder {
    let request = client.request(method, url).header(ACCEPT, "*/*");
    request.header(hyper::header::USER_AGENT, http::USER_AGENT)
}

async fn verifying_connector() -> Result<TlsConnector> {
    let config = off_loop(|| {
        let builder = ClientConfig::builder_with_provider(tls::provider().into());
        let builder = builder.with_safe_default_protocol_versions()?.with_platform_verifier();
        Ok(builder.context("cannot load the system's authorities")?.with_no_client_auth())
    });
    Ok(Arc::new(config.await?).into())
}
