//! One blocking connection to a source: packets, TLS, login and text queries.
//!
//! `mysql_async` cannot ask MariaDB for its annotation events and hands out no raw bytes, hence this client. A packet
//! is a 3-byte length, a sequence number and the payload; one of the greatest length goes on in the next.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aws_lc_rs::rsa::{OAEP_SHA1_MGF1SHA1, OaepPublicEncryptingKey, PublicEncryptingKey};
use mysql_common::constants::CapabilityFlags as Capability;
use mysql_common::io::ParseBuf;
use mysql_common::packets::{AuthPlugin, AuthSwitchRequest, HandshakePacket, HandshakeResponse, SslRequest};
use mysql_common::proto::MySerialize;
use secrecy::ExposeSecret;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, SubjectPublicKeyInfoDer};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use tokio_util::sync::CancellationToken;

use super::uri::SourceUri;
use crate::error::{Code, Error, Result};
use crate::target::server_uri::{
    Tls, {NEEDS_TLS, system_roots},
};

const HEADER: usize = 4;
const LONGEST_PACKET: usize = 0xff_ffff;
/// No server sends more than a gibibyte and a header at once.
const LONGEST_MESSAGE: usize = (1 << 30) + (1 << 20);
const BUFFER_BYTES: usize = 1 << 20;
/// How soon a blocked read notices a cancel.
const TICK: Duration = Duration::from_millis(200);
const NONCE_BYTES: usize = 20;
const UTF8MB4: u8 = 45;
const COM_QUIT: u8 = 0x01;
const COM_QUERY: u8 = 0x03;
pub const OK: u8 = 0x00;
pub const END: u8 = 0xfe;
pub const ERROR: u8 = 0xff;
pub const NAME_A_SOURCE: &str = "Name a MySQL or MariaDB server that runs with log_bin.";

enum Stream {
    Plain(TcpStream),
    Tls(Box<StreamOwned<ClientConnection, TcpStream>>),
}

pub struct Wire {
    stream: Stream,
    /// `buffer[start..end]` has arrived and is unread.
    buffer: Vec<u8>,
    start: usize,
    end: usize,
    /// A message that does not fit the buffer.
    large: Vec<u8>,
    sequence: u8,
    timeout: Duration,
    cancel: CancellationToken,
    address: String,
}

