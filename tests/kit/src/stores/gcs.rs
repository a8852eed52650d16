//! Two stand-ins for Google Cloud Storage. The emulator is independent of us, but its XML API has no pages, no
//! credentials and no uploads; the mock has those.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Bound;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Mutex, MutexGuard};

use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{JoinHandle, JoinSet};

use super::{BUCKET, curl, escape, file_names, serve, uploads};
use crate::process::{Process, free_port, scratch_dir, tool};
use crate::runtime::{RUNTIME, block_on};

/// fake-gcs-server.
pub struct GcsEmulator {
    address: String,
    _process: Process,
    _dir: TempDir,
}

impl GcsEmulator {
    pub fn start() -> Self {
        let (dir, port) = (scratch_dir(), free_port().to_string());
        let address = format!("127.0.0.1:{port}");
        fs::create_dir_all(dir.path().join("data").join(BUCKET)).expect("the bucket's directory");
        let mut command = Command::new(tool("fake-gcs-server"));
        command.args(["-scheme", "http", "-host", "127.0.0.1", "-port", &port, "-public-host", &address]);
        command.args(["-backend", "memory", "-data"]).arg(dir.path().join("data"));
        Self { _process: serve(&mut command, dir.path(), &address), address, _dir: dir }
    }

    /// The storage URI, with the endpoint as TiCDC's users write it.
    pub fn uri(&self, prefix: &str) -> String {
        format!("gcs://{BUCKET}/{}?endpoint=http://{}/storage/v1/", escape(prefix), self.address)
    }

    /// Uploads the files of a flat directory.
    pub fn upload(&self, dir: &Path, prefix: &str) {
        let url = format!("http://{}/upload/storage/v1/b/{BUCKET}/o?uploadType=media", self.address);
        let config = uploads(dir, |name| format!("{url}&name={}/{name}", escape(prefix)));
        curl(&["-X", "POST"], &config).expect("the emulator takes the files");
    }
}

const PAGE_OBJECTS: usize = 10;

/// The XML API, for callers who show a signed token.
pub struct GcsMock {
    address: String,
    state: Arc<Mutex<State>>,
    task: JoinHandle<()>,
}

#[derive(Default)]
struct State {
    objects: BTreeMap<String, Vec<u8>>,
    /// By object and part number.
    parts: BTreeMap<(String, u32), Vec<u8>>,
    busy_for: u32,
}

impl GcsMock {
    pub fn start() -> Self {
        let listener = block_on(TcpListener::bind("127.0.0.1:0")).expect("a loopback port");
        let address = listener.local_addr().expect("a bound address").to_string();
        let state = Arc::<Mutex<State>>::default();
        let shared = state.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(converse(BufReader::new(client), shared.clone()));
            }
        });
        Self { address, state, task }
    }

    /// The storage URI without credentials. It ends in its options, so `&name=value` can be appended.
    pub fn uri(&self, prefix: &str) -> String {
        format!("gs://{BUCKET}/{}?endpoint=http://{}", escape(prefix), self.address)
    }

    /// Stores the files of a flat directory.
    pub fn upload(&self, dir: &Path, prefix: &str) {
        let object = |name: String| (format!("{prefix}/{name}"), fs::read(dir.join(name)).expect("a file"));
        lock(&self.state).objects.extend(file_names(dir).into_iter().map(object));
    }

    pub fn object(&self, key: &str) -> Option<Vec<u8>> {
        lock(&self.state).objects.get(key).cloned()
    }

    /// Answers this many requests with 429 and 503 in turn.
    pub fn be_busy_for(&self, requests: u32) {
        lock(&self.state).busy_for = requests;
    }
}

impl Drop for GcsMock {
    fn drop(&mut self) {
        self.task.abort();
    }
}

fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().expect("the mock has not panicked")
}

struct Request {
    method: String,
    path: String,
    query: BTreeMap<String, String>,
    headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

/// A status, further header lines, and a body.
type Reply = (u16, String, Vec<u8>);

async fn converse(mut client: BufReader<TcpStream>, state: Arc<Mutex<State>>) -> Option<()> {
    loop {
        let request = read_request(&mut client).await?;
        let (status, headers, body) = lock(&state).answer(request);
        let fixed = "etag: \"1\"\r\nlast-modified: Sun, 20 Dec 2026 09:00:00 GMT\r\n";
        let head = format!("HTTP/1.1 {status} -\r\ncontent-length: {}\r\n{fixed}{headers}\r\n", body.len());
        client.write_all(&[head.into_bytes(), body].concat()).await.ok()?;
    }
}

async fn read_request(client: &mut BufReader<TcpStream>) -> Option<Request> {
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        client.read_line(&mut head).await.ok().filter(|length| *length > 0)?;
    }
    let mut words = head.split(' ');
    let (method, target) = (words.next()?.to_owned(), words.next()?);
    let (path, query) = target.split_once('?').unwrap_or((target, ""));
    let query = query.split('&').map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    let query = query.map(|(name, value)| (name.to_owned(), unescape(&value.replace('+', " ")))).collect();
    let headers = head.lines().filter_map(|line| line.split_once(": "));
    let headers = BTreeMap::from_iter(headers.map(|(name, value)| (name.to_lowercase(), value.to_owned())));
    let mut body = vec![0; headers.get("content-length").map_or(Ok(0), |length| length.parse()).ok()?];
    client.read_exact(&mut body).await.ok()?;
    Some(Request { method, path: unescape(path), query, headers, body })
}

