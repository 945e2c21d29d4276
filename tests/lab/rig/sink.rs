//! An HTTP server that keeps what is posted to it.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde_json::Value;

use super::{Host, TIMEOUT, until_ok};

#[derive(Clone, Debug)]
pub struct Post {
    pub from: IpAddr,
    pub at: Instant,
    /// Names are in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
    pub answered: u16,
}

impl Post {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap()
    }
}

#[derive(Clone)]
pub struct Sink {
    posts: Arc<Mutex<Vec<Post>>>,
    status: Arc<AtomicU16>,
}

impl Sink {
    pub fn start(host: &Host, address: &str) -> Self {
        Self::answering(host, address, 204)
    }

    pub fn answering(host: &Host, address: &str, status: u16) -> Self {
        let listener = host.within(|| TcpListener::bind(address)).unwrap();
        let sink = Self { posts: Arc::default(), status: Arc::new(status.into()) };
        let server = sink.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let server = server.clone();
                std::thread::spawn(move || server.serve(stream));
            }
        });
        sink
    }

    pub fn answer(&self, status: u16) {
        self.status.store(status, Ordering::SeqCst);
    }

    pub fn posts(&self) -> Vec<Post> {
        self.posts.lock().unwrap().clone()
    }

    /// Waits for an accepted event of this alarm and state, and returns the latest.
    #[track_caller]
    pub fn got(&self, alarm: &str, state: &str) -> Post {
        self.got_one(&format!("{alarm} to be {state}"), |event| {
            event["alarm"] == alarm && event["state"] == state
        })
    }

    #[track_caller]
    pub fn got_one(&self, what: &str, wanted: impl Fn(&Value) -> bool) -> Post {
        until_ok(what, TIMEOUT, || {
            let posts = self.posts();
            posts
                .iter()
                .rfind(|post| post.answered < 300 && wanted(&post.json()))
                .cloned()
                .ok_or(posts)
        })
    }

    fn serve(&self, mut stream: TcpStream) -> Option<()> {
        let mut reader = BufReader::new(&stream);
        // A connection that closes with nothing said is no post, and nor is a probe of the path.
        let start = reader.fill_buf().ok().filter(|start| !start.is_empty())?;
        let is_probe = start.starts_with(b"OPTIONS ");
        let lines =
            reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty());
        let field = |line: String| {
            line.split_once(": ").map(|(name, value)| (name.to_lowercase(), value.into()))
        };
        let headers: HashMap<String, String> = lines.filter_map(field).collect();
        let length = headers.get("content-length").map_or(Some(0), |length| length.parse().ok())?;
        let mut body = vec![0; length];
        reader.read_exact(&mut body).ok()?;
        let from = stream.peer_addr().ok()?.ip();
        let answered = self.status.load(Ordering::SeqCst);
        let post = Post {
            from,
            at: Instant::now(),
            headers,
            body: String::from_utf8(body).ok()?,
            answered,
        };
        if !is_probe {
            self.posts.lock().unwrap().push(post);
        }
        let head = "content-length: 0\r\nconnection: close\r\nlocation: /elsewhere";
        write!(stream, "HTTP/1.1 {answered} Lab\r\n{head}\r\n\r\n").ok()
    }
}