impl Wire {
    /// Call on a blocking thread of the runtime.
    pub fn connect(uri: &SourceUri, cancel: &CancellationToken) -> Result<Self> {
        let address = uri.login.address();
        let connecting = async {
            let socket = tokio::net::TcpStream::connect((uri.login.host.as_str(), uri.login.port));
            let socket = tokio::time::timeout(uri.connect_timeout, socket).await??.into_std()?;
            socket.set_nonblocking(false)?;
            socket.set_nodelay(true)?;
            socket.set_read_timeout(Some(TICK))?;
            socket.set_write_timeout(Some(uri.read_timeout))?;
            io::Result::Ok(socket)
        };
        let socket = tokio::runtime::Handle::current().block_on(cancel.run_until_cancelled(connecting));
        let socket = socket.ok_or_else(Error::cancelled)?.map_err(|error| unavailable(&address, error))?;
        let mut wire = Self {
            stream: Stream::Plain(socket),
            buffer: vec![0; BUFFER_BYTES],
            start: 0,
            end: 0,
            large: Vec::new(),
            sequence: 0,
            timeout: uri.connect_timeout,
            cancel: cancel.clone(),
            address,
        };
        wire.log_in(uri)?;
        wire.timeout = uri.read_timeout;
        Ok(wire)
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// The rows of one statement. NULL is the empty text.
    pub fn query(&mut self, sql: &str) -> Result<Vec<Vec<String>>> {
        self.command(&[&[COM_QUERY], sql.as_bytes()].concat())?;
        if self.reply()?.first() == Some(&OK) {
            return Ok(Vec::new());
        }
        let is_end = |packet: &[u8]| packet.first() == Some(&END) && packet.len() < 9;
        while !is_end(&self.reply()?) {}
        let mut rows = Vec::new();
        loop {
            let packet = self.reply()?;
            if is_end(&packet) {
                return Ok(rows);
            }
            let (mut rest, mut row) = (ParseBuf(&packet), Vec::new());
            while let Some(&first) = rest.0.first() {
                let value =
                    if first == 0xfb { rest.checked_eat(1).map(|_| &[][..]) } else { rest.checked_eat_lenenc_str() };
                row.push(String::from_utf8_lossy(value.ok_or_else(|| self.garbled())?).into_owned());
            }
            rows.push(row);
        }
    }

    pub fn command(&mut self, payload: &[u8]) -> Result<()> {
        self.sequence = 0;
        self.send(payload)
    }

    /// Says goodbye, which keeps an aborted connection out of the server's log.
    pub fn close(mut self) {
        let _ = self.command(&[COM_QUIT]);
    }

    /// Whether `receive` would return without waiting for the source.
    pub fn has_message(&self) -> bool {
        self.end - self.start >= HEADER && self.end - self.start >= HEADER + self.next_length()
    }

    /// The next message, without a copy unless it is larger than the buffer.
    pub fn receive(&mut self) -> Result<&[u8]> {
        if self.large.capacity() > 0 {
            self.large = Vec::new();
        }
        let mut length = self.header()?;
        if length <= BUFFER_BYTES {
            self.fill(length)?;
            self.start += length;
            return Ok(&self.buffer[self.start - length..self.start]);
        }
        loop {
            if self.large.len() + length > LONGEST_MESSAGE {
                return Err(self.garbled());
            }
            self.large.reserve_exact(length);
            let mut left = length;
            while left > 0 {
                self.fill(1)?;
                let part = left.min(self.end - self.start);
                self.large.extend_from_slice(&self.buffer[self.start..self.start + part]);
                (self.start, left) = (self.start + part, left - part);
            }
            if length < LONGEST_PACKET {
                return Ok(&self.large);
            }
            length = self.header()?;
        }
    }

    fn next_length(&self) -> usize {
        let header = &self.buffer[self.start..self.start + HEADER];
        usize::from(header[0]) | usize::from(header[1]) << 8 | usize::from(header[2]) << 16
    }

    fn header(&mut self) -> Result<usize> {
        self.fill(HEADER)?;
        let length = self.next_length();
        self.sequence = self.buffer[self.start + 3].wrapping_add(1);
        self.start += HEADER;
        Ok(length)
    }

    #[inline]
    fn fill(&mut self, bytes: usize) -> Result<()> {
        if self.end - self.start >= bytes { Ok(()) } else { self.wait_for(bytes) }
    }

    fn wait_for(&mut self, bytes: usize) -> Result<()> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        let mut heard = Instant::now();
        while self.end < bytes {
            let free = &mut self.buffer[self.end..];
            let read = match &mut self.stream {
                Stream::Plain(socket) => socket.read(free),
                Stream::Tls(socket) => socket.read(free),
            };
            match read {
                Ok(0) => return Err(unavailable(&self.address, "the connection was closed")),
                Ok(length) => (self.end, heard) = (self.end + length, Instant::now()),
                Err(error) => self.bear(error, heard)?,
            }
            if self.cancel.is_cancelled() {
                return Err(Error::cancelled());
            }
        }
        Ok(())
    }

    /// Lets a tick pass, unless the source has been silent for too long.
    fn bear(&self, error: io::Error, heard: Instant) -> Result<()> {
        match error.kind() {
            _ if self.cancel.is_cancelled() => Err(Error::cancelled()),
            ErrorKind::WouldBlock | ErrorKind::Interrupted if heard.elapsed() < self.timeout => Ok(()),
            ErrorKind::WouldBlock => {
                Err(unavailable(&self.address, format_args!("no answer for {} s", self.timeout.as_secs())))
            }
            ErrorKind::UnexpectedEof => Err(unavailable(&self.address, "the connection was closed")),
            _ if error.get_ref().is_some_and(|inner| inner.is::<rustls::Error>()) => {
                Err(self.refused_login(format_args!("TLS failed: {error}")))
            }
            _ => Err(unavailable(&self.address, error)),
        }
    }

    fn send(&mut self, payload: &[u8]) -> Result<()> {
        let mut packet = (payload.len() as u32).to_le_bytes().to_vec();
        packet[3] = self.sequence;
        packet.extend_from_slice(payload);
        self.sequence = self.sequence.wrapping_add(1);
        let sent = match &mut self.stream {
            Stream::Plain(socket) => socket.write_all(&packet),
            Stream::Tls(socket) => socket.write_all(&packet).and_then(|()| socket.flush()),
        };
        sent.map_err(|error| unavailable(&self.address, error))
    }

    fn reply(&mut self) -> Result<Vec<u8>> {
        let packet = self.receive()?.to_vec();
        if packet.first() == Some(&ERROR) { Err(Refusal::parse(&packet).error(&self.address)) } else { Ok(packet) }
    }