fn unescape(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        bytes.push(u8::from_str_radix(&piece[..2], 16).expect("a percent-escape"));
        bytes.extend(piece[2..].bytes());
    }
    String::from_utf8(bytes).expect("UTF-8")
}

fn error(status: u16, code: &str) -> Reply {
    (status, String::new(), format!("<Error><Code>{code}</Code></Error>").into())
}

fn ok(body: impl Into<Vec<u8>>) -> Reply {
    (200, String::new(), body.into())
}

impl State {
    fn answer(&mut self, Request { method, path, query, headers, body }: Request) -> Reply {
        if self.busy_for > 0 {
            self.busy_for -= 1;
            return error([429, 503][self.busy_for as usize % 2], "Busy");
        }
        // Every JSON Web Token starts like this.
        if !headers.get("authorization").is_some_and(|value| value.starts_with("Bearer eyJ")) {
            return error(403, "AccessDenied");
        }
        let (bucket, key) = path[1..].split_once('/').unwrap_or((&path[1..], ""));
        if bucket != BUCKET {
            return error(404, "NoSuchBucket");
        }
        match (method.as_str(), query.get("partNumber")) {
            ("GET", _) if key.is_empty() => self.list(&query),
            ("GET", _) => self.get(key, headers.get("range")),
            ("PUT", None) => {
                self.objects.insert(key.to_owned(), body);
                ok("")
            }
            ("PUT", Some(number)) => {
                self.parts.insert((key.to_owned(), number.parse().expect("a part number")), body);
                ok("")
            }
            ("POST", _) if query.contains_key("uploads") => {
                ok("<InitiateMultipartUploadResult><UploadId>1</UploadId></InitiateMultipartUploadResult>")
            }
            ("POST", _) => {
                let body = String::from_utf8(body).expect("XML");
                let numbers =
                    body.split("<PartNumber>").skip(1).filter_map(|rest| rest.split('<').next()?.parse().ok());
                let parts = Vec::from_iter(numbers.filter_map(|number| self.parts.remove(&(key.to_owned(), number))));
                self.objects.insert(key.to_owned(), parts.concat());
                ok("<CompleteMultipartUploadResult><ETag>1</ETag></CompleteMultipartUploadResult>")
            }
            _ => error(405, "MethodNotAllowed"),
        }
    }

    fn list(&self, query: &BTreeMap<String, String>) -> Reply {
        let prefix = query.get("prefix").map_or("", String::as_str);
        let after = query.get("continuation-token").cloned().map_or(Bound::Unbounded, Bound::Excluded);
        let mut objects = self.objects.range((after, Bound::Unbounded)).filter(|(key, _)| key.starts_with(prefix));
        let (mut xml, mut last) = (String::new(), "");
        for (key, bytes) in objects.by_ref().take(PAGE_OBJECTS) {
            let modified = "<LastModified>2026-12-20T09:00:00Z</LastModified>";
            xml += &format!("<Contents><Key>{key}</Key><Size>{}</Size>{modified}</Contents>", bytes.len());
            last = key;
        }
        if objects.next().is_some() {
            xml += &format!("<IsTruncated>true</IsTruncated><NextContinuationToken>{last}</NextContinuationToken>");
        }
        ok(format!("<ListBucketResult>{xml}</ListBucketResult>"))
    }

    fn get(&self, key: &str, range: Option<&String>) -> Reply {
        let Some(bytes) = self.objects.get(key) else { return error(404, "NoSuchKey") };
        let Some(range) = range else { return ok(bytes.clone()) };
        let (first, last) = range.trim_start_matches("bytes=").split_once('-').expect("a byte range");
        let [first, last] = [first, last].map(|number| number.parse::<usize>().expect("an offset"));
        match bytes.get(first..=last) {
            Some(part) => (206, format!("content-range: bytes {first}-{last}/{}\r\n", bytes.len()), part.to_vec()),
            None => error(416, "InvalidRange"),
        }
    }
}