    fn log_in(&mut self, uri: &SourceUri) -> Result<()> {
        let greeting = self.reply()?;
        let greeting: HandshakePacket = ParseBuf(&greeting).parse(()).map_err(|_| self.garbled())?;
        let mut capabilities = greeting.capabilities()
            & (Capability::CLIENT_LONG_PASSWORD
                | Capability::CLIENT_PROTOCOL_41
                | Capability::CLIENT_SECURE_CONNECTION
                | Capability::CLIENT_TRANSACTIONS
                | Capability::CLIENT_PLUGIN_AUTH);
        if let Some(tls) = &uri.login.tls {
            if !greeting.capabilities().contains(Capability::CLIENT_SSL) {
                return Err(self.refused_login("the source URI requires TLS, and the server offers none"));
            }
            capabilities |= Capability::CLIENT_SSL;
            self.send(&serialized(&SslRequest::new(capabilities, 1 << 30, UTF8MB4)))?;
            self.start_tls(&uri.login.host, tls)?;
        }
        let password = uri.login.password.expose_secret();
        let mut nonce = greeting.nonce();
        nonce.resize(NONCE_BYTES, 0);
        let plugin = greeting.auth_plugin().filter(|plugin| *plugin == AuthPlugin::CachingSha2Password);
        let plugin = plugin.unwrap_or(AuthPlugin::MysqlNativePassword);
        let proof = self.proof(&plugin, password, &nonce)?;
        let (user, schema) = (Some(uri.login.user.as_bytes()), None::<&[u8]>);
        let response =
            HandshakeResponse::new(Some(proof), (8, 0, 0), user, schema, Some(plugin), capabilities, None, 1 << 30);
        self.send(&serialized(&response))?;
        let terminated = [password.as_bytes(), &[0]].concat();
        // The longest exchange is a switch of plugins, a call for the password, a key and the verdict.
        for _ in 0..4 {
            let packet = self.reply()?;
            match &packet[..] {
                [OK, ..] => return Ok(()),
                [END, ..] => {
                    let switch: AuthSwitchRequest = ParseBuf(&packet).parse(()).map_err(|_| self.garbled())?;
                    nonce = switch.plugin_data().to_vec();
                    // The parser takes a last byte of zero for a terminator.
                    nonce.resize(if switch.auth_plugin() == AuthPlugin::Ed25519 { 32 } else { NONCE_BYTES }, 0);
                    self.send(&self.proof(&switch.auth_plugin(), password, &nonce)?)?;
                }
                // caching_sha2_password knew the proof; or wants the password, which needs TLS or its public key.
                [1, 3] => {}
                [1, 4] if uri.login.tls.is_some() => self.send(&terminated)?,
                [1, 4] => self.send(&[2])?,
                [1, key @ ..] => self.send(&encrypted(&terminated, &nonce, key).ok_or_else(|| {
                    self.refused_login("the password cannot be encrypted with the server's public key; use TLS")
                })?)?,
                _ => break,
            }
        }
        Err(self.garbled())
    }

    fn proof(&self, plugin: &AuthPlugin, password: &str, nonce: &[u8]) -> Result<Vec<u8>> {
        match plugin {
            AuthPlugin::MysqlNativePassword | AuthPlugin::CachingSha2Password | AuthPlugin::Ed25519 => {
                Ok(plugin.gen_data(Some(password), nonce).map(|proof| proof.to_vec()).unwrap_or_default())
            }
            AuthPlugin::MysqlClearPassword if matches!(self.stream, Stream::Tls(_)) => {
                Ok([password.as_bytes(), &[0]].concat())
            }
            AuthPlugin::MysqlClearPassword => Err(self.refused_login(NEEDS_TLS)),
            _ => {
                let name = String::from_utf8_lossy(plugin.as_bytes());
                Err(self.refused_login(format_args!("the account logs in with {name}, which the relay does not know")))
            }
        }
    }

    fn start_tls(&mut self, host: &str, tls: &Tls) -> Result<()> {
        let invalid = |cause: String| Error::invalid("source_uri", cause);
        let name = ServerName::try_from(host.to_owned()).map_err(|error| invalid(error.to_string()))?;
        let mut session =
            ClientConnection::new(Arc::new(tls_config(tls).map_err(invalid)?), name).map_err(Error::internal)?;
        // Bytes that came before the handshake must not pass for bytes that it vouches for.
        let (Stream::Plain(socket), true) = (&self.stream, self.start == self.end) else { return Err(self.garbled()) };
        let mut socket = socket.try_clone().map_err(|error| unavailable(&self.address, error))?;
        let began = Instant::now();
        while session.is_handshaking() {
            session.complete_io(&mut socket).map(drop).or_else(|error| self.bear(error, began))?;
        }
        self.stream = Stream::Tls(Box::new(StreamOwned::new(session, socket)));
        Ok(())
    }

    pub fn garbled(&self) -> Error {
        let cause = format!("the source {} does not answer as MySQL or MariaDB does", self.address);
        Error::new(Code::SourceUnsupported, cause, "Check the host and the port in the source URI.")
    }

    fn refused_login(&self, why: impl std::fmt::Display) -> Error {
        let next = "Check the source URI's ssl-ca, ssl-cert and ssl-key, and the server's TLS and login settings.";
        Error::new(Code::SourceDenied, format!("cannot log in to the source {}: {why}", self.address), next)
    }
}

fn serialized(packet: &impl MySerialize) -> Vec<u8> {
    let mut bytes = Vec::new();
    packet.serialize(&mut bytes);
    bytes
}

fn encrypted(password: &[u8], nonce: &[u8], pem: &[u8]) -> Option<Vec<u8>> {
    let key = PublicEncryptingKey::from_der(&SubjectPublicKeyInfoDer::from_pem_slice(pem).ok()?).ok()?;
    let key = OaepPublicEncryptingKey::new(key).ok()?;
    let masked: Vec<u8> = password.iter().zip(nonce.iter().cycle()).map(|(byte, mask)| byte ^ mask).collect();
    let mut sealed = vec![0; key.ciphertext_size()];
    Some(key.encrypt(&OAEP_SHA1_MGF1SHA1, &masked, &mut sealed, None).ok()?.to_vec())
}

/// Reads the files afresh, so that renewed ones take effect with the next connection.
fn tls_config(tls: &Tls) -> Result<ClientConfig, String> {
    let certificates = |option: &str, path| {
        let read = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        read.ok()
            .filter(|found| !found.is_empty())
            .ok_or(format!("{option} is not a readable PEM file of certificates"))
    };
    let mut roots = RootCertStore::empty();
    match &tls.ca {
        Some(ca) => drop(roots.add_parsable_certificates(certificates("ssl-ca", ca)?)),
        None => {
            roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned());
            roots.add_parsable_certificates(system_roots());
        }
    }
    let builder = ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions().map_err(|error| error.to_string())?;
    let builder = builder.with_root_certificates(roots);
    let Some((cert, key)) = &tls.cert_and_key else { return Ok(builder.with_no_client_auth()) };
    let key = PrivateKeyDer::from_pem_file(key).map_err(|_| "ssl-key is not a readable PEM file with a key")?;
    builder.with_client_auth_cert(certificates("ssl-cert", cert)?, key).map_err(|error| format!("ssl-key: {error}"))
}

pub fn unavailable(address: &str, why: impl std::fmt::Display) -> Error {
    let cause = format!("cannot read from the source {address}: {why}");
    Error::new(Code::SourceUnavailable, cause, "Check the server, the network and the source URI.")
}

/// An error packet. No statement that a relay sends can make its text quote a row or a password.
pub struct Refusal {
    pub number: u16,
    pub message: String,
}

impl Refusal {
    pub fn parse(packet: &[u8]) -> Self {
        let [_, low, high, rest @ ..] = packet else { return Self { number: 0, message: String::new() } };
        let message = if rest.first() == Some(&b'#') { rest.get(6..).unwrap_or_default() } else { rest };
        Self { number: u16::from_le_bytes([*low, *high]), message: String::from_utf8_lossy(message).into_owned() }
    }

    pub fn error(&self, address: &str) -> Error {
        let Self { number, message } = self;
        let cause = format!("the source {address} refused with error {number}: {message}");
        match number {
            1045 => Error::new(
                Code::SourceDenied,
                cause,
                "Check the user and the password in the source URI, and that the account may connect from this host.",
            ),
            1044 | 1130 | 1142 | 1227 | 1251 | 1698 | 1820 | 1862 | 3118 | 3159 | 4151 => Error::new(
                Code::SourceDenied,
                cause,
                "Check the source URI. The account needs REPLICATION SLAVE and REPLICATION CLIENT on *.*.",
            ),
            1064 | 1193 | 1381 => Error::new(Code::SourceUnsupported, cause, NAME_A_SOURCE),
            _ => unavailable(address, format_args!("error {number}: {message}")),
        }
    }
}
